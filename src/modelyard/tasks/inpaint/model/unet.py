"""The StyleGAN U-Net generator."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.errors import InputError
from modelyard.tasks.inpaint.model.conditioning import Conditioning, keypoint_maps, stack
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.layers import Conv, Dense, Residual, encoder, widths


class MappingNetwork(nn.Module):
    """Maps a random latent z to a style w."""

    def __init__(self, z_size: int, w_size: int) -> None:
        super().__init__()
        self.first = Dense(z_size, w_size, active=True, rate=0.01)
        self.second = Dense(w_size, w_size, active=True, rate=0.01)

    def forward(self, z: Tensor) -> Tensor:
        # Run in fp32: the step that path length takes along w is too small for half precision.
        with torch.autocast(z.device.type, enabled=False):
            return self.second(self.first(z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt()))


class Generator(nn.Module):
    """A U-Net that fills the hole of a crop, with a style that modulates its decoder."""

    def __init__(self, config: GeneratorConfig, size: tuple[int, int], embedding: int) -> None:
        """`embedding` is the width of the data's surface embedding."""
        super().__init__()
        self.config = config
        channels = widths(config.width, config.max_multiplier, config.min_size, size)
        blocks = len(channels) - 1
        step = 2 ** (blocks - 1)
        if size[0] % step or size[1] % step or size[0] * size[1] < 2 * step**2:
            raise InputError(
                f"the generator halves {size[0]}x{size[1]} crops {blocks - 1} times, so both sides "
                f"must be multiples of {step}, with more than one pixel left. Change "
                "task.image_size, or raise task.generator.min_size."
            )
        clamp, legacy, third = config.clamp, config.legacy_skips, math.sqrt(1 / 3)
        styled: dict[str, Any] = {"clamp": clamp, "active_skip": legacy, "w_size": config.w_size}
        inputs = 4 + (embedding + 1 if config.embedding else 0) + len(config.keypoints)
        self.mapping = MappingNetwork(config.z_size, config.w_size)
        self.stem = Conv(inputs, config.width, 1)
        self.encoder = encoder(channels, clamp, legacy)
        self.middle = nn.ModuleList(
            Residual(channels[-1], channels[-1], **styled) for _ in range(config.middle_blocks)
        )
        self.decoder = nn.ModuleList(
            Residual(channels[level + 1], channels[level], gain=third, up=level > 0, **styled)
            for level in reversed(range(blocks))
        )
        bridge_gain = math.sqrt(1 / 2) if legacy else third
        self.bridges = nn.ModuleList(
            Conv(width, width, 1, clamp=clamp, norm=True, gain=bridge_gain)
            for width in reversed(channels[1:-1])
        )
        self.to_rgb = Conv(config.width, 3, 1, clamp=clamp, active=False)

    def forward(self, inputs: Conditioning, z: Tensor) -> Tensor:
        return self.decode(inputs, self.encode(inputs), self.mapping(z))

    def encode(self, inputs: Conditioning) -> list[Tensor]:
        """The features that do not depend on the style. `decode` can reuse them."""
        maps: list[Any] = [inputs.condition, inputs.mask]
        if self.config.embedding:
            maps.append(inputs.surface)
        if self.config.keypoints:
            assert inputs.keypoints is not None
            chosen = inputs.keypoints[:, list(self.config.keypoints)]
            maps.append(keypoint_maps(chosen, *inputs.mask.shape[2:]))
        x, levels = self.stem(stack(maps)), []
        for block in self.encoder:
            x = block(x)
            levels.append(x)
        levels.pop()
        return [x, *(bridge(levels.pop()) for bridge in self.bridges)]

    def decode(self, inputs: Conditioning, encoded: list[Tensor], w: Tensor) -> Tensor:
        x = encoded[0]
        for block in self.middle:
            x = block(x, w)
        for number, block in enumerate(self.decoder):
            x = block(x + encoded[number] if number else x, w)
        x = self.to_rgb(x).float()
        if self.config.scale_grad and x.requires_grad:
            holes = (~inputs.mask).sum((1, 2, 3), keepdim=True).clamp(min=1)
            x = x.detach() + (x - x.detach()) * (inputs.mask[0].numel() / holes)
        return torch.where(inputs.mask, inputs.condition, x) if self.config.mask_output else x
