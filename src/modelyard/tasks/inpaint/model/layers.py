"""StyleGAN2's layers in plain PyTorch.

Weights are stored as N(0, 1) and scaled at run time. Leaky ReLU commutes with a positive factor,
so each layer's gain is folded into its weights or its norm and costs no pass over the pixels.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.kernels.instance_norm import instance_norm

SLOPE = 0.2
_TAPS = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
_kernels: dict[tuple[Any, ...], Tensor] = {}


class _Filter(torch.autograd.Function):
    """The [1, 3, 3, 1] filter on each channel, or its transpose. Each is the other's gradient.

    The explicit backward pass speeds up R1: torch takes the second derivative of a depthwise
    convolution by looping over its channels.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
        ctx.transpose = (stride, padding, not transposed)
        # cuDNN's depthwise kernels are 30 times as fast with five taps, so it gets a leading zero.
        extra = int(x.is_cuda)
        channels, height, width = x.shape[1:]
        if (key := (channels, x.dtype, x.device)) not in _kernels:
            taps = x.new_tensor((0,) * extra + _TAPS)
            _kernels[key] = taps.outer(taps).repeat(channels, 1, 1, 1)
        kernel = _kernels[key]
        if transposed and stride > 1:
            return functional.conv_transpose2d(
                x, kernel, None, stride, padding + extra, extra, channels
            )
        padding = 3 - padding if transposed else padding  # the filter is symmetric
        y = functional.conv2d(x, kernel, None, stride, padding + extra, 1, channels)
        if not extra:
            return y
        rows, columns = ((side + 2 * padding - 4) // stride + 1 for side in (height, width))
        return y[:, :, :rows, :columns].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Filter.apply(gradient, *ctx.transpose), None, None, None


def smooth(x: Tensor, padding: int) -> Tensor:
    return _Filter.apply(x, 1, padding, False)


def downsample(x: Tensor) -> Tensor:
    return _Filter.apply(x, 2, 1, False)


def upsample(x: Tensor) -> Tensor:
    """Upsample by 2. The values come out at a quarter of their scale."""
    return _Filter.apply(x, 2, 1, True)


class Dense(nn.Module):
    """A linear layer with an equalised learning rate, and optionally a leaky ReLU."""

    def __init__(
        self, inputs: int, outputs: int, *, active: bool = False, rate: float = 1, bias: float = 0
    ) -> None:
        """`rate` multiplies the learning rate of this layer."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.active, self.gain = active, rate * (math.sqrt(2) if active else 1)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.gain / math.sqrt(self.weight.shape[1])
        x = torch.addmm(self.bias, x, self.weight.T, beta=self.gain, alpha=scale)
        return functional.leaky_relu(x, SLOPE) if self.active else x


class Conv(nn.Module):
    """A convolution with optional style, instance norm, bias, activation, gain and clamp.

    With `down`, the input must have been smoothed and padded: see `Residual`.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        clamp: float | None = None,
        gain: float = 1,
        active: bool = True,
        bias: bool = True,
        norm: bool = False,
        w_size: int = 0,
        down: bool = False,
        up: bool = False,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        if w_size:
            self.scale, self.shift = Dense(w_size, inputs, bias=1), Dense(w_size, inputs)
        self.gain = gain * (math.sqrt(2) if active else 1)
        self.limit = clamp and clamp * gain
        self.active, self.norm, self.down, self.up = active, norm, down, up
        self.conv2d = functional.conv2d  # The engine may replace it with a faster kernel.

    def forward(self, x: Tensor, w: Tensor | None = None) -> Tensor:
        if w is not None:
            x = torch.addcmul(self.shift(w)[..., None, None], x, self.scale(w)[..., None, None])
        bias = None if self.bias is None else self.bias * self.gain
        if self.norm:
            assert bias is not None
            x = instance_norm(self._convolve(x, 1, None), self.gain, bias)
        else:
            x = self._convolve(x, self.gain, bias)
        if self.active:
            x = functional.leaky_relu(x, SLOPE, inplace=True)
        return functional.hardtanh(x, -self.limit, self.limit) if self.limit else x

    def _convolve(self, x: Tensor, gain: float, bias: Tensor | None) -> Tensor:
        kernel = self.weight.shape[2]
        scale = gain / math.sqrt(self.weight.shape[1] * kernel**2)
        if self.down:
            return functional.conv2d(x, self.weight * scale, bias, stride=2)
        if not self.up:
            return self.conv2d(x, self.weight * scale, bias, padding=kernel // 2)
        # Either way the convolution runs on the small image.
        weight = self.weight * (4 * scale)
        if kernel == 1:
            x = upsample(functional.conv2d(x, weight))
        else:
            x = smooth(functional.conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1)
        return x if bias is None else x + bias[:, None, None]


class Residual(nn.Module):
    """Two 3x3 convolutions and a 1x1 skip. With `w_size`, the two are styled and normalised."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        clamp: float | None,
        active_skip: bool,
        gain: float = math.sqrt(1 / 2),
        w_size: int = 0,
        down: bool = False,
        up: bool = False,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {"clamp": clamp, "w_size": w_size, "norm": w_size > 0}
        self.first = Conv(inputs, outputs, down=down, **shared)
        self.second = Conv(outputs, outputs, gain=gain, up=up, **shared)
        self.skip = Conv(inputs, outputs, 1, gain=gain, active=active_skip, bias=False, up=up)

    def forward(self, x: Tensor, w: Tensor | None = None) -> Tensor:
        short = x
        if self.first.down:
            x = smooth(x, 2)
            short = x[:, :, 1:-1:2, 1:-1:2]  # one filtering serves both branches
        return self.second(self.first(x, w), w) + self.skip(short)


def widths(width: int, max_multiplier: int, min_size: int, size: tuple[int, int]) -> list[int]:
    """The channels going into each block of an encoder, and then out of its last."""
    blocks = max(1, (max(size) // min_size).bit_length())
    return [width * min(2**level, max_multiplier) for level in (*range(blocks), blocks - 1)]


def encoder(channels: list[int], clamp: float | None, active_skips: bool) -> nn.ModuleList:
    """Residual blocks, of which all but the first halve the image."""
    return nn.ModuleList(
        Residual(*channels[n : n + 2], clamp=clamp, active_skip=active_skips, down=n > 0)
        for n in range(len(channels) - 1)
    )
