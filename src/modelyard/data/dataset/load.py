"""From a data config to checked train, val and test sets that share one class list."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from modelyard.config.signed import unsigned
from modelyard.console import log
from modelyard.data.cache import Cache
from modelyard.data.config import DataConfig
from modelyard.data.dataset.duplicates import Duplicate, find_duplicates
from modelyard.data.dataset.exclusions import Exclusions, find_exclusions
from modelyard.data.dataset.formats import check_declared, evaluation_sources, open_sources
from modelyard.data.dataset.image_set import ImageSet, digest_of
from modelyard.data.dataset.scan import scan
from modelyard.data.dataset.window import WindowFinder
from modelyard.data.folds import folds_of, folds_of_groups
from modelyard.data.groups import group_in, hold_out_groups, require_apart
from modelyard.data.sources.base import ListedSource, Source
from modelyard.data.sources.files import FileSource
from modelyard.data.sources.table.labels import spelling
from modelyard.data.splits import SPLITS, hold_out
from modelyard.data.validate import report_bad
from modelyard.errors import InputError, listing

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread evenly over 64 bits.


@dataclass(frozen=True)
class Splits:
    """The data of a run."""

    classes: tuple[str, ...]
    sets: dict[str, ImageSet]

    hold_out: ImageSet | None
    """The validation set with any excluded images, if it was held out of the training data here."""

    duplicates: Sequence[Duplicate] = ()

    @property
    def made(self) -> bool:
        return self.hold_out is not None

    def fingerprint(self) -> dict[str, dict[str, Any]]:
        """What tells changed data from the same data, wherever it is."""
        return {
            split: {"count": len(images), "digest": images.fingerprint(), "skipped": images.skipped}
            for split, images in self.sets.items()
        }

    def held_out(self) -> str | None:
        """The fingerprint of the validation set, if it was held out here."""
        return None if self.hold_out is None else self.hold_out.fingerprint()

    def records(self) -> Iterator[dict[str, str]]:
        """Which split each scanned sample is in."""
        for split, images in self.sets.items():
            for index, digest in enumerate(() if images.digests is None else images.digests):
                yield {
                    "split": split,
                    "name": images.name(index),
                    "label": self.classes[images.labels[index]],
                    "digest": f"{digest:016x}",
                } | ({} if images.groups is None else {"group": images.group(index)})


def open_splits(
    config: DataConfig,
    side: int | Callable[[int], int | None] | None,
    classes: Sequence[str] | None = None,
    only: Collection[str] = SPLITS,
    *,
    stratify: bool = True,
    private: bool = False,
    draft: bool = False,
    windows: WindowFinder | None = None,
) -> Splits:
    """Open and check the splits in `only`, with images reduced to a short side of `side`.

    With None, they keep their size. A function is given the number of training images. With
    `draft`, held-out JPEGs are decoded the quick way that training images are.

    `classes` is a trained model's list. With it, a given `val` or `test` needs no training data.
    """
    if classes is None:
        sources = open_sources(config)
        check_declared(sources, config)
        classes = _training_classes(sources["train"], config)
    else:
        sources = evaluation_sources(config, only, classes)
    return check_sources(
        sources,
        classes,
        config,
        side(len(sources["train"])) if callable(side) else side,
        only,
        stratify=stratify,
        private=private,
        draft=draft,
        windows=windows,
    )


def check_sources(
    sources: dict[str, Source],
    classes: Sequence[str],
    config: DataConfig,
    side: int | None,
    only: Collection[str] = SPLITS,
    *,
    stratify: bool = True,
    private: bool = False,
    draft: bool = False,
    windows: WindowFinder | None = None,
) -> Splits:
    """Scan the sources, and hold out validation data if they have none.

    Without `stratify`, labels are ignored. If `private`, each image is held out on its own.
    """
    # Other data than the run's own may be scored, and the rows were not written for that.
    is_own = "train" in only or not (config.val or config.test)
    excluded = find_exclusions(config.exclude, sources, strict=is_own)
    if private and config.exclude and "train" in only:
        log.warning("privacy does not cover how the images in task.data.exclude were chosen.")
    if config.fold:
        sources = _for_folds(sources, config, "train" in only, private)
    make = bool(config.fold or config.val_fraction) and config.val is None and "val" not in sources
    make = make and "train" in sources and ("train" in only or "val" in only)

    sources = {k: v for k, v in sources.items() if k in only or (make and k == "train")}
    cache, windows = Cache(), windows or WindowFinder()
    for split in filter(sources.__contains__, SPLITS):
        windows.fit(sources[split], split)
    sets = {
        split: ImageSet(
            source,
            side,
            cache,
            np.arange(len(source)),
            _renumber(source, classes, split),
            draft=draft or split == "train",
            window=windows.window,
            groups=_groups(source, config) if "train" in sources else None,
        )
        for split, source in sources.items()
    }
    require_apart({split: _group_names(excluded.kept(images)) for split, images in sets.items()})
    for split, images in sets.items():
        needed = isinstance(images.source, ListedSource) or (make and split == "train")
        if needed if config.scan == "auto" else config.scan:
            sets[split] = _readable(images, split, config.on_error, excluded)
    # In a private run, that would name images that are trained on.
    used = {split: each for split, images in sets.items() if len(each := excluded.kept(images))}
    duplicates = find_duplicates(used) if "train" in used and not private else []
    if make and not private and sets["train"].groups is None:
        _warn_of_augmented_copies(sets["train"])
    if make:
        sets |= _split(sets["train"], config, stratify, private, draft)
    # Images are left out only now, so that the others fall where they would have.
    kept = excluded.apply({s: sets[s] for s in SPLITS if s in sets and s in only})
    return Splits(tuple(classes), kept, sets.get("val") if make else None, duplicates)


def _for_folds(
    sources: dict[str, Source], config: DataConfig, training: bool, private: bool
) -> dict[str, Source]:
    """Without a validation split that was found beside the training data."""
    if private:
        raise InputError("privacy: one image could move another between folds. Remove data.fold.")
    if config.val and training:
        raise InputError(
            "task.data.fold validates on a part of the training data. Set task.data.val=null."
        )
    if config.val or "val" not in sources:
        return sources
    log.info("The folds divide the training split. The data's own val split is not used.")
    return {split: source for split, source in sources.items() if split != "val"}


def _group_names(images: ImageSet) -> list[str]:
    return [] if images.groups is None else [*map(images.group, range(len(images)))]


def _warn_of_augmented_copies(images: ImageSet) -> None:
    """Roboflow names each version of a photo as PHOTO.rf.HASH.jpg."""
    if isinstance(images.source, FileSource) and ".rf." in images.name(0):
        photos = {images.name(index).partition(".rf.")[0] for index in range(len(images))}
        if len(photos) < len(images):
            log.warning(
                "Augmented copies of a photo may fall on both sides of the split, which flatters "
                "the scores. To keep them together, set 'task.data.group_pattern=(.+)[.]rf[.]'."
            )


def _groups(source: Source, config: DataConfig) -> list[str] | None:
    if config.group_column:
        return source.cells(config.group_column)
    if pattern := config.group_pattern:
        return [group_in(source.name(index), pattern) for index in range(len(source))]
    return None


def _training_classes(source: Source, config: DataConfig) -> tuple[str, ...]:
    if len(source.classes) < 2:
        raise InputError(
            f"A classifier needs at least two classes, and {unsigned(config.train)} has "
            f"only {list(source.classes)}. Give the folder that holds the class folders, perhaps "
            "one level further in, or add a class. Boxes, such as YOLO's labels, are not read."
        )
    spellings = Counter(map(_plain, source.classes))
    if alike := [name for name in source.classes if spellings[_plain(name)] > 1]:
        log.warning(
            f"These are separate classes. If they are one, spell it one way:{listing(alike)}"
        )
    return source.classes


def _plain(name: str) -> str:
    """Without what typing and spreadsheets vary: case, width, spaces, a full stop, 2.0's end."""
    return re.sub(r"\s|\.0*$", "", unicodedata.normalize("NFKC", name).casefold())


def _renumber(source: Source, classes: Sequence[str], split: str) -> np.ndarray:
    number = {name: index for index, name in enumerate(classes)}
    spelled = Counter(map(spelling, classes))
    alike = {spelling(name): number[name] for name in classes if spelled[spelling(name)] == 1}
    for name in source.classes:
        if name not in number and spelling(name) in alike:
            number[name] = alike[spelling(name)]
            log.info(f"The {split} class {name!r} is read as {classes[number[name]]!r}.")
    present, first = np.unique(source.labels, return_index=True)
    if lines := [
        f"{source.classes[label]!r}, as in {source.location(index)}"
        for label, index in zip(present.tolist(), first.tolist(), strict=True)
        if source.classes[label] not in number
    ]:
        raise InputError(
            f"The {split} data has classes that training does not have. "
            f"Rename or remove them, or train with them:{listing(lines)}"
        )
    return np.array([number.get(name, -1) for name in source.classes], np.int32)[source.labels]


def _readable(images: ImageSet, split: str, on_error: str, excluded: Exclusions) -> ImageSet:
    source = images.source
    readable, problems = scan(images, f"checking {split} images")
    unwanted = excluded.holds(source, np.setdiff1d(images.rows, readable.rows))
    problems = list(compress(problems, ~unwanted))
    report_bad(problems, len(images), f"{split} images", on_error)
    for label in np.setdiff1d(source.labels, source.labels[readable.rows]):
        log.warning(f"The class {source.classes[label]!r} has no readable {split} image.")
    return readable


def _split(
    images: ImageSet, config: DataConfig, stratify: bool, private: bool, draft: bool
) -> dict[str, ImageSet]:
    digests, fraction = images.digests, config.val_fraction
    if digests is None and private:
        raise InputError(
            "privacy: each image is held out by its own digest, which needs task.data.scan. "
            "Turn that on, or give task.data.val."
        )
    if digests is None:
        log.warning("With task.data.scan off, duplicates may fall on both sides of the split.")
        digests = images.rows.astype(np.uint64) * _GOLDEN
    labels = images.labels if stratify else np.zeros_like(images.labels)
    groups = None
    if images.groups is not None:
        groups = np.array([digest_of(name.encode()) for name in _group_names(images)], np.uint64)
    if config.fold:
        held = _fold(labels, groups, digests, *config.fold)
    elif private:  # Under a quota, adding one image could move another to the other split.
        held = (digests if groups is None else groups) / 2.0**64 < fraction
    elif groups is None:
        held = hold_out(labels, digests, fraction)
    else:
        held = hold_out_groups(labels, groups, digests, fraction)
    if groups is not None and (held.all() or not held.any()):
        raise InputError(
            f"None of the {len(np.unique(groups)):,} groups can be held out, since training needs "
            "images of every class. Check the groups, give task.data.val, or set val_fraction=0."
        )
    if not held.any() or held.all():
        log.warning("There are too few images to hold any out. Going on without validation.")
        return {}
    whole = ""
    if groups is not None:
        whole = f": {len(np.unique(groups[held])):,} of {len(np.unique(groups)):,} groups"
    log.info(f"Held out {held.sum():,} of {len(images):,} images for validation{whole}.")
    val = replace(images.select(held), draft=draft)
    return {"train": images.select(~held, images.skipped), "val": val}


def _fold(
    labels: np.ndarray, groups: np.ndarray | None, digests: np.ndarray, number: int, count: int
) -> np.ndarray:
    """A mask of one fold. All are refused if any would be empty."""
    most = min(count, len(labels))
    if groups is None:
        folds = folds_of(labels, digests, most)
    else:
        folds = folds_of_groups(labels, groups, digests, most)
    if (filled := np.count_nonzero(np.unique(folds))) < count:
        raise InputError(
            f"The training data fills only {filled:,} of {count:,} folds, since copies of an image "
            "and groups stay whole, and training needs every class. Ask for fewer folds."
        )
    return folds == number
