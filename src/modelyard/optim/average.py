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
        self._names: dict[str, str] = {}
        self.live: dict[str, Tensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                self._names[name] = first.setdefault(id(tensor), name)
                self.live[self._names[name]] = tensor.detach()
        self.tensors = {name: tensor.clone() for name, tensor in self.live.items()}

    def state(self) -> dict[str, Tensor]:
        return {name: self.tensors[first] for name, first in self._names.items()}

    def reset(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(self.live[name])

    def update(self, steps: int) -> None:
        """Fold in the weights as they are after `steps` steps."""
        decay = self.config.decay
        if self.config.warmup:
            decay = min(decay, (1 + steps) / (10 + steps))
        # One kernel for each kind of tensor: sharded and whole ones cannot share a call.
        kinds: dict[type, list[str]] = {}
        for name, tensor in self.tensors.items():
            if tensor.is_floating_point():
                kinds.setdefault(type(tensor), []).append(name)
            else:
                tensor.copy_(self.live[name])
        for names in kinds.values():
            averages = [self.tensors[name] for name in names]
            torch._foreach_lerp_(averages, [self.live[name] for name in names], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, tensor in self.tensors.items():
            held = tensor.clone()
            tensor.copy_(self.live[name])
            self.live[name].copy_(held)
