"""Inputs for prediction that a table or a JSONL file lists, each with its row's other cells."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from modelyard.data.config import TableKeys
from modelyard.data.sources.inputs import expand, records
from modelyard.data.sources.table.columns import cell_at
from modelyard.data.sources.table.find import Tables
from modelyard.errors import InputError

Columns = dict[str, Any]

_TABLES = (".csv", ".tsv", ".parquet")


def with_columns(inputs: Iterable[Any]) -> Iterator[tuple[Any, Columns]]:
    """As `expand`, and it reads tables too. An image that is not in one has no columns."""
    for item in expand(inputs, "image", lists=False):
        suffix = item.suffix.lower() if isinstance(item, Path) else ""
        if suffix == ".jsonl" and item.is_file():
            yield from ((path, row if len(row) > 1 else {}) for path, row in records(item, "image"))
        elif suffix in _TABLES and item.is_file():
            yield from table_rows(item, TableKeys())
        else:
            yield item, {}


def table_rows(file: Path, keys: TableKeys) -> Iterator[tuple[Path, Columns]]:
    """Each row's image file, and its cells by header."""
    table = Tables(keys, ()).open([file])
    if table.sheet.embedded or not (table.image_columns() or keys.path_column):
        raise InputError(f"{file} has no column of image files. Their paths start at the table.")
    column = table.path_column(keys.path_column) if table.width > 1 else 0
    table.finder.fit(table.values(column))
    names = [cell_at(table.header, n) or f"column_{n + 1}" for n in range(table.width)]
    names = [name if name not in names[:n] else f"{name}_{n + 1}" for n, name in enumerate(names)]
    for line, cells in table.sheet.rows():
        if line <= table.header_line or cells == table.header or not any(cells):
            continue
        name = cell_at(cells, column)
        if table.width == line == 1 and not table.finder.names_image(name):
            continue  # the header of a plain list
        paths = table.finder.find(name, cells, None) or [name]
        if len(paths) > 1:
            raise InputError(
                f"{file}, {table.sheet.unit} {line}: {name} may be {paths[0]} or {paths[1]}. "
                "Give its path."
            )
        row = {header: cell_at(cells, n) for n, header in enumerate(names)}
        yield table.finder.root / paths[0], row if table.width > 1 else {}
