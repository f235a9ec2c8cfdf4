"""The metric by which steps, trials and runs are compared, and the data that it was scored on."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from modelyard.config.stored import dotted
from modelyard.runs.log import headline

Values = Mapping[str, float]

_LOWER_IS_BETTER = re.compile("loss|error|^[cw]er$")
_VAL_DIGEST = re.compile(r"(^|\.)val\.(digest|fingerprint)$")


def metrics_in(scores: Mapping[str, Values]) -> list[tuple[str, str]]:
    """Each set with each of its metrics that can rank."""
    return [(name, each) for name in scores for each in headline(scores[name]) if each != "count"]


@dataclass(frozen=True)
class Objective:
    """A metric of one set. Its `sign` is 1 if higher is better, and otherwise -1."""

    dataset: str
    metric: str
    sign: int

    @classmethod
    def among(cls, scores: Mapping[str, Values], name: str | None, goal: str) -> Self | None:
        """The one that `evaluation.metric` and `evaluation.goal` mean, if the scores have it."""
        for dataset, metric in metrics_in(scores):
            if name in (None, metric, f"{dataset}|{metric}", f"{dataset}/{metric}"):
                lower = bool(_LOWER_IS_BETTER.search(metric)) if goal == "auto" else goal == "min"
                return cls(dataset, metric, -1 if lower else 1)
        return None

    def __str__(self) -> str:
        return f"{self.dataset} {self.metric}"

    def merit(self, values: Values) -> tuple[float, float]:
        """Of this set's scores. Higher is better, and the loss settles a tie."""
        value, loss = self.sign * values.get(self.metric, math.nan), -values.get("loss", 0)
        return -math.inf if math.isnan(value) else value, -math.inf if math.isnan(loss) else loss

    def scored_on(self, info: Mapping[str, Any], settings: Mapping[str, Any]) -> list[Any]:
        """From run.json and the config: JSON that differs if two runs' validation sets do."""
        facts = dotted(info.get("data", {}))
        digests = [value for key, value in facts if _VAL_DIGEST.search(key)]
        count = info["results"][self.dataset].get("count")
        return [count, settings.get(f"evaluation.sets.{self.dataset}.data") or digests]
