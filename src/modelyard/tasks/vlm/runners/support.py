"""Whether a model can take the fast path, which relies on the internals of transformers."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from operator import attrgetter
from typing import Any

from modelyard.tasks.vlm.pretrained import PretrainedModel, transformers

THREE_AXES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")
"""Decoders with gated delta nets. Qwen3.6 has the classes of Qwen3.5."""
_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", *_HYBRIDS)
_DELTA_NET = (
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "A_log", "dt_bias"),
    *("conv1d.groups", "head_k_dim", "head_v_dim", "norm.variance_epsilon"),
)


def is_known(base: PretrainedModel) -> bool:
    """Whether the architecture is supported: full causal attention, and no length-based RoPE."""
    kind, text = base.config.model_type, base.text
    known = kind in THREE_AXES or (
        kind in ("idefics3", "smolvlm", *_DECODERS) and text.model_type in _DECODERS
    )
    rope = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    varying = getattr(text, "sliding_window", None) or rope in ("dynamic", "longrope")
    if text.model_type in _HYBRIDS:
        known &= text.hidden_act == "silu"  # which is built into the convolution
    return known and not varying and not getattr(base.config, "auto_map", None)


def missing_internal(model: Any) -> str | None:
    """The first attribute or argument that the fast path needs and this version lacks."""
    try:
        for owner, name, *arguments in _internals(model):
            found = attrgetter(name)(owner)
            if arguments and (absent := set(arguments) - set(inspect.signature(found).parameters)):
                return f"{name} takes no {min(absent)}"
    except (AttributeError, ImportError) as error:
        return str(error)
    return None


def _internals(model: Any) -> Iterator[tuple[Any, ...]]:
    """An object, the name of one of its attributes, and the arguments which that must take."""
    decoder, core = model.get_decoder(), model.model
    yield transformers, "AttentionInterface.register"
    yield decoder, "forward", "inputs_embeds", "position_ids", "use_cache", "kwargs"
    for layer in decoder.layers:
        if hasattr(layer, "linear_attn"):
            yield layer, "linear_attn.forward", "hidden_states", "kwargs"
            yield from ((layer.linear_attn, name) for name in _DELTA_NET)
            yield layer, "input_layernorm.eps"
        else:
            yield layer, "self_attn.forward", "kwargs"
    yield decoder, "config._attn_implementation"
    if model.config.model_type in THREE_AXES:
        derive = import_module("transformers.vision_utils")
        yield core, "get_rope_index", "mm_token_type_ids"
        yield core, "visual.forward", "grid_thw", "kwargs"
        yield core, "visual.merger"
        yield derive, "get_vision_cu_seqlens"
        yield derive, "get_vision_position_ids"
        if hasattr(core.visual, "window_size"):
            yield derive, "get_vision_window_index"
        if hasattr(core.visual, "num_grid_per_side"):
            yield derive, "get_vision_interpolation_indices_and_weights"
            yield core, "visual.interpolation_align_corners"
        if hasattr(core.visual, "deepstack_merger_list"):
            yield decoder, "_deepstack_process"
    elif model.config.model_type not in _DECODERS:
        yield core, "vision_model.forward", "patch_attention_mask"
        yield core, "vision_model.patch_size"
        yield core, "connector"
