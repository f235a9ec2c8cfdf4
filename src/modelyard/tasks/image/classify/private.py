"""A private run's recipe: what would void the guarantee is refused, and the rest suits DP-SGD."""

from collections.abc import Mapping
from typing import Any

from modelyard.console import log
from modelyard.errors import InputError, listing
from modelyard.optim.config import ScheduleConfig
from modelyard.supplied import PYTHON
from modelyard.tasks.image.classify.config import ClassifyConfig, ClassifyRun, step_keys_of
from modelyard.tasks.image.config import is_pretrained, sets_head_l2
from modelyard.tasks.image.recipe import warn_of_random_frozen_weights

FEATURE_NORM = 4.0
"""Each image's features are scaled to this length, so that one rate suits every backbone."""

_LAYERS_FROM = 2000
"""Images times epsilon. With less, the noise drowns what the layers add to the pooled features."""
_HEAD_LR = {"pooled": 0.03, "layers": 0.05}
_HEAD_EPOCHS, _NETWORK_EPOCHS = 40, 10
_MICRO_BATCH = 32


def refuse_leaks(task: ClassifyConfig) -> None:
    mixes = "blends two images into one sample, so clipping it bounds neither"
    refused = {
        f"task.augment.mixup {mixes}": task.augment.mixup,
        f"task.augment.cutmix {mixes}": task.augment.cutmix,
        "task.teacher may have learnt from the same images without noise, and would pass that "
        "on": task.teacher,
        "task.solve_head fits the head to the training images without noise": (
            task.solve_head is True
        ),
        f"task.head={task.head} is fitted to the training images without noise": (
            task.head not in ("auto", "logistic")
        ),
        "task.features=best is chosen on the training images without noise": (
            task.features == "best"
        ),
        "task.head_l2 is for a linear probe, which is fitted without noise": sets_head_l2(task),
        "task.freeze_batchnorm=false lets each sample change the others' gradients, and stores "
        "statistics without noise": task.freeze_batchnorm is False,
        "task.l2 would be clipped with each sample's gradient; use optimizer.weight_decay, which "
        "needs no data (twice the weight, for sgd)": task.l2,
    }
    if reasons := [reason for reason, asked in refused.items() if asked]:
        raise InputError(f"a private run cannot do as asked. Remove these:{listing(reasons)}")


def resolve_defaults(config: ClassifyRun, count: int, earlier: Mapping[str, Any]) -> ClassifyRun:
    """Choose what to train, and for how long. Of the data, only its size is used.

    `earlier` is the card of `init_from`.
    """
    task, train = config.task, config.train
    pretrained = is_pretrained(config)
    tune = task.tune
    if tune == "auto":
        tune = "head" if pretrained else "full"
        log.info(
            "Training only the head: with differential privacy, fewer parameters learn better."
            if pretrained
            else "Training the whole model, since it starts from scratch."
        )
    warn_of_random_frozen_weights(config)
    augmenting = [key for key in step_keys_of(config) if key.startswith("task.augment.")]
    if tune == "head" and augmenting:
        raise InputError(
            "a private head trains on cached features of centre crops, so these keys would do "
            f"nothing. Remove them, or set task.tune=full:{listing(augmenting)}"
        )

    train = train.replace(batch_size=min(count, train.batch_size))  # no sample is drawn twice
    defaults: dict[str, Any] = {"task.tune": tune, "task.solve_head": False}
    defaults["task.freeze_batchnorm"] = True
    features = _features(config, tune, count, earlier)
    defaults |= {"task.head": "logistic", "task.features": features}
    if train.batch_size > _MICRO_BATCH:
        defaults["train.micro_batch_size"] = _MICRO_BATCH
    if train.steps is None:
        defaults["train.epochs"] = _HEAD_EPOCHS if tune == "head" else _NETWORK_EPOCHS
    if tune == "head" and config.optimizer.type in ("adam", "adamw"):
        defaults |= {"optimizer.lr": _HEAD_LR[features], "optimizer.weight_decay": 0}
        # A step at a low rate costs as much privacy as any other, and learns less.
        # `task.head=logistic` asks for the recipe of release 0.2.0, which decays.
        if task.head == config.optimizer.lr == "auto" and "schedule" not in config.model_fields_set:
            config = config.replace(schedule=ScheduleConfig(type="constant", warmup=0))
    return config.replace(train=train).fill(defaults)


def _features(config: ClassifyRun, tune: str, count: int, earlier: Mapping[str, Any]) -> str:
    asked, privacy = config.task.features, config.privacy
    if asked == "layers" and tune != "head":
        raise InputError("task.features=layers is for a frozen backbone. Set task.tune=head.")
    if asked != "auto":
        return asked
    if tune != "head" or config.task.model.name.startswith(PYTHON):
        return "pooled"
    if "feature_norm" in earlier:  # so that its head still fits
        return "layers" if "layers" in earlier else "pooled"
    epsilon = (privacy and privacy.epsilon) or 0
    return "layers" if count * epsilon >= _LAYERS_FROM else "pooled"
