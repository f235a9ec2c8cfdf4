"""The run folder's files, and the lock that gives it one owner."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from modelyard.config.signed import without_signatures
from modelyard.config.stored import dotted
from modelyard.errors import InputError
from modelyard.runs.checkpoint_folder import Checkpoints
from modelyard.runs.files import (
    PARTIAL,
    read_versioned,
    require_utf8,
    write_json,
)
from modelyard.runs.log import MetricLog
from modelyard.runs.previews import Previews

FORMAT = 1
WEIGHTS = "model.safetensors"
_LOCK = ".lock"

_locked_here: set[Path] = set()


class RunFolder:
    """A run's folder: the paths of its files, its run.json and its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.weights = path / WEIGHTS
        self.samples = path / "data.csv"
        self.ledger = path / "files.json"
        self.panels = path / "panels.json"
        self.trials = path / "trials.json"
        self.report = path / "report.html"
        self.metrics = MetricLog(path / "metrics.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.previews = Previews(path / "previews")
        self._info = path / "run.json"
        self._lock = path / _LOCK

    def exists(self) -> bool:
        return self._info.is_file()

    def info(self) -> dict[str, Any]:
        """The contents of run.json."""
        if not self.exists():
            raise InputError(
                f"{self.path} is not a run: it "
                f"{'has no run.json' if self.path.exists() else 'does not exist'}. "
                "Give the folder that `modelyard train --out` wrote."
            )
        return read_versioned(self._info, FORMAT)

    def settings(self) -> dict[str, Any]:
        """The contents of config.yaml, by dotted key, without the signatures of URLs."""
        pairs = dotted(self.stored_config())
        return {
            key: without_signatures(value)
            for key, value in pairs
            if not (isinstance(value, Mapping) and value)
        }

    def stored_config(self) -> Mapping[str, Any]:
        try:
            stored = YAML(typ="safe", pure=True).load(self.config)
        except (OSError, YAMLError) as error:
            raise InputError(f"{self.config} cannot be read: {error}") from error
        if not isinstance(stored, Mapping):
            raise InputError(f"{self.config} cannot be read: it holds no keys")
        return stored

    def start(self, **info: Any) -> None:
        write_json(self._info, {"format": FORMAT, **info})

    def update(self, **changes: Any) -> None:
        write_json(self._info, self.info() | changes)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Make the folder if need be, hold its lock, and clear away what a crash left."""
        if self.path.exists() and not (
            self.exists() or self.trials.exists() or is_empty(self.path)
        ):
            raise InputError(f"{self.path} exists and is not a run. Choose another --out.")
        with locked(self.path, self.exists):
            for partial in self.checkpoints.path.glob(f".*{PARTIAL}"):
                shutil.rmtree(partial)
            yield

    def is_owned(self) -> bool:
        """Whether some process is training it right now."""
        if self.path.resolve() in _locked_here:  # closing the file would release our own lock
            return True
        try:
            with self._lock.open() as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)
        return False


def is_empty(path: Path) -> bool:
    return path.is_dir() and all(each.name.startswith(".") for each in path.iterdir())


@contextmanager
def locked(path: Path, has_begun: Callable[[], bool]) -> Iterator[None]:
    """Make the folder if need be, and hold its lock. Work that never began leaves nothing."""
    require_utf8(path)
    busy = InputError(f"{path} is being trained right now. Wait, or choose another --out.")
    key, lock = path.resolve(), path / _LOCK
    if key in _locked_here:  # a process never conflicts with its own lockf
        raise busy
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        file = lock.open("w")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another --out."
        ) from error
    # lockf, not flock: forked loader workers must not keep it after their parent is killed.
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise busy from None
        if not os.fstat(file.fileno()).st_nlink:  # its last owner has just removed it
            raise busy
        _locked_here.add(key)
        try:
            yield
        finally:
            _locked_here.remove(key)
            if not has_begun():
                with suppress(OSError):
                    lock.unlink()
                    for folder in made:
                        folder.rmdir()
