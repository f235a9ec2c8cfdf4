"""CSV that a spreadsheet opens without running a file or class name as a formula."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.runs.files import replacing

_ACTIVE = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_ACTIVE) else value


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], header: Sequence[str] = ()) -> None:
    """The first row's keys are the header, unless one is given for a table that may be empty."""
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        if header:
            writer.writerow(map(_as_text, header))
        for number, row in enumerate(rows):
            if number == 0 and not header:
                writer.writerow(map(_as_text, row))
            writer.writerow(map(_as_text, row.values()))


def read_csv(path: Path) -> Iterator[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        for row in csv.DictReader(file):
            yield {key: str(value).removeprefix("'") for key, value in row.items()}
