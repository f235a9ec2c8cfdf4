"""Trained weights with their card: the JSON from which the task rebuilds the model."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from modelyard.console import log
from modelyard.errors import InputError, ModelyardError, import_extra, listing
from modelyard.runs import shards
from modelyard.runs.files import replacing, require_version
from modelyard.runs.folder import WEIGHTS, RunFolder

FORMAT = 1
CARD_KEY = "modelyard"
ONNX = "model.onnx"

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Checkpoint = Literal["best", "last"] | int | None
Variant = Literal["ema", "raw"] | None


@dataclass(frozen=True)
class Weights:
    card: dict[str, Any]
    """Empty for a safetensors file from elsewhere."""
    tensors: dict[str, Tensor]

    def write(self, path: Path) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors makes files that only their owner can read
            try:
                # One key: several are written in random order, and the file must repeat.
                save_file(tensors, partial, {CARD_KEY: encode_card(self.card)})
            except SafetensorError as error:
                raise OSError(f"{path} could not be written: {error}") from error
            partial.chmod(mode)


def encode_card(card: dict[str, Any]) -> str:
    return json.dumps({**card, "format": FORMAT}, sort_keys=True)


def decode_card(text: str | None, path: Path) -> dict[str, Any]:
    if text is None:
        return {}
    card = json.loads(text)
    require_version(card.pop("format", None), FORMAT, path)
    return card


def read_weights(path: Path, checkpoint: Checkpoint = None, variant: Variant = None) -> Weights:
    """Read a run, an export or a safetensors file. Only a run has checkpoints and variants."""
    run = RunFolder(path)
    if checkpoint is None and variant is None:
        if not run.exists() or run.weights.exists():
            return _read_file(path / WEIGHTS if path.is_dir() else path)
        log.warning(f"{path} has no final weights; using its last checkpoint")
    return read_checkpoint(run, _choose(run, checkpoint), variant)


def read_card(path: Path) -> dict[str, Any]:
    """The card of a run, an export or an ONNX file."""
    if path.suffix != ".onnx":
        return read_weights(path).card
    onnx = import_extra("onnx", "onnx", "An ONNX model")
    try:
        properties = onnx.load(path, load_external_data=False).metadata_props
        return decode_card({entry.key: entry.value for entry in properties}.get(CARD_KEY), path)
    except ModelyardError:
        raise
    except Exception as error:  # protobuf's own error, which only the extra can import
        raise InputError(f"{path} cannot be read as ONNX: {error}") from error


def _read_file(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a run folder or an export.")
    try:
        with safe_open(path, "pt") as file:
            card = decode_card((file.metadata() or {}).get(CARD_KEY), path)
            # An export for another library lists our name for each of its tensors.
            names = card.pop("names", None) or {name: name for name in file.keys()}  # noqa: SIM118
            return Weights(card, {ours: file.get_tensor(name) for name, ours in names.items()})
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from error


def _choose(run: RunFolder, checkpoint: Checkpoint) -> int:
    info, checkpoints = run.info(), run.checkpoints
    step = info.get({None: "final_step", "best": "best_step"}.get(checkpoint, ""))  # type: ignore[arg-type]
    if isinstance(checkpoint, int):
        step = checkpoint
    elif step is None:
        step = checkpoints.newest()
        if step is None:
            raise InputError(f"{run.path} has no whole checkpoint. Repeat its train command.")
        if checkpoint != "best":
            return step
        best = checkpoints.state(step)["progress"]["best"]
        if not best:
            raise InputError(f"{run.path} has no best checkpoint, since none was evaluated.")
        step = best[0]["step"]
    if step not in checkpoints.steps():
        raise InputError(f"{run.path} has no checkpoint {step}; it has {checkpoints.steps()}.")
    if damage := checkpoints.damage(step):
        raise InputError(f"{checkpoints.folder(step)} is damaged: {damage}. Choose another.")
    return step


def read_checkpoint(run: RunFolder, step: int, variant: Variant = None) -> Weights:
    """A checkpoint's model, whole, however it was sharded; averaged unless `raw` is asked for."""
    folder = run.checkpoints.folder(step)
    saved = shards.shapes(folder)
    if variant == "ema" and not shards.section(saved, "ema"):
        raise InputError(f"{run.path} has no averaged weights: it was trained without train.ema.")
    parts = ("model.",) if variant == "raw" else ("model.", "ema.")
    tensors = {
        name: torch.empty_like(shaped, device="cpu")
        for name, shaped in saved.items()
        if name.startswith(parts)
    }
    shards.read_into(folder, tensors)
    merged = shards.section(tensors, "model") | shards.section(tensors, "ema")
    return Weights(run.checkpoints.state(step)["card"], merged)


def load_strictly(
    model: ModuleT, tensors: dict[str, Tensor], borrowed: Collection[str] = ()
) -> ModuleT:
    """`tensors` must be all the model's, but for those `borrowed` from a base model."""
    if differing := sorted((model.state_dict().keys() - set(borrowed)) ^ tensors.keys()):
        raise InputError(
            "the weights do not fit the model as the installed packages build it. Install the "
            f"versions in the run's run.json. These tensors differ:{listing(differing, 6)}"
        )
    model.load_state_dict(tensors, strict=False)
    return model
