"""What the recipes for multi-label, regression and SimCLR reach, beside a baseline for each."""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
from harness import HERE, MODELYARD, SMOKE, main, measure
from PIL import Image
from results import record

RECIPES = HERE.parent / "recipes"
BODY = ("hair", "skin")
LEAST = 30  # training photos with a garment, for it to be a label


def train(recipe: str, *arguments: object, cache: Path | None = None) -> dict[str, float]:
    run = measure(*MODELYARD, "train", RECIPES / f"{recipe}.yaml", *arguments, cache=cache)
    record(f"{recipe}: time", "s", run.seconds)
    return run.result and run.result["val"]


def write_tables(people: Path, folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """train.csv and val.csv, from the masks. Returns each split's garments and skin."""
    names = np.array(json.loads((people / "labels.json").read_text()))
    found, common = {}, None
    for split in ("train", "val"):
        masks = sorted((people / split / "masks").iterdir())[: 60 if SMOKE else None]
        areas = np.array(
            [np.bincount(np.ravel(Image.open(m)), minlength=len(names)) for m in masks]
        )
        if common is None:
            common = ((areas > 0).sum(0) >= LEAST) & ~np.isin(names, [names[0], *BODY])
        worn, skin = (
            areas[:, common] > 0,
            100 * areas[:, names == "skin"][:, 0] / areas[:, 1:].sum(1),
        )
        with (folder / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["path", "garments", "skin"])
            for mask, row, share in zip(masks, worn, skin, strict=True):
                image = people / split / "images" / f"{mask.stem}.jpg"
                table.writerow([image, ";".join(names[common][row]), f"{share:.2f}"])
        found[split] = worn, skin
    return found


def tables(data: Path) -> None:
    """garments and bare skin in person_crops, against guesses that ignore the image"""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (worn, skin), (true_worn, true_skin) = write_tables(data / "person_crops", folder).values()
        given = f"task.data.train={folder}"
        labels, numbers = (
            train(each, given, cache=folder / ".cache") for each in ("garments", "skin")
        )
    usual = np.broadcast_to(worn.mean(0) >= 0.5, true_worn.shape)
    record("garments", "labels", worn.shape[1])
    record("garments: mean AP", "%", 100 * labels["mean_ap"])
    record("garments: mean AP of a constant", "%", 100 * true_worn.mean(0)[true_worn.any(0)].mean())
    record("garments: F1", "%", 100 * labels["f1"])
    hits = 2 * (usual & true_worn).sum() / (usual.sum() + true_worn.sum())
    record("garments: F1 of the usual ones", "%", 100 * hits)
    record("skin: absolute error", "points", numbers["abs_error"])
    record("skin: absolute error of the median", "points", abs(true_skin - np.median(skin)).mean())
    record("skin: R squared", "", numbers["r2"])


def simclr(data: Path) -> None:
    """a linear probe on EuroSAT, after SimCLR and on random weights"""
    given = f"task.data={data / 'eurosat'}"
    with tempfile.TemporaryDirectory() as run:
        train("simclr", given, *["train.epochs=0.05"] * SMOKE, "--out", run)
        after = record(
            "after SimCLR", "%", 100 * train("probe", given, f"init_from={run}")["accuracy"]
        )
    before = record("on random weights", "%", 100 * train("probe", given)["accuracy"])
    record("gain", "points", after - before, target="8")


if __name__ == "__main__":
    main(tables, simclr)
