"""What a sweep shows of its trials: trials.csv, the report, and the table in the terminal."""

import json
import math
import shlex
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from modelyard.config.syntax import scalar
from modelyard.runs.log import worth_showing
from modelyard.runs.report.build import write_sweep_report
from modelyard.runs.report.charts import COLORS
from modelyard.runs.report.markup import Shown, is_number, number
from modelyard.runs.report.page import OTHER_VALIDATION, Standings
from modelyard.runs.table import write_csv
from modelyard.sweep.record import SweepRecord, SweepTrial
from modelyard.sweep.space import as_overrides

TABLE, REPORT = "trials.csv", "report.html"


def write(record: SweepRecord) -> None:
    write_csv(record.folder / TABLE, _csv_rows(record))
    if not (ranked := record.ranked()):
        return
    # A chart has only so many colours. Each trial is shown by its first fold, unless it is alone.
    runs = [record.runs(each)[0] for each in ranked] if ranked[1:] else record.runs(ranked[0])
    shown = [run for run in runs if run.exists()][:COLORS]
    errors = [f"Trial {each.number} failed: {each.error}" for each in record.trials if each.error]
    notes = [*_verdict(record), *errors]
    if shown != runs or (record.folds and ranked[1:]):
        which = "the first fold of " if record.folds and ranked[1:] else ""
        notes.append(f"The rest of this page shows {which}the leading runs.")
    standings = Standings(
        *_table(record), notes, _warning(record), bool(ranked[1:]) and runs[0].exists()
    )
    write_sweep_report(shown, standings, record.folder / REPORT)


def summary(record: SweepRecord) -> str:
    """The ranked table, and where the results are."""
    columns, rows = _table(record)
    cells = [columns, *([_text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    warning = [f"warning: {text}" for text in [_warning(record)] if text]
    files = f"Table: {record.folder / TABLE}  Report: {record.folder / REPORT}"
    return "\n".join([*lines, "", *warning, files, *_verdict(record)])


def _text(value: object) -> str:
    return "-" if value is None else number(value) if isinstance(value, float) else str(value)


def _in_order(record: SweepRecord) -> list[tuple[int | None, SweepTrial]]:
    """Each trial with its rank. Only those that finished have one."""
    ranked = record.ranked()
    trials = [*ranked, *(each for each in record.trials if each not in ranked)]
    return [(n if each.status == "finished" else None, each) for n, each in enumerate(trials, 1)]


def _table(record: SweepRecord) -> tuple[list[str], list[list[Any]]]:
    objective, best = record.objective, record.best()
    assert objective and best
    metrics = [name for name in dict.fromkeys([objective.metric, "loss"]) if best.values(name)]
    rows = [
        [
            rank,
            trial.number,
            "best" if trial is best and record.trials[1:] else trial.status,
            *(_sortable(trial.point[key]) for key in record.space),
            *(None if trial.error else _mean(trial.values(name)) for name in metrics),
            Shown(f"{trial.seconds:,.0f}", trial.seconds),
        ]
        for rank, trial in _in_order(record)
    ]
    titles = (f"{objective.dataset} {name}" for name in metrics)
    return ["rank", "trial", "status", *record.space, *titles, "seconds"], rows


def _sortable(text: str) -> str:
    return Shown(text, value) if is_number(value := scalar(text)) else text


def _mean(values: Sequence[float]) -> Shown | None:
    """With the standard deviation, if there are several."""
    if not values:
        return None
    spread = f" \N{PLUS-MINUS SIGN} {number(_spread(values))}" if values[1:] else ""
    return Shown(number(fmean(values)) + spread, fmean(values))


def _spread(values: Sequence[float]) -> float:
    return stdev(values) if all(map(math.isfinite, values)) else math.nan


def _warning(record: SweepRecord) -> str | None:
    sets = {json.dumps(each.scored_on) for each in record.ranked()}
    return OTHER_VALIDATION if len(sets) > 1 else None


def _verdict(record: SweepRecord) -> list[str]:
    """The best trial's scores on every set, and where it is."""
    best = record.best()
    assert best
    infos = [run.info() for run in record.runs(best) if run.exists()]
    scores = [info["results"] for info in infos if "results" in info]
    lines = []
    for name, values in scores[0].items() if scores else ():
        metrics = [metric for metric in worth_showing(values) if metric != "count"]
        found = {m: [each[name][m] for each in scores if m in each.get(name, ())] for m in metrics}
        lines.append(f"{name}: {', '.join(f'{m} {_mean(each)}' for m, each in found.items())}")
    place = "Best run" if not record.folds else "Best runs" if record.space else "Runs"
    folds = f"/fold-1 to fold-{record.folds}" if record.folds else ""
    point = f", with {shlex.join(as_overrides(best.point))}" if best.point else ""
    return [f"{place}: {record.path(best)}{folds}{point}", *(f"  {line}" for line in lines)]


def _csv_rows(record: SweepRecord) -> list[dict[str, Any]]:
    dataset = record.objective and record.objective.dataset
    metrics = dict.fromkeys(name for trial in record.trials for name in trial.means())
    rows = []
    for rank, trial in _in_order(record):
        row: dict[str, Any] = {"rank": rank, "trial": trial.number, "status": trial.status}
        row |= {key: _cell(trial.point[key]) for key in record.space}
        for name in metrics:
            values = [] if trial.error else trial.values(name)
            row[f"{dataset}/{name}"] = fmean(values) if values else None
            if record.folds:
                row[f"{dataset}/{name}_std"] = _spread(values) if values[1:] else None
        if record.folds:
            row["folds"] = len(trial.scores)
        ending = {"seconds": round(trial.seconds, 1), "run": record.path(trial).name}
        rows.append(row | ending | {"error": trial.error})
    return rows


def _cell(text: str) -> object:
    """A number stays one, where as text its minus sign would be guarded as a formula's."""
    return value if is_number(value := scalar(text)) else text
