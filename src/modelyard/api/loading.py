"""Opens trained models for prediction."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelyard.api.configs import load_config
from modelyard.api.sources import ModelSource, find_model, pretrained
from modelyard.arguments import StrPath, as_path, checked
from modelyard.errors import InputError
from modelyard.runs.schema import Checkpoint, Variant
from modelyard.tasks import registry
from modelyard.tasks.inpaint.checkpoint.config import is_checkpoint

if TYPE_CHECKING:
    from torch import nn

    from modelyard.engine.task import Predictor
    from modelyard.runs.weights import Weights


def load(
    path: StrPath,
    *,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
    backbone: "nn.Module | None" = None,
    **options: Any,
) -> "Predictor":
    """Open a run or an export for prediction. No code in it is run.

    - `path`: a run or an export. A language model may also be `hf://OWNER/NAME`, a folder that
      transformers or peft saved, or LLaMA-Factory's inference file. A generator may be a
      DeepPrivacy2 checkpoint, with the option `config` for the config that trained it.
    - `checkpoint`, `weights`: which of a run's weights to open.
    - `backbone`: the module that `train` was given, if any.
    - `options`: the flags of the command `predict` that the task takes, with underscores for
      hyphens, such as `device`, `unknown_rate` or `max_new_tokens`.

    For a run or an export, only the frozen base model of an adapter or an operator is downloaded.
    """
    return open_predictor(
        find_model(as_path(path, "path")), checkpoint, weights, backbone, **options
    )


def open_predictor(
    source: ModelSource,
    checkpoint: Checkpoint = None,
    weights: Variant = None,
    backbone: "nn.Module | None" = None,
    **options: Any,
) -> "Predictor":
    trained: Weights | Path
    if is_checkpoint(source.path) and checkpoint is None and weights is None:
        trained = _deepprivacy2(source.path, options.pop("config", None))
        card = trained.card
    elif "config" in options:
        raise InputError("--config describes a DeepPrivacy2 checkpoint. A run has its own.")
    else:
        card, trained = stored_model(source, checkpoint, weights)
    stored = trained if isinstance(trained, Path) else trained.tensors
    predictor = registry.task_class(task_of(card, source.path)).predictor
    if "to" not in inspect.signature(predictor).parameters:
        options.pop("to", None)  # such a task's results come with no files
    with with_backbone(card, backbone):
        return predictor(card, stored, **taken(predictor, {**source.sampling, **options}, card))


def _deepprivacy2(path: Path, config: StrPath | None) -> "Weights":
    from modelyard.tasks.inpaint.checkpoint.weights import read_described
    from modelyard.tasks.inpaint.config import InpaintConfig

    task = None if config is None else load_config(config).task
    if task is not None and not isinstance(task, InpaintConfig):
        raise InputError(f"{config} trains no generator. Give the one that {path} was made with.")
    return read_described(path, task)


def stored_model(
    source: ModelSource, checkpoint: Checkpoint, weights: Variant
) -> "tuple[dict[str, Any], Weights | Path]":
    """A model's card, and its weights, or else its path if another library must read it."""
    from modelyard.runs.weights import other_format, read_weights

    if source.task:
        trained = pretrained(source.task, checkpoint, weights)
    elif checkpoint is None and weights is None and (other := other_format(source.path)):
        return source.card, other
    else:
        trained = read_weights(source.path, checkpoint, weights)
    return trained.card, trained


def with_backbone(card: Mapping[str, Any], backbone: Any) -> AbstractContextManager[None]:
    if backbone is not None and card.get("backbone", {}).get("library") != "python":
        raise InputError("backbone= is for a run that was trained with one. Remove it.")
    return checked(backbone=backbone).active()


def taken(
    function: Callable[..., Any], options: dict[str, Any], card: Mapping[str, Any]
) -> dict[str, Any]:
    if unknown := options.keys() - inspect.signature(function).parameters.keys():
        names = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(unknown))
        raise InputError(f"the task {card['task']} does not take {names}")
    return options


def task_of(card: Mapping[str, Any], path: Path) -> str:
    if "task" not in card:
        raise InputError(f"{path} was not written by modelyard. Give a run or an export.")
    return card["task"]


def compose(
    expression: str,
    operators: Mapping[str, StrPath] | None = None,
    inputs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Run a tree of operators, and return a result with an `embedding` for each combination.

    - `expression`: the tree, such as `scene(texture(a.jpg, b.jpg), c.jpg)`.
    - `operators`: a run or an export for each operator that the tree names. Unless they are given
      here, `texture`, `scene`, `union` and `instruct` are pOps' published operators.
    - `inputs`: values for the other words of the tree. Each is a path, a Pillow image, bytes, an
      embedding as a tensor, or a text.
    - `options`: the flags of the command `compose`, such as `seed`, `gallery` and `to`, or the keys
      of the job `compose`.
    """
    from modelyard.tasks.operator.compose.composer import compose

    return compose(expression, operators or {}, inputs, **options)
