"""sweep.json: what a sweep has decided to try, and what came of it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from modelyard.runs.files import read_versioned, write_json
from modelyard.runs.folder import RunFolder
from modelyard.runs.objective import Objective
from modelyard.sweep.space import Point

FORMAT = 1
FILE = "sweep.json"

Curve = list[tuple[int, float]]
"""The ranking metric, at each percentage of a trial's length at which it was scored."""


@dataclass
class SweepTrial:
    """One point. It trains as an ordinary run, or as one for each fold."""

    number: int
    point: Point
    status: Literal["begun", "finished", "pruned", "failed"] = "begun"
    seconds: float = 0
    scores: list[dict[str, float]] = field(default_factory=list)
    """For each run that has ended, its scores on the set that ranks the trials."""
    curve: Curve = field(default_factory=list)
    scored_on: list[Any] = field(default_factory=list)
    """What identifies the validation set of its first run."""
    test_sets: list[str] = field(default_factory=list)
    """The sets that are kept from it unless it wins."""
    error: str | None = None

    def values(self, metric: str) -> list[float]:
        return [each[metric] for each in self.scores if metric in each]

    def means(self) -> dict[str, float]:
        return {metric: fmean(self.values(metric)) for each in self.scores[:1] for metric in each}


@dataclass
class SweepRecord:
    """It is written before each trial begins, so that a resume repeats that trial's point."""

    folder: Path
    space: dict[str, str]
    folds: int | None
    given: dict[str, Any]
    """What the command chose for all trials, by dotted key."""
    objective: Objective | None = None
    trials: list[SweepTrial] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        stored = read_versioned(folder / FILE, FORMAT)
        objective = stored["objective"] and Objective(**stored["objective"])
        trials = [SweepTrial(**each) for each in stored["trials"]]
        return cls(folder, stored["space"], stored["folds"], stored["given"], objective, trials)

    def write(self) -> None:
        stored = {key: value for key, value in asdict(self).items() if key != "folder"}
        write_json(self.folder / FILE, {"format": FORMAT, **stored})

    def path(self, trial: SweepTrial) -> Path:
        return self.folder / f"trial-{trial.number}"

    def runs(self, trial: SweepTrial) -> list[RunFolder]:
        names = [f"fold-{n + 1}" for n in range(self.folds)] if self.folds else [""]
        return [RunFolder(self.path(trial) / name) for name in names]

    def ranked(self) -> list[SweepTrial]:
        """The finished trials, best first, and then the pruned. A tie goes to the earlier."""

        def place(trial: SweepTrial) -> tuple[bool, tuple[float, float]]:
            assert self.objective
            return trial.status == "finished", self.objective.merit(trial.means())

        scored = (each for each in self.trials if each.status in ("finished", "pruned"))
        return sorted(scored, key=place, reverse=True)

    def best(self) -> SweepTrial | None:
        return next(iter(self.ranked()), None)
