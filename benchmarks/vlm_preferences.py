"""DPO on SmolVLM against TRL. BENCH_PAIRS sets the number of pairs."""

import statistics
from pathlib import Path

from harness import hardware, main, measure, peer
from results import ratio, record
from vlm import BATCH, NO_TELEMETRY, VLM, charts, ours, scratch, size, written

from modelyard.runs.log import MetricLog
from modelyard.runs.table import read_csv


def ranked(data: Path, count: int) -> Path:
    """A question on each chart. Its answer is chosen, and that about the next chart is rejected."""
    firsts = [group[0] for group in charts(data, "train")[: count + 1]]
    answers = [each["messages"][1]["content"] for each in firsts]
    return written(
        [
            each | {"messages": each["messages"][:1], "chosen": chosen, "rejected": rejected}
            for each, chosen, rejected in zip(firsts, answers, answers[1:], strict=False)
        ]
    )


def dpo(data: Path) -> None:
    """one epoch in which no image repeats; whole commands, from an empty cache"""
    pairs, out = ranked(data, size("PAIRS", 32)), scratch()
    command = [*NO_TELEMETRY, *peer("vlm_trl.py", "trl"), VLM, pairs, f"--batch={BATCH}"]
    command += ["--bf16"] * (hardware()["precision"] == "bf16")
    ways = ("--micro=1", f"--micro={BATCH // 2}", "--micro=1 --recompute")
    theirs = {f"TRL {way}": measure(*command, *way.split()) for way in ways}
    run = ours(VLM, pairs, "task.stage=dpo", "task.shuffle=false", "train.log_every=1", out=out)
    for name, each in (theirs | {"modelyard": run}).items():
        record(f"{name}: time", "s", each.seconds)
        record(f"{name}: peak memory", "MB", each.peak_mb)
    ratio("speed over the fastest", min(e.seconds for e in theirs.values()) / run.seconds, "2")
    leanest = min(each.peak_mb for each in theirs.values())
    ratio("memory over the leanest", run.peak_mb / leanest, "under 1")

    # The first loss is ln 2 whatever the tokens are, so the log-probabilities are compared too.
    reference = [float(row["log_probability"]) for row in read_csv(out / "reference.csv")]
    lines = MetricLog(out / "metrics.jsonl").read()
    own = {
        "losses": [line["train/loss"] for line in lines if "train/loss" in line],
        "chosen": statistics.mean(reference[: 2 * BATCH : 2]),
    }
    for name, found in (("TRL", theirs["TRL --micro=1"].result), ("modelyard", own)):
        record(f"{name}: first loss", "", found["losses"][0])
        record(f"{name}: last loss", "", found["losses"][-1])
        record(f"{name}: log-probability of the first chosen replies", "", found["chosen"])


if __name__ == "__main__":
    main(dpo)
