"""A backbone with its input's normalisation, which a task's heads are added to."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from modelyard.engine.device.hardware import has_amx
from modelyard.engine.distributed.layers import batch_norms
from modelyard.errors import InputError
from modelyard.kernels import frozen
from modelyard.vision.backbones import backbone, readout
from modelyard.vision.heads.rich import RichHead
from modelyard.vision.spec import ImageCard
from modelyard.vision.unknown import References


class Trunk(nn.Module):
    """A backbone that can be frozen by stages, and the normalisation of its input."""

    def __init__(self, card: ImageCard, source: str | None = None) -> None:
        super().__init__()
        self.backbone, self.width = backbone.build(card["backbone"], source)
        mean, std = torch.tensor([card["input"]["mean"], card["input"]["std"]])[..., None, None]
        self.scale: Tensor
        self.shift: Tensor
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        self._frozen: list[nn.Module] = []
        self.shape_heads(card)

    def shape_heads(self, card: ImageCard) -> None:
        """Take the form that a card describes. It is known only once the heads are chosen."""
        self.layers = card.get("layers", [])
        heads = {name: RichHead(spec) for name, spec in card.get("rich_heads", {}).items()}
        self.rich = nn.ModuleDict(heads).to(self.scale.device)
        self.shape_unknown(card)

    def shape_unknown(self, card: ImageCard) -> None:
        counts = {name: spec["references"] for name, spec in card.get("unknown", {}).items()}
        references = {name: References(counts[name], self.width) for name in sorted(counts)}
        self.unknown = nn.ModuleDict(references).to(self.scale.device)

    def pooled_and_outputs(self, pixels: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """From one pass: the backbone's output, and what `forward` gives."""
        raise NotImplementedError

    def logits(self, features: Tensor, head: str) -> Tensor:
        """The output of one head that reads `features`."""
        raise NotImplementedError

    def features(self, pixels: Tensor) -> Tensor:
        """What the heads read. The first `width` columns are the backbone's own output."""
        return readout.read(self.backbone, self.layers, pixels)

    def normalise(self, images: Tensor) -> Tensor:
        """From uint8 NHWC to float NCHW. The bytes keep their order, which is channels-last."""
        pixels = images.permute(0, 3, 1, 2).float()
        if pixels.device.type == "mps":  # its backward kernels mishandle channels-last
            pixels = pixels.contiguous()
        return pixels.mul_(self.scale).add_(self.shift)

    def freeze(self, tune: str, statistics: bool) -> None:
        """Leave trainable only what `tune` names; with `statistics`, fix those of BatchNorm."""
        self._frozen = [*batch_norms(self.backbone)] if statistics else []
        if tune == "full":
            return
        stages = backbone.stages(self.backbone)
        count = 0 if tune == "head" else int(tune.removeprefix("last:"))
        if count >= len(stages):
            raise InputError(
                f"task.tune={tune}: the backbone has {len(stages) - 1} stages after its stem. "
                "Use fewer, or full."
            )
        for stage in stages[: len(stages) - count]:
            for name in stage:
                self.backbone.get_parameter(name).requires_grad_(False)
        self._frozen += [
            module
            for module in self.backbone.modules()
            if (trainable := [p.requires_grad for p in module.parameters()]) and not any(trainable)
        ]

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in evaluation mode, so that their BatchNorm statistics stay too."""
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self


class WithDistances(nn.Module):
    """Gives a model's outputs, and then each head's distance to its training images."""

    def __init__(self, model: Trunk) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        pooled, outputs = self.model.pooled_and_outputs(pixels)
        return (*outputs, *(references(pooled) for references in self.model.unknown.values()))


@contextmanager
def frozen_in(backbone: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """Ready a timm model for passes without gradients. Yields what that adds to a cache key."""
    half = dtype == torch.bfloat16
    packs = frozen.is_possible(backbone, dtype)
    with (
        _in_bf16(backbone) if half else nullcontext(),
        frozen.sped_up(backbone, half and not has_amx()) if packs else nullcontext(),
    ):
        yield " packed" if packs else ""


@contextmanager
def _in_bf16(backbone: nn.Module) -> Iterator[None]:
    """Hold the weights in bf16 for a while, so that nothing is cast between layers.

    BatchNorm stays as it is, and so do sharded weights.
    """
    spared = {parameter for norm in batch_norms(backbone) for parameter in norm.parameters()}
    weights = {
        parameter: parameter.data
        for parameter in backbone.parameters()
        if parameter not in spared and not isinstance(parameter, DTensor)
    }
    try:
        for parameter, data in weights.items():
            parameter.data = data.bfloat16()
        yield
    finally:
        for parameter, data in weights.items():
            parameter.data = data
