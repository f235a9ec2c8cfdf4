"""Where outputs go, and the account of them that lets a repeated command continue."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import filelock
import xxhash

from modelyard.console import log
from modelyard.data.images import SUFFIXES, is_image
from modelyard.data.walk import walk
from modelyard.errors import InputError, listing
from modelyard.runs.files import read_json, replacing, require_version, write_json
from modelyard.tasks.anonymize.cover.coco import CATEGORIES
from modelyard.tasks.anonymize.cover.video import CONTAINERS

FORMAT = 1
_STATE = ".anonymize"
_MEDIA = {*SUFFIXES, *CONTAINERS}


@dataclass(frozen=True)
class Item:
    source: Path
    name: str
    """Relative to the input folder."""
    target: Path

    @property
    def is_video(self) -> bool:
        return self.source.suffix.lower() in CONTAINERS


@dataclass
class Record:
    """What became of one input."""

    name: str
    """Of the output, relative to its folder."""
    made_from: str = ""
    """A digest of the settings and the input's bytes."""
    output: str = ""
    """A digest of the output's bytes."""
    people: int = 0
    """Detections in a photo, tracks in a video."""
    too_small: int = 0
    frames: int = 0
    bridged: int = 0
    """Frames with a person covered who was found only in others."""
    empty: list[list[float]] = field(default_factory=list)
    """The stretches of a video in which nothing is covered, in seconds."""
    cards: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


class Destination:
    """Creating one writes nothing, and raises InputError if a file would be lost."""

    def __init__(self, source: Path, to: Path, also_read: Sequence[Path] = ()) -> None:
        if not source.exists():
            raise InputError(f"{source} does not exist. Give an image, a video or a folder.")
        one_file = to.suffix.lower() in _MEDIA and not to.is_dir()
        self.folder = to.parent if one_file else to
        prefix = f"{to.name}." if one_file else ""
        self.review = self.folder / f"{prefix}review.html"
        self.detections = self.folder / f"{prefix}detections.json"
        self._state = self.folder / (f".{to.name}{_STATE}" if one_file else _STATE)
        if one_file and (source.is_dir() or to.suffix.lower() != source.suffix.lower()):
            raise InputError(
                f"Outputs keep their format, so {source} cannot become {to.name}. Give --to a "
                "folder or, for one file, a name with the same suffix."
            )
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is not a folder. Choose another --to.")
        names = self._list(source) if source.is_dir() else {source.name: source}
        self.items = [
            Item(path, name, to if one_file else to / name)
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

    def _list(self, source: Path) -> dict[str, Path]:
        """The files in the input folder, but for earlier outputs that lie inside it."""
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
        owners = {item.target: self._file(item, ".json") for item in self.items}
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
            for path in list(self._state.glob("*.json")):
                if not (self.folder / _read(path).name).exists():  # Its pictures must go with it.
                    path.unlink()
                    path.with_suffix(".jsonl").unlink(missing_ok=True)
            yield

    def name(self, item: Item) -> str:
        return item.target.relative_to(self.folder).as_posix()

    def _file(self, item: Item, suffix: str) -> Path:
        return self._state / (xxhash.xxh3_128_hexdigest(os.fsencode(self.name(item))) + suffix)

    def is_done(self, item: Item, settings: str) -> bool:
        if not self._file(item, ".json").is_file() or not self._file(item, ".jsonl").is_file():
            return False
        record = _read(self._file(item, ".json"))
        try:
            output = digest(item.target)
        except FileNotFoundError:
            return False
        source = (
            digest(item.source) if item.source.is_file() and os.access(item.source, os.R_OK) else ""
        )
        current = settings + source == record.made_from
        if output in (record.output, source):
            return current and output == record.output
        # Someone may have painted out a person who was missed.
        if not current:
            raise InputError(
                f"{item.target} was edited, and would be replaced. Move it, or choose another --to."
            )
        log.warning(f"{item.target} was edited, and is kept. Delete it to have it made again.")
        return True

    @contextmanager
    def writing(self, item: Item, made_from: str) -> Iterator[tuple[Path, Record, TextIO]]:
        """A file for the output, its record to fill in, and a file for its COCO images by line."""
        item.target.parent.mkdir(parents=True, exist_ok=True)
        record = Record(self.name(item), made_from)
        with replacing(item.target) as output:
            with self._file(item, ".jsonl").open("w") as found:
                yield output, record, found
            # The record comes first, so that no output of ours is ever taken for a stranger's.
            record.output = digest(output)
            write_json(self._file(item, ".json"), asdict(record))

    def discard(self, item: Item) -> bool:
        """Remove an output that is out of date. Returns whether there was one."""
        existed = item.target.exists()
        if self._file(item, ".json").exists():
            item.target.unlink(missing_ok=True)
            self._file(item, ".json").unlink()
        return existed

    def records(self) -> Iterator[tuple[Record, Path]]:
        """Of each output that is there, with its detections' file."""
        for path in sorted(self._state.glob("*.json")):
            if (self.folder / (record := _read(path)).name).is_file():
                yield record, path.with_suffix(".jsonl")

    def export(self) -> None:
        """Write all detections as one COCO file, without holding them in memory."""
        files = [path for _, path in sorted((r.name, path) for r, path in self.records())]
        ids = count(1)

        def images() -> Iterator[dict[str, Any]]:
            numbers = count(1)
            for path in files:
                with path.open() as lines:
                    yield from ({"id": next(numbers), **json.loads(line)} for line in lines)

        lists = {
            "images": ({k: v for k, v in each.items() if k != "people"} for each in images()),
            "annotations": (
                {"id": next(ids), "image_id": image["id"], **person}
                for image in images()
                for person in image["people"]
            ),
            "categories": iter(CATEGORIES),
        }
        with replacing(self.detections) as partial, partial.open("w") as file:
            file.write(f'{{"info": {{"version": "{FORMAT}"}}')
            for key, entries in lists.items():
                file.write(f',\n"{key}": [')
                file.writelines(f"{',' * bool(i)}\n{json.dumps(e)}" for i, e in enumerate(entries))
                file.write("\n]")
            file.write("}\n")


def _hidden(folder: Path) -> list[str]:
    """Images and videos that a listing passes over, but for macOS's companion files."""
    return sorted(
        name.as_posix()
        for name in (path.relative_to(folder) for path in folder.rglob("*"))
        if name.suffix.lower() in _MEDIA
        and any(part.startswith(".") for part in name.parts)
        and not name.name.startswith("._")
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a link to itself.


def _read(path: Path) -> Record:
    stored = read_json(path)
    require_version(stored.get("format"), FORMAT, path)
    return Record(**stored)
