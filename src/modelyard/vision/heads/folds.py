"""Folds for cross-validation that keep similar images together.

Photos often come in series. If a series is spread over the folds, a model that merely recognises
it scores well, and then fails on new photos.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from modelyard.data.groups import root_of

FOLDS = 5
_PAIRS_AT_ONCE = 2**24


def nearest(features: Tensor, rows: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
    """For some rows: the cosine similarities to the `count` most similar others, and those rows."""
    lengths, step = features.norm(dim=1).clamp_min(1e-12), max(1, _PAIRS_AT_ONCE // len(features))
    # All is allocated once: results kept between large buffers would fragment the heap.
    values, others = torch.empty(len(rows), count), rows.new_empty(len(rows), count)
    buffer = torch.empty(min(step, len(rows)), len(features))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        similarities = torch.mm(normalize(features[part]), features.T, out=buffer[: len(part)])
        similarities.div_(lengths)[torch.arange(len(part)), part] = -2
        found = similarities.max(1, keepdim=True) if count == 1 else similarities.topk(count)
        values[start : start + step], others[start : start + step] = found
    return values, others


def clusters(features: Tensor, strata: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """A number for each row, which it shares with its group and its nearest neighbour.

    The closest pairs are joined first, and never beyond one fold's share of a stratum, such as a
    class, so that the other folds can learn it.
    """
    groups = np.arange(len(strata)) if groups is None else _divisible(groups, strata)
    sizes = np.bincount(groups).tolist()
    parents: dict[int, int] = {}
    similarities, others = (each[:, 0] for each in nearest(features, torch.arange(len(features))))
    limits = np.bincount(strata)[strata] // FOLDS
    for row in similarities.argsort(descending=True, stable=True).tolist():
        a, b = (root_of(int(groups[each]), parents) for each in (row, int(others[row])))
        if a != b and sizes[a] + sizes[b] <= limits[row]:
            parents[b], sizes[a] = a, sizes[a] + sizes[b]
    roots = [root_of(group, parents) for group in groups.tolist()]
    return np.unique(roots, return_inverse=True)[1]


def _divisible(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """A stratum that lies in one group could never be predicted, so its rows go ungrouped."""
    spread = np.bincount(np.unique([strata, groups], axis=1)[0])
    return np.where(spread[strata] > 1, groups, groups.max() + 1 + np.arange(len(groups)))


def deal(clusters: np.ndarray, strata: np.ndarray) -> Tensor:
    """Each row's fold. The largest cluster goes first, to the fold that has least of its strata."""
    members = np.split(np.argsort(clusters, kind="stable"), np.bincount(clusters).cumsum()[:-1])
    held, folds = np.zeros((FOLDS, strata.max() + 1)), np.zeros_like(clusters)
    totals = np.zeros(FOLDS)
    for rows in sorted(members, key=len, reverse=True):
        folds[rows] = fold = np.lexsort((totals, held[:, strata[rows]].sum(1)))[0]
        np.add.at(held[fold], strata[rows], 1)
        totals[fold] += len(rows)
    return torch.from_numpy(folds)
