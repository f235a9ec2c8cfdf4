"""Finds the files of a pretrained part, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash
from huggingface_hub.utils import tqdm

from modelyard.data.cache import Cache
from modelyard.errors import InputError
from modelyard.vision.pretrained import cause_of

_SETTINGS = ("*.json", "*.txt", "*.model")


class _NoBar(tqdm):
    """The Hub's client counts files off even when they are all here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@dataclass(frozen=True)
class Part:
    folder: Path
    revision: str | None
    """The Hub's commit, or None for a local folder."""

    def settings(self, name: str = "config.json") -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{self.folder / name} cannot be read: {error}") from error

    def weights(self) -> list[Path]:
        """The full-precision files, as safetensors if there are any."""
        for suffix in ("safetensors", "bin"):
            if files := [p for p in self.folder.glob(f"*model*.{suffix}") if ".fp16" not in p.name]:
                return sorted(files)
        raise InputError(f"{self.folder} holds no weights")

    def digest(self) -> str:
        """The same for the same weights, wherever they lie."""
        return xxhash.xxh3_64_hexdigest(" ".join(map(_digest, self.weights())).encode())


def find(name: str, subfolder: str, revision: str | None = None, weights: bool = True) -> Part:
    """A pipeline's `subfolder` if it has one, and otherwise the model itself."""
    root, commit = Path(name), None
    if not root.is_dir():
        root = download(name, [], revision, _SETTINGS, tqdm_class=_NoBar)
        commit = root.name
    inner = f"{subfolder}/" if (root / subfolder).is_dir() else ""
    if commit and weights:
        for suffix in ("safetensors", "bin"):
            if not any((root / inner).glob("*model*.safetensors")):
                download(name, ["*.fp16.*"], commit, [f"{inner}*model*.{suffix}"])
    return Part(root / inner, commit)


def download(
    name: str, ignore: Sequence[str], revision: str | None, allow: Sequence[str], **options: Any
) -> Path:
    if Path(name).is_absolute():
        raise InputError(f"there is no folder {name}")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(allow),
                ignore_patterns=list(ignore),
                **options,
            )
        )
    except Exception as error:  # the Hub's client and its HTTP library have many kinds
        raise InputError(
            f"{name} is no folder, and cannot be fetched from the hub: {cause_of(error)}"
        ) from error


def file_in(repo: str, path: str) -> Path:
    """One file of a folder or of a repository."""
    root = Path(repo) if Path(repo).is_dir() else download(repo, [], None, [path])
    if not (root / path).is_file():
        raise InputError(f"there is no file {path} in {repo}")
    return root / path


def _digest(path: Path) -> str:
    status, cache = path.stat(), Cache()
    key = f"file digest 1 {path.resolve()} {status.st_size} {status.st_mtime_ns}"
    if (known := cache.get(key)) is not None:
        return known.decode()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    cache.put(key, digest.encode())
    return digest
