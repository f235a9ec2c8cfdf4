"""Loads a base in 4 or 8 bits: quantised here by bitsandbytes, or stored so."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from modelyard.console import log
from modelyard.errors import InputError
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.tasks.vlm.model_config import QuantizeConfig
from modelyard.tasks.vlm.parts import ModelParts
from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers
from modelyard.tasks.vlm.quantization import grouped
from modelyard.tasks.vlm.quantization.layers import EightBitLinear, FourBitLinear, QuantizedLinear
from modelyard.tasks.vlm.tuning import lies_in

_GROUPED = ("gptq", "awq")


def _stored(base: PretrainedModel) -> dict[str, Any]:
    """How the base's files are quantised. It is empty if they are not."""
    configs = (getattr(each, "quantization_config", None) for each in (base.config, base.text))
    if not (stored := next(filter(None, configs), None)):
        return {}
    unnamed = "bitsandbytes" if stored.keys() & {"load_in_4bit", "load_in_8bit"} else "unknown"
    return {"quant_method": unnamed, **stored}


def is_quantized(base: PretrainedModel, quantize: QuantizeConfig | None) -> bool:
    """Whether the base is held quantised. What cannot be trained through is refused."""
    if not (stored := _stored(base)) and not quantize:
        return False
    method = stored.get("quant_method", "bitsandbytes")
    obstacle = grouped.obstacle(stored, base) if method in _GROUPED else None
    if obstacle or method not in ("bitsandbytes", *_GROUPED):
        kind = f"{method} {obstacle}" if obstacle else method
        raise InputError(
            f"task.model: {base.name} is quantised with {kind}, which is not supported. Name the "
            "model that it was made from, and set task.model.quantize=4."
        )
    if stored and quantize:
        raise InputError(f"task.model.quantize: {base.name} is quantised already. Leave it out.")
    if method == "bitsandbytes":
        import_bitsandbytes("A quantised base")
    return True


def load_quantized(
    base: PretrainedModel,
    quantize: QuantizeConfig | None,
    outline: Any,
    trained: Collection[str],
    dtype: torch.dtype,
    attention: str | None,
) -> Any:
    """The base, with the language model's linear layers packed, except the head and `trained`.

    `outline` is the model without weights. `quantize` is None if the files are quantised already.
    """
    stored, parts = _stored(base), ModelParts(outline)
    whole = [
        name
        for name, module in outline.named_modules()
        if isinstance(module, nn.Linear | transformers.Conv1D)
        if parts.of(name) != "language" or name == parts.head or lies_in(name, trained)
    ]
    options = {"device_map": "cpu"}  # The engine moves or shards the model.
    if quantize:
        _warn_of_experts(outline)
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=quantize.bits == 4,
            load_in_8bit=quantize.bits == 8,
            bnb_4bit_quant_type=quantize.type,
            bnb_4bit_use_double_quant=quantize.double,
            llm_int8_skip_modules=whole,
        )
    source = grouped.readable(base) if stored.get("quant_method") in _GROUPED else base
    model = source.model(True, dtype, attention, **options)
    model.hf_quantizer.remove_quantization_config(model)
    vars(model).pop("_weight_conversions", None)  # transformers 5.17 would try to undo them to save
    for name in [name for name, _ in model.named_modules()]:
        if layer := _taken_over(model.get_submodule(name), dtype, stored):
            model.set_submodule(name, layer.unpacked() if name in whole else layer)
    return model


def _taken_over(module: Any, dtype: torch.dtype, stored: dict[str, Any]) -> QuantizedLinear | None:
    if isinstance(module, grouped.StoredLayer):
        return grouped.GroupedLinear(module, dtype, stored)
    kind = {"Linear4bit": FourBitLinear, "Linear8bitLt": EightBitLinear}.get(type(module).__name__)
    return kind(module, dtype) if kind else None


def _warn_of_experts(outline: nn.Module) -> None:
    sizes = {name: each.numel() for name, each in outline.named_parameters() if each.ndim == 3}
    if fused := sum(size for name, size in sizes.items() if "experts" in name):
        share = fused / sum(each.numel() for each in outline.parameters())
        log.warning(
            f"task.model.quantize: {share:.0%} of this model's weights are fused experts, which "
            "bitsandbytes does not quantise. They take as much memory as before."
        )
