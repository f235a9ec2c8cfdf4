"""An annotation's box, angle and outline, in whichever form they come, as one detection."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modelyard.anonymizer.config import CocoConfig
from modelyard.anonymizer.given.file import Annotation
from modelyard.data.media.regions import (
    Box,
    Detection,
    area,
    from_mask,
    intersection,
    outline,
    outward,
    reframe,
)
from modelyard.data.sources import coco

_BBOX_MODES = {  # Detectron2's
    0: ("xyxy", "pixels"),
    1: ("xywh", "pixels"),
    2: ("xyxy", "fractions"),
    3: ("xywh", "fractions"),
    4: ("cxcywh", "pixels"),
}
_FRACTION_LIMIT = 1.5  # A fraction passes 1 where a person reaches beyond the image.
_HALF_DIAGONAL = math.sqrt(0.5)  # of a pixel


def detection(
    subject: str, given: Annotation, config: CocoConfig, width: int, height: int
) -> Detection:
    """Raises ValueError, with the key to set if one would help."""
    found = _shape(subject, given, config, width, height)
    if not given.keypoints or len(given.keypoints) % 3:
        return found
    left, top, right, bottom = found.box
    points = np.reshape(given.keypoints, (-1, 3))
    places = points[:, :2] * _scale(config.units, width, height) - (left, top)
    keypoints = np.column_stack([places / (right - left, bottom - top), points[:, 2] > 0])
    return replace(found, keypoints=keypoints)


def _shape(
    subject: str, given: Annotation, config: CocoConfig, width: int, height: int
) -> Detection:
    if config.units == "auto" and _in_fractions(given):
        raise ValueError(
            "its coordinates are no more than about 1, and are read as pixels, not shares. For "
            "shares of the image, set coco.units=fractions."
        )
    box = _box(given, config, width, height) if given.bbox else None
    shape = given.segmentation
    if isinstance(shape, list):
        scale = _scale(config.units, width, height)
        shape = [[value * scale[n % 2] for n, value in enumerate(polygon)] for polygon in shape]
    angles = _angles(given, config) if box else []
    sides = box and (box[0], box[1], box[2] - box[0], box[3] - box[1])
    plain = coco.Annotation.model_construct(
        image_id=given.image_id,
        category_id=given.category_id,
        bbox=None if angles else sides,
        segmentation=shape,
        score=given.score,
    )
    if not (box and angles):
        return coco.detection(subject, plain, width, height)
    mask = _turned(box, angles, width, height)
    if shape:  # Tools differ on whether an outline is turned already, so it only adds.
        window, part = outline(coco.detection(subject, plain, width, height))
        mask |= reframe(part, window, (0, 0, width, height))
    if found := from_mask(subject, mask, given.score):
        return found
    raise ValueError(f"the annotation at {given.bbox} covers no pixel.")


def _in_fractions(given: Annotation) -> bool:
    parts = list(given.segmentation) if isinstance(given.segmentation, list) else []
    if parts:
        parts = [[value for polygon in parts for value in polygon]]
    if given.bbox and given.bbox_mode is None and any(given.bbox[2:4]):
        parts.append(given.bbox[:4])
    return any(max(part) <= _FRACTION_LIMIT for part in parts)


def _scale(units: str, width: int, height: int) -> tuple[float, float]:
    whole = {"fractions": 1, "percent": 100}.get(units)
    return (width / whole, height / whole) if whole else (1, 1)


def _box(given: Annotation, config: CocoConfig, width: int, height: int) -> Box:
    """The box in pixels, before it is turned."""
    assert given.bbox
    form: str = config.bbox
    units: str = config.units
    if given.bbox_mode is not None:
        form, units = _BBOX_MODES[given.bbox_mode]
    if form == "auto" and (len(given.bbox) == 5 or units == "fractions"):
        angle = ", and coco.angle to degrees or radians" if len(given.bbox) == 5 else ""
        raise ValueError(
            f"the bbox {given.bbox} may start at a corner or at the centre. Set coco.bbox to "
            f"xywh, xyxy or cxcywh{angle}."
        )
    across, down = _scale(units, width, height)
    a, b, c, d = np.multiply(given.bbox[:4], (across, down, across, down)).tolist()
    if form == "cxcywh":
        a, b = a - c / 2, b - d / 2
    if form != "xyxy":
        c, d = a + c, b + d
    return min(a, c), min(b, d), max(a, c), max(b, d)


def _angles(given: Annotation, config: CocoConfig) -> list[float]:
    """The turns to cover, in radians clockwise. None are listed for an upright box."""
    if given.rotation:
        return [math.radians(given.rotation)]
    beside = None if config.angle == "ignore" else given.angle
    angle = given.bbox[4] if given.bbox and len(given.bbox) == 5 else beside
    if not angle:
        return []
    if given.bbox_mode == 4:
        return [-math.radians(angle)]
    if config.angle in (None, "ignore"):
        raise ValueError(
            f"the bbox {given.bbox} has an angle of {angle:g}. Set coco.angle to degrees or "
            "radians, or to ignore if a number beside the box does not turn it."
        )
    angle = math.radians(angle) if config.angle == "degrees" else angle
    return [angle, -angle]


def _turned(box: Box, angles: Sequence[float], width: int, height: int) -> np.ndarray:
    """The image's pixels that the box touches, when turned about its centre by any angle."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    across, down = box[2] - x + _HALF_DIAGONAL, box[3] - y + _HALF_DIAGONAL
    reach, image = math.hypot(across, down), (0, 0, width, height)
    window = outward(intersection((x - reach, y - reach, x + reach, y + reach), image))
    if not area(window):
        return np.zeros((height, width), bool)
    columns = np.arange(window[0], window[2], dtype=np.float32) + 0.5 - x
    rows = np.arange(window[1], window[3], dtype=np.float32)[:, None] + 0.5 - y
    mask = np.zeros((len(rows), len(columns)), bool)
    for angle in angles:
        cos, sin = math.cos(angle), math.sin(angle)
        inside = abs(columns * cos + rows * sin) <= across
        mask |= inside & (abs(rows * cos - columns * sin) <= down)
    return reframe(mask, window, image)
