"""A base model with what a run adds to it, as training, prediction and export all build it."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from modelyard.console import log
from modelyard.engine.config import Precision
from modelyard.errors import InputError
from modelyard.runs.weights import BaseCard
from modelyard.tasks.vlm import tuning
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.data.media_loader import MediaLoader
from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers
from modelyard.tasks.vlm.runners import packed, support
from modelyard.tasks.vlm.runners.base import Media, Runner
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.runners.huggingface import HuggingFaceRunner
from modelyard.tasks.vlm.text.encoder import RecordEncoder
from modelyard.tasks.vlm.text.tokens import Example


class VlmCard(BaseCard, total=False):
    """What a tuned model stores with its weights."""

    settings: dict[str, Any]
    """The `task` section, without its data."""
    chat_template: str | None
    adapter: dict[str, Any] | None
    """peft's config."""
    precision: Precision
    held_out: str | None
    layout: dict[str, Any]
    """How the run's records were read."""


def settings_of(card: VlmCard) -> VlmConfig:
    return VlmConfig.model_validate({**card["settings"], "data": "unused"})


def _kernel(wanted: str, base: PretrainedModel, device: torch.device, half: bool) -> str:
    flash = device.type == "cuda" and half and torch.cuda.get_device_capability(device) >= (8, 0)
    flash = flash and transformers.utils.is_flash_attn_2_available()
    if wanted == "flash_attention_2" and not flash:
        raise InputError(
            "task.model.attention: flash_attention_2 needs an Ampere or newer GPU, bf16 or fp16, "
            "and version 2 of the package flash-attn. Use auto."
        )
    if wanted == "flash_attention_2" and base.takes_flash() is False:
        raise InputError(f"task.model.attention: {base.name} cannot use {wanted}. Use auto.")
    return "flash_attention_2" if wanted == "auto" and flash and base.takes_flash() else wanted


class VlmModel:
    """A pretrained model with its adapters. Opening it reads no weights; `build` does."""

    runner: Runner
    precision: Precision

    def __init__(self, task: VlmConfig, card: VlmCard) -> None:
        """Only `chat_template` and `adapter` are read from `card`."""
        self.base = base = PretrainedModel(task.model)
        if quantised := getattr(base.config, "quantization_config", None):
            raise InputError(
                f"task.model: {base.name} is quantised ({quantised.get('quant_method', 'unknown')})"
                ", which cannot be trained here. Name the model that it was made from."
            )
        self.task = task.replace(model=task.model.replace(revision=base.revision))
        self._template, self.adapter = card.get("chat_template"), card.get("adapter")
        self.encoder = RecordEncoder(self.task, base, self._template)
        self.media_loader = MediaLoader(self.encoder.media_processor)
        experts = getattr(base.text, "num_experts_per_tok", None)
        if task.router_loss and (not experts or task.stage == "rm"):
            raise InputError("task.router_loss needs a mixture of experts, and not the stage rm")

    def card(self) -> VlmCard:
        settings = self.task.model_dump(mode="json", exclude={"data", "chat_template"})
        return {
            "settings": settings,
            "chat_template": self._template,
            "adapter": self.adapter,
            "precision": self.precision,
        }

    def assemble(self, weights: bool, dtype: torch.dtype, attention: str | None = None) -> Any:
        """The stock model with its adapters and head. Without `weights` it may be random."""
        task, lora = self.task, self.task.lora
        empty = torch.get_default_device().type == "meta"
        model = self.base.model((weights or lora is not None) and not empty, dtype, attention)
        tuning.freeze_parts(model, task.freeze)
        if lora:
            start = None
            if lora.adapter and (weights or not self.adapter):
                self.adapter, start = tuning.read_adapter(lora.adapter)
            self.adapter = self.adapter or tuning.new_adapter(model, lora)
            tuning.add_adapter(model, self.adapter, start)
        if task.stage == "rm":
            tuning.add_reward_head(model)
        return model

    def build(
        self,
        weights: bool,
        device: torch.device,
        precision: Precision,
        sharded: bool = False,
        **options: Any,
    ) -> Any:
        """Build the model and set `runner`. `options` are those of `Runner`."""
        task = self.task
        held = precision if task.model.dtype == "auto" and task.lora else task.model.dtype
        if held == "bf16" and precision == "fp32":
            raise InputError("task.model.dtype bf16 needs runtime.precision bf16")
        kernel = _kernel(task.model.attention, self.base, device, precision != "fp32")
        dtype = torch.bfloat16 if held == "bf16" else torch.float32
        model = self.assemble(weights, dtype, None if kernel == "auto" else kernel)
        if held == "fp16":
            tuning.halve_frozen_layers(model)
        self.precision = precision
        fast = task.fast_path and support.is_known(self.base)
        if fast and (missing := support.missing_internal(model)):
            log.warning(
                f"transformers {transformers.__version__} is not built as the fast path expects "
                f"({missing}), so the model's own, slower forward pass is used. "
                "task.fast_path=false does the same without this warning."
            )
            fast = False
        runner = packed.PackedRunner if fast else HuggingFaceRunner
        self.runner = runner(
            model, task, self.media_loader, sharded, kernel=kernel, device=device, **options
        )
        return model

    def borrowed(self, model: Any) -> Collection[str]:
        """The tensors that are not saved: the base under LoRA, or else aliases of tied weights."""
        if self.task.lora:
            return [name for name in model.state_dict() if not tuning.is_added(name)]
        every = dict(model.named_parameters(remove_duplicate=False))
        return every.keys() - dict(model.named_parameters()).keys()

    def answer(self, prompts: Sequence[Example], media: Media, most: int) -> list[str]:
        """Decode greedily, up to `most` tokens."""
        stops = self.encoder.stops()
        answers = [Generation(Decoding(most), self.base.tokenizer, stops) for _ in prompts]
        self.runner.generate(prompts, media, answers)
        return [answer.text() for answer in answers]

    def rewards(self, examples: Sequence[Example], media: Media) -> torch.Tensor:
        head = getattr(self.runner.model, tuning.REWARD_HEAD)
        return head(self.runner.last_states(examples, media).float())[:, 0].float()
