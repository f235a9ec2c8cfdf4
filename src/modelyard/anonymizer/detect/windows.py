"""The parts of an image that are searched on their own."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from modelyard.data.media.regions import Detection, Window, area, intersection

_TILE_OVERLAP = 0.25
_QUARTER = 0.6  # of each side, so that the four overlap
_SMALL = 1 / 25  # of a window's scale
_DENSE = 12  # detections in a quarter


def tiles(width: int, height: int, tile: int | None) -> Iterator[list[Window]]:
    """Overlapping tiles from coarse to fine. The first is the whole image."""
    yield [(0, 0, width, height)]
    sides = []
    while tile and max(width, height) > 1.5 * tile:
        sides.append(tile)
        tile *= 4
    for side in reversed(sides):
        corners = product(_starts(height, side), _starts(width, side))
        yield [(x, y, min(x + side, width), min(y + side, height)) for y, x in corners]


def _starts(length: int, tile: int) -> list[int]:
    spare = max(length - tile, 0)
    steps = math.ceil(spare / (tile * (1 - _TILE_OVERLAP)))
    return [round(spare * step / max(steps, 1)) for step in range(steps + 1)]


def closer(
    window: Window, found: Sequence[Detection], saturated: bool, small: bool
) -> list[Window]:
    """The quarters of a window that may hold more than was found in it.

    These are all if the detector is saturated, and otherwise the dense ones and, with `small`,
    those in which something small was found.
    """
    left, top, right, bottom = window
    across, down = round((right - left) * _QUARTER), round((bottom - top) * _QUARTER)
    limit, chosen = _SMALL * math.sqrt(area(window)), []
    for y, x in product((top, bottom - down), (left, right - across)):
        quarter = x, y, x + across, y + down
        held = [
            each for each in found if area(intersection(each.box, quarter)) > area(each.box) / 2
        ]
        if saturated or len(held) >= _DENSE or (small and any(e.scale < limit for e in held)):
            chosen.append(quarter)
    return chosen
