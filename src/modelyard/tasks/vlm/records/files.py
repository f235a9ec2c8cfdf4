"""Rows of JSON, JSONL, CSV and Parquet files, by number or by a window of bytes."""

import codecs
import json
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from modelyard.console import progress
from modelyard.data.ledger import data_rules
from modelyard.data.sources.memory import record_at
from modelyard.data.sources.parquet import ParquetRows, named_label
from modelyard.data.storage.archives import gunzipped
from modelyard.data.storage.local import Disk, File
from modelyard.errors import InputError, SampleError
from modelyard.tasks.vlm.records.discovery import is_table
from modelyard.tasks.vlm.records.spreadsheet import read_rows
from modelyard.text import read_text

_WRAPPERS = ("data", "questions", "annotations", "records", "examples", "samples", "items")
_SAMPLED_BYTES = 2**20

Row = tuple[str, Any]
"""A label for messages, and the row: parsed, or else JSON or a fault for `parsed` to read."""


class RowFile(ABC):
    """Random access to a file's items. An item is one row, or in a stream a window of rows."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.name = file.url
        """For messages. A file that was unpacked keeps the name of its archive."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, index: int) -> list[Row]: ...

    def digest(self, whole: bool) -> str:
        """A hash of the `whole` content, or else of the size and the first and last MiB."""
        size = self.file.size
        ends = (0, max(0, size - _SAMPLED_BYTES))
        digest = xxhash.xxh3_128(str(size).encode())
        starts = range(0, size, _SAMPLED_BYTES) if whole else ends
        with progress(f"hashing {self.file.name}", len(starts), "MiB") as advance:
            for start in starts:
                digest.update(Disk().read(self.file, start, min(size, start + _SAMPLED_BYTES)))
                advance(1)
        return digest.hexdigest()

    def _label(self, index: int) -> str:
        return f"{self.name}, record {index + 1}"


def parsed(row: Any) -> Any:
    if isinstance(row, SampleError):
        raise SampleError(str(row))
    if not isinstance(row, bytes):
        return row
    try:
        return json.loads(row)
    except (ValueError, RecursionError) as error:
        raise SampleError(f"not valid JSON ({_fault(error)})") from error


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        line = f"line {error.lineno}, " if "\n" in error.doc.strip() else ""
        return f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
    return "it is not UTF-8 text" if isinstance(error, UnicodeError) else str(error)


class JsonFile(RowFile):
    """A JSON list of records, bare or under a key; one record; or JSONL in UTF-16. In memory."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        text = read_text(Path(file.url))
        try:
            rows = json.loads(text)
        except (ValueError, RecursionError) as error:
            if not getattr(error, "msg", "").startswith("Extra data") or text.lstrip()[0] != "{":
                raise InputError(
                    f"{file.url}: not valid JSON ({_fault(error)}). Repair the file."
                ) from error
            rows = [line.encode() for line in text.split("\n") if line.strip()]
        self._rows = rows if isinstance(rows, list) else _unwrapped(rows) or [rows]

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, index: int) -> list[Row]:
        return [(self._label(index), self._rows[index])]


def _unwrapped(value: Any) -> list[Any] | None:
    """The records of a file such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or data_rules() < 2:
        return None
    if value.keys() & {"messages", "conversations", "instruction", "question", "text"}:
        return None
    lists = [value[key] for key in _WRAPPERS if isinstance(value.get(key), list)]
    return lists[0] if len(lists) == 1 else None


class TableFile(RowFile):
    """A CSV or TSV. It is held in memory."""

    def __init__(self, file: File, names: Iterable[str]) -> None:
        super().__init__(file)
        self._rows = read_rows(Path(file.url), names)

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, index: int) -> list[Row]:
        line, row = self._rows[index]
        return [(f"{self.name}, line {line}", row)]


class JsonlFile(RowFile):
    """A JSONL file. Only the byte offsets of its records are held in memory."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._starts, self._lines = array("q"), array("q")
        with (
            _open(file) as handle,
            progress(f"indexing {file.name}", file.size, "bytes") as advance,
        ):
            place = handle.tell()
            for number, line in enumerate(handle, 1):
                if not line.isspace():
                    self._starts.append(place)
                    self._lines.append(number)
                place += len(line)
                advance(len(line))
        self._starts.append(place)

    def __len__(self) -> int:
        return len(self._lines)

    def rows(self, index: int) -> list[Row]:
        line = self._lines[index]
        label = self._label(index) + ("" if line == index + 1 else f" (line {line})")
        return [(label, Disk().read(self.file, self._starts[index], self._starts[index + 1]))]


class StreamedJsonlFile(RowFile):
    """JSONL with no index: item i is the records that start in the file's i-th window of bytes.

    A window is as long as the first records are on average, so it holds about one.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with _open(file) as handle:
            head = handle.readlines(_SAMPLED_BYTES)
        self._width = max(1, sum(map(len, head)) // max(1, sum(not x.isspace() for x in head)))

    def __len__(self) -> int:
        return math.ceil(self.file.size / self._width)

    def rows(self, index: int) -> list[Row]:
        if Disk().stat(self.file.url) != self.file:
            raise self.file.changed()
        start, rows = index * self._width, []
        with _open(self.file) as handle:
            if start > handle.tell():
                handle.seek(start - 1)
                handle.readline(self._width + 1)  # the end of a record that began earlier
            while (place := handle.tell()) < start + self._width and (line := handle.readline()):
                if not line.isspace():
                    rows.append((f"{self.name}, record at byte {place}", line))
        return rows


def _open(file: File) -> BinaryIO:
    """The file, past any byte-order mark."""
    handle = Path(file.url).open("rb")  # noqa: SIM115
    if handle.read(3) != codecs.BOM_UTF8:
        handle.seek(0)
    return handle


class ParquetFile(RowFile):
    """A Parquet file."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._rows = ParquetRows(file)
        self._classes = self._rows.class_names if data_rules() > 1 else {}

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, index: int) -> list[Row]:
        row = self._rows[index]
        named = {column: named_label(row[column], names) for column, names in self._classes.items()}
        return [(self._label(index), _without_nulls(row | named))]


class MemoryFile(RowFile):
    """Records that were supplied in Python. Their paths start at the working directory."""

    def __init__(self, file: File, data: Any) -> None:
        super().__init__(file)
        self.name, self._data = file.name, data

    def __len__(self) -> int:
        return len(self._data)

    def rows(self, index: int) -> list[Row]:
        try:
            return [(self._label(index), record_at(self._data, index))]
        except SampleError as error:
            return [(self._label(index), error)]

    def digest(self, whole: bool) -> str:
        digest = xxhash.xxh3_128()
        for index in range(len(self)):
            digest.update(ascii(self.rows(index)[0][1]).encode())
        return digest.hexdigest()


def _without_nulls(value: Any) -> Any:
    """Drop the null keys that Parquet adds to give a column's mappings one schema."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def open_table(file: File, streaming: bool = False, names: Iterable[str] = ()) -> RowFile:
    """`names` are those that a CSV's header may have."""
    packed = file.name.lower().endswith(".gz")
    content = Disk().stat(str(gunzipped(Path(file.url)))) if packed else file
    assert content
    try:
        table = (
            TableFile(content, names) if is_table(file.name) else _by_content(content, streaming)
        )
    except OSError as error:
        raise InputError(f"Cannot read {file.url}: {error.strerror}.") from error
    table.name = file.url
    return table


def _by_content(file: File, streaming: bool) -> RowFile:
    """JSON and JSONL are not told apart by name, since many .json files hold JSONL."""
    with _open(file) as handle:
        head = handle.read(4096)
    if head.startswith(b"PAR1") or file.name.lower().endswith(".parquet"):
        return ParquetFile(file)
    first = head.lstrip().partition(b"\n")[0].strip()
    # An index by bytes needs lines that end in one byte, which UTF-16's do not.
    if first.startswith(b"[") or first == b"{" or b"\0" in head:
        return JsonFile(file)
    if streaming:
        return StreamedJsonlFile(file)
    lines = JsonlFile(file)
    is_document = len(lines) == 1 and file.name.lower().endswith(".json") and data_rules() > 1
    return JsonFile(file) if is_document else lines
