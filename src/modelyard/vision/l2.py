"""Keras' L2 regulariser: a term on the loss, unlike an optimiser's weight decay."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from modelyard.vision.config import L2Config

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)


def penalty(model: nn.Module, config: L2Config) -> Tensor:
    """Lambda times the sum of squares. Call it inside a loss, equally often on every rank.

    Add it once for each sample, so that the mean over any split of the batch holds it once.
    """
    total = torch.zeros(())
    shards = []
    for tensor in _penalised(model, config):
        if isinstance(tensor, DTensor):
            shards.append(tensor)
        else:
            total = total + tensor.float().square().sum()
    if shards:
        mesh = shards[0].device_mesh
        local = torch.stack([shard.to_local().float().square().sum() for shard in shards]).sum()
        total = total + _OverShards.apply(local.to(mesh.device_type), mesh.size(-1))
    return config.weight * total


def _penalised(model: nn.Module, config: L2Config) -> Iterator[Tensor]:
    for name, layer in model.named_modules():
        if not isinstance(layer, _LAYERS) or not layer.weight.requires_grad:
            continue
        if config.depthwise or isinstance(layer, nn.Linear) or not _is_depthwise(layer):
            yield layer.weight
        in_head = f"{name}.".startswith("head.")
        if layer.bias is not None and config.biases in ("all", "head" if in_head else "all"):
            yield layer.bias


def _is_depthwise(layer: Any) -> bool:
    return 1 < layer.groups == layer.in_channels


class _OverShards(torch.autograd.Function):
    """Sums one value a shard. FSDP never sees this gradient, so it is averaged over ranks here."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shards: int) -> Tensor:
        return _mean_over_ranks(local) * shards

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _mean_over_ranks(gradient), None


def _mean_over_ranks(value: Tensor) -> Tensor:
    value = value / dist.get_world_size()
    dist.all_reduce(value)
    return value
