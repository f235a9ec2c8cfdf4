"""Frozen linear layers that keep their weights packed, and unpack them for each pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modelyard.optim.bitsandbytes import import_bitsandbytes


class _Unpacking(torch.autograd.Function):
    """A linear layer that keeps only its packed weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: "QuantizedLinear") -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return functional.linear(x, layer.unpack(packed, x.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy @ ctx.layer.unpack(*ctx.saved_tensors, dy.dtype), None, None


class QuantizedLinear(nn.Linear):
    """Takes over a loaded layer's tensors, and computes alike in training and in evaluation.

    In eval mode, bitsandbytes' own layers differ. On some CPUs the 4-bit one repacks its weight,
    after which no gradient passes through it. The 8-bit one also quantises its input, so that a
    record's result depends on its batch. To peft, this is a plain linear layer.
    """

    def __init__(self, source: Any, dtype: torch.dtype, packed: Tensor, **scales: Tensor) -> None:
        """`packed` is int8, or uint8 with two weights in a byte."""
        nn.Module.__init__(self)
        self.in_features, self.out_features = source.in_features, source.out_features
        self.bias, self._dtype = source.bias, dtype
        self.packed = nn.Parameter(packed, requires_grad=False)
        for name, tensor in scales.items():
            self.register_buffer(name, tensor, persistent=False)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.unpack(self.packed, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        return _Unpacking.apply(input, self.packed, self)

    def unpacked(self) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight), self.bias
        return layer


class FourBitLinear(QuantizedLinear):
    """bitsandbytes' NF4 or FP4, with a scale for each block, which may be quantised in turn."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        state = source.weight.quant_state
        scales = {"scales": state.absmax}
        if outer := state.state2:
            scales |= {"outer_scales": outer.absmax, "code": outer.code, "offset": state.offset}
        # Bytes may be stored as floats, which FSDP would cast.
        super().__init__(source, dtype, source.weight.data.view(torch.uint8), **scales)
        self._format = {"blocksize": state.blocksize, "quant_type": state.quant_type}
        self._outer_size = outer and outer.blocksize

    def unpack(self: Any, packed: Tensor, dtype: torch.dtype) -> Tensor:
        kernels, scales = import_bitsandbytes("A quantised base").functional, self.scales
        if self._outer_size:
            outer = {"absmax": self.outer_scales, "code": self.code, "blocksize": self._outer_size}
            scales = kernels.dequantize_blockwise(scales, **outer).add_(self.offset)
        shape = torch.Size([self.out_features, self.in_features])
        state = kernels.QuantState(scales, shape, dtype=dtype, **self._format)
        return kernels.dequantize_4bit(packed, state)


class EightBitLinear(QuantizedLinear):
    """bitsandbytes' int8, with a scale for each row."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        super().__init__(source, dtype, source.weight.data, scales=source.weight.SCB[:, None] / 127)

    def unpack(self: Any, packed: Tensor, dtype: torch.dtype) -> Tensor:
        return packed.to(dtype).mul_(self.scales)


def weight_count(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.dtype == torch.uint8 else 1)


def unpack_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantizedLinear):
            model.set_submodule(name, module.unpacked())
