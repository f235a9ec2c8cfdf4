"""The keys of a LLaMA-Factory file for the model, and for which of its weights are trained."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from modelyard.config.layers import read_file
from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import Keys, given
from modelyard.dialects.llamafactory.scope import starting
from modelyard.dialects.source_config import SourceConfig
from modelyard.optim.config import Share
from modelyard.runs.folder import RunFolder

FinetuningType = Literal["lora", "oft", "full", "freeze"]
_ADAPTER = "adapter_name_or_path"
_TOKEN_KEYS = (
    "add_tokens",
    "add_special_tokens",
    "new_special_tokens",
    "new_special_tokens_config",
)
_LORA_SWITCHES = ("use_dora", "use_rslora", "pissa_init")


def read_model(file: SourceConfig) -> dict[str, Any]:
    if (name := file.get("model_name_or_path", str)) is None:
        file.error("model_name_or_path", "missing. Give the model's folder or hub id.")
    options = {
        "do_pan_and_scan": file.get("image_do_pan_and_scan", bool),
        "crop_to_patches": file.get("crop_to_patches", bool),
    }
    kernels = {"disabled": "eager", "fa2": "auto", "fa3": "auto"}
    return given(
        name=name,
        revision=file.get("model_revision", str),
        attention=common.attention(file, "flash_attn", kernels),
        processor_options={key: True for key, wanted in options.items() if wanted},
        quantize=_quantize(file),
        **_new_tokens(file),
    )


def _quantize(file: SourceConfig) -> dict[str, Any] | None:
    root = Keys(file)
    root.ignored("each process holds the model on its own device", "quantization_device_map")
    if not (bits := file.get("quantization_bit", Literal[4, 8])):
        unused = "quantization_method quantization_type double_quantization"
        root.ignored("quantization_bit is not set", unused)
        return None
    file.only("quantization_method", ("bnb", "bitsandbytes"), "only bnb quantises a model here.")
    if bits == 8:
        root.ignored("it is for 4 bits", "quantization_type double_quantization")
        return {"bits": 8}
    kind, double = file.get("quantization_type", Any, "nf4"), file.get("double_quantization", Any)
    return given(bits=4, type=kind, double=double)


def _new_tokens(file: SourceConfig) -> dict[str, Any]:
    plain = file.get("add_tokens", Names)
    special = file.get("add_special_tokens", Names) or file.get("new_special_tokens", Names)
    if listed := file.get("new_special_tokens_config", str):
        file.ignored("new_special_tokens_config overrides it", "add_special_tokens")
        special = list(read_file(Path(listed), file.problems).children())
    file.only("init_special_tokens", ("noise_init",), "tokens do not start from descriptions.")
    if plain or special:
        file.get("resize_vocab", bool)  # LLaMA-Factory then turns it on, too.
    else:
        file.off("name the tokens to add, in add_tokens or add_special_tokens.", "resize_vocab")
    return {"new_tokens": plain or None, "new_special_tokens": special or None}


def read_adapter(file: SourceConfig) -> str | None:
    adapters = file.get(_ADAPTER, Names, [])
    if adapters[1:]:
        file.refuse(_ADAPTER, "give one adapter. Merge the others into the model.")
    return adapters[0] if adapters else None


def as_run(name: str | None) -> RunFolder | None:
    """A later file names an earlier one's `output_dir`, which here holds a run."""
    return run if name and (run := RunFolder(Path(name))).exists() else None


def read_tuning(file: SourceConfig) -> dict[str, Any]:
    """The task's `freeze` and `lora`."""
    kind = file.get("finetuning_type", FinetuningType, "lora")
    unused = starting("lora_ loraplus_ oft_ pissa_ module_dropout freeze_trainable_ additional_")
    Keys(file).ignored(f"finetuning_type is {kind}, and this is not used", unused)
    freeze = {
        "vision": file.get("freeze_vision_tower", bool, True),
        "projector": file.get("freeze_multi_modal_projector", bool, True),
        "language": file.get("freeze_language_model", bool, False),
    }
    if kind == "full":
        file.off("it needs finetuning_type: freeze or lora.", "use_llama_pro")
    elif (spread := file.get("use_llama_pro", bool, False)) or kind == "freeze":
        freeze["train_layers"] = file.get("freeze_trainable_layers", int, 2)
        freeze["spread_layers"] = spread
    parts = file.get("freeze_trainable_modules", Names, ["all"]) if kind == "freeze" else ["all"]
    if "all" not in parts:
        trained = "|".join(map(re.escape, parts))
        freeze["modules"] = [rf"re:(?!.*vis(ion|ual)).*\.layers\.\d+\.(?!({trained})$)[^.]+"]
    if kind != "lora":
        file.off("it needs finetuning_type: lora.", *_LORA_SWITCHES)
    if kind in ("full", "freeze"):
        file.off("it needs finetuning_type: lora or oft.", _ADAPTER, "create_new_adapter")
        return {"freeze": freeze, "lora": None}
    return {"freeze": freeze, "lora": _adapters(file, kind)}


def _adapters(file: SourceConfig, kind: str) -> dict[str, Any]:
    adapter = read_adapter(file)
    if file.get("create_new_adapter", bool) and adapter:
        reason = "leave it out to continue the adapter, or merge that with `modelyard export`."
        file.refuse("create_new_adapter", reason)
    targets, whole = (
        file.get(f"{kind}_target", Names, ["all"]),
        file.get("additional_target", Names),
    )
    if not whole and any(map(file.peek, _TOKEN_KEYS)):
        file.note(
            "only the new tokens' embeddings are trained. To train all, as LLaMA-Factory does, "
            "set additional_target=embed_tokens,lm_head."
        )
    return given(
        **(_oft(file) if kind == "oft" else _lora(file)),
        targets="all" if targets == ["all"] else targets,
        train_modules=whole or None,
        adapter=adapter,
    )


def _lora(file: SourceConfig) -> dict[str, Any]:
    dora, stabilized, pissa = (file.get(key, bool) for key in _LORA_SWITCHES)
    init = None
    if pissa:
        iterations = file.get("pissa_iter", PositiveInt | Literal[-1], 16)
        init = "pissa" if iterations == -1 else f"pissa_niter_{iterations}"
        file.ignored("an export is always an adapter for the original base", "pissa_convert")
    else:
        file.ignored("pissa_init is not set", "pissa_iter", "pissa_convert")
    return {
        "method": "dora" if dora else None,
        "rank": file.get("lora_rank", PositiveInt, 8),
        "alpha": file.get("lora_alpha", PositiveFloat),
        "rank_stabilized": stabilized or None,
        "dropout": file.get("lora_dropout", Share),
        "init": init,
    }


def _oft(file: SourceConfig) -> dict[str, Any]:
    file.only("oft_rank", (0,), "give the blocks' size in oft_block_size, not their number.")
    file.only("module_dropout", (0,), "OFT's blocks are not dropped out.")
    return {"method": "oft", "block_size": file.get("oft_block_size", PositiveInt, 32)}
