"""Resolves the defaults that a teacher changes. docs/distil.md has the runs that chose them."""

import math

from modelyard.console import log
from modelyard.errors import InputError
from modelyard.tasks.image.classify.config import ClassifyRun
from modelyard.tasks.image.classify.unlabelled import UNLABELLED
from modelyard.tasks.image.config import is_pretrained

_EPOCHS, _EPOCHS_FROM_SCRATCH = 10, 30
_SIMILARITY = 8
_GROUP_SIZES = range(16, 3, -2)
"""Even, since Mixup joins pairs."""


def resolve_defaults(config: ClassifyRun, labelled: int, unlabelled: int) -> ClassifyRun:
    """For so many training images. The classifier's usual defaults fill what this leaves open."""
    task, train = config.task, config.train
    # The best weights could be those before step 1, which the teacher has not touched.
    defaults: dict[str, object] = {
        "task.freeze_batchnorm": False,
        "evaluation.final": "best" if config.evaluation.patience else "last",
    }
    if train.steps is None and task.tune != "head":
        epochs = _EPOCHS if is_pretrained(config) else _EPOCHS_FROM_SCRATCH
        in_an_epoch = labelled * train.batch_size_of(UNLABELLED) / train.batch_size_of("train")
        defaults["train.epochs"] = max(epochs, math.ceil(unlabelled / in_an_epoch))
    if task.tune == "auto":
        defaults["task.tune"] = "full"
    return _with_similarity(config).fill(defaults)


def lr_factor(usual: float) -> float:
    """Raises a pretrained ResNet's rate from 3e-4 to 1e-3, and other models' in proportion."""
    return min(1, usual * 10 / 3)


def _with_similarity(config: ClassifyRun) -> ClassifyRun:
    teacher, train = config.task.teacher, config.train
    assert teacher
    size = teacher.group_size
    if size == "auto":
        batches = map(
            train.batch_size_of, ["train", UNLABELLED] if teacher.unlabelled else ["train"]
        )
        common, most = math.gcd(*batches), train.micro_limit or math.inf
        size = next((each for each in _GROUP_SIZES if each <= most and not common % each), None)

    obstacle = None
    if teacher.similarity == 0:
        obstacle = "task.teacher.similarity is 0"
    elif config.task.tune == "head":
        obstacle = "only the head is trained"
    elif teacher.group_size is None:
        obstacle = "task.teacher.group_size is null"
    elif size is None:
        obstacle = "it needs a batch size that is a multiple of 4, and micro-batches of at least 4"
    if not obstacle:
        return config.fill(
            {"task.teacher.similarity": _SIMILARITY, "task.teacher.group_size": size}
        )
    for key in ("similarity", "group_size"):
        if getattr(teacher, key) not in ("auto", None, 0):
            raise InputError(f"task.teacher.{key} cannot be used, since {obstacle}. Remove it.")
    if teacher.similarity == "auto":
        log.info(f"The similarity loss is left out, since {obstacle}.")
    return config.fill({"task.teacher.similarity": 0, "task.teacher.group_size": None})
