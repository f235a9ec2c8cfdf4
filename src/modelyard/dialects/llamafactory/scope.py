"""The keys of a LLaMA-Factory file that are refused, or that may have no effect here."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import ONLY_SPEED, Keys, Kinds
from modelyard.dialects.source_config import SourceConfig
from modelyard.optim.config import Share

# What each key may hold, even where it has no effect.
_VALUES: Kinds = {
    bool: """
        use_unsloth use_unsloth_gc enable_liger_kernel use_reentrant_gc low_cpu_mem_usage
        use_v1_kernels use_kv_cache data_shared_file_system upcast_layernorm upcast_lmhead_output
        ignore_pad_token_for_loss trust_remote_code use_fast_tokenizer overwrite_cache packing
        neat_packing train_on_prompt mask_history eval_on_each_dataset double_quantization
        pissa_convert do_sample skip_special_tokens galore_layerwise apollo_layerwise
        apollo_scale_front fp8_enable_fsdp_float8_all_gather ppo_score_norm ppo_whiten_rewards
        export_legacy_format vllm_enforce_eager use_swanlab plot_loss print_param_status
        include_effective_tokens_per_second profiler_record_shapes profiler_profile_memory
        profiler_with_stack enable_torch_profiler use_dft_loss create_new_adapter
        eval_do_concat_batches batch_eval_metrics eval_use_gather_object dataloader_pin_memory
        dataloader_persistent_workers use_cache torch_compile use_liger_kernel bf16_full_eval
        fp16_full_eval ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph
        average_tokens_across_devices logging_first_step logging_nan_inf_filter log_on_each_node
        disable_tqdm skip_memory_metrics include_tokens_per_second prediction_loss_only
        save_only_model save_safetensors save_on_each_node enable_jit_checkpoint
        restore_callback_states_from_checkpoint overwrite_output_dir dataloader_drop_last
        dataloader_in_order ignore_data_skip do_eval eval_on_start remove_unused_columns
        gradient_checkpointing activation_checkpointing push_to_hub hub_private_repo hub_always_push
    """,
    PositiveInt: """
        buffer_size preprocessing_batch_size lora_rank num_beams eval_num_beams
        generation_num_beams max_length generation_max_length galore_rank galore_update_interval
        apollo_rank apollo_update_interval ppo_buffer_size ppo_epochs export_size
        export_quantization_nsamples export_quantization_maxlen vllm_maxlen vllm_max_lora_rank
        sglang_maxlen hyper_parallel_cp_size per_device_eval_batch_size eval_accumulation_steps
        dataloader_prefetch_factor torch_empty_cache_steps ddp_timeout ddp_bucket_cap_mb
        ray_num_workers master_port profiler_active_steps kt_lora_expert_num
        kt_lora_expert_intermediate_size
    """,
    NonNegativeInt: """
        preprocessing_num_workers oft_rank oft_block_size top_k badam_start_block badam_verbose
        fsdp_min_num_params data_seed profiler_wait_steps profiler_warmup_steps profiler_repeat
    """,
    int: "freeze_trainable_layers max_new_tokens badam_switch_interval sglang_tp_size local_rank",
    PositiveFloat: """
        lora_alpha loraplus_lr_ratio loraplus_lr_embedding pref_beta kto_chosen_weight
        kto_rejected_weight repetition_penalty galore_scale apollo_scale badam_update_ratio
        ppo_target
    """,
    NonNegativeFloat: """
        pref_ftx pref_bco_weight simpo_gamma ld_alpha temperature eaft_alpha asft_alpha eval_delay
        moe_aux_loss_coef
    """,
    float: "length_penalty",
    PositiveInt | Literal[-1]: "pissa_iter",
    Share: "lora_dropout module_dropout dpo_label_smoothing",
    Annotated[float, Field(gt=0, le=1)]: "top_p vllm_gpu_util sglang_mem_fraction",
    str: """
        offload_folder cache_dir tokenized_path hf_hub_token ms_hub_token om_hub_token ref_model
        reward_model export_dir export_quantization_dataset export_hub_model_id swanlab_project
        swanlab_workspace swanlab_run_name swanlab_api_key swanlab_logdir swanlab_lark_webhook_url
        swanlab_lark_secret trackio_space_id trackio_bucket_id trackio_static_space_id hub_token
        hub_model_id hub_revision push_to_hub_model_id push_to_hub_organization push_to_hub_token
        logging_dir run_name ray_run_name ray_storage_path master_addr length_column_name
        torch_compile_backend profiler_output_dir hyper_parallel_args kt_weight_path
        kt_non_expert_weight_path kt_expert_checkpoint_path
    """,
    Names: """
        lora_target oft_target freeze_trainable_modules galore_target apollo_target label_names
        ref_model_adapters reward_model_adapters fsdp_transformer_layer_cls_to_wrap profile_modules
        additional_target
    """,
    dict[str, Any] | str: """
        vllm_config sglang_config kt_config liger_kernel_config gradient_checkpointing_kwargs
        activation_checkpointing_kwargs fsdp_config accelerator_config resources_per_worker
        ray_init_kwargs
    """,
    Literal[4, 8]: "ref_model_quantization_bit reward_model_quantization_bit",
    Literal[2, 3, 4, 8]: "export_quantization_bit",
    Literal[
        "bnb", "bitsandbytes", "gptq", "awq", "aqlm", "quanto", "eetq", "hqq", "mxfp4", "fp8"
    ]: "quantization_method",
    Literal["nf4", "fp4"]: "quantization_type",
    Literal["auto"]: "quantization_device_map",
    Literal["noise_init", "desc_init", "desc_init_w_noise"]: "init_special_tokens",
    Literal["sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"]: "pref_loss",
    Literal["lora", "oft", "full", "api"]: "reward_model_type",
    Literal["huggingface", "vllm", "sglang", "ktransformers"]: "infer_backend",
    Literal["auto", "float16", "bfloat16", "float32"]: "infer_dtype",
    Literal["cpu", "auto"]: "export_device",
    Literal["triton", "flashinfer"]: "sglang_lora_backend",
    Literal["std", "reverse_std", "right", "left", "full"]: "galore_proj_type",
    Literal["std", "right", "left"]: "apollo_proj_type",
    Literal["svd", "random"]: "apollo_proj",
    Literal["channel", "tensor"]: "apollo_scale_type",
    Literal["layer", "ratio"]: "badam_mode",
    Literal["ascending", "descending", "random", "fixed"]: "badam_switch_mode",
    Literal["adjacent", "scatter"]: "badam_mask_mode",
    Literal["auto", "torchao", "te", "msamp"]: "fp8_backend",
    Literal["retain", "recompute"]: "kt_cpu_activation",
    Literal["cloud", "local"]: "swanlab_mode",
    Literal["end", "every_save", "checkpoint", "all_checkpoints"]: "hub_strategy",
    Literal[
        "detail", "debug", "info", "warning", "error", "critical", "passive"
    ]: "log_level log_level_replica",
    Literal["nccl", "gloo", "mpi", "ccl", "xccl", "hccl", "cncl", "mccl"]: "ddp_backend",
    Literal["fork", "spawn", "forkserver"]: "dataloader_multiprocessing_context",
    Literal[
        "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
    ]: "torch_compile_mode",
    Literal["auto", "apex", "cpu_amp"]: "half_precision_backend",
    Literal["SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK"]: "placement_strategy",
    Literal["no", "all", "non_padding"] | bool: "include_num_input_tokens_seen",
    Literal["", "underflow_overflow", "tpu_metrics_debug"] | list[str]: "debug",
    list[Literal["inputs", "loss"]]: "include_for_metrics",
}
# The key that switches each on: what it is, and how the names of its settings start.
_UNSUPPORTED = {
    "use_badam": ("the optimiser BAdam", "badam_"),
    "use_adam_mini": ("the optimiser Adam-mini", ""),
    "use_eaft_loss": ("the EAFT loss", "eaft_"),
    "use_asft_loss": ("the ASFT loss", "asft_"),
    "use_hyper_parallel": ("HyperParallel", "hyper_parallel_"),
    "shift_attn": ("LongLoRA's shifted attention", ""),
    "rope_scaling": ("changing the model's RoPE scaling", ""),
    "mixture_of_depths": ("mixture of depths", ""),
    "train_from_scratch": ("training from random weights", ""),
    "freeze_extra_modules": ("training further modules beside some layers", ""),
    "tool_format": ("choosing a format for tools", ""),
    "preserve_thinking": ("keeping the thoughts of replies that are not learnt", ""),
    "adapter_folder": ("an adapter's subfolder", ""),
}
_OUT_OF_SCOPE = {
    "use_kt": ("KTransformers", "kt_"),
    "fp8": ("FP8 training", "fp8_"),
    "use_mca": ("Megatron", ""),
    "use_megatron_bridge": ("Megatron", ""),
}
_MEGATRON_SIZES = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")]
_SPEED = """
    use_unsloth use_unsloth_gc enable_liger_kernel use_reentrant_gc low_cpu_mem_usage use_v1_kernels
    offload_folder use_kv_cache data_shared_file_system buffer_size
"""


def starting(prefixes: str) -> str:
    """The keys whose names start with one of these. A misspelt key is not among them."""
    starts = tuple(prefixes.split())
    return " ".join(name for name in " ".join(_VALUES.values()).split() if name.startswith(starts))


def is_v1(file: SourceConfig) -> bool:
    own = {"train_dataset", "model_class", "peft_config", "dist_config", "kernel_config"}
    return isinstance(file.peek("model"), str) and not own.isdisjoint(file.names())


def check(file: SourceConfig) -> None:
    """Deal with the keys that mean the same to training, inference and export."""
    _stop_if_out_of_scope(file)
    root = Keys(file)
    root.expect(_VALUES)
    for switch, (what, settings) in (_UNSUPPORTED | _OUT_OF_SCOPE).items():
        root.ignored(f"it belongs to {switch}", starting(settings))
        file.off(f"{what} is not supported.", switch)
    common.untrusted(file, "trust_remote_code")
    root.ignored(ONLY_SPEED, _SPEED)
    root.ignored("trained weights and the loss are fp32", "upcast_layernorm upcast_lmhead_output")
    root.ignored("the hub's token is taken from HF_TOKEN", "hf_hub_token ms_hub_token om_hub_token")


def _stop_if_out_of_scope(file: SourceConfig) -> None:
    if is_v1(file):
        file.refuse(
            "model",
            "this is the layout of LLaMA-Factory's v1 trainer, which is not read. Use its usual "
            "layout, with model_name_or_path, stage and dataset, or a native config.",
        )
        raise file.problems.report()
    for key, (what, _) in _OUT_OF_SCOPE.items():
        if file.get(key, bool):
            common.out_of_scope(file, key, what)
    for key in _MEGATRON_SIZES:
        if file.peek(key):
            common.out_of_scope(file, key, "Megatron")
    if file.peek("stage") == "ppo":
        common.out_of_scope(file, "stage", "PPO")
