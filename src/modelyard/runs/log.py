"""metrics.jsonl. It holds no timings, so it is the same whether or not the run was resumed."""

import json
import math
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from modelyard.console import log

FORMER_NAMES = {
    "goal_cosine": "text_cosine",
    "retrieval_accuracy": "recall",
    "target_cosine": "cosine",
}
"""An operator also logs each score under its name in release 0.2.0, which is never shown."""


def headline(values: Mapping[str, float]) -> dict[str, float]:
    """The scores of a set without those for single classes, and without the ends of intervals."""
    ends = _ends(values)
    return {name: value for name, value in values.items() if "/" not in name and name not in ends}


def intervals(values: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """The 95% interval of each score that has one."""
    return {
        name: (values[f"{name}_low"], values[f"{name}_high"])
        for name in values
        if f"{name}_low" in values and f"{name}_high" in values
    }


def _ends(values: Mapping[str, float]) -> list[str]:
    return [f"{name}_{end}" for name in intervals(values) for end in ("low", "high")]


def is_former_name(name: str, names: Container[str]) -> bool:
    """Whether a score repeats another among `names`."""
    score = re.sub(r"_(a|b|mean)$", "", name)  # without the ending of a baseline
    return any(score == old and new in names for new, old in FORMER_NAMES.items())


def worth_showing(values: Mapping[str, float]) -> dict[str, float]:
    """The headline scores, without a top-k accuracy that is 1 for lack of more than k classes."""
    classes = {
        name.partition("/")[2] for name in values if name.startswith(("recall/", "precision/"))
    }
    return {
        name: value
        for name, value in headline(values).items()
        if not (re.fullmatch(r"top\d+", name) and value == 1 and 0 < len(classes) <= int(name[3:]))
        and not is_former_name(name, values)
    }


def with_ends(values: Mapping[str, float]) -> dict[str, float]:
    """The scores that are worth showing, and the ends of their intervals."""
    return worth_showing(values) | {name: values[name] for name in _ends(values)}


def listed(
    values: Mapping[str, float], digits: str = ".4g", remarks: Mapping[str, str] | None = None
) -> str:
    """The scores in a line. A baseline, named SCORE_of_BASELINE, stands beside its score."""
    beside: dict[str, list[str]] = {}
    for name, value in values.items():
        score, _, baseline = name.partition("_of_")
        if baseline and score in beside:
            beside[score].append(f"{baseline.replace('_', ' ')} {value:{digits}}")
        elif name != "count":
            beside[name] = [remarks[name]] if remarks and name in remarks else []
    return ", ".join(
        f"{name} {values[name]:{digits}}" + (f" ({'; '.join(more)})" if more else "")
        for name, more in beside.items()
    )


def with_interval(values: Mapping[str, float]) -> str:
    """The scores that are worth showing, in a line. The first that has an interval shows it."""
    first = list(intervals(values).items())[:1]
    remarks = {name: f"95% interval {low:.3f} to {high:.3f}" for name, (low, high) in first}
    return listed(worth_showing(values), remarks=remarks)


class MetricLog:
    """Appends to metrics.jsonl, and rolls it back to a checkpoint's length."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        line = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in {"step": step, **values}.items()
        }
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def roll_back(self, size: int) -> None:
        """Drop what was written after the log had `size` bytes."""
        with self.path.open("a+b") as file:
            if file.tell() < size:
                log.warning(f"{self.path} has lost lines; the report will lack those steps")
                file.seek(0)
                size = file.read().rfind(b"\n") + 1
            file.truncate(size)

    def read(self) -> list[dict[str, Any]]:
        """The complete lines. A live run may still be writing the last one."""
        text = self.path.read_bytes() if self.path.exists() else b""
        lines = []
        for number, line in enumerate(text.split(b"\n")[:-1], 1):
            try:
                lines.append(dict(json.loads(line)))
            except (TypeError, ValueError):
                lines.append({"event": f"line {number:,} of {self.path.name} is damaged"})
        return lines
