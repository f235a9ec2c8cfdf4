"""The update rules of Keras and the TensorFlow Model Garden.

They differ from torch's and timm's in small ways that change a run: the rate is inside the
momentum buffer, epsilon is added elsewhere, and all parameters share one count of steps.
"""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from modelyard.optim.tensors import norm, whole

Group = dict[str, Any]


class Rule(torch.optim.Optimizer):
    """The base of the Keras optimisers: the step count, state slots and momentum."""

    usual: ClassVar[dict[str, Any]] = {}

    def __init__(self, groups: Iterable[Group], **settings: Any) -> None:
        super().__init__(groups, {"step": 0, **self.usual, **settings})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["step"] = int(group["step"]) + 1
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self.update(group, weights, [weight.grad for weight in weights])

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        raise NotImplementedError

    def slots(self, name: str, weights: list[Tensor], initial: float = 0) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.full_like(weight, initial)
        return [self.state[weight][name] for weight in weights]

    def means(self, name: str, weights: list[Tensor], of: list[Tensor], keep: float) -> Any:
        """Fold `of` into the moving means in a slot, and return them."""
        means = self.slots(name, weights)
        torch._foreach_lerp_(means, of, 1 - keep)
        return means

    def mean_squares(self, weights: list[Tensor], grads: list[Tensor], keep: float) -> Any:
        squares = self.slots("square", weights)
        torch._foreach_mul_(squares, keep)
        torch._foreach_addcmul_(squares, grads, grads, 1 - keep)
        return squares

    def with_momentum(self, group: Group, weights: list[Tensor], steps: Any) -> Any:
        if not group["momentum"]:
            return steps
        velocities = self.slots("velocity", weights)
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, steps)
        if group.get("nesterov"):
            return torch._foreach_add(steps, velocities, alpha=group["momentum"])
        return velocities


def _shrink(group: Group, weights: list[Tensor]) -> None:
    """Keras' weight decay, which bypasses the gradient."""
    if group["weight_decay"]:
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])


def _root_plus(squares: Any, eps: float) -> Any:
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, eps)
    return roots


def _adapted(group: Group, weights: list[Tensor], updates: Any, trust: float = 1) -> Any:
    """Scale each update to `trust` times the norm of its weights, unless either norm is zero."""
    if not group["adapt"]:
        return updates
    scaled = []
    for weight, update in zip(weights, updates, strict=True):
        size, length = norm(weight), norm(update)
        scaled.append(update * torch.where((size > 0) & (length > 0), trust * size / length, 1))
    return scaled


class Sgd(Rule):
    """Keras' SGD, with momentum and inverse-time decay of the learning rate."""

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        _shrink(group, weights)
        rate = group["lr"] / (1 + group["lr_decay"] * (group["step"] - 1))
        steps = torch._foreach_mul(grads, rate)
        torch._foreach_sub_(weights, self.with_momentum(group, weights, steps))


class RmsProp(Rule):
    """Keras' RMSprop, optionally centred."""

    usual: ClassVar = {"eps": 1e-7}

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        _shrink(group, weights)
        squares = self.mean_squares(weights, grads, group["rho"])
        if group["centered"]:
            means = self.means("mean", weights, grads, group["rho"])
            squares = torch._foreach_addcmul(squares, means, means, -1)
            torch._foreach_clamp_min_(squares, 0)  # rounding can take a variance below zero
        if group["momentum"]:
            roots = torch._foreach_sqrt(torch._foreach_add(squares, group["eps"]))
        else:
            roots = _root_plus(squares, group["eps"])
        steps = torch._foreach_div(grads, roots)
        torch._foreach_mul_(steps, group["lr"])
        torch._foreach_sub_(weights, self.with_momentum(group, weights, steps))


class Adam(Rule):
    """Keras' Adam, with decoupled weight decay and optional AMSGrad."""

    usual: ClassVar = {"betas": (0.9, 0.999), "eps": 1e-7}

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        _shrink(group, weights)
        (first, second), step = group["betas"], group["step"]
        means = self.means("mean", weights, grads, first)
        squares = self.mean_squares(weights, grads, second)
        if group["amsgrad"]:
            peaks = self.slots("peak", weights)
            torch._foreach_maximum_(peaks, squares)
            squares = peaks
        rate = group["lr"] * math.sqrt(1 - second**step) / (1 - first**step)
        torch._foreach_addcdiv_(weights, means, _root_plus(squares, group["eps"]), -rate)


class Adagrad(Rule):
    """Keras' Adagrad. Its legacy version adds epsilon after taking the root, not before."""

    usual: ClassVar = {"eps": 1e-7}

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        _shrink(group, weights)
        sums = self.slots("square", weights, group["initial_accumulator"])
        torch._foreach_addcmul_(sums, grads, grads)
        if group["legacy"]:
            roots = _root_plus(sums, group["eps"])
        else:
            roots = torch._foreach_sqrt(torch._foreach_add(sums, group["eps"]))
        torch._foreach_addcdiv_(weights, grads, roots, -group["lr"])


class Lamb(Rule):
    """Model Garden's LAMB."""

    usual: ClassVar = {"betas": (0.9, 0.999), "eps": 1e-6}

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        (first, second), step = group["betas"], group["step"]
        means = torch._foreach_div(self.means("mean", weights, grads, first), 1 - first**step)
        squares = torch._foreach_div(self.mean_squares(weights, grads, second), 1 - second**step)
        torch._foreach_div_(means, _root_plus(squares, group["eps"]))
        torch._foreach_add_(means, weights, alpha=group["weight_decay"])
        torch._foreach_add_(weights, _adapted(group, weights, means), alpha=-group["lr"])


class Lars(Rule):
    """Model Garden's LARS."""

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        steps: Any = torch._foreach_add(grads, weights, alpha=group["weight_decay"])
        if group["classic_momentum"]:
            steps = torch._foreach_mul(_adapted(group, weights, steps, group["trust"]), group["lr"])
            torch._foreach_sub_(weights, self.with_momentum(group, weights, steps))
        else:
            steps = self.with_momentum(group, weights, steps)
            steps = _adapted(group, weights, steps, group["trust"])
            torch._foreach_add_(weights, steps, alpha=-group["lr"])


class Adafactor(Rule):
    """Keras' Adafactor."""

    usual: ClassVar = {"eps": 1e-30}

    def update(self, group: Group, weights: list[Tensor], grads: list[Tensor]) -> None:
        _shrink(group, weights)
        rate = min(group["lr"], group["step"] ** -0.5)
        keep = 1 - group["step"] ** -group["beta2_power"]
        for weight, grad in zip(weights, grads, strict=True):
            squares = grad.square() + group["eps"]
            if weight.ndim < 2:
                [estimate] = self.means("square", [weight], [squares], keep)
            else:
                estimate = self._factored(weight, whole(squares), keep)
            update = grad * estimate.rsqrt()
            size = _rms(weight).clamp(min=group["min_scale"])
            excess = (_rms(update) / group["clip_threshold"]).clamp(min=1)
            weight.sub_(update * (rate * size / excess))

    def _factored(self, weight: Tensor, squares: Tensor, keep: float) -> Tensor:
        """The factors run over input and output channels: Keras' last two axes, torch's first."""
        state = self.state[weight]
        for slot, axis in (("inputs", 0), ("outputs", 1)):
            mean = squares.mean(axis)
            state.setdefault(slot, torch.zeros_like(mean)).lerp_(mean, 1 - keep)
        inputs, outputs = state["inputs"], state["outputs"]
        estimate: Tensor = (inputs / inputs.mean(0)).unsqueeze(0) * outputs.unsqueeze(1)
        if isinstance(weight, DTensor):
            mesh, placements = weight.device_mesh, weight.placements
            return distribute_tensor(estimate, mesh, placements, src_data_rank=None)
        return estimate


def _rms(tensor: Tensor) -> Tensor:
    return norm(tensor) / math.sqrt(tensor.numel())
