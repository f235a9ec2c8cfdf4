"""What both of Model Garden's trainers have: `runtime`, privacy and initial weights."""

from typing import Any, Literal

from pydantic import NonNegativeInt

from modelyard.dialects.keys import Keys

Dtype = Literal["float32", "float16", "bfloat16", "fp32", "bf16"]
TUNING = "tunes TensorFlow's speed"
SHUFFLED = "every epoch is a full shuffle"

# The resolution of each variant.
EFFICIENTNETS = {
    f"efficientnet-{name}": size
    for name, size in zip(
        ("b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7", "b8", "l2"),
        (224, 240, 260, 300, 380, 456, 528, 600, 672, 800),
        strict=True,
    )
}
_Strategy = Literal[
    "mirrored", "off", "one_device", "multi_worker_mirrored", "parameter_server", "tpu"
]
_RUNTIME_TUNING = (
    *("enable_xla", "run_eagerly", "batchnorm_spatial_persistent", "use_tpu_mp_strategy"),
    *("gpu_thread_mode", "dataset_num_private_threads", "all_reduce_alg", "num_packs"),
    *("tpu_enable_xla_dynamic_padder", "per_gpu_thread_count", "num_cores_per_replica"),
    "default_shard_dim",
)


def read_runtime(runtime: Keys, dtype: str) -> tuple[dict[str, Any], int | None]:
    """The native section, and the number of replicas, which a TPU's file does not give."""
    runtime.ignored(TUNING, *_RUNTIME_TUNING)
    runtime.ignored("there are no TPUs; use --nproc or torchrun", "tpu", "task_index")
    runtime.ignored("fp16 always has a dynamic loss scale", "loss_scale")
    mixed = dtype not in ("float32", "fp32")
    if mixed:
        runtime.file.note(
            f"{dtype} becomes runtime.precision auto: the half precision that the hardware is "
            "fast in, or fp32 if there is none. runtime.precision=fp16 or bf16 forces one."
        )
    section = {"precision": "auto" if mixed else "fp32"}
    strategy = runtime.get("distribution_strategy", _Strategy, "mirrored")
    gpus = runtime.get("num_gpus", NonNegativeInt)
    if strategy == "parameter_server":
        runtime.refuse("distribution_strategy", "updates are synchronous here. Use mirrored.")
    hosts = 1
    if strategy == "multi_worker_mirrored":
        hosts = len(runtime.get("worker_hosts", str, "").split(","))
    else:
        runtime.ignored("only multi_worker_mirrored has workers", "worker_hosts")
    if strategy == "tpu":
        runtime.ignored("the strategy is tpu", "num_gpus")
        return section, None
    if gpus == 0:
        section["device"] = "cpu"
    return section, 1 if strategy in ("off", "one_device") else hosts * (gpus or 1)


def refuse_native_batch(root: Keys, own_key: str) -> None:
    if root.peek("train.batch_size") is not None:
        root.refuse("train.batch_size", f"the file's batch would not follow. Set {own_key}.")


def adapt_to_privacy(root: Keys, config: dict[str, Any]) -> None:
    """In a private run, drop the Garden settings that DP-SGD does not support."""
    if not (config.get("privacy") or root.peek("privacy")):
        return
    task, optimizer = config["task"], config["optimizer"]
    del task["freeze_batchnorm"]
    if config["runtime"].pop("parallel", {}).get("sync_batchnorm"):
        root.ignored("a private run shares no statistics", "task.model.norm_activation.use_sync_bn")
    if task.pop("log_accuracy", False) | task.pop("log_top5", False):
        root.ignored("a private run logs no training statistic", "train.metrics")
    if not config["train"].get("recovery", {}).get("attempts", True):
        del config["train"]["recovery"]
        root.ignored("a private run takes every step", "trainer.loss_upper_bound")
    if l2 := task.pop("l2", None):
        decay = 2 * (l2["weight"] if isinstance(l2, dict) else l2)
        if optimizer.get("type") == "keras_sgd":
            # Momentum multiplies the L2 term's gradient, but not Keras' weight decay.
            decay /= 1 - optimizer["momentum"]
        optimizer["weight_decay"] = float(f"{optimizer.get('weight_decay', 0) + decay:.12g}")
        root.file.note(
            "a private run has no L2 term, which is no sample's loss. optimizer.weight_decay="
            f"{optimizer['weight_decay']:g} stands in for it."
        )


def initial_weights(keys: Keys, name: str) -> str | None:
    path: str = keys.get(name, str, "")
    if "://" in path:
        keys.refuse(name, "initial weights must be on this machine. Copy them here.")
    elif path.endswith(".h5"):
        keys.refuse(name, "Keras' .h5 files are not read. Name a checkpoint or a SavedModel.")
    return path or None
