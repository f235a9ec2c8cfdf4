"""Runs a sweep's trials, one after another, and then scores the winner on the test sets."""

import gc
import math
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.console import log
from modelyard.engine import resume
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import return_freed_memory
from modelyard.engine.trainer import launched
from modelyard.engine.trial import open_trial, require_same_settings, score_winner, shared_settings
from modelyard.errors import InputError, ModelyardError, Stopped, counted, listing
from modelyard.runs.folder import RunFolder, is_empty, locked
from modelyard.runs.log import worth_showing
from modelyard.runs.objective import Objective
from modelyard.supplied import Supplied
from modelyard.sweep import results
from modelyard.sweep.configs import Configs
from modelyard.sweep.record import FILE, Curve, SweepRecord, SweepTrial
from modelyard.sweep.space import as_overrides
from modelyard.sweep.study import Study
from modelyard.tasks import registry


class Search:
    """One launch of a sweep."""

    def __init__(self, configs: Configs, first: Config[Any], study: Study, prune: bool) -> None:
        """`first` is the config of any valid point, which is the same at each launch."""
        self.configs, self.first, self.study, self.prune = configs, first, study, prune
        self.kind = registry.task_class(first.task.type)
        self._blames_input = True

    def run(self, out: Path, trials: int) -> SweepRecord:
        """Start, resume or extend the sweep in the folder `out`, up to so many trials."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("a sweep runs in one process. Start it without torchrun.")
        if out.exists() and not ((out / FILE).exists() or is_empty(out)):
            raise InputError(f"{out} exists and is not a sweep. Choose another --out.")
        with locked(out, (out / FILE).exists):
            self.record = record = self._open_record(out)
            while trial := self._next_trial(trials):
                title = f"trial {trial.number} of {max(trials, trial.number)}"
                log.info(
                    " ".join([f"{title}:" if trial.point else title, *as_overrides(trial.point)])
                )
                self._try(trial)
                results.write(record)
            if not (best := record.best()):
                raise self._nothing_worked()
            self._finish(best)
            results.write(record)
        return record

    def _open_record(self, out: Path) -> SweepRecord:
        space = {key: str(axis) for key, axis in self.configs.space.items()}
        given = {key: each for key, each in shared_settings(self.first).items() if key not in space}
        new = SweepRecord(out, space, self.configs.folds, given)
        if not (out / FILE).exists():
            return new
        old = SweepRecord.read(out)
        work = [
            (trial, fold, run)
            for trial in old.trials
            for fold, run in enumerate(old.runs(trial))
            if trial.status != "failed" and resume.has_work(run)
        ]
        if not work and not old.best():  # Nothing is lost, and the cause may have been mended.
            for trial in old.trials:
                if old.path(trial).exists():
                    shutil.rmtree(old.path(trial))
            return new
        before, now = ({**each.space, "--folds": each.folds} for each in (old, new))
        require_same_settings(f"{out} holds a sweep of another search space", before, now)
        require_same_settings(f"{out} holds a sweep of another config", old.given, given)
        for trial, fold, run in work[-1:]:
            with launched(self.kind, self.configs.of(trial.point)[fold], run.path):
                log.info(f"resuming {out}, which holds {counted(len(old.trials), 'trial')}")
        return old

    def _next_trial(self, trials: int) -> SweepTrial | None:
        """The trial that was begun, or else a new one, which is saved first."""
        record = self.record
        if record.trials and record.trials[-1].status == "begun":
            return record.trials[-1]
        if len(record.trials) >= trials:
            return None
        if (point := self.study.next_point(record, trials)) is None:
            log.info("No point is left to try.")
            return None
        record.trials.append(SweepTrial(len(record.trials) + 1, point))
        record.write()
        return record.trials[-1]

    def _try(self, trial: SweepTrial) -> None:
        began = time.monotonic()
        try:
            runs = list(zip(self.configs.of(trial.point), self.record.runs(trial), strict=True))
            while trial.status == "begun":
                if self.record.folds:
                    log.info(f"trial {trial.number}, fold {len(trial.scores) + 1} of {len(runs)}")
                self._train(trial, *runs[len(trial.scores)])
                self.record.write()
        except (Stopped, OSError):  # Neither a signal nor a full disk is the fault of the point.
            raise
        except Exception as error:
            self._blames_input &= isinstance(error, InputError)
            trial.status, trial.error = "failed", str(error) or type(error).__name__
            log.warning(f"trial {trial.number} failed: {trial.error}")
        finally:
            trial.seconds += time.monotonic() - began
            self.record.write()
        if trial.status == "pruned":
            log.info(f"trial {trial.number} is pruned: it is behind the median of those before")

    def _train(self, trial: SweepTrial, config: Config[Any], run: RunFolder) -> None:
        """Train one run of the trial, and enter its scores."""
        record = self.record
        _release_models()

        def halts(_step: int, line: Mapping[str, Any]) -> bool:
            is_scored = f"{ranking.dataset}/{ranking.metric}" in line
            return is_scored and self._prunes(_curve(run, ranking, trainer.steps))

        callbacks = [] if record.folds else [halts]
        with (
            Supplied(callbacks=callbacks).active(),
            launched(self.kind, config, run.path) as launch,
        ):
            trainer, ranking = open_trial(launch, "A sweep")
            objective = Objective(ranking.dataset, ranking.metric, ranking.sign)
            if record.best() and objective != record.objective:
                raise InputError(f"it is ranked by {objective}, and others by {record.objective}.")
            trainer.train()
        trainer.signals.check()  # One that came as the run ended must still stop the sweep.
        info = run.info()
        scores = worth_showing(values := info["results"][objective.dataset])
        if not math.isfinite(score := values.get(objective.metric, math.nan)):
            raise ModelyardError(f"its {objective} is {score}")
        record.objective = objective
        trial.test_sets = [name for name, each in trainer.task.evaluations().items() if each.test]
        trial.scored_on = trial.scored_on or objective.scored_on(info, run.settings())
        trial.scores.append({objective.metric: score} | scores)
        if not record.folds:
            trial.curve = _curve(run, objective, trainer.steps)
            is_cut_short = trainer.state.halted and trainer.state.step < trainer.steps
            trial.status = "pruned" if is_cut_short else "finished"
            return
        if (done := len(trial.scores)) > 1:  # One fold says too little.
            trial.curve.append((100 * done // record.folds, trial.means()[objective.metric]))
        if done == record.folds or self._prunes(trial.curve):
            trial.status = "finished" if done == record.folds else "pruned"

    def _finish(self, best: SweepTrial) -> None:
        """Score the winner's test sets. A run that was deleted is trained again."""
        for config, run in zip(self.configs.of(best.point), self.record.runs(best), strict=True):
            info = run.info() if run.exists() else {}
            if info.get("status") != "finished" or set(best.test_sets) - set(info["results"]):
                _release_models()
                with launched(self.kind, config, run.path) as launch:
                    score_winner(launch)

    def _prunes(self, curve: Curve) -> bool:
        return self.prune and self.study.prunes(self.record, curve)

    def _nothing_worked(self) -> ModelyardError:
        errors = list(dict.fromkeys(str(each.error) for each in self.record.trials))
        kind = InputError if self._blames_input else ModelyardError
        return kind(f"every trial failed. The same command tries them again.{listing(errors, 3)}")


def _release_models() -> None:
    """A trainer and its task refer to each other, so an earlier model waits for a collection."""
    gc.collect()
    return_freed_memory()


def _curve(run: RunFolder, objective: Objective, steps: int) -> Curve:
    """From the run's log, which a resume restores. The score before step 1 is no progress."""
    key = f"{objective.dataset}/{objective.metric}"
    scored = (line for line in run.metrics.read() if line.get(key) is not None and line["step"])
    return [(100 * line["step"] // steps, line[key]) for line in scored]
