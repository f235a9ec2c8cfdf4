"""The cosine noise schedule, and unCLIP's sampler for a network that predicts the clean sample."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from modelyard.engine.device.transfer import to_device

STEPS = 1000
_LIMIT = 10
_HOST = torch.device("cpu")

Network = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Predicts clean samples from noisy ones, timesteps, conditions and the conditions' mask."""


def _schedule() -> Tensor:
    level = np.cos((np.arange(STEPS + 1) / STEPS + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = np.minimum(1 - level[1:] / level[:-1], 0.999)
    return torch.tensor(np.cumprod(1 - betas), dtype=torch.float32)


_ALPHA_BARS = {_HOST: _schedule()}  # by device; torch.compile warns of functools.cache


def signal(timesteps: Tensor) -> Tensor:
    """(B, 1): the fraction of the variance that is signal (alpha-bar)."""
    if timesteps.device not in _ALPHA_BARS:
        _ALPHA_BARS[timesteps.device] = _ALPHA_BARS[_HOST].to(timesteps.device)
    return _ALPHA_BARS[timesteps.device][timesteps, None]


def noised(clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    share = signal(timesteps)
    return share.sqrt() * clean + (1 - share).sqrt() * noise


def path(steps: int, width: int, seed: int | None = None) -> Tensor:
    """(steps, width): all the noise of one sampling, in the order that diffusers draws it.

    A single step stands for the mean result, so it starts from the mean noise for every seed.
    """
    if steps == 1:
        return torch.zeros(1, width)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.stack([torch.randn(width, generator=generator) for _ in range(steps)])


def sample(
    network: Network,
    conditions: Tensor,
    mask: Tensor | None,
    paths: Tensor,
    guidance: Tensor,
    emphasis: Mapping[int, float] | None = None,
) -> Tensor:
    """Standardised results (B, D), from `paths` (B, steps, D) and one guidance scale a row.

    `emphasis` maps a condition's position to a guidance scale for that condition alone. The first
    step sees only noise, so a single step gives the mean of all samples. `guidance` stays on the
    CPU, because it decides whether the unconditional pass runs.
    """
    count, steps, _ = paths.shape
    stride = (STEPS - 1) / max(1, steps - 1)
    times = [STEPS - 1, *(round(k * stride) for k in reversed(range(steps - 1)))]
    places = torch.arange(conditions.shape[1], device=conditions.device)[:, None]
    rivals = [(conditions * (places != n), scale - 1) for n, scale in (emphasis or {}).items()]
    pushes: list[Tensor | float] = [push for _, push in rivals]
    variants = [conditions, *(without for without, _ in rivals)]
    if (guidance > 1).any():
        pushes.append(to_device((guidance - 1).clamp(min=0)[:, None], conditions.device))
        variants.append(torch.zeros_like(conditions))
    # Run all variants in one call, so that sharded ranks make the same number of calls.
    copies, conditions = len(variants), torch.cat(variants)
    mask = None if mask is None else mask.repeat(copies, 1)
    shares, noisy = _ALPHA_BARS[_HOST].tolist(), paths[:, 0]
    for number, time in enumerate(times, 1):
        timesteps = torch.full((copies * count,), time, device=noisy.device)
        outputs = network(noisy.repeat(copies, 1), timesteps, conditions, mask)
        full, *others = outputs.float().split(count)
        clean = full + sum(push * (full - each) for push, each in zip(pushes, others, strict=True))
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
