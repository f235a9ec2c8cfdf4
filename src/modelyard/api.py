"""The Python API, on which the commands are built. torch is imported only once it is needed."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from modelyard.config.document import Document
from modelyard.config.dump import changes, outside
from modelyard.config.references import escape
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks import registry

if TYPE_CHECKING:
    from modelyard.engine.task import Predictor

StrPath = str | os.PathLike[str]
Checkpoint = Literal["best", "last"] | int | None
Variant = Literal["ema", "raw"] | None
Scores = dict[str, dict[str, float]]

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_EVAL_KEYS = ("runtime", "train.batch_size", "train.micro_batch_size")


def load_config(source: StrPath | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config[Any]:
    """Read and check a config: a YAML file, a mapping, or the location of labelled images.

    Each override is `dotted.key=value`. Raises InputError with all that is wrong.
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    if isinstance(source, Mapping):
        document = Document.load(source, overrides)
    elif _is_data(location := os.fspath(source)):
        document = Document.load({"task": {"data": escape(location)}}, overrides)
    else:
        document = Document.load(Path(location), overrides)
    try:
        task = registry.config_class(str(document.peek("task.type") or "classify"))
    except InputError as error:
        raise document.error("task.type", str(error)) from None
    return document.build(Config[task])  # type: ignore[valid-type]


def _is_data(location: str) -> bool:
    path = Path(location)
    if (path / "run.json").is_file():
        raise InputError(
            f"{path} is a run. To resume it: train {path / 'config.yaml'} --out {path}"
        )
    if path.is_file():
        return path.suffix.lower() in (".csv", ".tsv", ".txt", ".tar")
    return path.is_dir() or path.suffix.lower() not in _CONFIG_SUFFIXES


def train(
    config: Config[Any] | StrPath | Mapping[str, Any], out: StrPath, overrides: Sequence[str] = ()
) -> Scores:
    """Train into the folder `out`, or resume the run that it holds. Returns the final scores."""
    if isinstance(config, Config):
        config = load_config(config.model_dump(mode="json"), overrides) if overrides else config
    else:
        config = load_config(config, overrides)
    from modelyard.engine import jobs

    return jobs.train(registry.task_class(config.task.type), config, Path(out))


def check(config: Config[Any]) -> Config[Any]:
    """Check the data and try one batch. Returns the config with each `auto` of the recipe set."""
    from modelyard.engine import jobs

    return jobs.check(registry.task_class(config.task.type), config)


def evaluate(
    run: StrPath,
    overrides: Sequence[str] = (),
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
) -> Scores:
    """Score a run's weights on its held-out sets, or on others that the overrides name.

    Test sets are scored for the final weights only, so that they cannot choose a checkpoint.
    """
    from modelyard.runs.folder import RunFolder

    folder = RunFolder(Path(run))
    finished = folder.info()["status"] == "finished"
    saved, config = load_config(folder.config), load_config(folder.config, overrides)
    changed = changes(saved, config)
    allowed = [*(f"task.{key}" for key in config.task.data_keys), *_EVAL_KEYS]
    if keys := outside(changed, allowed):
        raise InputError(f"eval cannot change {', '.join(keys)}. It takes {', '.join(allowed)}.")
    from modelyard.engine import jobs
    from modelyard.runs.weights import read_weights

    trained = read_weights(folder.path, checkpoint, weights)
    final = finished and checkpoint is None and weights is None
    return jobs.evaluate(registry.task_class(config.task.type), config, trained, test=final)


def load(path: StrPath, *, checkpoint: Checkpoint = None, weights: Variant = None) -> "Predictor":
    """Open a run or an export for prediction. No code in it is run, and nothing is downloaded."""
    from modelyard.runs.weights import ONNX, read_card, read_weights

    path = Path(path)
    if (path / ONNX).is_file():
        path /= ONNX
    if path.suffix == ".onnx" and checkpoint is None and weights is None:
        card = read_card(path)
        return registry.task_class(_task_of(card, path)).predictor(card, path)
    trained = read_weights(path, checkpoint, weights)
    return registry.task_class(_task_of(trained.card, path)).predictor(
        trained.card, trained.tensors
    )


def _task_of(card: Mapping[str, Any], path: Path) -> str:
    if "task" not in card:
        raise InputError(f"{path} was not written by modelyard. Give a run or an export.")
    return card["task"]


def export(
    run: StrPath,
    to: StrPath,
    format: Literal["safetensors", "onnx", "hf"] = "safetensors",
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
) -> None:
    """Write a run's model into the folder `to`, with a card.json that says how to use it."""
    from modelyard.runs.files import write_json
    from modelyard.runs.folder import WEIGHTS
    from modelyard.runs.weights import FORMAT, read_weights

    to = Path(to)
    if format not in ("safetensors", "onnx", "hf"):
        raise InputError(f"there is no format {format!r}. Choose from safetensors, onnx, hf.")
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder. Choose another, or remove it.")
    trained = read_weights(Path(run), checkpoint, weights)
    task = registry.task_class(_task_of(trained.card, Path(run)))
    to.parent.mkdir(parents=True, exist_ok=True)
    # Made beside its place and then moved, so that a failed export leaves nothing behind.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=to.absolute().parent) as scratch:
        folder = Path(scratch)
        if format == "safetensors":
            trained.write(folder / WEIGHTS)
        else:
            task.export(trained.card, trained.tensors, folder, format)
        write_json(folder / "card.json", {"format": FORMAT, **trained.card})
        to.mkdir(exist_ok=True)
        for file in folder.iterdir():
            shutil.move(file, to)
