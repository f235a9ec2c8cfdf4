"""Changes to how modules run that leave their names and weights alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from modelyard.engine.distributed.collectives import sum_over_ranks


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def recompute(module: nn.Module) -> None:
    """Keep only the module's inputs for the backward pass, and run it again there."""

    @contextmanager
    def on_scratch_buffers() -> Iterator[None]:
        # Or BatchNorm would count the batch twice.
        held = [(m, name, b) for m in module.modules() for name, b in m.named_buffers("", False)]
        for owner, name, buffer in held:
            setattr(owner, name, buffer.clone())
        try:
            yield
        finally:
            for owner, name, buffer in held:
                setattr(owner, name, buffer)

    forward: Any = partial(checkpoint, module.forward, use_reentrant=False)
    if next(module.buffers(), None) is not None:
        forward = partial(forward, context_fn=lambda: (nullcontext(), on_scratch_buffers()))
        forward = torch.compiler.disable(forward)  # the compiler cannot trace such a context
    module.forward = forward


def offload(module: nn.Module, device: torch.device) -> None:
    """Keep in host memory what a recomputed module saves for the backward pass: its inputs."""

    def forward(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda"):
            return inner(*args, **kwargs)

    module.forward = partial(forward, module.forward)


def _shared_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
    # In fp64, since the variance is then a difference of two large sums.
    variance, mean = variance.double(), mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, first, second = sum_over_ranks(moments * (x.numel() // x.shape[1]))
    mean = first / count
    variance = second / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = [-1] + [1] * (x.ndim - 2)
    return (x * scale.float().view(shape) + shift.float().view(shape)).to(x.dtype)


class _SharedStatistics(TorchFunctionMode):
    """Replaces torch's `batch_norm` by one over all ranks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            func = _shared_batch_norm
        return func(*args, **(kwargs or {}))


def synchronise(norm: _BatchNorm) -> None:
    """Use all ranks' statistics in training.

    torch's SyncBatchNorm runs on GPUs only, and would drop the activation that timm's BatchNorm
    subclasses apply. This replaces the one call inside the module instead.
    """

    def forward(inner: Callable[..., Tensor], *args: Any) -> Tensor:
        with _SharedStatistics() if norm.training else nullcontext():
            return inner(*args)

    norm.forward = partial(forward, norm.forward)  # type: ignore[method-assign]
