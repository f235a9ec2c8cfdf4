"""The rows of a CSV or TSV whose cells are text to learn."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from modelyard.data.sources.csv_file import SAMPLED_ROWS, CsvFile
from modelyard.errors import InputError, SampleError
from modelyard.text import folded

_LONGEST_CELL = 2**31 - 1  # A cell may hold a whole image, in base64.


def read_rows(file: Path, names: Iterable[str]) -> list[tuple[int, dict[str, str] | SampleError]]:
    """The line of each row below the header, and its cells that are not empty, by name."""
    limit = csv.field_size_limit(_LONGEST_CELL)  # It applies to the whole process.
    try:
        return list(_TextTable(file, names).records())
    finally:
        csv.field_size_limit(limit)


class _TextTable(CsvFile):
    """Its header is known by the names in it, and its cells stay as they were written."""

    def __init__(self, file: Path, names: Iterable[str]) -> None:
        self._names = set(map(folded, names))
        super().__init__(file)

    def _header(self, delimiter: str) -> tuple[int, list[str]]:
        """The first row with most known names. Titles and notes may stand above it."""
        rows = islice(self.rows(delimiter), SAMPLED_ROWS)
        return max(rows, key=lambda row: self._likeness(row[1]), default=(0, []))

    def _likeness(self, cells: list[str]) -> tuple[int, bool]:
        known = len(self._names.intersection(map(folded, cells)))
        return known, not known and len(cells) > 1

    def _score(self, delimiter: str) -> tuple[int, ...]:
        header = self._header(delimiter)[1]
        return self._likeness(header)[0], len(header)

    def records(self) -> Iterator[tuple[int, dict[str, str] | SampleError]]:
        start, header = self._header(self.delimiter)
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(f"{self.file}, line {start}: two columns are named {twice[0]}.")
        for line, cells in self._written(start):
            if [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                yield line, SampleError(f"too many cells. Quote those with {self.delimiter!r}")
            elif row := {k: v for k, v in zip(header, cells, strict=False) if k and v.strip()}:
                yield line, row

    def _written(self, start: int) -> Iterator[tuple[int, list[str]]]:
        """Rows from the header's line on. Space around a cell is text, unless the header has it."""
        lines = islice(self._text(), max(start - 1, 0), None)
        names = next(csv.reader(lines, delimiter=self.delimiter), [])
        padded = any(name != name.strip() for name in names[1:])
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=padded, strict=True)
        line = start + 1
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells] if padded else cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.file}, line {line}: a quote is not closed at the end of its cell. Put "
                'the whole cell in quotes, and write each quote inside it as "".'
            ) from error
