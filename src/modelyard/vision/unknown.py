"""How far an image is from the training data, and from where on that counts as unknown."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from modelyard.errors import InputError
from modelyard.vision.spec import UnknownSpec

NEIGHBOURS = 3


class References(nn.Module):
    """The pooled features of some training images, at unit length."""

    features: Tensor

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(count, width))

    def forward(self, pooled: Tensor) -> Tensor:
        return distances(pooled, self.features)


def distances(pooled: Tensor, references: Tensor) -> Tensor:
    """The mean cosine distance of each row to its nearest references."""
    similarities = normalize(pooled.float()) @ references.T
    return 1 - similarities.topk(min(NEIGHBOURS, len(references))).values.mean(1)


def least_rate(count: int) -> float:
    """The lowest rate of false alarms that so many held-out images can vouch for."""
    return 1 / (count + 1)


def threshold(spec: UnknownSpec, rate: float | None = None) -> float:
    """The conformal quantile: new images like the held-out ones exceed it at most at this rate."""
    held_out = spec["held_out"]
    if rate is not None and not least_rate(len(held_out)) <= rate < 1:
        raise InputError(
            f"--unknown-rate must be below 1 and at least {least_rate(len(held_out)):.2g}, since "
            f"the threshold comes from {len(held_out):,} images."
        )
    above = math.floor((rate or spec["rate"]) * (len(held_out) + 1) + 1e-9)
    return held_out[-max(1, above)]
