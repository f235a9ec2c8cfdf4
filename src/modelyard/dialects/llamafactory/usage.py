"""LLaMA-Factory's files for inference and for merging, which drive `chat` and `export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.config.layers import read_file
from modelyard.config.tree import Problems
from modelyard.dialects import conversations as common
from modelyard.dialects.keys import ONLY_SPEED, Keys, given
from modelyard.dialects.llamafactory import dialect, model, scope, templates
from modelyard.dialects.loading import translated
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.engine.config import Config
from modelyard.errors import InputError
from modelyard.tasks.vlm.config import VlmConfig

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True)
class Usage:
    """A model to talk to or to export, as one of LLaMA-Factory's files describes it."""

    task: VlmConfig
    """The model, its template and its adapter. `data` is a placeholder."""
    sampling: dict[str, Any]
    """max_new_tokens, temperature (0 for greedy), top_p, top_k and repetition_penalty."""
    export_dir: str | None
    dtype: str | None
    """fp32, bf16 or fp16, or None for the model's own."""

    @property
    def run(self) -> Path | None:
        """The run that the file names as its adapter or its model, if it names one."""
        run = model.as_run(self.task.lora.adapter if self.task.lora else self.task.model.name)
        return run.path if run else None


def recognises(path: Path) -> bool:
    file = SourceConfig([read_file(path, Problems())], (), {}, Problems(), path)
    return dialect.recognises(file) and dialect.is_usage(file)


def read_usage(path: Path, overrides: Sequence[str] = ()) -> Usage:
    """Overrides take the file's own keys, and the native ones under `task`."""
    problems = Problems()
    file = SourceConfig([read_file(path, problems)], overrides, {}, problems, path)
    if not dialect.recognises(file) or not (dialect.is_usage(file) or scope.is_v1(file)):
        raise InputError(
            f"{path} is not one of LLaMA-Factory's files for inference or merging. Give such a "
            "file, or the folder of a run."
        )
    loaded = translated("llamafactory", _translate, file)
    task = loaded.document.build(Config[VlmConfig]).task
    return Usage(task, export_dir=loaded.translation.out, **loaded.translation.arguments)


def _translate(file: SourceConfig) -> Translation:
    scope.check(file)
    root, adapter = Keys(file), model.read_adapter(file)
    if file.get("stage", Literal["pt", "sft", "rm", "dpo", "kto"]) == "rm":
        file.refuse("stage", "a reward model gives no answers. Use its run with predict or export.")
    root.expect({model.FinetuningType: "finetuning_type"})
    root.ignored("an adapter brings its own settings", "finetuning_type", scope.starting("lora_"))
    root.ignored("modelyard generates by itself", "infer_backend", scope.starting("vllm_ sglang_"))
    root.ignored("the hub's cache is chosen by HF_HOME", "cache_dir")
    file.get("do_train", bool)
    task = given(
        type="vlm",
        data="unused",
        model=model.read_model(file),
        media=common.media(file, ""),
        max_length=file.get("cutoff_len", PositiveInt),
        enable_thinking=file.get("enable_thinking", bool),
        special_tokens="split" if file.get("split_special_tokens", bool) else None,
    )
    task |= common.template(file, "template", templates.ALL)
    task |= given(system=file.get("default_system", str))
    task["lora"] = {"adapter": adapter} if adapter else None
    arguments = {"sampling": _sampling(file), "dtype": _DTYPES.get(file.get("infer_dtype", str))}
    return Translation({"task": task}, _export_dir(file), arguments=arguments)


def _sampling(file: SourceConfig) -> dict[str, Any]:
    root = Keys(file)
    file.only("num_beams", (1,), "there is no beam search.")
    root.ignored("it is for beam search", "length_penalty")
    root.ignored("max_new_tokens limits an answer", "max_length")
    file.only("skip_special_tokens", (True,), "answers never show special tokens.")
    temperature = file.get("temperature", NonNegativeFloat, 0.95)
    return {
        "max_new_tokens": file.get("max_new_tokens", PositiveInt, 1024),
        "temperature": temperature if file.get("do_sample", bool, True) else 0,
        "top_p": file.get("top_p", PositiveFloat, 0.7),
        "top_k": file.get("top_k", NonNegativeInt, 50),
        "repetition_penalty": file.get("repetition_penalty", PositiveFloat, 1.0),
    }


def _export_dir(file: SourceConfig) -> str | None:
    root = Keys(file)
    root.ignored("export_quantization_bit is not set", scope.starting("export_quantization_"))
    file.off("GPTQ is not supported. Export, and quantise the result.", "export_quantization_bit")
    file.off("weights are written as safetensors only.", "export_legacy_format")
    root.ignored(ONLY_SPEED, "export_device")
    root.ignored("transformers chooses the size of the files", "export_size")
    root.ignored("nothing is uploaded", "export_hub_model_id")
    return file.get("export_dir", str)
