"""Reads and writes adapters in peft's format."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from modelyard import hub
from modelyard.errors import InputError
from modelyard.runs.files import write_json
from modelyard.tasks.vlm.pretrained import loading
from modelyard.tasks.vlm.tuning import MERGE_FIRST, PISSA_START, embedding_layers

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TOKENIZER, _PREFIX = "tokenizer.json", "base_model.model."
_NOT_IN_FILES = re.compile(
    r"(?<=lora_magnitude_vector)\.default\.weight$|(\.modules_to_save)?\.default(?=\.|$)"
)


class SavedAdapter:
    """An adapter that peft saved, in a folder or on the Hub."""

    def __init__(self, name: str, quantized_base: bool) -> None:
        self.name = name
        with loading("task.lora.adapter", name):
            self._folder = hub.fetch(name, [_WEIGHTS], [ADAPTER_CONFIG, _WEIGHTS, _TOKENIZER])
            config = json.loads((self._folder / ADAPTER_CONFIG).read_bytes())
            self.config: dict[str, Any] = config | {"inference_mode": False}
        if (kind := config.get("peft_type")) not in ("LORA", "OFT"):
            raise InputError(f"task.lora.adapter: {name} is {kind}, not LoRA or OFT. {MERGE_FIRST}")
        # peft repeats these initialisations when it loads an adapter, and they change the base.
        init = str(config.get("init_lora_weights")).lower()
        if init.startswith("pissa_niter") or (quantized_base and init in ("pissa", "olora")):
            raise InputError(
                f"task.lora.adapter: {name} belongs to a base that {init} changed, which cannot be "
                "made again here. Save it as plain LoRA, with peft's "
                "path_initial_model_for_weight_conversion."
            )

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        with loading("task.lora.adapter", self.name):
            stored = load_file(self._folder / _WEIGHTS)
        return {name.removeprefix(_PREFIX): tensor for name, tensor in stored.items()}

    def added_tokens(self) -> list[dict[str, Any]]:
        """Those of the tokenizer beside it, if it trains more than linear layers' adapters."""
        more = self.config.get("modules_to_save") or self.config.get("trainable_token_indices")
        if not more or not (self._folder / _TOKENIZER).is_file():
            return []
        with loading("task.lora.adapter", self.name):
            return json.loads((self._folder / _TOKENIZER).read_bytes())["added_tokens"]

    def vocab_size(self, model: Any) -> int | None:
        """The rows of its embeddings or head, if it holds either."""
        names = (f"{layer}.weight" for layer in embedding_layers(model))
        return next((len(self.tensors[name]) for name in names if name in self.tensors), None)


def write_adapter(
    folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> None:
    """PiSSA's two adapters become one of twice the rank, which fits the original base."""
    config, tensors = dict(config), dict(tensors)
    if starts := [name for name in tensors if name.endswith(f".{PISSA_START}.weight")]:
        for name in starts:
            trained = name.removesuffix(f"{PISSA_START}.weight") + "default.weight"
            axis = 1 if ".lora_B." in name else 0
            tensors[trained] = torch.cat([tensors[trained], tensors.pop(name)], axis)
        config["r"] *= 2
        config["lora_alpha"] *= 2**0.5 if config.get("use_rslora") else 2
    write_json(folder / ADAPTER_CONFIG, config)
    renamed = {
        _PREFIX + _NOT_IN_FILES.sub("", name): each.to(dtype) if each.is_floating_point() else each
        for name, each in tensors.items()
    }
    save_file(renamed, folder / _WEIGHTS, {"format": "pt"})
