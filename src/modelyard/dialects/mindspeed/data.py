"""The `data` block of a MindSpeed-MM file."""

from typing import Any, Literal, get_args

from pydantic import PositiveInt

from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import ONLY_SPEED, Keys, given
from modelyard.dialects.source_config import SourceConfig
from modelyard.tasks.vlm.records.config import Column, Tag

_TRAIN, _VAL = "data.dataset_param", "data.val_dataset_param"
_BASIC, _PREPROCESS = f"{_TRAIN}.basic_parameters", f"{_TRAIN}.preprocess_parameters"
_LOADER = "data.dataloader_param"
_UNREAD_UNLESS_NAMED = ("system", "tools", "images", "videos", "audios", "query", "history")
_TEMPLATES = "kimi_k25 kimi_k3 glm4.1v glm4v_moe"
_UNUSED = "MindSpeed-MM does not use it either"


def read_task(file: SourceConfig, validated: bool) -> dict[str, Any]:
    """The task's keys that the block decides."""
    basic, preprocess = Keys(file, _BASIC).get, Keys(file, _PREPROCESS).get
    stage = basic("stage", str, "sft")
    if stage not in ("sft", "pretrain", "rm"):
        file.refuse(f"{_BASIC}.stage", f"{stage} is not supported. Use sft, pretrain or rm.")
    keys = common.labels(file, _BASIC, stage, cutoff=1024, plain="isolated")
    if jinja := basic("chat_template", str):
        keys["chat_template"] = jinja
    named = stage != "pretrain" and not jinja
    keys |= common.template(file, f"{_BASIC}.template", _TEMPLATES, used=named)
    if preprocess("split_special_tokens", bool):
        keys["special_tokens"] = "split"
    pan = {"do_pan_and_scan": True} if preprocess("image_do_pan_and_scan", bool) else {}

    common.untrusted(file, f"{_PREPROCESS}.trust_remote_code")
    Keys(file, _PREPROCESS).ignored(_UNUSED, "crop_to_patches image_resolution video_resolution")
    Keys(file, _BASIC).ignored(_UNUSED, "val_rate tool_format")
    Keys(file, _PREPROCESS).ignored("the tokenizer is loaded as it was saved", "fix_mistral_regex")
    threads = "preprocess_on_fly async_preprocess async_preprocess_buffer_size"
    Keys(file, _BASIC).ignored(ONLY_SPEED, threads)
    return keys | {
        "data": _data(file, stage, validated),
        "media": common.media(file, _PREPROCESS),
        "model": {"processor_options": pan},
        **_loader(file),
    }


def _data(file: SourceConfig, stage: str, validated: bool) -> dict[str, Any]:
    get = Keys(file, _BASIC).get
    val = None
    unread = "val_dataset_param overrides it" if validated else "training.val_interval is 0"
    Keys(file, _BASIC).ignored(unread, "val_dataset val_max_samples")
    if not validated:
        file.ignored(unread, _VAL)
    elif file.peek(_VAL):
        shared = "validation records are tokenised as the training ones are"
        for section in ("basic_parameters", "preprocess_parameters"):
            Keys(file, f"{_VAL}.{section}").ignored_unless_read(shared)
        val = _sets(file, _VAL, "dataset", stage, "max_samples")
    else:
        val = _sets(file, _TRAIN, "val_dataset", stage, "val_max_samples")
    return given(
        train=_sets(file, _TRAIN, "dataset", stage),
        val=val,
        val_fraction=0,
        max_samples=get("max_samples", PositiveInt),
        streaming=get("streaming", bool),
    )


def _sets(
    file: SourceConfig, block: str, key: str, stage: str, limit_key: str | None = None
) -> list[dict[str, Any]]:
    basic, attr = Keys(file, f"{block}.basic_parameters").get, Keys(file, f"{block}.attr").get
    kind = f"{block}.dataset_type"
    file.only(kind, ("huggingface", "qwen3_asr"), "only huggingface and qwen3_asr are read.")
    if not (paths := basic(key, Names, [])):
        file.error(f"{block}.basic_parameters.{key}", "missing. Give the files of records.")
    if attr("ranking", bool) and stage != "rm":
        file.error(f"{block}.attr.ranking", "ranked pairs need the stage rm.")
    columns: dict[str, str | None] = dict.fromkeys(_UNREAD_UNLESS_NAMED)
    form = attr(
        "formatting", Literal["sharegpt", "alpaca", "openai", "multimodal_tool"], "sharegpt"
    )
    if form == "multimodal_tool":
        file.note("multimodal_tool is read as sharegpt with tools; the order of roles is checked.")
        form, columns["tools"] = "sharegpt", "tools"
    if file.peek(kind) == "qwen3_asr":
        form, columns = "qwen3_asr", {}
    options = given(
        formatting=form,
        columns=columns | given(**{name: attr(name, str) for name in get_args(Column)}),
        tags=given(**{name: attr(f"{name}_tag", str) for name in get_args(Tag)}),
        rules="mindspeed",
        media_dir=basic("dataset_dir", str, "data"),
        max_samples=basic(limit_key, PositiveInt) if limit_key else None,
    )
    if "max_samples" in options and len(paths) > 1:
        file.note(f"{limit_key} limits each file of validation records, not their total.")
    return [{"path": path, **options} for path in paths]


def _loader(file: SourceConfig) -> dict[str, Any]:
    get, collate = Keys(file, _LOADER).get, f"{_LOADER}.collate_param"
    file.only(f"{_LOADER}.sampler_type", ("BaseRandomBatchSampler",), "there is no such sampler.")
    reason = "epochs run into each other, in an order that the seed decides"
    Keys(file, _LOADER).ignored(reason, "dataloader_mode drop_last data_sharding")
    tuning = "pin_memory enable_preload prefetch_factor persistent_workers"
    Keys(file, _LOADER).ignored(ONLY_SPEED, tuning)
    names = {file.get(f"{collate}.{key}", str) for key in ("collator_id", "model_name")} - {None}
    Keys(file, collate).ignored("the model's processor makes batches", "collator_id model_name")
    if len(names) > 1:
        file.error(f"{collate}.collator_id", "it contradicts model_name, its old name. Keep one.")
    Keys(file, collate).ignored("padding is never trained on", "ignore_pad_token_for_loss")
    return {
        "shuffle": get("shuffle", bool, True),
        "pad_to_multiple_of": file.get(f"{collate}.pad_to_multiple_of", PositiveInt, 8),
    }
