"""The tensors of a TensorFlow checkpoint or SavedModel, read without TensorFlow.

PREFIX.index is a LevelDB table that gives each tensor's type, shape, place and checksum. The
values lie in PREFIX.data-00000-of-00001 and its like.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from modelyard.data.protobuf import WireReader
from modelyard.data.sources.tfrecord.records import checksum
from modelyard.errors import InputError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER = 48
_FLOAT32 = 1
_MOST_NUMBERS = 20_000_000


@dataclass(frozen=True)
class Entry:
    """Where one fp32 tensor is."""

    shape: tuple[int, ...]
    file: Path
    offset: int
    size: int
    checksum: int

    def read(self) -> np.ndarray:
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset)
                data = file.read(self.size)
        except OSError as error:
            raise InputError(
                f"{self.file} cannot be read: {error.strerror}. A checkpoint needs all its files."
            ) from error
        if checksum(data) != self.checksum:
            raise InputError(f"{self.file} is cut short or corrupt. Copy the file again.")
        return np.frombuffer(data, "<f4").reshape(self.shape)


class TfCheckpoint:
    """A checkpoint's fp32 tensors by name. Others, such as the step, are left out."""

    def __init__(self, index: Path) -> None:
        self.index, self._wire = index, WireReader(_MOST_NUMBERS)
        try:
            self.entries = dict(self._entries(index.read_bytes()))
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{index} is corrupt, or is no TensorFlow checkpoint ({error}). Copy it again."
            ) from None

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """From a prefix, one of its files, a SavedModel, or a folder's latest checkpoint."""
        prefix = re.sub(r"\.(index|data-\d+-of-\d+)$", "", str(path))
        indexes = [Path(f"{prefix}.index"), path / "variables/variables.index"]
        if (state := path / "checkpoint").is_file():
            # It may hold the path that the folder had on another machine.
            latest = re.findall(rb'^model_checkpoint_path: "(?:.*[/\\])?(.+)"', state.read_bytes())
            indexes += [path / f"{name.decode(errors='replace')}.index" for name in latest]
        if len(beside := list(path.glob("*.index"))) == 1:
            indexes += beside
        if index := next((each for each in indexes if each.is_file()), None):
            return cls(index)
        if beside:
            raise InputError(f"{path} holds several checkpoints. Name one, such as {max(beside)}.")
        return None

    def _entries(self, table: bytes) -> Iterator[tuple[str, Entry]]:
        wire, footer = self._wire, memoryview(table)[-_FOOTER:]
        if not table.endswith(_MAGIC):
            raise ValueError("it does not end as one")
        position = wire.varint(footer, wire.varint(footer, 0)[1])[1]  # past an unused block's place
        blocks = [place for _, place in self._block(table, footer[position:])]
        rows = dict(row for place in blocks for row in self._block(table, place))
        shards = wire.number(rows.pop(b""), 1)
        for name, row in rows.items():
            dtype, shard, *place = (wire.number(row, field) for field in (1, 3, 4, 5, 6))
            if dtype == _FLOAT32 and not wire.messages(row, 7):  # nor stored in slices
                axes = [axis for each in wire.messages(row, 2) for axis in wire.messages(each, 2)]
                file = self.index.with_suffix(f".data-{shard:05}-of-{shards:05}")
                shape = tuple(wire.number(axis, 1) for axis in axes)
                yield name.decode(), Entry(shape, file, *place)

    def _block(self, table: bytes, place: memoryview) -> Iterator[tuple[bytes, memoryview]]:
        """Keys and values. Each key starts with some bytes of the one before."""
        start, position = self._wire.varint(place, 0)
        end = start + self._wire.varint(place, position)[0]
        # A byte for the kind of compression follows, which is none, and then the checksum.
        if table[end : end + 5] != b"\0" + checksum(table[start : end + 1]).to_bytes(4, "little"):
            raise ValueError("a block fails its checksum")
        restarts = int.from_bytes(table[end - 4 : end], "little")
        block, position, key = memoryview(table)[start : end - 4 * (restarts + 1)], 0, b""
        while position < len(block):
            shared, position = self._wire.varint(block, position)
            own, position = self._wire.varint(block, position)
            size, position = self._wire.varint(block, position)
            key = key[:shared] + block[position : position + own]
            position += own + size
            yield key, block[position - size : position]
