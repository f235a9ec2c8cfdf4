"""The runner for any model that transformers has."""

import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modelyard.engine.device.transfer import to_device
from modelyard.errors import InputError
from modelyard.tasks.vlm.data.media_loader import key_of
from modelyard.tasks.vlm.parts import ModelParts
from modelyard.tasks.vlm.pretrained import transformers
from modelyard.tasks.vlm.runners.base import NOTHING, Chain, Media, Runner
from modelyard.tasks.vlm.runners.generation import Generation
from modelyard.tasks.vlm.text.media_processor import WHITE
from modelyard.tasks.vlm.text.tokens import Example


class HuggingFaceRunner(Runner):
    """Runs one example at a time through the model's own forward pass."""

    def _set_up(self, device: torch.device) -> None:
        model, task = self.model, self.task
        self._parts = parts = ModelParts(model)
        trained = {parts.of(name) for name, p in model.named_parameters() if p.requires_grad}
        self._needs_image = bool(trained - {"language"})
        self._arguments = inspect.signature(model.forward).parameters
        self._keeps = "logits_to_keep" in self._arguments
        if task.packing == "joined" and task.stage == "sft":
            raise InputError("task.packing: this kind of model cannot be joined; use isolated")

    def unsharded(self) -> list[str]:
        return [
            name
            for name, module in self.model.named_modules()
            if not self._needs_image and self._parts.of(name) != "language"
            if not any(parameter.requires_grad for parameter in module.parameters())
        ]

    def _inputs(self, example: Example, media: Media, prompt: bool = False) -> dict[str, Tensor]:
        ids = torch.from_numpy(example.ids).long()[None]
        given = media[key_of(*example.spans)] if example.spans else None
        if self._needs_image and self.sharded and prompt and given is None:
            raise InputError("a sharded model of this kind answers only records with images")
        if self._needs_image and self.sharded and any(s.kind == "video" for s in example.spans):
            raise InputError("a sharded model of this kind takes videos only with a frozen tower")
        if given is None and self._needs_image and not prompt:
            # Append a dummy image after the text, where no labelled token attends to it.
            given = self.media_loader.media_processor.process([WHITE])
            ids = torch.cat([ids, given["input_ids"]], 1)
        inputs = dict(given or {})
        if "cross_attention_mask" in inputs:
            raise InputError("task.model: cross-attention to images is not supported")
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            highest = int(max(ids.max(), inputs["input_ids"].max()))
            types = torch.zeros(highest + 1, dtype=torch.long)
            types[inputs["input_ids"]] = inputs[name].long()
            inputs[name] = types[ids]
        if "token_type_ids" in self._arguments and self._parts.tower:
            inputs.setdefault("token_type_ids", torch.zeros_like(ids))
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {name: to_device(value, self.device) for name, value in inputs.items()}

    def token_losses(self, chains: Sequence[Chain], media: Media) -> tuple[Tensor, Tensor | None]:
        examples, losses, routers = [example for (example,) in chains], [], []
        spare = self.largest(len(examples)) - len(examples)
        routing = {"output_router_logits": True} if self.task.router_loss else {}
        for example in examples + [NOTHING] * spare:
            inputs = self._inputs(example, media)
            places = to_device(np.flatnonzero(example.labelled), self.device)
            kept = {"logits_to_keep": places - 1} if self._keeps else {}
            output = self.model(**inputs, use_cache=False, **kept, **routing)
            logits = output.logits[0] if self._keeps else output.logits[0, places - 1]
            targets = inputs["input_ids"][0, places]
            losses.append(functional.cross_entropy(logits.float(), targets, reduction="none"))
            routers += [output.aux_loss] if routing and example is not NOTHING else []
        joined = torch.cat(losses)
        return joined, sum(routers, joined.sum() * 0) / max(len(routers), 1) if routing else None

    def last_states(self, examples: Sequence[Example], media: Media) -> Tensor:
        spare = self.largest(len(examples)) - len(examples)
        states = [
            self.model.base_model(**self._inputs(each, media), use_cache=False)[0][0, len(each) - 1]
            for each in [*examples, *[NOTHING] * spare]
        ]
        return torch.stack(states)[: len(examples)]

    def generate(
        self, prompts: Sequence[Example], media: Media, answers: Sequence[Generation]
    ) -> None:
        spare = self.largest(len(prompts)) - len(prompts)
        # A spare pass keeps this rank in step. By then, the first answer takes no more tokens.
        for number in [*range(len(prompts)), *[0] * spare]:
            answer = answers[number]
            self.model.generation_config = greedy(answer.stops)
            self.model.generate(
                **self._inputs(prompts[number], media, prompt=True),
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
