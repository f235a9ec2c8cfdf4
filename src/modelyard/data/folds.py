"""Folds for cross-validation, under the rules of the hold-out.

Each function gives every sample its fold, from 1. A sample of fold 0 is always trained on.
"""

import numpy as np

from modelyard.data.groups import join_groups
from modelyard.data.splits import distinct_images


def folds_of(labels: np.ndarray, digests: np.ndarray, count: int) -> np.ndarray:
    """Each class is shared out evenly, in the order of its digests. Copies stay together."""
    image, eligible, sizes = distinct_images(labels, digests)
    # Dealing in turn evens out the folds. Sorting then makes each fold a run of digests, so that
    # routines whose images overlap mostly agree on them.
    dealt = np.arange(len(eligible)) % count + 1
    dealt = dealt[np.lexsort((dealt, np.repeat(np.arange(len(sizes)), sizes)))]
    folds = np.zeros(len(labels), int)
    folds[eligible] = np.where(np.repeat(sizes, sizes) > 1, dealt, 0)
    return folds[image]


def folds_of_groups(
    labels: np.ndarray, groups: np.ndarray, digests: np.ndarray, count: int
) -> np.ndarray:
    """Whole groups, the largest first, each go to the fold that has least of their classes."""
    _, group, lengths = np.unique(
        join_groups(groups, digests), return_inverse=True, return_counts=True
    )
    members = np.split(labels[np.argsort(group, kind="stable")], np.cumsum(lengths)[:-1])
    sizes = np.bincount(labels)
    held, totals = np.zeros((count, len(sizes)), int), np.zeros(count, int)
    folds = np.zeros(len(members), int)
    for each in np.argsort(-lengths, kind="stable"):
        classes, counts = np.unique(members[each], return_counts=True)
        load = (held[:, classes] * counts / sizes[classes] ** 2).sum(1)
        leaves_some = (held[:, classes] + counts < sizes[classes]).all(1)
        for fold in [fold for fold in np.lexsort((totals, load)) if leaves_some[fold]][:1]:
            held[fold, classes] += counts
            totals[fold] += lengths[each]
            folds[each] = fold + 1
    return folds[group]
