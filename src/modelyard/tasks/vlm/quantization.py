"""A frozen base whose linear layers are held in 4 or 8 bits, by bitsandbytes."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.console import log
from modelyard.errors import InputError
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.tasks.vlm.model_config import QuantizeConfig
from modelyard.tasks.vlm.parts import ModelParts
from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers
from modelyard.tasks.vlm.tuning import lies_in

_PURPOSE = "A quantised base"


class _Unpacking(torch.autograd.Function):
    """A linear layer that unpacks its weight in each pass, and keeps only the packed one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: "QuantizedLinear") -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return functional.linear(x, layer.unpack(packed, x.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy @ ctx.layer.unpack(*ctx.saved_tensors, dy.dtype), None, None


class QuantizedLinear(nn.Linear):
    """Takes over the tensors of a bitsandbytes layer, and computes alike in every mode.

    In eval mode, bitsandbytes' own layers differ. On some CPUs the 4-bit one repacks its weight,
    after which no gradient passes through it. The 8-bit one also quantises its input, so that a
    record's result depends on its batch. To peft, this is a plain linear layer.
    """

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = source.in_features, source.out_features
        self.bias, self._dtype = source.bias, dtype
        packed = source.weight.data
        if state := getattr(source.weight, "quant_state", None):
            packed = packed.view(torch.uint8)  # FSDP would cast bytes that are stored as floats
            self._format = {"blocksize": state.blocksize, "quant_type": state.quant_type}
            scales = {"scales": state.absmax}
            if outer := state.state2:
                self._outer_size = outer.blocksize
                scales |= {"outer_scales": outer.absmax, "code": outer.code, "offset": state.offset}
        else:
            scales = {"scales": source.weight.SCB[:, None] / 127}
        self.packed = nn.Parameter(packed, requires_grad=False)
        for name, tensor in scales.items():
            self.register_buffer(name, tensor, persistent=False)

    def unpack(self: Any, packed: Tensor, dtype: torch.dtype) -> Tensor:
        if packed.dtype == torch.int8:
            return packed.to(dtype).mul_(self.scales)
        kernels, scales = import_bitsandbytes(_PURPOSE).functional, self.scales
        if scales.dtype == torch.uint8:
            outer = {"absmax": self.outer_scales, "code": self.code, "blocksize": self._outer_size}
            scales = kernels.dequantize_blockwise(scales, **outer).add_(self.offset)
        shape = torch.Size([self.out_features, self.in_features])
        state = kernels.QuantState(scales, shape, dtype=dtype, **self._format)
        return kernels.dequantize_4bit(packed, state)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.unpack(self.packed, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _Unpacking.apply(input, self.packed, self)

    def unpacked(self) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight), self.bias
        return layer


def is_stored_quantized(base: PretrainedModel) -> bool:
    """Whether the base's files are quantised. Kinds that cannot be trained through are refused."""
    stored = getattr(base.config, "quantization_config", None)
    if not (stored := stored or getattr(base.text, "quantization_config", None)):
        return False
    unnamed = "bitsandbytes" if stored.keys() & {"load_in_4bit", "load_in_8bit"} else "unknown"
    if (method := stored.get("quant_method", unnamed)) != "bitsandbytes":
        raise InputError(
            f"task.model: {base.name} is quantised with {method}, and only bitsandbytes is "
            "supported. Name the model that it was made from, and set task.model.quantize=4."
        )
    return True


def load(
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
    bnb, parts = import_bitsandbytes(_PURPOSE), ModelParts(outline)
    whole = [
        name
        for name, module in outline.named_modules()
        if isinstance(module, nn.Linear | transformers.Conv1D)
        if parts.of(name) != "language" or name == parts.head or lies_in(name, trained)
    ]
    options = {"device_map": "cpu"}  # The engine moves or shards the model.
    if quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=quantize.bits == 4,
            load_in_8bit=quantize.bits == 8,
            bnb_4bit_quant_type=quantize.type,
            bnb_4bit_use_double_quant=quantize.double,
            llm_int8_skip_modules=whole,
        )
    model = base.model(True, dtype, attention, **options)
    model.hf_quantizer.remove_quantization_config(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            layer = QuantizedLinear(module, dtype)
            model.set_submodule(name, layer.unpacked() if name in whole else layer)
    return model


def weight_count(parameter: Tensor) -> int:
    """A packed byte holds two 4-bit weights."""
    return parameter.numel() * (2 if parameter.dtype == torch.uint8 else 1)


def unpack(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantizedLinear):
            model.set_submodule(name, module.unpacked())


def warn_of_experts(outline: nn.Module) -> None:
    sizes = {name: each.numel() for name, each in outline.named_parameters() if each.ndim == 3}
    if fused := sum(size for name, size in sizes.items() if "experts" in name):
        share = fused / sum(each.numel() for each in outline.parameters())
        log.warning(
            f"task.model.quantize: {share:.0%} of this model's weights are fused experts, which "
            "bitsandbytes does not quantise. They take as much memory as before."
        )
