"""Reads Universal Binary JSON, in time and memory that the input's size bounds."""

import math
import struct
from collections.abc import Iterator
from typing import Any

from graphjson._serde.json_text import MAX_DEPTH

_NUMBERS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_CONSTANTS = {"Z": None, "T": True, "F": False}


def decode(data: bytes) -> Any:
    """Returns the value, with None for infinities and NaN as in the frontend's JSON. Raises ValueError."""
    decoder = _Decoder(data)
    value = decoder.value(decoder.marker(), 0)
    if decoder.offset < len(data):
        raise ValueError(f"it goes on after its end, at byte {decoder.offset}")
    return value


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def _take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._data):
            raise ValueError(f"it is truncated after {len(self._data)} bytes")
        return self._data[start : self.offset]

    def _skips(self, marker: bytes) -> bool:
        found = self._data.startswith(marker, self.offset)
        self.offset += found
        return found

    def _error(self, what: str) -> ValueError:
        return ValueError(f"it has {what} before byte {self.offset}")

    def marker(self) -> str:
        while self._skips(b"N"):  # padding
            pass
        return chr(self._take(1)[0])

    def _length(self) -> int:
        marker = self.marker()
        length: int = self.value(marker, 0) if marker in "iUIlL" else -1
        if length < 0:
            raise self._error("an invalid length")
        return length

    def _text(self) -> str:
        return self._take(self._length()).decode(errors="replace")

    def value(self, marker: str, depth: int) -> Any:
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker in _NUMBERS:
            (number,) = struct.unpack(_NUMBERS[marker], self._take(struct.calcsize(_NUMBERS[marker])))
            return number if math.isfinite(number) else None
        if marker in "SC":
            return self._text() if marker == "S" else chr(self._take(1)[0])
        if marker == "H":  # digits; the frontend needs it only for a gid past 2^63
            if not (digits := self._text()).isdecimal() or len(digits) > 20:
                raise self._error("an invalid number")
            return int(digits)
        if marker not in "[{":
            raise self._error(f"the unknown marker {marker!a}")
        if depth >= MAX_DEPTH:
            raise self._error(f"nesting deeper than the limit of {MAX_DEPTH}")
        if marker == "[":
            return [self.value(typed or self.marker(), depth + 1) for typed in self._members(b"]")]
        members = {}
        for typed in self._members(b"}"):
            if (key := self._text()) in members:
                raise self._error("a repeated key")
            members[key] = self.value(typed or self.marker(), depth + 1)
        return members

    def _members(self, end: bytes) -> Iterator[str | None]:
        """Yields for each member of a container the marker that they all share, if there is one."""
        typed = self.marker() if self._skips(b"$") else None
        if typed in _CONSTANTS:
            raise self._error("a container of values that take no bytes")
        if self._skips(b"#"):
            yield from (typed for _ in range(self._length()))
        else:
            while not self._skips(end):
                yield typed
