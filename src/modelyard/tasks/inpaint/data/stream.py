"""Crops as the networks get them: resized, perhaps mirrored, and with their latents."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

from modelyard.data.cache import Cache
from modelyard.data.media.images import DECODER
from modelyard.data.media.regions import stretch
from modelyard.data.stream import Stream
from modelyard.errors import SampleError
from modelyard.tasks.inpaint.data.members import SUFFIXES, Crop
from modelyard.tasks.inpaint.data.sources import Crops
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.networks import InpaintCard

# COCO's order is the nose, and then pairs of left and right.
_TWIN_KEYPOINTS = np.array([0, *(n + 1 if n % 2 else n - 1 for n in range(1, 17))])


@dataclass(frozen=True)
class CropRequirements:
    """The size and the parts that a model needs in each crop."""

    size: tuple[int, int]
    vertices: int = 0
    """The number of vertices in the surface embedding, or 0 if it is not used."""
    keypoints: int = 0
    """The least number of keypoints."""
    condition: bool = False
    outline: bool = False

    @classmethod
    def of(cls, card: InpaintCard) -> "CropRequirements":
        vertices = card["embed_map"][0] if card["embed_map"] else 0
        generator = GeneratorConfig(**card["generator"])
        height, width = card["size"]
        parts = generator.keypoint_count, card["stored_condition"], generator.outline
        return cls((height, width), vertices, *parts)

    @property
    def extras(self) -> list[str]:
        wanted = {"vertices": self.vertices, "E_mask": self.vertices}
        wanted |= {"keypoints": self.keypoints, "condition": self.condition}
        wanted["maskrcnn_mask"] = self.outline
        return [key for key, needed in wanted.items() if needed]


def resized(crop: Crop, height: int, width: int) -> Crop:
    """Resize a crop. The hole covers every pixel that a hidden one blends into, so none leaks."""
    result = dict(crop)
    for key, array in crop.items():
        if key == "mask":
            result[key] = ~stretch(~array, width, height)
        elif key != "keypoints":
            kind = Image.Resampling.BILINEAR if array.ndim == 3 else Image.Resampling.NEAREST
            result[key] = np.array(Image.fromarray(array).resize((width, height), kind))
    return result


def mirrored(crop: Crop, twins: np.ndarray | None) -> Crop:
    """Flip a crop horizontally, and swap its left and right keypoints and vertices."""
    result = {key: array[:, ::-1] for key, array in crop.items()}
    if "keypoints" in crop:
        points = result["keypoints"] = crop["keypoints"][_TWIN_KEYPOINTS[: len(crop["keypoints"])]]
        points[:, 0] = 1 - points[:, 0]
    if "vertices" in crop:
        assert twins is not None
        result["vertices"] = twins[result["vertices"]]
    return result


def boxed(crop: Crop) -> Crop:
    """The crop with its hole widened to its bounding box, which also stands for the outline."""
    mask = np.ones_like(crop["mask"])
    rows, columns = np.nonzero(~crop["mask"])
    if len(rows):
        mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = False
    return crop | {key: mask for key in ("mask", "maskrcnn_mask") if key in crop}


def as_tensors(crop: Crop) -> dict[str, torch.Tensor]:
    """The crop as tensors. Images and masks become channels-first."""
    return {
        key: torch.from_numpy(
            (array if key == "keypoints" else np.atleast_3d(array).transpose(2, 0, 1)).copy()
        )
        for key, array in crop.items()
    }


@dataclass
class CropStream(Stream):
    """Serves crops at the model's size, with random flips, box holes and latents."""

    crops: Crops
    needs: CropRequirements
    z_size: int
    skip_errors: bool = True
    group: int = 1
    hflip: float = 0
    boxes: float = 0
    twins: np.ndarray | None = None
    keypoints: Mapping[str, np.ndarray] | None = None
    """Keypoints by sample key, to use instead of the stored ones."""

    def __post_init__(self) -> None:
        self._cache = Cache()

    def __len__(self) -> int:
        return len(self.crops)

    def load(self, index: int, draw: int) -> Mapping[str, Any]:
        crop = self.crop(index)
        if random.random() < self.hflip:
            crop = mirrored(crop, self.twins)
        if self.boxes and random.random() < self.boxes:
            crop = boxed(crop)
        return as_tensors(crop) | {"z": torch.randn(2, self.z_size), "index": index}

    def some(self, count: int) -> Sequence[int]:
        """The first samples, since the sample grids show those."""
        return range(count)

    def crop(self, index: int) -> Crop:
        """The sample at the model's size. Only those that had to be resized are worth caching."""
        key = f"crop 2 {DECODER} {self.needs} {self.crops.identity(index)}"
        if self.keypoints is None and (kept := self._cache.get(key)) is not None:
            return safetensors.numpy.load(bytes(kept))
        name, crop = self.crops.read(index, self.needs.extras)
        if self.keypoints is not None:
            if name not in self.keypoints:
                raise SampleError(f"{self.crops.location(index)} is not in the keypoints' JSON")
            crop["keypoints"] = self.keypoints[name]
        if fault := self._fault(crop):
            raise SampleError(f"{self.crops.location(index)} {fault}")
        if crop["mask"].shape != self.needs.size:
            crop = resized(crop, *self.needs.size)
            if self.keypoints is None:
                # safetensors writes an array's raw memory and ignores its strides.
                plain = {name: np.ascontiguousarray(array) for name, array in crop.items()}
                self._cache.put(key, safetensors.numpy.save(plain))
        return crop

    def _fault(self, crop: Crop) -> str | None:
        needs, shape = self.needs, crop["image"].shape[:2]
        if missing := [SUFFIXES[key] for key in needs.extras if key not in crop]:
            return f"has no {' or '.join(missing)}"
        for key, array in crop.items():
            wanted = (*shape, 3) if key in ("image", "condition") else shape
            if key != "keypoints" and array.shape != wanted:
                return f"has a {SUFFIXES[key]} of the shape {array.shape}, not {wanted}"
        if needs.keypoints and len(crop["keypoints"]) < needs.keypoints:
            return f"has {len(crop['keypoints'])} keypoints, too few for task.generator"
        vertices = crop.get("vertices")
        if vertices is not None and not 0 <= vertices.min() <= vertices.max() < needs.vertices:
            return f"has vertices outside the embedding's {needs.vertices}"
        return None
