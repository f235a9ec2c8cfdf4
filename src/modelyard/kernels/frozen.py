"""A faster pass through a frozen transformer on an x86 CPU.

torch lays a linear layer's weight out again at every call, and takes fp32 products and attention
from MKL, which runs at half of oneDNN's rate on AMD's processors with AVX-512.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from timm.layers import Attention, Mlp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_TYPICAL_ROWS = 4096
"""Weights are laid out once, for a product of this height. Any other works too."""
_MAX_UNFUSED_SCORES = 2**25
"""Unfused attention holds all its scores in memory."""


def is_possible(model: nn.Module, dtype: torch.dtype) -> bool:
    """The operations are those that torch's compiler uses. They are private, and so may go."""
    needed = "_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported"
    return bool(
        all(each.is_cpu and not isinstance(each, DTensor) for each in model.parameters())
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.enabled
        and all(hasattr(torch.ops.mkldnn, name) for name in needed)
        and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
    )


@contextmanager
def sped_up(model: nn.Module, unfused_attention: bool) -> Iterator[None]:
    """For a model in evaluation mode, with no gradients and no change of weights meanwhile.

    `unfused_attention` is for bf16 without AMX, where two plain products take half the time.
    """
    with ExitStack() as undo:
        for layer in model.modules():
            if forward := _faster_forward(layer):
                layer.forward = forward
                undo.callback(delattr, layer, "forward")
            if unfused_attention and type(layer) is Attention:
                undo.callback(setattr, layer, "fused_attn", layer.fused_attn)
                undo.enter_context(layer.register_forward_pre_hook(_fuse_only_if_large))
        yield


def sped_up_twin(model: ModuleT) -> ModuleT:
    """A lasting copy that shares the model's tensors, and adds only the packed weights."""
    twin = copy.deepcopy(
        model, {id(each): each for each in (*model.parameters(), *model.buffers())}
    )
    for layer in twin.modules():
        if forward := _faster_forward(layer):
            layer.forward = forward
    return twin


def _faster_forward(layer: Any) -> Callable[..., Tensor] | None:
    if type(layer) is nn.Linear:
        return _packed(layer, gelu=False)
    is_plain = type(layer) is Mlp and (type(layer.fc1), type(layer.act)) == (nn.Linear, nn.GELU)
    if is_plain and layer.act.approximate == "none":
        first = _packed(layer.fc1, gelu=True)
        return lambda x: layer.fc2(layer.norm(first(x)))
    return None


def _packed(layer: nn.Linear, gelu: bool) -> Callable[[Tensor], Tensor]:
    activation = ("gelu", (), "none") if gelu else ("none", (), "")

    @cache
    def weight() -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)

    def forward(x: Tensor) -> Tensor:
        x, packed = x.to(layer.weight.dtype), weight()
        return torch.ops.mkldnn._linear_pointwise(x, packed, layer.bias, *activation)

    return forward


def _fuse_only_if_large(layer: Attention, inputs: tuple[Tensor, ...]) -> None:
    images, tokens, _ = inputs[0].shape
    layer.fused_attn = images * layer.num_heads * tokens**2 > _MAX_UNFUSED_SCORES
