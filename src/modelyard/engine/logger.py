"""Turns steps into lines of metrics.jsonl, and notices when training has gone wrong.

Losses are fetched from the device only when they must be. They are then taken step by step, so
no line depends on when that happened.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from modelyard.console import log
from modelyard.data.validate import refuse_too_many
from modelyard.engine.config import RecoveryConfig
from modelyard.engine.distributed.world import World
from modelyard.engine.learner import StepOutput
from modelyard.engine.state import TrainState
from modelyard.errors import ModelyardError, counted
from modelyard.runs.log import MetricLog, listed, with_interval, worth_showing
from modelyard.runs.trackers import Trackers
from modelyard.supplied import supplied

_SETTLING_STEPS = 20  # Before these, the running mean says too little about spikes.
_QUIET_SECONDS = 10


class Diverged(ModelyardError):
    """The loss or the gradients are not finite, or the loss has spiked."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(f"step {step}: {reason}")
        self.step, self.reason = step, reason


@dataclass
class PendingStep:
    """A finished step."""

    step: int
    output: StepOutput
    rates: dict[str, float]
    closes_line: bool
    faults: dict[tuple[str, int], str] = field(default_factory=dict)
    event: str | None = None


def _floats(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


class MetricsLogger:
    """Writes to metrics.jsonl and the trackers, and shows scores on the console."""

    def __init__(
        self,
        metrics: MetricLog,
        world: World,
        sizes: Mapping[str, int],
        recovery: RecoveryConfig | None,
    ) -> None:
        self.metrics, self.world, self.sizes = metrics, world, sizes
        self.limits = recovery or RecoveryConfig()
        self.trackers, self._callbacks = Trackers(), supplied().callbacks
        self.halts = False
        """Whether a callback has asked to end the run."""
        self.pending: list[PendingStep] = []
        self.latest: dict[str, float] = {}
        """The mean losses of the last line."""
        self._shown: dict[str, tuple[int, float]] = {}

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        if self.world.is_main:
            self.metrics.append(step, values)
            self.trackers.log(step, values)
        if self._callbacks:
            self.halts |= self.world.on_main(lambda: self._call_back(step, values), patient=True)

    def _call_back(self, step: int, values: Mapping[str, Any]) -> bool:
        """Only a boolean counts, since a lambda may return whatever its last call did."""
        answers: list[Any] = [callback(step, dict(values)) for callback in self._callbacks]
        scalars = (each.item() if getattr(each, "ndim", None) == 0 else each for each in answers)
        return any(each is True for each in scalars)

    def show(self, name: str, values: Mapping[str, float], at: tuple[int, int] | None) -> None:
        """Print a set's scores. `at` is the step and the last one, if they belong to a step."""
        where = ""
        if at:
            (step, steps), now = at, time.monotonic()
            earlier, then = self._shown.get(name, (-steps, now))
            if step < steps and step - earlier < steps / 10 and now - then < _QUIET_SECONDS:
                return  # Quick evaluations would fill the screen. metrics.jsonl has them all.
            self._shown[name], where = (step, now), f"step {step:,}/{steps:,}, "
        count = counted(int(values["count"]), "sample")
        shown = listed(worth_showing(values)) if at and at[0] < at[1] else with_interval(values)
        log.info(f"{where}{name} ({count}): {shown}")

    def draw_weights(self, step: int, model: nn.Module) -> None:
        for name, weight in model.named_parameters():
            if weight.requires_grad and weight.ndim > 1:
                whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
                self.trackers.draw(step, name, whole)

    def flush(self, state: TrainState) -> None:
        """Take in the pending steps. Raises Diverged, on all ranks, at the first bad one."""
        entries, self.pending = self.pending, []
        if not entries:
            return
        ours = [(_floats(e.output.sums), _floats(e.output.norms), e.faults) for e in entries]
        for entry, *ranks in zip(entries, *self.world.gather(ours), strict=True):
            sums = {name: sum(rank[0][name] for rank in ranks) for name in entry.output.sums}
            self._watch(entry, sums, ranks[0][1], state)
            self._count_faults(entry, {k: v for rank in ranks for k, v in rank[2].items()}, state)
            if entry.event:
                self.write(entry.step, {"event": entry.event})
            for name, total in sums.items():
                window = state.window.setdefault(name, [0.0, 0.0])
                window[0] += total
                window[1] += entry.output.counts[name]
            if entry.closes_line:
                self.latest = {name: s / n for name, (s, n) in state.window.items() if n}
                line = {**self.latest, **entry.rates}
                self.write(entry.step, {f"train/{name}": value for name, value in line.items()})
                state.window = {}

    def _watch(
        self,
        entry: PendingStep,
        sums: dict[str, float],
        norms: dict[str, float],
        state: TrainState,
    ) -> None:
        for name, total in sums.items():
            if not math.isfinite(total):
                label = "the loss" if name == "loss" else f"the loss {name}"
                raise Diverged(entry.step, f"{label} is {'NaN' if math.isnan(total) else total}")
        if not all(map(math.isfinite, norms.values())):
            raise Diverged(entry.step, "the gradients are not finite")
        if not sums:
            return
        loss = sum(abs(total) / (entry.output.counts[name] or 1) for name, total in sums.items())
        recent, spike, most = state.recent_loss, self.limits.spike, self.limits.max_loss
        if most and entry.step >= self.limits.max_loss_from and loss > most:
            raise Diverged(entry.step, f"the loss is {loss:.4g}, above its limit of {most:g}")
        if spike and recent and entry.step > _SETTLING_STEPS and loss > spike * recent:
            raise Diverged(entry.step, f"the loss spiked from {recent:.4g} to {loss:.4g}")
        state.recent_loss = loss if recent is None else 0.9 * recent + 0.1 * loss

    def _count_faults(
        self, entry: PendingStep, faults: dict[tuple[str, int], str], state: TrainState
    ) -> None:
        for (stream, index), message in sorted(faults.items()):
            known = state.unreadable.setdefault(stream, [])
            if index not in known:
                known.append(index)
                log.warning(f"step {entry.step}: skipped {message}")
                self.write(entry.step, {"event": f"skipped {message}"})
                refuse_too_many(len(known), self.sizes[stream], f"samples of {stream}")
