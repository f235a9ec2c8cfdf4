"""A table with a header, a column of images, and any number of columns to learn."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from modelyard.console import log
from modelyard.data.config import TableConfig
from modelyard.data.ledger import data_rules
from modelyard.data.sources.base import Source
from modelyard.data.sources.locate import locate, not_found, unwrap
from modelyard.data.sources.memory import given_tables
from modelyard.data.sources.table.columns import ImageTable, cell_at, flag_of
from modelyard.data.sources.table.find import Tables, find_tables, warn_of_unread_splits
from modelyard.data.sources.table.labels import as_list
from modelyard.data.sources.table.rows import Row, TableRows, read_tables, same_columns
from modelyard.data.sources.table.sheet import cell_of
from modelyard.data.splits import SPLITS, split_of_table
from modelyard.errors import InputError, listing

T = TypeVar("T")

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


@dataclass
class Targets:
    """For each sample of one split, its cells in the columns to learn."""

    table: ImageTable
    columns: list[str]
    rows: list[Row]

    def parse(self, convert: Callable[[str], T]) -> list[list[T]]:
        """Every cell, converted. A ValueError's text says what a cell should have been."""
        parsed, faults = [list[T]() for _ in self.rows], []
        unit = self.table.sheet.unit
        for values, row in zip(parsed, self.rows, strict=True):
            for column, cell in zip(self.columns, row.cells, strict=True):
                try:
                    values.append(convert(cell))
                except ValueError as error:
                    faults.append((row.line, f"{unit} {row.line}: {column} is {cell!r}, {error}"))
        if faults:
            raise InputError(
                f"{self.table.name} has cells that cannot be used. Correct them, or choose the "
                f"columns with data.label_columns:{listing([fault for _, fault in sorted(faults)])}"
            )
        return parsed

    def numbers(self) -> list[list[float]]:
        """Commas are decimal marks if no cell has a point, and not all could group thousands."""
        cells = [cell for row in self.rows for cell in row.cells]
        decimal = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells)
        return self.parse(partial(_number, decimal and not any("." in cell for cell in cells)))


def _number(decimal_comma: bool, cell: str) -> float:
    try:
        value = float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("not a plain number such as 1234.5")
    return value


class TargetReader:
    """Reads locations into sources, and keeps the `targets` of each source."""

    def __init__(self, config: TableConfig, wanted: Sequence[str], numbers: bool) -> None:
        """`wanted` are the columns to learn. With none, it finds those with `numbers` or labels."""
        self._config, self._wanted, self._numbers = config, wanted, numbers
        self._tables = Tables(config, wanted, old_rules=data_rules() < 2)
        self.targets: dict[Source, Targets] = {}

    def __call__(self, location: str) -> dict[str, Source]:
        tables = given_tables(location, self._tables) or self._find(location)
        sources = read_tables(tables, self._config, self._build, first=True)
        if location == locate(self._config.train) and Path(location).is_dir():
            given = [split for split in SPLITS if getattr(self._config, split)]
            warn_of_unread_splits(unwrap(Path(location)), [*sources, *given])
        return sources

    def _find(self, location: str) -> dict[str, ImageTable]:
        if (path := Path(location)).is_file():
            given = {split: getattr(self._config, split) for split in SPLITS}
            split = next(key for key, each in given.items() if each and locate(each) == location)
            return {split_of_table(self._config, split): self._tables.open([path])}
        if not path.is_dir():
            raise not_found(path, "table")
        if not (places := find_tables(unwrap(path))):
            raise InputError(f"{path} holds no table. Give one with a row for each image.")
        return self._tables.read(places)

    def _build(
        self, rows: TableRows, train: TableRows | None
    ) -> dict[str, tuple[Source, list[Row]]]:
        table = rows.table
        if not table.header:
            raise InputError(f"{table.name} needs a header that names its columns. Add one.")
        if table.old_rules:
            rows.splits = [n for n, name in enumerate(table.header) if name.lower() == "split"][:1]
        names = list(self._wanted or self._choose(train or rows))
        if train or (self._wanted and table.omits_zeros):
            columns = same_columns(rows, train or rows, names)
        else:
            columns = [table.column(name, "label_columns") for name in names]
        built = {}
        for split, found in rows.read(columns, "targets").items():
            if table.omits_zeros:
                found = [row._replace(cells=[cell or "0" for cell in row.cells]) for row in found]
            if len(columns) == 1 and not (self._numbers or table.old_rules):
                found = _joined(found, table.has_flags(columns[0]))
            if split == "test" and not table.old_rules and not any(any(r.cells) for r in found):
                log.warning(f"Left out the test split of {table.name}, which has no labels.")
                continue
            rows.require_agreement(found, [", ".join(row.cells) for row in found])
            source = rows.source(found, [""] * len(found))
            self.targets[source], built[split] = Targets(table, names, found), (source, found)
        return built

    def _choose(self, rows: TableRows) -> list[str]:
        """All the other columns, unless just one of them is of the right kind."""
        table = rows.table
        others = [column for column in rows.others() if cell_at(table.header, column)]
        if not others:
            raise InputError(f"{table.name} has no column to learn. Add one.")
        texts = [n for n in others if not any(map(_is_number, table.values(n)))]
        fitting = [n for n in others if n not in texts] if self._numbers else texts
        if not self._numbers and any(map(table.has_flags, others)):
            fitting = others
        named = [] if self._numbers else [n for n in table.label_columns() if n in others]
        for choice in () if table.old_rules else (named, fitting):
            if len(choice) == 1 and not table.has_flags(choice[0]):
                others = choice
                break
        return [table.header[column] for column in others]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell)) or flag_of(cell) is not None


def _joined(rows: list[Row], are_flags: bool) -> list[Row]:
    """A table may give each label of an image a row of its own."""
    joined = []
    for _, same in groupby(rows, lambda row: row.path):
        first, *more = same
        cells = sorted({row.cells[0] for row in (first, *more)})
        if cells[1:] and not are_flags and not any(as_list(cell) or ";" in cell for cell in cells):
            joined.append(first._replace(cells=[cell_of(cells)]))
        else:
            joined += [first, *more]
    return joined
