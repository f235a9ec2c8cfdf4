"""What several routines cost against each alone. The folder to give is person_crops.

docs/multitask.md has the method and the figures. BENCH_SMOKE=1 only proves that this runs.
"""

import csv
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import PROBE, main, step_by_step
from PIL import Image

from modelyard.tasks.multitask.config import SamplerConfig
from modelyard.tasks.multitask.sampler import Sampler

SMOKE = bool(os.environ.get("BENCH_SMOKE"))
MODEL, SIZE, BATCH, STEPS = ("test_resnet", 32, 2, 2) if SMOKE else ("resnet18", 112, 16, 18)


def routines(people: Path, folder: Path) -> dict[str, Any]:
    """Three kinds of target for the same 128 photos, all taken from their masks."""
    names = json.loads((people / "labels.json").read_text())
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    with (folder / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "garments", "area"])
        for image in sorted((people / "train/images").iterdir())[:128]:
            shutil.copy(image, folder / "images")
            mask = shutil.copy(people / f"train/masks/{image.stem}.png", folder / "masks")
            ids = np.array(Image.open(mask))
            garments = ";".join(names[number] for number in np.unique(ids) if number)
            table.writerow([f"images/{image.name}", garments, (ids > 0).mean()])
    masks = {"train": str(folder), "val_fraction": 0}
    rows = masks | {"train": str(folder / "table.csv")}
    found = {
        "person": {"type": "segment", "data": masks, "foreground": True},
        "garments": {"type": "multilabel", "data": rows | {"label_columns": ["garments"]}},
        "area": {"type": "regress", "data": rows | {"label_columns": ["area"]}},
    }
    return {name: each | {"augment": {}} for name, each in found.items()}


def command(file: Path, task: dict[str, Any]) -> list[Any]:
    config = {
        "task": {"model": {"name": MODEL, "pretrained": False}, "image_size": SIZE} | task,
        "train": {"steps": 1000, "batch_size": BATCH},
        # Without workers, each step pays for its own loading.
        "runtime": {"workers": 0},
    }
    config["task"]["eval_crop"] = "whole"
    file.write_text(json.dumps(config))
    return [*PROBE, "train", file]


def steps(people: Path) -> None:
    """seconds a step, with five commands taking turns step by step"""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alone = routines(people, folder)
        tasks = alone | {
            training: {"type": "multitask", "routines": alone, "training": training}
            for training in ("interleaved", "joint")
        }
        sampler = Sampler(SamplerConfig(), dict.fromkeys(alone, 1), {}, seed=0, steps=1000)
        draws = [sampler.draw(step) for step in range(1000)]
        # A routine's first step starts its loader and its part of the optimiser's state.
        warm_up = max(map(draws.index, alone)) + 1
        commands = {name: command(folder / f"{name}.json", task) for name, task in tasks.items()}
        seconds = step_by_step(commands, warm_up, STEPS)

    for name, each in seconds.items():
        print(f"  {name}: {statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})")
    costs = [
        took / seconds[draws[warm_up + turn]][turn] - 1
        for turn, took in enumerate(seconds["interleaved"])
    ]
    gains = [
        sum(seconds[name][turn] for name in alone) / took
        for turn, took in enumerate(seconds["joint"])
    ]
    print(
        f"  interleaved, over the drawn routine alone: {statistics.median(costs):+.1%} "
        f"({min(costs):+.1%} to {max(costs):+.1%}); the target is under +5%\n"
        f"  joint, against three steps alone: {statistics.median(gains):.2f} x as fast "
        f"({min(gains):.2f} to {max(gains):.2f}); the target is 2"
    )


if __name__ == "__main__":
    main({"steps": steps})
