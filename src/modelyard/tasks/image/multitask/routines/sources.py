"""Finds the splits of data that has no single class for each image."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from modelyard.data.config import DataConfig, FilesConfig
from modelyard.data.media.images import find_images
from modelyard.data.sources.base import Source
from modelyard.data.sources.files import FileSource
from modelyard.data.sources.folder_roles import has_images
from modelyard.data.sources.locate import locate
from modelyard.data.splits import SPLIT_NAMES, find_splits, given_splits
from modelyard.data.storage.walk import children
from modelyard.errors import InputError
from modelyard.supplied import PYTHON, supplied

Reader = Callable[[str], Mapping[str, Source]]
"""The splits at a location. Data without any is "train"."""
FolderReader = Callable[[Path], Mapping[str, Source]]


def find_sources(
    data: FilesConfig | DataConfig, read: Reader, only: Collection[str]
) -> dict[str, Source]:
    """The stored splits that those in `only` need."""
    sources: dict[str, Source] = {}
    # To score a given validation set, the training data need no longer be there.
    if "train" in only or not data.val or ("test" in only and _is_there(data.train)):
        sources |= read(locate(data.train))
        if "train" not in sources:
            raise InputError(f"{data.train} has no train split. Point data.train at training data.")
    return sources | given_splits(data, only, lambda location, _: read(locate(location)))


def _is_there(location: str) -> bool:
    if location.startswith(PYTHON):
        return "train" in (supplied().data or ())
    return Path(locate(location)).exists()


def in_folder(read: FolderReader) -> Reader:
    """For a reader of files, which cannot take Python objects."""

    def checked(location: str) -> Mapping[str, Source]:
        if location.startswith(PYTHON):
            raise InputError("This task reads its data from files. Give task.data a folder.")
        return read(Path(location))

    return checked


def image_names(folder: Path) -> list[str]:
    if not (paths := find_images(folder)):
        raise InputError(f"{folder} holds no images. Check the path.")
    return [path.relative_to(folder).as_posix() for path in paths]


def is_unlabelled(location: str) -> bool:
    """Whether it is a folder of images that are not sorted into classes."""
    root = Path(locate(location))
    if not root.is_dir():
        return False
    trains = [name for name in children(root)[0] if SPLIT_NAMES.get(name.lower()) == "train"]
    splits_alone = all(name.lower() in SPLIT_NAMES for name in children(root)[0])
    folder = root / trains[0] if trains and splits_alone else root
    return len(children(folder)[0]) < 2 and has_images(folder)


def read_unlabelled(root: Path) -> dict[str, Source]:
    return {
        split: FileSource(folder, ((name, "") for name in image_names(folder)))
        for split, folder in find_splits(root).items()
    }
