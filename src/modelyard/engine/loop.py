"""The one training loop."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

from modelyard.config.interval import seconds
from modelyard.console import log
from modelyard.console import progress as progress_bar
from modelyard.engine.journal import Diverged, Entry, Journal
from modelyard.engine.learner import Outcome
from modelyard.engine.progress import Progress
from modelyard.engine.saver import Saver
from modelyard.engine.setup import Setup, streams_of
from modelyard.errors import ModelyardError, Stopped
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import headline


def _listed(values: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:.4g}" for key, value in values.items() if key != "count")


class Loop:
    def __init__(self, setup: Setup, run: RunFolder) -> None:
        self.setup, self.run = setup, run
        self.config = config = setup.config
        self.world, self.learner = setup.world, setup.learner
        sizes = {name: order.size for name, order in setup.feed.orders.items()}
        recovery = config.train.recovery
        self.journal = Journal(run.metrics, self.world, sizes, recovery.spike if recovery else None)
        self.saver = Saver(run, self.world, config.checkpoint.keep, setup.infinite_tensors())
        self.progress = Progress()
        self.saved_step: int | None = None
        self.saved_time = time.monotonic()
        # In run.json, not in checkpoints: going back to one must not forget a recovery.
        self.recoveries: dict[str, str] = self.world.on_main(lambda: run.info()["recoveries"])

    def train(self) -> None:
        """Train to the last step. A signal saves first, and then raises Stopped."""
        while True:
            try:
                return self._train()
            except Diverged as diverged:
                self._recover(diverged)
            finally:
                self.saver.wait()

    def _train(self) -> None:
        steps = self.setup.steps
        self.learner.model.train()
        with (
            closing(self.setup.feed),
            progress_bar("training", steps, "steps", self.progress.step) as advance,
        ):
            try:
                self._after_step()
                while not self._finished():
                    self._step()
                    self._after_step()
                    advance(1, _listed(self.journal.latest))
            except Stopped:
                self._save()
                raise

    def _finished(self) -> bool:
        patience = self.config.evaluation.patience
        return self.progress.step >= self.setup.steps or self.progress.stale == patience

    def _step(self) -> None:
        setup, step = self.setup, self.progress.step
        plan = setup.task.plan(step)
        batches = setup.feed.take(streams_of(plan), self.progress.draws)
        share = setup.schedule(step)
        if reason := self.recoveries.get(str(step + 1)):
            outcome, event = Outcome(), f"went past this batch, because {reason}"
        else:
            outcome, event = self.learner.step(step, plan, batches, share), None
        step = self.progress.step = step + 1

        optimizers = self.learner.optimizers
        rates = {
            "lr" if len(optimizers) == 1 else f"{name}_lr": float(optimizer.config.lr) * share
            for name, optimizer in optimizers.items()
        }
        faults = {
            (stream, index): message
            for stream, parts in batches.items()
            for part in parts
            for index, message in part.faults.items()
        }
        due = setup.pace.due(self.config.train.log_every, step) or step == setup.steps
        self.journal.pending.append(Entry(step, outcome, rates, due, faults, event))
        if due:
            self.journal.flush(self.progress)

    def _after_step(self) -> None:
        """Evaluate and save, if due. A resumed run starts here, to catch up on what it missed."""
        config, pace, step = self.config, self.setup.pace, self.progress.step
        self.saver.check()
        period = seconds(config.checkpoint.every)
        save = self.setup.signals.poll(bool(period and time.monotonic() - self.saved_time > period))
        save |= not period and pace.due(config.checkpoint.every, step)
        save |= step == 0 and config.train.recovery is not None

        evaluate = pace.due(config.evaluation.every, step) or step == self.setup.steps
        evaluate |= step == 0 and config.evaluation.final == "best"
        if evaluate and (self.progress.evaluated or {}).get("step") != step:
            save |= self._evaluate()
        if save or self._finished():
            self._save()

    def _evaluate(self) -> bool:
        """Score the validation sets. Returns whether this step is among the best."""
        progress, ranking = self.progress, self.setup.ranking
        self.journal.flush(progress)
        results = self.score(test=False)
        progress.evaluated = {"step": progress.step, "results": results}
        if not ranking:
            return False
        return ranking.admit(progress, results, self.config.checkpoint.keep_best)

    def score(self, test: bool) -> dict[str, Any]:
        """Evaluate the validation sets or the test sets, and log their scores."""
        with self.learner.averaged():
            results = {
                name: self.setup.passes.evaluate(name, evaluation)
                for name, evaluation in self.setup.task.evaluations().items()
                if evaluation.test == test
            }
        self.learner.model.train()
        step = self.progress.step
        for name, result in results.items():
            values = headline(result["values"])
            self.journal.write(step, {f"{name}/{key}": value for key, value in values.items()})
            where = f"step {step:,}/{self.setup.steps:,}, " if self.setup.steps and not test else ""
            log.info(f"{where}{name} ({values['count']:,} samples): {_listed(values)}")
        return results

    def _save(self) -> None:
        progress = self.progress
        if self.saved_step == progress.step:
            return
        self.journal.flush(progress)  # a diverged step must never be saved
        progress.log_size = self.run.metrics.size()
        state = {
            "progress": asdict(progress),
            "optimizers": self.learner.counters(),
            "card": self.setup.card,
        }
        protect = [entry["step"] for entry in progress.best]
        self.saver.save(progress.step, self.learner.tensors(), state, protect)
        self.saved_step, self.saved_time = progress.step, time.monotonic()

    def load_weights(self, step: int) -> dict[str, Any]:
        """Put a checkpoint's tensors in place, and return the rest of its state."""
        state = self.world.on_main(lambda: self.run.checkpoints.state(step))
        self.learner.restore(self.run.checkpoints.folder(step), state["optimizers"])
        return state

    def go_to(self, step: int | None) -> None:
        """Continue from a checkpoint, or from the start."""
        if step is not None:
            self.progress = Progress(**self.load_weights(step)["progress"])
        self.saved_step = step
        self.world.on_main(lambda: self.run.metrics.roll_back(self.progress.log_size))

    def _recover(self, diverged: Diverged) -> None:
        self.saver.wait()
        recovery = self.config.train.recovery
        step = self.world.on_main(self.run.checkpoints.resume_point)
        if not recovery or len(self.recoveries) >= recovery.attempts or step is None:
            kept = "" if step is None else f" The checkpoint of step {step} is kept."
            used = f" All {recovery.attempts} recoveries are used up." if recovery else ""
            advice = "" if recovery else ", or set train.recovery=3 to go past such batches"
            raise ModelyardError(
                f"{diverged}.{used}{kept}\nTrain a new run with a lower optimizer.lr or with "
                f"optimizer.clip_norm{advice}."
            ) from None
        log.warning(f"{diverged}; going back to step {step}, and then past that batch")
        self.recoveries[str(diverged.step)] = diverged.reason
        self.world.on_main(lambda: self.run.update(recoveries=self.recoveries))
        self.go_to(step)
