"""LLaMA-Factory's flat YAML for training: its keys for the stage and the data."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from modelyard.config.paths import HUB
from modelyard.dialects import conversations as common
from modelyard.dialects.conversations import Names
from modelyard.dialects.keys import Keys, given
from modelyard.dialects.llamafactory import model, scope, templates, trainer
from modelyard.dialects.llamafactory.preference import has_reference, read_preference
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.errors import InputError

_Shares = Annotated[
    list[PositiveFloat],
    BeforeValidator(lambda value: value if isinstance(value, list) else str(value).split(",")),
]
_RECORD_FILE = re.compile(r".*\.(jsonl?|parquet)")
_GENERATION = """
    do_sample temperature top_p top_k num_beams max_length repetition_penalty length_penalty
    skip_special_tokens eval_num_beams generation_max_length generation_num_beams max_new_tokens
"""


def recognises(file: SourceConfig) -> bool:
    keys = set(file.names())
    own = {"model_name_or_path", "finetuning_type", "zero_optimization"}
    return bool(keys & own) or {"stage", "dataset"} <= keys or scope.is_v1(file)


def is_usage(file: SourceConfig) -> bool:
    """Whether the file is for inference or for merging."""
    training = ("do_train", "dataset", "eval_dataset", "output_dir", "learning_rate")
    return not any(map(file.peek, training))


def translate(file: SourceConfig) -> Translation:
    if "zero_optimization" in file.names():
        raise InputError(
            f"{file.path} holds DeepSpeed's settings, but no model or data. "
            "Give the YAML file whose key `deepspeed` names it."
        )
    scope.check(file)
    _require_training(file)
    stage = file.get("stage", Literal["pt", "sft", "rm", "dpo", "kto"], "sft")
    task = _task(file, "pretrain" if stage == "pt" else stage)
    config = trainer.sections(file)
    adapts = task["lora"] and task["lora"].get("method") != "oft"
    if adapts and (ratio := file.get("loraplus_lr_ratio", PositiveFloat)):
        config["optimizer"]["lr_scale"] = {"**.lora_B.**": ratio}
    config |= given(init_from=_earlier_run(file, task))
    return Translation({"task": task, **config}, file.get("output_dir", str))


def _require_training(file: SourceConfig) -> None:
    if is_usage(file):
        command = "export" if file.peek("export_dir") else "chat"
        raise InputError(
            f"{file.path} trains nothing. Run it with: modelyard {command} {file.path}"
        )
    others = scope.starting("export_ infer_ vllm_ sglang_")
    Keys(file).ignored("it belongs to `modelyard export` or `chat`", others)
    uses = any(map(file.peek, ("do_eval", "do_predict", "export_dir")))
    if not file.get("do_train", bool, not uses):
        file.refuse("do_train", "this file trains nothing. See modelyard eval, predict and export.")
        raise file.problems.report()
    file.off("use `modelyard predict` after the run.", "do_predict")


def _task(file: SourceConfig, stage: str) -> dict[str, Any]:
    task = common.labels(file, "", stage, cutoff=2048, plain="joined")
    task |= common.template(file, "template", templates.ALL, used=stage != "pretrain")
    preference = read_preference(file, stage)
    task |= given(
        type="vlm",
        data=_data(file),
        media=common.media(file, ""),
        model=model.read_model(file),
        system=file.get("default_system", str),
        special_tokens="split" if file.get("split_special_tokens", bool) else None,
        preference=preference,
        **_loss(file, stage),
    )
    task |= {**model.read_tuning(file), "answers": _answers(file), **trainer.order(file)}
    if preference and task["lora"]:
        file.ignored(f"the stage {stage} turns dropout off, as in LLaMA-Factory", "lora_dropout")
        task["lora"].pop("dropout", None)
    if has_reference(preference):
        file.ignored("the reference scores every record before step 1", "streaming")
        task["data"].pop("streaming", None)
    if task["group_by_length"] and (task["packing"] != "none" or task["data"].get("streaming")):
        task["group_by_length"] = False
        file.note("records that are packed or streamed are not grouped by length as well.")
    return task


def _earlier_run(file: SourceConfig, task: dict[str, Any]) -> str | None:
    """The run that the file names as its adapter or model. `task` takes that section from it."""
    section, key = ("lora", "adapter") if task["lora"] else ("model", "name")
    if not (run := model.as_run(task[section].get(key))):
        return None
    earlier = run.stored_config()["task"]
    if bool(earlier.get("lora")) != (section == "lora"):
        key = "adapter_name_or_path" if section == "lora" else "model_name_or_path"
        file.error(
            key, f"{run.path} is a run of another finetuning_type. Export it, and name that."
        )
    elif section == "lora":
        dropout = {"dropout": 0} if "preference" in task else {}
        task["lora"] = earlier["lora"] | dropout
    else:
        del task["model"]["name"]
    return str(run.path)


def _data(file: SourceConfig) -> dict[str, Any]:
    folder = re.sub("^REMOTE:", HUB, file.get("dataset_dir", str, "data"))
    Keys(file).ignored("tokens are cached by content; see MODELYARD_CACHE", "tokenized_path")
    Keys(file).ignored("padding is never trained on", "ignore_pad_token_for_loss")
    options = given(
        media_dir=file.get("media_dir", str), max_samples=file.get("max_samples", PositiveInt)
    )

    def sets(key: str) -> list[dict[str, Any]]:
        return [
            options
            | ({"path": name} if _RECORD_FILE.fullmatch(name) else {"path": folder, "name": name})
            for name in file.get(key, Names, [])
        ]

    if not (train := sets("dataset")):
        file.error("dataset", "missing. Give the names of entries in dataset_info.json.")
    mix = file.get(
        "mix_strategy", Literal["concat", "interleave_under", "interleave_over"], "concat"
    )
    shares = file.get("interleave_probs", _Shares)
    if mix == "concat":
        file.ignored("the sets are concatenated", "interleave_probs")
    elif shares is not None:
        if len(shares) != len(train):
            file.error("interleave_probs", f"expected {len(train)} numbers, one for each dataset.")
        for one, share in zip(train, shares, strict=False):
            one["probability"] = share
    val, held = sets("eval_dataset"), file.get("val_size", NonNegativeFloat, 0)
    if val and held:
        file.error("val_size", "give eval_dataset or val_size, not both.")
    file.ignored("the validation sets are scored as one", "eval_on_each_dataset")
    streaming = file.get("streaming", bool)
    return given(train=train, val=val or None, val_fraction=held, mix=mix, streaming=streaming)


def _loss(file: SourceConfig, stage: str) -> dict[str, Any]:
    """LLaMA-Factory's mean depends on the kind of model, which is guessed from the template."""
    Keys(file).ignored("it belongs to another stage", "use_dft_loss moe_aux_loss_coef")
    keys = {"loss": "per_token"}
    if stage in ("sft", "pretrain"):
        keys["router_loss"] = file.get("moe_aux_loss_coef", NonNegativeFloat)
    if stage == "sft" and file.get("use_dft_loss", bool):
        keys["token_loss"] = "dft"
    elif stage == "sft" and file.peek("template") in templates.MULTIMODAL.split():
        keys["loss"] = "per_micro_batch"
        file.note(
            "as in LLaMA-Factory, a multimodal model's loss is the mean of each micro-batch's "
            "mean. With task.loss=per_token it does not depend on how a step is divided."
        )
    return keys


def _answers(file: SourceConfig) -> dict[str, Any] | None:
    Keys(file).ignored("answers are greedy, and only made with predict_with_generate", _GENERATION)
    file.only("compute_accuracy", (False,), "token accuracy is not computed. Leave it out.")
    if not file.get("predict_with_generate", bool):
        return None
    file.note("answers are scored by task.answers.metrics, which may name rouge_l, but not BLEU.")
    return {"max_new_tokens": file.get("max_new_tokens", PositiveInt, 1024)}
