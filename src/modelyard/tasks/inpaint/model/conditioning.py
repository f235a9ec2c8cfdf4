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
    outline: Tensor | None = None
    """N x 1 x H x W: false on the person, who may be smaller than the hole."""

    @classmethod
    def of(cls, batch: Mapping[str, Any], embed_map: Tensor | None = None) -> "Conditioning":
        mask, surface = batch["mask"], None
        if embed_map is not None:
            known = batch["E_mask"]
            embedding = embed_map[batch["vertices"][:, 0]].permute(0, 3, 1, 2)
            surface = torch.cat([embedding * known, known], 1)
        pixels = normalise(batch.get("condition", batch["image"]))
        keypoints, outline = batch.get("keypoints"), batch.get("maskrcnn_mask")
        return cls(torch.where(mask, pixels, 0), mask, surface, keypoints, outline)


def normalise(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def quantise(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def stack(maps: list[Any]) -> Tensor:
    return torch.cat(maps, 1).contiguous(memory_format=torch.channels_last)
