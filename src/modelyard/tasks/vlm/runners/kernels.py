"""Decoder layers that keep less for the backward pass, and the output head in chunks.

Each computes what the stock module does, to rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.engine.device.hardware import return_freed_memory
from modelyard.tasks.vlm.quantization.layers import QuantizedLinear
from modelyard.tasks.vlm.tuning import PISSA_START

_LONG_RECORD = 1024  # tokens


def _computing(like: Tensor, *tensors: Tensor | None) -> list[Any]:
    """Cast to autocast's matmul dtype, since autocast does not apply to a custom backward pass."""
    kind = like.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
    return [None if each is None else each.to(dtype) for each in tensors]


def _log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(hidden, weight).log_softmax(1, dtype=torch.float32)


def _logit_gradients(logs: Tensor, targets: Tensor) -> Tensor:
    """Of each row's cross entropy. It overwrites `logs`."""
    return logs.exp_().scatter_add_(1, targets, -torch.ones_like(targets, dtype=logs.dtype))


class _ChunkedHead(torch.autograd.Function):
    """Fused head and cross entropy by token. It works by chunk, and keeps no logits.

    A frozen head's gradients are taken at once. A trained head computes its logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, size: int, training: bool
    ) -> Tensor:
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        at_once = training and not ctx.needs_input_grad[1]
        d_hidden = torch.empty_like(hidden)
        for rows in ctx.chunks:
            logs, wanted = _log_softmax(hidden[rows], weight), targets[rows, None]
            losses[rows] = -logs.gather(1, wanted)[:, 0]
            if at_once:
                d_hidden[rows] = _logit_gradients(logs, wanted).to(hidden.dtype) @ weight
        ctx.save_for_backward(*[d_hidden] if at_once else [hidden, weight, targets])
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> Any:
        scales = d_losses[:, None]
        if not ctx.needs_input_grad[1]:
            return ctx.saved_tensors[0] * scales, None, None, None, None
        hidden, weight, targets = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in ctx.chunks:
            logs = _log_softmax(hidden[rows], weight)
            d_logits = _logit_gradients(logs, targets[rows, None]).to(hidden.dtype)
            d_hidden[rows] = (d_logits @ weight) * scales[rows]
            d_weight += d_logits.T @ (hidden[rows] * scales[rows]).to(hidden.dtype)
        return d_hidden, d_weight, None, None, None


def _head(layer: nn.Linear, hidden: Tensor, *loss: Any) -> Tensor:
    if not loss:
        return functional.linear(hidden, layer.weight)
    tensors = _computing(hidden, hidden, layer.weight)
    return _ChunkedHead.apply(*tensors, *loss, torch.is_grad_enabled())


def fuse_head(layer: nn.Linear) -> None:
    """Let `layer(hidden, targets, chunk size)` give each token's cross entropy.

    It is one call of the module, so that a sharded head is gathered once on every rank.
    """
    layer.forward = partial(_head, layer)  # type: ignore[method-assign]


class _RmsNorm(torch.autograd.Function):
    """RMSNorm. If no weight is zero, it saves only its output, which the next layer saves too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, divisible: bool) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = (norm.square_() / x.shape[-1] + eps).rsqrt_()
        y = (x * inverse).to(x.dtype).mul_(weight)
        ctx.save_for_backward(y if divisible else x, weight, inverse)
        ctx.divisible = divisible
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        kept, weight, inverse = ctx.saved_tensors
        unit = kept.float() / weight if ctx.divisible else kept * inverse
        along = dy * unit
        d_weight = along.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        mean = (along @ weight.to(along.dtype))[..., None] / kept.shape[-1]
        return unit.mul_(-mean).addcmul_(dy, weight).mul_(inverse), d_weight, None, None


def _rms_norm(x: Tensor, weight: Tensor, eps: float, divisible: bool) -> Tensor:
    if x.is_cuda and x.dtype == weight.dtype:  # where torch has one kernel for each pass
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(x, weight.shape, weight, eps)
    return _RmsNorm.apply(x, weight, eps, divisible)


def _norm(layer: Any, x: Tensor, divisible: bool) -> Tensor:
    return _rms_norm(x, layer.weight, layer.variance_epsilon, divisible)


def _centred_norm(layer: Any, x: Tensor) -> Tensor:
    """Qwen3.5's weights are stored less one."""
    return _rms_norm(x, 1 + layer.weight.float(), layer.eps, False)


def _gated_norm(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    return _norm(layer, x, divisible=False) * functional.silu(gate)


class _FusedLora(torch.autograd.Function):
    """A frozen linear layer with its adapter, on `x` or on `silu(gate) * x`, which is not kept.

    `unpack(weight, dtype)` gives the matrix, so that a quantised one is kept in its packed form.
    """

    @staticmethod
    def forward(ctx: Any, scale: float, unpack: Callable[..., Tensor], *tensors: Any) -> Tensor:
        x, gate, weight, bias, down, up = tensors
        rows = (x if gate is None else functional.silu(gate).mul_(x)).flatten(0, -2)
        low = (rows @ down.T).mul_(scale)
        ctx.save_for_backward(x, gate, weight, down, up, low)
        ctx.scale, ctx.unpack = scale, unpack
        y = x.new_empty(*x.shape[:-1], len(up))
        flat = torch.mm(rows, unpack(weight, x.dtype).T, out=y.flatten(0, -2)).addmm_(low, up.T)
        if bias is not None:
            flat += bias
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, gate, weight, down, up, low = ctx.saved_tensors
        dy = dy.flatten(0, -2)
        opened = None if gate is None else functional.silu(gate)
        d_low = (dy @ up).mul_(ctx.scale)
        d_down = d_low.T @ (x if opened is None else opened * x).flatten(0, -2)
        dx = d_gate = None
        if any(ctx.needs_input_grad[2:4]):
            dx = (dy @ ctx.unpack(weight, x.dtype)).addmm_(d_low, down).view(x.shape)
            if opened is not None:
                d_gate = torch.ops.aten.silu_backward(dx * x, gate)
                dx = dx.mul_(opened)
        # A CPU is faster with the wide product. A GPU would need another kernel to transpose it.
        d_up = (low.T @ dy).T if dy.is_cpu else dy.T @ low
        return None, None, dx, d_gate, None, None, d_down, d_up


def _adapted(layer: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    base, down, up = layer.base_layer, layer.lora_A.default.weight, layer.lora_B.default.weight
    if PISSA_START in layer.lora_A:
        down = torch.cat([down, layer.lora_A[PISSA_START].weight])
        up = torch.cat([up, layer.lora_B[PISSA_START].weight], 1)
    x, gate, *rest = _computing(x, x, gate, base.bias, down, up)
    packed = isinstance(base, QuantizedLinear)
    unpack, weight = (base.unpack, base.packed) if packed else (Tensor.to, base.weight.to(x.dtype))
    return _FusedLora.apply(layer.scaling["default"], unpack, x, gate, weight, *rest)


def _gated(block: Any, x: Tensor) -> Tensor:
    return block.down_proj(block.up_proj(x), block.gate_proj(x))


def _is_plain_adapter(layer: Any) -> bool:
    return (
        isinstance(getattr(layer, "base_layer", None), nn.Linear)
        and hasattr(layer, "lora_A")
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and not (layer.lora_variant or layer.lora_bias["default"])
    )


def _close_holes(_layer: nn.Module, _inputs: Any, named: dict[str, Any], hidden: Tensor) -> None:
    """Trade some speed for memory, where a smaller micro-batch could not save it.

    On a CPU, each layer's temporaries leave holes in the heap between the tensors that the
    backward pass needs.
    """
    longest = max(getattr(named.get("layout"), "lengths", [0]))
    if hidden.is_cpu and longest >= _LONG_RECORD:
        return_freed_memory()


def speed_up(model: Any) -> None:
    """Replace forward passes in the decoder."""
    decoder = model.get_decoder()
    for layer in decoder.layers:
        layer.register_forward_hook(_close_holes, with_kwargs=True)
    for module in decoder.modules():
        forward: Callable[..., Tensor] | None = None
        if _is_plain_adapter(module):
            forward = _adapted
        elif (kind := type(module).__name__).startswith("Qwen3_5") and "RMSNorm" in kind:
            forward = _gated_norm if kind.endswith("Gated") else _centred_norm
        elif kind.endswith("RMSNorm"):
            frozen = hasattr(model, "peft_config") and not module.weight.requires_grad
            final = frozen and not module.weight.is_meta
            forward = partial(_norm, divisible=final and bool(module.weight.abs().min() > 1e-12))
        elif _is_plain_adapter(getattr(module, "down_proj", None)):
            forward = _gated if decoder.config.hidden_act == "silu" else None
        if forward:
            module.forward = partial(forward, module)
