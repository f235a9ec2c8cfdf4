"""Keypoints as maps. They come as N x K x 3: x and y in [0, 1], and above 0 if visible."""

import torch
from torch import Tensor

PARTS = 6
_HEAD, _LEFT_ARM, _RIGHT_ARM, _TRUNK, _LEFT_LEG, _RIGHT_LEG = range(1, PARTS + 1)
_NECK, _PELVIS, _BROW = 17, 18, 19  # midway between the shoulders, the hips and the eyes
_LIMBS = (
    (0, 1, _HEAD), (0, 2, _HEAD), (0, _NECK, _HEAD), (1, 2, _HEAD), (1, 3, _HEAD), (2, 4, _HEAD),
    (5, 6, _TRUNK), (5, 7, _LEFT_ARM), (5, 11, _TRUNK), (6, 8, _RIGHT_ARM), (6, 12, _TRUNK),
    (7, 9, _LEFT_ARM), (8, 10, _RIGHT_ARM), (11, 12, _TRUNK), (11, 13, _LEFT_LEG),
    (12, 14, _RIGHT_LEG), (13, 15, _LEFT_LEG), (14, 16, _RIGHT_LEG), (_NECK, _PELVIS, _TRUNK),
    (_NECK, 0, _HEAD), (_BROW, _NECK, _HEAD),
)  # fmt: skip
"""From, to and body part. Where two lines cross, the later one is seen."""


def keypoint_maps(keypoints: Tensor, height: int, width: int, rounded: bool = False) -> Tensor:
    """One map per keypoint, with a 1 on its pixel if it is visible."""
    x, y, visible = keypoints.unbind(2)
    whole = torch.round if rounded else torch.floor
    column = whole(x * width).long().clamp(0, width - 1)
    row = whole(y * height).long().clamp(0, height - 1)
    maps = keypoints.new_zeros(*x.shape, height * width)
    maps.scatter_(2, (row * width + column)[..., None], (visible > 0)[..., None].to(maps.dtype))
    return maps.unflatten(2, (height, width))


def limb_maps(keypoints: Tensor, height: int, width: int) -> Tensor:
    """One bool map per body part, with thin lines between those of COCO's 17 points that show."""
    places, visible = keypoints[..., :2], keypoints[..., 2] > 0
    left, right = places[:, [5, 11, 1]], places[:, [6, 12, 2]]
    places = torch.cat([places, left + (right - left) / 2], 1)
    # The brow stands in for a hidden nose, even if the eyes are hidden too.
    visible = torch.cat([visible, visible[:, [5, 11]] & visible[:, [6, 12]], ~visible[:, :1]], 1)
    points = (places * places.new_tensor([width, height])).round().long()
    starts, ends, parts = points.new_tensor(_LIMBS).unbind(1)

    x, y, drawn = _lines(points[:, starts], points[:, ends], max(height, width))
    drawn &= (visible[:, starts] & visible[:, ends])[..., None]
    drawn &= (x >= 0) & (x < width) & (y >= 0) & (y < height)
    numbers = torch.arange(1, len(_LIMBS) + 1, device=points.device)[:, None]
    last = points.new_zeros(len(points), height * width)
    pixels = torch.where(drawn, y * width + x, 0).flatten(1)
    last.scatter_reduce_(1, pixels, torch.where(drawn, numbers, 0).flatten(1), "amax")
    part = torch.cat([parts.new_zeros(1), parts])[last].view(-1, 1, height, width)
    return part == numbers[:PARTS, None]


def _lines(starts: Tensor, ends: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Bresenham's lines as Pillow draws them, but for a whole batch and on its device.

    For each coordinate below `size` on a line's longer axis: x, y, and whether the line gets there.
    """
    (x0, y0), (dx, dy) = starts[..., None].unbind(-2), (ends - starts)[..., None].unbind(-2)
    flat, along = dx.abs() > dy.abs(), torch.arange(size, device=starts.device)
    long, short = torch.where(flat, dx, dy), torch.where(flat, dy, dx)
    steps = (along - torch.where(flat, x0, y0)) * torch.where(long < 0, -1, 1)
    aside = (2 * steps * short.abs() + long.abs()) // (2 * long.abs()).clamp(min=1)
    across = torch.where(flat, y0, x0) + aside * short.sign()
    reached = (steps >= 0) & (steps <= long.abs())
    return torch.where(flat, along, across), torch.where(flat, across, along), reached
