"""Reductions that give the same answer for a whole tensor and a sharded one."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def norm(tensor: Tensor) -> Tensor:
    return whole(torch.linalg.vector_norm(tensor))
