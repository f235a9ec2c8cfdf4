"""Model Garden's TensorFlow checkpoints as the weights of its networks here.

A checkpoint numbers its layers and does not name them. So its norms, its layers with a bias and
those without are each matched with ours in their order.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from modelyard.errors import InputError
from modelyard.vision.backbones import garden
from modelyard.vision.backbones.tf_checkpoint import Entry, TfCheckpoint
from modelyard.vision.spec import BackboneSpec

_NAMES = {
    **dict.fromkeys(["kernel", "depthwise_kernel", "gamma"], "weight"),
    **dict.fromkeys(["bias", "beta"], "bias"),
    **{"moving_mean": "running_mean", "moving_variance": "running_var"},
}
# It does not match an optimiser's slots, whose names go on after the weight's.
_WEIGHT = re.compile(rf"(.*layer_with_weights-.*)/({'|'.join(_NAMES)})/\.ATTRIBUTES/VARIABLE_VALUE")

Layer = dict[str, Entry]
"""A layer's tensors in the checkpoint, by torch's names."""
T = TypeVar("T", bound=Collection[str])


def read(checkpoint: TfCheckpoint, spec: BackboneSpec) -> dict[str, Tensor]:
    """The tensors of `backbone`, and those of `head` if the checkpoint has one."""
    source, architecture = f"init_from: {checkpoint.index}", spec["architecture"]
    layers = _layers(checkpoint)
    if not layers or spec["library"] != "garden":
        raise InputError(
            f"{source} is a TensorFlow checkpoint. It must be one of Model Garden's networks, and "
            "task.model the same, such as {name: garden/resnet50, pretrained: false}."
        )
    if not any("running_mean" in layer for layer in layers.values()):
        raise InputError(
            f"{source} does not say which layer each weight belongs to, as in the SavedModels of "
            "Garden's experiments. Name a checkpoint, such as the folder checkpoint of an export."
        )
    variant = "vision" if any(name.endswith("/_conv1") for name in layers) else "legacy"
    if variant != spec["options"].get("variant", "legacy"):
        raise InputError(
            f"{source} holds a network of Garden's {variant} variant, and task.model is of the "
            f"other. If that network is {architecture}, add: task.model.options.variant={variant}"
        )
    with torch.device("meta"):
        backbone = garden.build(architecture, spec["options"])
    ours = {
        f"backbone.{name}": module.state_dict()
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
    }
    if outputs := head_size(checkpoint):
        width: Any = backbone.head_hidden_size
        ours["head"] = nn.Linear(width, outputs, device="meta").state_dict()
    tensors = {}
    try:
        for (name, own), (_, theirs) in zip(_by_kind(ours), _by_kind(layers), strict=True):
            for key, like in own.items():
                counter = key == "num_batches_tracked"
                value = torch.tensor(0) if counter else _converted(theirs[key].read(), like.shape)
                tensors[f"{name}.{key}"] = value
    except (KeyError, ValueError):
        raise InputError(
            f"{source} holds another network than {garden.PREFIX}{architecture}. Set task.model "
            "and its options to those that it was trained with."
        ) from None
    return tensors


def card(checkpoint: TfCheckpoint | None, classes: Iterable[Collection[str]]) -> dict[str, Any]:
    """A checkpoint names no classes, so its head goes to the first list with as many."""
    count = head_size(checkpoint) if checkpoint else 0
    return {"classes": next((list(each) for each in classes if len(each) == count), [])}


def head_size(checkpoint: TfCheckpoint) -> int:
    """The outputs of its last layer if that is a dense one, or else 0."""
    last = [{}, *_layers(checkpoint).values()][-1].get("weight")
    return last.shape[1] if last and len(last.shape) == 2 else 0


def _layers(checkpoint: TfCheckpoint) -> dict[str, Layer]:
    """The layers from input to output."""
    layers: dict[str, Layer] = defaultdict(dict)
    for key, entry in checkpoint.entries.items():
        if found := _WEIGHT.fullmatch(key):
            layers[found[1]][_NAMES[found[2]]] = entry

    def place(name: str) -> tuple[Any, ...]:
        block = name.rpartition("/")[0]
        in_shortcut = f"{block}/_shortcut" in layers or f"{block}/_shortcut1" in layers
        comes_last = name.endswith("_se_expand") or (in_shortcut and name.endswith("_norm0"))
        numbers = [*map(int, re.findall(r"weights-(\d+)", name))]
        # Garden's trainer saves the backbone beside the model, which then holds only the head.
        return not name.startswith("backbone/"), numbers, comes_last, name

    return {name: layers[name] for name in sorted(layers, key=place)}


def _by_kind(layers: dict[str, T]) -> Iterable[tuple[str, T]]:
    return sorted(layers.items(), key=lambda item: ("running_mean" in item[1], "bias" in item[1]))


def _converted(value: np.ndarray, shape: torch.Size) -> Tensor:
    """Keras' kernels end with the input and output channels, and torch's begin with them."""
    if len(shape) == 4 and (value.ndim == 2 or value.shape[3] == 1):  # VGG's dense, or depthwise
        value = value.reshape(*shape[2:], shape[1], shape[0])
    value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
    if value.shape != shape:
        raise ValueError("another shape")
    return torch.from_numpy(value.copy())
