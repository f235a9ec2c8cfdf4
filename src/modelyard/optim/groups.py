"""Sorts parameters into groups by their rate, weight decay and layer-wise adaptation."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from modelyard.config.patterns import select
from modelyard.optim.config import MATRIX_RULES, OPTIONS, OptimizerConfig
from modelyard.optim.tensors import by_mesh

Parameters = Mapping[str, nn.Parameter]
_KINDS = ("kernels", "biases", "norms")


def group(config: OptimizerConfig, parameters: Parameters) -> list[dict[str, Any]]:
    """Groups that differ only in their mesh have one `number`, which holds on any ranks."""
    scales: dict[str, float] = {}
    for pattern, scale in config.lr_scale.items():
        for name in select(parameters, pattern, "optimizer.lr_scale"):
            scales.setdefault(name, scale)
    spared = _choose(parameters, config.no_decay, "optimizer.no_decay")
    plain = _unadapted(config, parameters, spared)
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        decay = 0.0 if name in spared else config.weight_decay
        groups[scales.get(name, 1.0), decay, name not in plain].append(parameter)
    return [
        {"params": part, "lr_scale": scale, "weight_decay": decay, "adapt": adapt, "number": number}
        for number, ((scale, decay, adapt), members) in enumerate(groups.items())
        for part in by_mesh(members)
    ]


def _unadapted(config: OptimizerConfig, parameters: Parameters, spared: set[str]) -> set[str]:
    if "no_adaptation" not in OPTIONS[config.type]:
        return set()
    named = _choose(parameters, config.no_adaptation or (), "optimizer.no_adaptation")
    if config.type not in MATRIX_RULES:
        return spared if config.no_adaptation is None else named
    if config.no_adaptation is None:
        named = {name for name in parameters if re.search("embed|head", name)}
    return named | {name for name, parameter in parameters.items() if parameter.ndim != 2}


def _choose(parameters: Parameters, patterns: Iterable[str], key: str) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if pattern in _KINDS:
            chosen.update(name for name in parameters if _kind(name, parameters) == pattern)
        else:
            chosen.update(select(parameters, pattern, key))
    return chosen


def _kind(name: str, parameters: Parameters) -> str:
    """The parameter's kind. As in Keras, a norm layer's bias counts as `norms`."""
    if parameters[name].ndim > 1:
        return "kernels"
    if not name.endswith("bias"):
        return "norms"
    weight = parameters.get(name.removesuffix("bias") + "weight")
    return "norms" if weight is not None and weight.ndim <= 1 else "biases"
