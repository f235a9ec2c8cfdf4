"""A distilled ResNet-18, against the same model fine-tuned for as many steps."""

import json
import statistics
import tempfile
from pathlib import Path

from harness import MODELYARD, SMOKE, main, measure
from results import record

SEEDS = (0,) if SMOKE else (0, 1, 2)
STUDENT = ["task.model=resnet18", f"task.image_size={32 if SMOKE else 128}"]
# Both are scored once, on their last weights, so that the validation set chooses nothing.
STUDENT += ["train.steps=2" if SMOKE else "train.epochs=8", "evaluation.every=1000"]
STUDENT += ["evaluation.final=last", "task.unknown=false", "task.calibrate=false"]
# What did best without a teacher on a part of the training images. See docs/distil.md.
FINE_TUNING = ["task.freeze_batchnorm=false", "optimizer.lr=1e-3"]


def flowers(data: Path) -> None:
    """ResNet-18 at 128 px for 8 epochs, with and without the default model as its teacher"""
    with tempfile.TemporaryDirectory() as folder:

        def accuracy(name: str, *keys: str) -> float:
            out, cache = Path(folder, name), Path(folder, "cache")
            measure(*MODELYARD, "train", data / "flowers", *keys, "--out", out, cache=cache)
            return 100 * json.loads((out / "run.json").read_text())["results"]["val"]["accuracy"]

        record("teacher", "%", accuracy("teacher", *["task.image_size=28"] * SMOKE))
        means = {}
        recipes = {"fine-tuned": FINE_TUNING, "distilled": [f"task.teacher={folder}/teacher"]}
        for name, keys in recipes.items():
            found = [accuracy(f"{name}-{seed}", *STUDENT, *keys, f"seed={seed}") for seed in SEEDS]
            record(name, "%", *found)
            means[name] = record(f"{name}, mean", "%", statistics.mean(found))
    record("gain", "points", means["distilled"] - means["fine-tuned"], target="at least 2")


if __name__ == "__main__":
    main(flowers)
