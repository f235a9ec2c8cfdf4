"""Telling which detection is which person, by motion and colours."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from modelyard.data.media.regions import Box, Detection

# Lengths are in body heights, and times in seconds.
_JITTER = 0.05  # of a box's centre
_SPEED = 1.5  # of someone who has been seen once
_ACCELERATION = 0.6
_FORESIGHT = 1.0  # a motion is continued for no longer
_FACES_IN_A_BODY = 5
_SIZE = 0.2  # the usual change in the logarithm of a box's height
_EDGE = 0.01  # of the frame
_STRIPES, _ROWS, _COLUMNS, _LEVELS = 4, 32, 12, 6
_COLOUR_WEIGHT = 20
_MEMORY = 0.7  # the share of a person's size and colours that a new sighting leaves
_YOUNG = 2  # the cost of a track that may be just a second box around someone


def _colours(pixels: np.ndarray, box: Box) -> np.ndarray:
    """A colour histogram for each of a box's horizontal stripes, which favours the middle."""
    left, top, right, bottom = box
    rows = np.linspace(top, bottom, _ROWS + 2)[1:-1].clip(0, pixels.shape[0] - 1)
    columns = np.linspace(left, right, _COLUMNS + 2)[1:-1].clip(0, pixels.shape[1] - 1)
    samples = pixels[np.ix_(rows.astype(int), columns.astype(int))]
    # The root tells dark clothes apart. A sample is shared between its two nearest levels.
    levels = np.sqrt(samples / 255) * (_LEVELS - 1)
    shares = (1 - abs(levels[..., None] - np.arange(_LEVELS))).clip(0)
    shares[..., 0, :] *= np.hanning(_COLUMNS + 2)[1:-1, None] ** 2
    red, green, blue = shares.reshape(_STRIPES, -1, 3, _LEVELS).transpose(2, 0, 1, 3)
    pairs = (red[..., None] * green[..., None, :]).reshape(_STRIPES, -1, _LEVELS**2)
    histograms = (pairs.transpose(0, 2, 1) @ blue).ravel()
    return histograms / histograms.sum()


@dataclass(frozen=True)
class Estimate:
    """What is known of someone: a Kalman filter of constant velocity, a size and colours."""

    subject: str
    time: float
    centre: complex
    size: complex
    unit: float
    """A body's height, in pixels."""
    colours: np.ndarray
    at_edge: bool
    sure: bool
    clear: int = 0
    """How many sightings were sure, and held nobody else."""
    velocity: complex = 0
    covariance: tuple[float, float, float] = (_JITTER**2, 0, _SPEED**2)
    """The centre's variance, its covariance with the velocity, and the velocity's variance."""

    @classmethod
    def of(cls, time: float, detection: Detection, pixels: np.ndarray, sure: bool) -> "Estimate":
        left, top, right, bottom = detection.box
        size = complex(max(right - left, 1), max(bottom - top, 1))
        unit = max(size.real, size.imag) * (_FACES_IN_A_BODY if detection.subject == "faces" else 1)
        height, width = pixels.shape[:2]
        at_edge = min(left / width, top / height, 1 - right / width, 1 - bottom / height) < _EDGE
        centre = complex(left, top) + size / 2
        return cls(
            detection.subject,
            time,
            centre,
            size,
            unit,
            _colours(pixels, detection.box),
            at_edge,
            sure,
        )

    @property
    def is_entering(self) -> bool:
        """Whether only a sliver of them may have been seen."""
        return self.at_edge and self.clear < 2

    @cached_property
    def box(self) -> Box:
        low, high = self.centre - self.size / 2, self.centre + self.size / 2
        return low.real, low.imag, high.real, high.imag

    def at(self, time: float) -> "Estimate":
        step, noise = min(time - self.time, _FORESIGHT), _ACCELERATION**2
        place, both, speed = self.covariance
        covariance = (
            place + 2 * step * both + step**2 * speed + noise * step**3 / 3,
            both + step * speed + noise * step**2 / 2,
            speed + noise * step,
        )
        centre = self.centre + step * self.velocity
        return replace(self, time=time, centre=centre, covariance=covariance)

    def cost(self, seen: "Estimate") -> float:
        """How unlikely a sighting at the same time is to be this person, as a log-likelihood."""
        variance = self._variance(seen)
        distance = abs((seen.centre - self.centre) / self.unit) ** 2 / variance
        # Student's t, since people stop and turn, and are partly hidden.
        motion = 3 * math.log1p(distance / 4) + math.log(variance / _JITTER**2)
        size = 2 * math.log1p((math.log(seen.unit / self.unit) / _SIZE) ** 2)
        looks = size + _COLOUR_WEIGHT * self.contrast(seen)
        return motion + looks / (2 if self.is_entering else 1) + _YOUNG / (1 + self.clear)

    def contrast(self, seen: "Estimate") -> float:
        """From 0 for the same colours to 1 for none in common."""
        return 1 - float(np.sqrt(self.colours * seen.colours).sum())

    def updated(self, seen: "Estimate") -> "Estimate":
        """After a sighting at the same time. A box that holds others too tells only the place."""
        place, both, speed = self.covariance
        variance, error = self._variance(seen), seen.centre - self.centre
        kept = 0 if self.is_entering else _MEMORY if seen.clear or not self.clear else 1
        rest = 1 - place / variance
        return Estimate(
            self.subject,
            self.time,
            self.centre + error * place / variance,
            kept * self.size + (1 - kept) * seen.size,
            kept * self.unit + (1 - kept) * seen.unit,
            kept * self.colours + (1 - kept) * seen.colours,
            seen.at_edge,
            self.sure or seen.sure,
            self.clear + seen.clear,
            self.velocity + error * both / variance,
            (place * rest, both * rest, speed - both**2 / variance),
        )

    def _variance(self, seen: "Estimate") -> float:
        """A box of another size holds a part of someone, or more, so its centre is off."""
        return self.covariance[0] + _JITTER**2 + abs((seen.size - self.size) / self.unit / 4) ** 2


def assign(costs: np.ndarray, limit: float) -> dict[int, int]:
    """Each row's column, at the least cost in all. No pair costs `limit` or more."""
    rows, columns = linear_sum_assignment(np.minimum(costs, limit))
    return {int(i): int(j) for i, j in zip(rows, columns, strict=True) if costs[i, j] < limit}
