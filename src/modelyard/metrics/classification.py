"""A classifier's scores, its confusion matrix and its most confident mistakes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from modelyard.metrics import intervals
from modelyard.metrics.metric import Means, Metric

MISTAKES = 24
_BINS = 15
_MOST_CLASSES_FOR_AUC = 200
"""AUC needs every probability of every sample, which with more classes takes gigabytes."""


class Classification(Metric):
    """Single-label classification metrics, with per-class precision and recall."""

    def __init__(self, classes: Sequence[str], logits: Tensor, labels: Tensor, ids: Tensor) -> None:
        self.classes = classes
        logits, labels = logits.cpu().double(), labels.cpu()
        probabilities = logits.softmax(1)
        confidence, guesses = probabilities.max(1)
        top5 = logits.topk(min(5, len(classes))).indices == labels[:, None]
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        sums = {"accuracy": (guesses == labels).sum(), "top5": top5.sum(), "loss": loss}
        self.means = Means({name: (total, len(labels)) for name, total in sums.items()})
        # Sparse, since a dense matrix of 20,000 classes would take gigabytes.
        self.confusion = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
        columns = (column.tolist() for column in (confidence, ids, labels, guesses))
        self.mistakes = [row for row in zip(*columns, strict=True) if row[2] != row[3]]
        # By bin of confidence: the count, the summed confidence and the number that are right.
        bins = (confidence.nan_to_num() * _BINS).ceil().clamp(1, _BINS).long().numpy() - 1
        weights = None, confidence.numpy(), (guesses == labels).numpy()
        self.bins = np.array([np.bincount(bins, each, _BINS) for each in weights], float)
        self.samples = []
        if len(classes) <= _MOST_CLASSES_FOR_AUC:
            self.samples.append((ids.cpu().numpy(), probabilities.numpy(), labels.numpy()))

    def merge(self, other: Self) -> None:
        self.means.merge(other.means)
        self.confusion.update(other.confusion)
        self.mistakes = sorted(self.mistakes + other.mistakes, reverse=True)[:MISTAKES]
        self.bins += other.bins
        self.samples += other.samples

    def values(self) -> dict[str, float]:
        """A class that is never predicted has no precision, and an absent one no recall."""
        actual: Counter[int] = Counter()
        guessed: Counter[int] = Counter()
        for (label, guess), count in self.confusion.items():
            actual[label] += count
            guessed[guess] += count
        values = self.means.values()
        if count := actual.total():
            estimates = {
                "accuracy": intervals.wilson(values["accuracy"], count),
                "balanced_accuracy": intervals.balanced_accuracy(self.confusion),
                "macro_f1": intervals.macro_f1(self.confusion),
            }
            if self.samples and len(actual) > 1:
                ids, probabilities, labels = map(np.concatenate, zip(*self.samples, strict=True))
                order = ids.argsort(kind="stable")  # so that the ranks do not change the rounding
                if np.isfinite(probabilities).all():
                    estimates["auc"] = intervals.auc(probabilities[order], labels[order])
            values |= {name: each[0] for name, each in estimates.items()}
            values["calibration_error"] = float(abs(self.bins[1] - self.bins[2]).sum() / count)
            for name, (_, low, high) in estimates.items():
                values |= {f"{name}_low": low, f"{name}_high": high}
        for metric, totals in (("precision", guessed), ("recall", actual)):
            for label, total in sorted(totals.items()):
                values[f"{metric}/{self.classes[label]}"] = self.confusion[label, label] / total
        return values

    def details(self) -> dict[str, Any]:
        """Cells are (label, guess, count); mistakes are (confidence, sample, label, guess).

        `reliability` has each bin's (count, mean confidence, accuracy).
        """
        return {
            "reliability": [
                [int(n), c / n, r / n] for n, c, r in self.bins.T.tolist() if n and c > 0
            ],
            "confusion": [[*cell, count] for cell, count in sorted(self.confusion.items())],
            "mistakes": [list(row) for row in sorted(self.mistakes, reverse=True)[:MISTAKES]],
        }
