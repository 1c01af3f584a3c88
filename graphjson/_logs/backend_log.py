"""Follows cuDNN's own log, to learn which engine built or ran each graph, and why cuDNN refused it.

The log is a series of entries. Each has a header that names a function, a body, and a last line that names the thread.
"""

import re
from collections import deque
from dataclasses import dataclass, field

from graphjson._logs.census import BackendSighting, Census, forget_oldest
from graphjson._logs.outcome import ENGINE, REASON, Outcome
from graphjson._serde.logs import Logged, source_of

#: Ends the headers of both Finalize and Visualize.
FINALIZE = "lize() c"
#: An entry matters only if its header has one of these.
KEYWORDS = (FINALIZE, "_checks() c", "W! CuDNN", "E! CuDNN")
#: Of the thousands of lines with which cuDNN prints a descriptor, only these are read.
_LAST_LINE = re.compile(rb"! Process=")
_PLAN_LINES = re.compile(rb"! (?:Process=| *+(?:dimA|operation|engine_id|deviceVer|CUDNN_KNOB_TYPE_\w+): )")
#: Most entries finalize a tensor or an operation, or report that this went well.
_ROUTINE = re.compile(
    rb"([^\n!]{0,256}?)I! CuDNN \([^)]*+\) function cudnnBackendFinalize\(\) called:\r?\n\1i! +"
    rb"(?:descriptor: type=CUDNN_BACKEND_(?!ENGINE|EXECUTION)(\w+)_DESCRIPTOR"
    rb"|status: type=cudnnStatus_t; val=CUDNN_STATUS_SUCCESS)"
)

_MOST_OPEN = 256
_MOST_RECENT = 64
_LONGEST_ENTRY = 20_000
_GRAPH, _HEURISTICS, _PLAN = "OPERATIONGRAPH", "ENGINEHEUR", "EXECUTION_PLAN"
_ENGINES = ("ENGINE", "ENGINECFG")

_LINE = re.compile(r"(?:([IWE])! CuDNN \(v[^)]*\) function (\w+)\(\) called|[iwe]! +)")
_FIELD = re.compile(r"(\w+): type=(\w+)(?:; val=([^ ;]*))?")
_THREAD = re.compile(r"Process=(\d+); Thread=(\d+)")
_CONFIGURATION = re.compile(r'"engineId": ?(-?\d+),\s*"smVersion": ?(\d{1,6})')
_KNOB = re.compile(r'"CUDNN_KNOB_TYPE_(\w+)": ?(\d+)')


@dataclass
class _Entry:
    severity: str
    function: str
    line: int
    source: str | None
    has_body: bool = False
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


@dataclass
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
    def __init__(self, census: Census, log: str) -> None:
        self._census, self._log = census, log
        #: The entries whose last line has not come yet. While there are any, `read` needs the lines that follow.
        self.open: dict[str | None, _Entry] = {}
        self._threads: dict[tuple[str | None, ...], _Thread] = {}
        #: The prefixes that headers have had, as an ordered set.
        self._sources: dict[str, None] = {}
        self._awaited_statuses = 0
        self._last_descriptor = ""

    def next_needed(self, chunk: bytes, start: int, end: int) -> int:
        """Returns a position in the next line that the open entries need, or else `end`."""
        if len(self.open) != 1:
            return start
        (entry,) = self.open.values()
        if not (entry.descriptor or entry.status or entry.graph):
            return start
        match = (_PLAN_LINES if entry.descriptor == _PLAN else _LAST_LINE).search(chunk, start, end)
        return match.start() if match else end

    def skips(self, chunk: bytes, keyword: int) -> bool:
        """Returns whether the keyword at a position starts an entry that need not be read line by line."""
        if not (routine := _ROUTINE.match(chunk, chunk.rfind(b"\n", 0, keyword) + 1)):
            return False
        if routine[2]:
            self._last_descriptor = routine[2].decode()
        return bool(routine[2]) or not self._awaited_statuses

    def read(self, number: int, line: str) -> bool:
        """Returns whether the line is from cuDNN's own log."""
        if not (match := _LINE.match(line, max(line.find("! ") - 1, 0)) or _LINE.search(line, 0, 512)):
            for abandoned in [entry for entry in self.open.values() if number - entry.line > _LONGEST_ENTRY]:
                self._close(abandoned, "")
            return False
        source = source_of(line[: match.start()])
        if match[1]:
            self._sources[source] = None
            forget_oldest(self._sources, _MOST_OPEN)
            if earlier := self.open.get(source) or self.open.get(None):
                self._close(earlier, "")
            if match[1] != "I" or match[2].endswith(("lize", "_checks")):
                self.open[source] = _Entry(match[1], match[2], number, source)
            if len(self.open) > _MOST_OPEN:
                self._close(next(iter(self.open.values())), "")
        elif entry := self.open.get(source) or (
            None if source in self._sources else self._with_changing_prefix(number)
        ):
            self._read_body(entry, line[match.end() :])
        return True

    def add_graph(self, logged: Logged) -> None:
        waiting = [e for e in self.open.values() if e.function.endswith("Visualize") and e.graph is None]
        own = (entry for entry in waiting if logged.source.startswith(entry.source or ""))
        if entry := next(own, waiting[0] if waiting else None):
            entry.graph = logged
        else:
            self._take_graph(self._thread(None, ""), _Entry("I", "", logged.line, None), logged, (self._log,))

    def finish(self) -> None:
        for entry in list(self.open.values()):
            self._close(entry, "")

    def _with_changing_prefix(self, number: int) -> _Entry | None:
        """Returns the entry whose lines each have a prefix of their own, such as a line number."""
        for entry in self.open.values():
            if not entry.has_body and entry.line == number - 1 and len(self.open) == 1:
                entry.source, self.open = None, {None: entry}
                break
        return self.open.get(None)

    def _read_body(self, entry: _Entry, body: str) -> None:
        is_first, entry.has_body = not entry.has_body, True
        if body.startswith("Process="):
            self._close(entry, body)
        elif body.startswith("engineConfig") and (engine := ENGINE.search(body)):
            entry.sm_version, entry.wants_reason, entry.refused = int(engine[1]) // 10, True, entry.refused + 1
        elif found := _FIELD.match(body):
            name, kind, value = found[1], found[2], found[3] or ""
            if is_first and name == "descriptor":
                entry.descriptor = self._last_descriptor = kind.removeprefix("CUDNN_BACKEND_").removesuffix(
                    "_DESCRIPTOR"
                )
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

    def _thread(self, source: str | None, last_line: str) -> _Thread:
        ids = _THREAD.match(last_line)
        key = (source, *(ids.groups() if ids else ()))
        if key not in self._threads:
            self._threads[key] = _Thread()
            forget_oldest(self._threads, _MOST_OPEN)
        return self._threads[key]

    def _close(self, entry: _Entry, last_line: str) -> None:
        del self.open[entry.source]
        thread = self._thread(entry.source, last_line)
        if entry.graph:
            self._take_graph(thread, entry, entry.graph, (self._log, entry.source, last_line.partition(";")[0]))
        elif entry.descriptor:
            self._begin_finalizing(thread, entry)
        elif entry.status:
            self._take_status(thread, entry)
        elif entry.refused:
            self._take_refusals(thread.current, entry)
        elif entry.reasons:
            self._take_call_stack(thread, entry)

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
        if "Execute" in entry.function:
            knobs = [
                f"{name}={value}"
                for name, value in _KNOB.findall(logged.json.text, configuration.end() if configuration else 0)
            ]
            outcome.succeed("ran", " ".join([f"eng{configuration[1]}", *knobs]) if configuration else "")
            thread.running = outcome
            return
        if configuration:
            outcome.viable = (outcome.viable or 0) + 1
        else:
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
                self._census.stray_error = self._stray(entry, f"{entry.status} in finalizing {self._last_descriptor}")
            thread.failed = None
            return
        if begun.descriptor == _PLAN:
            # A program may build its plans in another order than its graphs.
            fitting = (
                outcome for sighting, outcome in thread.recent if sighting.entry and sighting.traits <= begun.traits
            )
            outcome = next(fitting, outcome) if begun.traits else Outcome()
            outcome.sm_version = begun.sm_version or outcome.sm_version
            if is_success:
                outcome.succeed("built", " ".join(begun.engine))
        elif begun.descriptor == _HEURISTICS:
            outcome.viable = outcome.viable or 0
        if not is_success and not outcome.has_plan:
            if begun.descriptor in (_GRAPH, _PLAN):
                outcome.fail(entry.status)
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
            where = f"finalizing {self._last_descriptor}" if "Finalize" in entry.function else ""
            where = where if self._last_descriptor and where else entry.function
            self._census.stray_error = self._stray(entry, f"{status} in {where}: {reason.partition(' at: ')[0]}")

    def _stray(self, entry: _Entry, error: str) -> str:
        return f"{self._log}:{entry.line}: {error}"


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
