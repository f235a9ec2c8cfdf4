"""Pretrained models, in a folder or on the Hugging Face Hub: finding, fetching and loading them."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import huggingface_hub
import xxhash
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars, tqdm

from modelyard.console import log
from modelyard.data.fingerprint import file_digest
from modelyard.data.storage.walk import is_run
from modelyard.errors import InputError, ModelyardError, import_extra
from modelyard.optim.bitsandbytes import import_bitsandbytes
from modelyard.runs.files import read_json

_KERNELS = "USE_HUB_KERNELS"
SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja")
"""The small files of a model: all but its weights and its code."""


class _NoBar(tqdm):
    """The Hub's client counts files off even when they are all here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch(name: str, needed: Sequence[str], patterns: Sequence[str] = (), **options: Any) -> Path:
    """The folder of a model. An earlier download will do if it has one of the `needed` files.

    Otherwise the files that match `patterns`, by default the needed ones, are downloaded.
    `options` are those of `snapshot_download`. Call it within `explained`.
    """
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise FileNotFoundError("there is no folder there")
        return Path(name)
    options["allow_patterns"] = list(patterns or needed)
    with suppress(OSError):
        folder = Path(huggingface_hub.snapshot_download(name, local_files_only=True, **options))
        if any((folder / file).is_file() for file in needed):
            return folder
    return Path(huggingface_hub.snapshot_download(name, **options))


def fetch_file(name: str, file: str) -> Path:
    """One file of a folder or of a repository."""
    bar = _NoBar if file.endswith(".json") else None
    folder = Path(name) if Path(name).is_dir() else fetch(name, [file], tqdm_class=bar)
    if not (folder / file).is_file():
        raise FileNotFoundError(f"it has no {file}")
    return folder / file


@contextmanager
def explained(key: str, name: object, advice: str = "") -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or folder. All become one short message."""
    try:
        yield
    except ModelyardError:
        raise
    except Exception as error:
        raise unavailable(key, name, error, advice) from error


def unavailable(key: str, name: object, error: Exception, advice: str = "") -> InputError:
    """`key` is the config's. `advice` is a further way out, as a sentence."""
    told = "".join(traceback.format_exception(error, limit=0))  # with the errors that caused it
    if "GatedRepoError" in told:
        return InputError(
            f"{key}: {name} is gated. Accept its licence on its page on the Hugging Face Hub, "
            "and then log in with: hf auth login"
        )
    if "trust_remote_code" in str(error):
        return InputError(
            f"{key}: {name} comes with code of its own. If you trust its authors, add --trust-code."
        )
    if is_run(Path(str(name))):
        return InputError(f"{key}: {name} is a run. To start from its weights: init_from={name}")
    if "RepositoryNotFoundError" in told:
        cause, check = "the Hub has no such model", "name, and log in if the model is private"
    else:
        cause, check = cause_of(error), "name and the connection, or give a folder that holds it"
    return InputError(
        f"{key}: {name} cannot be loaded: {cause}\nCheck the {check}. {advice}".strip()
    )


def cause_of(error: Exception) -> str:
    """The first line of a library's message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


@contextmanager
def loading(extra: str, purpose: str) -> Iterator[ModuleType]:
    """transformers, set up for loading. That also holds for the models of a diffusers pipeline."""
    transformers = import_extra("transformers", extra, purpose)
    verbosity, kernels = transformers.logging.get_verbosity(), os.environ.get(_KERNELS)
    bars, downloads = (
        transformers.logging.is_progress_bar_enabled(),
        not are_progress_bars_disabled(),
    )
    transformers.logging.disable_progress_bar()  # which hides the Hub's too
    if downloads and sys.stderr.isatty():
        enable_progress_bars()
    transformers.logging.set_verbosity_error()  # `load` reports on the weights
    # By default it fetches kernels and runs them. Pipelines pass no argument that would stop it.
    os.environ[_KERNELS] = "NO"
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()
        if downloads:
            enable_progress_bars()
        del os.environ[_KERNELS]
        os.environ.update({} if kernels is None else {_KERNELS: kernels})


def import_diffusers(module: str, purpose: str) -> ModuleType:
    if find_spec("bitsandbytes"):
        import_bitsandbytes("diffusers")  # which would import it without that function's care
    return import_extra(module, "operator", purpose)


def load(kind: Any, source: object, *, part: bool = False, **options: Any) -> Any:
    """Call it within `loading`. Raises ValueError if any weight would be left random.

    With `part`, the files are known to hold more than this model, such as a second tower.
    """
    model, found = kind.from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    misfits = [name for name, *_ in found["mismatched_keys"]]
    for fault, names in (("are missing", found["missing_keys"]), ("have another shape", misfits)):
        if names:
            raise ValueError(f"{len(names):,} of its weights {fault}, such as {min(names)}")
    if (unused := found["unexpected_keys"]) and not part:
        log.warning(f"{len(unused):,} weights of {source} are not used, such as {min(unused)}")
    return model


@dataclass(frozen=True)
class ModelFiles:
    """The folder of a model, or of one part of a diffusers pipeline."""

    folder: Path
    revision: str | None
    """The Hub's commit, or None for a local folder."""

    def settings(self, name: str = "config.json") -> dict[str, Any]:
        return read_json(self.folder / name)

    def weights(self) -> list[Path]:
        """The full-precision files, as safetensors if there are any."""
        for suffix in ("safetensors", "bin"):
            if files := [p for p in self.folder.glob(f"*model*.{suffix}") if ".fp16" not in p.name]:
                return sorted(files)
        raise InputError(f"{self.folder} holds no weights")

    def digest(self) -> str:
        """The same for the same weights, wherever they lie."""
        return xxhash.xxh3_64_hexdigest(" ".join(map(file_digest, self.weights())).encode())


def find(
    name: str, subfolder: str, revision: str | None = None, needed: str = "config.json"
) -> ModelFiles:
    """A pipeline's `subfolder` if it has one, and otherwise the model itself.

    Weights are fetched only for a part that is `needed` for its config.json.
    """
    root, commit = Path(name), None
    with explained(subfolder, name):
        if not root.is_dir():
            files = [f"{subfolder}/{needed}", needed]
            root = fetch(name, files, SETTINGS, revision=revision, tqdm_class=_NoBar)
            commit = root.name
        inner = f"{subfolder}/" if (root / subfolder).is_dir() else ""
        for suffix in ("safetensors", "bin") if commit and needed == "config.json" else ():
            if not any((root / inner).glob("*model*.safetensors")):
                pattern = f"{inner}*model*.{suffix}"
                fetch(name, [], [pattern], revision=commit, ignore_patterns=["*.fp16.*"])
    return ModelFiles(root / inner, commit)
