"""The runner for any model that transformers has."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.engine.device.transfer import to_device
from modelyard.errors import InputError
from modelyard.tasks.vlm.data.media_loader import key_of
from modelyard.tasks.vlm.parts import ModelParts
from modelyard.tasks.vlm.pretrained import transformers
from modelyard.tasks.vlm.runners import kernels
from modelyard.tasks.vlm.runners.base import NOTHING, Chain, Media, Runner
from modelyard.tasks.vlm.runners.generation import Generation
from modelyard.tasks.vlm.runners.vision_tower import VisionTower, is_llava_like
from modelyard.tasks.vlm.text.media_processor import SILENCE, WHITE, LoadedMedia
from modelyard.tasks.vlm.text.tokens import Example

# Their logits are the head's output, with no scale or cap.
_BARE_HEADS = (
    *("gemma3", "llava", "llava_next", "internvl", "phi3", "llama", "mistral", "qwen2", "qwen3"),
    *("qwen2_audio", "qwen3_asr", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"),
)


class HuggingFaceRunner(Runner):
    """Runs one example at a time through the model's own forward pass.

    With `task.fast_path`, models of known kinds get a cached tower and a head that works by chunk.
    """

    def _set_up(self, device: torch.device) -> None:
        model, task, config = self.model, self.task, self.model.config
        if task.packing == "joined" and task.stage == "sft":
            raise InputError("task.packing: this kind of model cannot be joined; use isolated")
        self._parts = parts = ModelParts(model)
        self._trained = {
            self._input_of(name)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parts.of(name) != "language"
        }
        """Which of `image` and `audio` pass through weights that are trained."""
        self._arguments = inspect.signature(model.forward).parameters
        known = task.fast_path and not getattr(config, "auto_map", None)
        self._tower = None
        if known and is_llava_like(config):
            self._tower = VisionTower(model, self.media_loader, self._own_units)
            self.media_loader.apart = True
        self._fused = known and config.model_type in _BARE_HEADS
        if self._fused:
            kernels.fuse_head(model.get_output_embeddings())

    def _input_of(self, name: str) -> str:
        return "audio" if self._parts.serves_audio(name) else "image"

    def unsharded(self) -> list[str]:
        if self._tower:
            return self._tower.unsharded()
        return [
            name
            for name, module in self.model.named_modules()
            if self._parts.of(name) != "language" and self._input_of(name) not in self._trained
            if not any(parameter.requires_grad for parameter in module.parameters())
        ]

    def weights_changed(self) -> None:
        if self._tower:
            self._tower.weights_changed()

    @contextmanager
    def _inputs(
        self, example: Example, media: Media, prompt: bool = False
    ) -> Iterator[dict[str, Tensor]]:
        """The arguments for one call of the model, which must be made within the context."""
        ids = torch.from_numpy(example.ids).long()[None]
        if not self._tower:
            yield self._completed(self._with_tensors(ids, example, media, prompt))
            return
        shown = ids == self.model.config.image_token_id
        places = to_device(shown[0].nonzero()[:, 0], self.device)
        rows = self._features(self._tower, example, media)

        def insert(_layer: nn.Module, _ids: Any, embeddings: Tensor) -> Tensor:
            hook.remove()  # Later calls embed the answer's tokens.
            if rows is None:
                return embeddings
            return embeddings.index_copy(1, places, rows[None].to(embeddings.dtype))

        types = {"token_type_ids": shown.long()} if "token_type_ids" in self._arguments else {}
        with self.model.get_input_embeddings().register_forward_hook(insert) as hook:
            yield self._completed({"input_ids": ids, **types})

    def _features(self, tower: VisionTower, example: Example, media: Media) -> Tensor | None:
        """A row for each image token."""
        if self._cached:
            tower.open_cache(self.device)
        if keys := [key_of(span) for span in example.spans]:
            shown = {key: media[key] for key in keys}
            (rows,), counts = tower.features(shown, self.device)
            by_image = dict(zip(shown, rows.split(counts), strict=True))
            return torch.cat([by_image[key] for key in keys])
        if not tower.trained:
            return None
        white = self.media_loader.media_processor.process([WHITE])
        return tower.features({"white": white}, self.device)[0][0][:0]

    def _with_tensors(
        self, ids: Tensor, example: Example, media: Media, prompt: bool
    ) -> dict[str, Tensor]:
        """What the processor made of the example's media, for the model's own towers."""
        inputs = dict(media[key_of(*example.spans)]) if example.spans else {}
        slots = [dict(inputs)] if inputs else []
        for dummy in self._dummies(example, prompt):
            # It goes after the text, where no labelled token attends to it.
            slots.append(self.media_loader.media_processor.process([dummy]))
            ids, inputs = torch.cat([ids, slots[-1]["input_ids"]], 1), inputs | slots[-1]
        if "cross_attention_mask" in inputs:
            raise InputError("task.model: cross-attention to images is not supported")
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            tokens = torch.cat([each["input_ids"] for each in slots], 1)
            types = torch.zeros(int(max(ids.max(), tokens.max())) + 1, dtype=torch.long)
            types[tokens] = torch.cat([each[name] for each in slots], 1).long()
            inputs[name] = types[ids]
        if "token_type_ids" in self._arguments and self._parts.tower:
            inputs.setdefault("token_type_ids", torch.zeros_like(ids))
        return inputs | {"input_ids": ids}

    def _dummies(self, example: Example, prompt: bool) -> list[LoadedMedia]:
        """One for each trained tower that the example would not run. Ranks must all run it."""
        kinds = {span.kind for span in example.spans}
        if self.sharded and "image" in self._trained and "video" in kinds:
            raise InputError("a sharded model of this kind takes videos only with a frozen tower")
        present = {"audio" if kind == "audio" else "image" for kind in kinds}
        lacking = (self._trained - present) & self.media_loader.media_processor.slots.keys()
        if prompt and self.sharded and lacking:
            raise InputError(
                f"while its tower is trained, a sharded model of this kind answers only records "
                f"with {'images' if 'image' in lacking else 'audio'}. Set task.answers to null."
            )
        return [] if prompt else [dummy for dummy in (WHITE, SILENCE) if dummy.kind in lacking]

    def _completed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        return {name: to_device(value, self.device) for name, value in inputs.items()}

    def token_losses(self, chains: Sequence[Chain], media: Media) -> tuple[Tensor, Tensor | None]:
        examples, losses, routers = [example for (example,) in chains], [], []
        spare = self.largest(len(examples)) - len(examples)
        routing = {"output_router_logits": True} if self.task.router_loss else {}
        for example in examples + [NOTHING] * spare:
            places = to_device(np.flatnonzero(example.labelled), self.device)
            with self._inputs(example, media) as inputs:
                own, output = self._losses({**inputs, **routing, "use_cache": False}, places)
            losses.append(own)
            routers += [output.aux_loss] if routing and example is not NOTHING else []
        joined = torch.cat(losses)
        return joined, sum(routers, joined.sum() * 0) / max(len(routers), 1) if routing else None

    def _losses(self, inputs: dict[str, Any], places: Tensor) -> tuple[Tensor, Any]:
        """The cross entropy of the tokens at these places, and the model's output."""
        targets = inputs["input_ids"][0, places]
        if self._fused:

            def labelled(_head: nn.Module, given: tuple[Tensor]) -> tuple[Tensor, Tensor, int]:
                return given[0][0].index_select(0, places - 1), targets, self.task.loss_chunk_size

            with self.model.get_output_embeddings().register_forward_pre_hook(labelled):
                output = self.model(**inputs)
            return output.logits, output  # The fused head gives losses in the place of logits.
        keeps = "logits_to_keep" in self._arguments
        output = self.model(**inputs, **{"logits_to_keep": places - 1} if keeps else {})
        logits = output.logits[0] if keeps else output.logits[0, places - 1]
        return functional.cross_entropy(logits.float(), targets, reduction="none"), output

    def last_states(self, examples: Sequence[Example], media: Media) -> Tensor:
        spare, states = self.largest(len(examples)) - len(examples), []
        for example in [*examples, *[NOTHING] * spare]:
            with self._inputs(example, media) as inputs:
                output = self.model.base_model(**inputs, use_cache=False)
            states.append(output[0][0, len(example) - 1])
        return torch.stack(states)[: len(examples)]

    def generate(
        self, prompts: Sequence[Example], media: Media, answers: Sequence[Generation]
    ) -> None:
        spare = self.largest(len(prompts)) - len(prompts)
        # A spare pass keeps this rank in step. By then, the first answer takes no more tokens.
        for number in [*range(len(prompts)), *[0] * spare]:
            answer = answers[number]
            self.model.generation_config = greedy(answer.stops)
            with self._inputs(prompts[number], media, prompt=True) as inputs:
                self.model.generate(
                    **inputs,
                    max_new_tokens=answer.decoding.max_new_tokens,
                    logits_processor=[partial(_steer, answer)],
                    synced_gpus=self.sharded,
                )


def _steer(answer: Generation, _ids: Tensor, logits: Tensor) -> Tensor:
    """Make transformers take the answer's own next token, or stop once it is finished."""
    answer.add(token := int(answer.choose(logits[0])))
    forced = torch.full_like(logits, -torch.inf)
    forced[0, min(answer.stops) if answer.finish_reason else token] = 0
    return forced


def greedy(stops: Collection[int]) -> Any:
    """transformers' settings for answering as `predict` does."""
    return transformers.GenerationConfig(eos_token_id=sorted(stops), pad_token_id=min(stops))
