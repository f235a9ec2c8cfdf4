"""Average precision and F1 of several labels for each sample."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from modelyard.metrics.metric import Metric


def average_precision(scores: Tensor, positive: Tensor) -> float:
    """The mean of the precision at each positive. Equal scores pass a threshold together."""
    _, rank, tied = torch.unique(-scores, return_inverse=True, return_counts=True)
    found = torch.bincount(rank[positive], minlength=len(tied)).double()
    return float(found @ (found.cumsum(0) / tied.cumsum(0)) / found.sum())


class Multilabel(Metric):
    """Holds every logit, since average precision depends on their order over the whole set."""

    def __init__(
        self, labels: Sequence[str], threshold: float, logits: Tensor, targets: Tensor
    ) -> None:
        self.labels, self.threshold = labels, threshold
        self.logits, self.targets = [logits.float().cpu()], [targets.bool().cpu()]

    def merge(self, other: Self) -> None:
        self.logits += other.logits
        self.targets += other.targets

    def values(self) -> dict[str, float]:
        """A label that no sample has gets no scores of its own, and stays out of `mean_ap`."""
        logits, targets = torch.cat(self.logits).double(), torch.cat(self.targets)
        if not targets.any():
            return {}
        chosen = logits.sigmoid() >= self.threshold
        hits, claims = 2 * (chosen & targets).sum(0).double(), chosen.sum(0) + targets.sum(0)
        present = [(i, label) for i, label in enumerate(self.labels) if targets[:, i].any()]
        precisions = {
            f"ap/{label}": average_precision(logits[:, i], targets[:, i]) for i, label in present
        }
        return {
            "mean_ap": sum(precisions.values()) / len(precisions),
            "f1": float(hits.sum() / claims.sum()),
            "exact_match": float((chosen == targets).all(1).double().mean()),
            "loss": float(functional.binary_cross_entropy_with_logits(logits, targets.double())),
            **precisions,
            **{f"f1/{label}": float(hits[i] / claims[i]) for i, label in present},
        }

    def details(self) -> dict[str, Any]:
        return {"positives": torch.cat(self.targets).sum(0).tolist()}
