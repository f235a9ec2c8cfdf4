"""trials.json: what a run with `train.time` has decided to try, and what came of it."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from modelyard.runs.files import read_versioned, sync, write_json
from modelyard.runs.folder import RunFolder

FORMAT = 1


@dataclass
class Trial:
    """One recipe. It trains as an ordinary run, in a folder inside the run's."""

    settings: dict[str, Any]
    """The keys that it adds to the command's config."""
    status: Literal["begun", "best so far", "no better", "out of time", "failed"] = "begun"
    seconds: float = 0
    scores: dict[str, float] = field(default_factory=dict)
    """On the set that ranks the trials."""
    files: list[str] = field(default_factory=list)
    """What it put in the run's folder, if it was the best so far."""

    @property
    def won(self) -> bool:
        return self.status == "best so far"


@dataclass
class Trials:
    """The record is written before each step that it describes, so that a resume can repeat it."""

    run: RunFolder
    given: dict[str, Any]
    """What the command chose, by dotted key."""
    trials: list[Trial] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    """The seconds that the first trial's model takes over each set."""
    first: dict[str, Any] = field(default_factory=dict)
    """The first trial's numeric task keys, once each `auto` is resolved."""
    spent: float | None = None
    """The budget for which nothing is left to try."""

    @classmethod
    def read(cls, run: RunFolder) -> "Trials":
        stored = read_versioned(run.trials, FORMAT)
        trials = [Trial(**each) for each in stored["trials"]]
        return cls(run, stored["given"], trials, stored["costs"], stored["first"], stored["spent"])

    def write(self) -> None:
        stored = {
            "given": self.given,
            "costs": self.costs,
            "first": self.first,
            "spent": self.spent,
        }
        trials = [asdict(each) for each in self.trials]
        write_json(self.run.trials, {"format": FORMAT, **stored, "trials": trials})

    def folder(self) -> Path:
        """Where the last trial trains."""
        return self.run.path / f"trial-{len(self.trials)}"

    def best(self) -> Trial | None:
        return next((each for each in reversed(self.trials) if each.won), None)

    def settle(self) -> None:
        """Make the last trial the run, if it won, and remove its folder. It is safe to repeat."""
        source, run = self.folder(), self.run.path
        *earlier, last = self.trials
        if last.won and (source / "run.json").exists():
            # Without run.json the folder is no run, so a mixture of two is never taken for one.
            (run / "run.json").unlink(missing_ok=True)
            for name in {name for each in earlier for name in each.files} - set(last.files):
                _remove(run / name)
            for name in sorted(last.files, key=lambda name: name == "run.json"):
                if (source / name).exists():
                    _remove(run / name)
                    (source / name).rename(run / name)
            sync(run)
        _remove(source)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
