"""For the anonymiser's tests, in which a person is a red patch."""

import json
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from modelyard.anonymizer.detect import detectors
from modelyard.cli.main import _run
from modelyard.data.media.regions import Detection
from modelyard.errors import InputError

RED = (255, 0, 0)
MASK = ("--method", "mask")


def anonymize(*arguments):
    """The command's exit status."""
    return _run(["anonymize", *map(str, arguments)])


def is_red(pixels):
    pixels = np.asarray(pixels).astype(int)
    return (pixels[..., 0] > 180) & (pixels[..., 1] < 80) & (pixels[..., 2] < 80)


def find_red(monkeypatch, finds=lambda pixels: True, subjects=("bodies",)):
    """Make red patches these subjects. Returns the shapes that their detectors are then shown."""
    shown = []

    def open_detector(subject, search, device):
        def detect(pixels, video):
            shown.append(pixels.shape[:2])
            found = ndimage.find_objects(ndimage.label(is_red(pixels))[0]) if finds(pixels) else []
            return [Detection(subject, (x.start, y.start, x.stop, y.stop), 0.9) for y, x in found]

        return detect if subject in subjects else lambda pixels, video: []

    monkeypatch.setattr(detectors, "open_detector", open_detector)
    monkeypatch.setattr(detectors, "open_segmenter", lambda *_: lambda pixels, found: list(found))
    return shown


def refuse_faces(monkeypatch):
    """Make the face detector fail to load."""
    opened = detectors.open_detector

    def open_detector(subject, *more):
        if subject == "faces":
            raise InputError("no network")
        return opened(subject, *more)

    monkeypatch.setattr(detectors, "open_detector", open_detector)


def scene(width=64, height=48, person=(10, 8, 26, 40), seed=0):
    pixels = np.random.default_rng(seed).integers(90, 170, (height, width, 3), np.uint8)
    if person:
        pixels[person[1] : person[3], person[0] : person[2]] = RED
    return pixels


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def load(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def coco(people, path="given.json", **image):
    """Write {file name: annotations} as a COCO file. Returns the option that reads it."""
    content = {
        "images": [{"id": name, "file_name": name, **image} for name in people],
        "annotations": [
            {"image_id": name, "category_id": 1, **each}
            for name, annotations in people.items()
            for each in annotations
        ],
        "categories": [{"id": i, "name": n} for i, n in enumerate(["person", "face", "dog"], 1)],
    }
    Path(path).write_text(json.dumps(content))
    return "--detections", path


BOXES = st.builds(
    lambda x, y, across, down: (x, y, x + across, y + down),
    *[st.floats(0, 90)] * 2,
    *[st.floats(1, 120)] * 2,
)
