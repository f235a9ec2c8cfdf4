"""A base model with what a run adds to it, as training, prediction and export all build it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from modelyard.console import log
from modelyard.engine.config import Precision
from modelyard.errors import InputError
from modelyard.runs.weights import BaseCard
from modelyard.tasks.vlm import tuning
from modelyard.tasks.vlm.adapter_files import SavedAdapter
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.data.media_loader import MediaLoader
from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers
from modelyard.tasks.vlm.quantization.loading import is_quantized, load_quantized
from modelyard.tasks.vlm.runners import packed, support
from modelyard.tasks.vlm.runners.base import Media, Runner
from modelyard.tasks.vlm.runners.generation import Decoding, Generation
from modelyard.tasks.vlm.runners.huggingface import HuggingFaceRunner
from modelyard.tasks.vlm.text.encoder import RecordEncoder
from modelyard.tasks.vlm.text.tokens import Example
from modelyard.tasks.vlm.vocabulary import NewTokens


class VlmCard(BaseCard, total=False):
    """What a tuned model stores with its weights."""

    settings: dict[str, Any]
    """The `task` section, without its data."""
    chat_template: str | None
    adapter: dict[str, Any] | None
    """peft's config."""
    vocab_size: int
    """The rows of the embeddings, if they are not the base's."""
    pretrained: bool
    """No tensors are stored: the model is the base and the adapter that `settings` name."""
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
        """A card without `settings` starts a new run. No card's settings are read."""
        self.base = base = PretrainedModel(task.model)
        self._is_new, self.pretrained = "settings" not in card, card.get("pretrained", False)
        self._template, self.adapter = card.get("chat_template"), card.get("adapter")
        self._rows = card.get("vocab_size")
        self.quantized = is_quantized(base, task.model.quantize)
        if self.quantized and self._is_new and not task.lora:
            raise InputError(
                "task.lora: quantised weights cannot be trained, so they need adapters"
            )
        model, self._saved = task.model.replace(revision=base.revision), None
        if task.lora and task.lora.adapter and (self.pretrained or not self.adapter):
            self._saved = SavedAdapter(task.lora.adapter, self.quantized)
            self.adapter = self._saved.config
            if task.stage in ("dpo", "kto") and "lora_dropout" in self.adapter:
                self.adapter["lora_dropout"] = 0.0  # The reference is computed without it.
        self._new_tokens = NewTokens(model, base.tokenizer, self._saved)
        self.task = task.replace(model=self._new_tokens.model)
        self.encoder = RecordEncoder(self.task, base, self._template)
        self.media_loader = MediaLoader(self.encoder.media_processor)
        experts = getattr(base.text, "num_experts_per_tok", None)
        if task.router_loss and (not experts or task.stage == "rm"):
            raise InputError("task.router_loss needs a mixture of experts, and not the stage rm")

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """The type of the base's files. Some configs give it for their language model alone."""
        return self.base.config.dtype or self.base.text.dtype

    def description(self) -> VlmCard:
        """The part of the card that is known without a device."""
        settings = self.task.model_dump(mode="json", exclude={"data", "chat_template"})
        card: VlmCard = {
            "settings": settings,
            "chat_template": self._template,
            "adapter": self.adapter,
        }
        if self._rows:
            card["vocab_size"] = self._rows
        return card

    def differences(self, card: Mapping[str, Any]) -> list[str]:
        """The keys by which the same tensors make another model here than in that card's run."""
        theirs, ours = card.get("adapter") or {}, self.adapter or {}
        scales = {"lora_alpha": "task.lora.alpha", "use_rslora": "task.lora.rank_stabilized"}
        found = [
            key for name, key in scales.items() if (theirs.get(name) or 0) != (ours.get(name) or 0)
        ]
        if card.get("chat_template") != self._template:
            found.append("task.chat_template")
        return found

    def card(self) -> VlmCard:
        return self.description() | {"precision": self.precision}

    def assemble(self, weights: bool, dtype: torch.dtype, attention: str | None = None) -> Any:
        """The stock model with its adapters and head. Without `weights` it may be random."""
        task, lora = self.task, self.task.lora
        empty = torch.get_default_device().type == "meta"
        weights = (weights or self.pretrained) and not empty
        if self.quantized:
            model = self._quantized_base(dtype, attention)
        else:
            model = self.base.model(weights or bool(lora and not empty), dtype, attention)
            self._plan(model)
        if lora:
            assert self.adapter
            tuning.add_adapter(model, self.adapter, lora.pissa)
            if weights and lora.adapter:
                saved = self._saved or SavedAdapter(lora.adapter, self.quantized)
                tuning.load_adapter(model, saved.tensors, warn=self._is_new)
            elif weights and lora.pissa:
                tuning.start_pissa(model, str(lora.init))
        if self._is_new:
            self._new_tokens.require_trained(model)
        if task.stage == "rm":
            tuning.add_reward_head(model)
        return model

    def _plan(self, model: Any) -> None:
        """Grow the embeddings, freeze parts, and choose the adapters' layers."""
        if self._saved:
            self._rows = self._saved.vocab_size(model)
        before = len(model.get_input_embeddings().weight)
        new_rows = self._new_tokens.add_rows(model, self._rows)
        after = len(model.get_input_embeddings().weight)
        self._rows = None if after == before else after
        tuning.freeze_parts(model, self.task.freeze)
        if self.task.lora and not self.adapter:
            self.adapter = tuning.new_adapter(model, self.task.lora, new_rows)

    def _quantized_base(self, dtype: torch.dtype, attention: str | None) -> Any:
        """What is trained is chosen on a model without weights, so that it can be left whole."""
        if torch.get_default_device().type == "meta":
            raise InputError(
                "runtime.parallel.meta_init: each rank must read a quantised base. Turn it off."
            )
        with torch.device("meta"):
            outline = self.base.model(False, dtype, attention)
            self._plan(outline)
        quantize = self.task.model.quantize
        trained = (self.adapter or {}).get("modules_to_save") or ()
        model = load_quantized(self.base, quantize, outline, trained, dtype, attention)
        self._new_tokens.add_rows(model, self._rows)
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
        if self.quantized and sharded and torch.__version__ < "2.13":
            raise InputError(
                "runtime.parallel: to shard a quantised base, install torch 2.13 or later"
            )
        frozen = task.lora or (self.pretrained and self.stored_dtype == torch.bfloat16)
        held = precision if task.model.dtype == "auto" and frozen else task.model.dtype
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
        """The tensors that are not saved: aliases of tied weights, and the base under LoRA."""
        if self.pretrained:
            return [name for name in model.state_dict() if not name.startswith(tuning.REWARD_HEAD)]
        every = dict(model.named_parameters(remove_duplicate=False))
        borrowed = every.keys() - dict(model.named_parameters()).keys()
        if self.task.lora:
            borrowed |= {name for name in model.state_dict() if not tuning.is_added(name)}
        return borrowed

    def answer(
        self, prompts: Sequence[Example], media: Media, decodings: Iterable[Decoding]
    ) -> list[str]:
        tokenizer, stops = self.base.tokenizer, self.encoder.stops()
        answers = [
            Generation(decoding, tokenizer, stops, prompt=prompt.ids.tolist())
            for prompt, decoding in zip(prompts, decodings, strict=False)
        ]
        self.runner.generate(prompts, media, answers)
        return [answer.text() for answer in answers]

    def rewards(self, examples: Sequence[Example], media: Media) -> torch.Tensor:
        head = getattr(self.runner.model, tuning.REWARD_HEAD)
        return head(self.runner.last_states(examples, media).float())[:, 0].float()
