"""How a person is framed for a generator."""

import math

from modelyard.data.media.regions import Region, Window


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
