"""The weight gradient of a wide 3x3 convolution on few pixels, as one matrix product.

With AMX, oneDNN's own kernel for that takes up to four times as long in a ResNet's last stage.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_CHANNELS = 128
_MAX_PIXELS_PER_CHANNEL = 16
"""With more output pixels, copying each window costs more than the product saves."""


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (x, weight), stride, dx = ctx.saved_tensors, ctx.stride, None
        if ctx.needs_input_grad[0]:
            geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
            only_x = [True, False, False]
            dx = torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, only_x)[0]
        padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        windows = padded.unfold(1, 3, stride).unfold(2, 3, stride).permute(0, 1, 2, 4, 5, 3)
        outputs = dy.permute(0, 2, 3, 1).flatten(0, 2).T.contiguous()
        sums = outputs @ windows.reshape(outputs.shape[1], -1)
        return dx, sums.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2), None


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """`functional.conv2d` with a padding of 1."""
    pixels = x.numel() // x.shape[-3] // stride**2
    trains = weight.requires_grad and torch.is_grad_enabled() and x.ndim == 4
    if not trains or pixels > _MAX_PIXELS_PER_CHANNEL * len(weight):
        return functional.conv2d(x, weight, bias, stride, 1)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    y = _Convolution.apply(x.to(dtype), weight.to(dtype), stride)
    return y if bias is None else y + bias.to(dtype)[:, None, None]


def speed_up(model: nn.Module) -> None:
    for layer in model.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and type(layer)._conv_forward is nn.Conv2d._conv_forward
            and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
            and (layer.dilation, layer.groups) == ((1, 1), 1)
            and layer.stride[0] == layer.stride[1]
            and layer.out_channels >= _MIN_CHANNELS
        ):
            layer._conv_forward = partial(conv2d, stride=layer.stride[0])  # type: ignore[method-assign]
