"""The moving average of a model's trainable weights and of its buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from modelyard.optim.config import EmaConfig


class Average:
    def __init__(self, config: EmaConfig, model: nn.Module) -> None:
        self.config = config
        # Tied weights have several names and are averaged once, under the first.
        first: dict[int, str] = {}
        self._names = {
            name: first.setdefault(id(tensor), name)
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        # Looked up at each use: FSDP and some modules replace a tensor's storage as they run.
        paths = {name: name.rpartition(".") for name in first.values()}
        self._homes = {name: (model.get_submodule(p[0]), p[2]) for name, p in paths.items()}
        self._tensors = {
            name: getattr(*home).detach().clone() for name, home in self._homes.items()
        }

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
        decay = self.config.decay
        if self.config.warmup:
            decay = min(decay, (1 + steps) / (10 + steps))
        # One kernel for each kind of tensor: sharded and whole ones cannot share a call.
        kinds: dict[type, list[tuple[Tensor, Tensor]]] = {}
        for average, live in self._pairs():
            if average.is_floating_point():
                kinds.setdefault(type(average), []).append((average, live))
            else:
                average.copy_(live)
        for pairs in kinds.values():
            torch._foreach_lerp_(
                [pair[0] for pair in pairs], [pair[1] for pair in pairs], 1 - decay
            )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, live in self._pairs():
            held = average.clone()
            average.copy_(live)
            live.copy_(held)
