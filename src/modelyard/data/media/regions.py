"""Where a person is: a box, perhaps with an outline, and the pixels that this covers."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the upright image."""
Window = tuple[int, int, int, int]

DOUBTFUL = 0.7
"""Scores below this are doubtful."""

_MIN_MARGIN = 2  # pixels, because small people's boxes are relatively the least exact


@dataclass(frozen=True, eq=False)
class Detection:
    """A person, a face or another subject that a detector found."""

    subject: str
    """`bodies`, `faces`, or a name that the user chose."""
    box: Box
    score: float = 1.0
    mask: np.ndarray | None = None
    """Bool, at any resolution, spanning the box. Without it the box is covered whole."""
    identity: int | None = None
    """The same for one person throughout a video."""
    bridged: bool = False
    """Inferred from other frames."""
    keypoints: np.ndarray | None = None
    """Rows of x, y and whether the point is visible, with x and y as fractions of the box."""

    @property
    def scale(self) -> float:
        return math.sqrt(area(self.box))

    def moved(self, x: float, y: float, across: float = 1, down: float = 1) -> "Detection":
        """Stretched about the origin, and then shifted."""
        left, top, right, bottom = self.box
        box = (left * across + x, top * down + y, right * across + x, bottom * down + y)
        return replace(self, box=box)


@dataclass(frozen=True, eq=False)
class Region:
    """The pixels to replace for one detection: those of `mask`, which fills `window`."""

    detection: Detection
    window: Window
    mask: np.ndarray

    @property
    def slices(self) -> tuple[slice, slice]:
        return slices(self.window)


class Turn(NamedTuple):
    """How stored pixels are shown: the axes may be swapped, and then each may be reversed."""

    swap: bool = False
    down: int = 1
    across: int = 1

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.swap else (width, height)

    def upright(self, array: np.ndarray) -> np.ndarray:
        return (array.swapaxes(0, 1) if self.swap else array)[:: self.down, :: self.across]

    def stored(self, array: np.ndarray) -> np.ndarray:
        """Undoes `upright`."""
        array = array[:: self.down, :: self.across]
        return array.swapaxes(0, 1) if self.swap else array

    def detection(self, stored: Detection, width: int, height: int) -> Detection:
        """Where a detection on the stored pixels lies in the upright image of this size."""
        left, top, right, bottom = stored.box
        if self.swap:
            left, top, right, bottom = top, left, bottom, right
        if self.across < 0:
            left, right = width - right, width - left
        if self.down < 0:
            top, bottom = height - bottom, height - top
        mask = None if stored.mask is None else self.upright(stored.mask)
        if (points := stored.keypoints) is not None:
            points = points[:, [1, 0, 2] if self.swap else [0, 1, 2]]
            points = np.where([self.across < 0, self.down < 0, False], 1 - points, points)
        return replace(stored, box=(left, top, right, bottom), mask=mask, keypoints=points)


def area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def intersection(a: Box, b: Box) -> Box:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def hull(a: Box, b: Box) -> Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def grow(box: Box, reach: float) -> Box:
    return box[0] - reach, box[1] - reach, box[2] + reach, box[3] + reach


def iou(a: Box, b: Box) -> float:
    shared = area(intersection(a, b))
    return shared and shared / (area(a) + area(b) - shared)


def outward(box: Box) -> Window:
    return math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])


def slices(window: Window, origin: Window = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """Rows and columns of `window` in an array that fills `origin`."""
    x, y = origin[:2]
    return slice(window[1] - y, window[3] - y), slice(window[0] - x, window[2] - x)


def reframe(array: np.ndarray, window: Window, wanted: Window) -> np.ndarray:
    """The part `wanted` of an array that fills `window`, with zeros where it has none."""
    result = np.zeros((wanted[3] - wanted[1], wanted[2] - wanted[0], *array.shape[2:]), array.dtype)
    if area(shared := outward(intersection(window, wanted))):
        result[slices(shared, wanted)] = array[slices(shared, window)]
    return result


def stretch(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize a mask so that it can only grow: a pixel that it touches at all is in."""
    if mask.shape == (height, width):
        return mask
    image = Image.fromarray(mask.astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) > 0


def from_mask(subject: str, mask: np.ndarray, score: float) -> Detection | None:
    """The detection for a mask of the whole image, if that is not empty."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        return None
    window = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
    return Detection(subject, window, score, mask[slices(window)].copy())


def outline(detection: Detection) -> tuple[Window, np.ndarray]:
    """The whole pixels that a detection touches."""
    window = left, top, right, bottom = outward(detection.box)
    if detection.mask is None:
        return window, np.ones((bottom - top, right - left), bool)
    return window, stretch(detection.mask, right - left, bottom - top)


def dilate(mask: np.ndarray, radius: float) -> np.ndarray:
    """Grow by a disc, within the array."""
    from scipy.ndimage import distance_transform_edt

    return distance_transform_edt(~mask) <= radius if mask.any() else mask


def region(
    detection: Detection, margin: float, width: int, height: int, ellipse: bool = False
) -> Region | None:
    """What is covered for a detection; None if that is outside the image.

    With `ellipse`, the margin around a box is rounded. The box itself is always covered.
    """
    reach = max(margin * detection.scale, _MIN_MARGIN) if margin else 0
    grown = grow(detection.box, reach)
    window = left, top, right, bottom = outward(intersection(grown, (0, 0, width, height)))
    if not area(window):
        return None
    if detection.mask is not None:
        place, mask = outline(detection)
        return Region(detection, window, dilate(reframe(mask, place, window), reach))
    if not ellipse:
        return Region(detection, window, np.ones((bottom - top, right - left), bool))
    x = 2 * (np.arange(left, right) + 0.5 - grown[0]) / (grown[2] - grown[0]) - 1
    y = 2 * (np.arange(top, bottom) + 0.5 - grown[1]) / (grown[3] - grown[1]) - 1
    mask = x**2 + y[:, None] ** 2 <= 1
    if area(box := outward(intersection(detection.box, window))):
        mask[slices(box, window)] = True
    return Region(detection, window, mask)
