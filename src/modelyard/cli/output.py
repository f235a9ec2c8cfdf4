"""How results are printed and written."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from modelyard.cli.pipes import reader_is_gone
from modelyard.console import advancing, log, progress
from modelyard.errors import InputError, counted, listing
from modelyard.runs.log import intervals, listed, worth_showing
from modelyard.runs.predictions import WithColumns, flat_row, write_rows


@contextmanager
def notes() -> Iterator[list[str]]:
    """Collect what is logged meanwhile."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    log.addFilter(keep)
    try:
        yield messages
    finally:
        log.removeFilter(keep)


@contextmanager
def silence(wanted: bool) -> Iterator[None]:
    log.disabled = wanted
    try:
        yield
    finally:
        log.disabled = False


def score_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """A line for each set, then a row for each class from metrics named `metric/class`."""
    lines = []
    for dataset, values in scores.items():
        overall = listed(worth_showing(values), ".4f")
        lines.append(f"{dataset} ({counted(int(values['count']), 'sample')}): {overall}")
        if ends := intervals(values):
            spans = (f"{name} {low:.4f} to {high:.4f}" for name, (low, high) in ends.items())
            lines.append(f"  95% intervals: {', '.join(spans)}")
        cells = {tuple(key.split("/", 1)): value for key, value in values.items() if "/" in key}
        columns = list(dict.fromkeys(metric for metric, _ in cells))
        rows = sorted({row for _, row in cells})
        width = max(map(len, rows), default=0)
        if rows:
            lines.append(" " * (width + 2) + "".join(f"{column:>11}" for column in columns))
        for row in rows:
            shown = (f"{cells[c, row]:.4f}" if (c, row) in cells else "-" for c in columns)
            lines.append(f"  {row:<{width}}" + "".join(f"{text:>11}" for text in shown))
    return "\n".join(lines)


def _printed(result: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """A result as it is printed, and whether it is unknown. Scripts count on these columns."""
    own = result.columns if isinstance(result, WithColumns) else ()
    shown = {key: value for key, value in result.items() if key not in own}
    if sys.stdout.isatty():  # A script gets an operator's absolute paths.
        for key in shown.keys() & {"nearest", "files", "sheet"}:
            shown[key] = _from_here(shown[key])
    is_unknown = False
    if {"label", "unknown", "distance"} <= shown.keys():
        is_unknown, _ = shown.pop("unknown"), shown.pop("distance")
    for key, answer in shown.items():
        if isinstance(answer, Mapping) and key not in ("scores", "values"):
            shown[key], is_flagged = _printed(answer)
            is_unknown |= is_flagged
    return shown, is_unknown


def _from_here(value: Any) -> Any:
    """Shorten the paths that lie under the working directory."""
    if isinstance(value, list):
        return list(map(_from_here, value))
    return value.removeprefix(f"{Path.cwd()}{os.sep}") if isinstance(value, str) else value


def _cell(value: Any) -> str:
    """One line without tabs, so that each result is one row."""
    return str(value).translate({9: r"\t", 10: r"\n", 13: r"\r"})


def announce(folder: Path) -> None:
    log.info(f"wrote {', '.join(sorted(str(path) for path in folder.iterdir()))}")


def is_table_file(to: Path) -> bool:
    return to.suffix.lower() in (".csv", ".jsonl") and not to.is_dir()


def predictions(results: Iterable[dict[str, Any]], to: Path | None, as_json: bool) -> None:
    """Print each result as it comes, and write all into a folder or a .csv or .jsonl file.

    The header is a message, so that standard output holds nothing but results.
    """
    from modelyard.runs.files import replacing

    files = {suffix: to / f"predictions{suffix}" for suffix in (".csv", ".jsonl")} if to else {}
    if to and is_table_file(to):
        files = {to.suffix.lower(): to}
    errors, unknown, rows, header, jsonl = [], [], [], "", None
    with ExitStack() as stack:
        if not sys.stdout.isatty():  # on a terminal, the rows show the progress
            advance = stack.enter_context(progress("predicting", None, "done"))
            results = advancing(results, advance)
        for path in files.values():
            path.parent.mkdir(parents=True, exist_ok=True)
        if ".jsonl" in files:
            jsonl = stack.enter_context(stack.enter_context(replacing(files[".jsonl"])).open("w"))
        for result in results:
            printed, is_unknown = _printed(result)
            row = flat_row(printed)
            if is_unknown:
                unknown.append(result["input"])
            names = "\t".join(map(_cell, row))
            if "error" in result:
                errors.append(result["error"])
            elif not as_json and header != names:
                header = names
                log.info(header)
            shown = row | {"error": "(unreadable)"} if "error" in row else row
            click.echo(json.dumps(result) if as_json else "\t".join(map(_cell, shown.values())))
            if jsonl:
                jsonl.write(json.dumps(result) + "\n")
            if ".csv" in files:
                rows.append(flat_row(result))
            if not to and reader_is_gone():
                break
    if ".csv" in files:
        write_rows(files[".csv"], rows)
    if unknown and not as_json:
        log.warning(
            "These images are unlike the training data, so doubt their labels. In the output of "
            f"--json and --to, they are marked as unknown:{listing(unknown)}"
        )
    if files:
        log.info(f"wrote {' and '.join(map(str, files.values()))}")
    if errors:
        raise InputError(f"these inputs cannot be read:{listing(errors, None)}")
