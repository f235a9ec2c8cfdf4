"""Comparing frames on small copies: how the camera moved, and what else changed."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import fft

from modelyard.data.media.regions import Box

_SIDE = 256  # the most cells along a frame
_CONTRAST = 20  # of 255 levels; noise and compression change a cell by less
_LEAST_CONTRAST = 6  # in a dark or hazy picture, where people differ from the rest by little


class Thumbnail:
    """A frame as the mean colours of square cells."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._cell = math.ceil(max(pixels.shape[:2]) / _SIDE)
        small = np.asarray(Image.fromarray(pixels).reduce(self._cell))
        self._colours = small.transpose(2, 0, 1).astype(np.int16, order="C")

    def cells(self, boxes: Iterable[Box]) -> np.ndarray:
        """The cells that any of these boxes touches."""
        inside = np.zeros(self._colours.shape[1:], bool)
        for box in boxes:
            left, top, right, bottom = (max(each / self._cell, 0) for each in box)
            inside[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
        return inside

    def seen_in(self, other: "Thumbnail", hidden: Iterable[Box] = ()) -> np.ndarray:
        """The cells that the other frame shows too, outside its `hidden` boxes."""
        down, across = self._shift(other)
        height, width = self._colours.shape[1:]
        here = _overlap(down, height), _overlap(across, width)
        there = _overlap(-down, height), _overlap(-across, width)
        seen = np.zeros((height, width), bool)
        # Each must lie in the other's range, or a thin thing could vanish beside an edge.
        same = self._fits(here, other, there) & other._fits(there, self, here)
        seen[here] = same & ~other.cells(hidden)[there]
        return seen

    def _fits(
        self, here: tuple[slice, slice], other: "Thumbnail", there: tuple[slice, slice]
    ) -> np.ndarray:
        colours, (low, high) = self._colours[:, *here], other._range
        return np.logical_and.reduce((low[:, *there] <= colours) & (colours <= high[:, *there]))

    @cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        """The colours that each cell could have after a move by half a cell."""
        low = high = self._colours
        for axis in (1, 2):
            low = (low + _with_neighbours(np.minimum, low, axis)) // 2
            high = (high + _with_neighbours(np.maximum, high, axis)) // 2
        contrast = int(np.clip(self._colours[:, ::4, ::4].std() / 2, _LEAST_CONTRAST, _CONTRAST))
        return low - contrast, high + contrast

    @cached_property
    def _phases(self) -> np.ndarray:
        grey = self._colours.mean(0, np.float32)
        height, width = grey.shape
        window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)
        spectrum = fft.rfft2((grey - grey.mean()) * window)
        return spectrum / (np.abs(spectrum) + 1e-3)

    def _shift(self, other: "Thumbnail") -> tuple[int, int]:
        """How far the picture has moved since the other frame, by phase correlation."""
        height, width = shape = self._colours.shape[1:]
        match = fft.irfft2(self._phases * other._phases.conj(), shape)
        row, column = divmod(int(match.argmax()), width)
        down, across = row - height * (2 * row > height), column - width * (2 * column > width)
        # On a plain background, the peak follows a person and not the camera.
        moved = np.roll(other._colours, (down, across), (1, 2))
        changed = [
            (abs(self._colours - each) > _CONTRAST).sum() for each in (moved, other._colours)
        ]
        return (down, across) if changed[0] < changed[1] else (0, 0)


def _with_neighbours(extreme: np.ufunc, values: np.ndarray, axis: int) -> np.ndarray:
    """A minimum or maximum filter of three cells. SciPy's is over ten times as slow."""
    result = values.copy()
    source, target = values.swapaxes(0, axis), result.swapaxes(0, axis)
    extreme(target[1:], source[:-1], out=target[1:])
    extreme(target[:-1], source[1:], out=target[:-1])
    return result


def _overlap(shift: int, length: int) -> slice:
    return slice(max(shift, 0), length + min(shift, 0))
