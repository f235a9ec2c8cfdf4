"""Attention as two plain matrix products, for CPUs on which torch's fused kernel is slow.

In bf16 without AMX, the products take half of that kernel's time, and a quarter on short sequences.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from modelyard.engine.device.hardware import has_amx
from modelyard.tasks.vlm.pretrained import transformers

_NAME = "modelyard_unfused"


@cache
def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16 and not has_amx()


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None = None
) -> Tensor:
    """On [sequences, heads, tokens, size]. `mask` is added to each head's scores."""
    grouped = (query * (scale or query.shape[-1] ** -0.5)).reshape(*key.shape[:2], -1, key.shape[3])
    scores = grouped.to(value.dtype) @ key.to(value.dtype).mT
    if mask is not None:
        scores += mask.repeat(scores.shape[2] // len(mask), 1)
    return (scores.softmax(-1) @ value).view(*query.shape[:3], -1)


def _by_tile(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    tiles = zip(query.split(1), key.split(1), value.split(1), strict=True)
    return torch.cat([attend(*each, options["scaling"]).transpose(1, 2) for each in tiles]), None


def for_towers() -> str:
    """The name of an attention implementation with no mask and no dropout."""
    transformers.AttentionInterface.register(_NAME, _by_tile)
    return _NAME
