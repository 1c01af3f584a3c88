"""Keeps the lines of a log that may explain a failure: those near its start, its first traceback and its end."""

import re
from collections import deque
from collections.abc import Iterator

from graphjson._importers.logs.finder import LONGEST_PREFIX

_LINES_IN_EACH, _LONGEST_LINE = 500, 4000
_TRACEBACK = "Traceback (most recent"
#: The frontend logs the last two as errors, and then goes on.
_ROUTINE = re.compile(r"\b[Ii]! |\[cudnn_frontend\] (?!Error|ERROR)|Unified SDPA|ENGINECFG_SHARED_MEMORY_USED")
_OF_A_GRAPH = re.compile(r"\b[WwEe]! |\[cudnn_frontend\] ERROR|; Reason: ")
_JSON = re.compile(r'\{\\?"(?:context|cudnnVersion)|backend_config=|metadata=')
#: Python prints the line breaks of a message like this when the message is within another.
_ESCAPED_BREAK = re.compile(r"\\n(?![a-z])")


class Excerpt:
    def __init__(self) -> None:
        self._early: dict[int, bytes] = {}
        self._last: deque[tuple[int, bytes]] = deque(maxlen=2)

    def add(self, first_line: int, chunk: bytes, *, has_graph: bool) -> None:
        """A log of graphs is not searched for a traceback, which would cost a tenth of the speed."""
        if not self._early or (len(self._early) == 1 and not has_graph and _TRACEBACK.encode() in chunk):
            self._early[first_line] = chunk
        elif chunk:
            self._last.append((first_line, chunk))

    def lines(self, *, has_graph: bool) -> list[tuple[int, str]]:
        """Returns the lines with their numbers. Where there is a graph, its outcome has what cuDNN logged of it."""
        found = [
            (number, part)
            for number, line in self._all_lines()
            if not _ROUTINE.search(line, 0, LONGEST_PREFIX) and not (has_graph and _OF_A_GRAPH.search(line))
            for part in _ESCAPED_BREAK.split(_JSON.split(line, 1)[0][:_LONGEST_LINE])
            if part.strip()
        ]
        traceback = next((at for at, (_, text) in enumerate(found) if _TRACEBACK in text), 0)
        starts = (0, traceback - _LINES_IN_EACH // 2, len(found) - _LINES_IN_EACH)
        return [line for at, line in enumerate(found) if any(0 <= at - start < _LINES_IN_EACH for start in starts)]

    def _all_lines(self) -> Iterator[tuple[int, str]]:
        for first, chunk in sorted([*self._early.items(), *self._last]):
            yield from enumerate(chunk.decode(errors="replace").split("\n"), first)
