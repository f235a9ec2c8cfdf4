"""The nested YAML of MindSpeed-MM's FSDP trainer."""

import math
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import ONLY_SPEED, Keys, given
from modelyard.dialects.mindspeed import scope
from modelyard.dialects.mindspeed.data import read_task
from modelyard.dialects.mindspeed.runtime import feature, read_runtime
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.optim.config import Share

_MODEL = "model.model_name_or_path"
_PROCESSOR = "data.dataset_param.preprocess_parameters.model_name_or_path"
_TRACKER = "latest_checkpointed_iteration.txt"
_QWEN_TOWER = {"model.visual", "visual", "thinker.audio_tower"}  # It holds the projector too.
_THINKER_PART = re.compile(
    r"^(thinker\.)?(?=visual|audio_tower|lm_head|model\.(layers|embed|norm))"
)
_LOSSES = {
    "raw": "per_micro_batch",
    "default": "per_micro_batch",
    "per_sample_loss": "per_sample",
    "per_token_loss": "per_token",
}


def recognises(file: SourceConfig) -> bool:
    blocks = "training" in file.names() and file.peek(_MODEL)
    blocks = blocks or "gpt_args" in file.names()
    return bool(blocks or file.peek("data.dataset_param") or file.peek("parallel.fsdp_plan"))


def translate(file: SourceConfig) -> Translation:
    scope.check(file)
    get = Keys(file, "training").get
    runtime, copies, why = read_runtime(file)
    micro = get("micro_batch_size", PositiveInt, 1)
    accumulation = get("gradient_accumulation_steps", PositiveInt, 1)
    steps, epochs = get("train_iters", PositiveInt, 10000), get("train_epochs", PositiveFloat)
    if epochs:
        Keys(file, "training").ignored("train_epochs overrides it", "train_iters")
    length = common.length(file, None if epochs else steps, epochs)
    out, validated = get("save", str), get("val_interval", NonNegativeInt, 0)
    if saved := get("save_interval", NonNegativeInt, 1 if out else 0):
        common.note_checkpoints(file)
    Keys(file, "training").ignored(ONLY_SPEED, "val_micro_batch_size")
    Keys(file, "training").ignored(
        "a checkpoint is always whole, in safetensors; `export --format hf` writes a model",
        "no_load_optim no_load_rng no_save_optim no_save_rng save_format save_async",
        "save_ckpt_dtype load_strict load_rank0_and_broadcast ckpt_manager",
    )
    task = read_task(file, bool(validated))
    task |= {"type": "vlm", "model": task["model"] | _model(file), "answers": None}
    task |= {"lora": _lora(file), "freeze": _freeze(file), **_loss(file, micro)}
    optimizer = _optimizer(file)
    config = {
        "seed": get("seed", NonNegativeInt, 42),
        "task": task,
        "train": {
            **length,
            "batch_size": common.global_batch(file, micro, accumulation, copies, why),
            "micro_batch_size": micro,
            "log_every": get("log_interval", PositiveInt, 1),
        },
        "optimizer": optimizer,
        "schedule": _schedule(file, optimizer["lr"], length.get("steps")),
        "evaluation": given(every=validated or None),
        "checkpoint": given(every=saved or None),
        "runtime": runtime,
    }
    return Translation(config, out)


def pattern(text: str) -> str:
    """Their pattern in our syntax; as a regular expression if it has a range or a `?`."""
    if not re.search(r"\?|\{\d+-\d+\}", text):
        return re.sub(r"\{\*\}|\*", lambda match: "**" if match[0] == "*" else "*", text)

    def piece(match: re.Match[str]) -> str:
        if match[1]:
            return f"({'|'.join(map(str, range(int(match[1]), int(match[2]) + 1)))})"
        return {"{*}": r"\d+", "*": ".*", "?": "."}.get(match[0]) or re.escape(match[0])

    return "re:" + re.sub(r"\{(\d{1,4})-(\d{1,4})\}|\{\*\}|.", piece, text)


def _modules(file: SourceConfig, names: list[str]) -> list[str]:
    """Patterns of modules. transformers holds the parts of a thinker under other parents."""
    if file.peek("model.model_id") in ("qwen3_omni_moe", "qwen3_asr"):
        names = [_THINKER_PART.sub("*", name) for name in names]
    return list(map(pattern, names))


def _other_than_model(file: SourceConfig, key: str) -> str | None:
    """The path at `key`, or None if it is the model's path or a YAML alias of it."""
    path, aliased = file.get(key, str), file.written(key) == file.written(_MODEL)
    return None if path == file.peek(_MODEL) or (aliased and path == file.written(key)) else path


def _model(file: SourceConfig) -> dict[str, Any]:
    name, processor = file.get(_MODEL, str), _other_than_model(file, _PROCESSOR)
    if name is None:
        file.error(_MODEL, "missing. Give the model's folder or hub id.")
    if weights := _weights(file):
        name, processor = weights, processor or name
    common.untrusted(file, "model.trust_remote_code")
    Keys(file, "model").ignored("it only picks a kernel", scope.KERNELS)
    file.off("multi-token prediction layers are not trained.", "model.mtp_num_layers")
    file.ignored("there are no multi-token prediction layers", "model.mtp_loss_scaling_factor")
    own = [path for path in file.get("training.plugin", Names, []) if "mindspeed_mm" not in path]
    file.ignored("plugins never run; the built-in models and readers do", "training.plugin")
    if own:
        file.refuse("training.plugin", f"{own[0]} is code for MindSpeed-MM. Take it off the list.")
    flash = dict.fromkeys(["flash_attention_2", "flash_attention_3"], "auto")
    attention = common.attention(file, "model.attn_implementation", {"eager": "eager", **flash})
    return given(name=name, processor=processor, attention=attention)


def _weights(file: SourceConfig) -> str | None:
    """What `load` names, if it is a transformers model other than the named one."""
    key = "training.load"
    load = _other_than_model(file, key)
    form = file.get("training.load_format", Literal["auto", "hf", "dcp"], "auto")
    if load is None:
        return None
    if form == "hf" or (form == "auto" and Path(load, "config.json").is_file()):
        return load
    tracker = Path(load, _TRACKER)
    trained = tracker.is_file() and tracker.read_bytes().strip() != b"release"
    if trained or re.search(r"iter_\d+/?$", load):
        file.refuse(key, "MindSpeed-MM's checkpoints are not read. Convert it to the hf format.")
    elif load == file.peek("training.save"):
        file.ignored("the same command always resumes its run", key)
    else:
        file.ignored(f"it is no model in the hf format; the weights are those of {_MODEL}", key)
    return None


def _freeze(file: SourceConfig) -> dict[str, Any]:
    names = file.get("model.freeze", Names, [])
    tower = not _QWEN_TOWER.isdisjoint(names)
    modules = _modules(file, [name for name in names if name not in _QWEN_TOWER])
    return {"vision": tower, "projector": tower, "modules": modules}


def _lora(file: SourceConfig) -> dict[str, Any] | None:
    get = Keys(file, "training.lora").get
    if not get("enable", bool, False):
        file.ignored("LoRA is not enabled", "training.lora")
        return None
    Keys(file, "training.lora").ignored("`export --format hf` writes the adapter", "lora_save_only")
    reason = "adapters go on linear layers only."
    file.only("training.lora.disable_peft_moe_conversion", (True,), reason)
    targets = get("target_modules", Names, ["q_proj", "k_proj", "v_proj"])
    return given(
        rank=get("rank", PositiveInt, 8),
        alpha=get("alpha", PositiveFloat, 16),
        dropout=get("dropout", Share),
        targets="all" if targets == ["all-linear"] else _modules(file, targets),
        init=get("init_lora_weights", bool | str),
        adapter=get("pretrained_lora_path", str),
    )


def _loss(file: SourceConfig, micro: int) -> dict[str, Any]:
    get = Keys(file, feature(file, "loss_cfg")).get
    loss = _LOSSES[get("loss_type", Literal[*_LOSSES], "raw")]
    plan, chunk = feature(file, "chunkloss_plan"), None
    Keys(file, plan).ignored_unless_read("the head always runs in chunks")
    if file.get(feature(file, "enable_chunk_loss"), bool):
        chunk = file.get(f"{plan}.chunk_size", PositiveInt, 1024)
    if file.get(feature(file, "enable_dynamic_chunk_loss"), bool):
        share = file.get(f"{plan}.total_chunk_size", PositiveInt, 4096) // micro
        chunk = 2 ** max(0, share.bit_length() - 1)
    router = get("router_aux_loss_coef", NonNegativeFloat)
    return given(loss=loss, loss_chunk_size=chunk, router_loss=router)


def _optimizer(file: SourceConfig) -> dict[str, Any]:
    get = Keys(file, "training").get
    muon = get("optimizer", Literal["adamw", "adamw_swap", "muon"], "adamw") == "muon"
    if file.peek("training.optimizer") == "adamw_swap":
        file.note("adamw_swap is AdamW here. fsdp_plan.cpu_offload keeps its state on the host.")
    Keys(file, "training").ignored(ONLY_SPEED, "adam_fused clip_grad_foreach")
    Keys(file, "training").ignored("it is for muon", "muon_momentum ns_steps matched_adamw_rms")
    if muon:
        file.only("training.ns_steps", (5,), "muon takes 5 Newton-Schulz steps.")
        file.only("training.matched_adamw_rms", (0.2,), "muon's updates have an RMS of 0.2.")
    scales: dict[str, float] = {}
    for number in file.names("training.lr_scaling_plan"):
        rule = f"lr_scaling_plan.{number}"
        if (match := get(f"{rule}.match", re.Pattern[str])) is None:
            file.error(f"training.{rule}.match", "missing. Give a regular expression.")
        else:
            scale = get(f"{rule}.scale", NonNegativeFloat, 1.0)
            scales.setdefault(f"re:(?:{match.pattern}).*", scale)
    if not file.peek("training.lr_scaling_plan"):
        get("lr_scaling_plan", list)
    return given(
        type="muon" if muon else "adamw",
        lr=get("lr", PositiveFloat, 5e-5),
        betas=[get("adam_beta1", Share, 0.9), get("adam_beta2", Share, 0.999)],
        eps=get("adam_eps", PositiveFloat, 1e-8),
        momentum=get("muon_momentum", Share) if muon else None,
        weight_decay=get("weight_decay", NonNegativeFloat, 0),
        no_decay=_spared(file),
        clip_norm=get("clip_grad", NonNegativeFloat, 1.0) or None,
        lr_scale=scales,
    )


def _spared(file: SourceConfig) -> list[str]:
    """Modules are given by class or by pattern, and parameters by a part of their name."""
    spared = [
        "norms" if name.lower().endswith("norm") and "." not in name else pattern(f"{name}.*")
        for name in file.get("training.no_decay_modules", Names, [])
    ]
    for name in file.get("training.no_decay_params", Names, []):
        spared.append(
            {"bias": "biases", "norm": "norms"}.get(name) or pattern(f"*{name.strip('*')}*")
        )
    return list(dict.fromkeys(spared))


def _schedule(file: SourceConfig, lr: float, steps: int | None) -> dict[str, Any]:
    get = Keys(file, "training").get
    shape = get("lr_decay_style", Literal["constant", "linear", "cosine"], "constant")
    schedule = {
        "type": shape,
        "warmup": common.warmup(get("lr_warmup_ratio", Share, 0), steps, math.floor),
        "warmup_from": get("lr_start", NonNegativeFloat, 0) / lr,
    }
    Keys(file, "training").ignored(f"the schedule is {shape}", "lr_min lr_decay_ratio")
    if shape != "constant":
        schedule["floor"] = get("lr_min", NonNegativeFloat, 0) / lr
    if shape == "cosine" and (end := get("lr_decay_ratio", PositiveFloat, 1)) != 1:
        schedule["end"] = end if end < 1 or not steps else int(end * steps)
    return schedule
