"""The anonymiser on photos: how much of the people it covers, and how much else."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from harness import MODELYARD, SMOKE, main, measure
from PIL import Image
from results import record

SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
VISIBLE = 2  # in COCO's keypoints, of which the first three are the nose and the eyes
SETTINGS = {
    "defaults": [],
    "boxes": ["--boxes"],
    "quickest": ["--boxes", "closer=false"],
    "faces alone": ["--target", "faces"],
}


def truth(annotation, height, width):
    shape = annotation["segmentation"]
    if isinstance(shape, dict):
        runs = np.repeat(np.arange(len(shape["counts"])) % 2, shape["counts"])
        return runs.reshape(width, height).T.astype(bool)
    mask = np.zeros((height, width), np.uint8)
    for polygon in shape:
        cv2.fillPoly(mask, [np.rint(polygon).astype(np.int32).reshape(-1, 2)], 1)
    return mask.astype(bool)


def shares(annotations, covered, changed):
    """For one photo: what is measured, how much of it is covered, and how much there is."""
    people, crowds = np.zeros_like(covered), np.zeros_like(covered)
    for annotation in annotations:
        mask = truth(annotation, *covered.shape)
        if annotation["iscrowd"]:
            crowds |= mask
            continue
        people |= mask
        size = next(name for name, (_, high) in SIZES.items() if annotation["area"] <= high)
        yield f"{size} people, 95% covered", covered[mask].mean() >= 0.95, 1
        face = np.reshape(annotation["keypoints"], (-1, 3))[:3]
        x, y, _ = face[face[:, 2] == VISIBLE].T
        if face[0, 2] == VISIBLE and len(x) > 1:
            yield "faces", covered[y, x].all(), 1
    background = ~(people | crowds)
    for name, mask in {"people": people, "crowds": crowds, "background": background}.items():
        yield f"pixels of {name}", covered[mask].sum(), mask.sum()
    yield "pixels of background that a blur changes", changed[background].sum(), background.sum()


def coco(data):
    """coco_people val. The time is of the whole command, with an empty cache."""
    labels = json.loads((data / "coco_people/annotations/person_keypoints_val.json").read_text())
    images = labels["images"][: 1 if SMOKE else None]
    faces = [f"faces.detector={path}" for path in data.glob("yunet/*.onnx")]
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        photos.mkdir()
        for image in images:  # As PNG and free of pure black, so that black is what was covered.
            pixels = np.array(
                Image.open(data / "coco_people/val" / image["file_name"]).convert("RGB")
            )
            pixels[~pixels.any(-1), 2] = 1
            Image.fromarray(pixels).save(photos / f"{image['id']}.png")
        for setting, options in SETTINGS.items():
            blurred, masked, cache = (Path(scratch, setting, each) for each in "bmc")
            command = [*MODELYARD, "anonymize", photos, *faces, *options]
            first = measure(*command, "--to", blurred, cache=cache)
            again = measure(*command, "--to", masked, "method=mask", "fill=black", cache=cache)
            record(f"{setting}: time", "s a photo", first.seconds / len(images))
            record(f"{setting}: another method", "s a photo", again.seconds / len(images))
            totals = defaultdict(lambda: np.zeros(2, int))
            for image in images:
                original, blur, mask = (
                    np.asarray(Image.open(folder / f"{image['id']}.png"))
                    for folder in (photos, blurred, masked)
                )
                own = [each for each in labels["annotations"] if each["image_id"] == image["id"]]
                for name, *counts in shares(own, ~mask.any(-1), (blur != original).any(-1)):
                    totals[name] += counts
            for name, (hidden, total) in sorted(totals.items()):
                if name.startswith("pixels"):
                    record(f"{setting}: {name}", "%", 100 * hidden / max(total, 1))
                else:
                    record(f"{setting}: {name}", f"of {total}", int(hidden))


if __name__ == "__main__":
    main(coco)
