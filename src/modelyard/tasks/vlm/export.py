"""Exports a fine-tuned model for plain transformers, and loads runs and exports again."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from modelyard import hub
from modelyard.console import log
from modelyard.engine.config import Precision, RuntimeConfig
from modelyard.engine.device import hardware
from modelyard.engine.device.hardware import DTYPES, Hardware
from modelyard.errors import InputError
from modelyard.runs.export import snippets
from modelyard.runs.export.model_card import public_name
from modelyard.runs.files import read_json
from modelyard.runs.weights import load_strictly
from modelyard.tasks.vlm.adapter_files import ADAPTER_CONFIG, write_adapter
from modelyard.tasks.vlm.config import VlmConfig
from modelyard.tasks.vlm.model import VlmCard, VlmModel, settings_of
from modelyard.tasks.vlm.quantization.layers import unpack_layers
from modelyard.tasks.vlm.records.sets import layout_of
from modelyard.tasks.vlm.runners.huggingface import greedy
from modelyard.tasks.vlm.tuning import REWARD_HEAD, merge_adapters
from modelyard.text import read_text

_REWARD_FILE = f"{REWARD_HEAD}.safetensors"
_NOTABLE_ROUNDING = 0.25
_HEARS = re.compile(r"Qwen\w*(Audio|ASR|Omni)\w*Processor")


def card_of(task: VlmConfig) -> tuple[VlmCard, dict[str, Tensor]]:
    """The card and tensors of a base model, alone or with `task.lora.adapter`, without a run.

    No weights are read. The card says where they are, so there are no tensors.
    """
    if task.stage == "rm":
        raise InputError("task.stage rm: only a run or its export has a reward head")
    if not (task.lora and task.lora.adapter):
        task = task.replace(tune=None, lora=None, model=task.model.replace(dtype="auto"))
    template = read_text(Path(task.chat_template)) if task.chat_template else None
    card: VlmCard = {"task": "vlm", "pretrained": True, "settings": {}, "chat_template": template}
    layout = layout_of((task.data.val or task.data.train)[0], task.purpose)
    return card | VlmModel(task, card).description() | {"held_out": None, "layout": layout}, {}


def to_hf(
    card: VlmCard,
    tensors: dict[str, Tensor],
    folder: Path,
    merge: bool,
    dtype: Precision | None = None,
) -> None:
    task = settings_of(card)
    if merge and not task.lora:
        raise InputError("the run has no adapter to merge. Leave out --merge.")
    if dtype not in (None, *DTYPES):
        raise InputError(f"--dtype is one of {', '.join(DTYPES)}, not {dtype!r}")
    whole = merge or not task.lora
    if card.get("pretrained") and not whole:
        raise InputError("the adapter is in peft's format already. Add --merge.")
    if quantize := task.model.quantize:
        task = task.replace(model=task.model.replace(quantize=None))
    vlm = VlmModel(task, card)
    if whole and vlm.quantized:
        log.warning(f"{vlm.base.name} is quantised. Its weights are exported at full size.")
    elif quantize:
        log.warning(
            f"the run's base was in {quantize.bits} bits. On the original weights, which "
            f"{'this export holds' if whole else 'peft loads by default'}, answers may shift."
        )
    if head := {name: each for name, each in tensors.items() if name.startswith(REWARD_HEAD)}:
        save_file(head, folder / _REWARD_FILE)
    if whole:
        model = _whole_model(vlm, tensors, DTYPES[dtype] if dtype else None)
        with hub.loading("vlm", "The task vlm"):  # which hides transformers' progress bar
            vlm.base.save(model, folder)
    else:
        source = {"base_model_name_or_path": vlm.base.name, "revision": vlm.base.revision}
        own = {name: each for name, each in tensors.items() if name not in head}
        write_adapter(folder, {**(vlm.adapter or {}), **source}, own, DTYPES[dtype or "fp32"])
        greedy(vlm.encoder.stops()).save_pretrained(folder)  # the base may stop elsewhere
    processor = vlm.base.processor
    if template := vlm.encoder.template.source:
        processor.chat_template = vlm.base.tokenizer.chat_template = template
    processor.save_pretrained(folder)


def hf_snippet(card: VlmCard, path: str, folder: Path) -> tuple[str, str]:
    """The library that loads what `to_hf` wrote, and the lines that do so."""
    processor = "".join(map(read_text, folder.glob("*processor_config.json")))
    kind = "AutoModelForImageTextToText" if processor else "AutoModelForCausalLM"
    kind = "AutoModelForMultimodalLM" if _HEARS.search(processor) else kind
    thinker = ".thinker" if re.search(r"Qwen\w*Omni", processor) else ""
    if not (folder / ADAPTER_CONFIG).exists():
        return "transformers", snippets.WHOLE.format(path=path, kind=kind) + thinker
    # Only a model from the Hub has a revision. For a folder, only its name is shown.
    model = card["settings"]["model"]
    base, revision = public_name(model["name"]), model["revision"]
    source = f'"{base}", revision="{revision}"' if revision else snippets.quoted(f"./{base}")
    rows = card.get("vocab_size")
    resize = f"base.resize_token_embeddings({rows})\n" if rows else ""
    resize = f"base = base{thinker}\n{resize}" if thinker else resize
    return "peft", snippets.ADAPTER.format(path=path, kind=kind, base=source, resize=resize)


def _whole_model(vlm: VlmModel, tensors: dict[str, Tensor], dtype: torch.dtype | None) -> Any:
    """By default in the type of its weights: fp32 if the run trained them, or else the base's."""
    own = vlm.stored_dtype if vlm.adapter or vlm.pretrained else None
    dtype = dtype or own or torch.float32
    model = vlm.assemble(weights=False, dtype=dtype if dtype == own else torch.float32)
    load_strictly(model, tensors, vlm.borrowed(model))
    unpack_layers(model)
    if (error := merge_adapters(model, dtype)) > _NOTABLE_ROUNDING:
        log.warning(
            f"the adapter's update is small for {str(dtype).removeprefix('torch.')}: rounding "
            f"changes it by {error:.0%} of its norm. --dtype fp32 keeps it exactly."
        )
    if dtype != own:
        model.to(dtype)
    model.generation_config = greedy(vlm.encoder.stops())
    return model


def _merged_in(folder: Path) -> str:
    stored = read_json(folder / "config.json").get("dtype")
    return next((name for name, dtype in DTYPES.items() if str(dtype) == f"torch.{stored}"), "fp32")


def is_as_scored(card: VlmCard, folder: Path) -> bool:
    """Whether an export of `to_hf` holds the very weights that its run computed with."""
    task = settings_of(card)
    if (folder / ADAPTER_CONFIG).is_file():
        return not task.model.quantize
    return not task.model.quantize and _merged_in(folder) == "fp32"


def in_folder(
    task: VlmConfig, card: VlmCard, folder: Path
) -> tuple[VlmConfig, VlmCard, dict[str, Tensor]]:
    """Settings that name an export of `to_hf` as the model, its card, and any reward head."""
    here = str(folder.absolute())
    model = task.model.replace(processor=here)
    if task.lora and (folder / ADAPTER_CONFIG).is_file():
        task = task.replace(model=model, lora=task.lora.replace(adapter=here))
    else:
        model = model.replace(name=here, revision=None, dtype="auto", quantize=None)
        if task.lora and _merged_in(folder) not in ("bf16", card.get("precision")):
            # Half precision would round away the part of the update that the files keep.
            card = card | {"precision": "fp32"}
        task = task.replace(model=model, lora=None)
    head = load_file(folder / _REWARD_FILE) if task.stage == "rm" else {}
    return task, card | {"pretrained": True}, head


def reopen(
    card: VlmCard,
    weights: dict[str, Tensor] | Path,
    device: torch.device,
    precision: Precision | None,
) -> tuple[VlmModel, Hardware]:
    """Load a run or an export in the precision that it was scored in, and choose the hardware.

    `precision` overrides that. A card that names none gets the device's fastest.
    """
    task = settings_of(card)
    if isinstance(weights, Path):
        task, card, weights = in_folder(task, card, weights)
    stored = None if precision else card.get("precision")
    dtype = task.model.dtype if stored else "auto"
    # The machine that predicts need not have the kernels of the one that trained.
    vlm = VlmModel(task.replace(model=task.model.replace(attention="auto", dtype=dtype)), card)
    machine = hardware.choose(RuntimeConfig(), device, 1)
    if device.type == "cpu" and stored not in (None, "fp32", machine.precision):
        log.warning(f"the run used {stored}, which is slow on this CPU. Try --precision fp32.")
    machine = replace(machine, precision=precision or stored or machine.precision)
    built = vlm.build(False, machine.device, machine.precision, cached=False)
    load_strictly(built, weights, vlm.borrowed(built))
    built.to(machine.device).eval()
    return vlm, machine
