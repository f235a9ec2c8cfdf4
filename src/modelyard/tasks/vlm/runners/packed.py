"""Runs a micro-batch as one row, for the architectures that the fast path supports."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelyard.engine.device.transfer import to_device
from modelyard.errors import InputError, ModelyardError
from modelyard.tasks.vlm.data.media_loader import key_of
from modelyard.tasks.vlm.runners import attention, delta_net, kernels
from modelyard.tasks.vlm.runners.attention import PackedLayout
from modelyard.tasks.vlm.runners.base import Chain, Media, Runner
from modelyard.tasks.vlm.runners.generation import Generation
from modelyard.tasks.vlm.runners.kv_cache import KVCache
from modelyard.tasks.vlm.runners.support import THREE_AXES
from modelyard.tasks.vlm.runners.ulysses import SplitLayout
from modelyard.tasks.vlm.runners.vision_tower import VisionTower
from modelyard.tasks.vlm.text.media_processor import WHITE
from modelyard.tasks.vlm.text.tokens import Example


def _with_features(
    forward: Callable[..., Any],
    embed: Callable[[Tensor], Tensor],
    ids: Tensor,
    features: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Any:
    """Embed inside the decoder's call, where a sharded embedding is sure to be gathered."""
    embeddings = embed(ids)
    if features:
        places, rows = features
        embeddings = embeddings.index_copy(1, places, rows[None].to(embeddings.dtype))
    return forward(inputs_embeds=embeddings, use_cache=False, **options)


def _add_features(states: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """Add Qwen3-VL's DeepStack features by index. Its own boolean mask forces a GPU sync."""
    return states.index_add(1, places, rows[None].to(states.dtype))


class PackedRunner(Runner):
    """The fast path: no padding, fused kernels, and each image through the tower once."""

    def _set_up(self, device: torch.device) -> None:
        model, media_loader = self.model, self.media_loader
        self._decoder, media_loader.apart = model.get_decoder(), True
        has_vision = bool(media_loader.media_processor.slots)
        self._tower = VisionTower(model, media_loader, self._own_units) if has_vision else None
        if self._tower and self._kernel == "auto":
            self._tower.choose_attention(device)
        self._axes = 3 if model.config.model_type in THREE_AXES else 1
        attention.register()
        self._decoder.config._attn_implementation = attention.NAME
        kernels.speed_up(model)
        delta_net.adapt(self._decoder)
        kernels.fuse_head(model.get_output_embeddings())
        embed = model.get_input_embeddings()
        self._decoder.forward = partial(_with_features, self._decoder.forward, embed)
        self._decoder._deepstack_process = _add_features

    def unsharded(self) -> list[str]:
        return self._tower.unsharded() if self._tower else []

    def weights_changed(self) -> None:
        if self._tower:
            self._tower.weights_changed()

    def _check_sequence_size(self, size: int) -> None:
        for name in ("num_attention_heads", "linear_num_value_heads"):
            if (heads := getattr(self._decoder.config, name, 0)) % size:
                raise InputError(
                    f"runtime.parallel.sequence_size: {size} must divide the model's {name}, "
                    f"which is {heads}."
                )

    def _layout(self, keys: Sequence[np.ndarray]) -> PackedLayout:
        """A pass without gradients keeps no activations, so each rank runs a whole row itself."""
        settings = keys, self.device, self._kernel, self.task.pad_to_multiple_of
        if self._sequence_group and torch.is_grad_enabled():
            return SplitLayout(*settings, self._sequence_group)
        return PackedLayout(*settings)

    def _positions(self, example: Example, media: Media) -> np.ndarray:
        """[axes, tokens], counted from the example's own start."""
        if self._axes == 1 or not example.spans:
            return np.tile(np.arange(len(example)), (self._axes, 1))
        given = [media[key_of(span)] for span in example.spans]
        grids = {
            name: torch.cat([each[name] for each in given if name in each])
            for name in {name for each in given for name in each if "grid" in name}
        }
        ids, config = torch.from_numpy(example.ids).long()[None], self.model.config
        types = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        positions = self.model.model.get_rope_index(ids, mm_token_type_ids=types, **grids)[0]
        return positions[:, 0].numpy()

    def _image_features(
        self, examples: Sequence[Example], media: Media
    ) -> tuple[list[Tensor], np.ndarray]:
        """The levels of features, and for each token its row in them, or -1."""
        if self._tower and self._cached:
            self._tower.open_cache(self.device)
        rows = [np.full(len(example), -1) for example in examples]
        shown = {key_of(span): media[key_of(span)] for each in examples for span in each.spans}
        if self._tower and self._tower.trained and not shown:
            shown = {"white": self.media_loader.media_processor.process([WHITE])}
        if not self._tower or not shown:
            return [], np.concatenate(rows)
        levels, counts = self._tower.features(shown, self.device)
        by_image = np.split(np.arange(sum(counts)), np.cumsum(counts))
        numbers = dict(zip(shown, by_image, strict=False))
        for example, row in zip(examples, rows, strict=True):
            for span in example.spans:
                token = getattr(self.model.config, f"{span.kind}_token_id")
                slots = np.flatnonzero(example.ids[span.start : span.stop] == token)
                if len(slots) != len(numbers[key_of(span)]):
                    raise ModelyardError(
                        f"the processor writes {len(slots)} tokens for an image, and the model "
                        f"makes {len(numbers[key_of(span)])}. Do they belong together?"
                    )
                row[span.start + slots] = numbers[key_of(span)]
        return levels, np.concatenate(rows)

    def _prepare(
        self, chains: Sequence[Chain], media: Media
    ) -> tuple[PackedLayout, dict[str, Any], np.ndarray]:
        """The row's layout, the decoder's inputs, and the tokens' positions."""
        examples = [example for chain in chains for example in chain]
        ids = np.concatenate([example.ids for example in examples])
        positions = np.concatenate([self._positions(each, media) for each in examples], 1)
        levels, rows = self._image_features(examples, media)
        keys = np.where(rows < 0, ids, -1 - rows) * 2 + ~positions.any(0)
        ends = np.cumsum([sum(map(len, chain)) for chain in chains])
        layout = self._layout(np.split(keys, ends[:-1]))
        on = partial(to_device, device=self.device)
        placed = on(layout.arrange(positions))
        inputs: dict[str, Any] = {"ids": on(layout.arrange(ids)[None])}
        inputs["position_ids"] = placed[:, None] if self._axes == 3 else placed
        if levels:
            wanted = layout.arrange(rows, padding=-1)
            places, chosen = on(np.flatnonzero(wanted >= 0)), on(wanted[wanted >= 0])
            first, *later = (level.index_select(0, chosen) for level in levels)
            inputs["features"] = (places, first)
            if later:
                inputs |= {"visual_pos_masks": places, "deepstack_visual_embeds": later}
        return layout, inputs, positions

    def token_losses(self, chains: Sequence[Chain], media: Media) -> tuple[Tensor, Tensor | None]:
        layout, inputs, _ = self._prepare(chains, media)
        routing = {"output_router_logits": True} if self.task.router_loss else {}
        output = self._decoder(**inputs, layout=layout, **routing)
        examples = [example for chain in chains for example in chain]
        tokens = np.flatnonzero(np.concatenate([example.labelled for example in examples]))
        targets = np.concatenate([example.ids for example in examples])[tokens]
        held = layout.held(tokens - 1)
        losses = self.model.get_output_embeddings()(
            output.last_hidden_state[0].index_select(0, layout.places_of(tokens[held] - 1)),
            to_device(targets[held], self.device, torch.long),
            self.task.loss_chunk_size,
        )
        losses = layout.joined(losses, held)
        if not routing:
            return losses, None
        balance = inspect.getmodule(type(self.model)).load_balancing_loss_func  # type: ignore[union-attr]
        text, every = self._decoder.config, np.arange(layout.starts[-1])  # but no padding
        logits = tuple(layout.read(each, every) for each in output.router_logits)
        return losses, balance(logits, text.num_experts, text.num_experts_per_tok)

    def _last(
        self, layout: PackedLayout, inputs: dict[str, Any], through: PackedLayout | KVCache
    ) -> Tensor:
        states = self._decoder(**inputs, layout=through).last_hidden_state[0]
        return layout.read(states, np.array(layout.starts[1:]) - 1)

    def last_states(self, examples: Sequence[Example], media: Media) -> Tensor:
        layout, inputs, _ = self._prepare([[example] for example in examples], media)
        return self._last(layout, inputs, layout)

    def generate(
        self, prompts: Sequence[Example], media: Media, answers: Sequence[Generation]
    ) -> None:
        layout, inputs, positions = self._prepare([[prompt] for prompt in prompts], media)
        cache, head = KVCache(layout), self.model.get_output_embeddings()
        states = self._last(layout, inputs, cache)
        reached = np.maximum.reduceat(positions.max(0), layout.starts[:-1])
        position = to_device(reached, self.device)[:, None]
        position = position.expand(3, -1, -1) if self._axes == 3 else position
        for step in itertools.count(1):
            rows = zip(answers, head(states), strict=True)
            chosen = torch.stack([answer.choose(logits) for answer, logits in rows])
            for answer, token in zip(answers, chosen.tolist(), strict=True):
                answer.add(token)
            if not self.largest(sum(not answer.finish_reason for answer in answers)):
                break
            output = self._decoder(chosen[:, None], position_ids=position + step, layout=cache)
            states = output.last_hidden_state[:, 0]
