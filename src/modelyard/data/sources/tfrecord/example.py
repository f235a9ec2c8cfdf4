"""Reading a tf.train.Example."""

import struct

from modelyard.data.protobuf import WireReader

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_MAX_NUMBERS = 200_000


class TfExample:
    """Features are parsed as they are asked for. Anything malformed raises ValueError."""

    def __init__(self, data: bytes) -> None:
        self._wire = WireReader(_MAX_NUMBERS)
        self.features: dict[str, memoryview] = {}
        for features in self._wire.messages(memoryview(data), 1):
            for entry in self._wire.messages(features, 1):
                key, value = self._wire.messages(entry, 1), self._wire.messages(entry, 2)
                if key and value:
                    self.features[str(key[-1], "utf-8")] = value[-1]

    def strings(self, key: str) -> list[bytes]:
        lists = self._wire.messages(self.features[key], _BYTES_LIST)
        return [bytes(value) for each in lists for value in self._wire.messages(each, 1)]

    def integers(self, key: str) -> list[int]:
        values = []
        for each in self._wire.messages(self.features[key], _INT64_LIST):
            for value in self._wire.values(each, 1):
                if isinstance(value, int):
                    values.append(value)
                    continue
                position = 0
                while position < len(value):  # packed
                    number, position = self._wire.varint(value, position)
                    values.append(number)
        return [value - (value >> 63 << 64) for value in values]

    def floats(self, key: str) -> list[float]:
        lists = self._wire.messages(self.features[key], _FLOAT_LIST)
        packed = b"".join(value for each in lists for value in self._wire.messages(each, 1))
        return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))

    def values(self, key: str) -> set[int | str]:
        """A feature's distinct values, whatever its type: whole numbers, and otherwise text."""
        return {
            *self.integers(key),
            *(str(text, "utf-8", "backslashreplace").strip() for text in self.strings(key)),
            *(int(number) if number.is_integer() else str(number) for number in self.floats(key)),
        } - {""}
