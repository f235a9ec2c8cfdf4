"""Tells whether two images are copies of one, though saved again, resized or slightly cropped.

Features alone cannot: two stretches of sea are closer than a photo is to its own smaller copy.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modelyard.data.media.resize import resize

SIDE = 32
ALIKE = 0.63
"""The `likeness` from which two images are copies. Unrelated neighbours seldom reach 0.6."""
_STEPS = {8: 4, 16: 3, SIDE: 2}
"""Gauss-Newton steps at each size. A coarse image finds a large shift, and a fine one the rest."""
_MOST = 0.35
"""The largest shift and change of scale, where the image runs from -1 to 1."""
_FAINT = 3
"""In grey levels. Detail that is fainter than this counts for less."""


def thumbnail(pixels: np.ndarray) -> Tensor:
    """All of an image, as a small grey square."""
    grey = torch.from_numpy(resize(pixels, 2 * SIDE, 2 * SIDE)).float().mean(2)
    return functional.avg_pool2d(grey[None], 2)[0].half()


def outline(thumbnails: Tensor) -> Tensor:
    """A few numbers for each, which a slight crop hardly changes."""
    coarse = torch.cat(
        [functional.adaptive_avg_pool2d(x.float(), 6) for x in thumbnails.split(512)]
    )
    return coarse.flatten(1) - coarse.mean((1, 2))[:, None]


def likeness(first: Tensor, second: Tensor) -> Tensor:
    """For pairs of thumbnails: the correlation of their detail, once shifted and scaled to fit."""
    first, second = first.float(), second.float()
    # Fitting one to the other may end in a local minimum that the reverse avoids.
    return _aligned(first, second).maximum(_aligned(second, first))


def _aligned(first: Tensor, second: Tensor) -> Tensor:
    warp = torch.zeros(len(first), 4)  # the changes of scale in x and y, then the shifts
    for side, steps in _STEPS.items():
        fixed, moving = (functional.adaptive_avg_pool2d(x[:, None], side) for x in (first, second))
        axis = (torch.arange(side) * 2 + 1) / side - 1
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
        down, across = torch.gradient(fixed[:, 0], spacing=2 / side, dim=(1, 2))
        slopes = torch.stack([across, down], -1)
        slopes = torch.cat([slopes * grid, slopes], -1)
        for _ in range(steps):
            moved, inside = _warped(moving, grid, warp)
            jacobian = (slopes * inside[..., None]).flatten(1, 2)
            errors = (fixed[:, 0] - moved).flatten(1)[..., None]
            normal = jacobian.mT @ jacobian + torch.eye(4)
            warp += torch.linalg.solve(normal, jacobian.mT @ errors)[..., 0]
            warp.clamp_(-_MOST, _MOST)
    moved, inside = _warped(moving, grid, warp)
    a, b = ((_detail(x) * inside).flatten(1) for x in (fixed[:, 0], moved))
    floor = 0.1  # so that blank images match nothing
    return (a * b).sum(1) / ((a.square().sum(1) + floor) * (b.square().sum(1) + floor)).sqrt()


def _warped(images: Tensor, grid: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """The images, and which of their pixels come from within the originals."""
    scale, shift = warp[:, None, None].split(2, -1)
    places = grid * (1 + scale) + shift
    moved = functional.grid_sample(images, places, padding_mode="border", align_corners=False)
    return moved[:, 0], places.abs().amax(-1) < 1


def _detail(images: Tensor) -> Tensor:
    """At one contrast everywhere, or two dark photos with a bright disc each would match."""
    detail = images - _blurred(images)
    return detail / (_blurred(detail.square()) + _FAINT**2).sqrt()


def _blurred(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images[:, None], 5, 1, 2, count_include_pad=False)[:, 0]
