"""How a person is framed for a generator."""

import math

from modelyard.data.config import CropRule
from modelyard.data.media.regions import Region, Window, area


def crop_window(person: Region, size: tuple[int, int], width: int, height: int) -> Window:
    """What a generator of `size` sees. It holds the region, and may reach beyond the image."""
    left, top, right, bottom = person.window
    across: float = right - left
    down: float = bottom - top
    aspect = size[1] / size[0]
    if person.detection.subject == "faces":
        down = 1.4 * max(down, across / aspect)
    else:
        growth = 0.1 * math.sqrt(across * down)
        roomy = math.sqrt(person.mask.sum() / 0.7 / aspect)  # leaves 30% as background
        down = max(down + growth, (across + growth) / aspect, roomy)
    left, right = _span(left, right, math.ceil(down * aspect), width)
    top, bottom = _span(top, bottom, math.ceil(down), height)
    return left, top, right, bottom


def _span(start: int, end: int, length: int, limit: int) -> tuple[int, int]:
    """`length` pixels about start and end, shifted to hold as much of the image as they can."""
    low, high = sorted([0, limit - length])
    start = min(max((start + end - length) // 2, low), high)
    return start, start + length


def data_set_window(
    rule: CropRule, person: Region, size: tuple[int, int], width: int, height: int
) -> Window:
    """The crop that DeepPrivacy2 takes for a generator of `size`, to the pixel."""
    if rule == "fdh":
        return _fdh(person, size[0] / size[1], width, height)
    if rule == "fdf256":
        return _centred(person.window, 1.4)
    left, top, right, bottom = person.window
    across, down = right - left, bottom - top
    side, room = max(across, down), min(width, height)
    if side > room:
        return _centred(person.window, 1.7)
    border = min(int(0.35 * side), (room - side) // 2)
    length = side + 2 * border
    left = min(max(left - (side - across) // 2 - border, 0), width - length)
    top = min(max(top - (side - down) // 2 - border, 0), height - length)
    return left, top, left + length, top + length


def _centred(box: Window, factor: float) -> Window:
    left, top, right, bottom = box
    x, y = (left + right) // 2, (top + bottom) // 2
    reach = int(factor * max(right - left, bottom - top) // 2)
    return x - reach, y - reach, x + reach, y + reach


def _fdh(person: Region, ratio: float, width: int, height: int) -> Window:
    """Add a margin, lengthen one side to the `ratio` of height to width, then leave 30% free."""

    def resized(box: Window, across: int, down: int) -> Window:
        left, right = _lengthened(box[0], box[2], across, width)
        top, bottom = _lengthened(box[1], box[3], down, height)
        return left, top, right, bottom

    left, top, right, bottom = box = person.window
    margin = int(0.1 * math.sqrt(area(box)))
    across, down = min(right - left + margin, width), min(bottom - top + margin, height)
    box = resized(box, across, down)
    if down / across < ratio:
        down = int(across * ratio)
    elif down / across > ratio:
        across = int(down / ratio)
    box = resized(box, across, down)
    zoom = math.sqrt(person.mask.sum() / 0.7 / area(box))
    return resized(box, math.ceil(zoom * across), math.ceil(zoom * down)) if zoom > 1 else box


def _lengthened(start: int, end: int, length: int, limit: int) -> tuple[int, int]:
    """Unlike `_span`, it is shifted only as far as the end that was inside stays inside."""
    start -= (length - (end - start)) // 2
    spare = limit - start - length
    if start < 0 < spare:
        start += min(-start, spare)
    elif spare < 0 < start:
        start -= min(-spare, start)
    return start, start + length
