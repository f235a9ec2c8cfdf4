"""Scoring trained weights or an export, for `modelyard eval` and for quantised exports."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from modelyard.console import log
from modelyard.data.ledger import Ledger
from modelyard.engine import resume
from modelyard.engine.config import Config
from modelyard.engine.defaults import open_task
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.device.timer import Timer
from modelyard.engine.distributed.model import DistributedModel
from modelyard.engine.distributed.signals import Signals
from modelyard.engine.distributed.startup import start_runtime
from modelyard.engine.distributed.world import World
from modelyard.engine.error_hints import with_hints
from modelyard.engine.evaluator import Evaluator
from modelyard.engine.inference import Inference
from modelyard.engine.init_from import starting_model
from modelyard.engine.privacy.mechanism import privacy_of
from modelyard.engine.task import Task
from modelyard.engine.workbench import EngineWorkbench
from modelyard.errors import InputError
from modelyard.runs.files import write_json, write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.predictions import flat_row, write_rows
from modelyard.runs.report.standalone import findings_page
from modelyard.runs.schema import Results, scores_of
from modelyard.runs.table import read_csv
from modelyard.runs.weights import Weights, load_strictly

_FORMAT = 1


@contextmanager
def scoring(
    kind: type[Task], config: Config[Any], card: Mapping[str, Any], run: RunFolder
) -> Iterator["Scorer"]:
    """Open the held-out data as a model with this card reads it. `run` may be an export."""
    if config.train.micro_batch_size == "auto":
        raise InputError("train.micro_batch_size: auto is found by training. Give eval a number.")
    if (precision := card.get("precision")) in ("fp32", "bf16", "fp16"):
        config = config.fill({"runtime.precision": precision})
    with ExitStack() as stack:
        world, hardware = stack.enter_context(
            start_runtime(config, privacy_of(kind, config).restrict)
        )
        stack.enter_context(
            (Ledger(rules=resume.rules_of(run)) if run.exists() else Ledger()).active()
        )
        task = open_task(kind, config, world, card)
        stack.enter_context(with_hints(task, world))
        _warn_of_overlap(run, task)
        yield Scorer(task, world, hardware, run.path)


class Scorer:
    """A task with its held-out data open."""

    def __init__(self, task: Task, world: World, hardware: Hardware, run: Path) -> None:
        self.task, self.world, self._hardware, self._run = task, world, hardware, run

    def score(self, weights: Weights | Path, test: bool = False) -> Results:
        """The validation sets, and with `test` the test sets. A path is in another format."""
        task = self.task
        from_start = task._needs_start(self._run)

        def build() -> nn.Module:
            if from_start:
                return starting_model(task)
            if isinstance(weights, Path):
                return task._imported(weights)
            model = task.build(load=False)
            return load_strictly(model, weights.tensors, task.borrowed(model))

        model = DistributedModel(task, build, task.config.runtime, self._hardware, self.world)
        inference = Inference(task.config, model, Signals(self.world))
        evaluator = Evaluator(task, inference)
        if from_start:
            assert isinstance(weights, Weights)
            with TemporaryDirectory() as folder:
                task.prepare(EngineWorkbench(inference, Timer(self._hardware), Path(folder)), True)
            model.assign(weights.tensors)
        names = [name for name, each in evaluator.sets.items() if test or not each.test]
        if not names:
            raise InputError("the run has no validation data. Name some, as in task.data.val=DIR.")
        return evaluator.score(names, final=self._hardware.precision == "fp32")

    def write(self, results: Results, weights: Weights | Path, title: str, folder: Path) -> None:
        """On rank 0: scores.json, report.html, and predictions.csv if the task has such rows."""
        task, config = self.task, self.task.config
        own = {name: each for name, each in results.items() if name not in config.evaluation.sets}
        task._final = None if isinstance(weights, Path) else lambda: weights
        panels = privacy_of(type(task), config).publishable(task.panels(own))
        write_json(folder / "scores.json", {"format": _FORMAT, "scores": scores_of(results)})
        write_text(folder / "report.html", findings_page("eval", title, panels, scores_of(results)))
        if (rows := task._sample_rows(own, weights)) is None:
            log.info(f"The task {config.task.type} gives no row for each sample. `predict` does.")
        elif flat := [flat_row(each) for each in rows]:
            write_rows(folder / "predictions.csv", flat)


def _warn_of_overlap(run: RunFolder, task: Task) -> None:
    """For tasks whose records have a `split` and a `digest`."""
    rows = read_csv(run.samples) if run.samples.exists() else ()
    trained = {row.get("digest") for row in rows if row.get("split") == "train"} - {None}
    scored = (row for row in task.records() if row.get("split") != "train") if trained else ()
    if count := sum(row.get("digest") in trained for row in scored):
        log.warning(f"the run trained on {count:,} of these samples, so the scores are too good")
