"""DeepPrivacy2's training configs, as the calls that running them has recorded."""

import math
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from modelyard.dialects.deepprivacy2 import anonymizer, data, discriminators, generators
from modelyard.dialects.deepprivacy2.calls import DUMMIES, run_folder
from modelyard.dialects.python import MARK, running
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.dialects.stand_ins import instantiate, name_of

_SECTIONS = ("train", "data", "generator", "discriminator", "loss_fnc", "G_optim", "D_optim", "EMA")
_OPTIMIZERS = {"Adam": ("adam", 0.0), "AdamW": ("adamw", 0.01)}  # with torch's weight decay
_KERNELS = (
    *("bias_act_plugin_enabled", "grid_sample_gradfix_enabled", "conv2d_gradfix_enabled"),
    *("channels_last", "compile_G", "compile_D"),
)


def recognises(file: SourceConfig) -> bool:
    return bool(file.peek(MARK))


def translate(file: SourceConfig) -> Translation:
    file.resolve_references()
    file.omit(MARK)
    file.ignored("no published weights are downloaded", "common.model_url", "common.model_md5sum")
    used: tuple[str, ...]
    if (
        file.peek("anonymizer")
        or file.peek("detector")
        or name_of(file.peek("generator")) in DUMMIES
    ):
        used, translation = ("anonymizer", "detector", "generator"), anonymizer.translate(file)
    else:
        used, translation = _SECTIONS, _training(file)
    for name in file.names():
        is_known = name in (*used, "common", MARK) or file.is_read(name)
        if not is_known and file.written(name) is not None:
            file.ignored("DeepPrivacy2 reads no section of this name", name)
    return translation


def _training(file: SourceConfig) -> Translation:
    if missing := [name for name in _SECTIONS if file.written(name) is None]:
        file.note(f"the file is one part of a config, so defaults stand for {', '.join(missing)}")
    task = {"type": "anonymize", **data.translate(file)}
    task |= {"generator": generators.translate(file), **discriminators.translate(file)}
    keys = {"generator": "G_optim", "discriminator": "D_optim"}
    optimizers = {name: _optimizer(file, key) for name, key in keys.items() if file.peek(key)}
    config = {"task": task, "optimizers": optimizers, "tracking": _tracking(file), **_loop(file)}
    if limit := task.pop("limit", None):
        config["evaluation"]["limit"] = limit
    root = file.get("common.output_dir", str, "outputs")
    file.only("train.discriminator_init_cfg", (None,), "only a generator is grown")
    if earlier := file.get("train.generator_init_cfg", str):
        config["init_from"] = run_folder(Path(earlier), root)
        file.note(
            f"it starts from the run of {earlier}: train that into {config['init_from']} first, or "
            "set init_from. That run's discriminator is kept only if both networks are the same"
        )
    return Translation(config, out=run_folder(file.path or Path("run"), root))


def _optimizer(file: SourceConfig, key: str) -> dict[str, Any]:
    with running(file.path):
        call = instantiate(file.get(key, dict[str, Any]))
    if name_of(call) not in _OPTIMIZERS:
        file.refuse(key, f"it makes {name_of(call) or call!r}, not torch's Adam or AdamW")
        return {}
    kind, decay = _OPTIMIZERS[str(name_of(call))]
    section = {"type": kind, "lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": decay}
    for name, value in call.items():
        if name in ("lr", "betas", "eps", "weight_decay"):
            section[name] = value
        elif name not in ("_target_", "fused", "foreach"):
            file.refuse(f"{key}.{name}", "only lr, betas, eps and weight_decay are supported")
    return section | ({"no_decay": []} if section["weight_decay"] else {})


def _loop(file: SourceConfig) -> dict[str, Any]:
    batch = file.get("train.batch_size", PositiveInt, 32)
    validation = f"{file.get('train.ims_per_val', PositiveInt, 200_000)} samples"
    ramp = file.get("EMA.rampup", PositiveFloat, None if file.peek("EMA") else 0.05)
    file.ignored("loss scaling is automatic", "train.amp.scaler_D", "train.amp.scaler_G")
    file.ignored("it only picks kernels", *(f"train.{name}" for name in _KERNELS))
    file.ignored("the first process's buffers are saved", "train.broadcast_buffers")
    halved = file.get("train.fp16_ddp_accumulate", bool, False)
    return {
        "seed": file.get("train.seed", int, 0),
        "train": {
            "steps": math.ceil(file.get("train.max_images_to_train", PositiveInt, 12e6) / batch),
            "batch_size": batch,
            "log_every": f"{file.get('train.ims_per_log', PositiveInt, 1024)} samples",
            "ema": {"ramp": ramp, "warmup": ramp is not None},
        },
        "evaluation": {"every": validation},
        "checkpoint": {"every": validation, "keep": 3},
        "runtime": {
            "precision": "auto" if file.get("train.amp.enabled", bool, True) else "fp32",
            "parallel": {"reduce_dtype": "fp16" if halved else "fp32"},
        },
    }


def _tracking(file: SourceConfig) -> dict[str, Any]:
    file.ignored("a tracker's run is named after its folder", "common.experiment_name")
    backends = file.get("common.logger_backend", list[str], [])  # the others are always on
    return {
        "to": [name for name in backends if name in ("wandb", "tensorboard")],
        "project": file.get("common.wandb_project", str, "modelyard"),
    }
