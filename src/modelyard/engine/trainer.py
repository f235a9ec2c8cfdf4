"""The Trainer, which takes any task from its first step to its final weights."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from modelyard.config.interval import Pace, seconds
from modelyard.console import log, progress
from modelyard.data.loader import seed_host
from modelyard.data.sampler import derive_seed
from modelyard.engine.batch_size import find_micro_batch_size
from modelyard.engine.checkpointer import Checkpointer, require_space
from modelyard.engine.config import Config
from modelyard.engine.device.timer import describe_speed, profiled
from modelyard.engine.distributed.model import DistributedModel
from modelyard.engine.distributed.signals import Signals
from modelyard.engine.distributed.startup import start_runtime
from modelyard.engine.error_hints import with_hints
from modelyard.engine.evaluator import Evaluator
from modelyard.engine.inference import Inference
from modelyard.engine.init_from import starting_model
from modelyard.engine.launch import Launch
from modelyard.engine.learner import StepOutput
from modelyard.engine.logger import Diverged, MetricsLogger, PendingStep
from modelyard.engine.privacy.mechanism import privacy_of
from modelyard.engine.privacy.sampling import forget_key
from modelyard.engine.resume import require_same_kind
from modelyard.engine.state import TrainState
from modelyard.engine.task import Task
from modelyard.engine.train_loaders import TrainLoaders, streams_of
from modelyard.engine.workbench import EngineWorkbench
from modelyard.errors import ModelyardError, Stopped, counted
from modelyard.optim.schedule import Schedule
from modelyard.runs.files import write_json
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import headline, listed
from modelyard.runs.report.build import write_report
from modelyard.runs.report.live import LiveReport
from modelyard.runs.schema import Results, ScoredStep, Scores, scores_of
from modelyard.runs.trials import Trials
from modelyard.runs.weights import Weights, read_checkpoint, read_weights


def train(kind: type[Task], config: Config[Any], out: Path) -> Scores:
    """Start the run, resume it, or do nothing if it is finished. Returns its final scores."""
    with launched(kind, config, out) as launch:
        if not launch.is_finished():
            Trainer(launch, launch.resume_point()).train()
        return launch.world.on_main(lambda: launch.run.info()["results"])


def check(kind: type[Task], config: Config[Any], out: Path | None) -> Config[Any]:
    """All that training does before its first step. Returns the config with `auto` resolved."""
    if config.train.time:  # Only the first trial is known beforehand.
        if out:
            require_same_kind(RunFolder(out), timed=True)
        first = kind._next_trial(config, Trials(RunFolder(Path()), {}), 0)
        config, out = kind._trial_config(config, first or {}), None
    with launched(kind, config, out) as launch:
        trainer = Trainer(launch, 0 if launch.resumes else None)  # It loads no checkpoint.
        require_space(out or Path(), trainer.learner, trainer.config.checkpoint, trainer.steps)
        if description := launch.task.describe():
            log.info(description)
        log.info(f"Ready to train. {trainer.summary()}")
        return trainer.config


def prepare(kind: type[Task], config: Config[Any], folder: Path) -> Task:
    """Only a task's work before step 1, whose tables go into a folder that is no run."""
    with launched(kind, config, None) as launch:
        trainer = Trainer(launch)
        launch.task.prepare(EngineWorkbench(trainer.inference, trainer.timer, folder), fresh=True)
        return launch.task


@contextmanager
def launched(kind: type[Task], config: Config[Any], out: Path | None) -> Iterator[Launch]:
    privacy = privacy_of(kind, config)
    with start_runtime(config, privacy.restrict) as (world, hardware), ExitStack() as stack:
        if out:
            world.on_main(lambda: stack.enter_context(RunFolder(out).owned()))
            world.on_main(lambda: require_same_kind(RunFolder(out), timed=False))
        launch = Launch(kind, config, out, world, hardware, privacy)
        with with_hints(launch.task, world):
            yield launch


class Trainer:
    """Owns one launch of a run. Its methods follow the order of a run."""

    def __init__(self, launch: Launch, start: int | None = None) -> None:
        """Build the model and its optimisers, and try one batch of training and of each set.

        `start` is the step of the checkpoint to resume from.
        """
        self.launch, self.timer, self.privacy = launch, launch.timer, launch.privacy
        self.task = task = launch.task
        self.world = world = launch.world
        self.run, self.config, hardware = launch.run, task.config, launch.hardware
        self.start, self.state, self.signals = start, TrainState(), Signals(world)

        with self.timer.spending("preparation"):
            self.loaders = TrainLoaders(self.config, task.streams(), hardware, world)
            first = next(iter(self.loaders.samplers.values()))
            self.pace = Pace(first.batch_size, first.size)
            self.steps = self.config.train.total_steps(self.pace)
            self.schedule = Schedule(self.config.schedule, self.steps, self.pace)

            build = partial(starting_model, task, fresh=start is None)
            model = DistributedModel(task, build, self.config.runtime, hardware, world)
            self._card = task.card()
            self.learner = self.privacy.make_learner(task, model, self.loaders.samplers, self.steps)
            if self.config.train.micro_batch_size == "auto":
                # The one value that is measured on the model, and so cannot be resolved sooner.
                size = launch.found_micro_batch_size() or find_micro_batch_size(
                    task, self.learner, self.loaders, self.steps
                )
                self.config = task.config = self.config.with_micro_batch_size(size)
                self.loaders = TrainLoaders(self.config, task.streams(), hardware, world)

            self.inference = Inference(self.config, model, self.signals)
            self.evaluator = Evaluator(task, self.inference)
            if self.steps:
                plan = task.plan(0)
                self.learner.trial(plan, self.loaders.first_batches(streams_of(plan)))
            self.ranking = self.evaluator.try_out(self.steps)

        sizes = {name: sampler.size for name, sampler in self.loaders.samplers.items()}
        self.logger = MetricsLogger(self.run.metrics, world, sizes, self.config.train.recovery)
        self.checkpointer = Checkpointer(self.run, world, self.config.checkpoint.keep, model.model)

    @property
    def last_step(self) -> int:
        """Where the run ends: with its schedule, or sooner if a privacy budget is spent."""
        return self.privacy.last_step(self.steps)

    def summary(self) -> str:
        steps = f" {counted(self.steps, 'step')} of {counted(self.pace.batch_size, 'sample')}."
        device = self.launch.hardware.summary(self.world.size)
        return "\n".join(
            [f"Device: {device}.{steps if self.steps else ''}", *self.privacy.describe()]
        )

    def train(self) -> None:
        """Train to the last step and finish the run. A signal saves first, then raises Stopped."""
        start, trackers = self.start, self.logger.trackers
        self.world.on_main(
            lambda: require_space(self.run.path, self.learner, self.config.checkpoint, self.steps)
        )
        exact = self.launch.record(self.config, start, self.steps)
        self.privacy.begin(self.run, self.world, start or 0, exact)
        log.info(self.summary())
        # In run.json, not in checkpoints, since going back to one must not forget a recovery.
        self.recoveries: dict[str, str] = self.world.on_main(lambda: self.run.info()["recoveries"])
        live = LiveReport(self.run, self.timer.summary)
        with self.signals.deferred(), self._recording_failure(live):
            self._go_to(start)
            if self.world.is_main:
                trackers.start(self.run, self.config.tracking, start or 0)
                live.start()
            self._prepare(fresh=start is None)
            with self.inference.lasting_workers(
                each.stream for each in self.evaluator.sets.values()
            ):
                while diverged := self._train_steps():
                    self._recover(diverged)
                self._finish(live)
            trackers.close(finished=True)

    def _go_to(self, step: int | None) -> None:
        """Continue from a checkpoint, or from the start."""
        if step is not None:
            self.state = TrainState(**self._load_checkpoint(step)["progress"])
        self.checkpointer.saved_step = step
        self.world.on_main(lambda: self.run.metrics.roll_back(self.state.log_size))
        self.world.on_main(lambda: self.run.previews.roll_back(-1 if step is None else step))

    def _load_checkpoint(self, step: int) -> dict[str, Any]:
        """Put a checkpoint's tensors in place, and return the rest of its state."""
        saved = self.world.on_main(lambda: self.run.checkpoints.state(step))
        self.task._restore(saved["card"])
        self.learner.restore(self.run.checkpoints.folder(step), saved["optimizers"])
        return saved

    def _prepare(self, fresh: bool) -> None:
        """The task's work before step 1, such as fitting a linear probe on frozen features."""
        seed_host(derive_seed(self.config.seed, "prepare"))
        with self.timer.spending("preparation"):
            self.task.prepare(self._workbench(), fresh)
        self._card = self.task.card()  # which now says what the task has chosen
        # The task may now serve other streams, such as cached features.
        self.loaders = TrainLoaders(
            self.config, self.task.streams(), self.launch.hardware, self.world, self.privacy.sampler
        )
        self.evaluator.refresh()
        if fresh and self.learner.ema:
            self.learner.ema.reset()

    def _workbench(self) -> EngineWorkbench:
        return EngineWorkbench(self.inference, self.timer, self.run.path)

    def _train_steps(self) -> Diverged | None:
        """The loop. It returns early if the loss diverges."""
        trace = self.run.path / "profile" / f"rank-{self.world.rank}.json"
        self.learner.model.train()
        try:
            with (
                closing(self.loaders),
                progress("training", self.last_step, "steps", self.state.step) as advance,
                profiled(self.config.runtime.profile, trace) as tick,
            ):
                try:
                    self._after_step()
                    while not self._is_done():
                        self._step()
                        self._after_step()
                        tick()
                        advance(1, listed(self.logger.latest))
                except Stopped:
                    self._save()
                    self.privacy.on_stop(self.state.step)
                    raise
        except Diverged as diverged:
            return diverged
        finally:
            self.checkpointer.wait()
        return None

    def _is_done(self) -> bool:
        patience = self.config.evaluation.patience
        state = self.state
        return state.step >= self.last_step or state.stale == patience or state.halted

    def _step(self) -> None:
        done, step = self.state.step, self.state.step + 1
        plan, lr_multiplier = self.task.plan(done), self.schedule(done)
        self.privacy.before_step(step)
        with self.timer.spending("data"):
            batches = self.loaders.take(streams_of(plan), self.state.draws)
        with self.timer.spending("step"):
            if reason := self.recoveries.get(str(step)):
                output, event = StepOutput(), f"went past this batch, because {reason}"
            else:
                output, event = self.learner.step(done, plan, batches, lr_multiplier), None
            self.state.step = step
            faults = self.loaders.count(batches, self.timer.counts)
            due = self.pace.due(self.config.train.log_every, step) or step == self.last_step
            rates = self.learner.learning_rates(lr_multiplier)
            self.logger.pending.append(PendingStep(step, output, rates, due, faults, event))
            if due:
                self.logger.flush(self.state)
            if due and step > 1:
                self.logger.trackers.log(
                    step, {f"speed/{k}": v for k, v in self.timer.rates().items()}
                )
                if not all(stream.in_memory for stream in self.loaders.streams.values()):
                    self.timer.advise_if_starved()

    def _after_step(self) -> None:
        """Evaluate and save, if due. A resumed run starts here, to catch up on what it missed."""
        config, state, step = self.config, self.state, self.state.step
        self.checkpointer.check()
        period = seconds(config.checkpoint.every)
        overdue = bool(period and time.monotonic() - self.checkpointer.saved_time > period)
        save = self.signals.poll(overdue)
        save |= not period and self.pace.due(config.checkpoint.every, step)
        save |= step == 0 and config.train.recovery is not None
        evaluated = state.evaluated and state.evaluated["step"] == step
        last_step = step if self.logger.halts else self.last_step
        if not evaluated and (names := self.evaluator.due(step, last_step, self.pace)):
            with self.timer.spending("evaluation"):
                save |= self._evaluate(names)
        state.halted |= self.logger.halts
        if save or self._is_done():
            with self.timer.spending("saving"):
                self._save()

    def _evaluate(self, names: list[str]) -> bool:
        """Score some sets. Returns whether this step is among the best."""
        state, step, sets = self.state, self.state.step, self.evaluator.sets
        self.logger.flush(state)
        results = self._score(names, final=step == self.last_step)
        if step == 0:
            state.before = {name: results[name] for name in names if sets[name].before}
        results = {name: results[name] for name in names if not sets[name].test}
        state.evaluated = {"step": step, "results": results}
        own = self.evaluator.for_task(results, state.before)
        if self.world.is_main and own and self.privacy.shows_samples:
            self.run.previews.add(step, self.task.previews(own))
        if self.config.tracking.weight_images:
            self.logger.draw_weights(step, self.learner.model)
        if spent := self.privacy.metrics(step):
            self.logger.write(step, spent)
        competes = step or self.config.evaluation.final == "best" or not self.last_step
        if not (self.ranking and self.ranking.dataset in results and competes):
            return False
        return self.ranking.admit(state, results, self.config.checkpoint.keep_best)

    def _score(self, names: list[str], final: bool, logged: bool = True) -> Results:
        with self.learner.averaged():
            results = self.evaluator.score(names, final)
        self.learner.model.train()
        step, steps = self.state.step, self.last_step
        for name, result in results.items():
            if logged:
                self.logger.write(
                    step, {f"{name}/{k}": v for k, v in headline(result["values"]).items()}
                )
            belongs_to_step = logged and steps and not (step and self.evaluator.sets[name].test)
            self.logger.show(name, result["values"], (step, steps) if belongs_to_step else None)
        return results

    def _save(self) -> None:
        state = self.state
        if self.checkpointer.saved_step == state.step:
            return
        self.logger.flush(state)  # which raises Diverged, so that a diverged step is never saved
        state.log_size = self.run.metrics.size()
        saved = {
            "progress": asdict(state),
            "optimizers": self.learner.counters(),
            "card": self.card(),
        }
        protected = [entry["step"] for entry in state.best]
        self.checkpointer.save(state.step, self.learner.tensors(), saved, protected)

    def card(self) -> dict[str, Any]:
        """The card to save with the weights at this step."""
        statement = self.privacy.statement(self.state.step)
        card = {**self._card, "task": self.config.task.type}
        return card | {"privacy": statement} if statement else card

    def _recover(self, diverged: Diverged) -> None:
        recovery = self.config.train.recovery
        step = self.world.on_main(self.run.checkpoints.resume_point)
        if not recovery or len(self.recoveries) >= recovery.attempts or step is None:
            kept = "" if step is None else f" The checkpoint of step {step} is kept."
            attempts = recovery.attempts if recovery else 0
            used = f" All {attempts} recoveries are used up." if attempts else ""
            advice = "" if attempts else ", or set train.recovery=3 to go past such batches"
            raise ModelyardError(
                f"{diverged}.{used}{kept}\nTrain a new run with a lower optimizer.lr or with "
                f"optimizer.clip_norm{advice}."
            ) from None
        log.warning(f"{diverged}; going back to step {step}, and then past that batch")
        self.recoveries[str(diverged.step)] = diverged.reason
        self.world.on_main(lambda: self.run.update(recoveries=self.recoveries))
        self._go_to(step)

    def _finish(self, live: LiveReport) -> None:
        """Choose the final weights, score them on every set, and write them with the report."""
        state, run = self.state, self.run
        if state.halted and state.step < self.last_step:
            log.info(f"stopping at step {state.step:,}, as a callback asks")
        elif state.step < self.last_step:
            log.info(f"stopping early: {counted(state.stale, 'evaluation')} without a new best")
        elif state.step < self.steps:
            log.warning(f"stopping at step {state.step:,} of {self.steps:,}: the budget is spent")
        final = self._choose_final()
        # They are written first, so that a metric that fails cannot cost them.
        self._write_weights(final["step"], {})
        if self._finalise(final["step"]):
            final = {"step": final["step"], "results": {}}
        with self.timer.spending("evaluation"):
            results = self._final_results(final)
        if self.logger.latest:
            log.info(f"training, last logged: {listed(self.logger.latest)}")

        def write() -> None:
            panels = self.task.panels(self.evaluator.for_task(results, state.before))
            write_json(run.panels, self.privacy.publishable(panels))
            log.info(f"time: {describe_speed(speed := self.timer.summary())}")
            ending = {
                "status": "finished",
                "last_step": state.step,
                "final_step": final["step"],
                "best_step": state.best[0]["step"] if state.best else None,
                "results": scores_of(results),
                "unreadable": {name: len(bad) for name, bad in state.unreadable.items()},
                "speed": speed,
            }
            if statement := self.privacy.statement(state.step):
                ending["privacy_spent"] = statement
            live.stop()
            # The status comes last, so that a finished run has all its files.
            write_report([run], run.report, ending)
            run.update(**ending)
            forget_key(run)
            if not self.task._is_trial:
                log.info(f"done. Weights: {run.weights}  Report: {run.report}")

        self.world.on_main(write, patient=True)

    def _write_weights(self, step: int, changed: dict[str, Tensor]) -> None:
        # Later steps took part in choosing the weights, so their card has the whole run's epsilon.
        run, card = self.run, self.card()
        self.world.on_main(
            lambda: Weights(card, read_checkpoint(run, step).tensors | changed).write(run.weights),
            patient=True,
        )
        self.task._final = partial(read_weights, run.weights)

    def _finalise(self, step: int) -> bool:
        """Let the task complete the final weights. Returns whether their scores are outdated."""
        trained = set(self.learner.model.state_dict())
        with self.timer.spending("preparation"), self.learner.averaged():
            changed = self.task._finalise(self._workbench())
        if changed:
            self._card = self.task.card()
            self._write_weights(step, changed)
        return not trained.isdisjoint(changed)

    def _choose_final(self) -> ScoredStep:
        """The last step, or the best, whose weights are then loaded."""
        state, ranking, last = self.state, self.ranking, self.state.evaluated
        if not last or last["step"] != state.step:
            last = {"step": state.step, "results": {}}
        if not (ranking and state.best and self.config.evaluation.final == "best"):
            return last
        best = state.best[0]
        if best["step"] == state.step or ranking.ties(best, last):
            return last
        if damage := self.world.on_main(
            lambda: self.run.checkpoints.damage(best["step"]), patient=True
        ):
            log.warning(f"keeping the last weights, since the best are damaged: {damage}")
            return last
        log.info(f"keeping the weights of step {best['step']:,}, which scored best")
        if others := ranking.outvoted(best, last):
            log.warning(
                f"only {ranking.dataset}|{ranking.metric} chose them. The last weights have a "
                f"lower loss on {', '.join(others)}; --checkpoint last takes those."
            )
        self._load_checkpoint(best["step"])
        return best

    def _final_results(self, final: ScoredStep) -> Results:
        sets = self.evaluator.sets
        outdated = self.evaluator.final_differs and final["step"] != self.last_step
        results = {} if outdated else dict(final["results"])
        missing = [name for name in sets if name not in results]
        results |= self._score([n for n in missing if not sets[n].test], final=True, logged=False)
        results |= self._score([n for n in missing if sets[n].test], final=True)
        return {name: results[name] for name in sets}

    @contextmanager
    def _recording_failure(self, live: LiveReport) -> Iterator[None]:
        """If the block fails or is stopped, say so in run.json and in the report."""
        run, is_main = self.run, self.world.is_main
        try:
            yield
        except Exception as error:
            live.stop()
            status = "stopped" if isinstance(error, Stopped) else "failed"
            if is_main:
                with suppress(OSError):  # a full disk must not hide the error itself
                    run.update(status=status, error=str(error), speed=self.timer.summary())
                    write_report([run], run.report)
            if isinstance(error, Stopped):
                step = self.checkpointer.saved_step
                saved = "" if step is None else f" Step {step:,} is saved."
                message = f"{error}.{saved} The same command resumes." if is_main else ""
                raise Stopped(message, error.exit_status - 128) from None
            if run.weights.exists():
                log.warning(
                    f"training is done and {run.weights} is whole, but what follows it failed"
                )
            raise
        finally:  # also after a second Ctrl-C
            live.stop()
            self.logger.trackers.close(finished=False)
