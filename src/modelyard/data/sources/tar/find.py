"""From a path, brace range, glob or URL to the WebDataset shards that it means."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from modelyard.config.signed import listed, unsigned
from modelyard.console import log
from modelyard.data.ledger import data_rules
from modelyard.data.media.images import SUFFIXES
from modelyard.data.sources.base import Source
from modelyard.data.sources.locate import unwrap
from modelyard.data.sources.tar.index import compressed, report_unclosed, truncated
from modelyard.data.sources.tar.manifest import MANIFEST, Manifest, read_manifest
from modelyard.data.sources.tar.source import TarSource
from modelyard.data.splits import named_splits, split_files, warn_of_unused
from modelyard.data.storage.braces import expand_braces
from modelyard.data.storage.local import Disk, File, Storage, is_url
from modelyard.data.storage.remote import AccessError, Remote
from modelyard.data.storage.walk import children
from modelyard.errors import InputError, listing

_TAR = re.compile(r"\.(tar|tar\.(gz|bz2|xz|zst)|tgz|tbz2?|txz)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(train|val|test)-.*\.tar")


def find_shards(location: str) -> dict[str, Source] | None:
    """The splits of the shards at `location`, or None if it is some other kind of data."""
    remote = is_url(location)
    storage: Storage = Remote() if remote else Disk()
    exists = not remote and os.path.exists(location)  # noqa: PTH110 (Path raises if too long)
    if exists and Path(location).is_dir():
        if not (folder := _folder_of_shards(Path(location))):
            return None
        splits = in_folder(storage, str(folder.absolute()))
    elif exists:
        if not _TAR.search(location):
            return None
        splits = {"train": _named(storage, [location], location)}
    elif unsigned(location).lower().endswith((".csv", ".tsv")):
        return None
    elif remote or is_pattern(location):
        splits = at(storage, location)
    else:
        return None

    folders = {file.folder for files in splits.values() for file in files}
    manifests = {folder: found for folder in folders if (found := read_manifest(storage, folder))}
    shown = unsigned(location)
    return {split: _open(storage, files, manifests, shown) for split, files in splits.items()}


def is_pattern(location: str) -> bool:
    """Whether it names shards, and not their folder."""
    return bool(_TAR.search(location := unsigned(location)) or re.search(r"[*?{]", location))


def at(storage: Storage, location: str) -> dict[str, list[File]]:
    """The shards of each split, for a pattern, a list of patterns, or a folder's URL."""
    if is_pattern(location):
        return {"train": [file for part in listed(location) for file in _matching(storage, part)]}
    return in_folder(storage, _register(storage, location).rstrip("/"))


def _register(storage: Storage, url: str) -> str:
    return storage.register(url) if isinstance(storage, Remote) else url


def _open(
    storage: Storage, files: list[File], manifests: dict[str, Manifest], location: str
) -> Source:
    for file in files:
        if _TAR.search(file.name) and not file.name.lower().endswith(".tar"):
            raise compressed(file.url)
    class_lists = {folder: manifest.classes for folder, manifest in manifests.items()}
    source = TarSource(storage, sorted(set(files)), class_lists)
    for file, count in source.unclosed.items():
        packed = manifests[file.folder].splits.values() if file.folder in manifests else ()
        if any(count < counts.get(file.name, 0) for counts in packed):
            raise truncated(file)
    report_unclosed(source.unclosed)
    summary = f"{source.left_out:,} of {len(source) + source.left_out:,} samples in {location}"
    if source.left_out > len(source):
        raise InputError(
            f"{summary} cannot be used. A sample is an image and a .cls label of the same name, "
            f"next to each other in the tar.{listing(source.reasons)}"
        )
    if source.left_out:
        log.warning(f"{summary} are left out:{listing(source.reasons)}")
    if not len(source):
        raise InputError(f"There are no samples in {files[0].url}. Copy or pack it again.")
    return source


def _folder_of_shards(folder: Path) -> Path | None:
    """The folder, or the one that it wraps, if shards lie in it or in its split folders."""
    if _holds_shards(folder):
        return folder
    if data_rules() < 2:
        return None
    folder = unwrap(folder)
    if _only_shards(folder):
        return folder
    named = named_splits(children(folder)[0])
    inner = [folder / name for name, split in named.items() if split == "train"]
    if not inner or not all(map(_only_shards, inner)):
        return None
    if others := [str(folder / name) for name in named if not any((folder / name).glob("*.tar"))]:
        log.warning(
            "These hold no .tar shards, and are left out. To use one, name it in task.data.val or "
            f"task.data.test:{listing(others)}"
        )
    return folder


def _only_shards(folder: Path) -> bool:
    """A folder of images may be a class that is called train, whatever lies among them."""
    return _holds_shards(folder) and not any(
        Path(name).suffix.lower() in SUFFIXES for name in children(folder)[1]
    )


def _holds_shards(folder: Path) -> bool:
    """An archive that was left beside class folders does not make them shards."""
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".")]
    except OSError:
        return False
    if any(entry.name == MANIFEST or _NUMBERED.fullmatch(entry.name) for entry in entries):
        return True
    return any(_TAR.search(e.name) for e in entries) and not children(folder)[0]


def in_folder(storage: Storage, folder: str) -> dict[str, list[File]]:
    manifest, tars = read_manifest(storage, folder), []
    try:
        tars = _tars(storage, glob.escape(folder) + "/*")
    except AccessError:
        if not manifest:
            raise
    nested = not tars and not manifest
    if nested:
        tars = _tars(storage, glob.escape(folder) + "/*/*")
    # Compressed shards may still lie beside their decompressed copies.
    tars = [file for file in tars if file.name.lower().endswith(".tar")] or tars
    splits: dict[str, list[File]] = {}
    if nested:
        splits = _by_folder(tars)
    elif manifest:
        for split, names in manifest.splits.items():
            urls = [f"{folder}/{name}" for name in names]
            splits[split] = _named(storage, urls, f"{folder}/{MANIFEST}", tars)
    else:
        splits = split_files(tars)
    splits = {split: files for split, files in splits.items() if files} or {"train": tars}
    if not any(splits.values()):
        raise InputError(
            f"There are no .tar shards in {folder}. Check the address; data behind a URL "
            "must be shards, which `modelyard pack` writes."
        )
    warn_of_unused(file.url for file in set(tars).difference(*splits.values()))
    return splits


def _by_folder(tars: list[File]) -> dict[str, list[File]]:
    """By the split in their folders' names, or in their own if they share a folder."""
    names = {file: file.folder.rpartition("/")[2] for file in tars}
    named = named_splits(set(names.values()))
    if not named and len(folders := sorted({file.folder for file in tars})) > 1:
        raise InputError(f"There are several folders of shards. Give one of:{listing(folders)}")
    splits: dict[str, list[File]] = {}
    for file, name in names.items():
        if name in named:
            splits.setdefault(named[name], []).append(file)
    return splits or split_files(tars)


def _matching(storage: Storage, pattern: str) -> list[File]:
    files, urls = [], []
    for part in (_register(storage, each) for each in expand_braces(pattern)):
        path = part.partition("?")[0] if part.startswith(("http://", "https://")) else part
        if not re.search(r"[*?]|\[[^/]*\][^/]*$", path):
            urls.append(part)
        elif matches := _tars(storage, part):
            files += matches
        else:
            raise InputError(f"No .tar shard matches {part}. Check the path.")
    known: list[File] = []
    if len(urls) > 1 and is_url(pattern) and not pattern.startswith("http"):
        # One listing in place of a request for each shard. Web servers have no listings.
        prefix = os.path.commonprefix(urls)  # noqa: RUF071 (by character, as S3 lists)
        with suppress(AccessError):  # Reading may be allowed where listing is not.
            known = storage.glob(glob.escape(prefix) + "*") if prefix.count("/") > 2 else []
    return files + _named(storage, urls, unsigned(pattern), known)


def _tars(storage: Storage, pattern: str) -> list[File]:
    files = storage.glob(pattern)
    return [file for file in files if _TAR.search(file.name) and not file.name.startswith(".")]


def _named(
    storage: Storage, urls: list[str], origin: str, known: list[File] | None = None
) -> list[File]:
    by_url = {file.url: file for file in known or ()}
    files = []
    for url in urls:
        file = by_url.get(url) or storage.stat(url)
        if file is None:
            named = "" if url == origin else f", but {origin} names it"
            # Web servers hide what is missing and what is private behind the same answers.
            hint = ", and that the server allows access" if url.startswith("http") else ""
            if isinstance(storage, Remote) and storage.query(url):
                hint = ", and that its signature is for this shard and has not expired"
            raise InputError(f"The shard {url} does not exist{named}. Check the path{hint}.")
        files.append(file)
    return files
