"""Protobuf's wire format, which takes less code to read than a schema takes to compile."""

from collections.abc import Iterator

_VARINT, _SIZED = 0, 2
_FIXED = {1: 8, 5: 4}


class WireReader:
    """Reads fields by their numbers. Anything malformed raises ValueError."""

    def __init__(self, most_numbers: int) -> None:
        """Two bytes of a field become two hundred in memory, so their count is limited."""
        self._left = most_numbers

    def messages(self, data: memoryview, field: int) -> list[memoryview]:
        return [value for value in self.values(data, field) if isinstance(value, memoryview)]

    def number(self, data: memoryview, field: int) -> int:
        """A field that holds one unsigned number, which is 0 if it is left out."""
        return [0, *(value for value in self.values(data, field) if isinstance(value, int))][-1]

    def values(self, data: memoryview, field: int) -> Iterator[int | memoryview]:
        position = 0
        while position < len(data):
            tag, position = self.varint(data, position)
            number, kind = tag >> 3, tag & 7
            if not number or kind not in (_VARINT, _SIZED, *_FIXED):
                raise ValueError("not a field")
            value, start = (
                (_FIXED[kind], position) if kind in _FIXED else self.varint(data, position)
            )
            position = start if kind == _VARINT else start + value
            if position > len(data):
                raise ValueError("a field runs past the end")
            if number == field and kind in _FIXED:
                yield int.from_bytes(data[start:position], "little")
            elif number == field:
                yield value if kind == _VARINT else data[start:position]

    def varint(self, data: memoryview, position: int) -> tuple[int, int]:
        """The number at a position, and the position after it."""
        self._left -= 1
        if self._left < 0:
            raise ValueError("far too many fields")
        value = 0
        for count, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value & (2**64 - 1), position + count + 1
        raise ValueError("a number without an end")
