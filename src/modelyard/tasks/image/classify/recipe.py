"""Resolves a classifier's `auto` values from the config and the data, never from the hardware."""

import math
import statistics
from typing import Any

from modelyard.console import log
from modelyard.data.dataset.image_set import ImageSet
from modelyard.errors import InputError, SampleError, listing
from modelyard.tasks.image.classify.config import HEAD_BELOW, ClassifyRun, step_keys_of
from modelyard.tasks.image.config import asks_for_rich_head, is_pretrained, sets_head_l2
from modelyard.tasks.image.recipe import (
    SOLVE_BELOW,
    can_cross_validate,
    resolve_head,
    warn_of_random_frozen_weights,
)
from modelyard.vision.backbones import backbone
from modelyard.vision.backbones.backbone import BackboneInfo

_LEAST_HEAD_SIZE = 128


def size_step(model: BackboneInfo) -> int | None:
    """What the model's input size should be a multiple of. None if it may take only its own."""
    if model.library != "timm" or (model.fixed_size and not model.architecture.startswith("vit_")):
        return None
    return backbone.patch_size(model.spec(model.size, any_size=False)) or 32


def size_for_head(model: BackboneInfo, images: ImageSet) -> int:
    """The model's own size, or less for small images, which gain little beyond twice theirs."""
    if not (step := size_step(model)):
        return model.size
    wanted = max(_LEAST_HEAD_SIZE, model.least_size, 2 * typical_side(images, model.size))
    return min(model.size, math.ceil(wanted / step) * step)


def typical_side(images: ImageSet, default: int) -> int:
    """The median short side of some images, spread over the set."""
    sides = []
    for index in range(0, len(images), len(images) // 32 + 1):
        try:
            sides.append(min(images.load(index).shape[:2]))
        except SampleError:
            continue  # the run itself reports it
    return statistics.median_low(sides or [default])


def resolve_defaults(config: ClassifyRun, count: int, classes: int, has_head: bool) -> ClassifyRun:
    """Choose what to train, and for how long, on `count` images."""
    task, train = config.task, config.train
    pretrained = is_pretrained(config)
    step_keys = step_keys_of(config)
    length = train.epochs or train.steps

    tune = task.tune
    if tune == "auto":
        tune = "full"
        if not pretrained:
            log.info("Training the whole model, since it starts from scratch.")
        elif length or step_keys:
            key = step_keys[0] if step_keys else "train.epochs" if train.epochs else "train.steps"
            log.info(f"Fine-tuning the whole model, since {key} asks for gradient steps.")
        elif asks_for_rich_head(task) or task.head == "best":
            tune = "head"
        elif count < HEAD_BELOW:
            tune = "head"
            log.info(
                f"Training only the head, which is the default below {HEAD_BELOW:,} images. "
                "With train.time=10m, or any time, slower recipes are tried too."
            )
        else:
            log.info(
                f"Fine-tuning the whole model, which is the default from {HEAD_BELOW:,} images."
            )
    stepless = train.steps == 0 or (tune == "head" and not length)
    if stepless and step_keys:
        raise InputError(
            "this run takes no gradient steps, so these keys would do nothing. Remove them, or "
            f"set train.epochs:{listing(step_keys)}"
        )
    solve = task.solve_head
    if solve == "auto":
        solve = stepless or (pretrained and not has_head and count <= SOLVE_BELOW)
    if stepless and not solve and not has_head:
        raise InputError("with task.solve_head off and no train.epochs, nothing would be trained")
    if not solve and sets_head_l2(task):
        raise InputError("task.head_l2 is for a linear probe: remove it, or set task.solve_head")

    defaults: dict[str, Any] = {"task.tune": tune, "task.solve_head": solve}
    defaults["task.freeze_batchnorm"] = solve
    warn_of_random_frozen_weights(config)
    if stepless:
        defaults["train.steps"] = 0
    elif not length:
        defaults["train.epochs"] = 5 if pretrained else 30
    obstacles = {
        "this run takes gradient steps": not stepless,
        "task.solve_head is off": not solve,
        "task.label_smoothing is for the logistic probe": task.label_smoothing,
    }
    return resolve_head(config.fill(defaults), obstacles, can_cross_validate(count, classes))
