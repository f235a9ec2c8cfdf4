"""The HTML of the report."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelyard.errors import counted
from modelyard.runs.files import megabytes
from modelyard.runs.objective import Objective
from modelyard.runs.report import curves
from modelyard.runs.report.charts import swatch
from modelyard.runs.report.markup import (
    Html,
    Shown,
    fold,
    is_number,
    note,
    page,
    pairs,
    panel_box,
    section,
    table,
    tag,
)
from modelyard.runs.report.panels import render_panels

_ACTIVITIES = {"data": "waiting for data", "step": "steps"}
OTHER_VALIDATION = "The validation sets differ, so the scores are not directly comparable."


@dataclass(frozen=True)
class RunView:
    """What the report shows of one run."""

    name: str
    status: str
    facts: Mapping[str, object]  # task, model, hardware, ...
    results: Mapping[str, Mapping[str, Any]]  # by dataset, then metric
    metrics: curves.Lines
    panels: Sequence[Mapping[str, Any]]  # the task's own views
    config: Mapping[str, Any]  # flat, by dotted key
    previews: Mapping[int, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # by step
    speed: Mapping[str, Any] = field(default_factory=dict)  # as in run.json
    error: str | None = None
    objective: Objective | None = None  # of a finished run that has validation data
    scored_on: object = None  # what identifies that data

    @property
    def task(self) -> object:
        return self.config.get("task.type")


@dataclass(frozen=True)
class Verdict:
    """The names of the best runs, each with what it is best by, and why to doubt that."""

    best: Mapping[str, str]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Standings:
    """A sweep's table of trials."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str]
    warning: str | None
    first_is_best: bool  # of the runs that are shown below it


def compare(runs: Sequence[RunView]) -> Verdict:
    """Within each task, the best finished run by the first one's objective."""
    best, warnings = {}, []
    for task in dict.fromkeys(run.task for run in runs):
        rivals = [run for run in runs if run.task == task and run.objective]
        if len(rivals) < 2 or not (objective := rivals[0].objective):
            continue
        merits = {
            run.name: objective.merit(run.results.get(objective.dataset, {})) for run in rivals
        }
        best[max(merits, key=merits.__getitem__)] = f"best by {objective}"
        if others := [run.name for run in rivals if run.scored_on != rivals[0].scored_on]:
            names = ", ".join(others)
            warnings.append(
                f"{OTHER_VALIDATION} Scored on other data than {rivals[0].name}: {names}."
            )
    return Verdict(best, warnings)


def render_sweep(name: str, runs: Sequence[RunView], standings: Standings) -> str:
    verdict = Verdict({run.name: "best" for run in runs[:1] if standings.first_is_best})
    content = table(standings.columns, standings.rows), *map(note, standings.notes)
    trials = section("Trials", [panel_box("By rank", *content, wide=True)])
    warning = _warning(standings.warning) if standings.warning else Html()
    return page("sweep", name, warning, trials, *_comparison(runs, verdict))


def _warning(text: str) -> Html:
    return tag("p", text, class_="error")


def render(runs: Sequence[RunView], period: float | None = None) -> str:
    """The page of one run, which reloads every `period` seconds, or a comparison of several."""
    if len(runs) > 1:
        return page("report", f"{len(runs)} runs compared", *_comparison(runs, compare(runs)))
    (run,) = runs
    badge = tag("span", run.status, class_=f"status {run.status}")
    return page("report", run.name, _promise(period), *_single(run), badge=badge)


def _promise(period: float | None) -> Html:
    if not period:
        return Html()
    text = f"This page reloads every {period:.0f} s until the run ends."
    return tag("p", text, id="live", class_="note", data_written=time.time(), data_period=period)


def result_boxes(results: Mapping[str, Mapping[str, Any]]) -> list[Html]:
    return [
        panel_box(_counted(dataset, values), pairs(_scores(values), "results"))
        for dataset, values in results.items()
    ]


def _single(run: RunView) -> list[Html]:
    results = result_boxes(run.results)
    config = table(["key", "value"], ([key, _setting(run, key)] for key in run.config))
    return [
        _facts(run),
        section(_results_title([run]), [*(results or [note("No results yet.")]), _time(run)]),
        section("Curves", curves.of_run(run.metrics), "charts"),
        section("Details", _details(run)),
        section("Config", [fold(f"{len(run.config):,} settings", config)]),
    ]


def _comparison(runs: Sequence[RunView], verdict: Verdict) -> list[Html]:
    """Scores and curves are compared within a task: one task's loss says nothing of another's."""
    labels = [tag("span", swatch(color), run.name) for color, run in enumerate(runs)]
    marks = {name: tag("span", why, class_="status finished") for name, why in verdict.best.items()}
    marked = [
        tag("span", label, " ", marks[run.name]) if run.name in marks else label
        for run, label in zip(runs, labels, strict=True)
    ]
    tasks = list(dict.fromkeys(run.task for run in runs))
    results, charts = [], []
    for task in tasks:
        group = [index for index, run in enumerate(runs) if run.task == task]
        scores = [_flat_scores(runs[index]) for index in group]
        if any(scores):
            results.append(panel_box(task, _by_run([marked[i] for i in group], scores), wide=True))
        lines = [(runs[index].name, index, runs[index].metrics) for index in group]
        charts += curves.of_runs(lines, f" ({task})" if len(tasks) > 1 else "")
    costs = [{"status": run.status, "steps": _last_step(run), **_costs(run)} for run in runs]
    folds = [
        fold(run.name, _facts(run), tag("div", *_details(run), class_="cards")) for run in runs
    ]
    return [
        *map(_warning, verdict.warnings),
        section(_results_title(runs), results or [note("No results yet.")]),
        section("Curves", charts, "charts"),
        section("Config", [_differences(runs)]),
        section("Runs", [panel_box("The last launch of each", _by_run(labels, costs)), *folds]),
    ]


def _facts(run: RunView) -> Html:
    error = tag("p", run.error, class_="error") if run.error else ""
    return Html(pairs(run.facts, "facts") + error)


def _results_title(runs: Sequence[RunView]) -> str:
    return "Results" if all(run.status == "finished" for run in runs) else "Results so far"


def _counted(dataset: str, values: Mapping[str, Any]) -> Html:
    count = f" {counted(values['count'], 'sample')}" if is_number(values.get("count")) else ""
    return tag("span", dataset, tag("small", count))


def _scores(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if is_number(value) and name != "count"}


def _flat_scores(run: RunView) -> dict[str, float]:
    return {
        f"{dataset} {name}": value
        for dataset, values in run.results.items()
        for name, value in values.items()
        if is_number(value)
    }


def _last_step(run: RunView) -> int | None:
    return run.metrics[-1].get("step") if run.metrics else None


def _by_run(labels: Sequence[Html], values: Sequence[Mapping[str, object]]) -> Html:
    names = sorted(_union(values), key=lambda name: name.endswith(" count"))
    rows = ([label, *map(row.get, names)] for label, row in zip(labels, values, strict=True))
    return table(["run", *names], rows)


def _costs(run: RunView) -> dict[str, Shown]:
    if not run.speed:
        return {}
    seconds, peak = sum(run.speed["seconds"].values()), run.speed["peak_memory_bytes"]
    rates = {
        name.replace("_per_second", "/s"): Shown(f"{rate:,.{1 if rate >= 1 else 3}f}", rate)
        for name, rate in run.speed.items()
        if name.endswith("_per_second")
    }
    return {"time": _duration(seconds), **rates, "peak memory": Shown(megabytes(peak), peak)}


def _duration(seconds: float) -> Shown:
    unit, name = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return Shown(f"{seconds / unit:,.1f} {name}", seconds)


def _time(run: RunView) -> Html:
    seconds = run.speed.get("seconds", {})
    total = sum(seconds.values())
    if not seconds.get("step") and not seconds.get("preparation"):  # nothing was timed
        return Html()
    bar, legend = [], []
    shown = [name for name in seconds if seconds[name] >= total / 200]
    for color, name in enumerate(sorted(shown, key=seconds.get, reverse=True)):
        spent = seconds[name]
        text = f"{_ACTIVITIES.get(name, name)} {_duration(spent)} ({spent / total:.0%})"
        bar.append(tag("span", class_=f"color-{color}", style=f"width:{spent / total:.2%}"))
        legend.append(tag("li", swatch(color), text))
    return panel_box(
        tag("span", "Time and memory", tag("small", " last launch, without start-up")),
        pairs(_costs(run), "results"),
        tag("div", *bar, class_="bar"),
        tag("ul", *legend, class_="legend"),
    )


def _details(run: RunView) -> list[Html]:
    boxes = render_panels(run.panels, run.previews)
    if events := [[line.get("step"), line["event"]] for line in run.metrics if "event" in line]:
        boxes.append(panel_box("Events", table(["step", "event"], events), wide=True))
    return boxes


def _differences(runs: Sequence[RunView]) -> Html:
    rows = []
    for key in _union(run.config for run in runs):
        # Compare a key only among runs of the tasks that have it.
        tasks = {run.task for run in runs if key in run.config}
        if len({_setting(run, key) for run in runs if run.task in tasks}) > 1:
            rows.append([key, *(_setting(run, key) for run in runs)])
    if not rows:
        return note("The configs are the same.")
    return panel_box("Keys that differ", table(["key", *(run.name for run in runs)], rows))


def _setting(run: RunView, key: str) -> str | None:
    """The value unrounded, as a config file spells it; None if the run has no such key."""
    if key not in run.config:
        return None
    value = run.config[key]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _union(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
