"""Finds wrong labels, near-duplicates and outliers, from frozen features and thumbnails."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelyard.data.dataset.image_set import ImageSet
from modelyard.data.threads import thread_pool
from modelyard.errors import SampleError
from modelyard.tasks.image.trust import copies
from modelyard.vision.heads.folds import nearest

ISSUES = {"label": "suspect label", "duplicate": "near-duplicate", "outlier": "outlier"}

_MARGIN = 0.5
"""A label is suspect if another class's probability exceeds its own by so much."""
_NEIGHBOURS = 10
"""An outlier is far from this many, so that a few of a kind do not vouch for each other."""
_FENCE = 1.5
"""Tukey's: in interquartile ranges above the third quartile."""
_AT_ONCE = 256


class Finding(NamedTuple):
    """A row of audit.csv."""

    issue: str
    split: str
    path: str
    label: str
    suggestion: str
    other: str
    score: float


@dataclass(frozen=True)
class Examined:
    """One split's readable images."""

    images: ImageSet
    pooled: Tensor
    predictions: Tensor | None
    """As `Classes.predictions` gives them, by a head that did not learn these images."""


def audit(
    sets: Mapping[str, Examined], classes: Sequence[str], check_signals: Callable[[], None]
) -> list[Finding]:
    """Most suspect first within each issue. `sets` are in the order train, val, test."""
    places = [(split, index) for split, each in sets.items() for index in range(len(each.images))]
    labels = np.concatenate([each.images.labels for each in sets.values()])
    pooled = torch.cat([each.pooled for each in sets.values()])

    def name(row: int) -> str:
        split, index = places[row]
        return sets[split].images.name(index)

    def finding(issue: str, row: int, score: float, guess: str = "", other: str = "") -> Finding:
        label = classes[labels[row]]
        return Finding(issue, places[row][0], name(row), label, guess, other, round(score, 6))

    wrong = _wrong_labels([each.predictions for each in sets.values()])
    found = [finding("label", row, score, guess=classes[guess]) for row, guess, score in wrong]
    similarities, others = nearest(
        pooled, torch.arange(len(pooled)), min(_NEIGHBOURS, len(pooled) - 1)
    )
    images = [each.images for each in sets.values()]
    pairs = [*_alike(images, others[:, 0], check_signals), *_identical(images)]
    doubts, splits = {row: score for row, _, score in wrong}, list(sets)

    def claim(row: int) -> tuple[int, float, int]:
        """Excluding the copies should keep held-out images, and then the likelier label."""
        return -splits.index(places[row][0]), doubts.get(row, 0), row

    for row, twin, score in _copies(pairs, claim):
        crosses = places[row][0] != places[twin][0] or labels[row] != labels[twin]
        other = f"{places[twin][0]}/{name(twin)}"
        found.append(finding("duplicate", row, score + 1 if crosses else score, other=other))
    found += [finding("outlier", *each) for each in _outliers(1 - similarities.mean(1))]
    return sorted(found, key=lambda each: (list(ISSUES).index(each.issue), -each.score))


def _wrong_labels(predictions: Sequence[Tensor | None]) -> list[tuple[int, int, float]]:
    """Rows with the class to suggest, and the probability of any class but the label."""
    if not (known := [each for each in predictions if each is not None]):
        return []
    given, highest, guesses = torch.cat(known).T
    rows = (highest - given > _MARGIN).nonzero()[:, 0]
    # The label's own probability ranks flips better than the margin does.
    rows = rows[given[rows].argsort(stable=True)].tolist()
    return [(row, int(guesses[row]), 1 - float(given[row])) for row in rows]


def _outliers(distances: Tensor) -> list[tuple[int, float]]:
    first, third = np.quantile(distances.numpy(), [0.25, 0.75])
    spread = max(third - first, third / 3, 0.01)  # Uniform data has no outliers by a hair.
    rows = (distances > third + _FENCE * spread).nonzero()[:, 0]
    return [(row, float(distances[row])) for row in rows.tolist()]


def _copies(
    pairs: Sequence[tuple[int, int, float]], claim: Callable[[int], Any]
) -> Iterator[tuple[int, int, float]]:
    """Each copy, the image that is to stay, and how alike the copy is to its best match.

    Of the images that pairs connect, the first by `claim` stays.
    """
    matches: dict[int, dict[int, float]] = defaultdict(dict)
    for a, b, score in pairs:
        matches[a][b] = matches[b][a] = score
    seen = set[int]()
    for keeper in sorted(matches, key=claim):
        reached = [] if keeper in seen else [keeper]
        seen.add(keeper)
        while reached:
            for row in sorted(matches[reached.pop()].keys() - seen):
                seen.add(row)
                reached.append(row)
                yield row, keeper, max(matches[row].values())


def _alike(
    sets: Sequence[ImageSet], neighbours: Tensor, check_signals: Callable[[], None]
) -> Iterator[tuple[int, int, float]]:
    """Compare each image's pixels with those of its nearest by features, and by outline."""
    places = [(images, index) for images in sets for index in range(len(images))]
    thumbnails = torch.empty(len(places), copies.SIDE, copies.SIDE, dtype=torch.half)
    with thread_pool() as pool:
        for start in range(0, len(places), _AT_ONCE):
            check_signals()
            part = slice(start, start + _AT_ONCE)
            thumbnails[part] = torch.stack(list(pool.map(_thumbnail, places[part])))
    rows = torch.arange(len(places))
    candidates = torch.cat([neighbours, nearest(copies.outline(thumbnails), rows)[1][:, 0]])
    pairs = torch.stack([rows.repeat(2), candidates], 1).sort().values.unique(dim=0)
    for some in pairs.split(_AT_ONCE):
        check_signals()
        scores = copies.likeness(thumbnails[some[:, 0]], thumbnails[some[:, 1]]).tolist()
        for (a, b), score in zip(some.tolist(), scores, strict=True):
            if score >= copies.ALIKE:
                yield a, b, score


def _thumbnail(place: tuple[ImageSet, int]) -> Tensor:
    try:
        return copies.thumbnail(place[0].load(place[1]))
    except SampleError:  # damaged since it was encoded; a blank matches nothing
        return torch.zeros(copies.SIDE, copies.SIDE, dtype=torch.half)


def _identical(sets: Sequence[ImageSet]) -> Iterator[tuple[int, int, float]]:
    """Files with the same bytes, which may show too little for their pixels to tell."""
    first: dict[int, int] = {}
    start = 0
    for images in sets:
        for row, digest in enumerate(() if images.digests is None else images.digests, start):
            if first.setdefault(int(digest), row) != row:
                yield first[int(digest)], row, 1.0
        start += len(images)
