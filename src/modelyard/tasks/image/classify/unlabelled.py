"""Images that only a teacher labels. Held-out images are kept out of them."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from modelyard.config.signed import unsigned
from modelyard.console import log
from modelyard.data.cache import Cache
from modelyard.data.config import DataConfig
from modelyard.data.dataset.formats import open_sources
from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.dataset.load import Splits
from modelyard.data.dataset.scan import scan
from modelyard.data.dataset.window import WindowFinder
from modelyard.data.groups import group_in
from modelyard.data.media.images import find_images
from modelyard.data.sources.base import Source
from modelyard.data.sources.files import FileSource
from modelyard.data.sources.folder_roles import has_images
from modelyard.data.sources.locate import locate
from modelyard.data.validate import report_bad
from modelyard.errors import InputError, counted

UNLABELLED = "unlabelled"
"""The name of their stream, and of their split in data.csv."""


def open_unlabelled(
    location: str, data: DataConfig, splits: Splits, held_out: Collection[int]
) -> ImageSet:
    """Decoded as the training images are. `held_out` are the digests of images to leave out."""
    source, train = _source(location), splits.sets["train"]
    WindowFinder(train.window).fit(source, UNLABELLED)
    rows, labels = np.arange(len(source)), np.zeros_like(source.labels)
    images = ImageSet(source, train.side, Cache(), rows, labels, window=train.window)
    images, problems = scan(images, f"checking {UNLABELLED} images")
    report_bad(problems, len(source), f"{UNLABELLED} images", data.on_error)

    assert images.digests is not None
    held = np.isin(images.digests, np.fromiter(held_out, np.uint64))
    if data.group_pattern:
        held |= _in_held_out_groups(images, splits, data.group_pattern)
    if held.all():
        raise InputError(
            f"task.teacher.unlabelled: every image in {unsigned(location)} is held out for "
            "scoring. Give other images."
        )
    if count := int(held.sum()):
        log.info(f"Left out {counted(count, 'unlabelled image')} that the held-out data has too.")
    return images.select(~held, images.skipped)


def _source(location: str) -> Source:
    """Every image in a folder, at any depth; or the training split of any other data."""
    try:
        root = Path(locate(location))
        if root.is_dir() and has_images(root):
            names = (path.relative_to(root).as_posix() for path in find_images(root))
            return FileSource(root, ((name, "") for name in names))
        return open_sources(DataConfig(train=location))["train"]
    except InputError as error:
        raise InputError(
            "task.teacher.unlabelled takes a folder or a zip file of images, or data that "
            f"task.data could read.\n{error}"
        ) from error


def _in_held_out_groups(images: ImageSet, splits: Splits, pattern: str) -> np.ndarray:
    held = [each for split, each in splits.sets.items() if split != "train"]
    groups = {each.group(index) for each in held for index in range(len(each))}
    names = map(images.name, range(len(images)))
    return np.array([bool(re.search(pattern, n)) and group_in(n, pattern) in groups for n in names])
