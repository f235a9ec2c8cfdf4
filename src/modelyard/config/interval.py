"""Lengths of training, written with a unit: 500, 2 epochs, 10000 samples, 10m."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator

_FORM = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *(steps?|epochs?|samples?|s|m|h|)")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


@lru_cache(maxsize=256)  # The loop asks at every step.
def _parse(value: int | str) -> tuple[Fraction, str]:
    match = _FORM.fullmatch(str(value).strip())
    if not match or not Fraction(match[1]):
        raise ValueError(
            "give a positive amount, such as 500 (steps), 2 epochs or 1000 samples; "
            "for checkpoints also a time, such as 30s, 10m or 2h"
        )
    return Fraction(match[1]), match[2] or "steps"


@lru_cache(maxsize=256)
def seconds(interval: int | str) -> float | None:
    """The interval in seconds, if it is a time."""
    amount, unit = _parse(interval)
    return float(amount * _SECONDS[unit]) if unit in _SECONDS else None


def _check_timed(value: int | str) -> int | str:
    _parse(value)
    return value


def _check(value: int | str) -> int | str:
    if seconds(value):
        raise ValueError("a time would make the run depend on the machine; use steps or epochs")
    return value


def _check_duration(value: int | str) -> int | str:
    if not re.fullmatch(r"[\d.]+ *[smh]", str(value).strip()) or not seconds(value):
        raise ValueError("give a time with its unit, such as 90s, 10m or 1.5h")
    return value


Duration = Annotated[int | str, AfterValidator(_check_duration)]
Interval = Annotated[int | str, AfterValidator(_check)]
TimedInterval = Annotated[int | str, AfterValidator(_check_timed)]


@dataclass(frozen=True)
class Pace:
    """Converts intervals to steps. Epochs run into each other, so one may end inside a step."""

    batch_size: int
    epoch_size: int

    @lru_cache(maxsize=256)  # noqa: B019 (a Pace is two numbers)
    def exact(self, interval: int | str) -> Fraction:
        amount, unit = _parse(interval)
        samples = {"step": self.batch_size, "epoch": self.epoch_size, "sample": 1}
        return amount * samples[unit.removesuffix("s")] / self.batch_size

    def steps(self, interval: int | str) -> int:
        return math.ceil(self.exact(interval))

    def due(self, interval: int | str, step: int) -> bool:
        """Whether a whole interval ended during the step that brought the count to `step`."""
        steps, intervals = self.exact(interval).as_integer_ratio()
        return step > 0 and step * intervals // steps > (step - 1) * intervals // steps
