"""TriA-GAN's generator (Hukkelås and Lindseth, 2023).

Levels are numbered from the coarsest, so a generator with one more level has the same names for
the tensors that it can take from a smaller one.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.kernels.instance_norm import instance_norm
from modelyard.tasks.inpaint.model.conditioning import Conditioning, stack
from modelyard.tasks.inpaint.model.generator import BaseGenerator
from modelyard.tasks.inpaint.model.generator_config import GeneratorConfig
from modelyard.tasks.inpaint.model.layers import SLOPE, Conv, Dense, downsample, upsample

_HALF, _THIRD = math.sqrt(1 / 2), math.sqrt(1 / 3)


def _normalised(x: Tensor) -> Tensor:
    """Instance norm, times the gain of the leaky ReLU that follows it."""
    return instance_norm(x, math.sqrt(2), x.new_zeros(x.shape[1]))


class Unit(Conv):
    """Instance norm, style, leaky ReLU and a 3x3 convolution, then noise of the size `noise`."""

    noise: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, w_size: int, gain: float, noise: tuple[int, int] | None
    ) -> None:
        super().__init__(inputs, outputs, gain=gain, active=False)
        self.scale, self.shift = Dense(w_size, inputs, bias=1), Dense(w_size, inputs)
        self.register_buffer("noise", torch.randn(noise) if noise else None)
        if noise:
            self.noise_strength = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, w: Tensor | None = None) -> Tensor:
        scale, shift = self.scale(w), self.shift(w) * math.sqrt(2)
        x = torch.addcmul(shift[..., None, None], _normalised(x), scale[..., None, None])
        x = super().forward(functional.leaky_relu(x, SLOPE, inplace=True))
        if self.noise is None:
            return x
        noise = torch.randn_like(x[:, :1]) if self.training else self.noise
        return x + (noise * self.noise_strength).to(x.dtype)


class Block(nn.Module):
    """Two units and a linear 1x1 skip."""

    def __init__(
        self,
        config: GeneratorConfig,
        inputs: int,
        outputs: int,
        gain: float = _HALF,
        noise: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.first = Unit(inputs, inputs, config.w_size, 1, noise)
        self.second = Unit(inputs, outputs, config.w_size, gain, noise)
        self.skip = Conv(inputs, outputs, 1, gain=gain, active=False, bias=False)
        scale = torch.full((1, outputs, 1, 1), 1e-5)
        self.layer_scale = nn.Parameter(scale) if config.layer_scale else None

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        branch = self.second(self.first(x, w), w)
        if self.layer_scale is None:
            return self.skip(x) + branch
        return torch.addcmul(self.skip(x), branch, self.layer_scale.to(branch.dtype))


class Level(nn.ModuleList):
    """The blocks at one resolution."""

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        for block in self:
            x = block(x, w)
        return x


class TriaGenerator(BaseGenerator):
    """A U-Net of pre-activated blocks, whose style modulates the encoder as well."""

    def __init__(self, config: GeneratorConfig, size: tuple[int, int], embedding: int) -> None:
        super().__init__(config, size, embedding)
        inputs = 5 + sum(self.hint_channels)
        self.stem = Conv(inputs, config.width, 7, active=False)
        # The mask and each kind of hint count as one channel of the stem's fan-in.
        self.input_gain = math.sqrt(inputs / (4 + sum(map(bool, self.hint_channels))))
        self.encoder, self.middle = nn.ModuleList(), Level()
        self.decoder, self.bridges = nn.ModuleList(), nn.ModuleList()
        for halvings in reversed(range(len(self.channels) - 1)):
            fine, coarse = self.channels[halvings : halvings + 2]
            noise = (size[0] >> halvings, size[1] >> halvings) if config.noise else None
            plain, noisy = partial(Block, config), partial(Block, config, noise=noise)
            if self.decoder:
                self.bridges.append(Conv(coarse, coarse, 1, gain=_THIRD, active=False, bias=False))
            else:
                self.middle.extend(noisy(coarse, coarse) for _ in range(config.middle_blocks))
            more = range(config.blocks - 1)
            self.encoder.append(Level([*(plain(fine, fine) for _ in more), plain(fine, coarse)]))
            first = noisy(coarse, fine, _THIRD if self.decoder else _HALF)
            self.decoder.append(Level([first, *(noisy(fine, fine) for _ in more)]))
        self.to_rgb = Conv(config.width, 3, 1, active=False)

    def encode(self, inputs: Conditioning) -> list[Tensor]:
        maps = stack([inputs.condition, inputs.mask, ~inputs.mask, *self.hints(inputs)])
        return [self.stem(maps * self.input_gain)]

    def decode(self, inputs: Conditioning, encoded: list[Tensor], w: Tensor) -> Tensor:
        features: list[Tensor] = []
        for level in reversed(self.encoder):
            features.append(level(downsample(features[-1]) if features else encoded[0], w))
        x = self.decoder[0](self.middle(features.pop(), w), w)
        for bridge, level in zip(self.bridges, self.decoder[1:], strict=True):
            across = bridge(functional.leaky_relu(_normalised(features.pop()), SLOPE))
            x = level(torch.add(across, upsample(x), alpha=4), w)
        return self.compose(inputs, self.to_rgb(x))
