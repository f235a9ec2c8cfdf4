"""Registers tasks, and trains or checks a config."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from modelyard.api.configs import config_or_data, load_config
from modelyard.arguments import Overrides, StrPath, as_path, as_texts, checked, overrides_for
from modelyard.config.dump import spelled_out
from modelyard.config.references import escape_all
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.runs.schema import Scores
from modelyard.supplied import Callback
from modelyard.tasks import registry

if TYPE_CHECKING:
    from torch import nn

    from modelyard.engine.task import Task

TaskClassT = TypeVar("TaskClassT", bound="type[Task]")


def register(task: "TaskClassT") -> "TaskClassT":
    """Make a `Task` class of your own known to this process, and return it. It can be a decorator.

    Configs name the task by the default of `type` in its config class, or else by the task class's
    name in lower case.
    """
    registry.register(task)
    return task


def train(
    config: "Config[Any] | StrPath | Mapping[str, Any] | type[Task] | Any",
    out: StrPath,
    overrides: Overrides = (),
    *,
    task: "type[Task] | None" = None,
    transform: Callable[..., Any] | None = None,
    backbone: "nn.Module | None" = None,
    callbacks: Sequence[Callback] = (),
) -> Scores:
    """Train into the folder `out`, or resume the run that it holds. Returns the final scores.

    - `config`: a `Config`, or anything that `load_config` takes. It may also be the data itself: a
      DataFrame, a `datasets.Dataset`, a sequence of (image, label), or a mapping of these by split.
    - `overrides`: changes to the config's keys.
    - `task`: a `Task` class of your own, which is then registered. The class may also be passed as
      `config`.
    - `transform`: changes each training image, in place of `task.augment`.
    - `backbone`: a module to use in place of `task.model`.
    - `callbacks`: functions that are called for each line of `metrics.jsonl`.

    None of these objects is stored with the run. To resume a run that was given data, a transform
    or a backbone, pass it again.
    """
    if isinstance(config, type):
        return train(
            {},
            out,
            overrides,
            task=config,
            transform=transform,
            backbone=backbone,
            callbacks=callbacks,
        )
    config, data = (config, None) if isinstance(config, Config) else config_or_data(config, "train")
    objects, folder = checked(data, transform, backbone, callbacks), as_path(out, "out")
    overrides = as_texts(overrides)
    overrides += overrides_for(objects, overrides)
    if task:
        overrides = [f"task.type={registry.register(task)}", *overrides]
    if not isinstance(config, Config):
        config = load_config(config, overrides)
    elif overrides:
        config = load_config(escape_all(spelled_out(config)), overrides)
    from modelyard.runs.folder import RunFolder

    with nullcontext() if RunFolder(folder).exists() else config.task._head_start(config):
        from modelyard.engine import time_budget, trainer

        kind = registry.task_class(config.task.type)
    if backbone is not None and "transform" not in type(config.task).model_fields:
        raise InputError(f"backbone= is for image tasks, and this one is {config.task.type}.")
    if objects.data and config.task.type in ("operator", "anonymize"):
        raise InputError(f"The task {config.task.type} reads its data from files. Give task.data.")
    with objects.active():
        return (time_budget.train if config.train.time else trainer.train)(kind, config, folder)


def train_from_each_checkpoint(config: Config[Any], out: Path, timeout: float) -> None:
    """Train a run in `out` from each checkpoint of the run `init_from`, as they appear."""
    from modelyard.runs.folder import RunFolder
    from modelyard.runs.watch import new_checkpoints
    from modelyard.runs.weights import read_checkpoint

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("following a run's checkpoints takes one process")
    source = RunFolder(Path(config.init_from or ""))
    for step in new_checkpoints(source, timeout):
        start = out / f"step-{step}.safetensors"  # A copy, since the source removes old ones.
        if not start.exists():
            out.mkdir(parents=True, exist_ok=True)
            read_checkpoint(source, step).write(start)
        train(config.replace(init_from=str(start.absolute())), out / f"step-{step}")


def check(config: Config[Any], out: StrPath = ".") -> Config[Any]:
    """Refuse whatever `train` would, and try one batch. Returns the config with `auto` resolved.

    Without `out`, no run folder is checked, and free space is measured in the working directory.
    """
    from modelyard.engine import trainer

    return trainer.check(
        registry.task_class(config.task.type), config, None if out == "." else Path(out)
    )
