"""report.html: one offline page that shows a run, or compares several."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from modelyard.runs.charts import Series, line_chart
from modelyard.runs.markup import Html, card, is_number, note, number, table, tag
from modelyard.runs.panels import render_panel

# The run may be someone else's: whatever it holds, the page loads nothing and runs nothing.
_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'"
)


@dataclass(frozen=True)
class RunView:
    """What the report shows of one run."""

    name: str
    facts: Mapping[str, str]  # status, model, hardware, ...
    results: Mapping[str, Mapping[str, Any]]  # by dataset, then metric
    metrics: Sequence[Mapping[str, Any]]  # the lines of metrics.jsonl
    panels: Sequence[Mapping[str, Any]]  # the task's own views
    config: Mapping[str, Any]  # flat, by dotted key


def render(runs: Sequence[RunView]) -> str:
    """The whole page. It encodes as UTF-8, whatever text the runs hold."""
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title, " \N{MIDDLE DOT} modelyard"),
        tag("style", Html(files("modelyard.runs").joinpath("report.css").read_text("utf-8"))),
    )
    header = tag("header", note("modelyard report"), tag("h1", title))
    body = tag("body", header, *(_single(runs[0]) if len(runs) == 1 else _comparison(runs)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _single(run: RunView) -> list[Html]:
    results = [
        card(dataset, _pairs({name: number(value) for name, value in numbers.items()}, "results"))
        for dataset, numbers in _results(run).items()
    ]
    config = table(["key", "value"], ([key, _setting(run, key)] for key in run.config))
    return [
        _pairs(run.facts, "facts"),
        _section("Results", results or [note("No results yet.")]),
        _section("Curves", _curves([run]), "charts"),
        _section("Details", _details(run)),
        _section("Config", [_fold(f"{len(run.config):,} settings", config)]),
    ]


def _comparison(runs: Sequence[RunView]) -> list[Html]:
    results = [_results(run) for run in runs]
    tables = [
        card(dataset, _by_run(runs, [result.get(dataset, {}) for result in results]))
        for dataset in _union(results)
    ]
    settings = (
        [key, *(_setting(run, key) for run in runs)] for key in _union(run.config for run in runs)
    )
    differing = [row for row in settings if len(set(row[1:])) > 1]
    config = note("The configs are the same.")
    if differing:
        config = card("Keys that differ", table(["key", *(run.name for run in runs)], differing))
    folds = [
        _fold(run.name, _pairs(run.facts, "facts"), tag("div", *_details(run), class_="cards"))
        for run in runs
    ]
    return [
        _section("Results", tables or [note("No results yet.")]),
        _section("Curves", _curves(runs), "charts"),
        _section("Config", [config]),
        _section("Runs", folds),
    ]


def _results(run: RunView) -> dict[str, dict[str, float]]:
    return {
        dataset: {name: value for name, value in values.items() if is_number(value)}
        for dataset, values in run.results.items()
    }


def _by_run(runs: Sequence[RunView], values: Sequence[Mapping[str, float]]) -> Html:
    names = _union(values)
    rows = ([run.name, *map(row.get, names)] for run, row in zip(runs, values, strict=True))
    return table(["run", *names], rows)


def _curves(runs: Sequence[RunView]) -> list[Html]:
    """A chart per metric name. Colour tells the runs apart or, for one run, the datasets."""
    charts: dict[str, dict[tuple[int, str], list[tuple[Any, Any]]]]
    charts = defaultdict(lambda: defaultdict(list))
    for index, run in enumerate(runs):
        if not any(line.get("step") for line in run.metrics):
            continue  # solved without gradient steps
        for line in run.metrics:
            for key, value in line.items():
                dataset, _, name = key.partition("/")
                if name and not key.endswith("/count") and not isinstance(value, dict | list):
                    charts[name][index, dataset].append((line.get("step"), value))

    datasets = sorted({dataset for lines in charts.values() for _, dataset in lines}, key=_rank)
    cards = []
    for name, lines in sorted(charts.items(), key=lambda item: _prominence(*item)):
        dashes = sorted({dataset for _, dataset in lines}, key=_rank, reverse=True)
        series = [
            Series(dataset, points, datasets.index(dataset))
            if len(runs) == 1
            else Series(f"{runs[index].name} ({dataset})", points, index, dashes.index(dataset))
            for (index, dataset), points in lines.items()
        ]
        cards.append(line_chart(name, "step", series))
    return cards


def _rank(dataset: str) -> tuple[bool, str]:
    return dataset != "train", dataset


def _prominence(name: str, lines: Iterable[tuple[int, str]]) -> tuple[bool, bool]:
    """The loss first, then what was evaluated, then the learning rate and the like."""
    return name != "loss", all(dataset == "train" for _, dataset in lines)


def _details(run: RunView) -> list[Html]:
    cards = [render_panel(panel) for panel in run.panels]
    if events := [[line.get("step"), line["event"]] for line in run.metrics if "event" in line]:
        cards.append(card("Events", table(["step", "event"], events), wide=True))
    return cards


def _setting(run: RunView, key: str) -> str | None:
    """The value unrounded, as a config file spells it; None if the run has no such key."""
    if key not in run.config:
        return None
    value = run.config[key]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _union(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _section(title: str, content: Sequence[Html], layout: str = "cards") -> Html:
    if not content:
        return Html()
    return tag("section", tag("h2", title), tag("div", *content, class_=layout))


def _pairs(values: Mapping[str, str], style: str) -> Html:
    pairs = (tag("div", tag("dt", name), tag("dd", value)) for name, value in values.items())
    return tag("dl", *pairs, class_=style)


def _fold(summary: str, *content: Html) -> Html:
    return tag("details", tag("summary", summary), *content, class_="card wide")
