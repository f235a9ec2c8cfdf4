"""The StyleGAN U-Net generator."""

import math
from typing import Any

from torch import Tensor, nn

from modelyard.tasks.inpaint.model.conditioning import Conditioning, stack
from modelyard.tasks.inpaint.model.generator import BaseGenerator
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.layers import Conv, Residual, encoder


class Generator(BaseGenerator):
    """A U-Net whose style modulates its decoder."""

    def __init__(self, config: GeneratorConfig, size: tuple[int, int], embedding: int) -> None:
        super().__init__(config, size, embedding)
        channels, blocks = self.channels, len(self.channels) - 1
        clamp, legacy, third = config.clamp, config.legacy_skips, math.sqrt(1 / 3)
        styled: dict[str, Any] = {"clamp": clamp, "active_skip": legacy, "w_size": config.w_size}
        self.stem = Conv(4 + sum(self.hint_channels), config.width, 1)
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

    def encode(self, inputs: Conditioning) -> list[Tensor]:
        x, levels = self.stem(stack([inputs.condition, inputs.mask, *self.hints(inputs)])), []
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
        return self.compose(inputs, self.to_rgb(x))
