"""The Python API, on which the commands are built. torch is imported only once it is needed."""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from modelyard.arguments import DATA, Overrides, as_path, as_texts, checked, overrides_for
from modelyard.config.document import Document
from modelyard.config.dump import changes, outside, spelled_out
from modelyard.config.job import JobConfig
from modelyard.config.references import escape, escape_all
from modelyard.config.section import Section
from modelyard.config.signed import unsigned
from modelyard.config.stored import as_stored
from modelyard.console import log
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.dialects.loading import LoadedConfig, read, refuse_flags
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.runs.schema import Scores
from modelyard.supplied import Callback
from modelyard.tasks import registry
from modelyard.tasks.registry import FORMATS, Format
from modelyard.text import holds_json_list

if TYPE_CHECKING:
    from torch import nn

    from modelyard.engine.scorer import Scorer
    from modelyard.engine.task import Predictor, Task
    from modelyard.runs.folder import RunFolder
    from modelyard.runs.weights import Weights

StrPath = str | os.PathLike[str]
Checkpoint = Literal["best", "last"] | int | None
Variant = Literal["ema", "raw"] | None

TaskClassT = TypeVar("TaskClassT", bound="type[Task]")

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_DATA_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".pq", ".xml", ".xlsx", ".xls"),
    *(".tar", ".zip", ".gz", ".tfrec", ".tfrecord", ".tfrecords", ".arrow", ".rar", ".7z"),
)
_EVAL_KEYS = (
    *("runtime", "evaluation.sets", "evaluation.limit"),
    *("train.batch_size", "train.batch_sizes", "train.micro_batch_size"),
)
_MAX_DROP = 0.05
_AUDITED = 200
"""The audit's page shows so many findings of each kind."""
_AUDIT_ADVICE = (
    "These are suspects, not verdicts. Correct the wrong labels in your data. To leave images out "
    "instead, keep only their rows in audit.csv, and train with task.data.exclude set to that file."
)


def load_config(
    source: StrPath | Mapping[str, Any], overrides: Overrides = (), dialect: str | None = None
) -> Config[Any]:
    """Read and check a config: a file in any dialect, a mapping, or where labelled images are.

    Each override is `dotted.key=value`, or another trainer's `--flag=value`. They may also be a
    mapping, as in `{"train.epochs": 3}`. Raises InputError with all that is wrong.
    """
    if not isinstance(source, Mapping):
        as_path(source, "A config that is no mapping")
    config, _ = open_config([source], as_texts(overrides), dialect)
    if isinstance(config, JobConfig):
        raise InputError(f"{source} trains nothing. Run it with: {config.command}")
    return config


def open_config(
    sources: Sequence[StrPath | Mapping[str, Any]], arguments: Sequence[str], dialect: str | None
) -> tuple[Config[Any] | JobConfig, LoadedConfig]:
    """Several files are layers of one config."""
    overrides = [each for each in arguments if not each.startswith("--")]
    flags = dict(each[2:].partition("=")[::2] for each in arguments if each.startswith("--"))
    source = sources[0] if sources else None
    if source is not None and not isinstance(source, Mapping) and _is_data(os.fspath(source)):
        if sources[1:]:
            raise InputError(f"give {source} or a config, not both. In a config, set task.data.")
        source = {"task": {"data": escape(os.fspath(source))}}
    if isinstance(source, Mapping):
        refuse_flags(flags)
        reading = LoadedConfig(Document.load(source, overrides))
    else:
        files = [Path(each) for each in sources if not isinstance(each, Mapping)]
        reading = read(files, overrides, flags, dialect)
    document = reading.document
    key = "job" if document.peek("job") else "task.type"
    name = str(document.peek(key) or "classify")
    kind: Any
    try:
        kind = registry.job_class(name) if key == "job" else Config[registry.config_class(name)]  # type: ignore[misc]
    except InputError as error:
        raise document.error(key, str(error)) from None
    config = document.build(kind)
    return config if isinstance(config, JobConfig) else config.as_usual(), reading


def is_config(path: StrPath) -> bool:
    return Path(path).suffix.lower() in _CONFIG_SUFFIXES


def _is_data(location: str) -> bool:
    path = Path(location)
    if (path / "run.json").is_file():
        raise InputError(
            f"{path} is a run. To resume it: train {path / 'config.yaml'} --out {path}"
        )
    if path.is_file():
        is_shard = bool(re.search(r"-\d+-of-\d+$", path.name))
        return path.suffix.lower() in _DATA_SUFFIXES or is_shard or holds_json_list(path)
    return path.is_dir() or not is_config(path) or ".zip/" in location.lower()


def register(task: "TaskClassT") -> "TaskClassT":
    """Let this process use a Task class without installing a package. It can be a decorator.

    Configs name it by the default of its config's `type`, or else by its own name in lower case.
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

    `config` may also be the data: a DataFrame, a datasets.Dataset, a sequence of (image, label),
    or a mapping of these by split. `task` is a Task class of your own, which is then registered.
    It may stand for `config` too.

    `transform` changes each training image in place of `task.augment`, and `backbone` is used in
    place of `task.model`. Each of `callbacks` is given the step and the values of every line of
    the log, and ends the run early by returning True. No such object is stored, so a run that
    had data, a transform or a backbone needs it again to resume.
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
    data = None
    if config is None:
        raise InputError("train needs a config or data, and got None.")
    if not isinstance(config, Config | str | os.PathLike | Mapping) or _is_split_data(config):
        config, data = {}, config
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


def _is_split_data(value: Any) -> bool:
    """Whether it is a mapping of data by split, such as a DatasetDict. A config's are mappings."""
    if not isinstance(value, Mapping) or "task" in value:
        return False
    is_setting = Mapping | Section | str | os.PathLike | int | float | None
    return "train" in value and not any(isinstance(each, is_setting) for each in value.values())


def check(config: Config[Any], out: StrPath = ".") -> Config[Any]:
    """Refuse whatever `train` would, and try one batch. Returns the config with `auto` resolved.

    Without `out`, no run folder is checked, and free space is measured in the working directory.
    """
    from modelyard.engine import trainer

    return trainer.check(
        registry.task_class(config.task.type), config, None if out == "." else Path(out)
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
    """Score a run's weights on its held-out sets, or a run or an export on other data.

    Test sets are scored for the final weights only, so that they cannot choose a checkpoint.
    `data` is scored in their place: a location, or a form that `train` takes. Of a multitask model,
    it is for the `routine`. The new folder `to` gets a report, and a row for each sample. A run
    with a `backbone` of your own needs it again.
    """
    from modelyard.runs.folder import RunFolder

    folder, overrides = RunFolder(as_path(run, "run")), as_texts(overrides)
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
        raise InputError(f"To score other data, give {paths[0]} as data, and only one location.")
    if to is not None:
        require_empty(to := as_path(to, "to"))
    config = _scoring_config(folder, overrides, location, routine)
    final = folder.exists() and folder.info()["status"] == "finished" and location is None
    final &= checkpoint is None and weights is None
    final &= not objects.data or bool(objects.data.keys() & {"train", "test"})
    final |= not folder.exists()  # whose only test data is what the overrides name
    from modelyard.engine.scorer import scores_of, scoring

    card, trained = _stored(folder.path, checkpoint, weights)
    if isinstance(trained, Path):
        config = _for_other_runtime(config, trained)
    kind = registry.task_class(config.task.type)
    with objects.active(), scoring(kind, config, card, folder) as scorer:
        results = scorer.score(trained, test=final)
        if to and scorer.world.is_main:
            title = folder.path.resolve().name + (f" on {unsigned(location)}" if location else "")
            with new_folder(to) as scratch:
                scorer.write(results, trained, title, scratch)
        return scores_of(results)


def _scoring_config(
    folder: "RunFolder", overrides: Sequence[str], data: str | None, routine: str | None
) -> Config[Any]:
    """A run's config, or one from an export's card, with the data to score and the overrides."""
    if routine and data is None:
        raise InputError("--routine says whose data is to be scored. Give that data too.")
    source: Any = folder.config
    if data is not None or not folder.exists():
        from modelyard.runs.weights import read_card

        card = read_card(folder.path)
        name = _task_of(card, folder.path)
        stored = spelled_out(as_stored(load_config(source))) if folder.exists() else {}
        task = registry.task_class(name)._scoring_keys(card, stored.get("task", {}), data, routine)
        source = escape_all(stored | {"task": {"type": name} | task, "evaluation": {}})
    saved, config = (as_stored(load_config(source, each)) for each in ((), overrides))
    allowed = _eval_keys(config)
    if data is None and not folder.exists() and not changes(saved.task, config.task):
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
    return config.replace(runtime=type(config.runtime)(device="cpu", precision="fp32"))


def _stored(
    path: Path, checkpoint: Checkpoint, weights: Variant
) -> "tuple[dict[str, Any], Weights | Path]":
    """A model's card, and its weights, or else its path if another library must read it."""
    from modelyard.runs.weights import other_format, read_card, read_weights

    if checkpoint is None and weights is None and (other := other_format(path)):
        return read_card(other), other
    trained = read_weights(path, checkpoint, weights)
    return trained.card, trained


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


def load(
    path: StrPath,
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
    backbone: "nn.Module | None" = None,
    **options: Any,
) -> "Predictor":
    """Open a run or an export for prediction. No code in it is run.

    `options` are the task's, named as the flags of `predict` are. Nothing is downloaded but the
    frozen base of an adapter or an operator. A run with a `backbone` of your own needs it again.
    """
    card, trained = _stored(path := as_path(path, "path"), checkpoint, weights)
    stored = trained if isinstance(trained, Path) else trained.tensors
    predictor = registry.task_class(_task_of(card, path)).predictor
    if "to" not in inspect.signature(predictor).parameters:
        options.pop("to", None)  # such a task's results come with no files
    with _with_backbone(card, backbone):
        return predictor(card, stored, **_taken(predictor, options, card))


def _with_backbone(card: Mapping[str, Any], backbone: Any) -> AbstractContextManager[None]:
    if backbone is not None and card.get("backbone", {}).get("library") != "python":
        raise InputError("backbone= is for a run that was trained with one. Remove it.")
    return checked(backbone=backbone).active()


def _taken(
    function: Callable[..., Any], options: dict[str, Any], card: Mapping[str, Any]
) -> dict[str, Any]:
    if unknown := options.keys() - inspect.signature(function).parameters.keys():
        names = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(unknown))
        raise InputError(f"the task {card['task']} does not take {names}")
    return options


def _task_of(card: Mapping[str, Any], path: Path) -> str:
    if "task" not in card:
        raise InputError(f"{path} was not written by modelyard. Give a run or an export.")
    return card["task"]


def compose(
    expression: str,
    operators: Mapping[str, StrPath],
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Run a tree such as `scene(texture(a.jpg, b.jpg), c.jpg)` on runs or exports by name.

    `inputs` gives words of the tree their values: paths, Pillow images, bytes, tensors or texts.
    The options are those of `modelyard compose`. Each result has its `embedding`.
    """
    from modelyard.tasks.operator.compose.composer import compose

    return compose(expression, operators, inputs, **options)


def export(
    run: StrPath,
    to: StrPath,
    format: Format = "safetensors",
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
    backbone: "nn.Module | None" = None,
    quantize: Literal["int8", "fp16"] | None = None,
    data: StrPath | None = None,
    max_drop: float | None = None,
    **options: Any,
) -> None:
    """Write a run's model into the folder `to`, with a model card and a card.json.

    With `quantize`, an ONNX model is made smaller, and is scored on the run's validation data or
    on `data`. It is refused if its first score falls by more than `max_drop`, by default 0.05.
    """
    from modelyard.runs.export.model_card import write_model_card
    from modelyard.runs.files import require_utf8
    from modelyard.runs.folder import WEIGHTS, RunFolder
    from modelyard.runs.weights import finish_export, other_format, read_weights

    run, to = as_path(run, "run"), as_path(to, "to")
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    if quantize not in (None, "int8", "fp16") or (quantize and format != "onnx"):
        raise InputError("--quantize is int8 or fp16, and goes with --format onnx.")
    if not quantize and (data, max_drop) != (None, None):
        raise InputError("--data and --max-drop are for scoring what --quantize writes.")
    require_empty(to)
    require_utf8(to)
    if other_format(run) and not RunFolder(run).exists():
        raise InputError(f"{run} is in another library's format. Export from its run instead.")
    trained = read_weights(run, checkpoint, weights)
    task = registry.task_class(_task_of(trained.card, run))
    trained = task._exported(trained, format)
    with _with_backbone(trained.card, backbone), ExitStack() as stack:
        scorer = stack.enter_context(_validating(run, trained, data)) if quantize else None
        folder = stack.enter_context(new_folder(to))
        if format == "safetensors":
            _taken(trained.write, options, trained.card)
            trained.write(folder / WEIGHTS)
        else:
            options = _taken(task.export, options, trained.card)
            task.export(trained.card, trained.tensors, folder, format, **options)
        drop = _MAX_DROP if max_drop is None else max_drop
        quantized = scorer and quantize and scorer.task._quantize(scorer, folder, quantize, drop)
        finish_export(folder, trained.card)
        if not (folder / "README.md").exists():  # a task may write its own
            name = to.resolve().name
            info = task._model_info(trained.card, name, folder, format)
            if quantized:
                quantized.add_to(info, private="privacy" in trained.card)
            write_model_card(folder, name, RunFolder(run), trained, info)


def _validating(
    run: Path, trained: "Weights", data: StrPath | None
) -> "AbstractContextManager[Scorer]":
    """The data is opened first, so that a lack of it is found before the slow export."""
    from modelyard.engine.scorer import scoring
    from modelyard.runs.folder import RunFolder

    folder, kind = RunFolder(run), registry.task_class(trained.card["task"])
    if not kind.predicts_in_fp32:
        raise InputError(f"the task {trained.card['task']} does not take --quantize")
    if data is None and not folder.exists():
        raise InputError(f"A quantised model is scored, and {run} has no data. Add --data DIR.")
    config = _scoring_config(folder, (), None if data is None else os.fspath(data), None)
    runtime = type(config.runtime)(device="cpu", precision="fp32")
    config = config.replace(runtime=runtime, evaluation=type(config.evaluation)())
    return scoring(kind, config, trained.card, folder)


def audit(data: "StrPath | Mapping[str, Any]", to: StrPath, overrides: Overrides = ()) -> None:
    """Look for wrong labels, near-duplicates and outliers. The new folder `to` gets audit.csv and
    a page.

    `data` is where labelled images are, or a config. No file of the data is changed.
    """
    config, to = load_config(data, overrides), as_path(to, "to")
    if "audit" not in type(config.task).model_fields:
        raise InputError(f"The audit is for classifiers, and this task is {config.task.type}.")
    if config.task.audit is False or config.train.time:
        raise InputError("The audit takes neither task.audit=false nor train.time. Remove it.")
    require_empty(to)
    task = config.task.replace(audit=True)
    if (section := getattr(task, "data", None)) and "val_fraction" not in section.model_fields_set:
        task = task.replace(data=section.replace(val_fraction=0))  # Every label is cross-validated.
    config = config.replace(task=task)
    if config.task.type == "classify" and not (config.train.epochs or config.train.steps):
        config = config.fill({"task.tune": "head"})
    from modelyard.engine import trainer
    from modelyard.runs.files import write_text
    from modelyard.runs.report.standalone import findings_page

    with new_folder(to) as folder:
        done = trainer.prepare(registry.task_class(task.type), config, folder)
        title = unsigned(os.fspath(data)) if not isinstance(data, Mapping) else "data"
        page = findings_page("audit", title, done._audit_panels(_AUDITED), advice=_AUDIT_ADVICE)
        write_text(folder / "report.html", page)
