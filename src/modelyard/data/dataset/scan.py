"""Decoding every image once before training, to find the bad ones and the duplicates."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from modelyard.data.cache import Cache
from modelyard.data.dataset.image_set import ImageSet, digest_of
from modelyard.data.ledger import original
from modelyard.data.media.images import DECODER
from modelyard.data.sources.files import FileSource
from modelyard.data.validate import check_each
from modelyard.errors import SampleError

_UNREAD = 0


def examine(images: ImageSet, index: int) -> None:
    """Set a sample's digest, and decode it."""
    assert images.digests is not None
    data = images.source.read(int(images.rows[index]))
    images.digests[index] = digest_of(data)
    images.load(index, data)


def scan(images: ImageSet, title: str) -> tuple[ImageSet, list[str]]:
    """The readable samples of a whole source, with digests, and a message for each other one."""
    key, verdicts = f"scan {DECODER} {images.source.stamp()}", Cache(index=True)
    digests = np.full(len(images), _UNREAD, np.uint64)
    damaged: dict[int, str] = {}
    if entry := verdicts.get(key):
        digests = np.frombuffer(entry, np.uint64, len(images))
        damaged = dict(json.loads(entry[digests.nbytes :]))
    images = replace(images, digests=digests)

    # A failure to read may be temporary, so it is never remembered: the next scan tries again.
    unread: dict[int, str] = {}
    if pending := np.flatnonzero(digests == _UNREAD).tolist():
        outcomes = check_each(pending, len(pending), partial(examine, images), title)
        for index, error in zip(pending, outcomes, strict=True):
            if error:
                (unread if digests[index] == _UNREAD else damaged)[index] = str(error)
    if len(pending) > len(unread):
        verdicts.put(key, digests.tobytes() + json.dumps(list(damaged.items())).encode())
    bad = damaged | unread

    def digest_now(index: int) -> int:
        if index in bad:
            raise SampleError(bad[index])
        return int(digests[index])

    for index in range(len(images)) if isinstance(images.source, FileSource) else ():
        with suppress(SampleError):
            digests[index] = original(images.location(index), partial(digest_now, index))
            bad.pop(index, None)
    keep = np.ones(len(images), bool)
    keep[list(bad)] = False
    readable = images.select(keep, skipped=len(bad))
    return readable, [bad[index] for index in sorted(bad)]
