"""What a head predicts, and how ridge regression's scores become logits for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_USUAL_LOG_SCALE, _USUAL_LOG_ODDS_OF_NOISE = 2.0, -4.0


@dataclass(frozen=True)
class Calibration:
    """A head's outputs are its scores times `scale`, plus `bias`."""

    scale: float
    bias: Tensor
    losses: Tensor
    """For each sample that it was fitted to."""
    noise: float = 0
    """The estimated share of labels that are as if drawn at random."""


class Targets(ABC):
    """The training set's targets, with a row for each image, and the names of the outputs."""

    def __init__(self, values: Tensor, names: Sequence[str]) -> None:
        self.values, self.names = values, names

    def dense(self, rows: Tensor) -> Tensor:
        """What ridge regression is fitted to."""
        return self.values[rows].float()

    def strata(self) -> np.ndarray:
        """What each fold should have its share of."""
        return np.zeros(len(self.values), int)

    @abstractmethod
    def calibrate(self, scores: Tensor, rows: Tensor) -> Calibration:
        """Fit to the out-of-fold scores of some rows."""

    @abstractmethod
    def predictions(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """What is kept of some rows' out-of-fold outputs."""

    def record(self, row: int, prediction: list[float]) -> dict[str, str | float]:
        """One of `predictions`, for a table."""
        return {f"predicted {name}": x for name, x in zip(self.names, prediction, strict=True)}


class Numbers(Targets):
    """Regression targets, standardised. `mean` and `scale` lead back to their own units."""

    def __init__(
        self, values: Tensor, names: Sequence[str], mean: Sequence[float], scale: Sequence[float]
    ) -> None:
        super().__init__(values, names)
        self._mean, self._scale = torch.tensor([mean, scale], dtype=torch.float64)

    def calibrate(self, scores: Tensor, rows: Tensor) -> Calibration:
        losses = (scores - self.values[rows]).square().mean(1)
        return Calibration(1, torch.zeros(len(self.names)), losses)

    def predictions(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return outputs * self._scale + self._mean


class Labels(Targets):
    """Several labels for each image, as flags."""

    def calibrate(self, scores: Tensor, rows: Tensor) -> Calibration:
        flags, centred = self.dense(rows), scores - 0.5

        def losses(logits: Tensor, _noise: Tensor) -> Tensor:
            entropy = functional.binary_cross_entropy_with_logits
            return entropy(logits, flags, reduction="none").sum(1)

        found = _fit(centred, losses)
        return Calibration(found.scale, found.bias - found.scale / 2, found.losses / flags.shape[1])

    def predictions(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return outputs.sigmoid()


class Classes(Targets):
    """One class for each image, by its number."""

    def dense(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows), len(self.names)).scatter_(1, self.values[rows, None], 1)

    def strata(self) -> np.ndarray:
        return self.values.numpy()

    def calibrate(self, scores: Tensor, rows: Tensor) -> Calibration:
        """Some labels are taken to be random, so that wrong ones do not flatten the rest."""
        labels = self.values[rows]

        def losses(logits: Tensor, noise: Tensor) -> Tensor:
            likelihood = (-functional.cross_entropy(logits, labels, reduction="none")).exp()
            return -((1 - noise) * likelihood + noise / len(self.names)).log()

        # Squared errors slight rare classes, which one number corrects. A bias for each class
        # would also fit the accidents of the folds.
        sizes = self.values.bincount(minlength=len(self.names)).clamp_min(1).log()
        return _fit(scores, losses, sizes - sizes.mean())

    def predictions(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """The given label's probability, the highest probability, and the class that has it."""
        probabilities = outputs.softmax(1)
        given = probabilities.gather(1, self.values[rows, None])[:, 0]
        return torch.stack([given, *probabilities.max(1)], 1)

    def record(self, row: int, prediction: list[float]) -> dict[str, str | float]:
        given, highest, predicted = prediction
        return {
            "label": self.names[int(self.values[row])],
            "label_probability": given,
            "prediction": self.names[int(predicted)],
            "probability": highest,
        }


@torch.enable_grad()
def _fit(
    scores: Tensor, losses: Callable[[Tensor, Tensor], Tensor], shape: Tensor | None = None
) -> Calibration:
    """Minimise the losses of the logits and the noise, with priors for sets that are tiny.

    The bias is a multiple of `shape`, or else each output has its own.
    """
    sizes = 2, scores.shape[1] if shape is None else 1
    shared, bias = (torch.zeros(n, requires_grad=True) for n in sizes)
    shape = torch.ones(()) if shape is None else shape
    lbfgs = torch.optim.LBFGS(
        [shared, bias], max_iter=30, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def current() -> tuple[Tensor, Tensor, Tensor]:
        scale = (_USUAL_LOG_SCALE + shared[0].clamp(-8, 8)).exp()
        noise = (_USUAL_LOG_ODDS_OF_NOISE + 3 * shared[1].clamp(-4, 4)).sigmoid()
        return scale, noise, losses(scores * scale + bias * shape, noise)

    def objective() -> Tensor:
        lbfgs.zero_grad()
        total = (current()[2].sum() + (shared.square().sum() + bias.square().sum()) / 2) / len(
            scores
        )
        total.backward()
        return total.detach()

    lbfgs.step(objective)
    with torch.no_grad():
        scale, noise, each = current()
    return Calibration(float(scale), bias.detach() * shape, each, float(noise))
