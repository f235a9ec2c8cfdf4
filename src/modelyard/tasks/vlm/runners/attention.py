"""Packs sequences into one row without padding, in which a shared prefix occurs only once."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from modelyard.engine.device.transfer import to_device
from modelyard.tasks.vlm.pretrained import transformers
from modelyard.tasks.vlm.runners import unfused
from modelyard.tasks.vlm.runners.delta_net import Chunks, DeltaInputs

NAME = "modelyard"
"""The name of the attention implementation that uses a forward call's `layout`."""

_SHORT = 256  # tokens
_WORTH_SHARING = 0.03  # Below this share of the tokens, the copying costs more than it saves.


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}
    return options["layout"].attend(module, query, key, value, settings), None


def register() -> None:
    transformers.AttentionInterface.register(NAME, _attend)


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values with a head for each of the query's. Heads are the second axis."""
    groups = query.shape[1] // key.shape[1]
    return key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)


def sdpa(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    if query.device.type != "cpu":  # where grouped heads would rule out the faster kernels
        key, value = _ungrouped(query, key, value)
    grouped = key.shape[1] != query.shape[1]
    output = functional.scaled_dot_product_attention(
        query, key, value, enable_gqa=grouped, **options
    )
    return output.transpose(1, 2)


def _takes_varlen(value: Tensor) -> bool:
    """Whether torch's own FlashAttention can run all the sequences of a row in one call."""
    size = value.shape[-1]
    fits = value.is_cuda and value.dtype != torch.float32 and size % 8 == 0 and size <= 128
    return fits and torch.cuda.get_device_capability(value.device) >= (8, 0)


def _owners(keys: Sequence[np.ndarray], starts: Sequence[int]) -> np.ndarray:
    """For each token, the one token that represents all those with the same prefix."""
    owners = np.arange(starts[-1])
    order = sorted(range(len(keys)), key=lambda number: keys[number].tobytes())
    for before, after in itertools.pairwise(order):
        length = min(len(keys[before]), len(keys[after]))
        common = int((keys[before][:length] == keys[after][:length]).cumprod().sum())
        theirs, ours = starts[before], starts[after]
        owners[ours : ours + common] = owners[theirs : theirs + common]
    return owners


class PackedLayout:
    """Maps tokens, which are numbered across all sequences, to their places in one packed row.

    A causal model gives equal prefixes equal outputs. `keys` say which tokens are equal.
    """

    def __init__(
        self,
        keys: Sequence[np.ndarray],
        device: torch.device,
        kernel: str = "sdpa",
        multiple: int = 1,
    ) -> None:
        self.kernel, self.lengths = kernel, [len(each) for each in keys]
        self.starts = [0, *itertools.accumulate(self.lengths)]
        numbers = np.arange(self.starts[-1])
        owners = _owners(keys, self.starts)
        self._shared = (owners != numbers).mean() >= _WORTH_SHARING
        owners = owners if self._shared else numbers
        self.padding = -int((owners == numbers).sum()) % multiple
        self._segments = [*self.lengths, self.padding] if self.padding else self.lengths
        owners = np.r_[owners, len(owners) + np.arange(self.padding)]
        self.tokens = np.flatnonzero(owners == np.arange(len(owners)))
        """The token at each place. Padding follows the last sequence."""
        self.device = device
        self._places = np.asarray(np.searchsorted(self.tokens, owners))
        self.places = to_device(self._places, device)
        """The place of each token."""
        self._tokens = to_device(self.tokens, device)
        edges = [0, *itertools.accumulate(self._segments)]
        self._edges = to_device(edges, device, torch.int32)

    def places_of(self, tokens: np.ndarray) -> Tensor:
        return to_device(self._places[tokens], self.device)

    def held(self, tokens: np.ndarray) -> np.ndarray:
        """Which of these tokens this rank holds: all, unless ranks divide the row."""
        return np.ones(len(tokens), bool)

    def joined(self, values: Tensor, held: np.ndarray) -> Tensor:
        """The values of all tokens, from those of the `held` ones."""
        return values

    def read(self, states: Tensor, tokens: np.ndarray) -> Tensor:
        """These tokens' rows of `states`, which has a row for each place."""
        held = self.held(tokens)
        return self.joined(states.index_select(0, self.places_of(tokens[held])), held)

    def arrange(self, values: np.ndarray, padding: int = 0) -> np.ndarray:
        """Reorder the last axis from token order to place order."""
        widths = [(0, 0)] * (values.ndim - 1) + [(0, self.padding)]
        padded = np.pad(values.astype(np.int64), widths, constant_values=padding)
        return padded[..., self.tokens]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, places, size] to [1, places, heads, size]."""
        rows = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
        return self._attend(rows, settings)[None]

    def _attend(self, rows: list[Tensor], settings: dict[str, Any]) -> Tensor:
        is_plain = self.kernel == "auto" and not settings["dropout_p"]
        if is_plain and self._are_short and unfused.is_faster(self.device, rows[2].dtype):
            return self._side_by_side(rows, settings["scale"])
        if self._shared:
            rows = [each.index_select(0, self.places) for each in rows]
        if self.kernel == "flash_attention_2":
            output = self._flash(rows, settings)
        elif is_plain and _takes_varlen(rows[2]):
            output = self._varlen(rows, settings["scale"])
        else:
            parts = [each.split(self._segments) for each in rows]
            with sdpa_kernel(SDPBackend.MATH) if self.kernel == "eager" else nullcontext():
                outputs = [
                    sdpa(*(x.transpose(0, 1)[None] for x in each), is_causal=True, **settings)[0]
                    for each in zip(*parts, strict=True)
                ]
            output = torch.cat(outputs) if outputs[1:] else outputs[0]
        return output.index_select(0, self._tokens) if self._shared else output

    @cached_property
    def _are_short(self) -> bool:
        """Whether the scores are few enough to keep, with each sequence padded to the longest."""
        longest = max(self._segments)
        return longest <= _SHORT and longest * len(self._segments) <= 2 * sum(self._segments)

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor, Tensor]:
        """The place of each cell of that padded batch, each place's cell, and the causal mask."""
        longest = max(self._segments)
        real = np.arange(longest) < np.array(self._segments)[:, None]
        places = np.zeros(real.size, np.int64)  # No real token attends to the padding.
        places[real.ravel()] = self._places
        cells, mask = np.flatnonzero(real)[self.tokens], torch.full([longest] * 2, -torch.inf)
        return torch.from_numpy(places), torch.from_numpy(cells), mask.triu(1)

    def _side_by_side(self, rows: list[Tensor], scale: float | None) -> Tensor:
        places, cells, mask = self._grid
        query, key, value = (
            each.index_select(0, places).unflatten(0, (-1, len(mask))).transpose(1, 2)
            for each in rows
        )
        output = unfused.attend(query, key, value, scale, mask.to(value.dtype))
        return output.transpose(1, 2).flatten(0, 1).index_select(0, cells)

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks(self._segments, self._places, self.tokens, self.device)

    def recur(self, module: nn.Module, inputs: DeltaInputs) -> Tensor:
        """A delta net's [places, heads, size]. Each sequence runs over a shared prefix itself."""
        return self.chunks.run(inputs)[0]

    def _varlen(self, rows: list[Tensor], scale: float | None) -> Tensor:
        query, key, value = (each.to(rows[2].dtype) for each in rows)
        key, value = _ungrouped(query, key, value)  # torch 2.11 has no option for grouped heads
        bounds = (self._edges, self._edges, max(self._segments), max(self._segments))
        output = varlen.varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0))
        return cast(Tensor, output)

    def _flash(self, rows: list[Tensor], settings: dict[str, Any]) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        query, key, value = rows
        longest, dtype = max(self._segments), value.dtype  # rotation may have widened the others
        return flash_attn_varlen_func(
            *(query.to(dtype), key.to(dtype), value, self._edges, self._edges, longest, longest),
            dropout_p=settings["dropout_p"],
            softmax_scale=settings["scale"],
            causal=True,
        )
