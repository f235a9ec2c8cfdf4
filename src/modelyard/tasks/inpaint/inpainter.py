"""A trained generator, ready to fill holes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from modelyard.console import log
from modelyard.data.sampler import derive_seed
from modelyard.engine.device.hardware import choose_device, without_tf32
from modelyard.errors import InputError
from modelyard.runs.weights import load_strictly, read_weights
from modelyard.tasks.inpaint.checkpoint.config import CheckpointConfig, is_checkpoint
from modelyard.tasks.inpaint.checkpoint.file import CENTRES, MEAN
from modelyard.tasks.inpaint.checkpoint.weights import read_checkpoint
from modelyard.tasks.inpaint.model.conditioning import quantise
from modelyard.tasks.inpaint.model.networks import Gan, InpaintCard

_STYLES, _CENTRES, _ROUNDS = 20_000, 512, 8
_BATCH = 8


class Inpainter:
    """Fills the holes of crops with a trained generator."""

    def __init__(
        self, card: InpaintCard, tensors: Mapping[str, Tensor], device: str = "auto"
    ) -> None:
        self.size = card["size"][0], card["size"][1]
        self.subject = card["subject"]
        self.knows_boxes: bool = card.get("boxes", self.subject == "faces")
        self.crop = card.get("crop")
        self._device = choose_device(device)
        self._stored = {n: tensors[n].to(self._device) for n in (MEAN, CENTRES) if n in tensors}
        unused = ("discriminator.", *self._stored)
        ours = {name: t for name, t in tensors.items() if not name.startswith(unused)}
        self._model = load_strictly(Gan(card, discriminator=False), ours).eval().to(self._device)
        self.generator = self._model.generator
        self.keypoint_count = self.generator.config.keypoint_count

    @classmethod
    def open(
        cls, run: Path, device: str = "auto", given: Mapping[str, CheckpointConfig] | None = None
    ) -> "Inpainter":
        """Load a run or a DeepPrivacy2 checkpoint for the anonymiser, which finds no surfaces.

        `given` has a checkpoint's settings for each subject that it may paint, the likeliest first.
        """
        if is_checkpoint(run):
            advice = "Give its anonymiser config with --config, or set generator.{subject}.KEY."
            weights = read_checkpoint(run, given or {}, advice)
        else:
            weights = read_weights(run)
        if weights.card.get("task") != "anonymize":
            raise InputError(f"{run} holds no generator. Give a run of task.type: anonymize.")
        inpainter = cls(cast(InpaintCard, weights.card), weights.tensors, device)
        if inpainter.generator.config.embedding:
            log.warning(
                f"{run} was trained with body surfaces, which no detector here gives. It paints "
                "with all of them marked unknown: people are still hidden, but look worse than "
                "from a generator trained without them."
            )
        return inpainter

    def paint(
        self,
        crops: np.ndarray,
        holes: np.ndarray,
        seeds: Sequence[int],
        truncation: float = 1,
        multi_modal: bool = False,
        keypoints: np.ndarray | None = None,
        outlines: np.ndarray | None = None,
    ) -> np.ndarray:
        """Fill the `holes` (bool NxHxW) of `crops` (uint8 NxHxWx3). A seed picks the identity.

        Some generators also use `keypoints` (Nx17x3: x and y in [0, 1], and 1 if visible), and
        `outlines` (bool NxHxW: the people within the holes).
        """
        if crops.shape != (len(seeds), *self.size, 3) or holes.shape != crops.shape[:3]:
            raise ValueError(f"expected {len(seeds)} crops and holes of the size {self.size}")
        painted = np.empty_like(crops)
        for start in range(0, len(crops), _BATCH):
            part = slice(start, start + _BATCH)
            mask = torch.from_numpy(~holes[part])[:, None]
            batch = {"image": torch.from_numpy(crops[part].copy()).movedim(3, 1), "mask": mask}
            if keypoints is not None:
                batch["keypoints"] = torch.tensor(keypoints[part], dtype=torch.float32)
            if outlines is not None:
                batch["maskrcnn_mask"] = torch.from_numpy(~outlines[part])[:, None]
            painted[part] = self.render(batch, self.styles(seeds[part], truncation, multi_modal))
        return painted

    @torch.no_grad()
    @without_tf32()
    def render(self, batch: Mapping[str, Tensor], styles: Tensor) -> np.ndarray:
        """One image per style (uint8 NxHxWx3), from N crops or from one. Only holes change."""
        nowhere = torch.zeros_like(batch["mask"])
        unknown = {"vertices": nowhere.int(), "E_mask": nowhere}
        unknown["keypoints"] = torch.zeros(len(nowhere), 17, 3)
        batch = {key: value.to(self._device) for key, value in {**unknown, **batch}.items()}
        inputs = self._model.inputs(batch)
        encoded = [each.expand(len(styles), -1, -1, -1) for each in self.generator.encode(inputs)]
        images = quantise(self.generator.decode(inputs, encoded, styles))
        return torch.where(inputs.mask, batch["image"], images).movedim(1, 3).cpu().numpy()

    def styles(self, seeds: Sequence[int], truncation: float, multi_modal: bool) -> Tensor:
        """Each seed's style, truncated towards the mean style or towards the nearest mode."""
        if self._stored:
            return self._deepprivacy2_styles(seeds, truncation, multi_modal)
        w = torch.cat([self._draw(derive_seed("style", int(seed)), 1) for seed in seeds])
        if truncation == 1:
            return w
        centres = self.centres if multi_modal else self._population.mean(0, keepdim=True)
        return centres[torch.cdist(w, centres).argmin(1)].lerp(w, truncation)

    @torch.no_grad()
    def _deepprivacy2_styles(
        self, seeds: Sequence[int], truncation: float, multi_modal: bool
    ) -> Tensor:
        """As the original draws them: z is NumPy's, and the seed picks the mode."""
        size = self.generator.config.z_size
        z = np.stack([np.random.RandomState(seed % 2**32).normal(size=size) for seed in seeds])
        w = self.generator.mapping(torch.from_numpy(z).float().to(self._device))
        if not multi_modal:
            return self._stored[MEAN].lerp(w, truncation)
        return self.centres[[seed % len(self.centres) for seed in seeds]].lerp(w, truncation)

    @torch.no_grad()
    def _draw(self, seed: int, count: int) -> Tensor:
        source = torch.Generator().manual_seed(seed)
        z = torch.randn(count, self.generator.config.z_size, generator=source)
        return self.generator.mapping(z.to(self._device))

    @cached_property
    def _population(self) -> Tensor:
        # Drawn from the weights in use: a running mean would lag, and depend on the batches.
        return self._draw(0, _STYLES)

    @cached_property
    def centres(self) -> Tensor:
        """The modes of the styles, by k-means, unless a checkpoint brings them."""
        if CENTRES in self._stored:
            return self._stored[CENTRES]
        styles = self._population
        centres = styles[:_CENTRES].cpu()
        for _ in range(_ROUNDS):
            nearest = torch.cdist(styles, centres.to(self._device)).argmin(1).cpu()
            # Sum on the CPU, where the result is deterministic.
            sums = torch.zeros_like(centres).index_add(0, nearest, styles.cpu())
            counts = nearest.bincount(minlength=_CENTRES)[:, None]
            centres = torch.where(counts > 0, sums / counts, centres)
        return centres.to(self._device)
