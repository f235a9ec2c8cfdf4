"""Trained weights with their card: the JSON from which the task rebuilds the model."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from modelyard.console import log
from modelyard.errors import InputError, ModelyardError, import_extra, listing
from modelyard.runs import shards
from modelyard.runs.files import read_json, replacing, require_version, write_json
from modelyard.runs.folder import WEIGHTS, RunFolder
from modelyard.runs.schema import Checkpoint, Variant

FORMAT = 1
CARD_KEY = "modelyard"
CARD_FILE = "card.json"
ONNX = "model.onnx"

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class BaseCard(TypedDict, total=False):
    """The keys that the engine adds to every task's card."""

    task: str
    privacy: dict[str, Any]


@dataclass(frozen=True)
class Weights:
    """A model's tensors and its card."""

    card: dict[str, Any]
    """Empty for a safetensors file from elsewhere."""
    tensors: dict[str, Tensor]
    step: int | None = None
    """The checkpoint that they were read from, if any."""
    raw: bool = False
    """Whether the raw weights were asked for instead of the averaged ones."""

    def write(self, path: Path) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors makes files that only their owner can read
            try:
                # Only one key: safetensors orders several at random, so the bytes would vary.
                save_file(tensors, partial, {CARD_KEY: encode_card(self.card)})
            except SafetensorError as error:
                raise OSError(f"{path} could not be written: {error}") from error
            partial.chmod(mode)


def encode_card(card: dict[str, Any]) -> str:
    return json.dumps({**card, "format": FORMAT}, sort_keys=True)


def _decode_card(text: str | None, path: Path) -> dict[str, Any]:
    return {} if text is None else _versioned(json.loads(text), path)


def _versioned(card: Any, path: Path) -> dict[str, Any]:
    if not isinstance(card, dict):
        raise InputError(f"{path} is damaged: its card is no JSON object. Export the run again.")
    require_version(card.pop("format", None), FORMAT, path)
    return card


def finish_export(folder: Path, card: dict[str, Any]) -> None:
    """Add card.json, and give the safetensors files, which are owner-only, its permissions."""
    if (folder / WEIGHTS).is_file():  # the export may have converted the model
        card = _header_card(folder / WEIGHTS) or card
    write_json(folder / CARD_FILE, {"format": FORMAT, **card})
    for file in folder.rglob("*.safetensors"):
        file.chmod((folder / CARD_FILE).stat().st_mode)


def other_format(path: Path) -> Path | None:
    """The file or folder of an export that another library must read. None for our own format."""
    if (path / ONNX).is_file():
        return path / ONNX
    if path.suffix == ".onnx" and not path.is_dir():
        return path
    if not (path / CARD_FILE).is_file() or RunFolder(path).exists():
        return None
    # Other libraries' files cannot hold the card, which is how theirs differ from ours.
    if (path / WEIGHTS).is_file():
        return None if _header_card(path / WEIGHTS) else path
    return path if {file.name for file in path.iterdir()} - {CARD_FILE, "README.md"} else None


def read_weights(path: Path, checkpoint: Checkpoint = None, variant: Variant = None) -> Weights:
    """Read a run, an export or a safetensors file. Only a run has checkpoints and variants."""
    run = RunFolder(path)
    if not isinstance(checkpoint, str | int | None):
        raise InputError(f"checkpoint is best, last or a step, not {checkpoint!r}")
    if checkpoint is None and variant is None:
        if file := _final_file(path):
            with _opened(file) as (opened, card, names):
                return Weights(card, {ours: opened.get_tensor(n) for n, ours in names.items()})
        log.warning(f"{path} has no final weights; using its last checkpoint")
    return read_checkpoint(run, _choose(run, checkpoint), variant)


def read_card(path: Path) -> dict[str, Any]:
    """The card of a run or of any export. No tensor is loaded."""
    if not RunFolder(path).exists() and (other := other_format(path)):
        file = other / CARD_FILE
        return _versioned(read_json(file), file) if other.is_dir() else _onnx_card(other)
    if final := _final_file(path):
        return _header_card(final)
    run = RunFolder(path)
    return run.checkpoints.state(_choose(run, None))["card"]


def _final_file(path: Path) -> Path | None:
    """None for a run that has not ended."""
    run = RunFolder(path)
    if run.exists() and not run.weights.exists():
        return None
    return path / WEIGHTS if path.is_dir() else path


def _onnx_card(path: Path) -> dict[str, Any]:
    onnx = import_extra("onnx", "onnx", "An ONNX model")
    try:
        properties = onnx.load(path, load_external_data=False).metadata_props
        return _decode_card({entry.key: entry.value for entry in properties}.get(CARD_KEY), path)
    except ModelyardError:
        raise
    except Exception as error:  # protobuf's own error, which only the extra can import
        raise InputError(f"{path} cannot be read as ONNX: {error}") from error


def _header_card(path: Path) -> dict[str, Any]:
    with _opened(path) as (_, card, _):
        return card


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any], dict[str, str]]]:
    """A safetensors file, its card, and our name for each of its tensors."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path of the run, export or checkpoint.")
    try:
        with safe_open(path, "pt") as file:
            card = _decode_card((file.metadata() or {}).get(CARD_KEY), path)
            names = {name: name for name in file.keys()}  # noqa: SIM118
            # An export for another library maps its tensor names to ours in `names`.
            if isinstance(card.get("names"), dict) and card["names"].keys() == names.keys():
                names = card.pop("names")
            yield file, card, names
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
    merged = shards.section(tensors, "model")
    for name, average in shards.section(tensors, "ema").items():
        merged[name] = average.to(merged[name].dtype)  # the EMA of half weights is in fp32
    return Weights(run.checkpoints.state(step)["card"], merged, step, variant == "raw")


def load_strictly(
    model: ModuleT, tensors: dict[str, Tensor], borrowed: Collection[str] = ()
) -> ModuleT:
    """Load `tensors`, which must match the model's, except those `borrowed` from a base model."""
    require_same_tensors(model.state_dict().keys() - set(borrowed), tensors, "the weights")
    try:
        model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:  # it checks shapes even when it is not strict
        raise InputError(_misfit("the weights", str(error).strip().split("\n\t")[1:])) from error
    return model


def require_same_tensors(ours: Iterable[str], stored: Iterable[str], source: object) -> None:
    if differing := sorted(set(ours) ^ set(stored)):
        raise InputError(_misfit(source, differing))


def _misfit(source: object, differing: list[str]) -> str:
    return (
        f"{source} and the model, as the installed packages build it, do not fit. Install the "
        f"versions in the run's run.json. These tensors differ:{listing(differing, 6)}"
    )
