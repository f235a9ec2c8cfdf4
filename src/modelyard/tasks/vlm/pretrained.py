"""The pretrained model that a run starts from: its files, its processor and its weights."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from modelyard import hub
from modelyard.config.trust import is_trusted
from modelyard.errors import InputError, import_extra
from modelyard.tasks.vlm.model_config import VlmModelConfig

transformers: Any = import_extra("transformers", "vlm", "The task vlm")

_HEARING = ("qwen2_audio", "qwen3_asr", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")
_OMNI = ("qwen2_5_omni", "qwen3_omni_moe")
_SPEAKERS = "spk_dict.pt"  # Qwen2.5-Omni does not load without it.


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    with hub.explained(key, name), hub.loading("vlm", "The task vlm"):
        yield


def _settings(name: str, revision: str | None, needed: str) -> Path:
    folder = hub.fetch(name, [needed], [*hub.SETTINGS, "*.py"], revision=revision)
    if not (folder / needed).is_file():
        raise FileNotFoundError(f"there is no {needed} in it")
    return folder


def _refuse_speech(name: str, stored: dict[str, Any]) -> None:
    """By the config's file, since transformers has no class for many such models."""
    kind = str(stored.get("model_type"))
    auto = import_module("transformers.models.auto.modeling_auto")
    speaking = {
        *auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
        *auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES,
    }
    if (kind in speaking or "tts" in kind) and kind not in _OMNI:
        raise InputError(
            f"task.model: {name} ({kind}) makes sound, and speech synthesis is not supported."
        )


class PretrainedModel:
    """A pretrained model's config and processor. Only `model` reads its weights."""

    def __init__(self, model: VlmModelConfig) -> None:
        self.name = model.name
        self._trust = {"trust_remote_code": is_trusted()}
        local = Path(model.name).is_absolute()
        if local and model.revision:
            raise InputError(f"task.model.revision is for the hub, and {model.name} is a folder")
        with loading("task.model", model.name):
            folder = _settings(model.name, model.revision, "config.json")
            _refuse_speech(model.name, json.loads((folder / "config.json").read_bytes()))
            self.config = transformers.AutoConfig.from_pretrained(folder, **self._trust)
        self.revision = None if local else folder.name
        self.wrapper = self.config if self.config.model_type in _OMNI else None
        """An Omni model's whole config. Only its thinker, which writes text, is loaded."""
        if self.wrapper:
            self.config = self.wrapper.thinker_config
            if quantised := getattr(self.wrapper, "quantization_config", None):
                self.config.quantization_config = quantised
        self.text = self.config.get_text_config()
        self.has_vision = getattr(self.config, "vision_config", None) is not None
        self.has_audio = self.config.model_type in _HEARING
        self.multimodal = self.has_vision or self.has_audio
        self.tiled = self.config.model_type in ("idefics3", "smolvlm")
        self._refuse_unsupported()
        with loading("task.model", model.processor or model.name):
            if model.processor:
                folder = _settings(model.processor, None, "tokenizer_config.json")
            kind = transformers.AutoProcessor if self.multimodal else transformers.AutoTokenizer
            self.processor = kind.from_pretrained(folder, **self._trust)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self._configure(model.processor_options)

    def _refuse_unsupported(self) -> None:
        config, kind = self.config, type(self.config)
        named = f"task.model: {self.name} ({config.model_type})"
        masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", False)):
            raise InputError(f"task.model: {self.name} has an encoder; give a causal model")
        if config.model_type == "qwen3_asr" and hasattr(config, "thinker_config"):
            raise InputError(
                f"{named} is saved for Qwen's own package. Name the copy that is converted for "
                "transformers, whose name ends in -hf."
            )
        if getattr(config, "auto_map", None):
            return
        hears = getattr(config, "audio_config", None) is not None
        if hears and not self.multimodal:
            raise InputError(f"{named} reads audio, as only {', '.join(_HEARING)} may here.")
        if kind not in self._auto_class()._model_mapping:
            raise InputError(
                f"{named} cannot be trained here: transformers has no class for it that writes "
                "text from a conversation."
            )

    def _configure(self, options: dict[str, Any]) -> None:
        images = getattr(self.processor, "image_processor", None)
        if self.has_vision and images is None:
            raise InputError(f"{self.name} has no image processor. Set task.model.processor.")
        if self.has_audio and not hasattr(self.processor, "feature_extractor"):
            raise InputError(f"{self.name} has no audio processor. Set task.model.processor.")
        for key, value in options.items():
            if not hasattr(images, key):
                known = ", ".join(images.to_dict()) if images else "none, as it reads no images"
                raise InputError(f"task.model.processor_options: {key} is unknown. It has {known}.")
            old = getattr(images, key)
            sized = isinstance(value, dict) and old is not None
            setattr(images, key, type(old)(**value) if sized else value)
            # Some processors pass defaults of their own, which would override the setting.
            if key in (defaults := getattr(self.processor, "images_kwargs", None) or {}):
                self.processor.images_kwargs = {**defaults, key: value}
        if images and "max_image_size" in options and self.tiled:
            # The processor stores its tokens for each tile, and does not derive them from the size.
            patches = images.max_image_size["longest_edge"] // self.config.vision_config.patch_size
            self.processor.image_seq_len = (patches // self.config.scale_factor) ** 2

    def _auto_class(self) -> Any:
        remote = getattr(self.config, "auto_map", {})
        if self.has_vision and "AutoModelForCausalLM" not in remote:
            return transformers.AutoModelForImageTextToText
        if self.has_audio:
            return transformers.AutoModelForMultimodalLM
        return transformers.AutoModelForCausalLM

    def takes_flash(self) -> bool | None:
        """Whether the model runs on FlashAttention 2. None if its class is not transformers' own.

        For a model that lists other kernels, transformers would fetch one of those from the hub.
        """
        if (kind := self._auto_class()._model_mapping.get(type(self.config), None)) is None:
            return None
        listed = getattr(kind, "_compatible_flash_implementations", None)
        return kind._supports_flash_attn and (listed is None or "flash_attention_2" in listed)

    def model(
        self, weights: bool, dtype: torch.dtype, attention: str | None, **options: Any
    ) -> Any:
        """The model, with its published weights or random ones. `options` go to transformers."""
        options |= {"dtype": dtype, "attn_implementation": attention, **self._trust}
        config = type(self.config).from_dict(self.config.to_dict())  # A model modifies its config.
        with loading("task.model", self.name):
            if weights:
                options |= {"revision": self.revision, "config": config, "use_safetensors": True}
                model = hub.load(self._auto_class(), self.name, part=bool(self.wrapper), **options)
            else:
                model = self._auto_class().from_config(config, **options)
        if self.tiled:
            model.model.image_seq_len = self.processor.image_seq_len
        for parameter in model.parameters():
            # Mapped from a file, a tensor may be unaligned, and kernels then round differently.
            if weights and parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()
        return model

    def save(self, model: Any, folder: Path) -> None:
        """Write a whole model. A thinker goes back beside the published parts that speak."""
        if not self.wrapper:
            model.save_pretrained(folder)
            return
        with loading("task.model", self.name):
            source = hub.fetch(self.name, [], ["*.safetensors", _SPEAKERS], revision=self.revision)
            config = type(self.wrapper).from_dict(self.wrapper.to_dict())
            vars(config).pop("quantization_config", None)
            with torch.device("meta"):
                whole = transformers.AutoModelForMultimodalLM.from_config(config)
        whole.thinker, whole.config.thinker_config = model, model.config
        whole.generation_config = model.generation_config
        tensors = model.state_dict(prefix="thinker.")
        for file in sorted(source.glob("*.safetensors")):
            with safe_open(file, "pt") as stored:
                others = [name for name in stored.keys() if not name.startswith("thinker.")]  # noqa: SIM118
                tensors |= {name: stored.get_tensor(name) for name in others}
        whole.save_pretrained(folder, state_dict=tensors)
        if (source / _SPEAKERS).is_file():
            shutil.copyfile(source / _SPEAKERS, folder / _SPEAKERS)
