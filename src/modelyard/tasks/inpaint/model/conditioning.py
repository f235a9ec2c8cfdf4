"""What the networks are told about a crop. Images are in [-1, 1]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Conditioning:
    """All that a generator may know of some crops. Make one with `Conditioning.of`."""

    condition: Tensor
    """N x 3 x H x W: the image, with zeros in the hole."""
    mask: Tensor
    """N x 1 x H x W: true where the image is kept."""
    surface: Tensor | None = None
    """N x (E + 1) x H x W: the surface embedding, then where it is known."""
    keypoints: Tensor | None = None
    """N x K x 3: x and y in [0, 1], and whether the point is visible."""

    @classmethod
    def of(cls, batch: Mapping[str, Any], embed_map: Tensor | None = None) -> "Conditioning":
        mask, surface = batch["mask"], None
        if embed_map is not None:
            known = batch["E_mask"]
            embedding = embed_map[batch["vertices"][:, 0]].permute(0, 3, 1, 2)
            surface = torch.cat([embedding * known, known], 1)
        pixels = normalise(batch.get("condition", batch["image"]))
        return cls(torch.where(mask, pixels, 0), mask, surface, batch.get("keypoints"))


def normalise(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def quantise(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def keypoint_maps(keypoints: Tensor, height: int, width: int) -> Tensor:
    """One map per keypoint, with a 1 on its pixel if it is visible."""
    x, y, visible = keypoints.unbind(2)
    column = (x * width).long().clamp(0, width - 1)
    row = (y * height).long().clamp(0, height - 1)
    maps = keypoints.new_zeros(*x.shape, height * width)
    maps.scatter_(2, (row * width + column)[..., None], (visible > 0)[..., None].to(maps.dtype))
    return maps.unflatten(2, (height, width))


def stack(maps: list[Any]) -> Tensor:
    return torch.cat(maps, 1).contiguous(memory_format=torch.channels_last)
