"""Chooses a head's features, form and penalty by cross-validation on the training set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modelyard.vision.heads import folds
from modelyard.vision.heads.ridge import Ridge
from modelyard.vision.heads.targets import Calibration, Classes, Targets
from modelyard.vision.heads.temperature import fit_temperature

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_LEAST_PENALTY_PER_ROW = 1e-6
"""Below this, the rounding of fp32 sums outweighs the penalty."""
_CLEAR_WIN = 1.65
"""In standard errors: a one-sided test at 95%."""
_SCORED_ROWS = 4096
"""Penalties and candidates are compared on at most so many rows, though fitted to all."""
_SMALL_CLASS = 10


@dataclass(frozen=True)
class Candidate:
    """A form of head, which reads the first `inputs` features."""

    inputs: int
    kernel: bool


@dataclass(frozen=True)
class Fitted:
    """A candidate at its best penalty."""

    candidate: Candidate
    penalty: float
    losses: Tensor
    """Out of fold, for the rows on which all candidates are compared."""
    tensors: dict[str, Tensor]
    predictions: Tensor
    """Out of fold, for all rows. `Targets.predictions` says what they hold."""
    left_out: Tensor
    """For each row, whether its label seemed wrong, and was not learnt."""
    temperature: float
    """What the head's outputs are divided by, and `predictions` are not.

    Those take surprising labels for noise, which finds wrong ones. But hard images are surprising
    too, so the head's probabilities are fitted to the labels as they are.
    """


class Search:
    """Fits candidates on the same folds. The first `pooled` features tell which rows are alike."""

    def __init__(
        self,
        features: Tensor,
        pooled: int,
        targets: Targets,
        groups: np.ndarray | None,
        check_signals: Callable[[], None],
    ) -> None:
        self._features, self._pooled, self._targets = features, features[:, :pooled], targets
        self._check_signals, strata = check_signals, targets.strata()
        clusters = folds.clusters(self._pooled, strata, groups)
        self.folds = folds.deal(clusters, strata)
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(1))
        self._scored = order[:_SCORED_ROWS]
        self._clusters = torch.from_numpy(clusters)[self._scored]

    def fit(self, candidate: Candidate) -> Fitted:
        features, targets = self._features[:, : candidate.inputs], self._targets
        ridge = Ridge(features, targets, self.folds, candidate.kernel, self._check_signals)
        penalty, calibration, scores = self._best_penalty(ridge)
        rows = torch.arange(len(features))
        width = targets.predictions(scores[:1], self._scored[:1]).shape[1]
        predictions = torch.empty(len(rows), width, dtype=torch.float64)
        whole = [(self._scored, scores)] if len(scores) == len(rows) else None
        for places, part in whole or ridge.out_of_fold(penalty, rows):
            outputs = part * calibration.scale + calibration.bias
            predictions[places] = targets.predictions(outputs, places).double()

        left_out = self._wrong_labels(predictions, calibration.noise)
        ridge.leave_out(rows[left_out])
        head = ridge.head(penalty)
        temperature = 1.0
        if isinstance(targets, Classes):
            logits = scores * calibration.scale + calibration.bias
            temperature = fit_temperature(logits, targets.values[self._scored])
        head["weight"] = head["weight"] * calibration.scale / temperature
        head["bias"] = (head["bias"] * calibration.scale + calibration.bias) / temperature
        losses = calibration.losses
        return Fitted(candidate, penalty, losses, head, predictions, left_out, temperature)

    def _best_penalty(self, ridge: Ridge) -> tuple[float, Calibration, Tensor]:
        """Walk from the usual penalty to the nearest minimum of the calibrated loss."""
        rows = self._scored
        basis = ridge.basis(rows)
        grid = [p for p in _PENALTIES if p >= _LEAST_PENALTY_PER_ROW * len(self._features)]

        def score(place: int) -> tuple[float, Calibration, Tensor]:
            scores = torch.empty(len(rows), len(self._targets.names))
            for places, part in ridge.out_of_fold(grid[place], rows, basis):
                scores[places] = part
            return grid[place], self._targets.calibrate(scores, rows), scores

        start = sum(penalty < (0.1 if ridge.kernel else 1) for penalty in grid)
        best = score(start)
        for onwards in (range(start - 1, -1, -1), range(start + 1, len(grid))):
            for place in onwards:
                if not (tried := score(place))[1].losses.mean() < best[1].losses.mean():
                    break
                best = tried
            if best[0] != grid[start]:
                break
        return best

    def _wrong_labels(self, predictions: Tensor, noise: float) -> Tensor:
        """Rows whose label is likelier to be noise than to be right.

        A small class, or a series of photos unlike the rest of its class, is also predicted badly
        out of fold. So those of small classes stay, and those whose nearest image agrees.
        """
        if not isinstance(self._targets, Classes):
            return torch.zeros(len(predictions), dtype=torch.bool)
        labels, classes = self._targets.values, len(self._targets.names)
        wrong = (1 - noise) * predictions[:, 0] < noise / classes
        wrong &= (predictions[:, 2] != labels) & (predictions[:, 1] > 0.5)
        wrong &= labels.bincount()[labels] >= _SMALL_CLASS
        if len(rows := wrong.nonzero()[:, 0]):
            wrong[rows] = labels[folds.nearest(self._pooled, rows)[1][:, 0]] != labels[rows]
        return wrong

    def choose(self, fitted: Sequence[Fitted]) -> Fitted:
        """The first, and so the plainest, that the best does not clearly beat."""
        best = min(fitted, key=lambda each: float(each.losses.mean()))

        def is_beaten(other: Fitted) -> bool:
            gains = other.losses - best.losses
            # The rows of a cluster are not independent, so its sum counts as one observation.
            sums = torch.bincount(self._clusters, gains - gains.mean())
            return bool(gains.sum() > _CLEAR_WIN * sums.norm())

        return next(each for each in fitted if not is_beaten(each))
