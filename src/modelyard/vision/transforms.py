"""From an image to the model's square uint8 input: the eval transform, and streams of images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.stream import Stream
from modelyard.vision.config import Geometry
from modelyard.vision.geometry import INTERPOLATIONS, Box, centre_box, nearest, to_square
from modelyard.vision.spec import InputSpec


@dataclass(frozen=True)
class Crop:
    """Which part of an image the model sees, at what size, and which way round."""

    shape: tuple[int, int]
    """The image's height and width."""
    box: Box
    size: int
    geometry: Geometry = "standard"
    hflip: bool = False
    vflip: bool = False
    turns: int = 0
    flip_first: bool = False
    """Mirror before resizing, as Model Garden does, whose resize is not symmetric."""

    def _cut(self, array: np.ndarray) -> np.ndarray:
        top, left, height, width = self.box
        return array[top:, left:][: max(1, height), : max(1, width)]

    def _turned(self, view: np.ndarray) -> Tensor:
        view = np.rot90(view[::-1] if self.vflip else view, self.turns)
        return torch.from_numpy(np.ascontiguousarray(view))

    def image(self, pixels: np.ndarray) -> Tensor:
        view, flip_first = self._cut(pixels), self.hflip and self.flip_first
        view = to_square(view[:, ::-1] if flip_first else view, self.size, self.geometry)
        return self._turned(_mirrored(view) if self.hflip and not flip_first else view)

    def mask(self, ids: np.ndarray) -> Tensor:
        view = nearest(self._cut(ids), self.size, self.size)
        return self._turned(view[:, ::-1] if self.hflip else view)


def _mirrored(view: np.ndarray) -> np.ndarray:
    # Through torch, since NumPy copies a reversed axis of triples slowly.
    return torch.from_numpy(view)[None].permute(0, 3, 1, 2).flip(3)[0].permute(1, 2, 0).numpy()


@dataclass(frozen=True)
class EvalTransform:
    """The centre of an image, or all of it, as evaluation and prediction see it."""

    size: int
    keep: float | Literal["whole"]
    """The share of the short side that is kept."""
    geometry: Geometry = "standard"

    @classmethod
    def of(cls, spec: InputSpec) -> "EvalTransform":
        geometries = {name: geometry for geometry, name in INTERPOLATIONS.items()}
        geometry = geometries.get(spec.get("interpolation", ""), "standard")
        return cls(spec["size"], spec["crop"], geometry)

    def crop(self, pixels: np.ndarray) -> Crop:
        height, width, _ = pixels.shape
        box = (0, 0, height, width)
        if not isinstance(self.keep, str):
            side, top, left = centre_box(height, width, self.keep, self.geometry)
            box = (top, left, side, side)
        return Crop((height, width), box, self.size, self.geometry)

    def __call__(self, pixels: np.ndarray, draw: int = 0) -> tuple[Crop, dict[str, Tensor]]:
        crop = self.crop(pixels)
        return crop, {"image": crop.image(pixels)}


Transform = Callable[[np.ndarray, int], tuple[Crop, dict[str, Tensor]]]
"""From pixels and the batch's number to the crop, and a sample that has the `image`."""


class ImageStream(Stream):
    """Transformed images with their `index` and their targets, by default the `label`."""

    def __init__(self, images: ImageSet, transform: Transform, skip_errors: bool) -> None:
        self.images, self.transform, self.skip_errors = images, transform, skip_errors
        self.group = getattr(transform, "group", 1)

    def __len__(self) -> int:
        return len(self.images)

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        crop, sample = self.transform(self.images.load(index), draw)
        return {**sample, "index": index, **self.targets(index, crop)}

    def targets(self, index: int, crop: Crop) -> dict[str, Any]:
        return {"label": int(self.images.labels[index])}
