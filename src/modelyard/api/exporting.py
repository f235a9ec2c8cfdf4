"""Writes a trained model for use elsewhere."""

import inspect
import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from modelyard.api.evaluation import scoring_config
from modelyard.api.loading import taken, task_of, with_backbone
from modelyard.api.sources import ModelSource, find_model, pretrained
from modelyard.arguments import StrPath, as_path
from modelyard.data.storage.new_folder import new_folder, require_empty
from modelyard.engine.config import EvaluationConfig, RuntimeConfig
from modelyard.errors import InputError
from modelyard.runs.schema import Checkpoint, Variant
from modelyard.tasks import registry
from modelyard.tasks.registry import FORMATS, Format

if TYPE_CHECKING:
    from torch import nn

    from modelyard.engine.scorer import Scorer
    from modelyard.runs.weights import Weights

_MAX_DROP = 0.05


def export(
    run: StrPath | ModelSource,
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
    """Write a run's model into the new folder `to`, with a model card and a `card.json`.

    - `format`: each task's page says which formats it writes.
    - `checkpoint`, `weights`: which of the run's weights to write.
    - `backbone`: the module that `train` was given, if any.
    - `quantize`: makes an ONNX model smaller. The result is scored on `data`, or else on the run's
      validation data. Nothing is written if its first score falls by more than `max_drop`, which is
      0.05 by default.
    - `options`: the task's own, such as `merge` and `dtype` for a `vlm`.
    """
    from modelyard.runs.export.model_card import write_model_card
    from modelyard.runs.files import require_utf8
    from modelyard.runs.folder import WEIGHTS, RunFolder
    from modelyard.runs.weights import finish_export, other_format, read_weights

    source = run if isinstance(run, ModelSource) else find_model(as_path(run, "run"))
    run, to = source.path, as_path(to, "to")
    if (source.task or source.exporting) and format == "safetensors":
        format = "hf"  # Our own format holds only what a run has trained.
    options = {
        key: source.exporting[key] for key in ("merge", "dtype") if key in source.exporting
    } | options
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    if quantize not in (None, "int8", "fp16") or (quantize and format != "onnx"):
        raise InputError("--quantize is int8 or fp16, and goes with --format onnx.")
    if not quantize and (data, max_drop) != (None, None):
        raise InputError("--data and --max-drop are for scoring what --quantize writes.")
    if data is not None:
        as_path(data, "data")
    require_empty(to)
    require_utf8(to)
    if other_format(run) and not RunFolder(run).exists():
        raise InputError(f"{run} is in another library's format. Export from its run instead.")
    if source.task:
        trained = pretrained(source.task, checkpoint, weights)
    else:
        trained = read_weights(run, checkpoint, weights)
    task = registry.task_class(task_of(trained.card, run))
    trained = task._exported(trained, format)
    with with_backbone(trained.card, backbone), ExitStack() as stack:
        scorer = stack.enter_context(_validating(run, trained, data)) if quantize else None
        folder = stack.enter_context(new_folder(to))
        if format == "safetensors":
            if hf_only := options.keys() & inspect.signature(task.export).parameters.keys():
                raise InputError(f"--{min(hf_only)} goes with --format hf. Add that.")
            taken(trained.write, options, trained.card)
            trained.write(folder / WEIGHTS)
        else:
            options = taken(task.export, options, trained.card)
            task.export(trained.card, trained.tensors, folder, format, **options)
        drop = _MAX_DROP if max_drop is None else max_drop
        quantized = scorer and quantize and scorer.task._quantize(scorer, folder, quantize, drop)
        finish_export(folder, trained.card)
        if not (folder / "README.md").exists():  # a task may write its own
            name = to.resolve().name
            info = task._model_info(trained.card, name, folder, format)
            if quantized:
                other = None if data is None else os.fspath(data)
                quantized.add_to(info, "privacy" in trained.card, other)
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
    if data is not None and len(trained.card.get("routines", ())) > 1:
        raise InputError(
            "A model with several routines is scored on its run's data. Remove --data."
        )
    if data is None and not folder.exists():
        raise InputError(f"A quantised model is scored, and {run} has no data. Add --data DIR.")
    config = scoring_config(ModelSource(run), (), None if data is None else os.fspath(data), None)
    runtime = RuntimeConfig(device="cpu", precision="fp32")
    config = config.replace(runtime=runtime, evaluation=EvaluationConfig())
    return scoring(kind, config, trained.card, folder)
