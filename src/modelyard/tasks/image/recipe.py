"""Defaults that all image tasks share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks.image.config import asks_for_rich_head, is_pretrained, sets_head_l2
from modelyard.vision.spec import BackboneSpec

SOLVE_BELOW = 100_000
"""With more images, fine-tuning does not start from a linear probe."""
_FEWEST_IMAGES, _FEWEST_PER_CLASS = 50, 5


def lr_factor(config: Config[Any], backbone: BackboneSpec) -> float:
    """The share of the optimiser's usual rate that suits pretrained weights."""
    if config.task.tune == "head" or not is_pretrained(config):
        return 1
    # Residual networks with BatchNorm tolerate far larger steps than transformers.
    sturdy = ("resne", "efficientnet", "mobilenet", "regnet", "densenet")
    if not any(family in backbone["architecture"] for family in sturdy):
        return 0.005 if config.task.solve_head else 0.02
    return 0.1 if config.task.freeze_batchnorm else 0.3


def warn_of_random_frozen_weights(config: Config[Any]) -> None:
    if not is_pretrained(config) and config.task.tune not in ("auto", "full"):
        log.warning(f"task.tune={config.task.tune} freezes weights that are random, not pretrained")


def class_weights(
    asked: str | Mapping[str, float] | None,
    classes: Sequence[str],
    labels: np.ndarray,
    private: bool,
) -> Tensor:
    """One weight for each class, scaled so that the training images' mean weight is 1."""
    if private and asked == "balanced":
        raise InputError(
            "privacy: class_weights=balanced counts the training labels without noise. Give "
            "weights by name."
        )
    if private:  # Weigh as if each class had one image.
        labels = np.arange(len(classes))
    counts = np.bincount(labels, minlength=len(classes))
    if isinstance(asked, str):
        weights = 1 / np.maximum(counts, 1)
    else:
        named = asked or {}
        if unknown := sorted(named.keys() - set(classes)):
            raise InputError(f"class_weights: there is no class {', '.join(unknown)}")
        weights = np.array([named.get(name, 1.0) for name in classes])
    if not weights @ counts:
        raise InputError("class_weights: at least one class needs a weight above 0")
    return torch.tensor(weights * len(labels) / (weights @ counts), dtype=torch.float32)


def resolve_head(config: Config[Any], obstacles: Mapping[str, object], enough: bool) -> Config[Any]:
    """Choose `task.head` and `task.features`.

    `obstacles` are reasons why only the logistic probe will do, each with whether it holds.
    `enough` is whether there are enough images to cross-validate on.
    """
    task = config.task
    obstacles = {
        **obstacles,
        "task.head_l2 is the logistic probe's penalty": sets_head_l2(task),
        "task.head is logistic": task.head == "logistic",
        f"cross-validation needs {_FEWEST_IMAGES} training images, and {_FEWEST_PER_CLASS} a class "
        "on average": not enough,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if not obstacle:
        return config.fill({"task.head": "best", "task.features": "best"})
    if asks_for_rich_head(task):
        key = "task.features=layers" if task.features == "layers" else f"task.head={task.head}"
        raise InputError(f"{key} cannot be used, since {obstacle}. Remove it.")
    if "best" in (task.head, task.features):
        log.info(f"No head is chosen by cross-validation, since {obstacle}.")
    return config.replace(task=task.replace(head="logistic", features="pooled"))


def can_cross_validate(images: int, classes: int = 0) -> bool:
    return images >= max(_FEWEST_IMAGES, _FEWEST_PER_CLASS * classes)
