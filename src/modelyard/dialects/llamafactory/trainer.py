"""The keys of a LLaMA-Factory file that are transformers' TrainingArguments, old and new."""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Json,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import ONLY_SPEED, Keys, given, launched_ranks
from modelyard.dialects.llamafactory import deepspeed
from modelyard.dialects.llamafactory.scope import starting
from modelyard.dialects.source_config import SourceConfig
from modelyard.optim.config import MATRIX_RULES, Share

_RULES = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_torch_npu_fused"], "adamw"),
    **dict.fromkeys(["adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"], "adamw_8bit"),
    **dict.fromkeys(["lion_32bit", "paged_lion_32bit"], "lion"),
    **{name: name for name in ("sgd", "adagrad")},
}
_SHAPES = {
    **{name: name for name in ("linear", "cosine", "polynomial", "constant")},
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
}
_TRACKERS = ("tensorboard", "mlflow", "wandb")
_OTHER_TRACKERS = """
    all azure_ml clearml codecarbon comet_ml dagshub dvclive flyte kubeflow neptune swanlab trackio
"""
_FsdpOption = Literal[
    "full_shard",
    "shard_grad_op",
    "no_shard",
    "hybrid_shard",
    "hybrid_shard_zero2",
    "offload",
    "auto_wrap",
]
_FsdpOptions = Annotated[
    list[_FsdpOption], BeforeValidator(lambda value: value.split() if type(value) is str else value)
]
_IGNORED = {
    ONLY_SPEED: """
        per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches batch_eval_metrics
        eval_use_gather_object dataloader_pin_memory dataloader_persistent_workers use_cache
        dataloader_prefetch_factor dataloader_multiprocessing_context torch_empty_cache_steps
        torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config
        gradient_checkpointing_kwargs activation_checkpointing_kwargs bf16_full_eval fp16_full_eval
        fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap half_precision_backend
    """,
    "the engine sets up its own processes": """
        ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_backend
        ddp_static_graph local_rank accelerator_config average_tokens_across_devices
        ray_run_name ray_storage_path ray_num_workers resources_per_worker placement_strategy
        ray_init_kwargs master_addr master_port
    """,
    "runtime.profile makes a trace": starting("enable_torch_profiler profiler_ profile_modules"),
    "metrics go to metrics.jsonl and report.html in the run folder": """
        plot_loss logging_dir logging_first_step logging_nan_inf_filter log_on_each_node log_level
        log_level_replica disable_tqdm run_name include_num_input_tokens_seen skip_memory_metrics
        include_tokens_per_second include_effective_tokens_per_second print_param_status debug
        include_for_metrics prediction_loss_only
    """,
    "a checkpoint is always whole, in safetensors": """
        save_only_model save_safetensors save_on_each_node enable_jit_checkpoint
        restore_callback_states_from_checkpoint
    """,
    "a run is never overwritten: the same command resumes it": "overwrite_output_dir",
    "epochs run into each other, in an order that the seed decides": """
        dataloader_drop_last dataloader_in_order data_seed ignore_data_skip
    """,
    "validation records are scored at the start and the end": "do_eval eval_on_start eval_delay",
    "the task makes its own batches": "remove_unused_columns label_names length_column_name",
}


def order(file: SourceConfig) -> dict[str, Any]:
    """The task's keys for the order of records."""
    kinds = Literal["random", "sequential", "group_by_length"]
    kind = file.get("train_sampling_strategy", kinds, "random")
    return {
        "shuffle": not file.get("disable_shuffling", bool) and kind != "sequential",
        "group_by_length": file.get("group_by_length", bool) or kind == "group_by_length",
    }


def sections(file: SourceConfig) -> dict[str, Any]:
    """The native config, except for `task`."""
    for reason, names in _IGNORED.items():
        Keys(file).ignored(reason, names)
    unsupported = "label_smoothing_factor neftune_noise_alpha optim_args optim_target_modules"
    file.off("it is not supported.", *unsupported.split(), "parallelism_config")
    reason = "Trainer's checkpoints are not read. A run started here resumes by the same command."
    file.only("resume_from_checkpoint", (True, False), reason)

    steps, epochs = file.get("max_steps", int, -1), file.get("num_train_epochs", PositiveFloat, 3)
    if steps > 0:
        file.ignored("max_steps overrides it", "num_train_epochs")
    length = common.length(file, steps if steps > 0 else None, epochs)
    logged = _every(file, "logging", length, "steps", 500)
    micro = file.get("per_device_train_batch_size", PositiveInt, 8)
    accumulation = file.get("gradient_accumulation_steps", PositiveInt, 1)
    optimizer = _optimizer(file)
    theirs = deepspeed.read(file, micro, accumulation, optimizer.get("clip_norm") or 0)
    if ranks := theirs.ranks:
        why = "DeepSpeed's train_batch_size"
    else:
        ranks = launched_ranks()
        why = f"WORLD_SIZE is {ranks}" if ranks else "one process, since WORLD_SIZE is not set"
    batch = common.global_batch(file, micro, accumulation, ranks or 1, why)
    if search := file.get("auto_find_batch_size", bool, False):
        file.note("auto_find_batch_size sets train.micro_batch_size=auto, not the global batch.")
    if (keep := file.get("save_total_limit", NonNegativeInt) or None) is None:
        common.note_checkpoints(file)
    return {
        "seed": file.get("seed", NonNegativeInt, 42),
        "train": {
            **length,
            "batch_size": batch,
            "micro_batch_size": "auto" if search else micro,
            "log_every": logged,
        },
        "optimizer": optimizer,
        "schedule": _schedule(file, optimizer["lr"], length.get("steps")),
        "evaluation": {"every": _every(file, "eval", length, "no", logged), **_ranking(file)},
        "checkpoint": given(every=_every(file, "save", length, "steps", 500), keep=keep),
        "tracking": _tracking(file),
        "runtime": _runtime(file, theirs),
    }


def _every(
    file: SourceConfig, name: str, length: dict[str, Any], strategy: str, default: Any
) -> Any:
    """An interval from NAME_strategy and NAME_steps, which below 1 is a share of the run."""
    key = f"{name}_strategy"
    if name == "eval" and "evaluation_strategy" in file.names():
        key = "evaluation_strategy"
    strategy = file.get(key, Literal["no", "steps", "epoch", False], strategy) or "no"
    amount = file.get(f"{name}_steps", PositiveFloat)
    if strategy != "steps":
        file.ignored(f"{key} is {strategy}", f"{name}_steps")
    if strategy == "epoch":
        return "1 epoch"
    if strategy == "steps" and (amount is None or amount >= 1):
        return int(amount) if amount else default
    share = amount if strategy == "steps" else 1
    unit, total = next(iter(length.items()))
    if not isinstance(total, int | float) or total <= 0:
        return 1  # A native override set the length, and is validated later.
    return math.ceil(total * share) if unit == "steps" else f"{total * share:.6g} epochs"


def _ranking(file: SourceConfig) -> dict[str, Any]:
    file.only("metric_for_best_model", ("loss", "eval_loss"), "checkpoints are ranked by loss.")
    file.only("greater_is_better", (False,), "checkpoints are ranked by loss.")
    return given(
        patience=file.get("early_stopping_steps", PositiveInt),
        final="best" if file.get("load_best_model_at_end", bool) else "last",
    )


def _optimizer(file: SourceConfig) -> dict[str, Any]:
    name = file.get("optim", str, "adamw_torch")
    if name not in _RULES:
        file.refuse("optim", f"{name} is not supported. Use one of {', '.join(_RULES)}.")
    chosen = [rule for rule in MATRIX_RULES if file.get(f"use_{rule}", bool)]
    if chosen[1:]:
        file.error(f"use_{chosen[1]}", f"use_{chosen[0]} is on too. Keep one.")
    rule = chosen[0] if chosen else _RULES.get(name, "adamw")
    betas = [file.get("adam_beta1", Share, 0.9), file.get("adam_beta2", Share, 0.999)]
    eps = file.get("adam_epsilon", PositiveFloat, 1e-8)
    if rule in ("sgd", "adagrad"):
        file.ignored(f"the optimiser is {rule}", "adam_beta1", "adam_beta2")
        betas = []
    if rule in ("sgd", "adagrad", "lion"):
        file.ignored(f"the optimiser is {rule}", "adam_epsilon")
        eps = None
    keys = given(
        type=rule,
        lr=file.get("learning_rate", PositiveFloat, 5e-5),
        betas=betas or None,
        eps=eps,
        momentum=0 if rule == "sgd" else None,
        weight_decay=file.get("weight_decay", NonNegativeFloat, 0),
        clip_norm=file.get("max_grad_norm", NonNegativeFloat, 1.0) or None,
    )
    Keys(file).ignored("that optimiser is not used", starting("galore_ apollo_"))
    return keys | (_low_rank(file, rule) if rule in ("galore", "apollo") else {})


def _low_rank(file: SourceConfig, rule: str) -> dict[str, Any]:
    if _RULES.get(file.peek("optim"), "adamw") != "adamw":
        file.refuse("optim", f"{rule} takes AdamW in 32 bits only.")
    if file.get(f"{rule}_target", Names, ["all"]) != ["all"]:
        file.refuse(f"{rule}_target", "write all, and spare matrices in optimizer.no_adaptation.")
    file.only(f"{rule}_proj_type", ("std",), "only a matrix's shorter side is projected.")
    options = {
        "rank": file.get(f"{rule}_rank", PositiveInt, 16),
        "interval": file.get(f"{rule}_update_interval", PositiveInt, 200),
        "scale": file.get(f"{rule}_scale", PositiveFloat, 2 if rule == "galore" else 32),
    }
    if rule == "apollo":
        file.off("the scale is applied after the limit on growth.", "apollo_scale_front")
        options["svd"] = file.get("apollo_proj", str) == "svd"
        options["per_tensor"] = file.get("apollo_scale_type", str) == "tensor"
    keys = {"options": options, "no_decay": ["biases"]}  # With these two, it decays RMSNorm too.
    if not file.get(f"{rule}_layerwise", bool):
        return keys
    file.ignored(f"with {rule}_layerwise, LLaMA-Factory does not clip", "max_grad_norm")
    file.note(f"{rule}_layerwise saves no memory here: all gradients are held until the step.")
    return keys | {"clip_norm": None}


def _schedule(file: SourceConfig, lr: float, steps: int | None) -> dict[str, Any]:
    name = file.get("lr_scheduler_type", str, "linear")
    if name not in _SHAPES:
        file.refuse("lr_scheduler_type", f"{name} is not supported. Use {', '.join(_SHAPES)}.")
    ratio = file.get("warmup_ratio", Share, 0)
    if amount := file.get("warmup_steps", NonNegativeFloat, 0):
        file.ignored("warmup_steps overrides it", "warmup_ratio")
    warmup = int(amount) if amount >= 1 else common.warmup(amount or ratio, steps, math.ceil)
    if name == "constant":
        file.ignored("only constant_with_warmup warms up", "warmup_ratio", "warmup_steps")
        warmup = 0
    schedule = {"type": _SHAPES.get(name, "linear"), "warmup": warmup}
    key = "lr_scheduler_kwargs"
    options = file.get(key, dict[str, float] | Json[dict[str, float]], {})
    if name == "polynomial":
        schedule |= {"power": options.pop("power", 1), "floor": options.pop("lr_end", 1e-7) / lr}
    elif name == "cosine_with_min_lr":
        schedule["floor"] = options.pop("min_lr_rate", 0) or options.pop("min_lr", 0) / lr
    if options and options != {"num_cycles": 1 if name == "cosine_with_restarts" else 0.5}:
        file.refuse(key, f"{', '.join(options)} is not supported for {name}.")
    return schedule


def _tracking(file: SourceConfig) -> dict[str, Any]:
    names = [name for name in file.get("report_to", Names, []) if name != "none"]
    if unknown := [name for name in names if name not in (*_TRACKERS, *_OTHER_TRACKERS.split())]:
        file.error("report_to", f"there is no tracker {unknown[0]}. Name {' or '.join(_TRACKERS)}.")
    elif others := [name for name in names if name not in _TRACKERS]:
        file.note(f"nothing is reported to {', '.join(others)}. Name {' or '.join(_TRACKERS)}.")
    Keys(file).ignored("that tracker is not supported", starting("use_swanlab swanlab_ trackio_"))
    hub = starting("hub_ push_to_hub")
    Keys(file).ignored("nothing is uploaded; `export --format hf` writes a model", hub)
    return given(to=[name for name in names if name in _TRACKERS], project=file.get("project", str))


def _runtime(file: SourceConfig, theirs: deepspeed.Settings) -> dict[str, Any]:
    kinds = {
        key.removeprefix("pure_") for key in ("bf16", "pure_bf16", "fp16") if file.get(key, bool)
    }
    if file.peek("pure_bf16"):
        file.note("pure_bf16 is mixed precision here: trained weights stay in fp32.")
    kinds |= theirs.precisions
    if len(kinds) > 1:
        file.error("fp16", "bf16 and fp16 are both on. Keep one.")
    precision = min(kinds, default="fp32")
    parallel = theirs.parallel or _fsdp(file)
    if theirs.parallel:
        file.off("give deepspeed or fsdp, not both.", "fsdp")
    if parallel["type"] != "ddp" and file.peek("runtime.precision") in (None, precision):
        parallel["param_dtype"] = precision
    # LLaMA-Factory recomputes unless told not to, whatever Trainer's own keys say.
    parallel["recompute"] = not file.get("disable_gradient_checkpointing", bool)
    ruled = "disable_gradient_checkpointing decides it"
    file.ignored(ruled, "gradient_checkpointing", "activation_checkpointing")
    return given(
        device="cpu" if any([file.get(key, bool) for key in ("use_cpu", "no_cuda")]) else None,  # noqa: C419
        precision=precision,
        workers=file.get("dataloader_num_workers", NonNegativeInt),
        deterministic=file.get("full_determinism", bool),
        tf32=file.get("tf32", bool),
        parallel=parallel,
    )


def _fsdp(file: SourceConfig) -> dict[str, Any]:
    words = str(file.get("fsdp", bool | _FsdpOptions) or "no_shard")
    if "no_shard" in words:
        return {"type": "ddp"}
    return {"type": "hybrid" if "hybrid" in words else "fsdp", "cpu_offload": "offload" in words}
