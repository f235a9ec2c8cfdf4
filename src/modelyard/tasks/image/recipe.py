"""Defaults that all image tasks share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks.image.config import ImageTaskConfig
from modelyard.vision.geometry import GARDEN_CROP
from modelyard.vision.spec import BackboneSpec

_FEWEST_IMAGES, _FEWEST_PER_CLASS = 50, 5


def eval_crop(task: ImageTaskConfig, size: int) -> float | Literal["whole"]:
    if task.eval_crop != "auto":
        return task.eval_crop
    return {"garden": size / (size + 32), "garden_vision": GARDEN_CROP}.get(task.geometry, 1.0)


def lr_factor(config: Config[Any], backbone: BackboneSpec) -> float:
    """The share of the optimiser's usual rate that suits pretrained weights."""
    if config.task.tune == "head" or not (config.task.model.pretrained or config.init_from):
        return 1
    # Residual networks with BatchNorm tolerate far larger steps than transformers.
    sturdy = ("resne", "efficientnet", "mobilenet", "regnet", "densenet")
    if not any(family in backbone["architecture"] for family in sturdy):
        return 0.005 if config.task.solve_head else 0.02
    return 0.1 if config.task.freeze_batchnorm else 0.3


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


def asks_for_rich_head(task: ImageTaskConfig) -> bool:
    return task.head in ("ridge", "kernel") or task.features == "layers"


def resolve_head(config: Config[Any], obstacle: str | None, enough: bool) -> Config[Any]:
    """Choose `task.head` and `task.features`.

    `obstacle` says why only the logistic probe will do, if so. `enough` is whether there are
    enough images to cross-validate on.
    """
    task = config.task
    if task.head_l2 != ImageTaskConfig.model_fields["head_l2"].default:
        obstacle = obstacle or "task.head_l2 is the logistic probe's penalty"
    if task.head == "logistic":
        obstacle = obstacle or "task.head is logistic"
    if not enough:
        obstacle = obstacle or (
            f"cross-validation needs {_FEWEST_IMAGES} training images, and {_FEWEST_PER_CLASS} "
            "a class on average"
        )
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
