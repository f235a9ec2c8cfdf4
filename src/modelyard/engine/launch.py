"""The start of a `train` or `check` command: the task, and what the run folder already holds."""

import itertools
import uuid
from pathlib import Path
from typing import Any

from modelyard.config.dump import to_yaml
from modelyard.console import log
from modelyard.data.ledger import DATA_RULES, Ledger
from modelyard.engine import resume
from modelyard.engine.config import Config
from modelyard.engine.defaults import open_task
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.device.timer import Timer
from modelyard.engine.distributed.world import World
from modelyard.engine.privacy.mechanism import Privacy
from modelyard.engine.privacy.sampling import forget_key
from modelyard.engine.task import Task
from modelyard.errors import InputError
from modelyard.runs.files import write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.table import write_csv


class Launch:
    """Opens the task as the folder's run did, if it holds one. Refuses another config or data."""

    def __init__(
        self,
        kind: type[Task],
        config: Config[Any],
        out: Path | None,
        world: World,
        hardware: Hardware,
        privacy: Privacy,
    ) -> None:
        self.world, self.hardware, self.privacy = world, hardware, privacy
        self.run = run = RunFolder(out or Path())
        self.timer, self._given, self._ledger = Timer(hardware), resume.given(config), Ledger()
        self.resumes = world.on_main(lambda: out is not None and resume.has_work(run))
        if self.resumes:
            self._ledger = world.on_main(lambda: resume.read_ledger(run), patient=True)
            config = resume.with_saved_settings(run, config)
        with self._ledger.active(), self.timer.spending("opening the data"):
            self.task = task = open_task(kind, config, world)
        self._searches = task.config.train.micro_batch_size == "auto"
        if self.resumes:
            world.on_main(lambda: resume.require_same_run(run, task, self._ledger), patient=True)

    def is_finished(self) -> bool:
        def look() -> bool:
            if finished := run.info()["status"] == "finished" and run.weights.exists():
                forget_key(run)  # a kill may have come just after the status was written
                log.info(f"{run.path} is already finished. Its report: {run.report}")
            return finished

        run = self.run
        return self.resumes and self.world.on_main(look)

    def resume_point(self) -> int | None:
        """The step of the checkpoint to resume from. None starts afresh."""
        if not self.resumes:
            return None
        return self.world.on_main(self.run.checkpoints.resume_point, patient=True)

    def found_micro_batch_size(self) -> int | None:
        """What the run found for `micro_batch_size: auto`, if that was on the same hardware."""
        if not self.resumes:
            return None
        then = self.world.on_main(self.run.info)
        now = self.world.on_main(
            lambda: resume.environment(self.task.config, self.hardware, self.world)
        )
        same = then.get("micro_batch_size_found", False) and then["hardware"] == now["hardware"]
        same &= then["execution"]["parallel"] == now["execution"]["parallel"]
        return then["execution"]["micro_batch_size"] if same else None

    def record(self, config: Config[Any], start: int | None, steps: int) -> bool:
        """Write run.json, config.yaml and the lists of data. Returns whether a resume is exact."""
        run, world = self.run, self.world
        name, exact = world.on_main(lambda: self._record(config, start, steps))
        if not all(world.gather(run.exists() and run.info()["launch"] == name)):
            raise InputError(f"{run.path} must be on a file system that all the machines share")
        in_folder = self.privacy.shows_samples
        world.on_main(lambda: resume.write_ledger(run, self._ledger, in_folder), patient=True)
        return exact

    def _record(self, config: Config[Any], start: int | None, steps: int) -> tuple[str, bool]:
        run, task, hardware = self.run, self.task, self.hardware
        facts = resume.environment(config, hardware, self.world)
        if start is not None and not (run.trials.exists() and start == steps):
            log.info(f"resuming {run.path} from step {start:,} of {steps:,}")
        exact = not self.resumes or resume.report_changes(run, facts)
        exact &= hardware.device.type == "cpu" or config.runtime.deterministic
        facts |= {"status": "running", "launch": uuid.uuid4().hex, "workers": hardware.workers}
        facts["micro_batch_size_found"] = self._searches
        if self.resumes:
            run.update(**facts, error=None)
        else:
            forget_key(run)  # of a launch that died before its first checkpoint
            facts |= {"steps": steps, "data": task.fingerprint(), "data_rules": DATA_RULES}
            run.start(**facts, recoveries={}, given=self._given)
            run.samples.unlink(missing_ok=True)
            records = iter(task.records() if self.privacy.shows_samples else ())
            if first := next(records, None):
                write_csv(run.samples, itertools.chain([first], records))
        write_text(run.config, to_yaml(config))
        return facts["launch"], exact
