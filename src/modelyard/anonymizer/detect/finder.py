"""Searching a whole image with the job's detectors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from modelyard.anonymizer.config import AnonymizeJob
from modelyard.anonymizer.detect import detectors
from modelyard.data.media.regions import (
    Detection,
    Window,
    area,
    hull,
    intersection,
    iou,
    outline,
    outward,
    reframe,
    slices,
)
from modelyard.errors import InputError

_TILE_OVERLAP = 0.25


@dataclass(frozen=True)
class Findings:
    """The result of searching one image."""

    found: list[Detection]
    """What is hidden."""
    weak: list[Detection]
    """What scored just under its threshold and is not hidden, for the review page."""


class Finder:
    """Runs the job's detectors over an image and its tiles, and merges their results."""

    def __init__(self, job: AnonymizeJob) -> None:
        self.job, self.tile = job, job.tile
        self.detectors = []
        for subject, search in job.searches.items():
            try:
                self.detectors.append(detectors.open_detector(subject, search, job.device))
            except InputError:
                if subject != "faces" or job.asks_for_faces:
                    raise
                self.job = job.replace(target="bodies")

    def __call__(self, views: Iterable[np.ndarray], video: bool) -> Findings:
        """The people in any of several renderings of one image."""
        found = merge(
            detection.moved(*window[:2])
            for pixels in views
            for window in windows(pixels.shape[1], pixels.shape[0], self.tile)
            for detector in self.detectors
            for detection in detector(pixels[slices(window)], video)
        )
        return Findings(found, [])


def windows(width: int, height: int, tile: int | None) -> Iterator[Window]:
    """The whole image, then overlapping tiles, in larger sizes too if the image is huge."""
    yield 0, 0, width, height
    while tile and max(width, height) > 1.5 * tile:
        for top, left in product(_starts(height, tile), _starts(width, tile)):
            yield left, top, min(left + tile, width), min(top + tile, height)
        tile *= 4


def _starts(length: int, tile: int) -> list[int]:
    spare = max(length - tile, 0)
    steps = math.ceil(spare / (tile * (1 - _TILE_OVERLAP)))
    return [round(spare * step / max(steps, 1)) for step in range(steps + 1)]


def merge(detections: Iterable[Detection]) -> list[Detection]:
    """Merge the detections of each person into one that includes all their areas."""
    people: list[Detection] = []
    for detection in sorted(detections, key=lambda each: -each.score):
        if not area(detection.box):
            continue
        for index, person in enumerate(people):
            if _repeats(detection, person):
                people[index] = _unite(person, detection)
                break
        else:
            people.append(detection)
    return people


def _repeats(weaker: Detection, stronger: Detection) -> bool:
    if weaker.subject != stronger.subject:
        return False
    inside = area(intersection(weaker.box, stronger.box)) >= 0.95 * area(weaker.box)
    return iou(weaker.box, stronger.box) >= 0.7 or (inside and stronger.mask is None)


def _unite(a: Detection, b: Detection) -> Detection:
    box = hull(a.box, b.box)
    if a.mask is None or b.mask is None:
        return replace(a, box=box, mask=None)
    window = outward(box)
    first, second = (reframe(mask, place, window) for place, mask in map(outline, (a, b)))
    return replace(a, box=window, mask=first | second)
