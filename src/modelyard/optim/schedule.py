"""The learning rate as a function of the step, so that there is no state to save."""

import math
from bisect import bisect_right

from modelyard.config.interval import Pace
from modelyard.console import log
from modelyard.optim.config import ScheduleConfig


class Schedule:
    def __init__(self, config: ScheduleConfig, total: int, pace: Pace) -> None:
        def steps(point: float | str) -> int:
            if isinstance(point, str) or point >= 1:
                return pace.steps(str(point))
            return round(point * total)

        self.config = config
        self.total = total
        self.warmup = steps(config.warmup)
        self.milestones = sorted(map(steps, config.milestones))
        if total and self.warmup >= total:
            log.warning(f"the run's {total:,} steps end inside the warm-up of {self.warmup:,}")
        if late := [step for step in self.milestones if step >= total]:
            log.warning(f"the run's {total:,} steps end before the milestones {late}")

    def __call__(self, step: int) -> float:
        """The share of the peak rate for the update that follows `step` finished ones."""
        if step < self.warmup:
            return step / self.warmup
        config = self.config
        done = min(1, (step - self.warmup) / max(1, self.total - self.warmup))
        match config.type:
            case "constant":
                return 1
            case "step":
                drops = bisect_right(self.milestones, step)
                return max(config.floor, (config.gamma or 0.1) ** drops)
            case "exponential":
                return max(config.floor, (config.gamma or 0.1) ** done)
            case "cosine":
                left = (1 + math.cos(math.pi * done)) / 2
            case "linear":
                left = 1 - done
            case "polynomial":
                left = (1 - done) ** (config.power or 2)
        return config.floor + (1 - config.floor) * left
