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


def held_out(distances: Tensor) -> list[float]:
    """For a card. They are rounded up, so that the image that sets the threshold passes it."""
    return sorted(float(f"{each * 1.001 + 1e-6:.4g}") for each in distances.tolist())


def least_rate(count: int) -> float:
    """The lowest rate of false alarms that so many held-out images can vouch for."""
    return 1 / (count + 1)


def threshold(spec: UnknownSpec, rate: float | None = None) -> float:
    """The conformal quantile: new images like the held-out ones exceed it at most at this rate."""
    known = spec["held_out"]
    if rate is not None and not least_rate(len(known)) <= rate < 1:
        raise InputError(
            f"--unknown-rate must be below 1 and at least 1 in {len(known) + 1:,}, since "
            f"the threshold comes from {len(known):,} images."
        )
    above = math.floor((rate or spec["rate"]) * (len(known) + 1) + 1e-9)
    return known[-max(1, above)]
