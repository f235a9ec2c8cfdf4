"""Reading a tf.train.Example from protobuf's wire format, which takes less than its schema."""

from collections.abc import Iterator

_VARINT, _SIZED = 0, 2
_FIXED = {1: 8, 5: 4}
_BYTES_LIST, _INT64_LIST = 1, 3


class Example:
    """Features are parsed as they are asked for. Anything malformed raises ValueError."""

    def __init__(self, data: bytes) -> None:
        self.features: dict[str, memoryview] = {}
        for features in _messages(memoryview(data), 1):
            for entry in _messages(features, 1):
                key, value = _messages(entry, 1), _messages(entry, 2)
                if key and value:
                    self.features[str(key[-1], "utf-8")] = value[-1]

    def strings(self, key: str) -> list[bytes]:
        lists = _messages(self.features[key], _BYTES_LIST)
        return [bytes(value) for each in lists for value in _messages(each, 1)]

    def integers(self, key: str) -> list[int]:
        values = []
        for each in _messages(self.features[key], _INT64_LIST):
            for _, value in _fields(each):
                if isinstance(value, int):
                    values.append(value)
                    continue
                position = 0
                while position < len(value):  # packed
                    number, position = _varint(value, position)
                    values.append(number)
        return [value - (value >> 63 << 64) for value in values]


def _messages(data: memoryview, number: int) -> list[memoryview]:
    return [v for n, v in _fields(data) if n == number and isinstance(v, memoryview)]


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        number, kind = tag >> 3, tag & 7
        if not number or kind not in (_VARINT, _SIZED, *_FIXED):
            raise ValueError("not a field")
        if kind == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        size, start = _varint(data, position) if kind == _SIZED else (_FIXED[kind], position)
        position = start + size
        if position > len(data):
            raise ValueError("a field runs past the end")
        if kind == _SIZED:
            yield number, data[start:position]


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & (2**64 - 1), position + count + 1
    raise ValueError("a number without an end")
