"""Finds where JSON paths lie in a document's text. Only documents with findings pay for this."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial

from graphjson._diagnostics import JsonPath

_TOKEN = re.compile(r"[^\s,:]")
_read_value = json.JSONDecoder().raw_decode


def offsets_of(text: str, targets: Iterable[tuple[JsonPath, bool]]) -> Iterator[int]:
    """Yields where each path's value starts in valid JSON, or with True its key. A repeated key means its last use."""
    members = cache(partial(_members, text))
    for path, of_key in targets:
        key = value = _next_token(text, 0)
        for step in path:
            key, value = members(value)[step]
        yield key if of_key else value


def _next_token(text: str, offset: int) -> int:
    return next(_TOKEN.finditer(text, offset)).start()


def _members(text: str, start: int) -> dict[str | int, tuple[int, int]]:
    """Returns the offsets of the key and the value of each member of the object or array at `start`."""
    members: dict[str | int, tuple[int, int]] = {}
    key = _next_token(text, start + 1)
    while text[key] not in "]}":
        step, end = _read_value(text, key) if text[start] == "{" else (len(members), key)
        members[step] = key, (value := _next_token(text, end))
        key = _next_token(text, _read_value(text, value)[1])
    return members


def lines_and_columns(text: str, ascending_offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yields each offset's line and column, from 1, in one pass over the text."""
    line, line_start, previous = 1, 0, 0
    for offset in ascending_offsets:
        line += text.count("\n", previous, offset)
        line_start, previous = text.rfind("\n", previous, offset) + 1 or line_start, offset
        yield line, offset - line_start + 1
