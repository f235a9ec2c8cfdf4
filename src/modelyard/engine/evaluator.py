"""Scoring held-out sets, and choosing what ranks the steps of a run."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

from modelyard.config.interval import Pace
from modelyard.console import log
from modelyard.engine.inference import Inference
from modelyard.engine.ranking import Ranking
from modelyard.engine.task import Evaluation, Task
from modelyard.errors import InputError
from modelyard.runs.schema import Result, Results

_FEW = 5


class Evaluator:
    """All that a run is scored on: the task's own sets, and those of `evaluation.sets`."""

    def __init__(self, task: Task, inference: Inference) -> None:
        self.task, self.config, self.inference = task, task.config.evaluation, inference
        if taken := self.config.sets.keys() & {*task.evaluations(), "train", "privacy"}:
            raise InputError(f"evaluation.sets: the name {min(taken)} is taken. Choose another.")
        self._further = inference.world.in_turn(
            lambda: {
                name: replace(task.evaluation_on(each.data, each.routine), limit=each.limit)
                for name, each in self.config.sets.items()
            }
        )
        hardware = inference.distributed.hardware
        rounds = hardware.precision != "fp32" or hardware.device.type == "cuda"  # to TensorFloat-32
        self.final_differs = task.predicts_in_fp32 and rounds
        """Whether final scores take other arithmetic than those during the run."""
        self.refresh()

    def refresh(self) -> None:
        """Ask the task for its sets. After `prepare`, it may serve cached features."""
        self.sets: dict[str, Evaluation] = {
            name: each if each.test or each.limit else replace(each, limit=self.config.limit)
            for name, each in self.task.evaluations().items()
            if not (each.test and self.task._is_trial)
        } | self._further

    def try_out(self, steps: int) -> Ranking | None:
        """Score a batch of each set. Returns what ranks the steps, if anything can."""
        trial = {name: self._try_out(name, each) for name, each in self.sets.items()}
        trial = {name: result for name, result in trial.items() if not self.sets[name].test}
        ranking = Ranking.choose(self.config, trial)
        count = len(self.sets[ranking.dataset].stream) if ranking else _FEW
        if ranking and steps and self.config.final == "best" and count < _FEW:
            log.warning(
                f"{ranking.dataset} has only {count} of the {_FEW} samples that choosing the best "
                "step needs at the least. Hold out more, or set evaluation.final=last."
            )
        return ranking

    def _try_out(self, name: str, evaluation: Evaluation) -> Result:
        """Score one batch, or as many as it takes to learn which metrics can rank checkpoints."""
        limit = 2 * evaluation.stream.group
        while True:
            result = self.inference.evaluate(name, evaluation, limit)
            if evaluation.test or len(result["values"]) > 1 or limit >= len(evaluation.stream):
                return result
            limit *= 8

    def due(self, step: int, last_step: int, pace: Pace) -> list[str]:
        everything = step == last_step or (step == 0 and self.config.final == "best")

        def is_due(name: str, each: Evaluation) -> bool:
            own = self.config.sets[name].every if name in self.config.sets else each.every
            regular = everything or pace.due(own or self.config.every, step)
            return (step == 0 and each.before) or (regular and not each.test)

        return [name for name, each in self.sets.items() if is_due(name, each)]

    def score(self, names: Iterable[str], final: bool) -> Results:
        """Final scores are computed in the arithmetic that will predict with the weights."""
        with self.inference.in_fp32() if final and self.final_differs else nullcontext():
            return {name: self.inference.evaluate(name, self.sets[name]) for name in names}

    def for_task(self, results: Results, before: Results) -> Results:
        """The results of the task's own sets, with those from before step 1."""
        return {
            name: {**result, "before": before[name]} if name in before else result
            for name, result in results.items()
            if name not in self.config.sets
        }
