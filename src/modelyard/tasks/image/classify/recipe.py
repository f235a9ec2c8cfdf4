"""Resolves a classifier's `auto` values from the config and the data, never from the hardware."""

import math
import statistics
from typing import Any

from modelyard.config.dump import changes, outside
from modelyard.console import log
from modelyard.data.dataset.image_set import ImageSet
from modelyard.engine.config import Config
from modelyard.errors import InputError, SampleError, listing
from modelyard.tasks.image.classify.config import ClassifyConfig
from modelyard.tasks.image.recipe import (
    asks_for_rich_head,
    can_cross_validate,
    eval_crop,
    resolve_head,
)
from modelyard.vision.backbones import backbone
from modelyard.vision.backbones.backbone import BackboneInfo

ClassifyRun = Config[ClassifyConfig]

HEAD_BELOW = 100_000
_SOLVE_BELOW = 100_000
_LEAST_HEAD_SIZE = 128
# What only gradient steps read.
STEP_KEYS = (
    *("optimizer", "optimizers", "schedule", "task.augment", "task.model.dropout", "task.l2"),
    *("task.log_accuracy", "task.transform", "train.ema", "train.recovery", "evaluation.patience"),
    *("task.teacher", "task.log_top5"),
)


def decode_size(task: ClassifyConfig, size: int, stepless: bool) -> int | None:
    """None leaves images as large as they are."""
    if task.decode_size == "full" or (task.decode_size == "auto" and task.geometry != "standard"):
        return None
    if task.decode_size != "auto":
        return task.decode_size
    crop = eval_crop(task, size)
    needed = size if crop == "whole" else round(size / crop)
    return needed if stepless else max(round(size * 8 / 7), needed)


def fits_only_a_head(config: ClassifyRun, count: int) -> bool:
    """Whether a pretrained model will take no gradient steps on `count` images.

    Not with the logistic probe, whose runs keep the sizes that release 0.2.0 gave them.
    """
    task, train = config.task, config.train
    pretrained = task.model.pretrained or config.init_from is not None
    if not pretrained or train.epochs or train.steps or step_keys_of(config):
        return False
    if task.head == "logistic":
        return False
    chosen = asks_for_rich_head(task) or task.head == "best" or count < HEAD_BELOW
    return task.tune == "head" or (task.tune == "auto" and chosen)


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
    pretrained = task.model.pretrained or config.init_from is not None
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
        solve = stepless or (pretrained and not has_head and count <= _SOLVE_BELOW)
    if stepless and not solve and not has_head:
        raise InputError("with task.solve_head off and no train.epochs, nothing would be trained")
    if not solve and task.head_l2 != ClassifyConfig.model_fields["head_l2"].default:
        raise InputError("task.head_l2 is for a linear probe: remove it, or set task.solve_head")

    defaults: dict[str, Any] = {"task.tune": tune, "task.solve_head": solve}
    defaults["task.freeze_batchnorm"] = solve
    if not pretrained and tune != "full":
        log.warning(f"task.tune={tune} freezes weights that are random, not pretrained")
    if stepless:
        defaults["train.steps"] = 0
    elif not length:
        defaults["train.epochs"] = 5 if pretrained else 30
    obstacles = {
        "this run takes gradient steps": not stepless,
        "task.solve_head is off": not solve,
        "task.label_smoothing is for the logistic probe": task.label_smoothing,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    return resolve_head(config.fill(defaults), obstacle, can_cross_validate(count, classes))


def step_keys_of(config: ClassifyRun) -> list[str]:
    """The keys that only gradient steps read, and that have another value than their default."""
    plain = type(config)(task=ClassifyConfig(data=config.task.data))
    # A saved config has the optimiser's defaults spelled out.
    if config.optimizer == plain.optimizer.resolve():
        plain = plain.replace(optimizer=config.optimizer)
    changed = changes(plain, config)
    return sorted(set(changed) - set(outside(changed, STEP_KEYS)))
