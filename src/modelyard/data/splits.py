"""Finding the train, val and test splits of any data, and holding samples out if it has none."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from modelyard.config.signed import unsigned
from modelyard.console import log
from modelyard.data.config import DataConfig, FilesConfig
from modelyard.data.ledger import data_rules
from modelyard.data.storage.local import File
from modelyard.data.storage.walk import children
from modelyard.errors import InputError, listing
from modelyard.supplied import NO_DATA

T = TypeVar("T")

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_IN_SHARD_NAME = re.compile(r"(?:^|[-_.])(train|val|test)(?:ing|id|idation)?[-_.\d]", re.IGNORECASE)
_FILLER = "data|dataset|set|split|images?|imgs?|files|folder|dir|of|part|shard"
_WORDS = SPLIT_NAMES | {"dev": "val", "eval": "val", "holdout": "test", "testmini": "test"}
_SPLIT_WORD = re.compile(rf"({'|'.join(_WORDS)})(?:{_FILLER})?")
_UNLABELLED = re.compile(r"pred|predict|predictions?|unlabell?ed")


def name_words(name: str) -> list[str]:
    """In lower case, without numbers and hashes: "seg" and "train" for SegTrain_2017."""
    name = re.sub(r"(?<![^\W_])(?=[a-f]*\d)[0-9a-f]{8,}(?![^\W_])", " ", name)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split that a name holds as a word, and the other words that say anything."""
    found, rest = set(), []
    for word in name_words(name):
        if match := _SPLIT_WORD.fullmatch(word):
            found.add(_WORDS[match[1]])
        elif not re.fullmatch(_FILLER, word):
            rest.append(word)
    return found.pop() if len(found) == 1 else None, tuple(rest)


def split_in(name: str) -> str | None:
    """The one split that is a word of a name, as in seg_train, TestSet or val2017."""
    return _parse(name)[0]


def named_splits(names: Collection[str], lenient: bool = False) -> dict[str, str]:
    """For those of some sibling folders' or files' names that are splits, the split of each.

    A word within a name counts only where the siblings form splits: seg_train beside seg_test,
    but not bullet_train beside car or test_tube. With `lenient`, every such word counts
    once any does, or if all the names have one.
    """
    parsed = {name: _parse(name) for name in names}
    worded = {name: split for name, (split, _) in parsed.items() if split}
    rests = {rest for split, rest in parsed.values() if split == "train"}
    partners = {rest for split, rest in parsed.values() if split in ("val", "test")}
    for _, rest in parsed.values():
        if (known := tuple(w for w in rest if not _UNLABELLED.fullmatch(w))) != rest:
            partners.add(known)
    sure = {
        name: split
        for name, split in worded.items()
        if parsed[name][1] in rests & partners
        or (not parsed[name][1] and SPLIT_NAMES.keys() & set(name_words(name)))
    }
    return worded if lenient and (sure or len(worded) == len(names)) else sure


def find_splits(
    root: Path,
    is_content: Callable[[Path], bool] = lambda folder: False,
    *,
    beside: Collection[str] = (),
    exact: bool = False,
    need_train: bool = False,
) -> dict[str, Path]:
    """The split folders under `root`, or else itself as "train".

    Among other folders, one named train may be a class or an object, which `is_content` tells.
    Folders named in `beside` are expected there. With `exact`, valid/ or Train/ is no split.
    With `need_train`, val and test folders are splits only beside a train folder.
    """
    if not root.is_dir():
        raise InputError(f"There is no folder at {root}. Check the path.")
    names = children(root)[0]
    splits = {n: SPLIT_NAMES.get(n.lower()) for n in names if n in SPLITS or not exact}
    if data_rules() > 1:
        worded = named_splits([name for name in names if name not in beside])
        # A folder that is named plainly wins: train/ over train_2/ or train_old/.
        splits |= {name: split for name, split in worded.items() if split not in splits.values()}
    found = [(split, root / name) for split in SPLITS for name in splits if splits[name] == split]
    places, others = dict(found), [name for name in names if not splits.get(name)]
    if not found or (need_train and "train" not in places):
        return {"train": root}
    if others and not {"train", "val"} <= places.keys() and is_content(found[0][1]):
        return {"train": root}
    for split, folder in found:
        if places[split] != folder:
            raise InputError(
                f"{root} has two {split} folders, {folder.name} and {places[split].name}. "
                "Name the splits with task.data.train, val and test, or move one of them away."
            )
    for name in others:
        if name not in beside:
            log.warning(f"Left out {root / name}, which is not a train, val or test folder.")
    return places


def split_files(files: Iterable[File]) -> dict[str, list[File]]:
    """Files by the split that their names hold, as in imagenet-val-0001.tar or train.csv.

    Files of no split are not in the result.
    """
    stems = {file: re.sub(r"(\.[A-Za-z]\w*)?(\.gz)?$", "", file.name, count=1) for file in files}
    named = named_splits(set(stems.values()), lenient=True)
    splits: dict[str, list[File]] = {}
    for file, stem in stems.items():
        split = named.get(stem)
        if data_rules() < 2:
            split = match[1].lower() if (match := _IN_SHARD_NAME.search(file.name)) else None
        if split:
            splits.setdefault(split, []).append(file)
    return splits


def choose_split(found: Mapping[str, T], split: str, location: object) -> T:
    """That split of the data that a key such as task.data.val names, or its only one."""
    if split not in found and len(found) != 1:
        raise InputError(f"{location} has no {split} split. Point task.data.{split} at one.")
    return found[split] if split in found else next(iter(found.values()))


def given_splits(
    data: DataConfig | FilesConfig,
    only: Collection[str],
    read: Callable[[str, str], Mapping[str, T]],
) -> dict[str, T]:
    """What `data.val` and `data.test` name. `read` takes a location and the wanted split."""
    given = {}
    for split, location in (("val", data.val), ("test", data.test)):
        if location and split in only:
            found = read(location, split)
            if _is_whole_set(data) and split not in found and "test" in found:
                log.info(f"{unsigned(location)} has no {split} split, so its test split is scored.")
                given[split] = found["test"]
            else:
                given[split] = choose_split(found, split, location)
    return given


def split_of_table(data: DataConfig | FilesConfig, named_as: str) -> str:
    """The split that a lone table is read as. Only a training table is divided by its folders."""
    return "train" if _is_whole_set(data) else named_as


def _is_whole_set(data: DataConfig | FilesConfig) -> bool:
    """Whether `data.val` is the DATA of `eval`, which may have splits of its own."""
    return data.train == NO_DATA


def hold_out(labels: np.ndarray, digests: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of each class's distinct images, those with the lowest digests.

    Copies of an image stay together. Each class keeps an image, and gives one if it has two.
    """
    image, eligible, counts = distinct_images(labels, digests)
    quotas = np.minimum(np.maximum(np.rint(counts * fraction), 1), counts - 1)
    starts = np.cumsum(counts) - counts
    chosen = eligible[np.arange(len(eligible)) < np.repeat(starts + quotas, counts)]
    return np.isin(image, chosen)


def distinct_images(labels: np.ndarray, digests: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each sample's image, the images that may be held out, and how many of those each class has.

    The images are in the order of their classes, and then of their digests.
    """
    _, first, image = np.unique(digests, return_index=True, return_inverse=True)
    image_labels = labels[first]
    # An image filed under two classes has no right answer to be scored against.
    disputed = image[labels != image_labels[image]]
    eligible = np.delete(np.arange(len(first)), disputed)
    eligible = eligible[np.argsort(image_labels[eligible], kind="stable")]
    return image, eligible, np.unique(image_labels[eligible], return_counts=True)[1]


def require_same_split(held_out: str | None, stored: str | None) -> None:
    """To score trained weights on a split that was made here, it must be the run's own.

    Both are fingerprints. `held_out` is None if the validation data came as such.
    """
    if held_out not in (None, stored):
        raise InputError(
            "task.data.train is not the data that the run split, so a new split could score "
            "samples that it trained on. Name held-out data with task.data.val."
        )


def warn_of_split_lists(root: Path) -> None:
    """For data that was read without splits, although files such as meta/test.txt may give some."""
    folders, files = children(root)
    if named_splits(folders):
        return
    files += [f"{folder}/{name}" for folder in folders for name in children(root / folder)[1]]
    lists = [name for name in files if name.lower().endswith((".txt", ".json", ".csv", ".mat"))]
    if lists := [name for name in lists if {"val", "test", "split"} & _split_words(name)]:
        log.warning(
            f"These files in {root} may list splits, and are not read, so their test images are "
            f"trained on. To keep those apart, put them in a folder named test:{listing(lists)}"
        )


def _split_words(path: str) -> set[str]:
    return {SPLIT_NAMES.get(word, word) for word in name_words(Path(path).stem)}


def warn_of_unused(names: Iterable[str]) -> None:
    if unused := sorted(names):
        log.warning(f"These belong to no split, and are left out:{listing(unused)}")
