"""GaLore and APOLLO: Adam whose moments are those of a low-rank projection of each gradient."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modelyard.errors import InputError

_TINY = 1e-8
_MOST_GROWTH = 1.01


class GaLore(torch.optim.Optimizer):
    """Zhao et al. (2024). Groups with `adapt` step along their gradients' top singular vectors.

    The others follow AdamW. As in the authors' code, `eps` is added before the bias correction.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        rank: float,
        interval: float,
        scale: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
    ) -> None:
        super().__init__(groups, {"lr": lr})
        self.rank, self.interval, self.scale = int(rank), int(interval), scale
        self.betas, self.eps = betas, eps
        parameters = itertools.chain(*(group["params"] for group in groups))
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}
        if any(isinstance(parameter, DTensor) for parameter in self._numbers):
            raise InputError(
                "galore and apollo cannot update shards. Use adamw, or runtime.parallel=ddp."
            )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                step = state["step"] = state.get("step", 0) + 1
                if group["adapt"]:
                    update = self._projected(parameter, state)
                else:
                    update = self._adam(parameter.grad, state)
                correction = math.sqrt(1 - self.betas[1] ** step) / (1 - self.betas[0] ** step)
                parameter.add_(update, alpha=-group["lr"] * correction)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])

    def _adam(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        if "exp_avg" not in state:
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(grad), torch.zeros_like(grad)
        mean = state["exp_avg"].lerp_(grad, 1 - self.betas[0])
        square = state["exp_avg_sq"].lerp_(grad.square(), 1 - self.betas[1])
        return mean / square.sqrt().add_(self.eps)

    def _projected(self, parameter: Any, state: dict[str, Any]) -> Tensor:
        """The shorter side is projected, so a wide matrix is handled as its transpose."""
        if (state["step"] - 1) % self.interval == 0:
            state["basis"] = self._basis(parameter, state["step"]).contiguous()
        tall = parameter.shape[0] >= parameter.shape[1]
        update = self._update(parameter.grad if tall else parameter.grad.T, state)
        return update if tall else update.T

    def _basis(self, parameter: Any, step: int) -> Tensor:
        """[the shorter side, rank]"""
        left, _, right = torch.linalg.svd(parameter.grad, full_matrices=False)
        vectors = right.T if parameter.shape[0] >= parameter.shape[1] else left
        return vectors[:, : self.rank]

    def _update(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        return self.scale * self._adam(grad @ state["basis"], state) @ state["basis"].T


class Apollo(GaLore):
    """Zhu et al. (2024). The whole gradient is scaled as Adam scales a random projection of it."""

    def __init__(self, groups: list[Any], svd: bool, per_tensor: bool, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self.svd, self.per_tensor = svd, per_tensor

    def _basis(self, parameter: Any, step: int) -> Tensor:
        if self.svd:
            return super()._basis(parameter, step)
        seed = step * len(self._numbers) + self._numbers[parameter]  # the same on every rank
        generator = torch.Generator().manual_seed(seed)
        basis = torch.randn(min(parameter.shape), self.rank, generator=generator)
        return basis.to(parameter) / math.sqrt(self.rank)

    def _update(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        low, over = grad @ state["basis"], (0, 1) if self.per_tensor else 1
        before, after = (x.norm(dim=over, keepdim=True) for x in (low, self._adam(low, state)))
        update = grad * (after / (before + _TINY))
        norm = update.norm()
        last = state.get("norm", norm)
        last = last.where(last > 0, norm)  # Nothing could grow from LoRA's first gradient, of 0.
        excess = (norm / (last + _TINY) / _MOST_GROWTH).clamp(min=1)
        state["norm"] = norm / excess
        return update * (math.sqrt(self.scale) / excess)
