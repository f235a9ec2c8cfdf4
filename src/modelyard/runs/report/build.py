"""Reads run folders into the report. Needs neither torch nor the data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.console import log
from modelyard.runs.files import read_json, write_text
from modelyard.runs.folder import RunFolder
from modelyard.runs.log import worth_showing
from modelyard.runs.objective import Objective
from modelyard.runs.report.curves import Lines
from modelyard.runs.report.page import RunView, Standings, compare, render, render_sweep

REFRESH_SECONDS: float = 10

_INTERRUPTED = "No process holds this run: it was killed, or this is a copy."


def write_report(
    runs: Sequence[RunFolder],
    to: Path,
    news: Mapping[str, Any] | None = None,
    period: float = REFRESH_SECONDS,
) -> None:
    """Write the page. `news` overrides run.json. A live run's page reloads every `period` s."""
    views = _views(runs, news or {})
    is_live = views[0].status == "running" and to.resolve() == runs[0].report.resolve()
    write_text(to, render(views, period if is_live else None))
    for warning in compare(views).warnings:
        log.warning(warning)


def write_sweep_report(runs: Sequence[RunFolder], standings: Standings, to: Path) -> None:
    """A sweep's table of trials, above a comparison of some of its runs."""
    write_text(to, render_sweep(to.parent.resolve().name, _views(runs, {}), standings))


def _views(runs: Sequence[RunFolder], news: Mapping[str, Any]) -> list[RunView]:
    folders = {run.path.resolve(): run for run in runs}
    return [
        _view(run, name, run.info() | dict(news))
        for run, name in zip(folders.values(), _names(list(folders)), strict=True)
    ]


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest end of each path that no other has."""

    def name(path: Path) -> str:
        length = 1
        while sum(other.parts[-length:] == path.parts[-length:] for other in paths) > 1:
            length += 1
        return str(Path(*path.parts[-length:]))

    return [name(path) for path in paths]


def _view(run: RunFolder, name: str, info: Mapping[str, Any]) -> RunView:
    config, metrics = run.settings(), run.metrics.read()
    status, error = info["status"], info.get("error")
    if status == "running" and not run.is_owned():
        status, error = "interrupted", _INTERRUPTED
    results = info["results"] if status == "finished" else _latest_scores(metrics)
    objective = _objective(info, config) if status == "finished" else None
    return RunView(
        name=name,
        status=status,
        facts=_facts(info, config, metrics),
        results={dataset: worth_showing(values) for dataset, values in results.items()},
        metrics=metrics,
        panels=read_json(run.panels) if run.panels.exists() else [],
        config=config,
        previews=run.previews.spread(),
        speed=info.get("speed", {}),
        error=error,
        objective=objective,
        scored_on=objective and objective.scored_on(info, config),
    )


def _objective(info: Mapping[str, Any], config: Mapping[str, Any]) -> Objective | None:
    """What ranked the run's own steps. A test set never chooses."""
    scores = {k: v for k, v in info["results"].items() if not f"_{k}".endswith("_test")}
    return Objective.among(
        scores, config.get("evaluation.metric"), config.get("evaluation.goal", "auto")
    )


def _facts(info: Mapping[str, Any], config: Mapping[str, Any], metrics: Lines) -> dict[str, Any]:
    hardware, spent, planned = info["hardware"], info.get("privacy_spent"), info["steps"]
    step = info.get("last_step", max((line.get("step", 0) for line in metrics), default=0))
    chosen = info.get("final_step", step)
    facts = {
        "task": config.get("task.type"),
        "model": config.get("task.model.name"),
        "steps": planned and (f"{step:,}" if step == planned else f"{step:,} of {planned:,}"),
        "final weights": chosen != step and f"step {chosen:,}",
        "hardware": f"{hardware['processes']} x {hardware['name']}, {hardware['precision']}",
        "privacy": spent and f"epsilon {spent['epsilon']:.3g}, delta {spent['delta']:g}",
    }
    return {key: value for key, value in facts.items() if value}


def _latest_scores(metrics: Lines) -> dict[str, dict[str, Any]]:
    """Each set's last evaluation. Only an evaluation's line has a count."""
    return {
        key.removesuffix("/count"): {
            name.removeprefix(key.removesuffix("count")): value
            for name, value in line.items()
            if name != "step"
        }
        for line in metrics
        for key in line
        if key.endswith("/count")
    }
