"""The diffusion prior, with the tensor names of diffusers' PriorTransformer.

diffusers pads the conditions to 77 tokens. No token attends to padding, so this prior leaves it
out and keeps the positions of the other tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from modelyard.errors import InputError
from modelyard.tasks.operator.model.shortcut import Shortcut

STATISTICS = ("clip_mean", "clip_std")
_OWN_TOKENS = 4  # after the conditions: an unused embedding, the time, the sample, the query
_INPUTS = (
    "encoder_hidden_states_proj.",
    "embedding_proj.",
    "proj_in.",
    "positional_embedding",
    "prd_embedding",
)


@dataclass(frozen=True)
class PriorShape:
    """The dimensions of a prior."""

    layers: int
    width: int
    heads: int
    embedding: int
    positions: int = 77
    """The most tokens that the conditions can have."""
    shortcut: int = 0
    """The image slots of the linear shortcut, if there is one."""
    rank: int = 0
    """The rank of the LoRA adapters, or 0 without them."""


class _LoraLinear(nn.Linear):
    """A square linear layer with a LoRA adapter."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__(width, width)
        self.lora_down = nn.Parameter(torch.randn(rank, width) / rank)
        self.lora_up = nn.Parameter(torch.zeros(width, rank))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + input @ self.lora_down.T @ self.lora_up.T


class _Attention(nn.Module):
    """Multi-head self-attention. Only the tokens in `queries` get an output."""

    def __init__(self, shape: PriorShape) -> None:
        super().__init__()
        self.heads, width = shape.heads, shape.width
        self.to_q, self.to_k, self.to_v, out = (
            _LoraLinear(width, shape.rank) if shape.rank else nn.Linear(width, width)
            for _ in range(4)
        )
        self.to_out = nn.ModuleList([out])

    def forward(self, tokens: Tensor, allowed: Tensor, queries: slice) -> Tensor:
        query, key, value = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (self.to_q(tokens[:, queries]), self.to_k(tokens), self.to_v(tokens))
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, allowed[:, :, queries])
        return self.to_out[0](mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, shape: PriorShape, last: bool) -> None:
        super().__init__()
        width = shape.width
        self.norm1, self.norm3 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn1 = _Attention(shape)
        up = nn.ModuleDict({"proj": nn.Linear(width, 4 * width)})
        self.ff = nn.ModuleDict({"net": nn.ModuleDict({"0": up, "2": nn.Linear(4 * width, width)})})
        # Of the last block's output, only the query token's is read.
        self.queries = slice(-1 if last else 0, None)

    def forward(self, tokens: Tensor, allowed: Tensor) -> Tensor:
        tokens = tokens[:, self.queries] + self.attn1(self.norm1(tokens), allowed, self.queries)
        up, down = self.get_submodule("ff.net.0.proj"), self.get_submodule("ff.net.2")
        return tokens + down(functional.gelu(up(self.norm3(tokens))))


class Prior(nn.Module):
    """A causal transformer that denoises an embedding, given condition tokens."""

    clip_mean: Tensor
    clip_std: Tensor

    def __init__(self, shape: PriorShape) -> None:
        super().__init__()
        self.shape, width, embedding = shape, shape.width, shape.embedding
        self.encoder_hidden_states_proj = nn.Linear(embedding, width)
        self.embedding_proj = nn.Linear(embedding, width)
        self.time_embedding = nn.ModuleDict(
            {"linear_1": nn.Linear(width, width), "linear_2": nn.Linear(width, width)}
        )
        self.proj_in = nn.Linear(embedding, width)
        positions = shape.positions + _OWN_TOKENS
        self.positional_embedding = nn.Parameter(0.02 * torch.randn(1, positions, width))
        self.prd_embedding = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.transformer_blocks = nn.ModuleList(
            _Block(shape, last=number == shape.layers - 1) for number in range(shape.layers)
        )
        self.norm_out = nn.LayerNorm(width)
        self.proj_to_clip_embeddings = nn.Linear(width, embedding)
        self.register_buffer("clip_mean", torch.zeros(1, embedding))
        self.register_buffer("clip_std", torch.ones(1, embedding))
        self.shortcut = Shortcut(shape.shortcut, embedding) if shape.shortcut else None
        if self.shortcut:
            for parameter in self.proj_to_clip_embeddings.parameters():
                nn.init.zeros_(parameter)

    def forward(
        self, noisy: Tensor, timesteps: Tensor, conditions: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """The clean sample (B, D), from conditions (B, L, D) whose real tokens `mask` marks."""
        count, length, _ = conditions.shape
        own = (
            self.embedding_proj(noisy.new_zeros(1, self.shape.embedding)).expand(count, -1),
            self._time(timesteps),
            self.proj_in(noisy),
            self.prd_embedding[0].expand(count, -1),
        )
        tokens = [self.encoder_hidden_states_proj(conditions), *(each[:, None] for each in own)]
        places = self.positional_embedding
        hidden = torch.cat([places[:, :length], places[:, -_OWN_TOKENS:]], 1)
        hidden = hidden + torch.cat([each.to(hidden.dtype) for each in tokens], 1)
        size = length + _OWN_TOKENS
        allowed = torch.ones(1, 1, size, size, dtype=torch.bool, device=noisy.device).tril()
        if mask is not None:
            allowed = allowed & functional.pad(mask, (0, _OWN_TOKENS), value=True)[:, None, None]
        for block in self.transformer_blocks:
            hidden = block(hidden, allowed)
        output = self.proj_to_clip_embeddings(self.norm_out(hidden[:, -1]))
        return self.shortcut(noisy, timesteps, conditions, output) if self.shortcut else output

    def shortcut_alone(
        self, noisy: Tensor, timesteps: Tensor, conditions: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """`forward` without the transformer, as a baseline."""
        assert self.shortcut
        return self.shortcut(noisy, timesteps, conditions, torch.zeros_like(noisy))

    def _time(self, timesteps: Tensor) -> Tensor:
        half = self.shape.width // 2
        rates = torch.exp(-math.log(10000) * torch.arange(half, device=timesteps.device) / half)
        angles = timesteps[:, None] * rates
        waves = torch.cat([angles.cos(), angles.sin()], 1)
        first, second = self.time_embedding.values()
        return second(functional.silu(first(waves)))

    def standardise(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.clip_mean) / self.clip_std

    def restore(self, standardised: Tensor) -> Tensor:
        return standardised * self.clip_std + self.clip_mean

    def conditions(
        self, images: Tensor, kept: Tensor, texts: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The tokens and their mask, from standardised images (B, N, D) and token states.

        `kept` (B, N + 1) is false for a dropped image or text. That becomes zeros, not padding.
        """
        tokens = images * kept[:, :-1, None]
        if not texts:
            return tokens, None
        states = pad_sequence(list(texts), batch_first=True) * kept[:, -1:, None]
        tokens = torch.cat([tokens, states], 1)
        if tokens.shape[1] > self.shape.positions:
            raise InputError(
                f"a text has {states.shape[1]} tokens, and beside its images the prior takes "
                f"{self.shape.positions - images.shape[1]}. Shorten it."
            )
        real = [kept.new_ones(images.shape[1] + len(each), dtype=torch.bool) for each in texts]
        return tokens, pad_sequence(real, batch_first=True)

    def freeze(self, tune: str) -> None:
        kind, _, number = tune.partition(":")
        first = (*_INPUTS, *(f"transformer_blocks.{n}." for n in range(int(number or 0))))
        for name, parameter in self.named_parameters():
            trained = {"full": True, "first": name.startswith(first), "lora": ".lora_" in name}
            parameter.requires_grad_(trained[kind])


def merged(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A prior's weights with its adapters folded in."""
    plain = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
    for name in tensors:
        if (layer := name.removesuffix(".lora_up")) != name:
            change = tensors[name] @ tensors[f"{layer}.lora_down"]
            plain[f"{layer}.weight"] = plain[f"{layer}.weight"] + change
    return plain
