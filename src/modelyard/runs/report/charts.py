"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_low
from typing import Any

from modelyard.runs.report.markup import Html, is_number, note, panel_box, tag

_WIDTH, _HEIGHT = 280, 190
_RIGHT, _TOP, _BOTTOM = 268, 10, 152
_MAX_POINTS = 250  # about one a pixel
_MAX_DOTS = 30
COLORS = 8  # as many as report.css defines

_Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line. Points that are not pairs of finite numbers are left out, and counted."""

    name: str
    points: Sequence[Sequence[Any]]
    color: int
    dashed: bool = False


@dataclass(frozen=True)
class _Axis:
    """The range and tick labels of a linear or logarithmic axis."""

    low: float  # both ends are exponents if `log`
    high: float
    log: bool
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)


def line_chart(title: object, x_name: object, series: Sequence[Series]) -> Html:
    """A panel with the chart, its legend, and a note on whatever is not drawn as logged."""
    lines = [sorted((x, y) for x, y in s.points if _finite(x) and _finite(y)) for s in series]
    notes = [
        note(f"{s.name}: {lost:,} of {len(s.points):,} values not finite.")
        for s, line in zip(series, lines, strict=True)
        if (lost := len(s.points) - len(line))
    ]
    if not any(lines):
        return panel_box(title, *(notes or [note("No values.")]))
    if any(len(line) > _MAX_POINTS for line in lines):
        notes.append(note("Averaged; the band is the range."))

    x_axis = _axis([x for line in lines for x, _ in line], widen=False)
    y_axis = _axis([y for line in lines for _, y in line], widen=True)
    left = 12 + 6.5 * max(3, *map(len, y_axis.ticks.values()))

    def place_x(x: float) -> float:
        return round(left + x_axis.share(x) * (_RIGHT - left), 1)

    def place_y(y: float) -> float:
        return round(_BOTTOM - y_axis.share(y) * (_BOTTOM - _TOP), 1)

    parts = [tag("text", x_name, x=(left + _RIGHT) / 2, y=_HEIGHT - 4, class_="x-name")]
    for value, label in y_axis.ticks.items():
        y = place_y(value)
        parts.append(tag("line", x1=left, x2=_RIGHT, y1=y, y2=y, class_="rule"))
        parts.append(tag("text", label, x=left - 7, y=y, class_="y"))
    for value, label in x_axis.ticks.items():
        x = place_x(value)
        parts.append(tag("line", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 4, class_="rule"))
        parts.append(tag("text", label, x=x, y=_BOTTOM + 17, class_="x"))
    for s, line in zip(series, lines, strict=True):
        if line:
            parts.append(_draw(s, [(place_x(x), place_y(y)) for x, y in line]))

    plot = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return panel_box(title, plot, tag("ul", *map(_legend_entry, series), class_="legend"), *notes)


def swatch(color: int) -> Html:
    """A dot in the colour of a series."""
    return tag("span", class_=f"swatch color-{color % COLORS}")


def _finite(value: object) -> bool:
    # The margin keeps differences and rounded-up ticks finite too.
    return is_number(value) and abs(value) < 1e300


def _axis(values: Sequence[float], widen: bool) -> _Axis:
    """Round ticks over the values. With `widen`, the axis starts and ends on a tick."""
    low, high = min(values), max(values)
    # Logarithmic where a linear axis would squeeze most points into its first twentieth.
    log = low > 1e-200 and high >= 100 * low and median_low(values) < high / 20
    if log:
        low, high = math.log10(low), math.log10(high)
    elif high - low <= max(1e-9 * abs(high), 1e-300):
        # A constant is shown against zero.
        low, high = (min(low, 0), max(high, 0)) if abs(high) > 1e-290 else (0, 1)

    rough = (high - low) / 5
    if log or all(isinstance(value, int) for value in values):
        rough = max(rough, 1)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    start, end = round(low / step, 6), round(high / step, 6)
    if widen:
        start, end = math.floor(start), math.ceil(end)
        low, high = start * step, end * step
    ticks = [i * step for i in range(math.ceil(start), math.floor(end) + 1)]
    if log:
        return _Axis(low, high, log, {10**t: _labels([10**t], 10**t)[0] for t in ticks})
    return _Axis(low, high, log, dict(zip(ticks, _labels(ticks, step), strict=True)))


def _labels(ticks: Sequence[float], step: float) -> list[str]:
    """Labels in one notation, with just enough digits to tell the ticks apart."""
    largest = max(map(abs, ticks), default=step) or step
    last_digit = math.floor(math.log10(step) + 1e-9)
    if not 1e-3 <= largest < 1e9:
        digits = math.floor(math.log10(largest) + 1e-9) - last_digit
        parts = (f"{tick:.{digits}e}".split("e") for tick in ticks)
        return [f"{base}e{int(exponent)}" if float(base) else "0" for base, exponent in parts]
    unit, suffix = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e3 else (1, "")
    return [f"{t / unit:,.{max(0, -last_digit)}f}{suffix}" if t else "0" for t in ticks]


def _draw(series: Series, points: Sequence[_Point]) -> Html:
    parts = [tag("title", series.name)]
    if len(points) > _MAX_POINTS:
        edges = [i * len(points) // (_MAX_POINTS // 2) for i in range(_MAX_POINTS // 2 + 1)]
        groups = [tuple(zip(*points[a:b], strict=True)) for a, b in pairwise(edges)]
        # The band keeps the spikes that the mean hides.
        band = [(fmean(xs), min(ys)) for xs, ys in groups]
        band += [(fmean(xs), max(ys)) for xs, ys in reversed(groups)]
        parts.append(tag("polygon", points=_coordinates(band)))
        points = [(fmean(xs), fmean(ys)) for xs, ys in groups]
    parts.append(_stroke(series, points))
    if len(points) <= (1 if series.dashed else _MAX_DOTS):
        parts += [tag("circle", cx=x, cy=y, r=2.4) for x, y in points]
    return tag("g", *parts, class_=f"color-{series.color % COLORS}")


def _legend_entry(series: Series) -> Html:
    sample = _stroke(series, [(1, 4), (21, 4)])
    key = tag("svg", sample, viewBox="0 0 22 8", class_=f"color-{series.color % COLORS}")
    return tag("li", key, series.name)


def _stroke(series: Series, points: Sequence[_Point]) -> Html:
    dash = "5 4" if series.dashed else None
    return tag("polyline", points=_coordinates(points), stroke_dasharray=dash)


def _coordinates(points: Sequence[_Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
