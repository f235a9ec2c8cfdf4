"""Tiny random models of Qwen3.5's four classes, and their records."""

import functools
from pathlib import Path

import torch
import transformers as hf
import vlm_helpers

KINDS = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")


def text_config(tokenizer, experts=False, **options):
    """Two delta nets around one attention layer. Two ranks can divide the heads."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]}
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 3}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
    sizes["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    sizes["rope_parameters"] = rope | {"partial_rotary_factor": 0.5}
    sizes["rms_norm_eps"] = 1e-3  # A random head's output can be near 0, which magnifies rounding.
    if experts:
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        sizes["shared_expert_intermediate_size"] = 8
    return vlm_helpers._text(tokenizer, **sizes | options)


@functools.cache
def tiny(kind, **options):
    """The folder of a random model with this `model_type`. `options` change its decoder."""
    like, processor = vlm_helpers._qwen("qwen3_vl")
    text = text_config(processor.tokenizer, "moe" in kind, **options)
    if kind.endswith("_text"):
        processor = vlm_helpers._tokenizer(chat_template=vlm_helpers._TEMPLATE)
        config, auto = hf.AutoConfig.for_model(kind, **text), hf.AutoModelForCausalLM
    else:
        tower = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2}
        tower |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
        ids = {name: value for name, value in vars(like).items() if name.endswith("_token_id")}
        config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids)
        auto = hf.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
            if name.endswith(
                "A_log"
            ):  # Some heads remember across chunks, and one forgets at once.
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
    folder = Path(vlm_helpers._FOLDER.name, "-".join(map(str, [kind, *options.values()])))
    hf.logging.disable_progress_bar()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def mixed(kind):
    """`vlm_helpers.mixed`, and a record of several chunks."""
    records = vlm_helpers.mixed("llama" if kind.endswith("_text") else "qwen3_vl")
    return [*records, vlm_helpers.chat("Count. " * 12, " ".join(map(str, range(24))))]


def built(kind, records, **task):
    return vlm_helpers.built("llama", records, model=tiny(kind), **task)


def config(kind, records, val=None, task=(), **sections):
    return vlm_helpers.config(
        "llama", records, val, {"model": tiny(kind), **dict(task)}, **sections
    )
