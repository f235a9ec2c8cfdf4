"""The one disk cache for frozen work. Losing any part of it costs time and changes no result.

An entry is one file, named by its key's hash and its kind: the value, then a checksum. Its
modification time says when a run last used it. The *length* of the `ledger` file is the number of
blocks in use, so that processes keep a common total by appending, with no lock and no walk over
millions of entries.
"""

import functools
import math
import os
import re
import shutil
import time
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path

import numpy as np
import platformdirs
import xxhash

from modelyard.console import log, progress
from modelyard.errors import InputError

_LAYOUT = "v1"
_CHECKSUM = 8
_BLOCK = 4096
_DISK_MARGIN = 2 * 10**9
_INDEX_BOUND = 10**9
_EVICTED_SHARE = 0.2  # Finding the oldest entries is slow, so many go at once.
_ABANDONED_SECONDS = 3600

# By how a key starts. Kinds only sort what `modelyard cache` shows.
_KINDS = {
    "images": ("image ", "crop ", "mask ", "video frames ", "fetched:", "preview "),
    "features": ("features ",),
    "text": ("vlm tokens ", "parquet rows "),
}
_OTHER = "other"
_ENTRY = re.compile(rf"[0-9a-f]{{30}}(\.({'|'.join(_KINDS)}))?")


class Cache:
    """Bytes by key, shared between threads, processes and runs.

    Entries used since this object was made are never evicted by it: a data set larger than the
    bound keeps the part that fits, instead of pushing out what the next epoch needs.
    """

    def __init__(self, index: bool = False) -> None:
        """With `index`, a small store of its own for what describes a whole data set.

        Such an entry takes a pass over all the data to make, so pixels must never push it out.
        """
        folder = os.environ.get("MODELYARD_CACHE") or platformdirs.user_cache_dir("modelyard")
        self.folder = Path(folder).expanduser().absolute()
        self._root = self.folder / _LAYOUT / ("index" if index else "")
        self._ledger = self._root / "ledger"
        self._temporaries = self._root / "tmp"
        self.bound = min(_bound(), _INDEX_BOUND) if index else _bound()
        self._is_index = index
        self._born = time.time_ns()
        self._largest = self.bound  # Falls when a value finds no room.
        self._tidied = False

    def get(self, key: str) -> bytearray | None:
        """The stored value, which is the caller's to change, or None."""
        if not self.bound:
            return None
        path = self._path(key)
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                status = os.fstat(file.fileno())
                value = bytearray(max(status.st_size - _CHECKSUM, 0))
                file.readinto(value)
                checksum = file.read()
        except OSError:
            return None
        if checksum != xxhash.xxh3_64_digest(value):
            _warn_once(f"The cache in {self.folder} has damaged entries, which are being rebuilt.")
            with suppress(OSError):
                Path(path).unlink()
            return None
        if status.st_mtime_ns < self._born:
            with suppress(OSError):
                _mark_used(path)
        return value

    def file(self, key: str) -> Path | None:
        """The stored value's file, for another program to read. A checksum follows the value."""
        path = Path(self._path(key))
        with suppress(OSError):
            _mark_used(path)
            return path
        return None

    def put(self, key: str, value: bytes | bytearray | memoryview | np.ndarray) -> None:
        """Store a contiguous value if there is room. Never fails."""
        view = value.data if isinstance(value, np.ndarray) else memoryview(value)
        size = _on_disk(view.nbytes + _CHECKSUM)
        if size > self._largest:
            return
        try:
            if self._reserve(size):
                self._write(self._path(key), view)
            else:
                self._largest = size // 2
                _warn_once(
                    f"The cache in {self.folder} or its disk is full, so some work will be "
                    "repeated. Raise MODELYARD_CACHE_GB, or set MODELYARD_CACHE to a larger disk."
                )
        except OSError as error:
            _warn_once(
                f"Cannot write to the cache in {self.folder} ({error.strerror}), so some work "
                "will be repeated. Set MODELYARD_CACHE to another folder."
            )

    def usage(self) -> dict[str, dict[str, int]]:
        """By kind, the number of `entries` and the `bytes` that they take on disk."""
        kinds = {kind: {"entries": 0, "bytes": 0} for kind in (*_KINDS, _OTHER)}
        with progress("measuring the cache", None, "entries") as advance:
            for path, _, taken in chain(self._entries(), Cache(index=True)._entries()):
                kind = kinds.get(path.rpartition(".")[2], kinds[_OTHER])
                kind["entries"] += 1
                kind["bytes"] += taken
                advance(1)
        return kinds

    def clear(self) -> int:
        """Remove every entry, and return the bytes freed. What writers are using stays."""
        if not self._root.is_dir():
            return 0
        freed = 0 if self._is_index else Cache(index=True).clear()
        with self._lock(), progress("clearing the cache", None, "entries") as advance:
            self._remove_abandoned()
            for path, _, taken in self._entries():
                Path(path).unlink(missing_ok=True)
                freed += taken
                advance(1)
            self._record(sum(taken for _, _, taken in self._entries()))
        return freed

    def _path(self, key: str) -> str:
        # Text, because building a Path takes as long as reading a small entry.
        name = xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
        suffix = next((f".{kind}" for kind, starts in _KINDS.items() if key.startswith(starts)), "")
        return f"{self._root}/{name[:2]}/{name[2:]}{suffix}"

    def _write(self, path: str, value: memoryview) -> None:
        temporary = self._temporaries / os.urandom(12).hex()
        try:
            # No fsync: the checksum catches what a power cut tears.
            with temporary.open("wb") as file:
                file.write(value)
                file.write(xxhash.xxh3_64_digest(value))
            _mark_used(temporary)
            try:
                temporary.replace(path)
            except FileNotFoundError:
                Path(path).parent.mkdir(exist_ok=True)
                temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def _lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock

        self._temporaries.mkdir(parents=True, exist_ok=True)
        return FileLock(self._root / "lock")

    def _reserve(self, size: int) -> bool:
        """Only eviction is locked, so the bound may be passed by one value for each writer."""
        if not self._tidied or not self._fits(size):
            with self._lock():
                self._remove_abandoned()
                if size <= self._largest and not self._fits(size):
                    self._evict(size)
                if not self._fits(size):
                    return False
        with self._ledger.open("ab", buffering=0) as ledger:
            ledger.write(bytes(size // _BLOCK))
        return True

    def _fits(self, size: int) -> bool:
        try:
            return size <= self._room(self._ledger.stat().st_size * _BLOCK)
        except FileNotFoundError:
            return False

    def _room(self, used: int) -> int:
        return min(self.bound - used, shutil.disk_usage(self._root).free - _DISK_MARGIN)

    def _remove_abandoned(self) -> None:
        for path in self._temporaries.glob("[0-9a-f]" * 24):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        self._tidied = True

    def _evict(self, size: int) -> None:
        """Recount the entries and, if `size` more bytes do not fit, remove the oldest."""
        times, sizes = array("q"), array("q")
        for _, last_use, taken in self._entries():
            times.append(last_use)
            sizes.append(taken)
        used = sum(sizes)
        missing = size - self._room(used)
        if missing > 0 and used:
            order = np.argsort(times)
            freed = np.cumsum(np.asarray(sizes)[order])
            last = np.searchsorted(freed[:-1], max(missing, used * _EVICTED_SHARE))
            cutoff = min(times[order[last]], self._born - 1)
            for path, last_use, taken in self._entries():
                if last_use <= cutoff:
                    Path(path).unlink(missing_ok=True)
                    used -= taken
        self._record(used)

    def _record(self, used: int) -> None:
        with self._ledger.open("ab") as ledger:
            ledger.truncate(max(used, 0) // _BLOCK)

    def _entries(self) -> Iterator[tuple[str, int, int]]:
        """Each one's path, last use and size. Links, and files of other names, are not ours."""
        for bucket in self._root.glob("[0-9a-f][0-9a-f]"):
            if bucket.is_symlink() or not bucket.is_dir():
                continue
            for entry in list(os.scandir(bucket)):
                if not (_ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)):
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield entry.path, status.st_mtime_ns, _on_disk(status.st_size)


def shared_cache() -> Cache:
    """One for the process, so that it never evicts what this run has stored."""
    return _cache_with(os.environ.get("MODELYARD_CACHE"), os.environ.get("MODELYARD_CACHE_GB"))


@functools.lru_cache(maxsize=1)
def _cache_with(*settings: str | None) -> Cache:
    return Cache()


def _bound() -> int:
    text = os.environ.get("MODELYARD_CACHE_GB") or "20"
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 10**9)
    raise InputError(f"MODELYARD_CACHE_GB is {text!r}. Give gigabytes as a number, or 0 for none.")


def _on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK


def _mark_used(path: str | Path) -> None:
    # The file system's own clock is coarser than ours, or on another machine.
    now = time.time_ns()
    os.utime(path, ns=(now, now))


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
