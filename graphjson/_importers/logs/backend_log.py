"""Follows cuDNN's own log, to learn which engine built or ran each graph, and why cuDNN refused it.

The log is a series of entries. Each has a header that names a function, a body, and a last line that names the thread.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from graphjson._importers.logs.census import BackendSighting, Census
from graphjson._importers.logs.finder import Logged
from graphjson._importers.logs.outcome import ENGINE, REASON, Outcome
from graphjson._importers.logs.writers import Writers

#: An entry matters only if its header has one of these. The first ends both Finalize and Visualize.
KEYWORDS = ("lize() c", "_checks() c", "W! CuDNN", "E! CuDNN")
#: A process that has given up on a graph fetches the error or destroys the graph.
_GIVING_UP = re.compile(
    rb"function cudnn(?:GetLastErrorString|BackendDestroyDescriptor\(\) called:"
    rb"(?!\ni! +(?:status|descriptor: type=CUDNN_BACKEND_(?!OPERATIONGRAPH))))"
)
#: Of the thousands of lines with which cuDNN prints a descriptor, only these are read.
_LAST_LINE = re.compile(rb"! (?:Process=|CuDNN \()")
_PLAN_LINES = re.compile(rb"! (?:Process=|CuDNN \(| *+(?:dimA|operation|engine_id|deviceVer|CUDNN_KNOB_TYPE_\w+): )")

_MOST_OPEN = 256
_MOST_RECENT = 64
_LONGEST_ENTRY = 20_000
_GRAPH, _HEURISTICS, _PLAN = "OPERATIONGRAPH", "ENGINEHEUR", "EXECUTION_PLAN"
_ENGINES = ("ENGINE", "ENGINECFG")
_DESTROY, _FETCH_ERROR = "cudnnBackendDestroyDescriptor", "cudnnGetLastErrorString"
_MIXED = "The lines of several processes are mixed in the log, with no prefix that tells them apart."

_LINE = re.compile(r"(?:([IWE])! CuDNN \(v[^)]*\) function (\w+)\(\) called|[iwe]! +)")
_FIELD = re.compile(r"(\w+): type=(\w+)(?:; val=([^ ;]*))?")
_THREAD = re.compile(r"Process=\d+; Thread=\d+")
_CONFIGURATION = re.compile(r'"engineId": ?(-?\d+),\s*"smVersion": ?(\d{1,6})')
_KNOB = re.compile(r'"CUDNN_KNOB_TYPE_(\w+)": ?(\d+)')


@dataclass
class _Entry:
    severity: str
    function: str
    line: int
    source: int
    has_body: bool = False
    #: The line on which its graph starts.
    graph_line: int = 0
    descriptor: str = ""
    status: str = ""
    graph: Logged | None = None
    #: The words that name an engine, such as ["eng47", "TILE_SIZE=2"].
    engine: list[str] = field(default_factory=list)
    sm_version: int | None = None
    traits: set[str] = field(default_factory=set)
    #: The innermost status and reason of each call stack.
    reasons: list[tuple[str, str]] = field(default_factory=list)
    wants_reason: bool = True
    refused: int = 0


@dataclass(eq=False)
class _Thread:
    recent: deque[tuple[BackendSighting, Outcome]] = field(default_factory=lambda: deque(maxlen=_MOST_RECENT))
    #: The graph that the thread works on, and the one that it last launched.
    current: Outcome = field(default_factory=Outcome)
    running: Outcome | None = None
    #: The entry that began to finalize a graph, heuristics, an engine or a plan, until its status is logged.
    finalizing: _Entry | None = None
    #: The GPU of its last graph that named one.
    sm_version: int | None = None
    #: Whose failure the next call stack explains.
    failed: Outcome | None = None


class BackendLog:
    def __init__(self, census: Census, log: str, writers: Writers) -> None:
        self._census, self._log, self._source_of = census, log, writers.of
        #: The entries whose last line has not come yet. While there are any, `read` needs the lines that follow.
        self.open: dict[int, _Entry] = {}
        #: The threads that have met an error and may yet overcome it. While there are any, `read` needs more entries.
        self.struggling: set[_Thread] = set()
        self._thread: Callable[[int, str | None], _Thread] = lru_cache(_MOST_OPEN)(lambda source, ids: _Thread())
        #: The sources whose entries were seen to break into each other, so that no line's thread is certain.
        self._mixed: set[int] = set()
        self._awaited_statuses = 0
        self._last_descriptor = ""

    def next_needed(self, chunk: bytes, start: int, end: int) -> int:
        """Returns a position in the next line that the open entries or the struggling threads need, or else `end`."""
        if not self.open:
            return match.start() if (match := _GIVING_UP.search(chunk, start, end)) else end
        if len(self.open) != 1:
            return start
        (entry,) = self.open.values()
        if not (entry.descriptor or entry.status or entry.graph):
            return start
        match = (_PLAN_LINES if entry.descriptor == _PLAN else _LAST_LINE).search(chunk, start, end)
        return match.start() if match else end

    def read(self, number: int, line: str) -> bool:
        """Returns whether the line is from cuDNN's own log."""
        if not (match := _LINE.match(line, max(line.find("! ") - 1, 0)) or _LINE.search(line, 0, 512)):
            for abandoned in [entry for entry in self.open.values() if number - entry.line > _LONGEST_ENTRY]:
                self._close(abandoned, "")
            return False
        source = self._source_of(line[: match.start()])
        if match[1]:
            if earlier := self.open.get(source):
                self._mixed.add(source)
                self._close(earlier, "")
            is_telling = bool(self.struggling) and match[2] in (_DESTROY, _FETCH_ERROR)
            if match[1] != "I" or match[2].endswith(("lize", "_checks")) or is_telling:
                self.open[source] = _Entry(match[1], match[2], number, source)
            if len(self.open) > _MOST_OPEN:
                self._close(next(iter(self.open.values())), "")
        elif entry := self.open.get(source):
            self._read_body(entry, number, line[match.end() :])
        return True

    def add_graph(self, logged: Logged) -> None:
        if entry := next((entry for entry in self.open.values() if entry.graph_line == logged.line), None):
            entry.graph = logged
        else:
            self._take_graph(_Thread(), _Entry("I", "", logged.line, 0), logged, (self._log,))

    def finish(self) -> None:
        for entry in list(self.open.values()):
            self._close(entry, "")
        mixed = {(self._log, source) for source in self._mixed}
        for graph in self._census.entries.values() if mixed else ():
            for process, outcome in graph.outcomes.items():
                if isinstance(process, tuple) and len(process) > 2 and process[:2] in mixed:
                    graph.outcomes[process] = Outcome(outcome.cudnn_version, doubt=_MIXED)

    def _read_body(self, entry: _Entry, number: int, body: str) -> None:
        is_first, entry.has_body = not entry.has_body, True
        if body.startswith("apiLog") and entry.function.endswith("Visualize"):
            entry.graph_line = entry.graph_line or number
        if body.startswith("Process="):
            self._close(entry, body)
        elif body.startswith("engineConfig") and (engine := ENGINE.search(body)):
            entry.sm_version, entry.wants_reason, entry.refused = int(engine[1]) // 10, True, entry.refused + 1
        elif found := _FIELD.match(body):
            name, kind, value = found[1], found[2], found[3] or ""
            if is_first and entry.function == _DESTROY:
                if f"_{_GRAPH}_" in kind:
                    entry.descriptor = _GRAPH
                else:
                    del self.open[entry.source]
            elif is_first and name == "descriptor":
                entry.descriptor = kind.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR")
                self._last_descriptor = entry.descriptor
                if entry.descriptor not in (_HEURISTICS, _PLAN, *_ENGINES):
                    del self.open[entry.source]
            elif is_first and name == "status":
                entry.status = value
                if value == "CUDNN_STATUS_SUCCESS" and not self._awaited_statuses:
                    del self.open[entry.source]
            elif entry.descriptor == _PLAN:
                _read_plan_field(entry, name, kind, value)
        elif entry.wants_reason and (reason := REASON.search(body)) and reason[1] != "CUDNN_STATUS_SUCCESS":
            entry.reasons.append((reason[1], reason[2]))
            entry.wants_reason = False

    def _close(self, entry: _Entry, last_line: str) -> None:
        del self.open[entry.source]
        # Without its last line an entry names no thread, and may have lost part of its body.
        ids = _THREAD.match(last_line)
        thread = self._thread(entry.source, ids and ids[0]) if last_line else _Thread()
        if entry.graph:
            self._take_graph(thread, entry, entry.graph, (self._log, entry.source, last_line.partition(";")[0]))
        elif entry.function in (_DESTROY, _FETCH_ERROR):
            # The frontend also fetches the error of each plan that fails, before it tries the next.
            if entry.descriptor or (entry.function == _FETCH_ERROR and not thread.current.error):
                thread.current.conclude()
        elif entry.descriptor:
            self._begin_finalizing(thread, entry)
        elif entry.status:
            self._take_status(thread, entry)
        elif entry.refused:
            self._take_refusals(thread.current, entry)
        elif entry.reasons:
            self._take_call_stack(thread, entry)
        if last_line and thread.current.setback and not thread.current.is_concluded:
            self.struggling.add(thread)
        else:
            self.struggling.discard(thread)

    def _begin_finalizing(self, thread: _Thread, entry: _Entry) -> None:
        self._awaited_statuses += thread.finalizing is None
        thread.finalizing, thread.failed = entry, None

    def _take_graph(self, thread: _Thread, entry: _Entry, logged: Logged, process: tuple[object, ...]) -> None:
        sighting = self._census.add_backend_graph(logged, self._log)
        outcome = sighting.entry.outcome_in(process) if sighting.entry else Outcome()
        outcome.cudnn_version = sighting.cudnn_version
        configuration = _CONFIGURATION.search(logged.json.text, max(logged.json.text.rfind('"engineId"'), 0))
        if configuration:
            thread.sm_version = int(configuration[2]) // 10
        outcome.sm_version = thread.sm_version or outcome.sm_version
        if sighting.entry and (not configuration or not sighting.entry.counts[False]):
            sighting.entry.counts[False] += 1
        if sighting.entry and thread.current is not outcome:
            thread.current.conclude()
        if "Execute" in entry.function:
            outcome.succeed("ran", _engine_of(configuration) if configuration else "")
            thread.running = outcome
            return
        if configuration:
            outcome.viable = (outcome.viable or 0) + 1
        else:
            outcome.conclude()
            outcome.start_attempt()
            entry.descriptor = _GRAPH
            self._begin_finalizing(thread, entry)
        if thread.current is not outcome:
            thread.recent.appendleft((sighting, outcome))
            thread.current = outcome

    def _take_status(self, thread: _Thread, entry: _Entry) -> None:
        begun, thread.finalizing = thread.finalizing, None
        self._awaited_statuses -= begun is not None
        outcome, is_success = thread.current, entry.status == "CUDNN_STATUS_SUCCESS"
        if begun is None:
            if not is_success:
                self._note_stray(entry, f"{entry.status} in finalizing {self._last_descriptor}")
            thread.failed = None
            return
        if begun.descriptor == _PLAN:
            outcome = _owner_of_plan(thread, begun.traits)
            outcome.sm_version = begun.sm_version or outcome.sm_version
            if is_success:
                outcome.succeed("built", " ".join(begun.engine))
        elif begun.descriptor == _HEURISTICS:
            outcome.viable = outcome.viable or 0
        if not is_success and not outcome.has_plan:
            if begun.descriptor in (_GRAPH, _PLAN):
                outcome.fail(entry.status, is_final=begun.descriptor == _GRAPH or outcome is not thread.current)
            thread.failed = outcome
        elif not is_success:
            thread.failed = Outcome()

    def _take_refusals(self, outcome: Outcome, entry: _Entry) -> None:
        outcome.viable = (outcome.viable or 0) - entry.refused
        outcome.sm_version = entry.sm_version
        for reason in entry.reasons if not outcome.has_plan else ():
            outcome.add_reason(*reason)

    def _take_call_stack(self, thread: _Thread, entry: _Entry) -> None:
        status, reason = entry.reasons[0]
        if "Finalize" in entry.function and thread.failed:
            thread.failed.add_reason(status, reason)
            thread.failed = None
        elif entry.function.startswith("cudnnBackendExecute") and entry.severity == "E" and thread.running:
            thread.running.fail(status)
            thread.running.add_reason(status, reason)
        elif entry.severity == "E":
            is_finalizing = "Finalize" in entry.function and self._last_descriptor
            where = f"finalizing {self._last_descriptor}" if is_finalizing else entry.function
            self._note_stray(entry, f"{status} in {where}: {reason.partition(' at: ')[0]}")

    def _note_stray(self, entry: _Entry, error: str) -> None:
        self._census.stray_error = f"{self._log}:{entry.line}", error


def _owner_of_plan(thread: _Thread, traits: set[str]) -> Outcome:
    """Finds a plan's graph by its operations and shapes, since a program may build its plans in any order."""
    fitting = {outcome: len(seen.traits) for seen, outcome in thread.recent if seen.entry and seen.traits <= traits}
    closest = [outcome for outcome, size in fitting.items() if size == max(fitting.values())]
    waiting = [outcome for outcome in closest if not (outcome.has_plan or outcome.is_concluded)]
    if len(waiting) > 1:
        return Outcome()
    return next(iter(waiting or closest), Outcome())


def _engine_of(configuration: re.Match[str]) -> str:
    knobs = _KNOB.findall(configuration.string, configuration.end())
    return " ".join([f"eng{configuration[1]}", *map("=".join, knobs)])


def _read_plan_field(entry: _Entry, name: str, kind: str, value: str) -> None:
    if name == "operation":
        entry.traits.add(kind)
    elif name == "dimA" and value != "[]":
        entry.traits.add(value)
    elif name == "engine_id":
        entry.engine = [f"eng{value}"]
    elif name == "deviceVer" and value.isdecimal() and len(value) < 7:
        entry.sm_version = int(value) // 10
    elif name.startswith("CUDNN_KNOB_TYPE_") and value != "-1":
        entry.engine.append(f"{name.removeprefix('CUDNN_KNOB_TYPE_')}={value}")
