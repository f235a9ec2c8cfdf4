"""Scores a run or an export."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelyard.api.configs import is_config, load_config
from modelyard.api.loading import stored_model, task_of
from modelyard.api.sources import ModelSource, find_model, is_usage_file
from modelyard.arguments import DATA, Overrides, StrPath, as_path, as_texts, checked
from modelyard.config.dump import changes, outside, spelled_out
from modelyard.config.references import escape, escape_all
from modelyard.config.signed import unsigned
from modelyard.config.stored import as_stored
from modelyard.console import log
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.engine.config import Config, RuntimeConfig
from modelyard.errors import InputError
from modelyard.runs.schema import Checkpoint, Scores, Variant, scores_of
from modelyard.tasks import registry

if TYPE_CHECKING:
    from torch import nn

_EVAL_KEYS = (
    *("runtime", "evaluation.sets", "evaluation.limit"),
    *("train.batch_size", "train.batch_sizes", "train.micro_batch_size"),
)


def evaluate(
    run: StrPath,
    overrides: Overrides = (),
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
    data: Any = None,
    backbone: "nn.Module | None" = None,
    routine: str | None = None,
    to: StrPath | None = None,
) -> Scores:
    """Score a run on its held-out sets, or a run or an export on other data.

    - `run`: a run or an export. A language model may be anything that `load` takes, or a training
      config, whose model is then scored as it is before step 1.
    - `overrides`: changes to the keys that say where the data is and how it is scored, such as
      `task.data.val`, `evaluation.limit` and `runtime`.
    - `checkpoint`, `weights`: which of a run's weights to score. Test sets are scored for the final
      weights only, so that they cannot be used to choose a checkpoint.
    - `data`: what to score in place of the held-out sets. It is a location, or data in a form that
      `train` takes.
    - `backbone`: the module that `train` was given, if any.
    - `routine`: for a multitask model, the routine that `data` is for.
    - `to`: a new folder, which gets a report and a row for each sample.
    """
    from modelyard.runs.folder import RunFolder

    path, overrides = as_path(run, "run"), as_texts(overrides)
    is_training = is_config(path) and path.is_file() and not is_usage_file(path)
    source = ModelSource(path) if is_training else find_model(path)
    folder = RunFolder(source.path)
    location = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    if location is not None:
        data = None
    objects = checked(
        data if data is None or isinstance(data, Mapping) else {"val": data}, backbone=backbone
    )
    if routine and objects.data and objects.data.keys() == {"val"}:
        location = DATA
    else:
        overrides += [f"task.data.{split}={DATA}" for split in objects.data or ()]
    if paths := [each for each in overrides if "=" not in each and Path(each).exists()]:
        raise InputError(f"To score other data, write task.data.val={paths[0]}")
    if to is not None:
        require_empty(to := as_path(to, "to"))
    if is_training or source.task:
        config = _pretrained_config(source, overrides, location, routine)
        source = replace(source, task=config.task)
    else:
        config = scoring_config(source, overrides, location, routine)
    final = folder.exists() and folder.info()["status"] == "finished" and location is None
    final &= checkpoint is None and weights is None
    final &= not objects.data or bool(objects.data.keys() & {"train", "test"})
    final |= not folder.exists()  # whose only test data is what the overrides name
    from modelyard.engine.scorer import scoring

    with objects.active():
        card, trained = stored_model(source, checkpoint, weights)
    kind = registry.task_class(config.task.type)
    if isinstance(trained, Path) and (read := kind._read_export(config.task, card, trained)):
        section, trained = read
        config, card = config.replace(task=section), trained.card
    if isinstance(trained, Path):
        config = _for_other_runtime(config, trained)
    with objects.active(), scoring(kind, config, card, folder) as scorer:
        results = scorer.score(trained, test=final)
        if to and scorer.world.is_main:
            title = folder.path.resolve().name + (f" on {unsigned(location)}" if location else "")
            with new_folder(to) as scratch:
                scorer.write(results, trained, title, scratch)
        return scores_of(results)


def _pretrained_config(
    source: ModelSource, overrides: Sequence[str], data: str | None, routine: str | None
) -> Config[Any]:
    """No run has fixed any of this model's settings, so every override applies."""
    if routine:
        raise InputError("--routine is for a multitask run.")
    if data is not None:
        overrides = [
            f"task.data.val={json.dumps(escape(data))}",
            "task.answers.limit=null",
            *overrides,
        ]
    if source.task:
        if not any(each.startswith("task.data.val") for each in overrides):
            raise InputError(
                f"{source.path} is no run, and so has no data. Add some: eval MODEL DATA"
            )
        task = source.task.model_dump(mode="json", exclude_unset=True) | {"type": "vlm"}
        return load_config(escape_all({"task": task}), overrides)
    config = load_config(source.path, overrides)
    if config.task.type != "vlm" or config.init_from:
        raise InputError(
            f"{source.path} is a config, and only a vlm without init_from can be scored before it "
            "is trained. Give a run."
        )
    log.info(f"Scoring the model that {source.path} starts from. For a trained one, give its run.")
    return config


def scoring_config(
    model: ModelSource, overrides: Sequence[str], data: str | None, routine: str | None
) -> Config[Any]:
    """A run's config, or one from an export's card, with the data to score and the overrides."""
    from modelyard.runs.folder import RunFolder

    folder = RunFolder(model.path)
    if routine and data is None:
        raise InputError("--routine says whose data is to be scored. Give that data too.")
    source: Any = folder.config
    if data is not None or not folder.exists():
        card = model.card
        name = task_of(card, folder.path)
        stored = spelled_out(as_stored(load_config(source))) if folder.exists() else {}
        task = registry.task_class(name)._scoring_keys(card, stored.get("task", {}), data, routine)
        source = escape_all(stored | {"task": {"type": name} | task, "evaluation": {}})
    saved, config = (load_config(source, each) for each in ((), overrides))
    if folder.exists():
        saved, config = as_stored(saved), as_stored(config)
    allowed = _eval_keys(config) + [f"task.{key}" for key in config.task._scoring_options]
    given = outside(changes(saved.task, config.task), config.task._scoring_options)
    if data is None and not folder.exists() and not given:
        raise InputError(f"{folder.path} is no run, and so has no data. Add some: eval MODEL DATA")
    if source is not folder.config:  # Other data may be laid out in another way.
        sections = {key.rpartition("data.")[0] for key in allowed if key.startswith("task.")}
        allowed += [
            f"{each}{key}" for each in sorted(sections) for key in config.task._reading_keys
        ]
    if keys := outside(changes(saved, config), allowed):
        raise InputError(f"eval cannot change {', '.join(keys)}. It takes {', '.join(allowed)}.")
    in_fp32 = registry.task_class(config.task.type).predicts_in_fp32
    if in_fp32 and not any(each.startswith("runtime.precision=") for each in overrides):
        parallel = config.runtime.parallel.replace(param_dtype=None)
        config = config.replace(runtime=config.runtime.replace(precision="fp32", parallel=parallel))
    return config


def _for_other_runtime(config: Config[Any], export: Path) -> Config[Any]:
    """Another library holds the weights, so nothing can be sharded or compiled."""
    if config.runtime.precision != "fp32" or config.runtime.device not in ("auto", "cpu"):
        raise InputError(f"{export} is scored as it is, on the CPU. Remove the runtime keys.")
    return config.replace(runtime=RuntimeConfig(device="cpu", precision="fp32"))


def _eval_keys(config: Config[Any]) -> list[str]:
    return [*(f"task.{key}" for key in config.task.data_keys), *_EVAL_KEYS]


def eval_overrides(config: Config[Any]) -> list[str]:
    """What a whole config says that `evaluate` may change in a run, as overrides."""
    values = escape_all(config.model_dump(mode="json"))
    keys = [key for key in _eval_keys(config) if not key.startswith("train.")]
    return [f"{key}={json.dumps(reduce(getitem, key.split('.'), values))}" for key in keys]


def watch(
    run: StrPath, overrides: Sequence[str] = (), *, timeout: float = 3600, **options: Any
) -> Iterator[tuple[int, Scores]]:
    """Score each checkpoint as it appears, until the run ends or `timeout` seconds bring none."""
    from modelyard.runs.folder import RunFolder
    from modelyard.runs.watch import new_checkpoints

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("eval --watch runs in one process")
    folder = RunFolder(Path(run))
    for step in new_checkpoints(folder, timeout):
        try:
            yield step, evaluate(run, overrides, checkpoint=step, **options)
        except (InputError, OSError):
            if step in folder.checkpoints.steps():
                raise
            log.warning(f"the run removed step {step} before it was scored. Raise checkpoint.keep.")
