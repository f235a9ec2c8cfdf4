"""The image classifier of the TensorFlow Model Garden (official/legacy/image_classification)."""

import re
from typing import Any, Literal

from pydantic import PositiveInt

from modelyard.dialects.garden.classifier.datasets import Epochs, read_datasets
from modelyard.dialects.garden.classifier.recipe import read_average, read_optimizer, read_rate
from modelyard.dialects.garden.classifier.task import Family, read_task
from modelyard.dialects.garden.flags import lay_flags, lay_params_override
from modelyard.dialects.garden.shared import (
    TUNING,
    Dtype,
    adapt_to_privacy,
    initial_weights,
    read_runtime,
    refuse_native_batch,
)
from modelyard.dialects.keys import Keys, agreed, given
from modelyard.dialects.source_config import SourceConfig, Translation

_Mode = Literal["train_and_eval", "train", "eval", "continuous_eval", "export_only", "export"]
_Metric = Literal["accuracy", "acc", "top_1", "top_5", "top_5_accuracy"]
_FLAGS = {
    "model_dir": ["model_dir"],
    "mode": ["mode"],
    "data_dir": ["train_dataset.data_dir", "validation_dataset.data_dir"],
    "log_steps": ["train.time_history.log_steps"],
    "run_eagerly": ["runtime.run_eagerly"],
    "tpu": ["runtime.tpu"],
}


def recognises(file: SourceConfig) -> bool:
    signs = ("train_dataset.builder", "validation_dataset", "model.model_params", "model.optimizer")
    return "model_type" in file.flags or any(file.peek(key) for key in signs)


def translate(file: SourceConfig) -> Translation:
    lay_params_override(file)
    lay_flags(file, _FLAGS)
    root = Keys(file)
    train, evaluation = root / "train", root / "evaluation"
    family = _family(file)
    # The files of 2020 have these two under runtime.
    mode = root.get("mode", _Mode, root.get("runtime.mode", _Mode, "train_and_eval"))
    out = root.get("model_dir", str, root.get("runtime.model_dir", str))

    root.ignored("train_dataset.dtype sets the precision", "runtime.mixed_precision_dtype")
    dtype = root.get("train_dataset.dtype", Dtype, "float32")
    runtime, replicas = read_runtime(root / "runtime", dtype)
    skip_eval = evaluation.get("skip_eval", bool, False)
    sets = read_datasets(root, replicas, skip_eval)
    task = read_task(root, family, sets)
    metrics = train.get(
        "metrics", list[_Metric] | dict[_Metric, bool | None], ["accuracy", "top_5"]
    )
    names = [name for name in metrics if isinstance(metrics, list) or metrics[name]]
    task["log_accuracy"] = any("5" not in name for name in names)
    task["log_top5"] = any("5" in name for name in names)

    length = train.get("epochs", PositiveInt, 500 if family == "efficientnet" else 90)
    between = evaluation.get("epochs_between_evals", PositiveInt, 1)
    eval_steps = evaluation.get("steps", PositiveInt)
    epochs = sets.epochs
    lr, schedule = read_rate(root / "model.learning_rate", family, sets.batch_size, epochs)
    config = given(
        init_from=_weights(root / "model.model_params") if family == "efficientnet" else None,
        task=task,
        train=given(
            **({"steps": length * epochs.steps} if epochs.steps else {"epochs": length}),
            batch_size=sets.batch_size,
            micro_batch_size=_micro_batch(root, family, sets.batch_size, sets.replicas),
            log_every=train.get("time_history.log_steps", PositiveInt, 100),
            ema=read_average(root / "model.optimizer"),
        ),
        optimizer=read_optimizer(root / "model.optimizer", family) | {"lr": lr},
        schedule=schedule,
        evaluation=given(
            every=epochs.interval(length if skip_eval or mode == "train" else between),
            limit=eval_steps and eval_steps * sets.val_batch_size,
            final="last",
        ),
        runtime=runtime,
        **_callbacks(train, epochs, length),
    )
    refuse_native_batch(root, "train_dataset.batch_size")
    adapt_to_privacy(root, config)
    if mode.startswith("export"):
        return Translation(config, out, "export", _export(root / "export", epochs))
    root.ignored("the mode is not export_only", "export.checkpoint", "export.destination")
    action: Any = {"eval": "eval", "continuous_eval": "watch"}.get(mode, "train")
    return Translation(config, out, action)


def _family(file: SourceConfig) -> Family:
    if (dataset := file.flag("dataset")) not in (None, "imagenet"):
        file.error("", f"--dataset={dataset}: only imagenet has defaults. Use it for any data.")
    names = [file.flag("model_type"), agreed(file, ["model.name", "model.model_name"], str)]
    names += [file.get("model_name", str), file.peek("model.model_params.model_name")]
    families: tuple[Family, ...] = ("efficientnet", "resnet", "vgg")
    texts = [str(name).lower() for name in names if name]
    found = [family for family in families if any(text.startswith(family) for text in texts)]
    if len(found) != 1 or not all(text.startswith(families) for text in texts):
        file.error(
            "model.name",
            f"--model_type and the file must name one model, of {', '.join(families)}; "
            f"they name {', '.join(dict.fromkeys(texts)) or 'none'}.",
        )
    return found[0] if found else "resnet"


def _weights(params: Keys) -> str | None:
    params.ignored("the files show their format", "weights_format")
    return initial_weights(params, "model_weights_path")


def _micro_batch(root: Keys, family: Family, batch_size: int, replicas: int) -> int | None:
    """The samples that share BatchNorm's statistics in Garden, however many devices there are."""
    key, shared = "model.model_params.overrides.batch_norm", 1
    if family == "efficientnet" and root.get(key, Literal["default", "tpu"]) == "tpu":
        shared = max(8, replicas // 8) if replicas > 8 else 1
    return max(1, batch_size * shared // replicas) if replicas > 1 else None


def _callbacks(train: Keys, epochs: Epochs, length: int) -> dict[str, Any]:
    train.ignored(TUNING, "set_epoch_loop")
    train.ignored(
        "the rate and the examples per second are always logged",
        *("tensorboard.track_lr", "callbacks.enable_time_history"),
    )
    train.ignored("every run can resume", "callbacks.enable_backup_and_restore")
    if not train.get("resume_checkpoint", bool, True):
        train.ignored("a run always resumes; use a new --model_dir", "resume_checkpoint")
    sections: dict[str, Any] = {}
    if train.get("callbacks.enable_checkpoint_and_export", bool, True):
        sections["checkpoint"] = {"every": epochs.interval(1), "keep": length}
    if train.get("callbacks.enable_tensorboard", bool, True):
        images = train.get("tensorboard.write_model_weights", bool, False)
        sections["tracking"] = {"to": ["tensorboard"], "weight_images": images}
    else:
        train.ignored("TensorBoard is off", "tensorboard.write_model_weights")
    return sections


def _export(export: Keys, epochs: Epochs) -> dict[str, Any]:
    arguments = {"to": export.need("destination", str, ""), "checkpoint": "last"}
    name = export.get("checkpoint", str) or "last"
    if step := re.fullmatch(r"(.*step-)?(\d{1,15})/?", name):
        arguments["checkpoint"] = int(step[2])
    elif epochs.steps and (epoch := re.search(r"model\.ckpt-(\d{1,9})$", name)):
        arguments["checkpoint"] = int(epoch[1]) * epochs.steps
    elif name in ("best", "last"):
        arguments["checkpoint"] = name
    else:
        export.error("checkpoint", "expected best, last, or one of the run's checkpoints/step-N.")
    return arguments
