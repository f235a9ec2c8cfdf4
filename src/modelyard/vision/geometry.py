"""Where to crop an image and how to resize the crop: our way, and Model Garden's two."""

import math
import random

import numpy as np
import torch
from timm.data import RandomResizedCropAndInterpolation

from modelyard.data.media.resize import resize
from modelyard.vision.config import GARDEN_CROP, Geometry

Range = tuple[float, float]
Box = tuple[int, int, int, int]
"""Top, left, height and width."""

INTERPOLATIONS: dict[Geometry, str] = {
    "standard": "bicubic",
    "garden": "tensorflow-bilinear",
    "garden_vision": "tensorflow2-bilinear",
}


def centre_box(height: int, width: int, crop: float, geometry: Geometry) -> tuple[int, int, int]:
    """The side, top and left of the centre square."""
    if geometry == "standard":
        side = max(1, round(min(height, width) * crop))
        return side, (height - side) // 2, (width - side) // 2
    side = max(1, int(min(height, width) * crop + 1e-9))  # or 240 / 272 * 272 would give 239
    if geometry == "garden":
        return side, (height - side + 1) // 2, (width - side + 1) // 2
    exact = min(height, width) * crop
    return side, int((height - exact) / 2), int((width - exact) / 2)


def random_box(pixels: np.ndarray, area: Range, ratio: Range, geometry: Geometry) -> Box:
    rows, columns = pixels.shape[:2]
    if geometry == "garden":
        return _distorted_box(rows, columns, area, ratio, attempts=100)
    if geometry == "garden_vision":
        box = _distorted_box(rows, columns, area, ratio, attempts=10)
        side, top, left = centre_box(rows, columns, GARDEN_CROP, geometry)
        return (top, left, side, side) if box[2:] == (rows, columns) else box
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    return RandomResizedCropAndInterpolation.get_params(image, area, ratio)


def _distorted_box(rows: int, columns: int, area: Range, ratio: Range, attempts: int) -> Box:
    """As TensorFlow samples: the aspect and then the height are uniform, not the area."""
    least, most = (share * rows * columns for share in area)
    for _ in range(attempts):
        aspect = random.uniform(*ratio)
        lowest = max(1, round(math.sqrt(least / aspect)))
        highest = min(round(math.sqrt(most / aspect)), rows, int((columns + 0.5 - 1e-7) / aspect))
        if lowest > highest:
            continue
        height = random.randint(lowest, highest)
        width = round(height * aspect)
        if 0 < width <= columns and least <= height * width <= most:
            top, left = random.randint(0, rows - height), random.randint(0, columns - width)
            return top, left, height, width
    return 0, 0, rows, columns


def to_square(pixels: np.ndarray, size: int, geometry: Geometry) -> np.ndarray:
    """uint8 HxWx3 in and out."""
    if geometry == "standard" or pixels.shape[:2] == (size, size):
        return resize(pixels, size, size)
    offset = 0.5 if geometry == "garden_vision" else 0
    rows = _interpolate(pixels.reshape(len(pixels), -1), size, offset).reshape(size, -1, 3)
    columns = _interpolate(rows.transpose(1, 0, 2).reshape(rows.shape[1], -1), size, offset)
    return np.rint(columns).astype(np.uint8).reshape(size, size, 3).transpose(1, 0, 2)


def _interpolate(rows: np.ndarray, size: int, offset: float) -> np.ndarray:
    """Without antialiasing. TensorFlow 2 puts a pixel's centre at the offset 0.5, and 1 at 0."""
    places = ((np.arange(size) + offset) * len(rows) / size - offset).clip(0)
    first = places.astype(np.intp)
    share = (places - first).astype(np.float32)[:, None]
    return rows[first] * (1 - share) + rows[np.minimum(first + 1, len(rows) - 1)] * share


def nearest(ids: np.ndarray, height: int, width: int) -> np.ndarray:
    """A mask, resized so that pixel centres line up as they do in the resized image."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(ids.shape, (height, width), strict=True)
    )
    return ids[rows][:, columns]
