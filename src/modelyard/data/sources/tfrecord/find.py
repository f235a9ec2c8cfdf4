"""From a folder, a file or patterns to the TFRecords that they mean."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from modelyard.console import log
from modelyard.data.config import DataConfig
from modelyard.data.ledger import data_rules
from modelyard.data.media.images import SUFFIXES
from modelyard.data.sources.base import Source
from modelyard.data.sources.locate import unwrap
from modelyard.data.sources.tfrecord.records import RecordFile, starts_with_record
from modelyard.data.sources.tfrecord.schema import imagenet_schema, schema_of
from modelyard.data.sources.tfrecord.source import RecordSource
from modelyard.data.splits import (
    SPLIT_NAMES,
    SPLITS,
    named_splits,
    split_files,
    split_in,
    warn_of_unused,
)
from modelyard.data.storage.local import Disk, File, is_url
from modelyard.data.storage.walk import children, walk
from modelyard.errors import InputError, listing

_NAME = re.compile(r"\.tfrec(ords?)?(\.gz)?$|\.tfrecords?-\d+(-of-\d+)?$|-\d+-of-\d+$", re.I)
_COMPRESSED = re.compile(r"\.(gz|gzip|zlib|zz)$", re.I)
_POSSIBLE_SUFFIX = re.compile(r"|\.(records?|tfr|\d+)", re.I)
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.tfrec(?:ords?)?)?")
_OTHER_DATA = SUFFIXES | {".tar", ".tgz", ".csv", ".tsv", ".json", ".txt", ".idx", ".index"}


def find_records(
    location: str, config: DataConfig, wanted: Collection[str]
) -> dict[str, Source] | None:
    """The splits of the records at `location`, or None if it is some other kind of data.

    Of a folder with several splits, only the `wanted` ones are indexed.
    """
    if is_url(location) or "{" in location:
        return None
    if os.path.isdir(location):  # noqa: PTH112 (Path raises if the name is too long)
        splits = _in_folder(location) if data_rules() < 2 else _under(unwrap(Path(location)))
    else:
        splits = {"train": files} if (files := _matching(location)) else {}
    if not splits:
        return None
    splits = {split: files for split, files in splits.items() if split in wanted} or splits
    if data_rules() < 2:
        return {
            split: RecordSource(each, imagenet_schema(config)) for split, each in splits.items()
        }

    first = splits.get("train") or next(iter(splits.values()))
    records, start, data = _first_record(first)
    with records.parsed(start, data) as example:
        layout = schema_of(example, config, records.location(start))
    note = layout.describe(example.features, config)
    if len(splits) > 1 and "test" in splits and not _is_labelled(splits["test"], layout.label):
        del splits["test"]
        note += ". The test split has no labels, and is left out"
    sources: dict[str, Source] = {name: RecordSource(each, layout) for name, each in splits.items()}
    log.info(f"TFRecords: {note}.")
    return sources


def _first_record(files: Sequence[File]) -> tuple[RecordFile, int, bytes]:
    for records in map(RecordFile, files):
        for start, data, _ in records:
            return records, start, data
    raise InputError(f"There are no records in {files[0].url}. Copy or write it again.")


def _is_labelled(files: Sequence[File], label: str) -> bool:
    """Competitions leave the feature out of their test records, or fill it with -1."""
    records, start, data = _first_record(files)
    with records.parsed(start, data) as example:
        return label in example.features and bool(example.values(label) - {-1})


def _under(root: Path) -> dict[str, list[File]]:
    """The records in a folder, or in its split folders."""
    names = children(root)[0]
    held = {name: files for name in filter(split_in, names) if (files := _alone_in(root / name))}
    # Records that were made from train_images/ and left beside it do not replace it.
    is_plain = any(SPLIT_NAMES.get(name.lower()) == "train" for name in held)
    if not is_plain and any(split_in(name) == "train" and name not in held for name in names):
        held = {}
    named = named_splits(held, lenient=True)
    if len(set(named.values())) < len(named):
        raise _several(root, named)
    apart = {split: held[name] for name, split in named.items()}
    if apart and "train" not in apart and (beside := _by_name(_records(_at_top(str(root))))):
        return _checked(apart, []) | beside
    if len(named) < 2 and (found := _in_folder(str(root))):
        return found
    if len(named) == 1 and "train" in named.values():
        return _by_name(*held.values())
    if len(named) > 1:
        return _checked(apart, _records(Disk().glob(f"{glob.escape(str(root))}/*")))
    if len(names) > 1 and all(_holds_records(root / name) for name in names):
        raise _several(root, names)
    return {}


def _several(root: Path, names: Iterable[str]) -> InputError:
    return InputError(
        f"{root} holds several sets of TFRecords. Point task.data.train at one of them:"
        + listing([str(root / name) for name in names])
    )


def _holds_records(folder: Path) -> bool:
    inner = (folder / name for name in children(folder)[0] if split_in(name))
    return any(map(_alone_in, (folder, *inner)))


def _alone_in(folder: Path) -> list[File]:
    """A folder's records, unless they lie beside images or further folders."""
    folders, names = children(folder)
    if folders or any(map(_is_image, names)):
        return []
    return _records(filter(None, (Disk().stat(str(folder / name)) for name in names)))


def _in_folder(folder: str) -> dict[str, list[File]]:
    patterns = "train/*-of-*", "val*/*-of-*"
    below = (file for each in patterns for file in Disk().glob(f"{glob.escape(folder)}/{each}"))
    return _by_name(_records([*_at_top(folder), *below]))


def _at_top(folder: str) -> list[File]:
    # An archive that was left beside class folders does not make them records.
    has_folders = bool(glob.glob("*/", root_dir=folder))  # noqa: PTH207
    any_name = not has_folders or (data_rules() > 1 and _has_records_but_no_images(Path(folder)))
    return Disk().glob(f"{glob.escape(folder)}/{'*' if any_name else '*-of-*'}")


def _has_records_but_no_images(folder: Path) -> bool:
    return any(map(_NAME.search, children(folder)[1])) and not any(map(_is_image, walk(folder)))


def _is_image(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def _by_name(files: list[File]) -> dict[str, list[File]]:
    splits = {
        split: named
        for split in SPLITS
        if (named := [file for file in files if file.name.lower().startswith(split)])
    }
    if data_rules() > 1:  # the split may stand anywhere in a name
        splits = split_files(files) | splits
    return _checked(splits, files) if splits else ({"train": files} if files else {})


def _checked(splits: dict[str, list[File]], files: list[File]) -> dict[str, list[File]]:
    warn_of_unused(file.url for file in set(files).difference(*splits.values()))
    for named in splits.values():
        _require_all_shards(named)
    return splits


def _matching(location: str) -> list[File]:
    disk = Disk()
    if os.path.isfile(location):  # noqa: PTH113
        return _records(disk.glob(glob.escape(location)))
    parts = re.split(r",(?=/)", location)
    if len(parts) == 1 and not re.search(r"[*?[]", location):
        return []
    if all(part.endswith(".tar") for part in parts):
        return []
    matches = {part: _records(disk.glob(part), named=True) for part in parts}
    if len(parts) == 1 and not matches[location] and (".tar" in location or disk.glob(location)):
        return []  # for the reader of shards
    for part, files in matches.items():
        if not files:
            raise InputError(f"No TFRecord file or .tar shard matches {part}. Check the path.")
    return list(dict.fromkeys(file for files in matches.values() for file in files))


def _records(files: Iterable[File], named: bool = False) -> list[File]:
    found = sorted(file for file in files if _is_records(file, named))
    # Compressed files may still lie beside their decompressed copies.
    plain = {file.url for file in found if not _COMPRESSED.search(file.url)}
    return [f for f in found if f.url in plain or _COMPRESSED.sub("", f.url) not in plain]


def _is_records(file: File, named: bool) -> bool:
    """Record files often have no suffix. A pattern has `named` them, so any name will do."""
    suffix = Path(file.name).suffix.lower()
    if _NAME.search(file.name):
        return True
    if suffix in _OTHER_DATA or ".tar." in file.name:
        return False
    if named or (file.name.startswith(SPLITS) and not suffix and _starts_well(file)):
        return True
    if data_rules() < 2:
        return False
    name = _COMPRESSED.sub("", file.name)
    possible = _POSSIBLE_SUFFIX.fullmatch(Path(name).suffix)
    return bool(_NAME.search(name) or (possible and starts_with_record(file)))


def _starts_well(file: File) -> bool:
    """A record's length has zeros in its upper half, as text never does."""
    return Disk().read(file, 0, min(8, file.size))[4:] == bytes(4)


def _require_all_shards(files: list[File]) -> None:
    """Files named as 00003-of-00128 say how many they are."""
    series: dict[tuple[str, int], int] = {}
    for match in filter(None, (_SHARD.fullmatch(_COMPRESSED.sub("", file.url)) for file in files)):
        key = match[1], int(match[3])
        series[key] = series.get(key, 0) + 1
    for (stem, total), count in series.items():
        if count < total:
            raise InputError(
                f"Only {count:,} of the {total:,} files {stem}-* are there. Copy the others, or "
                f"name these with a pattern such as {Path(stem).name}-*."
            )
