"""From a data config to its splits as they are stored, whatever their format."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from modelyard.config.signed import unsigned
from modelyard.console import log
from modelyard.data.config import SYNTHETIC, DataConfig
from modelyard.data.ledger import data_rules
from modelyard.data.sources.base import Source
from modelyard.data.sources.files import FileSource
from modelyard.data.sources.folder import open_folder
from modelyard.data.sources.folder_roles import has_classes, has_images, wrapped
from modelyard.data.sources.locate import locate, not_found
from modelyard.data.sources.memory import given_tables
from modelyard.data.sources.synthetic import open_synthetic
from modelyard.data.sources.table.classes import read_classes
from modelyard.data.sources.table.columns import ImageTable
from modelyard.data.sources.table.find import Tables, find_tables, warn_of_unread_splits
from modelyard.data.sources.tar.find import find_shards
from modelyard.data.sources.tfrecord.find import find_records
from modelyard.data.sources.tfrecord.source import RecordSource
from modelyard.data.sources.tfrecord.tfds import find_tfds
from modelyard.data.splits import (
    SPLITS,
    given_splits,
    named_splits,
    split_of_table,
    warn_of_split_lists,
)
from modelyard.data.storage.walk import children
from modelyard.errors import InputError
from modelyard.supplied import PYTHON, supplied

_FOR_TABLES = ("path_column", "label_column", "label_columns", "group_column", "images")


def open_sources(config: DataConfig) -> dict[str, Source]:
    """The splits as they are stored. "train" is always among them."""
    found = _found(config, ())
    return _in_order(found | _given(config, SPLITS, found["train"].classes))


def _open(
    location: str, config: DataConfig, wanted: Sequence[str], known: Collection[str]
) -> dict[str, Source]:
    """`known` are the training classes, if they are known yet."""
    if location == SYNTHETIC:
        return open_synthetic(config)
    tables = Tables(config, [config.label_column, *config.label_columns])
    if in_memory := given_tables(location, tables):
        return read_classes(in_memory, config)
    location = locate(location)
    for layout, find in (("a TFDS folder", find_tfds), ("TFRecords", find_records)):
        if (records := find(location, config, wanted)) is not None:
            return _described(location, layout, records)
    if (shards := find_shards(location)) is not None:
        return _described(location, "tar shards", shards)
    path = Path(location)
    if path.is_file():
        return read_classes({split_of_table(config, wanted[0]): tables.open([path])}, config)
    if not path.is_dir():
        raise not_found(location, "folder, table or shard")
    if data_rules() > 1 and not config.label_pattern:
        if found := _tables_in(path, tables, config):
            sources = read_classes(found, config)
            warn_of_unread_splits(path, [*sources, *set(SPLITS).difference(wanted)])
            return sources
        if inner := _inner(path, known):
            sources = _open(str(inner), config, wanted, known)
            _warn_if_unsplit(path, sources, wanted)
            return sources
    sources = open_folder(path, known, config.label_pattern)
    _warn_if_unsplit(path, sources, wanted)
    layout = "images with their classes in their names" if config.label_pattern else "class folders"
    return _described(location, layout, sources)


def _warn_if_unsplit(folder: Path, sources: dict[str, Source], wanted: Sequence[str]) -> None:
    if list(sources) == ["train"] and tuple(wanted) == SPLITS and not sources["train"].table:
        warn_of_split_lists(folder)


def _inner(folder: Path, known: Collection[str]) -> Path | None:
    """The folder that this one only wraps. A class's folder, or a split's, is no such thing."""
    inner = wrapped(folder, known)
    if not inner and len(names := children(folder)[0]) == 1 and names[0] not in known:
        only = folder / names[0]
        holds_data = not has_images(only) or find_tables(only, deep=False)
        inner = only if holds_data and not only.is_symlink() else None
    return None if inner and named_splits([inner.name]) else inner


def _tables_in(folder: Path, tables: Tables, config: DataConfig) -> dict[str, ImageTable]:
    """A folder's tables, unless its class folders give the labels and no key asks for a table."""
    asked = any(getattr(config, key) for key in _FOR_TABLES)
    if asked or not has_classes(folder):
        places = find_tables(folder)
        is_stray = not any(tables.usable([file]) for file in places.get("train", []))
        if not places or (is_stray and (_inner(folder, ()) or has_classes(folder))):
            return {}
        return tables.read(places)
    places = find_tables(folder, deep=False)
    for file in places.get("train", ()):
        if table := tables.usable([file]):
            # Hugging Face prefers its metadata to folders, and those further down may be anything.
            is_metadata = file.stem == "metadata"
            if (is_metadata or wrapped(folder)) and table.label_columns(sure=is_metadata):
                return tables.read(places)
            log.warning(
                f"The classes are those of the folders, and {file} is not used. To use it, set "
                "task.data.label_column, or give it as task.data."
            )
    return {}


def _described(location: str, layout: str, sources: dict[str, Source]) -> dict[str, Source]:
    def place(split: str, source: Source) -> str:
        inner = os.path.relpath(source.root, location) if isinstance(source, FileSource) else "."
        return split if inner in (".", split) else f"{split} in {inner}"

    splits = ", ".join(place(*each) for each in _in_order(sources).items())
    splits = "no splits" if splits == "train" else splits
    log.info(f"Read {unsigned(location)} as {layout}: {splits}.")
    return sources


def _found(config: DataConfig, known: Collection[str]) -> dict[str, Source]:
    wanted = [split for split in SPLITS if split == "train" or getattr(config, split) is None]
    sources = _open(config.train, config, wanted, known)
    if "train" not in sources:
        raise InputError(
            f"{unsigned(config.train)} has no train split. Point task.data.train at training data."
        )
    return sources


def _given(config: DataConfig, only: Collection[str], known: Collection[str]) -> dict[str, Source]:
    return given_splits(config, only, lambda place, split: _open(place, config, [split], known))


def evaluation_sources(
    config: DataConfig, only: Collection[str], classes: Collection[str]
) -> dict[str, Source]:
    sources = _given(config, only, classes)
    is_gone = config.train.startswith(PYTHON) and "train" not in (supplied().data or ())
    if set(only) - set(sources) and not (sources and is_gone):
        try:
            sources = _found(config, classes) | sources
        except InputError as error:
            if not sources:
                raise
            log.warning(f"Going on without the splits under task.data.train. {error}")
    return _in_order(sources)


def _in_order(sources: dict[str, Source]) -> dict[str, Source]:
    return {split: sources[split] for split in SPLITS if split in sources}


def check_declared(sources: dict[str, Source], config: DataConfig) -> None:
    """Hold the data to what the config says of it."""
    for split, count in (("train", config.train_count), ("val", config.val_count)):
        stored = len(sources.get(split, ()))
        if count is not None and count != stored:
            location = unsigned(getattr(config, split) or config.train)
            raise InputError(
                f"task.data.{split}_count is {count:,}, but there are {stored:,} {split} examples "
                f"in {location}. Correct or remove the key."
            )
    found = len(sources["train"].classes)
    if config.num_classes not in (None, found):
        raise InputError(
            f"task.data.num_classes is {config.num_classes:,}, but {unsigned(config.train)} has "
            f"{found:,} classes. Correct or remove the key."
        )
    layouts = [source.layout for source in sources.values() if isinstance(source, RecordSource)]
    if config.label_offset is not None and not layouts and config.train != SYNTHETIC:
        raise InputError("task.data.label_offset is for TFRecords. Remove it.")
    if (config.train_split or config.val_split) and not any(each.tfds for each in layouts):
        raise InputError("task.data.train_split and val_split are for TFDS folders. Remove them.")
    used = {key for source in sources.values() for key in _keys_for(source)}
    for key in (key for key in (*_FOR_TABLES, "label_pattern") if getattr(config, key)):
        if key in ("path_column", "label_column") and key not in used:  # 0.2.0 accepted these.
            log.warning(f"task.data.{key} does nothing, since the data has no columns.")
        elif key not in (*used, "group_column"):
            raise InputError(f"task.data.{key} does not apply to this kind of data. Remove it.")


def _keys_for(source: Source) -> Collection[str]:
    if source.table:
        return _FOR_TABLES
    if isinstance(source, RecordSource):
        return ("path_column", "label_column")
    return ("label_pattern",) if isinstance(source, FileSource) else ()
