"""The MindSpeed-MM files that are refused as a whole, and the values of keys without effect."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import Keys, Kinds, suggestion
from modelyard.dialects.source_config import SourceConfig
from modelyard.engine.config import Precision
from modelyard.optim.config import Share

_OUT_OF_SCOPE = {
    **dict.fromkeys(["qwen3_tts", "cosyvoice3_lm", "moss_tts_delay"], "speech synthesis"),
    **dict.fromkeys(["ltx2", "ltx2_3", "wan2_2_container", "wan2_2_predictor"], "video diffusion"),
    "funasr": "FunASR's toolkit, with its own model and data,",
}
_IN_TRANSFORMERS = """
    qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen3_omni_moe qwen3_asr kimi_k25 minimax_m3_vl
"""
OWN_CODE = ("step3_vl", "mimo_v25", "kimi_k3")
"""The models for which transformers has no class."""

PLACES = ("features", "parallel", "model")
"""Where features are. Older files have them under the last two."""
_FEATURES: Kinds = {bool: "enable_chunk_mbs enable_ep_balance"}
_PLANS: dict[str, Kinds] = {
    "recompute_plan": {Names: "apply_modules", bool: "use_reentrant"},
    "activation_offload_plan": {Names: "apply_modules"},
    "chunkloss_plan": {str: "apply_module", PositiveInt: "chunk_size total_chunk_size"},
    "chunkmbs_plan": {
        Names: "apply_modules chunk_kwarg_names",
        PositiveInt: "chunk_mbs",
        int: "batch_dim",
        list[int]: "chunk_arg_indexs",
    },
    "ep_balance_plan": {NonNegativeInt: "max_dup_experts_num"},
}
_BASIC: Kinds = {
    bool: "overwrite_cache preprocess_on_fly async_preprocess packing neat_packing",
    PositiveInt: "preprocessing_batch_size async_preprocess_buffer_size",
    NonNegativeInt: "preprocessing_num_workers val_max_samples",
    Share: "val_rate",
    str: "cache_dir tool_format",
    Names: "val_dataset",
}
_PREPROCESS: Kinds = {
    bool: "trust_remote_code use_fast_tokenizer crop_to_patches fix_mistral_regex",
    PositiveInt: "image_resolution video_resolution",
}
# Sections whose other keys are read, or else are reported as unknown.
_VALUES: dict[str, Kinds] = {
    "features": _FEATURES,
    "parallel": {
        **_FEATURES,
        PositiveInt: "expert_fully_shard_parallel_size expert_data_parallel_size",
    },
    "parallel.fsdp_plan": {
        Names: "apply_modules ignored_modules hook_modules",
        Precision: "output_dtype",
        bool: "cast_forward_inputs reshard_after_forward pregather cpu_offload",
        NonNegativeInt: "num_to_forward_prefetch num_to_backward_prefetch",
    },
    "model": {
        bool: f"""
            {_FEATURES[bool]} trust_remote_code use_grouped_expert_matmul use_triton_gdn
            skip_gdn_recompute skip_kda_recompute skip_flash_attn_recompute
        """,
        Literal["eager", "triton", "ascendc", "ascendc_legacy"]: "gdn_implementation",
        Literal[
            "eager", "triton", "triton_with_transpose", "ascendc"
        ]: "causal_conv1d_implementation",
        Literal["fused", "naive"]: "kda_implementation",
        NonNegativeFloat: "mtp_loss_scaling_factor",
    },
    "training": {
        bool: """
            no_load_optim no_load_rng no_save_optim no_save_rng save_async load_strict allow_hf32
            load_rank0_and_broadcast adam_fused clip_grad_foreach init_model_with_meta_device
        """,
        PositiveInt: "val_micro_batch_size ns_steps",
        NonNegativeFloat: "lr_min",
        PositiveFloat: "lr_decay_ratio matched_adamw_rms",
        Share: "muon_momentum",
        Literal["auto", "hf", "dcp"]: "save_format",
        Precision: "save_ckpt_dtype",
        str: "ckpt_manager",
    },
    "data.dataloader_param": {
        Literal["sampler", "base"]: "dataloader_mode",
        bool: "drop_last data_sharding pin_memory enable_preload persistent_workers",
        PositiveInt: "prefetch_factor",
    },
    "data.dataloader_param.collate_param": {
        Literal[
            "qwen3vl", "qwen3omni", "qwen3asr", "step3_vl", "llm_pretrain"
        ]: "collator_id model_name",
        bool: "ignore_pad_token_for_loss",
    },
    "data.dataset_param.basic_parameters": _BASIC,
    "data.dataset_param.preprocess_parameters": _PREPROCESS,
}
# Sections that may have no effect as a whole, with all their keys.
_SECTIONS: dict[str, Kinds] = {
    **{f"{place}.{name}": kinds for place in PLACES for name, kinds in _PLANS.items()},
    "parallel.ep_plan": {
        Names: "apply_modules apply_efsdp_modules",
        Literal["alltoall", "allgather", "mc2"]: "dispatcher",
        bool: "use_npu_fused_ops",
    },
    "parallel.tp_plan": {Names: "colwise_parallel rowwise_parallel sequence_parallel"},
    "training.lora": {
        bool: "enable lora_save_only disable_peft_moe_conversion",
        PositiveInt: "rank",
        PositiveFloat: "alpha",
        Share: "dropout",
        Names: "target_modules",
        str: "pretrained_lora_path",
        bool | str: "init_lora_weights",
    },
    "tools.profile": {
        bool: "enable",
        Literal["static", "dynamic"]: "profile_type",
        list[int]: "ranks",
        dict[str, Any]: "static_param dynamic_param",
    },
    "tools.profile.static_param": {
        Literal["level0", "level1", "level2"]: "level",
        bool: "with_stack with_memory record_shapes with_cpu data_simplification analyse_flag",
        NonNegativeInt: "start_step end_step",
        str: "save_path aic_metrics_type",
    },
    "tools.memory_profile": {
        bool: "enable mem_info",
        NonNegativeInt: "start_step end_step max_entries",
        str: "save_path",
        list[int]: "dump_ranks",
        Literal["python", "all"]: "stacks",
    },
}
KERNELS = """
    gdn_implementation causal_conv1d_implementation kda_implementation use_grouped_expert_matmul
    use_triton_gdn skip_gdn_recompute skip_kda_recompute skip_flash_attn_recompute
"""


def check(file: SourceConfig) -> None:
    if "gpt_args" in file.names():
        common.out_of_scope(file, "gpt_args", "MindSpeed-MM's Megatron trainer")
    if file.peek("training.quantization_plan"):
        common.out_of_scope(file, "training.quantization_plan", "FP8 training")
    file.get("training.quantization_plan", Any)
    _check_model(file, "model.model_id")
    for path, kinds in _VALUES.items():
        Keys(file, path).expect(kinds)
    for path, kinds in _SECTIONS.items():
        Keys(file, path).expect_only(kinds)


def _check_model(file: SourceConfig, key: str) -> None:
    name, known = file.get(key, str), [*_IN_TRANSFORMERS.split(), *OWN_CODE]
    if name in _OUT_OF_SCOPE:
        common.out_of_scope(file, key, _OUT_OF_SCOPE[name])
    if name and name not in known:
        hint = suggestion(name, known, "Give null, since the checkpoint names its class.")
        file.error(key, f"MindSpeed-MM has no model {name}. {hint}")
    if name in OWN_CODE:
        file.note(
            f"transformers has no class for {name}, so the checkpoint's own code must run, with "
            "--trust-code. That has not been tried."
        )
    file.ignored("the class that the checkpoint names is used", key)
