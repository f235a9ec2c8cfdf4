"""Features from several depths of a backbone, read during its one pass."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from modelyard.vision.backbones import backbone as backbones
from modelyard.vision.backbones import own
from modelyard.vision.spec import Layer

_DEPTHS = 4


@torch.no_grad()
def choose(backbone: nn.Module, size: int) -> list[Layer]:
    """Blocks spread over a transformer's depth, or the stages before a convolutional net's last."""
    if not (names := block_names(backbone)):
        return []
    if len(names) > _DEPTHS + 2:
        names = [names[len(names) * (n + 1) // _DEPTHS - 1] for n in range(_DEPTHS)]
    names, shapes = names[-_DEPTHS:], dict[str, torch.Size]()

    def measure(name: str, output: Any) -> None:
        # The backbone's own output is already the mean of its last feature map.
        dimensions = (3,) if name == names[-1] else (3, 4)
        if isinstance(output, Tensor) and output.ndim in dimensions and len(output) == 1:
            shapes[name] = _mean(output).shape

    _run(backbone.eval(), names, torch.zeros(1, 3, size, size), measure)
    return [{"module": name, "width": shapes[name][1]} for name in names if name in shapes]


def read(backbone: nn.Module, layers: Sequence[Layer], pixels: Tensor) -> Tensor:
    """The backbone's output, followed by the mean over the image of each layer's."""
    if not layers:
        return backbone(pixels)
    names, means = [layer["module"] for layer in layers], dict[str, Tensor]()
    pooled = _run(backbone, names, pixels, lambda name, output: means.update({name: _mean(output)}))
    return torch.cat([pooled.float(), *(means[name] for name in names)], 1)


def block_names(backbone: nn.Module) -> list[str]:
    """A transformer's blocks, or a convolutional net's stages."""
    if isinstance(backbone, own.OwnBackbone):  # whose tensors may have any layout
        return []
    modules = dict(backbone.named_modules())
    if isinstance(described := getattr(backbone, "feature_info", None), list):
        names = dict.fromkeys(each["module"] for each in described)
        return [name for name in names if name and name in modules]
    prefix = backbones.block_list(backbone)
    return [f"{prefix}.{name}" for name, _ in modules[prefix].named_children()] if prefix else []


def _run(backbone: nn.Module, names: Sequence[str], pixels: Tensor, take: Any) -> Tensor:
    """Run the backbone, and call `take` with the name and the output of each named module."""
    thread = get_ident()

    def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if get_ident() == thread:  # Another thread may be predicting with the same model.
            take(name, output[0] if isinstance(output, tuple) else output)

    with ExitStack() as hooks:
        for name in names:
            module = backbone.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        return backbone(pixels)


def _mean(hidden: Tensor) -> Tensor:
    if hidden.ndim == 4:  # Inputs are square, which tells NCHW from NHWC.
        return hidden.float().mean((2, 3) if hidden.shape[2] == hidden.shape[3] else (1, 2))
    patches = math.isqrt(hidden.shape[1]) ** 2  # Class and register tokens come before them.
    # A few tokens are far longer than the rest, and would otherwise decide the mean.
    return layer_norm(hidden, hidden.shape[-1:])[:, -patches:].float().mean(1)
