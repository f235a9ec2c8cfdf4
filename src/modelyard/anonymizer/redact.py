"""The ways to hide a person: blur, pixelate, mask or generate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image, ImageFilter

from modelyard.anonymizer.config import AnonymizeJob, Fill
from modelyard.anonymizer.generate.painter import GREY, Painter
from modelyard.data.media.regions import (
    Detection,
    Region,
    area,
    region,
)

_CELLS = 6  # across the root of a region's area; blur has one cell as its sigma
_MIN_CELL = 3  # pixels
_BILINEAR = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Redaction:
    """The regions that were hidden in one image."""

    regions: list[Region]
    changed: np.ndarray
    """Bool HxW: all the regions."""
    too_small: int
    """How many were masked instead of generated."""


class Redactor:
    """Hides detected people by the job's methods."""

    def __init__(self, job: AnonymizeJob) -> None:
        self.job = job
        self.painter = Painter(job)

    def __call__(
        self, pixels: np.ndarray, detections: Sequence[Detection], name: str, frame: int = 0
    ) -> Redaction:
        """Hide people in upright RGB pixels, in place."""
        height, width = pixels.shape[:2]
        margins = {subject: search.margin for subject, search in self.job.searches.items()}
        # Paint bodies over faces, and larger (nearer) people over smaller ones.
        ordered = sorted(detections, key=lambda each: (each.subject == "bodies", each.scale))
        regions = [r for d in ordered if (r := region(d, margins.get(d.subject, 0), width, height))]
        methods = {each: self.job.method_for(each.detection.subject) for each in regions}
        plan = self.painter.plan(pixels, [each for each in regions if methods[each] == "generate"])
        methods |= dict.fromkeys(plan.too_small, "mask") | dict.fromkeys(plan.unpainted, "blur")

        def seed(each: Region) -> int:
            return _seed(self.job.seed, name, each.detection.identity)

        changed = np.zeros((height, width), bool)
        for each, method in methods.items():
            changed[each.slices] |= each.mask
            if method == "generate":
                continue
            if method == "mask":
                patch = _fill(self.job.fill, each.mask.shape, [seed(each), frame])
            else:
                cell = max(each.detection.scale, math.sqrt(area(each.window))) / _CELLS
                obscure = blur if method == "blur" else pixelate
                patch = obscure(pixels[each.slices], max(cell, _MIN_CELL))
            where = True if each.mask.all() else each.mask[..., None]  # a mask is slow to apply
            np.copyto(pixels[each.slices], patch, where=where)
        self.painter.paint(pixels, plan, seed)
        for hole in plan.holes:
            changed[hole.slices] |= hole.mask
        return Redaction(regions, changed, len(plan.too_small))


def _seed(seed: int, name: str, identity: int | None) -> int:
    return xxhash.xxh32_intdigest(ascii((seed, name, identity)).encode())


def _fill(fill: Fill, shape: Sequence[int], seed: Sequence[int]) -> np.ndarray:
    if fill == "noise":
        return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    return np.array(GREY if fill == "grey" else 0, np.uint8)


def _reduced(pixels: np.ndarray, cell: float) -> Image.Image:
    height, width = (max(1, round(side / cell)) for side in pixels.shape[:2])
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX)


def pixelate(pixels: np.ndarray, cell: float) -> np.ndarray:
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(_reduced(pixels, cell).resize(size, Image.Resampling.NEAREST))


def blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Done on a reduced copy, which is quick and, unlike a filter alone, discards the detail."""
    small = _reduced(pixels, sigma / 2).filter(ImageFilter.GaussianBlur(2))
    return np.asarray(small.resize((pixels.shape[1], pixels.shape[0]), _BILINEAR))
