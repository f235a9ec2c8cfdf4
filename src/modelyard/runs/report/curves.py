"""Which charts the lines of metrics.jsonl become."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from modelyard.runs.log import is_former_name
from modelyard.runs.report.charts import Series, line_chart
from modelyard.runs.report.markup import Html, is_number

Lines = Sequence[Mapping[str, Any]]
_Points = list[tuple[Any, Any]]


def of_run(lines: Lines) -> list[Html]:
    """A chart for each metric that moves. Colour tells the datasets apart."""
    found = _gather(lines)
    datasets = sorted({name for each in found.values() for name in each}, key=_rank)
    charts = {
        name: [Series(dataset, points, datasets.index(dataset)) for dataset, points in each.items()]
        for name, each in found.items()
        if any(map(_moves, each.values()))
    }
    for name, each in found.items():
        # A baseline, such as recall_mean, stays level, and is read against its metric.
        metric = name.rpartition("_")[0]
        if name not in charts and metric in charts:
            for dataset, points in each.items():
                label = name if len(each) == 1 else f"{name} ({dataset})"
                color = len(datasets) + len(charts[metric]) - len(found[metric])
                charts[metric].append(Series(label, points, color, dashed=True))
    names = sorted(charts, key=lambda name: _place(name, list(found[name]) == ["train"]))
    return [line_chart(name, "step", charts[name]) for name in names]


def of_runs(runs: Iterable[tuple[str, int, Lines]], suffix: str = "") -> list[Html]:
    """A chart for each key that moves, with a line for each run, given as (name, colour, lines)."""
    charts: dict[str, list[Series]] = defaultdict(list)
    for run, color, lines in runs:
        for key, points in _by_key(lines).items():
            charts[key].append(Series(run, points, color))
    moving = [key for key, series in charts.items() if any(_moves(s.points) for s in series)]
    moving.sort(key=lambda key: _place(key, key.startswith("train/")))
    return [line_chart(key + suffix, "step", charts[key]) for key in moving]


def _by_key(lines: Lines) -> dict[str, _Points]:
    points: dict[str, _Points] = defaultdict(list)
    for line in lines:
        for key, value in line.items():
            if "/" in key and not key.endswith("/count") and not isinstance(value, dict | list):
                points[key].append((line.get("step"), value))
    names = {key: key.partition("/")[2] for key in points}
    scores = set(names.values())
    # Baselines do not change in training, and are in the table of scores.
    return {
        key: points[key]
        for key, name in names.items()
        if not (is_former_name(name, scores) or name.rpartition("_of_")[0] in scores)
    }


def _gather(lines: Lines) -> dict[str, dict[str, _Points]]:
    """The points by chart, and then by dataset."""
    by_key = _by_key(lines)
    charts: dict[str, dict[str, _Points]] = defaultdict(dict)
    for key, points in by_key.items():
        dataset, _, name = key.partition("/")
        if f"train/{key}" in by_key:  # a routine's loss belongs with its own training loss
            dataset, name = "held out", key
        charts[name][dataset] = points
    return {name: {d: each[d] for d in sorted(each, key=_rank)} for name, each in charts.items()}


def _moves(points: Sequence[Sequence[Any]]) -> bool:
    """Whether the values change. A non-finite one counts, since its chart reports it."""
    return any(not is_number(y) or y != points[0][1] for _, y in points)


def _rank(dataset: str) -> tuple[bool, bool, str]:
    return dataset != "train", dataset != "val", dataset


def _place(name: str, trained_only: bool) -> tuple[bool, bool, bool]:
    """Losses first, then what was evaluated, and the learning rate last."""
    return not name.endswith("loss"), trained_only, name.endswith("lr")
