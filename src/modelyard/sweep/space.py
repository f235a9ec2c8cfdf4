"""The search space: which overrides are choices or ranges, and what values they stand for."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelyard.config.syntax import scalar
from modelyard.errors import InputError

Point = dict[str, str]
"""A value for each swept key, spelled as in an override."""

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
_TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
_LARGEST = 1e15


@dataclass(frozen=True)
class Choices:
    """`key=a,b,c`."""

    values: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join(self.values)

    @property
    def extremes(self) -> Sequence[str]:
        return self.values


@dataclass(frozen=True)
class Range:
    """`key=low..high`, with both ends."""

    low: float
    high: float
    whole: bool

    @property
    def log(self) -> bool:
        return self.low > 0 and self.high / self.low > 9.999

    def __str__(self) -> str:
        kind, (low, high) = "whole numbers" if self.whole else "numbers", self.extremes
        return f"{kind} from {low} to {high}" + (", on a log scale" if self.log else "")

    @property
    def extremes(self) -> Sequence[str]:
        return [str(int(end) if self.whole else end) for end in (self.low, self.high)]

    def spelled(self, value: float) -> str:
        """Rounded to about three digits, so that it can be read and typed again."""
        if self.whole:
            return str(int(value))
        scale = value if self.log else (self.high - self.low) / 2
        value = round(value, 2 - math.floor(math.log10(scale)))
        return str(min(max(value, self.low), self.high))


Space = Mapping[str, Choices | Range]


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], Space]:
    """The overrides that are fixed, and the space that the others span."""
    fixed, space = list[str](), dict[str, Choices | Range]()
    keys = [each.partition("=")[0].strip() for each in overrides]
    for key, override in zip(keys, overrides, strict=True):
        # Another trainer's flag has commas of its own, as in --dataset=a,b.
        axis = None if key.startswith("--") else _axis(key, override.partition("=")[2].strip())
        if axis is None:
            fixed.append(override)
        elif keys.count(key) > 1:
            raise InputError(f"{key} is given twice. Give all its values at once, as {key}=a,b,c.")
        else:
            space[key] = axis
    return fixed, space


def _axis(key: str, text: str) -> Choices | Range | None:
    if match := _RANGE.fullmatch(text):
        low, high = map(float, match.groups())
        if not -_LARGEST <= low < high <= _LARGEST:
            raise InputError(
                f"{key}={text}: a range is LOW..HIGH, with the lower end first, and both within "
                f"{_LARGEST:g} of 0."
            )
        return Range(low, high, all(end.lstrip("+-").isdecimal() for end in match.groups()))
    values = _between_commas(text)
    if len(values) == 1 or os.path.exists(text):  # noqa: PTH110 (Path raises if too long)
        return None
    if not all(values):
        raise InputError(f"{key}={text}: a choice is empty. Write a,b,c without spaces.")
    if any(map(_RANGE.fullmatch, values)):
        raise InputError(f"{key}={text}: give choices or a range, not both.")
    if len(set(map(scalar, values))) < len(values):
        raise InputError(f"{key}={text}: a choice is given twice. Keep one.")
    return Choices(tuple(values))


def _between_commas(text: str) -> list[str]:
    """A comma within brackets or quotes is part of its value."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[{(") - (token in "]})")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def grid_size(space: Space) -> int | None:
    """The number of points, if every key has choices."""
    sizes = [len(axis.values) for axis in space.values() if isinstance(axis, Choices)]
    return math.prod(sizes) if len(sizes) == len(space) else None


def corners(space: Space) -> Iterator[Point]:
    """Every combination of the choices and of the ranges' ends. For a grid, that is every point."""
    for values in itertools.product(*(axis.extremes for axis in space.values())):
        yield dict(zip(space, values, strict=True))


def as_overrides(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]
