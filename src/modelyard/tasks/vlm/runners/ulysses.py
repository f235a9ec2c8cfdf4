"""Ulysses sequence parallelism: a group of ranks divides one packed row.

A rank holds a run of the row's places. Where tokens see each other, the ranks trade, so that each
has all places of some heads, and then trade back.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from modelyard.engine.device.transfer import to_device
from modelyard.engine.distributed.collectives import all_to_all, sum_over_ranks
from modelyard.tasks.vlm.runners.attention import PackedLayout
from modelyard.tasks.vlm.runners.delta_net import DeltaInputs


class SplitLayout(PackedLayout):
    """A row of which this rank holds a part. All ranks of the group must be given the same keys."""

    def __init__(
        self,
        keys: Sequence[np.ndarray],
        device: torch.device,
        kernel: str,
        multiple: int,
        group: ProcessGroup,
    ) -> None:
        self._group, self._ranks, self._rank = group, group.size(), group.rank()
        super().__init__(keys, device, kernel, math.lcm(multiple, self._ranks))
        self._length = len(self.tokens) // self._ranks
        self._first = self._rank * self._length

    def arrange(self, values: np.ndarray, padding: int = 0) -> np.ndarray:
        return super().arrange(values, padding)[..., self._first : self._first + self._length]

    def held(self, tokens: np.ndarray) -> np.ndarray:
        return self._places[tokens] // self._length == self._rank

    def places_of(self, tokens: np.ndarray) -> Tensor:
        return to_device(self._places[tokens] - self._first, self.device)

    def joined(self, values: Tensor, held: np.ndarray) -> Tensor:
        whole = values.new_zeros(len(held), *values.shape[1:])
        rows = to_device(np.flatnonzero(held), self.device)
        return sum_over_ranks(whole.index_copy(0, rows, values), self._group)

    def _by_rank(self, x: Tensor) -> Tensor:
        """From [n, heads, size] to [ranks, n, each one's heads, size]. Too few are repeated."""
        if (copies := math.lcm(x.shape[1], self._ranks) // x.shape[1]) > 1:
            x = x.repeat_interleave(copies, 1)
        return x.unflatten(1, (self._ranks, -1)).transpose(0, 1)

    def _all_places(self, by_rank: Tensor) -> Tensor:
        return all_to_all(by_rank, self._group).flatten(0, 1)

    def _all_heads(self, x: Tensor) -> Tensor:
        """From [all places, own heads, size] to [own places, all heads, size]."""
        parts = all_to_all(x.unflatten(0, (self._ranks, -1)), self._group)
        return parts.transpose(0, 1).flatten(1, 2)

    def _attend(self, rows: list[Tensor], settings: dict[str, Any]) -> Tensor:
        rows = [self._all_places(self._by_rank(each)) for each in rows]
        return self._all_heads(super()._attend(rows, settings))

    def recur(self, module: nn.Module, inputs: DeltaInputs) -> Tensor:
        def channels_by_rank(x: Tensor) -> Tensor:
            sizes = inputs.key_size, inputs.key_size, inputs.value_size
            parts = zip(x.split(inputs.widths, 1), sizes, strict=True)
            heads = (part.unflatten(1, (-1, size)) for part, size in parts)
            return torch.cat([self._by_rank(each).flatten(2) for each in heads], 2)

        gates = torch.stack([inputs.decay, inputs.rate.float()], 2)
        decay, rate = self._all_places(self._by_rank(gates)).unbind(2)
        own = inputs._replace(
            mixed=self._all_places(channels_by_rank(inputs.mixed)),
            decay=decay,
            rate=rate.to(inputs.rate.dtype),
            taps=channels_by_rank(inputs.taps.T)[self._rank].T.contiguous(),
        )
        return self._all_heads(super().recur(module, own))
