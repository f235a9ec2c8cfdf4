"""Heat maps: which places in an image speak for the class that the model chose."""

import math
from threading import get_ident
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from modelyard.errors import InputError
from modelyard.vision.backbones import readout
from modelyard.vision.trunk import Trunk

_COLOURS = np.array([(0, 0, 0), (220, 30, 30), (255, 230, 0)])
"""From no evidence to the most."""


def layer_of(model: Trunk, size: int) -> nn.Module | None:
    """The last feature map, or else the patch tokens as the last block's attention sees them.

    Not that block's input itself: under a LayerNorm, gradient times activation sums to zero.
    """
    if not (names := readout.block_names(model.backbone)):
        return None
    last = model.backbone.get_submodule(names[-1])
    with torch.no_grad():
        blank = model.scale.new_zeros(1, 3, size, size)
        hidden, _ = _watched(model, last, blank)
    if hidden is None or hidden.ndim not in (3, 4):
        return None
    norms = (each for each in last.modules() if isinstance(each, nn.LayerNorm | nn.RMSNorm))
    return next(norms, last) if hidden.ndim == 3 else last


def require_layer(model: Trunk, size: int) -> nn.Module:
    if (layer := layer_of(model, size)) is None:
        raise InputError("--explain finds no layer in this backbone whose outputs have places.")
    return layer


@torch.inference_mode(False)
def heat_maps(model: Trunk, layer: nn.Module, head: str, images: Tensor) -> Tensor:
    """For uint8 NHWC images, a grid each that runs from 0 to 1.

    It is the layer's output times the gradient of the chosen class's log odds. For a linear head
    on the mean of a feature map, that is the head's row applied at each position.
    """
    with torch.no_grad():
        hidden, features = _watched(model, layer, model.normalise(images.to(model.scale.device)))
    assert hidden is not None
    with torch.enable_grad():
        ranked = model.logits(features, head).sort(descending=True).values
        (gradient,) = torch.autograd.grad((ranked[:, 0] - ranked[:, 1:].logsumexp(1)).sum(), hidden)
    heat = _on_grid(hidden.detach() * gradient).relu().cpu()
    return heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-20)


def _watched(model: Trunk, layer: nn.Module, pixels: Tensor) -> tuple[Tensor | None, Tensor]:
    """Under no_grad: the layer's output, and the features, which have a graph from there on."""
    thread, seen = get_ident(), list[Tensor]()

    def watch(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        if get_ident() != thread or not isinstance(first, Tensor):
            return None
        torch.set_grad_enabled(True)  # until the caller's no_grad ends
        seen.append(first.detach().requires_grad_())
        copy = seen[-1].clone()  # which the next layer may change in place
        return (copy, *output[1:]) if isinstance(output, tuple) else copy

    with layer.register_forward_hook(watch):
        features = model.features(pixels)
    return (seen[-1] if seen else None), features


def _on_grid(values: Tensor) -> Tensor:
    """Sum over the channels of NCHW, NHWC or tokens."""
    if values.ndim == 4:
        return values.sum(1 if values.shape[2] == values.shape[3] else 3)
    side = math.isqrt(values.shape[1])  # Class and register tokens come first.
    return values[:, -(side**2) :].sum(2).unflatten(1, (side, side))


def overlay(image: Tensor, heat: Tensor) -> Image.Image:
    """The model's input in dim grey, glowing from red to yellow where the evidence is."""
    photo = Image.fromarray(image.numpy())
    level = np.asarray(Image.fromarray(heat.numpy()).resize(photo.size, Image.Resampling.BICUBIC))
    level = level.clip(0, 1) ** 0.7
    glow = np.stack([np.interp(level, (0, 0.5, 1), each) for each in _COLOURS.T], -1)
    return Image.blend(photo.convert("L").convert("RGB"), Image.fromarray(glow.astype("u1")), 0.55)
