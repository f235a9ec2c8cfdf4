"""Qwen3.5's gated delta net on a packed row. Its convolution and state restart at every sequence.

For each head, a token decays the state M, corrects it by M += b k (v - M'k)', and reads M'q.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modelyard.engine.device.transfer import to_device

_CHUNK = 64  # tokens
_EPS = 1e-6
_FORGOTTEN = -60.0  # A log decay. What lies beyond it would only make slow, denormal numbers.


class DeltaInputs(NamedTuple):
    """What a delta net mixes across tokens."""

    mixed: Tensor
    """[tokens, channels]: queries, keys and values side by side, before the convolution."""
    decay: Tensor
    """[tokens, value heads], as a logarithm."""
    rate: Tensor
    """[tokens, value heads]: how much of a correction is written."""
    taps: Tensor
    """[channels, width] of the convolution."""
    key_size: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """The channels of the queries, keys and values."""
        values = self.decay.shape[1] * self.value_size
        return [(len(self.taps) - values) // 2] * 2 + [values]

    def heads(self, convolved: Tensor) -> list[Tensor]:
        """Queries, keys and values as [..., value heads, size]."""
        query, key, value = convolved.split(self.widths, -1)
        pair = [each.unflatten(-1, (-1, self.key_size)) for each in (query, key)]
        if (groups := self.decay.shape[1] // pair[0].shape[-2]) > 1:
            pair = [each.repeat_interleave(groups, -2) for each in pair]
        return [*pair, value.unflatten(-1, (-1, self.value_size))]


def _convolve(windows: Tensor, taps: Tensor) -> Tensor:
    """From [windows, width - 1 + tokens, channels] to [windows, tokens, channels]."""
    images = windows[:, None].permute(0, 3, 1, 2)  # Channels last, which is the fastest way.
    output = functional.conv2d(images, taps[:, None, None].to(windows.dtype), groups=len(taps))
    return functional.silu(output.permute(0, 2, 3, 1)[:, 0])


def _inverse_norm(x: Tensor) -> Tensor:
    squared = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    return (squared + _EPS).rsqrt()


def _faded(logs: Tensor) -> Tensor:
    return logs.clamp(_FORGOTTEN, 0).exp() * (logs > _FORGOTTEN)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One chunk of several sequences: [heads, tokens, size]. Returns its output and the state.

    The corrections within a chunk depend on each other through a triangular system.
    """
    dtype = value.dtype
    key = (key * _inverse_norm(key)).to(dtype)
    query = (query * (_inverse_norm(query) * query.shape[-1] ** -0.5)).to(dtype)
    total = decay.cumsum(1)
    since_start, between = _faded(total), _faded(total - total.mT).tril()
    system = (key @ key.mT) * between * rate
    solver = torch.linalg.solve_triangular(
        system, torch.diag_embed(rate[..., 0]), upper=False, unitriangular=True
    )
    if state is not None:
        held, weights = state.to(dtype), since_start.to(dtype)
        value = value.addcmul(key @ held, weights, value=-1)
    corrections = solver.to(dtype) @ value
    output = ((query @ key.mT) * between).to(dtype) @ corrections
    written = key.mT @ (corrections * between[:, -1:].mT.to(dtype))
    if state is None:
        return output, written.float()
    return output.addcmul(query @ held, weights), written.addcmul(state, since_start[:, -1:])


class Chunks:
    """Cuts sequences into chunks, of which none holds two sequences, and runs delta nets on them.

    `places` gives each token's row in the inputs, and `tokens` the tokens whose output is wanted.
    """

    def __init__(
        self, lengths: Sequence[int], places: np.ndarray, tokens: np.ndarray, device: torch.device
    ) -> None:
        self._lengths, self._places, self._tokens = np.array(lengths), places, tokens
        self._on = partial(to_device, device=device)
        self._rows: dict[int, Tensor] = {}
        counts = [math.ceil(length / _CHUNK) for length in lengths]
        # A turn takes the next chunk of every sequence that has one. The longest come first.
        self._order = np.argsort(-self._lengths, kind="stable")
        self._turns = [sum(count > turn for count in counts) for turn in range(max(counts))]
        self._owners = np.concatenate([self._order[:count] for count in self._turns])
        self._offsets = np.repeat(np.arange(len(self._turns)) * _CHUNK, self._turns)

    def _tokens_of(self, owners: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The tokens at these positions of these sequences, or -1 outside of them."""
        lengths = self._lengths[owners, None]
        starts = self._lengths.cumsum()[owners, None] - lengths
        return np.where((positions >= 0) & (positions < lengths), starts + positions, -1)

    def _rows_of(self, tokens: np.ndarray) -> Tensor:
        """Each token's row, or for no token the one past the last."""
        return self._on(np.where(tokens < 0, len(self._tokens), self._places[tokens]).ravel())

    def _chunked(self, before: int) -> np.ndarray:
        return self._tokens_of(self._owners, self._offsets[:, None] + np.arange(-before, _CHUNK))

    def _cut(self, x: Tensor, before: int = 0) -> Tensor:
        """[chunks, tokens, channels], with so many earlier tokens, and zeros outside a sequence."""
        if before not in self._rows:
            self._rows[before] = self._rows_of(self._chunked(before))
        rows = functional.pad(x, (0, 0, 0, 1)).index_select(0, self._rows[before])
        return rows.unflatten(0, (len(self._owners), -1))

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        """Where all tokens, and the wanted ones, lie in the chunks."""
        tokens = self._chunked(0).ravel()
        slots = np.argsort(tokens)[(tokens < 0).sum() :]
        return self._on(slots), self._on(slots[self._tokens])

    def tails(self, inputs: DeltaInputs) -> Tensor:
        """Each sequence's last inputs, which the convolution needs for the next token."""
        positions = self._lengths[:, None] + np.arange(1 - inputs.taps.shape[1], 0)
        rows = self._rows_of(self._tokens_of(np.arange(len(positions)), positions))
        return functional.pad(inputs.mixed, (0, 0, 0, 1))[rows].unflatten(0, positions.shape)

    def run(self, inputs: DeltaInputs, final: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output, as [tokens, heads, size], and if asked for each sequence's `final` state."""
        with torch.autocast(inputs.mixed.device.type, enabled=False):
            if takes_fla(inputs.mixed):
                return self._with_kernels(inputs, final)
            return self._with_torch(inputs, final)

    def _with_torch(self, inputs: DeltaInputs, final: bool) -> tuple[Tensor, Tensor | None]:
        heads, state = inputs.decay.shape[1], None
        windows = self._cut(inputs.mixed, inputs.taps.shape[1] - 1)
        gates = [self._cut(each.float())[..., None] for each in (inputs.decay, inputs.rate)]
        outputs, ended = [], []
        for turn, *own in zip(*(x.split(self._turns) for x in (windows, *gates)), strict=True):
            parts = (*inputs.heads(_convolve(turn, inputs.taps)), *own)
            query, key, value, decay, rate = (x.transpose(1, 2).flatten(0, 1) for x in parts)
            if state is not None and len(state) > len(query):
                state, done = state.split([len(query), len(state) - len(query)])
                ended += [done] if final else []
            output, state = _delta_rule(query, key, value, decay, rate, state)
            outputs.append(output.unflatten(0, (-1, heads)).transpose(1, 2))
        output = torch.cat(outputs).flatten(0, 1).index_select(0, self._slots[1])
        if not final or state is None:
            return output, None
        states = torch.cat([state, *reversed(ended)]).unflatten(0, (-1, heads))
        return output, states[self._on(self._order.argsort())]

    @cached_property
    def _boundaries(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each token's row and sequence, the sequences' edges, and the wanted tokens."""
        owners = np.repeat(np.arange(len(self._lengths), dtype=np.int32), self._lengths)
        edges = np.r_[0, self._lengths.cumsum()]
        return self._on(self._places), self._on(owners), self._on(edges), self._on(self._tokens)

    def _with_kernels(self, inputs: DeltaInputs, final: bool) -> tuple[Tensor, Tensor | None]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        places, owners, edges, wanted = self._boundaries
        if find_spec("causal_conv1d"):
            from causal_conv1d import causal_conv1d_fn

            row = inputs.mixed.index_select(0, places)[None].mT
            row = causal_conv1d_fn(row, inputs.taps, seq_idx=owners[None], activation="silu").mT
        else:
            row = _convolve(self._cut(inputs.mixed, inputs.taps.shape[1] - 1), inputs.taps)
            row = row.flatten(0, 1).index_select(0, self._slots[0])[None]
        output, states = chunk_gated_delta_rule(
            *inputs.heads(row),
            g=inputs.decay.index_select(0, places)[None],
            beta=inputs.rate.index_select(0, places)[None],
            output_final_state=final,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=edges,
        )
        return output[0].index_select(0, wanted), states


def takes_fla(mixed: Tensor) -> bool:
    """Whether flash-linear-attention is installed, and has a kernel for this tensor."""
    return mixed.is_cuda and mixed.dtype != torch.float32 and find_spec("fla") is not None


def step(inputs: DeltaInputs, tails: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more token of each sequence. Returns its output, and the new tails and states."""
    with torch.autocast(inputs.mixed.device.type, enabled=False):
        windows = torch.cat([tails, inputs.mixed[:, None]], 1)
        parts = inputs.heads(_convolve(windows, inputs.taps)[:, 0].float())
        query, key, value = (each[:, :, None] for each in parts)
        query, key = query * _inverse_norm(query) * inputs.key_size**-0.5, key * _inverse_norm(key)
        states = states * inputs.decay.exp()[..., None, None]
        states.addcmul_(key.mT, (value - key @ states) * inputs.rate[..., None, None])
        return (query @ states)[:, :, 0].to(inputs.mixed.dtype), windows[:, 1:], states


def _forward(net: Any, hidden_states: Tensor, layout: Any, **_: Any) -> Tensor:
    x = hidden_states.flatten(0, 1)
    decay = -net.A_log.float().exp() * functional.softplus(net.in_proj_a(x).float() + net.dt_bias)
    mixed, rate, taps = net.in_proj_qkv(x), net.in_proj_b(x).sigmoid(), net.conv1d.weight[:, 0]
    output = layout.recur(
        net, DeltaInputs(mixed, decay, rate, taps, net.head_k_dim, net.head_v_dim)
    )
    output = net.norm(output, net.in_proj_z(x).view_as(output))
    return net.out_proj(output.flatten(1)).view_as(hidden_states)


def adapt(decoder: Any) -> None:
    """Make the decoder's delta nets use a forward call's `layout`."""
    for module in decoder.modules():
        if type(module).__name__.endswith("GatedDeltaNet"):
            module.forward = partial(_forward, module)
