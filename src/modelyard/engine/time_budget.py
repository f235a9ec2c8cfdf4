"""`train.time`: tries a task's recipes while the time lasts, and keeps the best as the run."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from modelyard.config.dump import differences
from modelyard.config.interval import seconds
from modelyard.console import log
from modelyard.engine import resume
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import Hardware, return_freed_memory
from modelyard.engine.distributed.signals import OUT_OF_TIME
from modelyard.engine.distributed.startup import start_runtime
from modelyard.engine.distributed.world import World
from modelyard.engine.error_hints import with_hints
from modelyard.engine.launch import Launch
from modelyard.engine.privacy.mechanism import privacy_of
from modelyard.engine.task import Task
from modelyard.engine.trainer import Trainer
from modelyard.engine.trial import open_trial, require_same_settings, score_winner, shared_settings
from modelyard.errors import InputError, Stopped, listing
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import listed
from modelyard.runs.report.build import write_report
from modelyard.runs.schema import Scores
from modelyard.runs.trials import Trial, Trials

_TIMED_SAMPLES = 16


def train(kind: type[Task], config: Config[Any], out: Path) -> Scores:
    """Start, resume or extend the search. Returns the scores of the model that it keeps."""
    with start_runtime(config) as (world, hardware), ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(RunFolder(out).owned()))
        return _Search(kind, config, RunFolder(out), world, hardware).run()


class _Search:
    """Rank 0 reads the clock and decides. Every rank holds a copy of the record."""

    def __init__(
        self,
        kind: type[Task],
        config: Config[Any],
        run: RunFolder,
        world: World,
        hardware: Hardware,
    ) -> None:
        self.kind, self.config, self.folder = kind, config, run
        self.world, self.hardware = world, hardware
        self.budget = seconds(config.train.time) or 0
        self.record = world.on_main(self._open_record)
        self._clock = time.monotonic()

    def _open_record(self) -> Trials:
        run, given = self.folder, shared_settings(self.config)
        resume.require_same_kind(run, timed=True)
        if not run.trials.exists():
            return Trials(run, given)
        record = Trials.read(run)
        if not record.best():  # Nothing is lost. The first trial checks its own folder.
            record.given = given
        require_same_settings(f"{run.path} holds a run with another config", record.given, given)
        if record.trials[-1].status != "begun":
            record.settle()
        return record

    def run(self) -> Scores:
        record, world = self.record, self.world
        searches = record.spent is None or record.spent < self.budget
        while searches and self._has_next():
            self._try(record.trials[-1])
        best = record.best()
        assert best
        if searches:
            log.info(self._summary(best))
            record.spent = self.budget
            world.on_main(record.write)
        # No trial has seen the test set. An ordinary resume scores it, and checks the data.
        launch = self._launch(best, self.folder.path)
        scored = world.on_main(lambda: self.folder.info()["results"])
        with with_hints(launch.task, world):
            if launch.task.evaluations().keys() - scored.keys():
                score_winner(launch)
            elif searches or not launch.is_finished():
                log.info(f"done. Weights: {self.folder.weights}  Report: {self.folder.report}")
        return world.on_main(lambda: self.folder.info()["results"])

    def _left(self) -> float:
        """On rank 0's clock. Time between trials, as for a download, counts for the next one."""
        spent = sum(each.seconds for each in self.record.trials)
        return self.budget - spent - (time.monotonic() - self._clock)

    def _has_next(self) -> bool:
        """Go on with the trial that was begun, or decide on another and save that."""
        record = self.record
        if record.trials and record.trials[-1].status == "begun":
            return True
        settings = self.world.on_main(
            lambda: self.kind._next_trial(self.config, record, self._left()), patient=True
        )
        if settings is not None:
            record.trials.append(Trial(settings))
            record.spent = None
            self.world.on_main(record.write)
        return settings is not None

    def _launch(self, trial: Trial, out: Path) -> Launch:
        config = self.kind._trial_config(self.config, trial.settings)
        privacy = privacy_of(self.kind, config)
        return Launch(self.kind, config, out, self.world, self.hardware, privacy)

    def _try(self, trial: Trial) -> None:
        record, world, first = self.record, self.world, len(self.record.trials) == 1
        log.info(f"trial {len(record.trials)}: {_named(trial)}")
        try:
            self._train(trial, first)
        except Stopped as stop:
            if stop.exit_status != 128 + OUT_OF_TIME:
                raise
            trial.status = "out of time"
        except _OtherData:
            if not record.folder().exists():  # The decision was for data that the run never had.
                record.trials.pop()
            raise
        except Exception as error:
            if first or isinstance(error, OSError):  # A full disk is no fault of the recipe.
                raise
            trial.status = "failed"
            if world.size > 1:  # The other ranks may not know. The same command goes on without it.
                raise
            log.warning(f"trial {len(record.trials)} failed: {str(error) or type(error).__name__}")
        finally:
            now = time.monotonic()
            trial.seconds, self._clock = trial.seconds + now - self._clock, now
            if world.is_main and first and not record.folder().exists():
                self.folder.trials.unlink()  # It was refused, and so leaves nothing behind.
            elif world.is_main:
                record.write()
        world.on_main(record.settle, patient=True)
        if trial.won:
            world.on_main(lambda: write_report([self.folder], self.folder.report), patient=True)
        return_freed_memory()

    def _train(self, trial: Trial, first: bool) -> None:
        world, folder = self.world, RunFolder(self.record.folder())
        with ExitStack() as stack:
            world.on_main(lambda: stack.enter_context(folder.owned()))
            launch = self._launch(trial, folder.path)
            stack.enter_context(with_hints(launch.task, world))
            if not first:
                world.on_main(lambda: self._require_same_data(launch.task))
            trainer, ranking = open_trial(launch, "train.time")
            if first:
                self.record.costs = _costs(trainer, ranking.dataset)
                numbers = {f"task.{k}": v for k, v in trainer.config.task if type(v) is int}
                self.record.first = numbers
            else:
                trainer.signals.deadline = time.monotonic() + world.on_main(self._left)
            trainer.train()
        values = world.on_main(lambda: folder.info()["results"][ranking.dataset])
        trial.scores = {name: values[name] for name in (ranking.metric, "loss")}
        best = self.record.best()
        if best and ranking.merit(trial.scores) <= ranking.merit(best.scores):
            trial.status = "no better"
            return
        trial.files = world.on_main(lambda: sorted(p.name for p in folder.path.glob("[!.]*")))
        trial.status = "best so far"

    def _require_same_data(self, task: Task) -> None:
        if differences(self.folder.info()["data"], task.fingerprint()):
            raise _OtherData(
                f"{self.folder.path} holds a run on other data. To start afresh, choose another "
                "--out."
            )

    def _summary(self, best: Trial) -> str:
        lines = [
            f"{_named(each)}: {listed(each.scores) or each.status}, {each.seconds:,.0f} s"
            + (" (kept)" if each is best else "")
            for each in self.record.trials
        ]
        left = self._left()
        ending = f"No further trial fits in the {left:,.0f} s that are left."
        return f"trials:{listing(lines, None)}\n{ending if left >= 1 else 'The time is up.'}"


class _OtherData(InputError):
    """The data has changed since the first trial."""


def _named(trial: Trial) -> str:
    return " ".join(f"{key}={value}" for key, value in trial.settings.items())


def _costs(trainer: Trainer, name: str) -> dict[str, float]:
    """Timed on a few samples, since the trial itself may find all its features in the cache."""
    inference, evaluation = trainer.inference, trainer.evaluator.sets[name]
    count = min(_TIMED_SAMPLES * trainer.world.size, len(evaluation.stream))

    def each(precision: Callable[[], Any]) -> float:
        began = time.monotonic()
        with precision():
            inference.evaluate(name, evaluation, count)
        return (time.monotonic() - began) / count

    usual = min(each(nullcontext) for _ in range(2))
    final = each(inference.in_fp32) if trainer.evaluator.final_differs else usual
    held_out = len(evaluation.stream)
    return {
        "train": usual * trainer.pace.epoch_size,
        "validation": usual * held_out,
        "final validation": final * held_out,
    }
