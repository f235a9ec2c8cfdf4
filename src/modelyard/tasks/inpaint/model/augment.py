"""Differentiable changes to the images that a projected discriminator sees."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

_CUTOUT = 0.2  # of each side


def blur(images: Tensor, sigma: float) -> Tensor:
    """TriA-GAN's blur. Its taps are 2^-(i/sigma)^2, and it pads with zeros."""
    radius = round(3 * sigma)
    if not radius:
        return images
    taps = (-(torch.arange(-radius, radius + 1, device=images.device) / sigma).square()).exp2()
    kernel = (taps / taps.sum()).expand(3, 1, 1, -1)
    images = functional.conv2d(images, kernel, padding=(0, radius), groups=3)
    return functional.conv2d(images, kernel.mT, padding=(radius, 0), groups=3).float()


def diff_augment(images: Tensor, policies: Collection[str]) -> Tensor:
    """DiffAugment (Zhao and others, 2020), drawn for each image."""
    if "color" in policies:
        images = _color(images)
    return _cutout(images) if "cutout" in policies else images


def _color(x: Tensor) -> Tensor:
    brightness, saturation, contrast = torch.rand(3, len(x), 1, 1, 1, device=x.device)
    x = x + (brightness - 0.5)
    x = x.mean(1, keepdim=True).lerp(x, 2 * saturation)
    return x.mean((1, 2, 3), keepdim=True).lerp(x, contrast + 0.5)


def _cutout(x: Tensor) -> Tensor:
    """Zeroes a rectangle, which may reach over the edge."""
    spans = []
    for side in x.shape[2:]:
        length = int(side * _CUTOUT + 0.5)
        start = torch.randint(side + 1 - length % 2, (len(x), 1), device=x.device) - length // 2
        place = torch.arange(side, device=x.device)
        spans.append((start <= place) & (place < start + length))
    return x * ~(spans[0][:, None, :, None] & spans[1][:, None, None, :])
