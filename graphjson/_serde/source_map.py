"""Where a path lies in a document's text. Only documents with findings pay for this."""

import json
import re
from collections.abc import Iterable

from graphjson._diagnostics import JsonPath

_SEPARATORS = re.compile(r"[\s,:]*")
_read_value = json.JSONDecoder().raw_decode


class Locator:
    """Finds paths in valid JSON. Each container is scanned once, however many paths lead through it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._members: dict[int, dict[str | int, tuple[int, int]]] = {}

    def offset(self, path: JsonPath, *, of_key: bool = False) -> int:
        """Where the value at `path` starts, or its key. A repeated key means its last use."""
        key = value = self._skip(0)
        for step in path:
            if value not in self._members:
                self._members[value] = self._scan(value)
            key, value = self._members[value][step]
        return key if of_key else value

    def _skip(self, offset: int) -> int:
        separators = _SEPARATORS.match(self._text, offset)
        return separators.end() if separators else offset

    def _scan(self, start: int) -> dict[str | int, tuple[int, int]]:
        members: dict[str | int, tuple[int, int]] = {}
        key = self._skip(start + 1)
        while self._text[key] not in "]}":
            step: str | int = len(members)
            value = key
            if self._text[start] == "{":
                step, end = _read_value(self._text, key)
                value = self._skip(end)
            members[step] = key, value
            key = self._skip(_read_value(self._text, value)[1])
        return members


def lines_and_columns(text: str, offsets: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Each offset's line and column, from 1, in one pass over the text."""
    places: dict[int, tuple[int, int]] = {}
    line, line_start, previous = 1, 0, 0
    for offset in sorted(offsets):
        if breaks := text.count("\n", previous, offset):
            line += breaks
            line_start = text.rindex("\n", previous, offset) + 1
        places[offset] = line, offset - line_start + 1
        previous = offset
    return places
