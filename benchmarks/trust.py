"""The audit, unknown images, calibration and quantised exports, on real data."""

import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import MODELYARD, SMOKE, alternate, in_slices, main, measure, peer
from PIL import Image
from results import ratio, record
from sklearn.metrics import roc_auc_score

import modelyard
from modelyard.runs.table import read_csv
from modelyard.runs.weights import read_card
from modelyard.vision.onnx import noise, open_onnx

SEEDS = range(1 if SMOKE else 3)
FLIPPED, COPIES = 0.08, 120
BLANK = 4  # grey levels of standard deviation
RESNET = ["task.model=resnet18.a1_in1k", "task.image_size=128"]


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder, which holds the cache meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MODELYARD_CACHE"] = f"{folder}/cache"
        yield Path(folder)


def sets(*names: str) -> tuple[str, ...]:
    return ("textures",) if SMOKE else names


def audited(images: Path, issue: str) -> list[dict[str, str]]:
    modelyard.audit(images, folder := images.with_name(f"{images.name}-audit"))
    return [row for row in read_csv(folder / "audit.csv") if row["issue"] == issue]


def labels(data: Path) -> None:
    """8% of the training labels flipped: the share of the first n suspects that are flips"""
    for name in sets("flowers", "eurosat"):
        with scratch() as folder:
            photos = sorted((data / name / "train").glob("*/*.jpg"))
            classes = sorted({photo.parent.name for photo in photos})
            truth = np.array([classes.index(photo.parent.name) for photo in photos])
            features, count = (
                all_features(data / name, photos, folder),
                round(FLIPPED * len(photos)),
            )
            ours, theirs = [], []
            for seed in SEEDS:
                rng, given = np.random.default_rng(seed), truth.copy()
                flips = rng.choice(len(photos), count, replace=False)
                given[flips] = (truth[flips] + rng.integers(1, len(classes), count)) % len(classes)
                for number, (photo, label) in enumerate(zip(photos, given, strict=True)):
                    (place := folder / f"{seed}" / classes[label]).mkdir(
                        parents=True, exist_ok=True
                    )
                    shutil.copy(photo, place / f"{number}.jpg")
                rows = audited(folder / f"{seed}", "label")

                def share(order: list[int], flips: np.ndarray = flips) -> float:
                    return 100 * np.isin(order[: len(flips)], flips).sum() / len(flips)

                ours.append(share([int(Path(row["path"]).stem) for row in rows]))
                np.savez(folder / "features.npz", labels=given, **features)
                rankings = measure(*peer("with_cleanlab.py"), folder / "features.npz").result
                theirs.append({setting: share(order) for setting, order in rankings.items()})
        best = max(theirs[0], key=lambda setting: sum(each[setting] for each in theirs))
        for who, shares in {
            "modelyard": ours,
            f"cleanlab ({best})": [x[best] for x in theirs],
        }.items():
            record(f"{name}: {who}", "%", *shares, target="88" * (shares is ours))
            record(f"{name}: {who}, mean", "%", statistics.mean(shares))


def all_features(images: Path, photos: list[Path], folder: Path) -> dict[str, np.ndarray]:
    """Both kinds that the audit's head chooses between."""
    modelyard.train(images, folder / "layers", ["task.features=layers"])
    model = modelyard.load(folder / "layers")
    with torch.no_grad():
        parts = (photos[start : start + 32] for start in range(0, len(photos), 32))
        features = torch.cat([model.module.features(model.preprocess(x)) for x in parts]).numpy()
    return {"pooled": features[:, : model.module.width], "layers": features}


def altered(photo: Path, kind: int, rng: random.Random, to: Path) -> None:
    """Saved again at a low quality; resized; cropped by up to 8% a side; or cropped and resized."""
    image = Image.open(photo).convert("RGB")
    if kind >= 2:
        left, top, right, bottom = (round(rng.uniform(0, 0.08) * side) for side in image.size * 2)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind % 2:
        scale = rng.uniform(0.5, 0.9) if image.width > 100 else rng.choice([0.75, 1.5])
        image = image.resize([round(side * scale) for side in image.size], Image.BILINEAR)
    image.save(to, quality=85 if kind else rng.randint(50, 80))


def copies(data: Path) -> None:
    """120 altered copies of training images, added to the validation set"""
    for name in sets("flowers", "textures", "eurosat"):
        with scratch() as folder:
            images, rng = shutil.copytree(data / name, folder / name), random.Random(1)
            count, planted = len(list(images.glob("*/*/*.jpg"))), set()
            for number, photo in enumerate(rng.sample(sorted(images.glob("train/*/*")), COPIES)):
                copy = f"val/{photo.parent.name}/copy{number}.jpg"
                altered(photo, number % 4, rng, images / copy)
                planted.add((photo.relative_to(images).as_posix(), copy))
            rows = audited(images, "duplicate")
            greys = {a: np.array(Image.open(images / a).convert("L")) for a, _ in planted}
        # Each row names the image that stays, which may be a third one.
        keeper = {f"{row['split']}/{row['path']}": row["other"] for row in rows}
        missed = [a for a, b in planted if keeper.get(a, a) != keeper.get(b, b)]
        found = COPIES - len(missed)
        record(f"{name}: found", "%", 100 * found / COPIES, target="95")
        blank = sum(int(greys[each].std() < BLANK) for each in missed)
        record(f"{name}: nearly blank, of the {len(missed)} that were missed", "images", blank)
        others = 100 * (len(rows) - found) / count
        record(f"{name}: other pairs", "in 100 images", others, target="at most 1")


def cost(data: Path) -> None:
    """whole default runs from an empty cache, with and without the audit, in turns of a second"""
    for name in sets("textures", "flowers", "eurosat"):
        command = [*MODELYARD, "train", data / name]
        with tempfile.TemporaryDirectory() as caches:
            runs = in_slices(
                {"with": command, "without": [*command, "task.audit=false"]}, Path(caches)
            )
        share = 100 * (1 - runs["without"].seconds / record(name, "s", runs["with"].seconds))
        record(f"{name}: the audit's share", "%", share, target="under 10")


def halved(images: Path, to: Path) -> Path:
    """A copy with every second validation image in a test split, which chooses nothing."""
    shutil.copytree(images, to)
    for photo in sorted(to.glob("val/*/*"))[::2]:
        (to / "test" / photo.parent.name).mkdir(parents=True, exist_ok=True)
        photo.rename(to / "test" / photo.parent.name / photo.name)
    return to


def unknown(data: Path) -> None:
    """the default flower model, on textures, on further flowers, and without each class in turn"""

    def flagged(run: Path, images: Path) -> float:
        return 100 * np.mean([each["unknown"] for each in modelyard.load(run).predict(images)])

    with scratch() as folder:
        modelyard.train(data / "flowers", folder / "whole")
        record("textures", "%", flagged(folder / "whole", data / "textures"), target="95")
        modelyard.train(images := halved(data / "flowers", folder / "flowers"), folder / "half")
        record("flowers that set no threshold", "%", flagged(folder / "half", images / "test"))
        areas = []
        for left in sorted((data / "flowers/train").iterdir())[: 1 if SMOKE else None]:
            without = shutil.ignore_patterns(left.name)
            images = shutil.copytree(data / "flowers", folder / left.name, ignore=without)
            modelyard.train(images, run := folder / f"no-{left.name}")
            results = modelyard.load(run).predict(data / "flowers/val")
            is_new = [Path(each["input"]).parent.name == left.name for each in results]
            areas.append(roc_auc_score(is_new, [each["distance"] for each in results]))
        record("a class that was left out", "AUROC", *areas, target="0.9")


def calibration(data: Path) -> None:
    """the calibration error on images that nothing was fitted to"""
    (name,) = sets("eurosat")
    with scratch() as folder:
        scores = modelyard.train(data / name, folder / "default")["val"]
        record("no options", "", scores["calibration_error"], target="under 0.03")
        steps = [RESNET[0], "task.image_size=64", "train.epochs=3", "task.solve_head=false"]
        run = folder / "tuned"
        scores = modelyard.train(halved(data / name, folder / name), run, steps)["test"]
        raw = modelyard.evaluate(run, checkpoint="last", data=folder / name / "test")["val"]
        record("a fine-tuned ResNet-18", "", scores["calibration_error"])
        record("the same, before it is calibrated", "", raw["calibration_error"])


def rate(run: object, images: torch.Tensor, batch: int) -> float:
    began = time.perf_counter()
    for part in images.split(batch):
        run(part)
    return len(images) / (time.perf_counter() - began)


def quantized(data: Path) -> None:
    """ONNX exports in fp32, int8 and fp16, under onnxruntime"""
    models = {name: (name, []) for name in sets("flowers", "eurosat")}
    for title, (name, keys) in (models | {"ResNet-18": (sets("flowers")[0], RESNET)}).items():
        with scratch() as folder:
            modelyard.train(data / name, folder / "run", keys)
            files = {kind: folder / kind / "model.onnx" for kind in ("fp32", "int8", "fp16")}
            for kind, file in files.items():
                more = {} if kind == "fp32" else {"quantize": kind, "max_drop": 1}
                modelyard.export(folder / "run", file.parent, "onnx", **more)
                scores = modelyard.evaluate(file.parent, data=data / name / "val")["val"]
                record(f"{title}: {kind}", "%", 100 * scores["accuracy"])
                record(f"{title}: {kind}", "MB", file.stat().st_size / 1e6)
            size = files["int8"].stat().st_size / files["fp32"].stat().st_size
            ratio(f"{title}: int8's size", size, "under 0.33")
            card = read_card(folder / "run")
            runners, images = {k: open_onnx(card, v) for k, v in files.items()}, noise(card, 32)
            for batch in (1, 32):
                timed = {kind: partial(rate, run, images, batch) for kind, run in runners.items()}
                rates = alternate(f"{title}, batches of {batch}", "images/s", timed, 7)
                ratio(f"{title}: int8's speed", rates["int8"] / rates["fp32"], "1.5")


if __name__ == "__main__":
    main(labels, copies, cost, unknown, calibration, quantized)
