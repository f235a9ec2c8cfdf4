"""Instance norm that keeps the channels-last layout.

On a CPU, torch's backward kernel for that layout takes six times as long as these few passes.
On CUDA, it returns the other layout, which the layers after it would have to convert.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_EPSILON = 1e-5


def _rows(x: Tensor) -> Tensor:
    """Reshape to [N, H, W * C], since inner loops over a few channels alone are slow."""
    return x.permute(0, 2, 3, 1).flatten(2)


def _mean(rows: Tensor, width: int) -> Tensor:
    """[N, 1, C]"""
    return rows.mean(1).unflatten(1, (width, -1)).mean(1, keepdim=True)


class _InstanceNorm(torch.autograd.Function):
    """Instance norm with a scalar gain, on channels-last tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: float, bias: Tensor) -> Tensor:
        width, y = x.shape[3], torch.empty_like(x, memory_format=torch.channels_last)
        rows = _rows(x)
        centre = _mean(rows, width).tile(width)
        centred = rows - centre
        inverse = (_mean(torch.mul(centred, centred, out=_rows(y)), width) + _EPSILON).rsqrt()
        torch.addcmul(bias.tile(width), centred, (inverse * gain).tile(width), out=_rows(y))
        ctx.save_for_backward(x, centre, inverse)
        ctx.gain = gain
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor]:
        x, centre, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            (dx,) = torch.autograd.grad(functional.instance_norm(x), x, dy, create_graph=True)
            return dx * ctx.gain, None, dy.sum((0, 2, 3))
        centred = _rows(x) - centre
        _, channels, height, width = dy.shape
        rows, scale = _rows(dy), inverse * ctx.gain
        mean, dx = _mean(rows, width), rows * centred
        along = _mean(dx, width) * inverse.square()
        torch.addcmul((-mean * scale).tile(width), centred, (-along * scale).tile(width), out=dx)
        dx = dx.addcmul_(rows, scale.tile(width)).unflatten(2, (width, channels))
        return dx.permute(0, 3, 1, 2), None, mean.sum((0, 1)) * (height * width)


def instance_norm(x: Tensor, gain: float, bias: Tensor) -> Tensor:
    if (x.is_cpu or x.is_cuda) and not torch.compiler.is_compiling():
        wide = torch.promote_types(x.dtype, torch.float32)
        return _InstanceNorm.apply(x.to(wide), gain, bias.to(wide)).to(x.dtype)
    gains = bias.new_full(bias.shape, gain)
    return functional.group_norm(x, len(bias), gains, bias, _EPSILON).to(x.dtype)
