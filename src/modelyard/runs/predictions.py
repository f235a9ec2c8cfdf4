"""Predictions as the rows of a table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.runs.table import write_csv

_LISTED = 16  # a longer list of numbers is left out of a table


def flat_row(result: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a result into a table row, with only the highest score and no embedding."""
    row = {}
    for key, value in result.items():
        if key == "scores":
            row[f"{prefix}probability"] = round(max(value.values()), 4)
        elif key == "values" and prefix and isinstance(value, Mapping):
            # A routine's numbers are named `routine.target`, or just `area` for `area.area`.
            row |= flat_row(value, "" if [*value] == [prefix[:-1]] else prefix)
        elif isinstance(value, Mapping):
            row |= flat_row(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            row[prefix + key] = round(value, 4) if isinstance(value, float) else value
        elif len(value) <= _LISTED or all(isinstance(item, str) for item in value):
            row[prefix + key] = "; ".join(f"{v:.4g}" if type(v) is float else str(v) for v in value)
    return row


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Every column that any row has, with `error` last."""
    columns = dict.fromkeys((name for row in rows for name in row if name != "error"), "")
    columns |= {"error": ""} if any("error" in row for row in rows) else {}
    write_csv(path, (columns | dict(row) for row in rows))
