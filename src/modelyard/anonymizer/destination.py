"""Where outputs go, and the records that let a repeated command continue.

An output is never deleted, and is replaced only by a whole new one. The hidden folder holds a
record (`KEY.json`) and the detections (`KEY.jsonl`) of each output. Those of the output in progress
wait under other names until it is in place, so that a kill leaves the old three or the new three.
The hidden folder also keeps the user's corrections. It holds no pixels.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import filelock
import xxhash

from modelyard.anonymizer import detections_file
from modelyard.console import log
from modelyard.data.media.images import SUFFIXES, is_image
from modelyard.data.media.video import CONTAINERS
from modelyard.data.storage.walk import walk
from modelyard.errors import InputError, SampleError, listing
from modelyard.runs.files import (
    PARTIAL,
    read_versioned,
    replacing,
    sync,
    write_json,
    write_text,
)

FORMAT = 3
_STATE = ".anonymize"
_ACCOUNT = "folder"  # the saved defaults, and a digest of detections.json as it was written
_NEXT_NAME, _NEXT_RECORD, _NEXT_FOUND = "next.name", "next.record", "next.found"
_DIGEST_LENGTH = 32
_FORMER_FIELDS = ("cards", "bridged")  # The former held previews, perhaps of the originals.
_MEDIA = {*SUFFIXES, *CONTAINERS}


@dataclass(frozen=True)
class MediaFile:
    """An input photo or video, and the path of its output."""

    source: Path
    name: str
    """Relative to the input folder."""
    target: Path

    @property
    def is_video(self) -> bool:
        return self.source.suffix.lower() in CONTAINERS


@dataclass
class OutputRecord:
    """What became of one input."""

    name: str
    """The output's path, relative to its folder."""
    made_from: str = ""
    """A digest of the settings and the input's bytes."""
    output: str = ""
    """A digest of the output's bytes."""
    people: int = 0
    """How many were hidden: detections in a photo, tracks in a video."""
    too_small: int = 0
    frames: int = 0
    empty: list[list[float]] = field(default_factory=list)
    """The stretches of a video in which nothing is hidden, in seconds."""
    source: str = ""
    """The input's path, from the output folder. Format 1 lacks it."""
    subjects: dict[str, int] = field(default_factory=dict)
    """`people` by subject. Formats 1 and 2 lack this and the rest."""
    corrections: str = ""
    """A digest of the corrections that were applied."""
    second_search: str = ""
    """A digest of the settings with which the output was searched for misses."""
    warnings: list[str] = field(default_factory=list)
    """Where the output is not as the corrections ask."""
    review: dict[str, Any] = field(default_factory=dict)
    """The marks and the corrections, as the review page's script reads them."""
    format: int = FORMAT

    @property
    def input_digest(self) -> str:
        return self.made_from[-_DIGEST_LENGTH:]


@dataclass(frozen=True)
class Fingerprint:
    """Digests of what one output is to be made with, apart from its input."""

    settings: Sequence[str]
    """A new output gets the first. The others give the same output."""
    corrections: str = ""
    second_search: str = ""
    """Empty if an output will do however it was searched."""


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


class Destination:
    """The output folder. Creating this writes nothing, and fails if a file would be lost."""

    def __init__(
        self, source: Path, to: Path, defaults: Mapping[str, Any], also_read: Sequence[Path] = ()
    ) -> None:
        """`defaults` are saved with a new folder. An existing one has its own."""
        if not source.exists():
            raise InputError(f"{source} does not exist. Give an image, a video or a folder.")
        self._one_file = one_file = to.suffix.lower() in _MEDIA and not to.is_dir()
        self.folder = to.parent if one_file else to
        prefix = f"{to.name}." if one_file else ""
        self.review = self.folder / f"{prefix}review.html"
        self.detections = self.folder / f"{prefix}detections.json"
        self._state = self.folder / (f".{to.name}{_STATE}" if one_file else _STATE)
        self.corrections = self._state / "corrections"
        if one_file and (source.is_dir() or to.suffix.lower() != source.suffix.lower()):
            raise InputError(
                f"Outputs keep their format, so {source} cannot become {to.name}. Give --to a "
                "folder or, for one file, a name with the same suffix."
            )
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder. Choose another --to.")
        names = self._list(source) if source.is_dir() else {source.name: source}
        self.items = [
            MediaFile(path, name, to if one_file else to / name)
            for name, path in names.items()
            if path.suffix.lower() in CONTAINERS or is_image(str(path))
        ]
        if not self.items:
            raise InputError(f"{source} is or holds no image or video of a known format.")
        self.left_out = sorted(names.keys() - {item.name for item in self.items})
        self.left_out += _hidden(source)
        if self.left_out:
            log.warning(
                f"Left out files that are hidden, or not images or video:{listing(self.left_out)}"
            )
        self._guard([*names.values(), *also_read])
        self._edited: set[MediaFile] = set()
        self.is_new = not self._state.is_dir()
        # Records without a state file come from a release that saved no defaults.
        unsaved = {} if any(self._state.glob("*.json")) else defaults
        self.defaults: Mapping[str, Any] = self._account().get("defaults", unsaved)

    def _list(self, source: Path) -> dict[str, Path]:
        """The files in the input folder, except earlier outputs that lie inside it."""
        if _real(source) == (ours := _real(self.folder)):
            raise InputError(
                f"Inputs are never overwritten. Give --to a folder other than {source}."
            )
        files = {name: source / name for name in walk(source)}
        if _real(source).is_relative_to(ours):
            return files
        inside = {name for name, path in files.items() if _real(path).is_relative_to(ours)}
        if inside and not self._state.is_dir():
            raise InputError(f"{self.folder} holds some of the inputs. Choose another --to.")
        return {name: path for name, path in files.items() if name not in inside}

    def _guard(self, inputs: Sequence[Path]) -> None:
        read = {_real(path) for path in inputs}
        owners = {item.target: self._file(self.name(item), ".json") for item in self.items}
        if record := self._placed():
            owners[self.folder / record.name] = self._state
        owners |= dict.fromkeys([self.review, self.detections], self._state)
        if lost := [str(path) for path in owners if _real(path) in read]:
            raise InputError(f"Inputs are never overwritten. Choose another --to:{listing(lost)}")
        if foreign := [str(p) for p, owner in owners.items() if p.exists() and not owner.exists()]:
            raise InputError(
                "These files were not written by modelyard, and would be replaced. Move them, or "
                f"choose another --to:{listing(foreign)}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._state.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._state / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another command is writing to {self.folder}. Wait for it.") from None
        with lock:
            self._finish_write()
            self._keep_edited_detections()
            self._sweep()
            yield

    def _sweep(self) -> None:
        """Remove temporary files, earlier formats' previews, and the records of deleted outputs."""
        for path in list(self._state.glob("*.json")):
            if not (self.folder / (record := _read(path)).name).exists():
                path.unlink()
            elif record.format < FORMAT:
                _write(path, record)
        for path in list(self._state.glob("*.jsonl")):
            if not path.with_suffix(".json").exists():
                path.unlink()
        for path in list(self._state.glob(f".*{PARTIAL}")):
            path.unlink()

    def name(self, item: MediaFile) -> str:
        return item.target.relative_to(self.folder).as_posix()

    def _file(self, name: str, suffix: str) -> Path:
        return self._state / (xxhash.xxh3_128_hexdigest(os.fsencode(name)) + suffix)

    def record(self, item: MediaFile) -> OutputRecord | None:
        path = self._file(self.name(item), ".json")
        return _read(path) if path.is_file() and item.target.is_file() else None

    def _source(self, item: MediaFile) -> str:
        return os.path.relpath(_real(item.source.parent) / item.source.name, _real(self.folder))

    def is_done(self, item: MediaFile, wanted: Fingerprint) -> bool:
        if (record := self.record(item)) is None:
            return False
        output = digest(item.target)
        readable = item.source.is_file() and os.access(item.source, os.R_OK)
        source = digest(item.source) if readable else ""
        current = record.made_from in (settings + source for settings in wanted.settings)
        current &= record.corrections == wanted.corrections
        if source and not record.source and record.made_from.endswith(source):
            # Knowing its input protects the output from another file of that name.
            _write(self._file(record.name, ".json"), replace(record, source=self._source(item)))
        if output in (record.output, source):
            whole = output == record.output and self._file(record.name, ".jsonl").is_file()
            return current and whole and wanted.second_search in ("", record.second_search)
        self._edited.add(item)
        if current:
            log.warning(f"{item.target} was edited, and is kept. Delete it to have it made again.")
        return current

    def guard_edited(self, due: Sequence[MediaFile]) -> None:
        """Call it after `is_done`. Someone may have painted out a person who was missed."""
        if item := next((each for each in due if each in self._edited), None):
            raise InputError(
                f"{item.target} was edited, and would be replaced. Move it, or choose another --to."
            )

    @contextmanager
    def writing(
        self, item: MediaFile, wanted: Fingerprint, content: str
    ) -> Iterator[tuple[Path, OutputRecord, TextIO]]:
        """A file for the output, its record to fill in, and a file for its COCO images by line."""
        source = self._source(item)
        old = None if self._one_file else self.record(item)
        if old and old.source not in ("", source) and not old.made_from.endswith(content):
            raise SampleError(
                f"{item.source}: {item.target} was made from another file of that name, "
                f"{_real(self.folder / old.source)}. Delete the output, or choose another --to."
            )
        item.target.parent.mkdir(parents=True, exist_ok=True)
        record = OutputRecord(self.name(item), wanted.settings[0] + content, source=source)
        record.corrections, record.second_search = wanted.corrections, wanted.second_search
        try:
            (self._state / _NEXT_NAME).write_bytes(os.fsencode(record.name))
            with replacing(item.target) as output:
                with (self._state / _NEXT_FOUND).open("w") as found:
                    yield output, record, found
                sync(self._state / _NEXT_FOUND)
                record.output = digest(output)
                _write(self._state / _NEXT_RECORD, record)
        finally:
            self._finish_write()

    def _placed(self) -> OutputRecord | None:
        """The waiting record, if its output is in place."""
        if not (self._state / _NEXT_RECORD).is_file():
            return None
        record = _read(self._state / _NEXT_RECORD)
        target = self.folder / record.name
        return record if target.is_file() and digest(target) == record.output else None

    def _finish_write(self) -> None:
        """Finish or undo the writing of the latest output, however that ended."""
        name, waiting, found = (self._state / n for n in (_NEXT_NAME, _NEXT_RECORD, _NEXT_FOUND))
        if record := self._placed():
            if found.exists():
                found.replace(self._file(record.name, ".jsonl"))
            waiting.replace(self._file(record.name, ".json"))
        if name.exists():
            target = self.folder / os.fsdecode(name.read_bytes())
            with suppress(OSError):  # It was never made, as when its name is too long.
                target.with_name(f".{target.name}{PARTIAL}").unlink()
        for path in (waiting, found, name):
            path.unlink(missing_ok=True)

    def records(self) -> Iterator[tuple[OutputRecord, Path]]:
        """The record of each existing output, with the path of its detections."""
        for path in sorted(self._state.glob("*.json")):
            if (self.folder / (record := _read(path)).name).is_file():
                yield record, path.with_suffix(".jsonl")

    def _coco(self) -> Iterator[str]:
        named = sorted((record.name, path) for record, path in self.records())
        return detections_file.joined([path for _, path in named if path.is_file()])

    def export(self) -> None:
        """Write all detections as one COCO file, without holding them in memory."""
        with replacing(self.detections) as partial, partial.open("w", newline="") as file:
            file.writelines(self._coco())
        self._save_account(digest(self.detections))

    def _keep_edited_detections(self) -> None:
        """Give detections.json another name if it holds anything that modelyard did not write."""
        found = digest(self.detections) if self.detections.is_file() else ""
        if found and found != self._account().get("detections"):
            ours = xxhash.xxh3_128()
            for text in self._coco():
                ours.update(text.encode())
            if found != ours.hexdigest():
                names = (self.detections.with_suffix(f".edited-{n}.json") for n in count(1))
                kept = self.detections.rename(next(path for path in names if not path.exists()))
                log.warning(
                    f"{self.detections} was edited, and is kept as {kept.name}. To hide what it "
                    "lists, give it to --detections."
                )
        self._save_account(found)

    def _account(self) -> dict[str, Any]:
        path = self._state / _ACCOUNT
        return read_versioned(path, FORMAT) if path.is_file() else {}

    def _save_account(self, detections: str) -> None:
        account = {"format": FORMAT, "defaults": self.defaults, "detections": detections}
        if account != self._account():
            write_json(self._state / _ACCOUNT, account)


def _hidden(folder: Path) -> list[str]:
    """Images and videos that are hidden, except macOS's companion files."""
    return sorted(
        name.as_posix()
        for name in (path.relative_to(folder) for path in folder.rglob("*"))
        if name.suffix.lower() in _MEDIA
        and any(part.startswith(".") for part in name.parts)
        and not name.name.startswith("._")
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a link to itself.


def _read(path: Path) -> OutputRecord:
    stored = read_versioned(path, FORMAT)
    return OutputRecord(**{key: stored[key] for key in stored if key not in _FORMER_FIELDS})


def _write(path: Path, record: OutputRecord) -> None:
    write_text(path, json.dumps(vars(record) | {"format": FORMAT}) + "\n")
