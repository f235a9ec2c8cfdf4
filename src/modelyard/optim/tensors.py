"""Reductions that give the same answer for a whole tensor and a sharded one."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

T = TypeVar("T", bound=Tensor)


def by_mesh(tensors: Iterable[T]) -> list[list[T]]:
    """Sort tensors by the mesh that they are sharded on, since a foreach kernel takes only one."""
    found: dict[object, list[T]] = {}
    for tensor in tensors:
        found.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(found.values())


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def norm(tensor: Tensor) -> Tensor:
    return whole(torch.linalg.vector_norm(tensor))
