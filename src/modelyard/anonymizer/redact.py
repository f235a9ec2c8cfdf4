"""The ways to hide a person: blur, pixelate, mask or generate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image, ImageFilter

from modelyard.anonymizer.config import AnonymizeJob, Fill
from modelyard.anonymizer.generate.painter import GREY, Painter
from modelyard.data.media.regions import (
    Detection,
    Region,
    Window,
    area,
    grow,
    intersection,
    outward,
    reframe,
    region,
    slices,
)

_CELLS = 6  # across the root of a region's area; blur has one cell as its sigma
_MIN_CELL = _MIN_FEATHER = 3  # pixels
_BILINEAR = Image.Resampling.BILINEAR


@dataclass(frozen=True)
class Redaction:
    """The regions that were hidden in one image."""

    regions: list[Region]
    changed: np.ndarray
    """Bool HxW: all the regions, with their soft edges."""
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
        # Paint bodies over faces, and larger (nearer) people over smaller ones.
        ordered = sorted(detections, key=lambda each: (each.subject == "bodies", each.scale))
        regions = [found for each in ordered if (found := self._region(each, width, height))]
        methods = {each: self.job.method_for(each.detection.subject) for each in regions}
        plan = self.painter.plan(pixels, [each for each in regions if methods[each] == "generate"])
        methods |= dict.fromkeys(plan.too_small, "mask")
        methods |= dict.fromkeys(plan.unpainted, "blur")

        def seed(each: Region) -> int:
            return _seed(self.job.seed, name, each.detection.identity)

        changed = np.zeros((height, width), bool)
        for each, method in methods.items():
            changed[each.slices] |= each.mask
            if method == "mask":
                patch = _fill(self.job.fill, each.mask.shape, [seed(each), frame])
                where = True if each.mask.all() else each.mask[..., None]  # a mask is slow to apply
                np.copyto(pixels[each.slices], patch, where=where)
            elif method != "generate":
                self._obscure(pixels, changed, each, blur if method == "blur" else pixelate)
        self.painter.paint(pixels, plan, seed)
        for hole in plan.holes:
            changed[hole.slices] |= hole.mask
        return Redaction(regions, changed, len(plan.too_small))

    def _region(self, found: Detection, width: int, height: int) -> Region | None:
        search = self.job.searches.get(found.subject)
        ellipse = self.job.shape_of(found.subject) == "ellipse"
        return region(found, search.margin if search else 0, width, height, ellipse)

    def _obscure(
        self,
        pixels: np.ndarray,
        changed: np.ndarray,
        hidden: Region,
        obscure: Callable[[np.ndarray, float], np.ndarray],
    ) -> None:
        cell = max(hidden.detection.scale, math.sqrt(area(hidden.window))) / _CELLS
        image = (0, 0, pixels.shape[1], pixels.shape[0])
        fade = self.job.feather and max(self.job.feather * hidden.detection.scale, _MIN_FEATHER)
        window, opacity = _feathered(hidden, fade, image)
        part = pixels[slices(window)]
        cover = Image.fromarray(obscure(part, max(cell, _MIN_CELL)))
        part[:] = Image.composite(cover, Image.fromarray(part), Image.fromarray(opacity))
        changed[slices(window)] |= opacity > 0


def _feathered(hidden: Region, width: float, image: Window) -> tuple[Window, np.ndarray]:
    """A window and its opacity, which is 255 throughout the region and falls only beyond it."""
    window = outward(intersection(grow(hidden.window, width), image))
    solid = reframe(hidden.mask, hidden.window, window) * np.uint8(255)
    if not width:
        return window, solid
    # A blur is half opaque at the region's edge, so twice that starts the fade there.
    soft = np.asarray(Image.fromarray(solid).filter(ImageFilter.GaussianBlur(width / 2.5)))
    return window, np.maximum(solid, 2 * np.minimum(soft, 127))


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
