"""Random changes to training images. The loader seeds `random` and NumPy for each sample."""

import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import rand_augment_transform
from timm.data.mixup import cutmix_bbox_and_lam
from torch import Tensor
from torchvision.transforms.v2 import functional

from modelyard.data.stream import Batch
from modelyard.vision.autoaugment import Policy
from modelyard.vision.config import AugmentConfig
from modelyard.vision.geometry import random_box, to_square
from modelyard.vision.transforms import Crop, EvalTransform

_SIZE_STAGES = 4


class TrainTransform:
    """Every augmentation, for every image task."""

    def __init__(
        self,
        base: EvalTransform,
        config: AugmentConfig,
        draws: int = 1,
        patch: int = 8,
        flip_order: tuple[str, str] = ("hflip", "vflip"),
        teacher: EvalTransform | None = None,
    ) -> None:
        """Progressive resizing spans `draws` batches, in multiples of `patch` pixels.

        Stored runs depend on the order in which the flips are drawn, which differs by task.
        With a `teacher`, each sample has the same view at that size too, as `teacher_image`.
        """
        self.base, self.config, self.flip_order = base, config, flip_order
        self.draws, self.patch, self.teacher = draws, patch, teacher
        self.group = 2 if config.mixes else 1
        self.policy = Policy(config.policy) if config.policy else None
        if rand := config.randaugment:
            policy = f"rand-m{rand.magnitude}-n{rand.operations}-mstd0.5-inc1"
            self.policy = rand_augment_transform(policy, {})

    def __call__(self, pixels: np.ndarray, draw: int) -> tuple[Crop, dict[str, Tensor]]:
        crop = self._random_crop(pixels, self.size_at(draw))
        crops = {"image": crop}
        if teacher := self.teacher:
            crops["teacher_image"] = replace(crop, size=teacher.size, geometry=teacher.geometry)
        sample = self._views(pixels, crops)
        return crop, sample | self._draw_mix(crop.size) if self.config.mixes else sample

    def _views(self, pixels: np.ndarray, crops: dict[str, Crop]) -> dict[str, Tensor]:
        """Random changes are made once, to the largest view, so that all views share them."""
        if not (self.policy or self.config.color or self.config.blur):
            return {name: crop.image(pixels) for name, crop in crops.items()}
        image = max(crops.values(), key=lambda crop: crop.size).image(pixels)
        if self.policy:
            image = torch.from_numpy(np.array(self.policy(Image.fromarray(image.numpy()))))
        changed = distort(image, self.config).numpy()
        return {
            name: torch.from_numpy(to_square(changed, crop.size, crop.geometry))
            for name, crop in crops.items()
        }

    def size_at(self, draw: int) -> int:
        """With progressive resizing, each quarter of the run has one size, in whole patches."""
        start, size, last = self.config.start_size, self.base.size, _SIZE_STAGES - 1
        stage = draw * _SIZE_STAGES // max(1, self.draws)
        if start is None or stage >= last:
            return size
        return max(1, round((start + (size - start) * stage / last) / self.patch)) * self.patch

    def _random_crop(self, pixels: np.ndarray, size: int) -> Crop:
        config, crop = self.config, self.base.crop(pixels)
        changes: dict[str, Any] = {"size": size}
        if config.crop_scale:
            # Where evaluation stretches the image, training crops are stretched about as much.
            stretch = crop.shape[1] / crop.shape[0] if self.base.keep == "whole" else 1
            ratio = config.crop_ratio[0] * stretch, config.crop_ratio[1] * stretch
            changes["box"] = random_box(pixels, config.crop_scale, ratio, crop.geometry)
            changes["flip_first"] = crop.geometry == "garden"
        changes |= {flip: random.random() < getattr(config, flip) for flip in self.flip_order}
        return replace(crop, turns=random.randrange(4) if config.rotate90 else 0, **changes)

    def _draw_mix(self, size: int) -> dict[str, Any]:
        """How much of the sample stays its own: a blend ratio, or all but a box."""
        mixup, cutmix = self.config.mixup, self.config.cutmix
        if mixup and (not cutmix or random.random() < 0.5):
            box, blend = (0, 0, 0, 0), np.random.beta(mixup, mixup)
        else:
            assert cutmix
            box, blend = cutmix_bbox_and_lam((size, size), np.random.beta(cutmix, cutmix))[0], 1
        return {"box": torch.tensor(list(map(int, box))), "blend": torch.tensor(float(blend))}


def partners(values: Tensor) -> Tensor:
    """Mixup and CutMix join neighbours 2i and 2i + 1, which no micro-batch separates."""
    return values[torch.arange(len(values), device=values.device) ^ 1]


def mix(pixels: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The mixed NCHW pixels, and the partner's share of each pixel, NHW."""
    places = torch.arange(pixels.shape[-1], device=pixels.device)
    top, bottom, left, right = batch["box"].T[:, :, None]
    rows, columns = (places >= top) & (places < bottom), (places >= left) & (places < right)
    inside = (rows[:, :, None] & columns[:, None, :]).float()
    # Nothing is taken from a stand-in for an unreadable image, which has weight 0.
    share = (inside + 1 - batch["blend"][:, None, None]) * partners(batch["weight"])[:, None, None]
    return torch.lerp(pixels, partners(pixels), share[:, None]), share


def distort(image: Tensor, augment: AugmentConfig) -> Tensor:
    """SimCLR's changes of colour and sharpness. uint8 HxWx3 in and out."""
    if not (augment.color or augment.blur):
        return image
    view = image.permute(2, 0, 1).contiguous() / 255
    if augment.color and random.random() < 0.8:
        view = _jitter(view, augment.color, augment.brightness == "add")
    if augment.color and random.random() < 0.2:
        view = functional.rgb_to_grayscale(view, 3)
    if random.random() < augment.blur:
        kernel, sigma = len(image) // 10 | 1, random.uniform(0.1, 2)
        for shape in ([kernel, 1], [1, kernel]):
            view = functional.gaussian_blur(view, shape, [sigma, sigma])
    return view.mul(255).round_().byte().permute(1, 2, 0).contiguous()


def _jitter(view: Tensor, strength: float, add_brightness: bool) -> Tensor:
    reach = 0.8 * strength

    def factor() -> float:
        return random.uniform(max(0, 1 - reach), 1 + reach)

    def brighten(view: Tensor) -> Tensor:
        lit = view + random.uniform(-reach, reach) if add_brightness else view * factor()
        return lit.clamp_(0, 1)

    changes = [
        brighten,
        lambda view: functional.adjust_contrast(view, factor()),
        lambda view: functional.adjust_saturation(view, factor()),
        lambda view: functional.adjust_hue(view, random.uniform(-0.2, 0.2) * strength),
    ]
    for change in random.sample(changes, len(changes)):
        view = change(view)
    return view
