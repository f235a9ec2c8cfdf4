"""The moving average of a model's trainable weights and of its buffers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from modelyard.config.patterns import select
from modelyard.errors import InputError
from modelyard.optim.config import EmaConfig


def _precise_copy(tensor: Tensor) -> Tensor:
    """At least fp32: half precision would round each small step of the average away."""
    half = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to(torch.float32 if half else tensor.dtype, copy=True)


class EMA:
    """An exponential moving average of a model's weights, which can be swapped into it."""

    def __init__(self, config: EmaConfig, model: nn.Module) -> None:
        self.config = config
        modules = dict(model.named_modules(remove_duplicate=False))
        prefixes = tuple(
            f"{name}." if name else ""
            for pattern in config.modules or ("",)
            for name in select(modules, pattern, "train.ema.modules")
        )
        # What is left out here keeps its live value wherever the average is used.
        chosen = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if name.startswith(prefixes)
            and (
                tensor.requires_grad
                if isinstance(tensor, nn.Parameter)
                else config.buffers == "average"
            )
        }
        if config.modules and not chosen:
            raise InputError("train.ema.modules: nothing in these modules is trained.")
        # Tied weights have several names and are averaged once, under the first.
        first: dict[int, str] = {}
        self._names = {name: first.setdefault(id(tensor), name) for name, tensor in chosen.items()}
        # Looked up at each use: FSDP and some modules replace a tensor's storage as they run.
        paths = {name: name.rpartition(".") for name in first.values()}
        self._homes = {name: (model.get_submodule(p[0]), p[2]) for name, p in paths.items()}
        self._tensors = {name: _precise_copy(getattr(*home)) for name, home in self._homes.items()}

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(self._tensors[name], getattr(*home)) for name, home in self._homes.items()]

    def state(self) -> dict[str, Tensor]:
        return {name: self._tensors[first] for name, first in self._names.items()}

    @torch.no_grad()
    def reset(self) -> None:
        for average, live in self._pairs():
            average.copy_(live)

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """Fold in the weights as they are after `steps` steps."""
        decay = self._decay(steps - self.config.start)
        # One kernel for each mesh: tensors that are sharded differently cannot share a call.
        kinds: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for average, live in self._pairs():
            if not average.is_floating_point():
                average.copy_(live)
            elif average.dtype != live.dtype:
                average.lerp_(live.to(average.dtype), 1 - decay)
            else:
                kinds.setdefault(getattr(average, "device_mesh", None), []).append((average, live))
        for pairs in kinds.values():
            averages, weights = zip(*pairs, strict=True)
            torch._foreach_lerp_(averages, weights, 1 - decay)

    def _decay(self, steps: int) -> float:
        config = self.config
        if steps < 0:
            return 0
        if config.ramp:
            return min(config.decay, math.pow(0.5, 1 / (config.ramp * steps))) if steps else 0
        return min(config.decay, (1 + steps) / (10 + steps)) if config.warmup else config.decay

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averaged weights into the model for the duration of the block."""
        # Swapping rounds an fp32 average to the model's dtype, so keep an exact copy.
        aside = [(mean, mean.clone()) for mean, live in self._pairs() if mean.dtype != live.dtype]
        self._swap()
        try:
            yield
        finally:
            self._swap()
            for average, exact in aside:
                average.copy_(exact)

    @torch.no_grad()
    def _swap(self) -> None:
        for average, live in self._pairs():
            held = average.clone()
            average.copy_(live)
            live.copy_(held)
