"""The vlm task against Hugging Face Trainer with peft. docs/vlm.md has the method and the figures.

    python benchmarks/vlm.py CHARTQA_FOLDER [once | epochs | text | memory]...

BENCH_QUESTIONS, BENCH_VAL, BENCH_ONCE and BENCH_TEXTS set the numbers of records. BENCH_SMOKE=1
only shows that the commands run.
"""

import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import HERE, MODELYARD, Measured, main, measure

from modelyard.engine.config import RuntimeConfig
from modelyard.engine.hardware import choose, choose_device

VLM, LLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOKE = os.environ.get("BENCH_SMOKE") == "1"
BATCH = 2 if SMOKE else 8
SCRATCH = tempfile.TemporaryDirectory()
Records = list[dict[str, Any]]

fastest_peer = ["--micro=1"]
"""`once` replaces this with the settings that it finds fastest."""


def size(name: str, usual: int) -> int:
    return BATCH if SMOKE else int(os.environ.get(f"BENCH_{name}", usual))


def charts(folder: Path, split: str) -> list[Records]:
    """The questions about each chart, in a seeded order of the charts."""
    found: dict[str, Records] = {}
    for record in json.loads((folder / f"{split}.json").read_text()):
        image = str(folder / record["images"][0])
        found.setdefault(image, []).append({"messages": record["messages"], "images": [image]})
    return random.Random(0).sample(list(found.values()), len(found))


def whole_charts(groups: list[Records], questions: int) -> Records:
    """So many questions, which makes whole batches, from charts that give all of theirs."""
    records: Records = []
    for group in groups:
        if len(records) + len(group) <= questions and len(records) + len(group) != questions - 1:
            records += group
    return records


def turns(records: Records) -> list[dict[str, str]]:
    messages = (message for record in records for message in record["messages"])
    return [each | {"content": each["content"].replace("<image>", "")} for each in messages]


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def written(records: object) -> Path:
    path = scratch() / "records.json"
    path.write_text(json.dumps(records))
    return path


def peer(model: str, records: Path, *flags: str) -> Measured:
    half = ["--bf16"] * (choose(RuntimeConfig(), choose_device(), 1).precision == "bf16")
    command = [sys.executable, HERE / "vlm_peer.py", model, records, f"--batch={BATCH}"]
    return measure(*command, *half, *flags)


def ours(model: str, records: Path, *overrides: str, out: Path | None = None) -> Measured:
    """The recipe without validation, and shuffled as the peer's records are."""
    out = out or scratch()
    settings = [f"task.data.train={records}", "task.data.val=null", "task.group_by_image=false"]
    settings += ["schedule.warmup=0", "train.epochs=1", f"train.batch_size={BATCH}"]
    recipe = HERE.parent / "recipes/chartqa.yaml"
    if model == LLM:
        recipe = written({"task": {"type": "vlm", "model": LLM}, "optimizer": {"clip_norm": 1}})
    run = measure(*MODELYARD, "train", recipe, *settings, *overrides, "--out", out)
    run.result = json.loads((out / "run.json").read_text())["speed"]
    return run


def once(folder: Path) -> None:
    """one epoch in which no image repeats; whole commands, from an empty cache"""
    records = written([group[0] for group in charts(folder, "train")[: size("ONCE", 24)]])
    seconds = {}
    for flags in ("--micro=1", "--grouped")[: 1 if SMOKE else None]:
        seconds[flags] = peer(VLM, records, flags).seconds
        print(f"  Trainer {flags}: {seconds[flags]:.1f} s", flush=True)
    fastest_peer[:] = [min(seconds, key=seconds.__getitem__)]
    run = ours(VLM, records)
    print(f"  ours: {run.seconds:.1f} s, {min(seconds.values()) / run.seconds:.2f} x", flush=True)


def epochs(folder: Path) -> None:
    """three epochs; whole commands, from an empty cache; then all scored by plain transformers"""
    chosen = whole_charts(charts(folder, "train"), size("QUESTIONS", 32))
    records, folders, count = written(chosen), {"peer": scratch()}, 1 if SMOKE else 3
    print(f"  {len(chosen)} questions on {len({each['images'][0] for each in chosen})} charts")
    theirs = peer(VLM, records, f"--epochs={count}", f"--out={folders['peer']}", *fastest_peer)
    print(f"  Trainer {fastest_peer[0]}: {theirs.seconds:.1f} s", flush=True)
    for name in ("shuffled", "by_image")[: 1 if SMOKE else None]:
        folders[name] = scratch()
        settings = [f"train.epochs={count}", f"task.group_by_image={name == 'by_image'}"]
        run = ours(VLM, records, *settings, out=folders[name])
        ratio = theirs.seconds / run.seconds
        print(f"  ours, {name}: {run.seconds:.1f} s, {ratio:.2f} x", flush=True)
    val = written(whole_charts(charts(folder, "val"), size("VAL", 16)))
    named = [f"{name}={path}" for name, path in folders.items()]
    for name, scores in measure(
        sys.executable, HERE / "vlm_score.py", VLM, val, *named
    ).result.items():
        print(f"  {name}: validation loss {scores['loss']}, relaxed accuracy {scores['right']}")


def text(folder: Path) -> None:
    """real tokens/s in training, on conversations of 1 to 12 of the questions without charts"""
    questions = itertools.chain.from_iterable(charts(folder, "train"))
    lengths = random.Random(0).choices([1, 1, 2, 3, 5, 8, 12], k=size("TEXTS", 24))
    records = written([{"messages": turns(list(itertools.islice(questions, n)))} for n in lengths])
    rates = []
    for flags in ("--flattened", "--grouped --micro=2", "")[: 1 if SMOKE else None]:
        rates.append(peer(LLM, records, *flags.split()).result["tokens_per_second"])
        print(f"  Trainer {flags or 'with its defaults'}: {rates[-1]:.0f}", flush=True)
    rate = ours(LLM, records).result["tokens_per_second"]
    print(f"  ours: {rate:.0f}, {rate / max(rates):.2f} x the fastest", flush=True)


def memory(folder: Path) -> None:
    """peak MB of one step on a row of 2,048 tokens: a chart and a long conversation"""
    first, *rest = itertools.islice(itertools.chain(*charts(folder, "train")), 2 if SMOKE else 120)
    records = written([first | {"messages": first["messages"] + turns(rest)}])
    for recompute in (True, False)[: 1 if SMOKE else None]:
        theirs = peer(VLM, records, "--batch=1", *["--recompute"] * recompute).peak_mb
        settings = ["train.batch_size=1", f"runtime.parallel.recompute={recompute}"]
        peak = ours(VLM, records, *settings).peak_mb
        way = "both recomputing" if recompute else "neither recomputing"
        print(f"  {way}: Trainer {theirs:.0f}, ours {peak:.0f}, {peak / theirs:.0%}", flush=True)


if __name__ == "__main__":
    main({part.__name__: part for part in (once, epochs, text, memory)})
