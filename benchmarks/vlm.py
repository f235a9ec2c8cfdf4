"""The vlm task against Hugging Face Trainer with peft, and LLaMA-Factory, on chartqa.

BENCH_QUESTIONS, BENCH_VAL, BENCH_ONCE and BENCH_TEXTS set the numbers of records, and
BENCH_REPEATS the turns of `once` and `text`.
"""

import itertools
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import (
    HERE,
    MODELYARD,
    SMOKE,
    Measured,
    alternate,
    hardware,
    main,
    measure,
    peer,
    results_folder,
)
from results import hardware_of, ratio, record

from modelyard.runs.table import read_csv
from modelyard.tasks.vlm.answers import is_near

VLM, LLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = HERE.parent / "recipes/chartqa.yaml"
BATCH = 2 if SMOKE else 8
SCRATCH = tempfile.TemporaryDirectory()
Records = list[dict[str, Any]]

NO_TELEMETRY = ["env", "HF_HUB_DISABLE_TELEMETRY=1", "HF_UPDATE_DOWNLOAD_COUNTS=0"]


def size(name: str, usual: int) -> int:
    return BATCH if SMOKE else int(os.environ.get(f"BENCH_{name}", usual))


def charts(data: Path, split: str) -> list[Records]:
    """The questions about each chart, in a seeded order of the charts."""
    folder = data / "chartqa"
    found: dict[str, Records] = {}
    for each in json.loads((folder / f"{split}.json").read_text()):
        image = str(folder / each["images"][0])
        found.setdefault(image, []).append({"messages": each["messages"], "images": [image]})
    return random.Random(0).sample(list(found.values()), len(found))


def whole_charts(groups: list[Records], questions: int) -> Records:
    """So many questions, which makes whole batches, from charts that give all of theirs."""
    records: Records = []
    for group in groups:
        if len(records) + len(group) <= questions and len(records) + len(group) != questions - 1:
            records += group
    return records


def turns(records: Records) -> list[dict[str, str]]:
    messages = (message for each in records for message in each["messages"])
    return [each | {"content": each["content"].replace("<image>", "")} for each in messages]


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def written(records: object) -> Path:
    path = scratch() / "records.json"
    path.write_text(json.dumps(records))
    return path


def _train(command: list[object], model: str, records: Path, *flags: str) -> Measured:
    half = ["--bf16"] * (hardware()["precision"] == "bf16")
    return measure(*NO_TELEMETRY, *command, model, records, f"--batch={BATCH}", *half, *flags)


def trainer(model: str, records: Path, *flags: str) -> Measured:
    return _train(peer("vlm_trainer.py"), model, records, *flags)


def llamafactory(model: str, records: Path, *flags: str) -> Measured:
    command = ["HF_DATASETS_CACHE=cache", *peer("vlm_llamafactory.py", "llamafactory")]
    return _train(command, model, records, *flags)


def ours(model: str, records: Path, *overrides: str, out: Path | None = None) -> Measured:
    """The recipe without validation, and shuffled as the peer's records are."""
    out = out or scratch()
    settings = [f"task.data.train={records}", "task.data.val=null", "task.data.val_fraction=0"]
    settings += ["task.group_by_image=false"]
    settings += ["schedule.warmup=0", "train.epochs=1", f"train.batch_size={BATCH}"]
    config = RECIPE
    if model == LLM:
        config = written({"task": {"type": "vlm", "model": LLM}, "optimizer": {"clip_norm": 1}})
    run = measure(*MODELYARD, "train", config, *settings, *overrides, "--out", out)
    run.result = json.loads((out / "run.json").read_text())["speed"]
    return run


def once(data: Path) -> None:
    """one epoch in which no image repeats; whole commands, from an empty cache"""
    records = written([group[0] for group in charts(data, "train")[: size("ONCE", 24)]])
    contestants = {
        f"Trainer {flag}": lambda flag=flag: trainer(VLM, records, flag).seconds
        for flag in ("--micro=1", "--grouped")
    }
    contestants["modelyard"] = lambda: ours(VLM, records).seconds
    seconds = alternate("SmolVLM", "s", contestants, size("REPEATS", 1))
    took = seconds.pop("modelyard")
    ratio("speed over the faster", min(seconds.values()) / took, "1.15")


def fastest_setting() -> str:
    """The peers' flag that `once` found fastest."""
    path = results_folder() / "vlm.once.json"
    if hardware_of(path) != hardware():
        sys.exit("Run vlm.once first, which finds the peers' fastest setting.")
    rows = [row for row in json.loads(path.read_text())["rows"] if "Trainer" in row["what"]]
    return min(rows, key=lambda row: statistics.median(row["values"]))["what"].split()[-1]


def epochs(data: Path) -> None:
    """three epochs; whole commands, from an empty cache; then all scored by plain transformers"""
    setting = fastest_setting()
    chosen = whole_charts(charts(data, "train"), size("QUESTIONS", 64))
    records, folders, count = written(chosen), dict[str, Path](), 1 if SMOKE else 3
    record(f"{len(chosen)} questions on", "charts", len({each["images"][0] for each in chosen}))

    def take(name: str, grouped: bool) -> float:
        settings = [f"train.epochs={count}", f"task.group_by_image={grouped}"]
        out = folders[name] = scratch()
        return record(f"modelyard, {name}", "s", ours(VLM, records, *settings, out=out).seconds)

    grouped = take("the recipe", True)
    seconds = {}
    for name, train in (("Trainer", trainer), ("LLaMA-Factory", llamafactory)):
        folders[name] = scratch()
        flags = [f"--epochs={count}", f"--out={folders[name]}", setting]
        seconds[name] = record(f"{name} {flags[2]}", "s", train(VLM, records, *flags).seconds)
    theirs = min(seconds.values())
    ratio("shuffled: speed over the faster", theirs / take("shuffled", False))
    ratio("the recipe: speed over the faster", theirs / grouped, "4.5")
    for name in ("the recipe", "shuffled"):
        run, folders[name] = folders[name], scratch()
        measure(*MODELYARD, "export", run, "--to", folders[name], "--format=hf")
    val = whole_charts(charts(data, "val"), size("VAL", 64))
    named = [f"{name}={path}" for name, path in folders.items()]
    for name, found in measure(*peer("vlm_score.py"), VLM, written(val), *named).result.items():
        truths = (each["messages"][-1]["content"] for each in val)
        record(f"{name}: validation loss", "", found["loss"])
        right = sum(map(is_near, found["answers"], truths))
        record(f"{name}: relaxed accuracy", f"of {len(val)}", right)


def recipe(data: Path) -> None:
    """the chartqa recipe as it stands, on the whole set; intervals resample the charts"""
    groups = charts(data, "val")[: 1 if SMOKE else None]
    val, cache, out = list(itertools.chain(*groups)), scratch(), scratch()
    train = list(itertools.chain(*charts(data, "train")))[: BATCH if SMOKE else None]
    record("questions: train", "", len(train))
    record("questions: validation", "", len(val))
    config = [RECIPE, f"task.data.train={written(train)}"]
    command = ["train", *config, f"task.data.val={written(val)}", "--out", out]
    record(
        "training, with its evaluations", "s", measure(*MODELYARD, *command, cache=cache).seconds
    )

    def right(*model: object, records: Records) -> np.ndarray:
        """For each chart, how many of its questions are answered rightly."""
        to = scratch()
        measure(
            *MODELYARD, "eval", *model, f"task.data.val={written(records)}", "--to", to, cache=cache
        )
        scores = (float(row["relaxed_accuracy"]) for row in read_csv(to / "predictions.csv"))
        return np.array([sum(itertools.islice(scores, len(group))) for group in groups])

    sizes = np.array(list(map(len, groups)))
    draws = np.random.default_rng(0).integers(len(groups), size=(10_000, len(groups)))

    def show(name: str, counts: np.ndarray) -> None:
        record(name, "%", 100 * counts.sum() / sizes.sum())
        ends = np.percentile(100 * counts[draws].sum(1) / sizes[draws].sum(1), [2.5, 97.5])
        for side, end in zip(("from", "to"), ends, strict=True):
            record(f"{name}: 95% interval {side}", "%", end)

    show("relaxed accuracy, tuned", tuned := right(out, records=val))
    for name, records in (("the base", val), ("the base, asked to be brief", map(briefly, val))):
        show(f"relaxed accuracy, {name}", base := right(*config, records=list(records)))
        show(f"gain over {name}", tuned - base)


def briefly(asked: dict[str, Any]) -> dict[str, Any]:
    question, answer = asked["messages"]
    question = question | {"content": f"{question['content']}\nGive a very brief answer."}
    return asked | {"messages": [question, answer]}


def text(data: Path) -> None:
    """real tokens in training, on conversations of 1 to 12 of the questions without charts"""
    questions = itertools.chain.from_iterable(charts(data, "train"))
    lengths = random.Random(0).choices([1, 1, 2, 3, 5, 8, 12], k=size("TEXTS", 24))
    records = written([{"messages": turns(list(itertools.islice(questions, n)))} for n in lengths])
    rate = "tokens_per_second"
    contestants = {
        f"Trainer {flags}": lambda f=flags: trainer(LLM, records, *f.split()).result[rate]
        for flags in ("--flattened", "--grouped --micro=2", "")
    }
    contestants["modelyard"] = lambda: ours(LLM, records).result[rate]
    rates = alternate("SmolLM2", "tokens/s", contestants, size("REPEATS", 1))
    ratio("speed over the fastest", rates.pop("modelyard") / max(rates.values()), "1.5")


def memory(data: Path) -> None:
    """peak memory of one step on a row of 2,048 tokens: a chart and a long conversation"""
    first, *rest = itertools.islice(itertools.chain(*charts(data, "train")), 2 if SMOKE else 120)
    records = written([first | {"messages": first["messages"] + turns(rest)}])
    for recompute in (True, False)[: 1 if SMOKE else None]:
        way = "both recomputing" if recompute else "neither recomputing"
        theirs = trainer(VLM, records, "--batch=1", *["--recompute"] * recompute).peak_mb
        settings = ["train.batch_size=1", f"runtime.parallel.recompute={recompute}"]
        peak = record(f"{way}: modelyard", "MB", ours(VLM, records, *settings).peak_mb)
        ratio(f"{way}: over Trainer's", peak / record(f"{way}: Trainer", "MB", theirs), "under 0.6")


if __name__ == "__main__":
    main(once, epochs, recipe, text, memory)
