"""Class-averaged scores with their 95% intervals.

Each interval is Wilson's, for as many independent trials as would give the score its variance
(Korn and Graubard's method). It stays within 0 and 1, and has a width even at a perfect score.
"""

import math
from collections.abc import Mapping

import numpy as np

Confusion = Mapping[tuple[int, int], int]
"""The count of each (label, guess) that occurs."""
Estimate = tuple[float, float, float]
"""A score, and the two ends of its interval."""

_Z = 1.959963984540054


def wilson(share: float, trials: float) -> Estimate:
    pull = _Z**2 / trials
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side) / (1 + pull) for side in (-reach, reach))
    return share, max(0.0, min(low, share)), min(1.0, max(high, share))


def balanced_accuracy(confusion: Confusion) -> Estimate:
    """The mean recall of the classes that occur."""
    labels, guesses, counts = _cells(confusion)
    sizes, hits = np.bincount(labels, counts), np.bincount(labels, counts * (labels == guesses))
    hits, sizes = hits[sizes > 0], sizes[sizes > 0]
    recalls = hits / sizes
    variance = (recalls * (1 - recalls) / sizes).sum() / len(sizes) ** 2
    score = float(recalls.mean())
    return wilson(score, min(_trials(score, variance, sizes), _worth(sizes)))


def macro_f1(confusion: Confusion) -> Estimate:
    """The mean F1 of the classes that occur or are predicted, with the delta method's variance."""
    labels, guesses, counts = _cells(confusion)
    width, right = max(labels.max(), guesses.max()) + 1, labels == guesses
    sizes = np.bincount(labels, counts, width)
    claims = sizes + np.bincount(guesses, counts, width)
    classes, claims = np.count_nonzero(claims), claims.clip(min=1)
    each = 2 * np.bincount(labels, counts * right, width) / claims
    slopes = (2 * right - each[labels]) / claims[labels] - each[guesses] / claims[guesses]
    score, variance = float(each.sum() / classes), counts @ slopes**2 / classes**2
    return wilson(score, min(_trials(score, variance, sizes), _worth(sizes)))


def auc(probabilities: np.ndarray, labels: np.ndarray) -> Estimate:
    """The mean area under the ROC curve of each class that occurs against the rest.

    The variance is DeLong's.
    """
    sizes, areas, influence = np.bincount(labels), [], np.zeros(len(labels))
    for label in np.flatnonzero(sizes):
        scores, own = probabilities[:, label], labels == label
        beaten, beating = _below(scores[own], scores[~own]), 1 - _below(scores[~own], scores[own])
        areas.append(area := beaten.mean())
        influence[own] += (beaten - area) / len(beaten)
        influence[~own] += (beating - area) / len(beating)
    score = float(np.mean(areas))
    return wilson(score, _trials(score, np.square(influence / len(areas)).sum(), sizes))


def _below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others that are lower. A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / (2 * len(others))


def _cells(confusion: Confusion) -> np.ndarray:
    return np.array([(*cell, count) for cell, count in sorted(confusion.items())]).T


def _trials(score: float, variance: float, sizes: np.ndarray) -> float:
    spread = score * (1 - score)
    return float(spread / variance) if min(spread, variance) > 1e-20 else _worth(sizes)


def _worth(sizes: np.ndarray) -> float:
    """How many samples a mean over classes of these sizes is worth. Small classes lower it."""
    sizes = sizes[sizes > 0]
    return float(len(sizes) ** 2 / (1 / sizes).sum())
