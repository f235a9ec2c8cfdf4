"""The corrections file that the review page saves, and the copy of it that a folder keeps."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from unicodedata import normalize

import xxhash
from pydantic import AwareDatetime, Field, ValidationError, model_validator

from modelyard.config.section import Section
from modelyard.console import log
from modelyard.data.media.regions import area
from modelyard.errors import InputError, counted, listing
from modelyard.runs.files import require_version, write_text
from modelyard.text import load_json

FORMAT = 1

_Number = Annotated[float, Field(gt=-1e7, lt=1e7)]
_Box = Annotated[tuple[_Number, ...], Field(min_length=4, max_length=4)]
_Stretch = Annotated[tuple[_Number, ...], Field(min_length=6, max_length=6)]


class Correction(Section):
    """One decision about one box or track."""

    action: Literal["hide", "erase", "keep", "remove"]
    """`hide` is a drawn box, and `erase` takes one back. The others uncover a detection."""
    subject: Annotated[str, Field(min_length=1)] = "other"
    id: int | None = None
    """The detection's id on the page. Ids shift, so only `box` or `path` says what is meant."""
    box: _Box | None = None
    """Left, top, right and bottom, in pixels of the upright image."""
    path: tuple[_Stretch, ...] = ()
    """For a track: rows of a first and a last time, and the box at the first."""
    start: _Number | None = None
    """Seconds into the input."""
    end: _Number | None = None

    @property
    def reveals(self) -> bool:
        return self.action in ("keep", "remove")

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.box) == bool(self.path) or (self.path and not self.reveals):
            raise ValueError("give a box or, to keep or remove a track, its path")
        if self.box and not area(self.box):  # type: ignore[arg-type]
            raise ValueError("box is [left, top, right, bottom], and this one has no area")
        if self.box and max(self.box) <= 1 and not self.reveals:
            raise ValueError("box is in pixels, not in fractions of the image")
        if any(before[0] >= after[0] for before, after in pairwise(self.path)):
            raise ValueError("the times of path must rise")
        if (self.start is None) != (self.end is None) or (self.start or 0) > (self.end or 0):
            raise ValueError("give both start and end, in seconds, with start first")
        return self


class FileCorrections(Section):
    """All corrections of one output."""

    name: str
    """The output's path, relative to its folder."""
    input: str = ""
    """A digest of the input that was reviewed."""
    saved: AwareDatetime | None = None
    corrections: tuple[Correction, ...] = ()

    @model_validator(mode="after")
    def _is_tied_to_its_input(self) -> Self:
        if not self.input and any(each.reveals for each in self.corrections):
            raise ValueError("keep and remove need the digest `input`, as the review page saves it")
        return self

    @property
    def digest(self) -> str:
        """Of what shapes the output. It is empty if nothing is corrected."""
        lines = sorted(each.model_dump_json(exclude={"id"}) for each in self.corrections)
        return xxhash.xxh3_128_hexdigest(ascii([self.input, lines]).encode()) if lines else ""

    def updated(self, new: "FileCorrections") -> "FileCorrections":
        """Drawn boxes add up until they are erased. What is uncovered is the later one's choice."""
        is_older = bool(self.saved and new.saved and new.saved < self.saved)
        latest = self if is_older else new
        erased = {
            each.replace(action="hide") for each in latest.corrections if each.action == "erase"
        }
        drawn = [each for each in self.corrections if each.action == "hide" and each not in erased]
        drawn += [each for each in new.corrections if each.action == "hide"]
        shown = [each for each in latest.corrections if each.reveals]
        if is_older and set(new.corrections) != set(self.corrections):
            log.warning(
                f"{self.name} has later corrections, so only the drawn boxes of these are used."
            )
        both = (*dict.fromkeys(drawn), *shown)
        return latest.model_copy(update={"saved": latest.saved or self.saved, "corrections": both})


class _File(Section):
    format: int
    files: tuple[FileCorrections, ...]


def read(path: Path) -> dict[str, FileCorrections]:
    """By the name of the output."""
    content = load_json(path)
    if not isinstance(content, dict) or not content.keys() >= {"format", "files"}:
        raise InputError(
            f"{path} is not a corrections file, which has the keys format and files. Save one "
            "from the review page. A COCO file goes to --detections."
        )
    if isinstance(content["format"], int):
        require_version(content["format"], FORMAT, path)
    try:
        files = _File.model_validate(content).files
    except ValidationError as error:
        raise InputError(f"{path} cannot be used:{listing(_faults(error))}") from error
    if twice := [name for name, count in Counter(e.name for e in files).items() if count > 1]:
        raise InputError(f"{path} lists these files twice. Join their entries:{listing(twice)}")
    return {each.name: each for each in files}


def _faults(error: ValidationError) -> list[str]:
    wording = {"extra_forbidden": "unknown key", "tuple_type": "expected a list"}
    faults: dict[tuple[Any, ...], str] = {}
    for each in error.errors():
        # A list with a bad item is also reported as too short.
        if not any(place[: len(each["loc"])] == each["loc"] for place in faults):
            message = each["msg"].removeprefix("Value error, ").replace("Tuple", "List")
            message = message.replace(" after validation", "")
            faults[each["loc"]] = wording.get(each["type"], message)
    return [f"{'.'.join(map(str, place))}: {message}" for place, message in faults.items()]


def write(path: Path, files: Mapping[str, FileCorrections]) -> None:
    entries = [as_json(each) for each in files.values()]
    write_text(path, json.dumps({"format": FORMAT, "files": entries}) + "\n")


def as_json(entry: FileCorrections) -> dict[str, Any]:
    # pydantic cannot write a name that is not UTF-8.
    rest = entry.model_dump(mode="json", exclude={"name", "corrections"}, exclude_defaults=True)
    listed = [
        {"subject": each.subject} | each.model_dump(mode="json", exclude_defaults=True)
        for each in entry.corrections
    ]
    return {"name": entry.name, **rest, "corrections": listed}


def merged(kept: Path, new: Iterable[FileCorrections]) -> dict[str, FileCorrections]:
    """The corrections that a folder keeps in this file, with new ones on top."""
    files = read(kept) if kept.is_file() else {}
    for entry in new:
        files[entry.name] = files.get(entry.name, FileCorrections(name=entry.name)).updated(entry)
    return files


def of_same_input(
    files: Iterable[FileCorrections], name: str, content: str
) -> FileCorrections | None:
    """The boxes that were drawn on this input under other names, for a renamed or copied file."""
    same = (each for entry in files if entry.input == content for each in entry.corrections)
    drawn = tuple(dict.fromkeys(each for each in same if not each.reveals))
    return FileCorrections(name=name, input=content, corrections=drawn) if drawn else None


def given(path: Path, is_video: Mapping[str, bool]) -> list[FileCorrections]:
    """A user's file, checked against the command's outputs, whose names `is_video` holds."""
    names = {normalize("NFC", name): name for name in is_video}  # macOS spells accents otherwise
    files = {}
    for name, entry in read(path).items():
        name = name if name in is_video else names.get(normalize("NFC", name), name)
        files[name] = entry.model_copy(update={"name": name})
    unknown = sorted(files.keys() - is_video.keys())
    if unknown and len(unknown) == len(files):
        raise InputError(
            f"{path} corrects none of this command's outputs. Repeat the command that made the "
            f"review page. The file names:{listing(unknown)}"
        )
    if unknown:
        log.warning(
            f"{path} names files that are not among this command's outputs, so these are NOT "
            f"corrected:{listing(unknown)}"
        )
    known = [each for each in files.values() if each.name in is_video]
    for entry in known:
        for each in entry.corrections:
            is_timed = bool(each.path) if each.reveals else each.start is not None
            if is_timed != is_video[entry.name]:
                need = "a path" if each.reveals else "start and end, in seconds"
                fault = "a photo has no times" if is_timed else f"in a video this needs {need}"
                raise InputError(f"{path}: {entry.name}: {each.action} {each.subject}: {fault}.")
    total = sum(len(each.corrections) for each in known)
    log.info(f"Read {path}: {counted(total, 'correction')} of {counted(len(known), 'file')}.")
    return known
