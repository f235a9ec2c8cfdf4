"""What a DeepPrivacy2 checkpoint does not store, and what that is for the published ones."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeFloat

from modelyard.config.section import Section
from modelyard.data.config import CropRule, Subject
from modelyard.vision.config import Pixels

ZIP = b"PK\x03\x04"
"""How a file from torch.save begins."""
CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")


class CheckpointConfig(Section):
    """The settings that a DeepPrivacy2 checkpoint does not store. Each null is taken from the
    file's checksum if it is a published one, and is otherwise assumed, with a warning."""

    size: tuple[Pixels, Pixels] | None = None
    """The height and width of the crops that it was trained on."""
    crop: CropRule | None = None
    """Frame people as in this data set. It is the one key here that also applies to a run."""
    legacy_skips: bool | None = None
    """The opposite of its config's `fix_errors`."""
    clamp: NonNegativeFloat | None = None
    """Its config's `conv_clamp`, or 0 for none."""
    embedding: bool | None = None
    """Whether it takes the body's surface embedding (CSE)."""
    keypoints: tuple[Annotated[int, Field(ge=0, le=16)], ...] | None = None
    """The keypoints that it takes, by their COCO index."""
    limbs: bool | None = None
    """Whether it takes lines between the keypoints."""
    outline: bool | None = None
    """Whether it takes the person's outline."""


class Published(NamedTuple):
    """A checkpoint that DeepPrivacy2 published."""

    config: str
    subject: Subject
    settings: dict[str, Any]


NO_HINTS = {"embedding": False, "keypoints": (), "limbs": False, "outline": False}
_STYLEGAN = NO_HINTS | {"legacy_skips": False, "clamp": 256}
_TRIAGAN = _STYLEGAN | {"clamp": 0}
_POSE = {"keypoints": tuple(range(17)), "limbs": True, "outline": True}
_FDH = {"size": (288, 160), "crop": "fdh"}
_FDF128 = {"size": (128, 128), "crop": "fdf128"}

PUBLISHED = {
    "3411478b5ec600a4219cccf4499732bd": Published(
        "fdh/styleganL.py", "bodies", _STYLEGAN | _FDH | {"embedding": True}
    ),
    "fda0d809741bc67487abada793975c37": Published(
        "fdh/styleganL_nocse.py", "bodies", _STYLEGAN | _FDH | {"legacy_skips": True}
    ),
    "b649410e831b45f7800a89c738b411ce": Published(
        "fdh/triagan/L_im288.py", "bodies", _TRIAGAN | _FDH | _POSE
    ),
    "291b9374a8f004fb9a2cfce59249be58": Published(
        "fdh/triagan/L_im72.py", "bodies", _TRIAGAN | _FDH | _POSE | {"size": (72, 40)}
    ),
    "e8e32190528af2ed75f0cb792b7f2b07": Published(
        "fdf/stylegan.py", "faces", _STYLEGAN | {"size": (256, 256), "crop": "fdf256"}
    ),
    "bccd4403e7c9bca682566ff3319e8176": Published(
        "fdf/stylegan_fdf128.py", "faces", _STYLEGAN | _FDF128
    ),
    "7b94366d9d2e1e9a6491e065491fda87": Published(
        "fdf/triagan_L.py", "faces", _TRIAGAN | _FDF128 | {"keypoints": (0, 1, 2)}
    ),
}
"""By MD5."""


def is_checkpoint(path: Path) -> bool:
    """Whether a file is from torch.save, or is named like one and is no safetensors file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    is_named = path.suffix.lower() in ("", *CHECKPOINT_SUFFIXES)
    return start.startswith(ZIP) or (is_named and start[8:] != b"{")
