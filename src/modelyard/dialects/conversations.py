"""What the files of MindSpeed-MM and LLaMA-Factory have in common: mostly their data keys."""

from collections.abc import Callable
from typing import Annotated, Any, NoReturn, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.dialects.keys import ONLY_SPEED, Keys, given, suggestion
from modelyard.dialects.source_config import SourceConfig
from modelyard.tasks.vlm.template_names import TemplateName


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


Names = Annotated[list[str], BeforeValidator(_split)]
"""A list, or text with commas."""

_TEMPLATES = {
    **{name: name for name in get_args(TemplateName)},
    "qwen": "chatml",
    "qwen2vl": "qwen2_vl",
    # They write the same text, and runs of release 0.2.0 hold these names.
    "qwen3_5": "qwen3_6",
    "qwen3_5_nothink": "qwen3_6_nothink",
}
_NO_MODELS_OWN = ("default", "empty", "alpaca", "vicuna", "fewshot")
_USUAL_SAMPLING_RATE = 16000  # Files spell it out for models that take no audio, too.
_QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."


def global_batch(file: SourceConfig, micro: int, accumulation: int, copies: int, why: str) -> int:
    batch = micro * accumulation * copies
    if file.peek("train.batch_size") is None:
        file.note(
            f"the global batch is {batch:,}: {micro} per device x {accumulation} accumulated x "
            f"{copies} data-parallel ({why}). To keep a batch on any number of processes, "
            "set train.batch_size."
        )
    return batch


def length(file: SourceConfig, steps: int | None, epochs: float | None) -> dict[str, Any]:
    """The run's length, unless a native override gives it in either unit."""
    if native := given(steps=file.peek("train.steps"), epochs=file.peek("train.epochs")):
        return native
    return {"epochs": epochs} if steps is None else {"steps": steps}


def warmup(share: float, steps: Any, rounding: Callable[[float], int]) -> float:
    """The warm-up as a fraction, or in steps if the other trainer would round it differently."""
    if not isinstance(steps, int) or rounding(steps * share) == round(steps * share):
        return share
    return rounding(steps * share)


def untrusted(file: SourceConfig, *keys: str) -> None:
    file.ignored("no file can allow code to run; a model's own code needs --trust-code", *keys)


def out_of_scope(file: SourceConfig, key: str, what: str) -> NoReturn:
    """Stop at once, since the rest of such a file would only add unknown keys."""
    file.refuse(key, f"{what} is outside modelyard's scope.")
    raise file.problems.report()


def media(file: SourceConfig, section: str) -> dict[str, Any]:
    block = Keys(file, section)
    get = block.get
    limits = {"video_max_frames": get("video_maxlen", PositiveInt)}
    for kind in ("image", "video"):
        limits[f"{kind}_max_pixels"] = get(f"{kind}_max_pixels", PositiveInt)
        least = get(f"{kind}_min_pixels", NonNegativeInt)
        limits[f"{kind}_min_pixels"] = 1 if least == 0 else least
    reason = "the sound of videos is not read. Give it as audio."
    file.off(reason, block.key("use_audio_in_video"))
    if (rate := get("audio_sampling_rate", PositiveInt)) != _USUAL_SAMPLING_RATE:
        limits["audio_sampling_rate"] = rate
    block.ignored("transformers has one tokenizer for each model", "use_fast_tokenizer")
    return given(**limits, video_fps=get("video_fps", PositiveFloat))


def template(file: SourceConfig, key: str, theirs: str, used: bool = True) -> dict[str, Any]:
    """`theirs` holds the names of the other trainer's templates, separated by spaces."""
    name, known = file.get(key, str), [*_TEMPLATES, *_NO_MODELS_OWN, *theirs.split()]
    if name and name not in known:
        hint = suggestion(name, known, "Give null for the model's own.")
        file.error(key, f"there is no template {name}. {hint}")
        return {}
    if not used:
        file.ignored("no named template writes this text", key)
        return {}
    if name in _TEMPLATES:
        return given(template=_TEMPLATES[name], system=_QWEN_SYSTEM if name == "qwen" else None)
    if name in _NO_MODELS_OWN:
        file.refuse(key, f"{name} is not built in. Give null, and set task.chat_template.")
    elif name:
        file.note(f"the template {name} is not built in, so the model's own chat template is used.")
    return {}


def labels(file: SourceConfig, section: str, stage: str, cutoff: int, plain: str) -> dict[str, Any]:
    """The keys for labels, truncation and packing. `plain` is the mode that `packing` means."""
    block = Keys(file, section)
    get = block.get
    neat, packed = get("neat_packing", bool, False), get("packing", bool, stage == "pretrain")
    if stage not in ("sft", "pretrain"):
        block.ignored(f"the stage {stage} does not pack records", "packing neat_packing")
        neat = packed = False
    keys = {
        "stage": stage,
        "max_length": get("cutoff_len", Annotated[int, Field(ge=3)], cutoff),
        "train_on_prompt": get("train_on_prompt", bool),
        "mask_history": get("mask_history", bool),
        "enable_thinking": get("enable_thinking", bool),
        "packing": "none",
    }
    if stage in ("dpo", "kto"):
        block.ignored("only a record's last reply is scored", "train_on_prompt mask_history")
        del keys["train_on_prompt"], keys["mask_history"]
    block.ignored(ONLY_SPEED, "preprocessing_batch_size preprocessing_num_workers")
    if stage == "pretrain" and (neat or packed):
        keys["packing"] = "isolated" if neat else "joined"
    elif neat or packed:
        keys["packing"] = "isolated" if neat else plain
        keys["max_length"] -= 1
        keys["pack_window"] = get("preprocessing_batch_size", PositiveInt)
    block.ignored("the cache is keyed by content; see MODELYARD_CACHE", "cache_dir overwrite_cache")
    return given(**keys)


def attention(file: SourceConfig, key: str, names: dict[str, str]) -> str:
    name = file.get(key, str, "auto")
    names = {"auto": "auto", "sdpa": "sdpa", **names}
    if name not in names:
        file.error(key, f"expected one of {', '.join(names)}, got {name!r}.")
    elif names[name] == "auto" and name != "auto":
        file.note(f"{name} stands for FlashAttention 2 where it can run, and otherwise for SDPA.")
    return names.get(name, "auto")


def note_checkpoints(file: SourceConfig) -> None:
    file.note("the newest 3 checkpoints are kept, not all of them. Set checkpoint.keep for more.")
