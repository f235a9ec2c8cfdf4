"""Optuna's two decisions: which point comes next, and whether a trial is worth finishing.

The study is made again from the record for each trial. So sweep.json is the only state, and a
sweep that was interrupted decides as one that was not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modelyard.data.sampler import derive_seed
from modelyard.errors import import_extra
from modelyard.sweep.record import Curve, SweepRecord
from modelyard.sweep.space import Choices, Point, Range, Space, corners, grid_size

_RANDOM_TRIALS = 5
"""So many are drawn at random, before TPE has scores to learn from."""
_UNPRUNED_TRIALS, _UNPRUNED_PERCENT = 3, 30
_TPE_DRAWS, _RANDOM_DRAWS = 5, 1000


class Study:
    """The record's trials, as Optuna sees them. Scores are signed, so that higher is better."""

    def __init__(self, space: Space, seed: int) -> None:
        self.optuna = import_extra("optuna", "sweep", "modelyard sweep")
        self.space, self.seed = space, seed
        self.distributions = {key: self._distribution(axis) for key, axis in space.items()}

    def _distribution(self, axis: Choices | Range) -> Any:
        kinds = self.optuna.distributions
        if isinstance(axis, Choices):
            return kinds.CategoricalDistribution(axis.values)
        if axis.whole:
            return kinds.IntDistribution(int(axis.low), int(axis.high), log=axis.log)
        return kinds.FloatDistribution(axis.low, axis.high, log=axis.log)

    def next_point(self, record: SweepRecord, trials: int) -> Point | None:
        """An untried one, if any is found. A grid that will be covered goes in order."""
        tried, size = [each.point for each in record.trials], grid_size(self.space)
        if size is None or trials < size:
            for point in self._draws(record):
                if point not in tried:
                    return point
        return next((point for point in corners(self.space) if point not in tried), None)

    def _draws(self, record: SweepRecord) -> Iterator[Point]:
        # With one seed for all trials, each new sampler would repeat the first one's draws.
        seed = derive_seed(self.seed, "sweep", len(record.trials)) % 2**32
        samplers = self.optuna.samplers
        tpe = samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        for sampler, count in ((tpe, _TPE_DRAWS), (samplers.RandomSampler(seed), _RANDOM_DRAWS)):
            study = self._study(record, sampler=sampler)
            for _ in range(count):
                drawn = study.ask(self.distributions).params
                yield {
                    key: axis.spelled(drawn[key]) if isinstance(axis, Range) else drawn[key]
                    for key, axis in self.space.items()
                }

    def prunes(self, record: SweepRecord, curve: Curve) -> bool:
        """Whether the curve's best lies below the median of the finished trials at its end."""
        if not curve or not record.objective:
            return False
        pruner = self.optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_PERCENT)
        trial = self._study(record, pruner=pruner).ask()
        for percent, value in dict(curve).items():
            trial.report(record.objective.sign * value, percent)
        return curve[-1][0] < 100 and trial.should_prune()

    def _study(self, record: SweepRecord, **parts: Any) -> Any:
        with self._quiet():
            study = self.optuna.create_study(direction="maximize", **parts)
        states, objective = self.optuna.trial.TrialState, record.objective
        for trial in record.trials:
            if trial.status == "begun" or not objective:
                continue
            ending: dict[str, Any] = {"state": states.PRUNED}
            if trial.status == "finished":
                ending = {"value": objective.sign * trial.means()[objective.metric]}
            # A failed trial counts as pruned at once, so that TPE learns to avoid its values.
            curve = [] if trial.status == "failed" else trial.curve
            study.add_trial(
                self.optuna.trial.create_trial(
                    params={key: self._value(key, text) for key, text in trial.point.items()},
                    distributions=self.distributions,
                    intermediate_values={at: objective.sign * y for at, y in _held(curve).items()},
                    **ending,
                )
            )
        return study

    def _value(self, key: str, text: str) -> Any:
        axis = self.space[key]
        return text if isinstance(axis, Choices) else int(text) if axis.whole else float(text)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        logging = self.optuna.logging
        before = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)
        try:
            yield
        finally:
            logging.set_verbosity(before)


def _held(curve: Curve) -> dict[int, float]:
    """The latest score at every percentage, since trials may be scored at different ones."""
    ends = [*(percent for percent, _ in curve[1:]), *(percent + 1 for percent, _ in curve[-1:])]
    return {at: y for (start, y), end in zip(curve, ends, strict=True) for at in range(start, end)}
