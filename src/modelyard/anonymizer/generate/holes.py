"""The hole that a generator fills for a person, and the crop around it.

A hole holds the person's region, and is larger where the generator was trained on larger ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from modelyard.data.media.crops import crop_window, data_set_window
from modelyard.data.media.regions import (
    Box,
    Region,
    Window,
    area,
    hull,
    intersection,
    outward,
    reframe,
    region,
)

if TYPE_CHECKING:
    from modelyard.tasks.inpaint.inpainter import Inpainter

_FDH_DILATION = 0.02  # of the square root of the crop's area


@dataclass(frozen=True, eq=False)
class Hole(Region):
    """The pixels that a generator paints."""

    crop: Window
    """What it sees. This may reach beyond the image."""
    person: Region
    """The person without a margin."""
    keypoints: np.ndarray | None = None
    """In pixels of the image."""


def hole_for(
    hidden: Region, faces: Sequence[Region], inpainter: "Inpainter", width: int, height: int
) -> Hole:
    """The hole for a region, with the `faces` that are painted as part of it."""
    found, rule, size = hidden.detection, inpainter.crop, inpainter.size
    person = region(found, 0, width, height) or hidden
    if found.subject == "faces" and inpainter.knows_boxes and found.mask is None:
        hidden = Region(found, hidden.window, np.ones_like(hidden.mask))
    parts, crop = [hidden, *faces], (0, 0, 0, 0)
    if rule == "fdh":
        crop = data_set_window(rule, person, size, width, height)
        radius = int(_FDH_DILATION * math.sqrt(size[0] * size[1])) * (crop[3] - crop[1]) / size[0]
        parts.append(region(found, radius / max(found.scale, 1), width, height) or hidden)
    whole = _united(parts)
    if not rule:
        crop = crop_window(whole, size, width, height)
    elif intersection(crop, whole.window) != whole.window:
        crop = outward(hull(data_set_window(rule, whole, size, width, height), whole.window))
    return Hole(found, whole.window, whole.mask, crop, person)


def _united(parts: Sequence[Region]) -> Region:
    boxes: list[Box] = [each.window for each in parts]
    window = outward(reduce(hull, boxes))
    mask = reduce(np.logical_or, (reframe(each.mask, each.window, window) for each in parts))
    return Region(parts[0].detection, window, mask)


def body_under(face: Region, bodies: Sequence[Region]) -> Region | None:
    """The body that covers most of a face's box, if one covers a quarter of it."""
    box = outward(intersection(face.detection.box, face.window))
    shares = {body: reframe(body.mask, body.window, box).mean() for body in bodies if area(box)}
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] >= 0.25 else None
