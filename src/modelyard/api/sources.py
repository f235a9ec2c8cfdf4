"""What a command's MODEL stands for: a run, an export, or a language model from elsewhere."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelyard.api.configs import is_config
from modelyard.console import log
from modelyard.errors import InputError
from modelyard.tasks.inpaint.checkpoint.config import CHECKPOINT_SUFFIXES
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.text import load_json

if TYPE_CHECKING:
    from modelyard.runs.weights import Weights

_ON_THE_HUB = re.compile(r"hf:/+(.+)")  # A Path has lost one of the two slashes.


@dataclass(frozen=True)
class ModelSource:
    """A run or an export at `path`, unless `task` describes a model that no run has stored."""

    path: Path
    task: VlmConfig | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Options of `load`, from LLaMA-Factory's file."""
    exporting: Mapping[str, Any] = field(default_factory=dict)
    """Options of `export`, from LLaMA-Factory's file."""

    @cached_property
    def card(self) -> dict[str, Any]:
        """The stored card, which for ONNX takes parsing the whole file."""
        from modelyard.runs.weights import other_format, read_card

        return read_card(other_format(self.path) or self.path)


def find_model(path: Path, overrides: Sequence[str] = ()) -> ModelSource:
    """Only LLaMA-Factory's files take overrides."""
    from modelyard.runs.folder import RunFolder

    task: dict[str, Any] = {"data": "unused", "lora": None}
    if is_config(path) and path.is_file():
        return _from_file(path, overrides)
    if overrides:
        raise InputError(f"{overrides[0]}: only LLaMA-Factory's files take KEY=VALUE here.")
    if found := _ON_THE_HUB.fullmatch(path.as_posix()):
        return ModelSource(path, VlmConfig(**task, model=found[1]))
    _refuse_mistakes(path)
    from modelyard.runs.weights import CARD_FILE  # which needs torch

    if RunFolder(path).exists() or (path / CARD_FILE).exists():
        return ModelSource(path)
    if (adapter := path / "adapter_config.json").is_file():
        task |= {"model": _base_of(adapter), "lora": {"adapter": str(path.absolute())}}
        if (template := path / "chat_template.jinja").is_file():
            task["chat_template"] = str(template.absolute())
        return ModelSource(path, VlmConfig(**task))
    if (path / "tokenizer_config.json").is_file():
        return ModelSource(path, VlmConfig(**task, model=str(path.absolute())))
    return ModelSource(path)


def _refuse_mistakes(path: Path) -> None:
    """Name what is wrong with a model's path before torch is imported."""
    from modelyard.data.media import images
    from modelyard.runs.folder import RunFolder

    for run in path.parents[:2]:
        is_checkpoint = re.fullmatch(r"checkpoints(/step-\d+)?", path.relative_to(run).as_posix())
        if is_checkpoint and RunFolder(run).exists():
            steps = ", ".join(map(str, RunFolder(run).checkpoints.steps())) or "none"
            raise InputError(
                f"To use a checkpoint, give its run and its step: {run} --checkpoint best|last|N. "
                f"Saved steps: {steps}."
            )
    suffix = path.suffix.lower()
    if path.is_file() and suffix in images.SUFFIXES:
        raise InputError(f"{path} is an image. Give the run or the export first, and then images.")
    if path.exists():
        return
    if suffix in CHECKPOINT_SUFFIXES:
        raise InputError(f"The checkpoint {path} does not exist. Check its path.")
    is_hub_name = len(path.parts) == 2 and not path.parent.exists()
    hint = f" For a language model on the Hub, write hf://{path}." if is_hub_name else ""
    raise InputError(
        f"{path} does not exist. Give a run folder, an export or a DeepPrivacy2 checkpoint.{hint}"
    )


def _base_of(adapter: Path) -> dict[str, Any]:
    settings = load_json(adapter)
    name = isinstance(settings, dict) and settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InputError(f"{adapter} must name its base in base_model_name_or_path.")
    return {"name": name, "revision": settings.get("revision")}


def is_usage_file(path: Path) -> bool:
    """Whether it is LLaMA-Factory's file for inference or for merging."""
    from modelyard.dialects.llamafactory import usage

    return path.suffix.lower() != ".py" and usage.recognises(path)


def _from_file(path: Path, overrides: Sequence[str]) -> ModelSource:
    from modelyard.dialects.llamafactory.usage import read_usage

    if not is_usage_file(path):
        raise InputError(f"{path} is a config for training. Train it, and give its run.")
    usage = read_usage(path, overrides)
    sampling = usage.sampling | {"top_k": usage.sampling["top_k"] or None}
    exporting = {"to": usage.export_dir, "dtype": usage.dtype, "merge": bool(usage.task.lora)}
    if usage.run:
        log.info(f"{path} names the run {usage.run}, which brings its own model and template.")
    return ModelSource(usage.run or path, None if usage.run else usage.task, sampling, exporting)


def pretrained(task: VlmConfig, checkpoint: object = None, variant: object = None) -> "Weights":
    """A card that says where the weights are, in place of the weights."""
    from modelyard.runs.weights import Weights
    from modelyard.tasks.vlm.export import card_of

    if checkpoint is not None or variant is not None:
        raise InputError("--checkpoint and --weights are for runs.")
    card, tensors = card_of(task)
    return Weights(dict(card), tensors)
