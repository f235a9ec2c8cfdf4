"""From a location in an operator's config to the folders or files of its splits."""

import os
from pathlib import Path
from typing import NamedTuple

from modelyard.data.ledger import data_rules
from modelyard.data.sources.locate import locate, unwrap
from modelyard.data.splits import (
    SPLIT_NAMES,
    SPLITS,
    find_splits,
    named_splits,
    split_in,
    warn_of_unused,
)
from modelyard.data.storage.walk import children
from modelyard.errors import InputError, listing
from modelyard.tasks.operator.data import table
from modelyard.tasks.operator.data.clothes import parquet_files


class Place(NamedTuple):
    """Where one split is."""

    location: str
    """As the config has it."""
    paths: list[Path]
    """A folder or a table. Only Parquet files come several at a time."""


def open_location(location: str, mode: str) -> Place:
    root = Path(locate(location))
    return Place(location, [_unwrapped(root, mode) if root.is_dir() else root])


def find_places(location: str, mode: str) -> dict[str, Place]:
    """The train, val and test parts of a location. Data that is not split is `train`."""
    [root] = open_location(location, mode).paths
    found: dict[str, list[Path]] = {}
    if root.is_dir():
        found = _tables(root) if mode == "table" else _folders(root, mode)
        if mode == "clothes" and found == {"train": [root]} and data_rules() > 1:
            found = _parquet(root)
    found = found if "train" in found else {"train": [root]}
    return {split: Place(location, paths) for split, paths in found.items()}


def _unwrapped(folder: Path, mode: str) -> Path:
    inner = unwrap(folder) if data_rules() > 1 else folder
    is_only_object = mode == "texture" and inner != folder and not children(inner)[0]
    return inner.parent if is_only_object else inner


def _folders(root: Path, mode: str) -> dict[str, list[Path]]:
    exact = data_rules() < 2
    # In texture mode, an object's own folder may be called train.
    if mode == "texture" and any(_is_object_named_train(root / n) for n in children(root)[0]):
        return {}
    found = find_splits(root, beside=["inputs"], exact=exact, need_train=True)
    return {split: [_unwrapped(folder, mode)] for split, folder in found.items()}


def _is_object_named_train(folder: Path) -> bool:
    if data_rules() < 2:
        return folder.name == "train" and any(folder.glob("*.jpg"))
    return split_in(folder.name) == "train" and not children(folder)[0]


def _tables(root: Path) -> dict[str, list[Path]]:
    """Tables that are named for their splits, a table in each split's folder, or the only one."""
    tables = _tables_in(root)
    if data_rules() < 2:
        return {path.stem: [path] for path in tables if path.stem in SPLITS}
    found = {SPLIT_NAMES[p.stem.lower()]: [p] for p in tables if p.stem.lower() in SPLIT_NAMES}
    worded = _by_split(tables, named_splits({path.stem for path in tables}))
    found = worded | found
    if "train" not in found:
        folders = {"train": root} if tables else find_splits(root, need_train=True)
        found = {split: _tables_in(folder) for split, folder in folders.items()}
        if not all(found.values()):
            return {}
    for split, paths in found.items():
        if len(paths) > 1:
            raise InputError(
                f"{root} has several tables that could be the {split} split. "
                f"Set task.data.{split} to one of:{listing([str(path) for path in paths])}"
            )
    warn_of_unused(map(str, set(tables).difference(*found.values())))
    return found


def _tables_in(folder: Path) -> list[Path]:
    """The preferred format comes last."""
    paths = [folder / name for name in children(folder)[1]]
    return [p for suffix in reversed(table.SUFFIXES) for p in paths if p.suffix.lower() == suffix]


def _parquet(root: Path) -> dict[str, list[Path]]:
    if (root / "images").is_dir() or not (files := parquet_files(root)):
        return {}
    folder = Path(os.path.commonpath([file.parent for file in files]))
    if len(found := _folders(folder, "clothes")) > 1:
        return found
    found = _by_split(files, named_splits({file.stem for file in files}, lenient=True))
    if "train" in found:
        warn_of_unused(map(str, set(files).difference(*found.values())))
    return found


def _by_split(paths: list[Path], named: dict[str, str]) -> dict[str, list[Path]]:
    return {
        split: [path for path in paths if named.get(path.stem) == split]
        for split in SPLITS
        if split in named.values()
    }
