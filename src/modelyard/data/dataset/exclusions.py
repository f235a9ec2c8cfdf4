"""`task.data.exclude`: a CSV of the images to leave out, such as an edited audit.csv."""

import operator
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modelyard.console import log
from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.sources.base import Source
from modelyard.data.sources.csv_file import CsvFile
from modelyard.data.splits import SPLIT_NAMES
from modelyard.errors import InputError, listing
from modelyard.text import folded

_KEY = "task.data.exclude"


class _Row(NamedTuple):
    line: int
    path: str
    split: str | None

    def __str__(self) -> str:
        return f"line {self.line}: {self.path}" + (f" ({self.split})" if self.split else "")


class _Sample(NamedTuple):
    split: str
    row: int
    name: str
    location: str


@dataclass(frozen=True)
class Exclusions:
    """The samples that a file names, as indices into their sources."""

    file: str | None
    rows: Mapping[Source, list[int]]

    def holds(self, source: Source, rows: np.ndarray) -> np.ndarray:
        return np.isin(rows, self.rows.get(source, []))

    def kept(self, images: ImageSet) -> ImageSet:
        if images.source not in self.rows:
            return images
        return images.select(~self.holds(images.source, images.rows), images.skipped)

    def apply(self, sets: dict[str, ImageSet]) -> dict[str, ImageSet]:
        """The sets without those samples. It says how many each loses."""
        if not self.file or not sets:
            return sets
        kept = {split: self.kept(images) for split, images in sets.items()}
        counts = (f"{len(sets[s]) - len(kept[s]):,} of {len(sets[s]):,} {s}" for s in sets)
        log.info(f"Left out {', '.join(counts)} images, as {self.file} asks.")
        for split, images in kept.items():
            if not len(images):
                raise InputError(f"{_KEY}: {self.file} leaves no {split} image. Remove some rows.")
            before, after = (images.source.labels[each.rows] for each in (sets[split], images))
            for label in np.setdiff1d(before, after):
                name = images.source.classes[label]
                log.warning(f"Every {split} image of the class {name!r} is left out.")
        return kept


def find_exclusions(file: str | None, sources: Mapping[str, Source], strict: bool) -> Exclusions:
    """Match the file's rows to the stored splits. If `strict`, each row must name an image."""
    rows = list(_read(Path(file))) if file else []
    # A validation set that is not stored is held out of the training data.
    homes = {None: list(sources), "val": ["val" if "val" in sources else "train"]}
    searched = {row: homes.get(row.split, [str(row.split)]) for row in rows}
    splits = {split for each in searched.values() for split in each}
    samples = _by_file_name({s: each for s, each in sources.items() if s in splits}, rows)
    found: dict[Source, list[int]] = defaultdict(list)
    missing, ambiguous = [], []
    for row in rows:
        matches: list[_Sample] = []
        for path in _readings(row.path):
            alike = [
                s for s in samples.get(posixpath.basename(path), ()) if s.split in searched[row]
            ]
            matches = matches or _matches(path, alike)
        if len(places := sorted({each.location for each in matches})) > 1:
            ambiguous.append(f"{row} may be {' or '.join(places[:3])}")
        elif not matches:
            missing.append(str(row))
        for each in matches:
            found[sources[each.split]].append(each.row)
    if ambiguous:
        raise InputError(
            f"{_KEY}: these rows of {file} name more than one image. Give each its split, in a "
            f"column named split, or a longer path:{listing(ambiguous)}"
        )
    if missing and strict:
        raise InputError(
            f"{_KEY}: these rows of {file} name no image of the data. Correct their path or "
            f"split, or remove them:{listing(missing)}"
        )
    return Exclusions(file, dict(found))


def _read(file: Path) -> Iterator[_Row]:
    if not file.is_file():
        raise InputError(f"{_KEY}: there is no file {file}. Correct the path, or set it to null.")
    table = CsvFile(file)
    rows = table.rows()
    titles = ([*map(folded, cells)] for _, cells in rows)
    if not (header := next((each for each in titles if "path" in each), None)):
        raise InputError(f"{_KEY}: {file} has no column named path. Add a header that names it.")
    if header.count("path") > 1 or header.count("split") > 1:
        raise InputError(f"{_KEY}: {file} has two columns named path or split. Keep one.")
    for line, cells in rows:
        if [*map(folded, cells)] == header:  # of another audit, pasted below the first
            continue
        # With one column, what looked like a delimiter is part of a name.
        named = dict(
            zip(header, cells if header[1:] else [table.delimiter.join(cells)], strict=False)
        )
        path, split = named.get("path", ""), named.get("split", "")
        if not path:
            log.warning(f"{file}, line {line}: this row has no path, and so leaves nothing out.")
        elif split and split.lower() not in SPLIT_NAMES:
            raise InputError(f"{file}, line {line}: the split {split!r} is not train, val or test.")
        else:
            yield _Row(line, path, SPLIT_NAMES.get(split.lower()))


def _plain(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).strip().replace("\\", "/"))


def _readings(cell: str) -> list[str]:
    """An apostrophe in front may be what kept a spreadsheet from reading the name as a formula."""
    return [_plain(each) for each in dict.fromkeys([cell, cell.removeprefix("'")])]


def _by_file_name(sources: Mapping[str, Source], rows: list[_Row]) -> dict[str, list[_Sample]]:
    """The samples whose file names are among the rows'."""
    found: dict[str, list[_Sample]] = {
        posixpath.basename(path): [] for row in rows for path in _readings(row.path)
    }
    for split, source in sources.items():
        for index in range(len(source)):
            name = _plain(source.name(index))
            if (alike := found.get(posixpath.basename(name))) is not None:
                alike.append(_Sample(split, index, name, source.location(index)))
    return found


def _matches(path: str, samples: list[_Sample]) -> list[_Sample]:
    """Those of this name, or else this very file, or else those whose paths end most like it."""
    if exact := [each for each in samples if each.name == path]:
        return exact
    if posixpath.isabs(path) and os.path.exists(path):  # noqa: PTH110 (Path raises if too long)
        real = os.path.realpath(path)
        return [each for each in samples if os.path.realpath(each.location) == real]
    parts, shared = path.split("/")[::-1], {}
    for each in samples:
        theirs = _plain(each.location).split("/")[::-1]
        length = sum(takewhile(bool, map(operator.eq, parts, theirs)))
        if length >= min(len(parts), each.name.count("/") + 1):
            shared[each] = length
    return [each for each, length in shared.items() if length == max(shared.values())]
