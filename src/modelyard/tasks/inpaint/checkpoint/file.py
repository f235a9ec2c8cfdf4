"""The generator's tensors in a DeepPrivacy2 checkpoint, under our names. No code in it is run."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelyard.errors import InputError
from modelyard.tasks.inpaint.checkpoint.config import ZIP

MEAN, CENTRES = "styles.mean", "styles.centres"
"""The names of what truncation pulls towards. They are no part of the network."""

# What the training state is made of. Each class of these packages is replaced by an inert one.
_PACKAGES = ("easydict", "omegaconf", "collections", "typing", "builtins", "numpy")
_NAMES = {
    r"^style_net\.fc0": "mapping.first",
    r"^style_net\.fc1": "mapping.second",
    r"^from_rgb": "stem",
    r"^decoder\.to_rgb(\.\d+)?": "to_rgb",
    r"^decoder\.middle_blocks|^middle_blocks": "middle",
    r"^(encoder|decoder)\.layers": r"\1",
    r"\.conv0\.": ".first.",
    r"\.conv1\.": ".second.",
    r"\.affine\.": ".scale.",
    r"\.affine_beta\.": ".shift.",
    r"\.noise_const$": ".noise",
}
_BRIDGE = re.compile(r"^(?:unet_block(\d+)|decoder\.unet_layers\.(\d+)\.0)")


class _Inert:
    """Stands in for a class in the training state, which is not used."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_tensors(path: Path) -> dict[str, Tensor]:
    stored = _unpickle(path)
    entries = stored if isinstance(stored, dict) else {}
    state = entries.get("EMA_generator", entries.get("running_average_generator"))
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise InputError(
            f"{path} is no DeepPrivacy2 checkpoint, since it has no EMA_generator. Give one that "
            "has, a run or an export."
        )
    if isinstance(centres := entries.get("w_centers"), Tensor):
        state = {"style_net.w_centers": centres, **state}
    return renamed(state)


def renamed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Where two names become one, as old files' `to_rgb.N` do, the later tensor wins."""
    styles = {"style_net.w_avg": MEAN, "style_net.w_centers": CENTRES}
    return {
        styles.get(name) or _our_name(str(name)): tensor.detach().float()
        for name, tensor in state.items()
        if not str(name).endswith("resample_filter")
    }


def _our_name(name: str) -> str:
    name = _BRIDGE.sub(lambda found: f"bridges.{int(found[1] or found[2]) - 1}", name)
    for theirs, ours in _NAMES.items():
        name = re.sub(theirs, ours, name)
    return f"generator.{name}"


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if not start.startswith(ZIP):
        found = "was not written by torch.save of PyTorch 1.6 or later"
        if start.startswith(b"version https://git-lfs"):
            found = "is a Git LFS pointer, not the file that it stands for"
        elif start.lstrip().startswith((b"<", b"{")):
            found = "is a web page or a server's message, which a failed download leaves"
        raise InputError(f"{path} {found}. Give a DeepPrivacy2 checkpoint, a run or an export.")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if code := sorted(name for name in names if name.partition(".")[0] not in _PACKAGES):
            raise InputError(f"{path} names code ({', '.join(code)}), so it is not loaded.")
        # The unpickler sets items only on torch's own choice of dictionaries.
        inert: list[Any] = [
            (OrderedDict if name.endswith(".EasyDict") else _Inert, name) for name in names
        ]
        with torch.serialization.safe_globals(inert), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # The unpickler can raise anything.
        raise InputError(
            f"{path} is damaged or cut short, or holds more than tensors. Copy it again."
        ) from error
