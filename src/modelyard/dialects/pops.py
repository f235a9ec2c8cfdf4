"""pOps' training and inference files, and its `--field=value` flags."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from modelyard.config.layers import read_override
from modelyard.config.spellings import one_or_more
from modelyard.dialects.keys import launched_ranks
from modelyard.dialects.source_config import SourceConfig, Translation
from modelyard.engine.config import Device
from modelyard.optim.config import Share
from modelyard.tasks.operator.config import KANDINSKY_DECODER, KANDINSKY_PRIOR

_MODES = ("texture", "scene", "union", "instruct", "clothes")
_TRAINING = (
    "dataset_path",
    "val_dataset_path",
    "textures_dir",
    "backgrounds_dir",
    "randoms_dir",
    "pretrained_prior_path",
    "training_mode",
    "max_train_steps",
)
_INFERENCE = ("prior_path", "dir_a", "output_dir_name")
_DATA = "datasets/generated/generated_things"
_ATR = "hf://datasets/mattmdjaga/human_parsing_dataset"
_SDXL = {
    "name": "stabilityai/stable-diffusion-xl-base-1.0",
    "ip_adapter": "h94/IP-Adapter/sdxl_models/ip-adapter_sdxl.bin",
    "size": 1024,
}
_CONTROLNET = "diffusers/controlnet-depth-sdxl-1.0"
_ENCODERS = {
    "name": ("pretrained_image_encoder", "image_encoder"),
    "processor": ("image_processor_path", "image_processor"),
    "text": ("text_encoder_path", "text_encoder"),
    "tokenizer": ("tokenizer_path", "tokenizer"),
}

_Texts = Annotated[list[str], one_or_more(str)]


def recognises(file: SourceConfig) -> bool:
    keys = {*file.names(), *file.flags}
    mode = file.flags.get("mode") or file.peek("mode")
    return mode in _MODES or bool(keys & {*_TRAINING, *_INFERENCE} and "task" not in keys)


def translate(file: SourceConfig) -> Translation:
    for name in list(file.flags):
        text = file.flag(name)
        file.lay(read_override(f"{name}={'null' if text == 'None' else text}", file.problems))
    return _inference(file) if set(file.names()) & set(_INFERENCE) else _training(file)


def _training(file: SourceConfig) -> Translation:
    mode = file.get("mode", Literal[_MODES], "texture")
    task = {"type": "operator", "mode": mode, "data": _data(file, mode), **_models(file)}
    if mode == "instruct":
        task["text_weight"] = file.get("clip_strength", NonNegativeFloat, 10)
        file.note("the built-in instructions are not pOps'; see task.adjectives and task.styles")
    else:
        file.ignored("only instruct has a text loss", "clip_strength")
    train = _steps(file)
    every = file.get("log_validation", int, 5000)
    task["previews"] = _previews(file, mode, wanted=every > 0)
    config = {
        "seed": file.get("seed", NonNegativeInt, 0),
        "task": task,
        "train": train,
        "optimizer": _optimizer(file),
        "schedule": _schedule(file),
        "evaluation": {"every": every if every > 0 else max(1, train["steps"])},
        "checkpoint": {"every": file.get("checkpointing_steps", PositiveInt, 5000)},
        "runtime": _runtime(file),
    }
    if start := file.get("resume_from_path", str):
        if start.endswith(".safetensors") or Path(start).is_dir():
            config["init_from"] = start
        else:
            task["model"]["weights"] = start
    if file.peek("report_to") == "tensorboard":
        config["tracking"] = file.get("report_to", str)
    else:
        file.ignored("pOps sends it nothing; tracking=NAME does", "report_to")
    file.ignored("pOps never reads them", "use_clip_loss", "scheduler_path", "cache_root")
    file.note("for learned_prior.pth, run: modelyard export RUN --format pops --to DIR")
    return Translation(config, file.get("output_dir", str, "results/my_pops_model"))


def _data(file: SourceConfig, mode: str) -> dict[str, Any]:
    data: dict[str, Any] = {"train": file.get("dataset_path", _Texts, [_DATA])}
    if mode == "clothes":
        if data["train"] == [_DATA]:
            data["train"] = _ATR
        else:
            file.note("clothes are read from dataset_path, which pOps ignores in this mode")
    else:
        file.note(
            "a tenth of the objects, 100 at most, are held out and scored; name others with "
            "task.data.val=DIR, or none with task.data.val_fraction=0"
        )
    for ours, theirs, modes in (
        ("backgrounds", "backgrounds_dir", ["scene"]),
        ("randoms", "randoms_dir", ["texture", "scene", "union"]),
    ):
        if mode in modes:
            data[ours] = file.get(theirs, str)
        else:
            file.ignored(f"{mode} does not use it", theirs)
    if mode == "scene" and not data["backgrounds"]:
        file.note("without backgrounds_dir, which pOps requires, objects are always on white")
    return data


def _models(file: SourceConfig) -> dict[str, Any]:
    prior = file.get("pretrained_prior_path", str, KANDINSKY_PRIOR)
    encoder = {}
    for ours, (theirs, subfolder) in _ENCODERS.items():
        beside = Path(prior, subfolder).is_dir()
        encoder[ours] = file.get(theirs, str, prior if beside else KANDINSKY_PRIOR)
        if beside and file.peek(theirs) is None:
            file.note("encoders that the file does not name are taken from beside the prior")
    tune = "full"
    if rank := file.get("lora_rank", PositiveInt):
        tune = f"lora:{rank}"
        file.ignored("lora_rank overrides it", "training_mode")
    elif (mode := file.get("training_mode", str, "full")) != "full":
        if layers := re.fullmatch(r"([1-9]\d*)_layers", mode):
            tune = f"first:{layers[1]}"
        else:
            file.error("training_mode", f"expected full or a form such as 4_layers, got {mode!r}.")
    return {"model": {"name": prior}, "encoder": encoder, "tune": tune}


def _steps(file: SourceConfig) -> dict[str, Any]:
    micro = file.get("train_batch_size", PositiveInt, 1)
    turns = file.get("gradient_accumulation_steps", PositiveInt, 1)
    steps = file.get("max_train_steps", NonNegativeInt, 1_000_000)
    if done := file.get("resume_from_step", NonNegativeInt, 0):
        if done > steps:
            file.error("resume_from_step", f"it is past max_train_steps, {steps}.")
        file.note(f"the steps that remain after step {done:,} are numbered from 1")
    return {
        "steps": max(0, steps - done),
        # pOps' batch is per device.
        "batch_size": micro * turns * (launched_ranks() or 1),
        "micro_batch_size": micro,
        "ema": 0.9999 if file.get("use_ema", bool) else None,
    }


def _previews(file: SourceConfig, mode: str, wanted: bool) -> dict[str, Any]:
    previews = {"count": 0, "every": max(0, file.get("log_image_frequency", int, 500)) or None}
    file.ignored("there are no sheets", "img_size")
    if wanted or previews["every"]:
        file.note(
            f"to render the sheets as pOps does, add task.previews.decoder={KANDINSKY_DECODER}"
        )
        previews["size"] = file.get("img_size", PositiveInt, 512)
    if not wanted:
        keys = ("n_val_images", "val_dataset_path", "textures_dir")
        file.ignored("log_validation turns their sheets off", *keys)
        return previews
    previews["count"] = file.get("n_val_images", NonNegativeInt, 10)
    if mode == "clothes":
        file.ignored("clothes shows its held-out rows", "val_dataset_path", "textures_dir")
        return previews
    usual = f"{_DATA}_val"
    first = file.get("val_dataset_path", str, usual if Path(usual).is_dir() else None)
    if first and mode in ("texture", "scene"):
        return previews | {"a": first, "b": file.get("textures_dir", str)}
    file.ignored("only texture and scene pair it with val_dataset_path", "textures_dir")
    return previews | {"a": first}


def _optimizer(file: SourceConfig) -> dict[str, Any]:
    return {
        "type": "adamw_8bit" if file.get("use_8bit_adam", bool) else "adamw",
        "lr": file.get("lr", PositiveFloat, 1e-5),
        "betas": [file.get("adam_beta1", Share, 0.9), file.get("adam_beta2", Share, 0.999)],
        "eps": file.get("adam_epsilon", PositiveFloat, 1e-8),
        "weight_decay": file.get("adam_weight_decay", NonNegativeFloat, 0),
        "no_decay": [],
        "clip_norm": file.get("max_grad_norm", PositiveFloat, 1),
    }


def _schedule(file: SourceConfig) -> dict[str, Any]:
    kind = file.get("lr_scheduler", str, "constant").removesuffix("_with_warmup")
    if kind not in ("constant", "linear", "cosine", "polynomial"):
        file.note(f"lr_scheduler is {kind}, but the rate stays constant, as it does in pOps")
        kind = "constant"
    elif kind != "constant":
        file.note(f"the rate follows lr_scheduler, {kind}, which pOps accepts and ignores")
    return {"type": kind, "warmup": 0}


def _runtime(file: SourceConfig) -> dict[str, Any]:
    names = {"fp16": "fp16", "bf16": "bf16", "no": "fp32", "none": "fp32"}
    precision = names.get(file.get("mixed_precision", Literal[tuple(names)]), "fp32")
    if "mixed_precision" not in file.names():
        precision = "auto"
        file.note("the precision is the fastest that the hardware has, where pOps takes fp16")
    runtime = {
        "precision": precision,
        "workers": file.get("num_workers", NonNegativeInt, "auto"),
        "tf32": file.get("allow_tf32", bool, False),
    }
    if file.peek("device") in ("cuda", "cuda:0"):
        file.ignored("the first GPU is taken anyway, if there is one", "device")
        return runtime
    return runtime | {"device": file.get("device", Device, "auto")}


def _inference(file: SourceConfig) -> Translation:
    for key in _INFERENCE:
        if file.peek(key) is None and not (key == "dir_a" and file.peek("drop_condition_a")):
            file.error(key, "an inference file needs this key.")
    two = any(name.endswith("_b") or name == "input_b_name" for name in file.names())
    source = {
        "path": file.get("prior_path", str),
        "repo": file.get("prior_repo", str),
        "base": file.get("kandinsky_prior_repo", str, KANDINSKY_PRIOR),
        "mode": None if two else "instruct",
    }
    inputs = {"a": _input(file, "a")}
    if two:
        inputs["b"] = _input(file, "b")
    else:
        inputs["b"] = {"texts": file.get("texts", _Texts) or "adjectives"}
        if inputs["b"]["texts"] == "adjectives":
            file.note("without texts, the built-in adjectives are run, which are not pOps'")
    decoders: list[dict[str, Any]] = [
        {"name": file.get("kandinsky_decoder_repo", str, KANDINSKY_DECODER)}
    ]
    if file.get("use_ipadapter", bool):
        decoders.append(_SDXL)
    if file.get("use_depth", bool):
        decoders.append(_SDXL | {"controlnet": _CONTROLNET})
    file.note("to see results without a decoder, add: 'decoders=[]' gallery=DIR")
    scales = Annotated[list[NonNegativeFloat], one_or_more(NonNegativeFloat)]
    seeds = Annotated[list[int], one_or_more(int)]
    job = {
        "job": "compose",
        "tree": "operator(a, b)",
        "operators": {"operator": source},
        "inputs": inputs,
        "guidance": file.get("prior_guidance_scale", scales, [1.0]),
        "seeds": file.get("prior_seeds", seeds, [18, 42]),
        "decoders": decoders,
        "decoder_seeds": file.get("unet_seeds", seeds, [0, 1]),
        "show_mean": file.get("vis_mean", bool, False),
        "embedding_format": "pth",
        "to": file.get("output_dir_name", str),
    }
    return Translation(job)


def _input(file: SourceConfig, letter: str) -> dict[str, Any]:
    keys = [f"dir_{letter}", f"file_exts_{letter}", f"name_filter_{letter}", f"input_{letter}_name"]
    if file.get(f"drop_condition_{letter}", bool):
        file.ignored("that input is dropped", *keys)
        return {"drop": True}
    if file.peek(keys[0]) is None:
        file.error(keys[0], "an inference file needs this key.")
    return {
        "path": file.get(keys[0], str),
        # pOps sees .jpg and .pth alone unless it is told otherwise. Here every image counts.
        "suffixes": [ending.lower() for ending in file.get(keys[1], _Texts, [])],
        "contains": file.get(keys[2], _Texts, []),
        "caption": file.get(keys[3], str),
    }
