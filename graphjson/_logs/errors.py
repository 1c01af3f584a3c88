"""Ties the error messages of frameworks to the graph that is printed beside them."""

import re
from dataclasses import dataclass

from graphjson._logs.census import Census
from graphjson._logs.outcome import ENGINE, REASON, Outcome

KEYWORDS = ("CUDNN_FE fail", "No valid engine", "cuDNN error", "cuDNN Error", "Frontend error")

#: An error belongs to a graph that is at most this many lines away.
_NEAR = 40
_MESSAGE = re.compile(r"(?:CUDNN_FE failure|No valid engine configs|cuDNN (?:Frontend )?[Ee]rror:)[^{;]*")


@dataclass
class _Placed:
    line: int
    outcome: Outcome


class ErrorReader:
    """Needs the next line while `explained` is set. A message goes to the graph after it, or else to the one before."""

    def __init__(self, census: Census, log: str) -> None:
        self._census, self._log = census, log
        #: The outcome whose reason is expected on the next line.
        self.explained: Outcome | None = None
        self._error: _Placed | None = None
        self._graph: _Placed | None = None

    def read(self, number: int, line: str) -> None:
        explained, self.explained = self.explained, None
        if ("rror" in line or "No valid" in line or "_FE" in line) and (message := _MESSAGE.search(line)):
            if self._error and (self._error.outcome.error or number - self._error.line > _NEAR):
                self.finish()
            self._pending(number).fail(message[0].partition("\\n")[0].strip())
        if explained and (reason := REASON.search(line)):
            explained.add_reason(reason[1], reason[2])

    def read_engine(self, number: int, line: str, failing: Outcome | None) -> None:
        """Reads a refused engine's configuration. `failing` is the graph that a frontend's log says it is about."""
        if engine := ENGINE.search(line):
            if self._error and number - self._error.line > _NEAR:
                self.finish()
            self.explained = failing or self._pending(number)
            self.explained.sm_version = int(engine[1]) // 10

    def add_graph(self, number: int, outcome: Outcome) -> None:
        if self._error and number - self._error.line > _NEAR:
            self.finish()
        self._graph = _Placed(number, outcome)
        self.finish()

    def finish(self) -> None:
        """Gives the pending error to the latest graph if that is near, and otherwise to the census."""
        error, graph, self._error = self._error, self._graph, None
        if not error or not (found := error.outcome).error:
            return
        if graph and abs(graph.line - error.line) <= _NEAR:
            graph.outcome.fail(found.error)
            graph.outcome.sm_version = found.sm_version or graph.outcome.sm_version
            graph.outcome.reasons |= found.reasons
        else:
            architecture = f" (on SM{found.sm_version})" if found.sm_version else ""
            self._census.stray_error = f"{self._log}:{error.line}: {found.error}{architecture}"

    def _pending(self, number: int) -> Outcome:
        self._error = self._error or _Placed(number, Outcome())
        return self._error.outcome
