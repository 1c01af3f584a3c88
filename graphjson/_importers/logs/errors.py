"""Ties the error messages of frameworks to the graph that is printed beside them."""

import math
import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from graphjson._importers.logs.census import Census
from graphjson._importers.logs.outcome import ENGINE, REASON, Outcome
from graphjson._importers.logs.writers import Writers

KEYWORDS = ("CUDNN_FE fail", "No valid engine", "rror:")
#: The error of a graph that is printed only when it fails, until its message is found.
UNSTATED = "PyTorch reported an error of cuDNN"

#: An error belongs to a graph that is at most this many lines away.
_NEAR = 40
_MESSAGE = re.compile(r"(?:CUDNN_FE failure|No valid engine configs|cuDNN (?:Frontend )?[Ee]rror:)[^{;]*")


class _Placed(NamedTuple):
    line: int
    writer: int
    outcome: Outcome


class ErrorReader:
    """Needs every line while it has `explained`.

    A message goes to its writer's graph after it, or else to the one before. The message's prefix need not be the
    graph's, so it also goes to any graph that is the only one near.
    """

    def __init__(self, census: Census, log: str, writers: Writers) -> None:
        self._census, self._log, self._writers = census, log, writers
        #: The outcome whose reason each writer is about to print.
        self.explained: dict[int, _Placed] = {}
        self._errors: deque[_Placed] = deque()
        self._graphs: deque[_Placed] = deque(maxlen=4 * _NEAR)

    def read(self, number: int, line: str) -> None:
        self.explained = {writer: last for writer, last in self.explained.items() if number - last.line <= _NEAR}
        if ("rror" in line or "No valid" in line or "_FE" in line) and (message := _MESSAGE.search(line)):
            error = self._pending(number, self._writers.of(line[: message.start()]), is_message=True)
            error.fail(message[0].partition("\\n")[0].strip())
        if self.explained and (reason := REASON.search(line)):
            prefix = re.sub(r"\w+: $", "", line[: reason.start()])
            if explained := self.explained.pop(self._writers.of(prefix), None):
                explained.outcome.add_reason(reason[1], reason[2])

    def read_engine(self, number: int, line: str, failing: Callable[[int], Outcome | None]) -> None:
        """Reads a refused engine's configuration. `failing` gives the graph that a frontend's log says it is about."""
        if engine := ENGINE.search(line):
            writer = self._writers.of(line[: engine.start()])
            outcome = failing(writer) or self._pending(number, writer, is_message=False)
            outcome.sm_version, self.explained[writer] = int(engine[1]) // 10, _Placed(number, writer, outcome)

    def add_graph(self, number: int, writer: int, outcome: Outcome) -> None:
        self._place_errors(number - _NEAR)
        self._graphs.append(_Placed(number, writer, outcome))

    def finish(self) -> None:
        self._place_errors(math.inf)

    def _pending(self, number: int, writer: int, *, is_message: bool) -> Outcome:
        """Returns the error that this line adds to. Its engines and its message come in either order."""
        self._place_errors(number - _NEAR)
        last = self._errors[-1] if self._errors else None
        if not last or (is_message and last.outcome.error) or (self._graphs and self._graphs[-1].line >= last.line):
            self._errors.append(last := _Placed(number, writer, Outcome()))
        return last.outcome

    def _place_errors(self, before: float) -> None:
        while self._errors and self._errors[0].line < before:
            line, writer, found = self._errors.popleft()
            near = [graph for graph in self._graphs if abs(graph.line - line) <= _NEAR]
            if len({graph.outcome for graph in near}) > 1:
                near = [graph for graph in near if self._writers.may_be_one(graph.writer, writer) or graph.line == line]
            if found.error and near:
                outcome = next((graph for graph in near if graph.line >= line), near[-1]).outcome
                outcome.error = outcome.error.removeprefix(UNSTATED)
                outcome.fail(found.error)
                outcome.sm_version = found.sm_version or outcome.sm_version
                outcome.reasons |= found.reasons
            elif found.error:
                architecture = f" (on SM{found.sm_version})" if found.sm_version else ""
                self._census.stray_error = f"{self._log}:{line}", found.error + architecture
