"""The `parallel` and `tools` blocks of a MindSpeed-MM file, and its features that save memory."""

import math
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from modelyard.dialects.keys import ONLY_SPEED, Keys, given, launched_ranks
from modelyard.dialects.mindspeed.scope import PLACES
from modelyard.dialects.source_config import SourceConfig
from modelyard.engine.config import Precision
from modelyard.errors import counted

_PLAN = "parallel.fsdp_plan"
_ONE_TRACE = "torch's profiler writes one trace, into the run's profile folder"
_OTHER_SEQUENCE_SIZES = (
    "ring_attention_size",
    "kvallgather_parallel_size",
    "context_parallel_size",
)
_MEMORY_FEATURES = ("enable_chunk_mbs", "chunkmbs_plan", "enable_ep_balance", "ep_balance_plan")


def feature(file: SourceConfig, name: str) -> str:
    """The key of a feature. Older files have them under `parallel` or `model`."""
    keys = [f"{place}.{name}" for place in PLACES]
    first, *others = [key for key in keys if file.peek(key) is not None] or keys
    file.ignored(f"{first} overrides it", *others)
    return first


def read_runtime(file: SourceConfig) -> tuple[dict[str, Any], int, str]:
    """The `runtime` section, the data-parallel size, and what that size rests on."""
    shards = file.get("parallel.fully_shard_parallel_size", PositiveInt | Literal["auto"], "auto")
    parallel = _sharding(file, shards)
    dtype = file.get(f"{_PLAN}.param_dtype", Precision, "fp32")
    if parallel["type"] != "ddp" and file.peek("runtime.precision") in (None, dtype):
        parallel["param_dtype"] = dtype
    parallel["reduce_dtype"] = file.get(f"{_PLAN}.reduce_dtype", Precision, "fp32")
    parallel["recompute"] = file.get(feature(file, "recompute"), bool, False)
    file.ignored("all the model's blocks are recomputed, or none", feature(file, "recompute_plan"))
    if file.get(feature(file, "enable_activation_offload"), bool):
        parallel["offload_activations"] = True
    plan = feature(file, "activation_offload_plan")
    file.ignored("the inputs of all recomputed blocks are offloaded, or none", plan)
    file.ignored(ONLY_SPEED, *(feature(file, name) for name in _MEMORY_FEATURES))
    file.ignored("it is a switch of the NPU", "training.allow_hf32")
    get = Keys(file, "training").get
    exact = [get(key, bool, False) for key in ("use_deter_comp", "enable_full_determinism")]
    section = given(
        precision=dtype,
        workers=file.get("data.dataloader_param.num_workers", NonNegativeInt, 2),
        deterministic=any(exact),
        profile=_profile(file),
        parallel=parallel | _group_sizes(file, parallel),
    )
    return section, *_copies(file, 1 if shards == "auto" else shards)


def _sharding(file: SourceConfig, shards: int | str) -> dict[str, Any]:
    file.only("parallel.tensor_parallel_size", (1,), "MindSpeed-MM takes only 1, too.")
    units = "apply_modules ignored_modules hook_modules"
    Keys(file, _PLAN).ignored("the model's blocks are the units; see runtime.parallel.units", units)
    Keys(file, _PLAN).ignored("the loss is computed in fp32", "output_dtype cast_forward_inputs")
    order = "reshard_after_forward num_to_forward_prefetch num_to_backward_prefetch pregather"
    Keys(file, _PLAN).ignored(ONLY_SPEED, order)
    meta, offload = "training.init_model_with_meta_device", f"{_PLAN}.cpu_offload"
    if shards == 1 or "ddp" in (file.peek("runtime.parallel"), file.peek("runtime.parallel.type")):
        file.ignored("the model is not sharded", meta, offload)
        return {"type": "ddp"}
    options = given(meta_init=file.get(meta, bool), cpu_offload=file.get(offload, bool))
    if isinstance(shards, int) and (launched_ranks() or shards) % shards == 0:
        return {"type": "hybrid", "shard_size": shards, **options}
    if shards != "auto":
        file.note(f"{shards} does not divide the processes, so the model is sharded over them all.")
    return {"type": "fsdp", **options}


def _group_sizes(file: SourceConfig, sharding: dict[str, Any]) -> dict[str, int]:
    """Expert and sequence parallelism, where the processes allow them. No result depends on it."""
    block, ranks = Keys(file, "parallel"), launched_ranks() or 1
    block.ignored("each expert layer is divided, and its tokens travel by all-to-all", "ep_plan")
    sizes = "expert_fully_shard_parallel_size expert_data_parallel_size"
    block.ignored("an expert is sharded over all the ranks that hold it", sizes)
    block.ignored("there is no tensor parallelism", "tp_plan")
    sharded = 1 if sharding["type"] == "ddp" else sharding.get("shard_size", ranks)
    found = {}
    for theirs, ours, among in (
        ("expert_parallel_size", "expert_size", sharded),
        ("ulysses_parallel_size", "sequence_size", ranks),
    ):
        if among % (size := block.get(theirs, PositiveInt, 1)):
            file.note(
                f"{theirs} is not used, since {size} does not divide {counted(among, 'rank')}. "
                "The run keeps the global batch, and a device needs more memory for it."
            )
        elif size > 1:
            found[ours] = size
    for key in _OTHER_SEQUENCE_SIZES:
        if block.get(key, PositiveInt, 1) > 1:
            file.note(f"{key} only counts towards the global batch. Use ulysses_parallel_size.")
    return found


def _copies(file: SourceConfig, shards: int) -> tuple[int, str]:
    get = Keys(file, "parallel").get
    sizes = ("ulysses_parallel_size", *_OTHER_SEQUENCE_SIZES)
    sequence = math.prod(get(key, PositiveInt, 1) for key in sizes)
    experts = get("expert_parallel_size", PositiveInt, 1)
    if copies := get("data_parallel_size", PositiveInt):
        return copies, "parallel.data_parallel_size"
    least, ranks = math.lcm(sequence, experts, shards), launched_ranks()
    if ranks and ranks % least == 0:
        return ranks // sequence, f"WORLD_SIZE is {ranks}"
    return least // sequence, f"a world size of {least}, the least that the file allows"


def _profile(file: SourceConfig) -> dict[str, Any] | None:
    traced = file.get("tools.profile.enable", bool, False)
    memory = file.get("tools.memory_profile.enable", bool, False)
    for name, enabled in (("profile", traced), ("memory_profile", memory)):
        keys = " ".join(key for key in file.names(f"tools.{name}") if key != "enable")
        Keys(file, f"tools.{name}").ignored(_ONE_TRACE if enabled else "it is not enabled", keys)
    if not (traced or memory):
        return None
    if traced:
        file.only("tools.profile.profile_type", ("static",), "only static profiles are made.")
    section = "tools.profile.static_param" if traced else "tools.memory_profile"
    Keys(file, section).ignored(_ONE_TRACE, *(k for k in file.names(section) if k != "enable"))
    get = Keys(file, section).get
    start = get("start_step", NonNegativeInt, 10 if traced else 1)
    steps = max(1, get("end_step", PositiveInt, start + 1) - start)
    return {
        "start": start,
        "steps": steps,
        "memory": get("with_memory", bool, False) or memory,
        "shapes": get("record_shapes", bool, False),
        "stacks": get("with_stack", bool, False),
    }
