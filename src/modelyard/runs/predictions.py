"""Predictions as the rows of a table."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.runs.table import write_csv

_RESULTS = ("label", "scores", "probability", "unknown", "distance", "heat_map", "error")
_LISTED = 16  # a longer list of numbers is left out of a table


class WithColumns(dict[str, Any]):
    """A result, and then its input's own columns. A name that is taken gets the prefix input_."""

    columns: Collection[str] = ()

    @classmethod
    def of(
        cls, result: dict[str, Any], columns: Mapping[str, Any], *reserved: str
    ) -> dict[str, Any]:
        if not columns:
            return result
        merged = cls(result)
        for name, value in columns.items():
            while name in merged or name in _RESULTS or name in reserved:
                name = f"input_{name}"
            merged[name] = value
        merged.columns = merged.keys() - result.keys()
        return merged


def flat_row(result: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a result into a table row, with only the highest score and no embedding."""
    row = {}
    for key, value in result.items():
        if isinstance(result, WithColumns) and key in result.columns:
            is_nested = isinstance(value, list | dict)
            row[key] = json.dumps(value, ensure_ascii=False) if is_nested else value
        elif key == "scores":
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
