"""Resolves each `auto` from the config and the data, and refuses keys that would do nothing."""

import math
from collections.abc import Mapping
from typing import Any

from modelyard.console import log
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks.image.config import asks_for_rich_head, eval_crop, is_pretrained, sets_head_l2
from modelyard.tasks.image.multitask.config import MultitaskConfig, ProjectionConfig, TrunkConfig
from modelyard.tasks.image.multitask.routines.base import Routine
from modelyard.tasks.image.multitask.routines.contrastive import ContrastiveRoutine
from modelyard.tasks.image.multitask.routines.linear import LinearRoutine
from modelyard.tasks.image.multitask.routines.streams import contents
from modelyard.tasks.image.recipe import (
    SOLVE_BELOW,
    can_cross_validate,
    lr_factor,
    resolve_head,
    warn_of_random_frozen_weights,
)
from modelyard.vision.config import AugmentConfig
from modelyard.vision.spec import BackboneSpec


def without_steps_if_implied(config: Config[Any]) -> Config[Any]:
    """Asking for a head that is only ever solved means that no steps follow."""
    task = config.task
    asked = asks_for_rich_head(task) or "best" in (task.head, task.features)
    if asked and task.tune in ("auto", "head") and config.train.epochs is None:
        return config.fill({"task.tune": "head", "train.steps": 0})
    return config


def resolve_heads(config: Config[Any], routines: Mapping[str, Routine]) -> Config[Any]:
    task, train = config.task, config.train
    obstacles = {
        "the run is private": config.privacy,
        "this run takes gradient steps": train.steps != 0,
        "train.ema is for gradient steps": train.ema,
        "task.solve_head is off": not task.solve_head,
        "task.projection is between the backbone and the heads": getattr(task, "projection", None),
    }
    for name, routine in routines.items():
        obstacles[f"{name} has no linear head"] = not isinstance(routine, LinearRoutine)
        smoothing = getattr(routine.config, "label_smoothing", 0)
        obstacles[f"the label_smoothing of {name} is for the logistic probe"] = smoothing
    enough = all(
        can_cross_validate(len(each.splits.sets["train"]), len(each.splits.classes))
        for each in routines.values()
    )
    return resolve_head(config, obstacles, enough)


def resolve_shapes(config: Config[Any], task: MultitaskConfig, size: int) -> dict[str, Any]:
    """The keys that decide the model's form and input, by their dotted names."""
    kinds = {routine.type for routine in task.routines.values()}
    crop = "whole" if "segment" in kinds and task.eval_crop == "auto" else eval_crop(task, size)
    if "segment" in kinds and task.geometry != "standard":
        raise InputError("task.geometry: Garden's geometries are not for masks. Remove the key.")
    if "segment" in kinds and crop != "whole":
        raise InputError("task.eval_crop: a mask covers the whole image. Remove the key.")
    side = round(
        size * max(2 if "contrastive" in kinds else 8 / 7, 1 if crop == "whole" else 1 / crop)
    )
    defaults: dict[str, Any] = {"task.image_size": size, "task.eval_crop": crop}
    defaults["task.decode_size"] = side if task.geometry == "standard" else "full"
    if task.init_modules != "all" and not config.init_from:
        raise InputError("task.init_modules says what to take from init_from, which is not set")
    if "contrastive" in kinds:
        if config.privacy:
            raise InputError(
                "privacy: a contrastive loss compares samples with each other, so clipping one "
                "would not bound its influence. Train that routine in a run of its own."
            )
        if task.tune == "head" and task.projection and not task.projection.layers:
            raise InputError(
                "with tune: head and no projection layers, a contrastive routine trains nothing"
            )
        return defaults | {"task.projection": ProjectionConfig()}
    if task.projection and (not task.projection.read_layer or kinds == {"segment"}):
        raise InputError(
            "no routine reads task.projection. Remove it, or let linear heads read a layer."
        )
    return defaults


def resolve_tuning(
    config: Config[Any], routines: Mapping[str, Routine], spec: BackboneSpec
) -> Config[Any]:
    """Choose what is trained, and how fast. In a private run, `spec` may get GroupNorm."""
    task: TrunkConfig = config.task
    zeroed = any(getattr(each.config, "zero_init", False) for each in routines.values())
    solve = task.solve_head
    if solve is True and config.privacy:
        raise InputError(
            "privacy: a linear probe would learn from the training data without noise. "
            "Remove task.solve_head."
        )
    if solve is True and zeroed:
        raise InputError("a linear probe does not start at zero. Remove zero_init or solve_head.")
    if solve == "auto":
        solve = task.model.pretrained and not (config.init_from or config.privacy or zeroed)
        solve &= not getattr(task, "projection", None)
        solve &= all(len(each.splits.sets["train"]) <= SOLVE_BELOW for each in routines.values())
    if not solve and sets_head_l2(task):
        raise InputError("task.head_l2 is for linear probes: remove it, or set task.solve_head")
    warn_of_random_frozen_weights(config)
    if config.privacy and task.l2:
        raise InputError("privacy: task.l2 is no sample's loss. Use optimizer.weight_decay.")

    frozen = solve or bool(config.privacy and is_pretrained(config))
    config = config.fill(
        {"task.tune": "full", "task.solve_head": solve, "task.freeze_batchnorm": frozen}
    )
    if config.privacy and not config.task.freeze_batchnorm and config.task.tune != "head":
        log.info("privacy: BatchNorm mixes samples, so GroupNorm replaces any in the backbone")
        spec["group_norm"] = True
    elif config.privacy:
        log.info("privacy: any BatchNorm keeps its stored statistics")
    return config.replace(optimizer=config.optimizer.resolve(lr_factor(config, spec)))


def share_passes(
    routines: Mapping[str, Routine], sizes: Mapping[str, int], joint: bool
) -> dict[str, list[Routine]]:
    """The routines in `sizes`, by the stream that they read. The first in a stream names it."""
    groups: dict[Any, list[Routine]] = {}
    for name, size in sizes.items():
        routine = routines[name]
        shares = joint and routine.config.type != "contrastive"
        images = contents(routine.splits.sets["train"]) if shares else name
        key = (images, size, routine.config.augment)
        if key not in groups and (
            twins := [g[0].name for k, g in groups.items() if k[0] == images]
        ):
            log.warning(
                f"{name} has the images of {twins[0]}, but another batch_size or augment. With "
                "the same, they would share one pass through the backbone."
            )
        groups.setdefault(key, []).append(routine)
    for group in groups.values():
        if len(group) > 1:
            log.info(
                f"{', '.join(each.name for each in group)} share one pass through the backbone"
            )
    return {group[0].name: group for group in groups.values()}


def augment_of(group: list[Routine]) -> AugmentConfig | None:
    if group[0].config.augment or any(each.config.type == "regress" for each in group):
        return group[0].config.augment
    return AugmentConfig()


def report_leaks(routines: Mapping[str, Routine]) -> None:
    """The backbone is shared, so one routine's training images must not score another."""
    digests = {
        (name, split): set(images.digests.tolist())
        for name, routine in routines.items()
        for split, images in routine.splits.sets.items()
        if images.digests is not None and (split != "train" or routine.config.weight)
    }
    for (name, split), held_out in digests.items():
        for other in routines if split != "train" else ():
            if other != name and (shared := held_out & digests.get((other, "train"), set())):
                log.warning(
                    f"{len(shared):,} {split} images of {name} are training images of {other}, "
                    "which can flatter its scores."
                )


def resolve_steps(
    config: Config[Any],
    routines: Mapping[str, Routine],
    groups: Mapping[str, list[Routine]],
    sizes: Mapping[str, int],
    joint: bool,
) -> Config[Any]:
    """Hand the batch sizes to the engine, and choose a length: some passes over all the data."""
    train, task = config.train, config.task
    own = {name: sizes[name] for name in groups if sizes[name] != train.batch_size}
    # A saved config has them in both places.
    if train.batch_sizes not in ({}, own):
        raise InputError("train.batch_sizes: remove it, and give each routine its batch_size")
    for name, routine in routines.items():
        if isinstance(routine, ContrastiveRoutine) and sizes.get(name) == 1:
            raise InputError(f"{name} needs a batch of at least 2 images to tell apart")
        if name not in sizes and not (task.solve_head or config.init_from):
            log.warning(f"{name} has weight 0, so its head is scored as it starts: untrained")
    train = train.replace(batch_sizes=own)
    if train.steps is None and train.epochs is None:
        passes = 5 if is_pretrained(config) else 30
        steps = [
            math.ceil(passes * len(routines[n].splits.sets["train"]) / sizes[n]) for n in groups
        ]
        train = train.replace(steps=max(steps) if joint else sum(steps))
    return config.replace(train=train)
