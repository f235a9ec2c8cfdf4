"""Model Garden's networks: timm's, with Keras' padding, initial weights and BatchNorm.

Garden builds ResNet and EfficientNet twice, in its legacy classifier and in `official/vision`. The
two variants differ a little in their layers, so weights of one do not fit the other.
"""

import math
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, Literal

import timm
from pydantic import Field, PositiveFloat, ValidationError
from timm.layers import DropPath, SEModule, get_act_layer, pad_same, variance_scaling_
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from modelyard.config.section import Section
from modelyard.errors import InputError, listing

PREFIX = "garden/"

# The resolution and the dropout of each variant.
_EFFICIENTNETS = {
    "b0": (224, 0.2),
    "b1": (240, 0.2),
    "b2": (260, 0.3),
    "b3": (300, 0.3),
    "b4": (380, 0.4),
    "b5": (456, 0.4),
    "b6": (528, 0.5),
    "b7": (600, 0.5),
    "b8": (672, 0.5),
    "l2": (800, 0.5),
}
# The blocks in each stage. From a depth of 50 they are bottlenecks.
_RESNETS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (3, 3, 3, 3),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    270: (4, 29, 53, 4),
    350: (4, 36, 72, 4),
    420: (4, 44, 87, 4),
}
_RESNET_RS = ("deep_stem", "pooled_shortcut", "stem_convolution")
_VISION_ONLY = ("variant", "se_ratio", *_RESNET_RS)
SIZES = {
    **{f"resnet{depth}": 224 for depth in _RESNETS},
    "vgg16": 224,
    **{f"efficientnet-{name}": size for name, (size, _) in _EFFICIENTNETS.items()},
}


class _Options(Section):
    """What `task.model.options` may set."""

    bn_momentum: float = Field(default=0.1, ge=0, le=1)
    bn_eps: PositiveFloat = 1e-5
    activation: str = "relu"
    drop_rate: float = Field(default=0, ge=0, lt=1)
    drop_path_rate: float = Field(default=0, ge=0, lt=1)
    variant: Literal["legacy", "vision"] = "legacy"
    se_ratio: float = Field(default=0, ge=0, le=1)
    deep_stem: bool = False
    pooled_shortcut: bool = False
    stem_convolution: bool = False


def settings(architecture: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, checked, with the architecture's defaults for the rest."""
    if architecture not in SIZES:
        names = listing([PREFIX + name for name in SIZES], None)
        raise InputError(f"task.model: there is no {PREFIX}{architecture}. There are:{names}")
    defaults: dict[str, Any] = {"drop_rate": 0.5} if architecture == "vgg16" else {}
    if variant := _EFFICIENTNETS.get(architecture.removeprefix("efficientnet-")):
        defaults = {"bn_momentum": 0.01, "bn_eps": 1e-3, "activation": "swish"}
        defaults |= {"drop_rate": variant[1], "drop_path_rate": 0.2, "se_ratio": 0.25}
    if options.get("variant") == "vision":
        defaults = {"bn_momentum": 0.01, "bn_eps": 1e-3}
    try:
        checked = _Options(**defaults | dict(options))
        get_act_layer(checked.activation)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"task.model.options.{fault['loc'][0]}: {fault['msg']}. Garden's models take "
            f"{', '.join(_Options.model_fields)}."
        ) from error
    except KeyError as error:
        raise InputError(
            f"task.model.options.activation: timm has no {error}. Try relu, swish or gelu."
        ) from error
    if architecture == "vgg16" and checked.drop_path_rate:
        raise InputError("task.model.options.drop_path_rate: VGG has no residual branch to drop")
    unread: tuple[str, ...] = _RESNET_RS if variant else ()
    if checked.variant == "legacy":
        unread = _VISION_ONLY
    elif architecture == "vgg16":
        raise InputError("task.model.options.variant: Garden has only the legacy VGG")
    if idle := [key for key in unread if options.get(key) and key != "variant"]:
        raise InputError(
            f"task.model.options.{idle[0]}: the {checked.variant} variant of {architecture} has "
            "no such option. ResNet's vision variant has."
        )
    return checked.model_dump(exclude=set(unread))


def as_variant_of(options: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with the variant of other ones if that differs."""
    if options.get("variant", "legacy") == other.get("variant", "legacy"):
        return dict(options)
    common = {key: value for key, value in options.items() if key not in _VISION_ONLY}
    return common | {key: value for key, value in other.items() if key in _VISION_ONLY}


def build(architecture: str, options: Mapping[str, Any]) -> nn.Module:
    """The network up to its pooled features."""
    chosen = _Options(**settings(architecture, options))
    common = {"num_classes": 0, "drop_rate": chosen.drop_rate}
    common["act_layer"] = get_act_layer(chosen.activation)
    if architecture == "vgg16":
        model: nn.Module = _vgg(common)
    elif architecture.startswith("resnet"):
        model = _resnet(int(architecture.removeprefix("resnet")), chosen, common)
    else:
        model = _efficientnet(architecture, chosen, common)
    if chosen.variant == "vision":
        for layer in _convolutions(model):
            # Keras counts every channel in the fan-in of a depthwise kernel.
            variance_scaling_(layer.weight, 1 / layer.groups, "fan_in", "truncated_normal")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum, norm.eps = chosen.bn_momentum, chosen.bn_eps
    return model


def _vgg(common: dict[str, Any]) -> nn.Module:
    model: Any = timm.create_model("vgg16_bn", **common)
    for layer in _convolutions(model.features):
        nn.init.xavier_uniform_(layer.weight)
    for layer in _convolutions(model.pre_logits):  # dense layers, in the shape of kernels
        nn.init.xavier_uniform_(layer.weight.view(layer.out_channels, -1))
    return model


def _resnet(depth: int, chosen: _Options, common: dict[str, Any]) -> nn.Module:
    excitation = partial(SEModule, rd_ratio=chosen.se_ratio, rd_divisor=1)
    model: Any = ResNet(
        BasicBlock if depth < 50 else Bottleneck,
        _RESNETS[depth],
        stem_type="deep" if chosen.deep_stem else "",
        stem_width=32 if chosen.deep_stem else 64,
        replace_stem_pool=chosen.stem_convolution,
        avg_down=chosen.pooled_shortcut and depth >= 50,  # Garden's basic block ignores it.
        block_args={"attn_layer": excitation} if chosen.se_ratio else None,
        drop_path_rate=chosen.drop_path_rate,
        zero_init_last=False,
        **common,
    )
    stages = [model.layer1, model.layer2, model.layer3, model.layer4]
    if not chosen.stem_convolution:
        model.maxpool = MaxPool2dSame(3, 2)
    if chosen.variant == "legacy":
        for layer in _convolutions(model):
            variance_scaling_(layer.weight, 2, "fan_in", "truncated_normal")
        _pad_as_keras(*stages)  # Not the stem, which is padded by 3 on every side.
        return model
    _pad_as_keras(model)
    if depth < 50:  # Each stage starts with a projection, even where the shape stays.
        projection = nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64)
        model.layer1[0].downsample = nn.Sequential(*projection)
    elif chosen.pooled_shortcut:  # It pools even without a stride, over a pixel and those after it.
        pooling = nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.ZeroPad2d((-1, 0, -1, 0))
        model.layer1[0].downsample[0] = nn.Sequential(*pooling)
    for level, stage in enumerate(stages, 2):
        for block in stage:
            block.drop_path = DropPath(chosen.drop_path_rate * level / 5)
    return model


def _efficientnet(architecture: str, chosen: _Options, common: dict[str, Any]) -> nn.Module:
    name = architecture.replace("-", "_")
    model: Any = timm.create_model(name, drop_path_rate=chosen.drop_path_rate, **common)
    _pad_as_keras(model)
    for block in chain(*model.blocks) if chosen.variant == "vision" else ():
        block.drop_path = DropPath(chosen.drop_path_rate)
        inputs, expanded = _convolutions(block)[0].in_channels, block.conv_dw.out_channels
        reduced = max(1, int(inputs * chosen.se_ratio))
        block.se = SEModule(expanded, rd_channels=reduced) if chosen.se_ratio else nn.Identity()
    return model


def initialise_head(architecture: str, options: Mapping[str, Any], head: nn.Linear) -> None:
    if options.get("variant") == "vision":
        nn.init.uniform_(head.weight, -0.05, 0.05)
    elif architecture == "vgg16":
        nn.init.xavier_uniform_(head.weight)
    elif architecture.startswith("resnet"):
        nn.init.normal_(head.weight, std=0.01)
    else:
        bound = 1 / math.sqrt(head.out_features)
        nn.init.uniform_(head.weight, -bound, bound)
    nn.init.zeros_(head.bias)


def _convolutions(*modules: nn.Module) -> list[nn.Conv2d]:
    return [each for module in modules for each in module.modules() if isinstance(each, nn.Conv2d)]


def _pad_as_keras(*modules: nn.Module) -> None:
    """By a hook, so that the layers stay plain for whatever goes by their type."""
    for layer in _convolutions(*modules):
        if layer.stride != (1, 1) and layer.kernel_size != (1, 1):
            layer.padding = (0, 0)
            layer.register_forward_pre_hook(_pad)


def _pad(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    return (pad_same(inputs[0], layer.kernel_size, layer.stride),)
