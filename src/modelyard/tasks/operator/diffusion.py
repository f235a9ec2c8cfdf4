"""The cosine noise schedule, and unCLIP's sampler for a network that predicts the clean sample."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

STEPS = 1000
_LIMIT = 10

Network = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From the noisy samples, the timesteps, the conditions and their mask."""


@functools.cache
def _kept(device: torch.device) -> Tensor:
    level = np.cos((np.arange(STEPS + 1) / STEPS + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = np.minimum(1 - level[1:] / level[:-1], 0.999)
    return torch.tensor(np.cumprod(1 - betas), dtype=torch.float32, device=device)


def signal(timesteps: Tensor) -> Tensor:
    """(B, 1): the share of the variance that is still the sample's."""
    return _kept(timesteps.device)[timesteps, None]


def noised(clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    share = signal(timesteps)
    return share.sqrt() * clean + (1 - share).sqrt() * noise


def path(steps: int, width: int, seed: int | None = None) -> Tensor:
    """(steps, width): all the noise of one sampling, in the order that diffusers draws it."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.stack([torch.randn(width, generator=generator) for _ in range(steps)])


def sample(
    network: Network, conditions: Tensor, mask: Tensor | None, paths: Tensor, guidance: Tensor
) -> Tensor:
    """Standardised results (B, D), from `paths` (B, steps, D) and one guidance scale a row.

    The first step sees noise alone, so one step gives the mean of what more would sample.
    """
    count, steps, _ = paths.shape
    times = (
        [round(k * ((STEPS - 1) / (steps - 1))) for k in range(steps)][::-1] if steps > 1 else []
    )
    times = times or [STEPS - 1]
    # Both halves go through in one call, so that sharded ranks call equally often.
    copies = 2 if bool((guidance > 1).any()) else 1
    conditions = torch.cat([conditions, torch.zeros_like(conditions)][:copies])
    mask = None if mask is None else mask.repeat(copies, 1)
    shares, noisy = _kept(torch.device("cpu")).tolist(), paths[:, 0]
    for number, time in enumerate(times, 1):
        timesteps = torch.full((copies * count,), time, device=noisy.device)
        clean = network(noisy.repeat(copies, 1), timesteps, conditions, mask).float()
        if copies == 2:
            clean = clean[count:].lerp(clean[:count], guidance.clamp(min=1)[:, None])
        clean = clean.clamp(-_LIMIT, _LIMIT)
        if number < steps:
            now, then = shares[time], shares[times[number]]
            alpha = now / then
            noisy = (
                math.sqrt(then) * (1 - alpha) / (1 - now) * clean
                + math.sqrt(alpha) * (1 - then) / (1 - now) * noisy
                + math.sqrt((1 - alpha) * (1 - then) / (1 - now)) * paths[:, number]
            )
    return clean
