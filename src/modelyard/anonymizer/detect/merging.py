"""Making one list of people from the detections of many searches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from modelyard.data.media.regions import Detection, area, grow, hull, outline, outward, reframe

_SAME, _SAME_FACE = 0.7, 0.4  # IoU. Two people overlap far more often than two faces do.
_INSIDE = 0.95  # of the weaker box
_NEIGHBOURS, _NEAR = 16, 5  # Someone with so many others within so many scales is in a crowd.
_CROWD_MARGIN = 0.25
_FOREGROUND = 1 / 8  # of the image's scale. Anyone larger stands before a crowd, not in it.


def merge(detections: Iterable[Detection], known: Sequence[Detection] = ()) -> list[Detection]:
    """Merge the detections of each person into one that includes all their areas.

    Those that repeat a `known` one are left out.
    """
    ordered = sorted((each for each in detections if area(each.box)), key=lambda e: -e.score)
    people = list(known)
    # A stadium has thousands, so each is compared with all the others at once.
    rows = np.array([_row(each) for each in [*known, *ordered]])
    subjects = np.array([each.subject for each in [*known, *ordered]])
    for detection in ordered:
        index = len(people)
        same = _repeats(detection, rows[:index]) & (subjects[:index] == detection.subject)
        if same.any():
            index = int(same.argmax())
            people[index] = _unite(people[index], detection)
        else:
            people.append(detection)
        rows[index], subjects[index] = _row(people[index]), detection.subject
    return people[len(known) :]


def _row(detection: Detection) -> tuple[float, ...]:
    return *map(float, detection.box), area(detection.box), detection.mask is None


def _repeats(weaker: Detection, stronger: np.ndarray) -> np.ndarray:
    low, high, (areas, is_box) = stronger[:, :2], stronger[:, 2:4], stronger[:, 4:].T
    sides = np.minimum(high, weaker.box[2:]) - np.maximum(low, weaker.box[:2])
    shared, own = sides.clip(0).prod(1), area(weaker.box)
    same = _SAME_FACE if weaker.subject == "faces" else _SAME
    return (shared >= same * (own + areas - shared)) | (is_box * shared >= _INSIDE * own)


def _unite(a: Detection, b: Detection) -> Detection:
    box = hull(a.box, b.box)
    if a.mask is None or b.mask is None:
        return replace(a, box=box, mask=None)
    window = outward(box)
    first, second = (reframe(mask, place, window) for place, mask in map(outline, (a, b)))
    return replace(a, box=window, mask=first | second)


def pad_crowds(found: Sequence[Detection], width: int, height: int) -> list[Detection]:
    """Give people in a crowd a wider box, which also covers those who were missed between them."""
    largest = _FOREGROUND * math.sqrt(width * height)
    bodies = [each for each in found if each.subject == "bodies" and each.scale < largest]
    centres = np.reshape([each.box for each in bodies], (-1, 2, 2)).mean(1)
    scales = np.array([each.scale for each in bodies])
    padded = {}
    for each, centre in zip(bodies, centres, strict=True):
        near = np.linalg.norm(centres - centre, axis=1) < _NEAR * np.minimum(scales, each.scale)
        if near.sum() > _NEIGHBOURS:
            padded[each] = replace(each, box=grow(each.box, _CROWD_MARGIN * each.scale), mask=None)
    return [padded.get(each, each) for each in found]
