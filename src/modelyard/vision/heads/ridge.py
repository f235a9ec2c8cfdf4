"""Ridge regression, linear or with a Gaussian kernel, for all folds from one pass over the data."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from modelyard.vision.heads.rich import gaussian
from modelyard.vision.heads.targets import Targets
from modelyard.vision.probe import statistics

MAX_CENTRES = 3000
_ROWS_AT_ONCE = 512
_JITTER = 3e-3
"""Added to the centres' kernel matrix, which duplicate images would make singular."""


class Ridge:
    """Holds each fold's normal equations, so that another penalty or fold costs only a solve.

    A kernel's basis is Nystrom's, on the centres. With every row a centre, that is plain kernel
    ridge regression. A linear model takes this way too if it has fewer rows than features.
    """

    def __init__(
        self,
        features: Tensor,
        targets: Targets,
        folds: Tensor,
        kernel: bool,
        check_signals: Callable[[], None],
    ) -> None:
        self.features, self.targets, self.folds, self.kernel = features, targets, folds, kernel
        self._check_signals = check_signals
        (count, width), rows = features.shape, torch.arange(len(features))
        self._mean, self._std = statistics(features)
        self._centres = None
        if kernel or count < min(width, MAX_CENTRES):
            chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))
            self._centres = self._standardised(chosen[:MAX_CENTRES])
            self._root = _cholesky(self._similarities(self._centres), _JITTER)
        self._size = 1 + (width if self._centres is None else len(self._centres))
        self._equations = {
            fold: self._normal_equations(rows[folds == fold]) for fold in folds.unique().tolist()
        }
        self._sums = self._normal_equations(rows[:0])

    def _parts(self, rows: Tensor) -> Iterator[Tensor]:
        for part in rows.split(_ROWS_AT_ONCE) if len(rows) else ():
            self._check_signals()
            yield part

    def _standardised(self, rows: Tensor) -> Tensor:
        return self.features[rows].sub_(self._mean).div_(self._std)

    def _similarities(self, rows: Tensor) -> Tensor:
        assert self._centres is not None
        if self.kernel:
            return gaussian(rows, self._centres)
        return rows @ self._centres.T / rows.shape[1]

    def basis(self, rows: Tensor) -> Tensor:
        """The inputs of the regression, for some rows. The last is 1, for the intercept."""
        basis, start = torch.ones(len(rows), self._size), 0
        for part in self._parts(rows):
            values = self._standardised(part)
            if self._centres is None:
                values /= values.shape[1] ** 0.5
            else:
                values = self._similarities(values)
                values = torch.linalg.solve_triangular(self._root.T, values, upper=True, left=False)
            basis[start : (start := start + len(part)), :-1] = values
        return basis

    def _normal_equations(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        size = self._size
        gram, moments = torch.zeros(size, size), torch.zeros(size, len(self.targets.names))
        for part in self._parts(rows):
            basis = self.basis(part)
            gram.addmm_(basis.T, basis)
            moments.addmm_(basis.T, self.targets.dense(part))
        return gram, moments

    def _solve(self, penalty: float, without: int | None = None) -> Tensor:
        self._check_signals()
        gram, moments = (each.zero_() for each in self._sums)
        for fold, equations in self._equations.items():
            if fold != without:
                gram += equations[0]
                moments += equations[1]
        root = _cholesky(gram, penalty)
        half = torch.linalg.solve_triangular(root, moments, upper=False)
        return torch.linalg.solve_triangular(root.T, half, upper=True)

    def out_of_fold(
        self, penalty: float, rows: Tensor, basis: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Places in `rows`, with their scores by the model that was fitted without their fold.

        `basis` is that of `rows`, if the caller has it.
        """
        for fold in self._equations:
            coefficients = self._solve(penalty, without=fold)
            for places in self._parts((self.folds[rows] == fold).nonzero()[:, 0]):
                inputs = self.basis(rows[places]) if basis is None else basis[places]
                yield places, inputs @ coefficients

    def leave_out(self, rows: Tensor) -> None:
        for fold, (gram, moments) in self._equations.items():
            for part in self._parts(rows[self.folds[rows] == fold]):
                basis = self.basis(part)
                gram.addmm_(basis.T, basis, alpha=-1)
                moments.addmm_(basis.T, self.targets.dense(part), alpha=-1)

    def head(self, penalty: float) -> dict[str, Tensor]:
        """Fitted to all folds: the tensors of a RichHead, or of a Linear if there is no kernel."""
        solved, width = self._solve(penalty), self.features.shape[1]
        weight, bias = solved[:-1], solved[-1]
        if self._centres is None:
            weight = weight.T / width**0.5
        else:
            weight = torch.linalg.solve_triangular(self._root.T, weight, upper=True).T
            if self.kernel:
                inputs = {"mean": self._mean, "std": self._std, "centres": self._centres}
                return inputs | {"weight": weight, "bias": bias}
            weight = weight @ self._centres / width
        weight = weight / self._std
        return {"weight": weight, "bias": bias - weight @ self._mean}


def _cholesky(matrix: Tensor, added: float) -> Tensor:
    """The lower factor of a symmetric matrix plus `added` on its diagonal, in that one's memory."""
    matrix.diagonal().add_(added)
    return torch.linalg.cholesky(matrix.T, out=matrix.T)  # LAPACK's layout is the transpose
