"""All that differential privacy changes about a run, behind one object."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelyard.data.sampler import Sampler
from modelyard.engine.config import Config
from modelyard.engine.device.hardware import Hardware
from modelyard.engine.distributed.model import DistributedModel
from modelyard.engine.distributed.world import World
from modelyard.engine.learner import Learner
from modelyard.engine.privacy.sampling import PoissonSampler
from modelyard.engine.task import Task
from modelyard.errors import InputError, import_extra
from modelyard.runs.folder import RunFolder


class Privacy:
    """A run without privacy. The Trainer calls these methods in about this order."""

    shows_samples = True
    """Whether the run folder may name or show samples."""

    def restrict(self, hardware: Hardware) -> Hardware:
        return hardware

    def make_learner(
        self, task: Task, model: DistributedModel, samplers: Mapping[str, Sampler], steps: int
    ) -> Learner:
        return Learner(task.config, task, model)

    def begin(self, run: RunFolder, world: World, step: int, exact: bool) -> None:
        """A launch starts at `step`. With `exact`, it repeats any later steps bit for bit."""

    def last_step(self, scheduled: int) -> int:
        return scheduled

    def describe(self) -> list[str]:
        return []

    def sampler(self, usual: Sampler) -> Sampler:
        return usual

    def before_step(self, step: int) -> None:
        """`step` counts from 1."""

    def on_stop(self, step: int) -> None:
        """A signal has stopped the run, and this step is saved."""

    def metrics(self, step: int) -> dict[str, float]:
        return {}

    def statement(self, step: int) -> dict[str, Any] | None:
        """The guarantee that holds for the weights after so many steps."""
        return None

    def publishable(self, panels: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        # Even a held-out image may be a copy of one that was trained on.
        return [panel for panel in panels if self.shows_samples or panel["type"] != "gallery"]


class DpSgd(Privacy):
    """Poisson sampling, gradients that are clipped by sample and noised, and a budget."""

    shows_samples = False

    def restrict(self, hardware: Hardware) -> Hardware:
        # fp16 would need a loss scale, and clipping by sample knows only torch's convolution.
        precision = "fp32" if hardware.precision == "fp16" else hardware.precision
        return replace(hardware, precision=precision, winograd=False, im2col=False)

    def make_learner(
        self, task: Task, model: DistributedModel, samplers: Mapping[str, Sampler], steps: int
    ) -> Learner:
        import_extra("opacus", "privacy", "Private training")
        from modelyard.engine.privacy.learner import PrivateLearner

        learner = PrivateLearner(task, model, samplers, steps)
        self.budget = learner.budget
        return learner

    def begin(self, run: RunFolder, world: World, step: int, exact: bool) -> None:
        self.budget.resume(run, world, step, exact)
        self._run, self._is_main = run, world.is_main

    def last_step(self, scheduled: int) -> int:
        return self.budget.last_step

    def describe(self) -> list[str]:
        budget, epsilon = self.budget, self.budget.spent(self.budget.last_step)
        return [
            f"privacy: noise multiplier {budget.noise:.3g}, epsilon {epsilon:.3g} at delta "
            f"{budget.config.delta:g} after step {budget.last_step:,}",
            "Epsilon bounds what the weights can reveal: with or without any one training sample, "
            f"no outcome is over e^{epsilon:.3g} times as likely, except with a chance of delta. "
            "Lower is more private.",
        ]

    def sampler(self, usual: Sampler) -> Sampler:
        return PoissonSampler(**vars(usual), secret=self.budget.secret)

    def before_step(self, step: int) -> None:
        if self._is_main:
            self.budget.reserve(self._run, step)

    def on_stop(self, step: int) -> None:
        if self._is_main:
            self.budget.stop_at(self._run, step)

    def metrics(self, step: int) -> dict[str, float]:
        return {"privacy/epsilon": self.budget.spent(step)}

    def statement(self, step: int) -> dict[str, Any] | None:
        return self.budget.statement(step)


def privacy_of(kind: type[Task], config: Config[Any]) -> Privacy:
    if config.privacy is None:
        return Privacy()
    if not kind.supports_privacy:
        raise InputError(f"privacy: the task {config.task.type} cannot be trained privately")
    return DpSgd()
