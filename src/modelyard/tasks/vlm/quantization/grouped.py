"""Reads GPTQ and AWQ checkpoints: integers, with a scale and a zero for each group of inputs.

transformers would load them through gptqmodel, whose layers are made for inference. They repack
their weights for one device, and change with the mode.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import quantizers
from transformers.utils.quantization_config import QuantizationConfigMixin

from modelyard.tasks.vlm.parts import ModelParts, within
from modelyard.tasks.vlm.pretrained import PretrainedModel
from modelyard.tasks.vlm.quantization.layers import QuantizedLinear

_NAME = "modelyard_grouped"
_TENSORS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_READABLE = {"gptq 4", "gptq 8", "gptq_v2 4", "gptq_v2 8", "gemm 4"}


def _layout(stored: Mapping[str, Any]) -> str:
    if stored["quant_method"] == "gptq":
        return str(stored.get("checkpoint_format") or stored.get("format") or "gptq").lower()
    return str(stored.get("version") or stored.get("format") or "gemm").lower()


def obstacle(stored: Mapping[str, Any], base: PretrainedModel) -> str | None:
    """What keeps a checkpoint with this `quantization_config` from being read."""
    if f"{_layout(stored)} {stored.get('bits', 4)}" not in _READABLE:
        return f"in {stored.get('bits', 4)} bits and the format {_layout(stored)}"
    if getattr(base.text, "num_experts_per_tok", None):
        return "and has experts"
    if stored.get("pack_dtype", "int32") != "int32":
        return f"packed in {stored['pack_dtype']}"
    special = [key for key in ("lm_head", "dynamic", "rotation", "adapter") if stored.get(key)]
    return f"and its option {special[0]}" if special else None


class StoredLayer(nn.Module):
    """Receives a layer's tensors as they are in the files."""

    def __init__(self, layer: nn.Linear, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = layer.bias
        for name, shape in shapes.items():
            dtype = torch.float32 if name == "scales" else torch.int32
            self.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))


@quantizers.register_quantization_config(_NAME)
class _Config(QuantizationConfigMixin):
    def __init__(self, quant_method: Any) -> None:
        self.quant_method = quant_method


@quantizers.register_quantizer(_NAME)
class _Reader(quantizers.HfQuantizer):
    """Has transformers load each of the decoder's layers that has a `qweight` as it is stored."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        shapes: dict[str, list[int]] = {}
        for path in options["checkpoint_files"]:
            with safe_open(path, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        stored = [name.removesuffix("qweight") for name in shapes if name.endswith(".qweight")]
        decoder = ModelParts(model).decoder
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear) and within(name, decoder):
                end = f"{name.removeprefix(str(decoder))}."  # The files may have an older prefix.
                if source := next((each for each in stored if each.endswith(end)), None):
                    own = {key: shapes[source + key] for key in _TENSORS if source + key in shapes}
                    model.set_submodule(name, StoredLayer(layer, own))


def readable(base: PretrainedModel) -> PretrainedModel:
    """A copy whose model has a `StoredLayer` for each quantised layer."""
    base = copy.copy(base)
    base.config = copy.deepcopy(base.config)
    base.config.quantization_config = {"quant_method": _NAME}
    return base


def _split(words: Tensor, bits: int) -> Tensor:
    """Each int32 as its 4-bit or 8-bit numbers, lowest first, on a further axis."""
    parts = [(words >> shift & 2**bits - 1).to(torch.uint8) for shift in range(0, 32, bits)]
    return torch.stack(parts, -1)


class GroupedLinear(QuantizedLinear):
    """A weight is (integer - zero) * scale. `groups` gives each input's zero and scale."""

    def __init__(self, source: Any, dtype: torch.dtype, stored: Mapping[str, Any]) -> None:
        bits, layout, zeros = stored.get("bits", 4), _layout(stored), source.qzeros
        if layout == "gemm":
            codes, zeros = (
                _split(each, bits)[..., _AWQ_ORDER].flatten(1).T for each in (source.qweight, zeros)
            )
        else:
            if layout == "gptq":  # The first version stores each zero less one.
                zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
            codes, zeros = (_split(each, bits).flatten(1) for each in (source.qweight.T, zeros))
            zeros = zeros.T
        if bits == 4:
            packed = codes[:, ::2] | codes[:, 1::2] << 4
        else:
            packed, zeros = ((each ^ 128).view(torch.int8) for each in (codes, zeros))
        size = stored.get("group_size", 128)
        in_order = torch.arange(source.in_features) // (size if size > 0 else source.in_features)
        groups = getattr(source, "g_idx", in_order)
        scales = {"scales": source.scales.T, "zeros": zeros, "groups": groups}
        scales = {name: each.contiguous() for name, each in scales.items()}
        super().__init__(source, dtype, packed.contiguous(), **scales)

    def unpack(self: Any, packed: Tensor, dtype: torch.dtype) -> Tensor:
        if packed.dtype == torch.uint8:
            packed = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        zeros, scales = (each.index_select(1, self.groups) for each in (self.zeros, self.scales))
        return packed.to(dtype).sub_(zeros).mul_(scales)
