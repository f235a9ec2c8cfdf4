"""ResNet-50 from JPEGs on a CUDA device, against timm and against its own rate with no loading."""

import shutil
import sys
import tempfile
from pathlib import Path

from classify import best
from harness import PROBE, SMOKE, alternate, hardware, main, measure
from results import ratio

MODEL, BATCH, COPIES, STEPS = (
    ("resnet18.a1_in1k", 8, 1, 4) if SMOKE else ("resnet50.a1_in1k", 128, 20, 120)
)


def resnet(data: Path) -> None:
    """one epoch of copies of the flowers, each command alone: loader workers must run freely"""
    if hardware()["device"] != "cuda" and not SMOKE:
        sys.exit("torch finds no CUDA device")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in data.glob("flowers/train/*/"):
            for copy in range(COPIES):
                shutil.copytree(folder, Path(scratch, "train", folder.name, str(copy)))
        train = [
            "train",
            Path(scratch, "train"),
            f"task.model={MODEL}",
            f"train.batch_size={BATCH}",
        ]
        train += ["task.tune=full", "task.solve_head=false", "train.epochs=3"]
        train += ["task.data.scan=false", "task.data.val_fraction=0"]
        limit = ["env", f"PROBE_STEPS={STEPS}"]

        def ours(*arguments: object) -> float:
            return measure(*limit, *PROBE, *arguments, status=143).result["rate"]

        def timm(*flags: str) -> float:
            command = best("timm", Path(scratch), f"--model={MODEL}", f"--batch={BATCH}", *flags)
            return measure(*limit, *command).result["rate"]

        contestants = {
            "timm": timm,
            "timm, compiled": lambda: timm("--compile"),
            "modelyard": lambda: ours(*train),
            "modelyard, compiled": lambda: ours(*train, "runtime.compile=true"),
            "modelyard, no loading": lambda: ours("--no-loading", *train),
        }
        rates = alternate(MODEL, "images/s", contestants, 3)
    fastest = {side: max(rates[side], rates[f"{side}, compiled"]) for side in ("timm", "modelyard")}
    ratio("speed over timm, each at its best", fastest["modelyard"] / fastest["timm"], "1.3")
    ratio("speed over no loading", rates["modelyard"] / rates["modelyard, no loading"], "0.95")


if __name__ == "__main__":
    main(resnet)
