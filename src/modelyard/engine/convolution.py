"""A faster weight gradient for 3x3 convolutions on CPUs without AVX-512.

There, oneDNN's kernel for it takes twice as long as the forward pass. The same sums as nine
matrix products take about a quarter less.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The smallest layers on which it was measured to win.
_MIN_CHANNELS, _MIN_SIDE = 64, 7


def _weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    # With one zero row and column between images, each tap is a shift of the list of pixels.
    stride = x.shape[3] + 1
    inputs = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 0, 1, 0)).flatten(0, 2)
    inputs = functional.pad(inputs, (0, 0, 0, 2 * stride + 2))
    slopes = functional.pad(dy.permute(0, 2, 3, 1), (0, 0, 0, 1, 0, 1)).flatten(0, 2)
    shifts = [row * stride + column for row in range(3) for column in range(3)]
    taps = [slopes.T @ inputs[shift : shift + len(slopes)] for shift in shifts]
    return torch.stack(taps, 1).unflatten(1, (3, 3)).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        one, wanted = [1, 1], [ctx.needs_input_grad[0], False, False]
        dx, _, _ = torch.ops.aten.convolution_backward(
            dy, x, weight, None, one, one, one, False, [0, 0], 1, wanted
        )
        return dx, _weight_gradient(x, dy)


def _forward(layer: nn.Conv2d, x: Tensor) -> Tensor:
    if layer.weight.requires_grad and x.ndim == 4 and min(x.shape[2:]) >= _MIN_SIDE:
        return _Convolution.apply(x, layer.weight)
    return nn.Conv2d.forward(layer, x)


def speed_up(model: nn.Module) -> None:
    """For fp32 on a CPU. Results stay the same to rounding."""
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
            and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
            and layer.bias is None
            and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
        ):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
