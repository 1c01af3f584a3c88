"""Follows cudnn-frontend's log: the verdict on each document, its plan, its errors, and the dumps of its calls."""

import re
from collections import deque
from dataclasses import dataclass, field

from graphjson._diagnostics.rules import legacy
from graphjson._logs.census import MOST_REMEMBERED, Census, Entry, Sighting, forget_oldest
from graphjson._logs.dumps import Dump, fit, integers
from graphjson._logs.outcome import Outcome
from graphjson._serde.logs import LABEL, Logged, source_of

CALL = "Executing "
#: A line matters only if it has one of these.
KEYWORDS = ("VALIDAT", CALL, "Tensor Dump", "] ERROR: ", "PLAN_DESCRIPTOR : ", "QUERY ALL OK")

_MOST_SOURCES = 1024
_MOST_CALLS = 8
_MOST_WAITING = 16

_EXECUTING = re.compile(r"Executing (?:(?:gid|graph_uid) +(\d{1,20})|(\S*eng\d[\w=-]*))?")
_PLAN = re.compile(r"PLAN_DESCRIPTOR : (\S*eng\d[\w=-]*)")
_DUMP = re.compile(r"Tensor Dump ([Uu])id: +(-?\d{1,20}) Name: ?(.*?) Data: (.*)")
_ERROR = re.compile(r'\] ERROR: (.*?)(?:\. \["\w+"\] because | at /|\\n"|$)')
#: The frontend logs this as an error, and then goes on.
_HARMLESS = "CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED"


@dataclass
class _Call:
    """The tensors that were dumped for one call. Frontends before 1.26 do not say which graph it was."""

    line: int
    gid: int | None
    dumps: dict[int, Dump] = field(default_factory=dict)
    is_launched: bool = False


class FrontendLog:
    def __init__(self, census: Census, log: str) -> None:
        self._census, self._log = census, log
        self._is_validating = False
        self._has_stray_dumps = False
        self._unvalidated: deque[tuple[str, Entry | None]] = deque(maxlen=MOST_REMEMBERED)
        self._by_gid: dict[tuple[str | None, int], Sighting] = {}
        self._calls: dict[str, _Call] = {}
        # The source None holds the latest of any source, for prefixes that change from line to line.
        self._building: dict[str | None, Outcome] = {}
        self._running: dict[str | None, Outcome] = {}
        self._launching: dict[str | None, int] = {}
        #: The latest graphs for which the heuristics found engines.
        self._with_engines: deque[tuple[str, Outcome]] = deque(maxlen=_MOST_WAITING)
        #: The graphs that have a plan of each name. Two stand for all.
        self._by_plan: dict[tuple[str | None, str], list[Outcome]] = {}

    def add_document(self, logged: Logged) -> Outcome:
        self._end_call(logged.source)
        sighting = self._census.add_document(logged, self._log)
        self._unvalidated.appendleft((logged.source, sighting.entry))
        if (gid := logged.json.gid) is not None:
            self._by_gid[logged.source, gid] = self._by_gid[None, gid] = sighting
            forget_oldest(self._by_gid, 16 * MOST_REMEMBERED)
        outcome = self._outcome(sighting, logged.source)
        outcome.start_attempt()
        self._building[logged.source] = self._building[None] = outcome
        forget_oldest(self._building, _MOST_SOURCES)
        return outcome

    def add_fragment(self, logged: Logged) -> None:
        self._end_call(logged.source)
        self._unvalidated.appendleft((logged.source, None))
        self._building[logged.source] = self._building[None] = Outcome()

    def expects_document(self) -> bool:
        """Returns whether the frontend has begun to validate a graph, which is when it logs a document."""
        return self._is_validating

    def failing(self, line: str) -> Outcome | None:
        """Returns the outcome that cuDNN's reasons on this line explain, if the frontend has just logged an error."""
        outcome = self._building.get(source_of(line[: line.find("{")])) or self._building.get(None)
        return outcome if outcome and outcome.error else None

    def read(self, number: int, line: str) -> None:
        if "VALIDAT" in line and ("VALIDATING GRAPH" in line or "VALIDATED ALL OK" in line):
            self._census.logs_with_verdicts.add(self._log)
            self._is_validating = "VALIDATING GRAPH" in line
            if "VALIDATED ALL OK" in line:
                self._take_verdict(source_of(line))
        elif LABEL not in line:
            return
        elif "QUERY ALL OK" in line:
            self._take_heuristics(source_of(line))
        elif "Dump" in line and (dump := _DUMP.search(line)):
            self._take_dump(source_of(line), number, dump)
        elif executing := _EXECUTING.search(line):
            self._take_call(source_of(line), number, executing)
        elif plan := _PLAN.search(line):
            self._take_plan(source_of(line), plan[1])
        elif _HARMLESS not in line and (error := _ERROR.search(line)):
            self._take_error(source_of(line), error[1])

    def finish(self) -> None:
        for source in list(self._calls):
            self._end_call(source)

    def _outcome(self, sighting: Sighting, source: str) -> Outcome:
        outcome = sighting.entry.outcome_in((self._log, source))
        outcome.cudnn_version = sighting.cudnn_version
        return outcome

    def _take_verdict(self, source: str) -> None:
        if self._unvalidated:
            # Where no prefix matches, it holds something that changes from line to line.
            own = (pair for pair in self._unvalidated if pair[0] == source)
            self._unvalidated.remove(latest := next(own, self._unvalidated[0]))
            if latest[1]:
                latest[1].is_validated = True

    def _take_heuristics(self, source: str) -> None:
        if (outcome := self._building.get(source) or self._building.get(None)) and not outcome.has_plan:
            outcome.error = ""  # another mode of the heuristics may have failed
            self._with_engines.appendleft((source, outcome))

    def _take_plan(self, source: str, name: str) -> None:
        """Credits a plan to the latest graph that can have one. The line does not name its graph."""
        outcome = latest = self._building.get(source) or self._building.get(None)
        engine = _engine(name)
        if not latest or latest.has_plan or (latest.error and "EXECUTION_PLAN" not in latest.error):
            waiting = [other for owner, other in self._with_engines if owner == source and not other.has_plan]
            outcome = waiting[0] if waiting else None
            if latest and waiting and (latest.has_plan or len(waiting) > 1):
                # The program builds its plans after several graphs, in an unknown order.
                engine, latest.engine = "", latest.engine if latest.stage == "ran" else ""
        if outcome:
            outcome.succeed("built", engine)
            for key in ((source, name), (None, name)):
                if outcome not in (others := self._by_plan.get(key, [])):
                    self._by_plan[key] = [*others[-1:], outcome]
            forget_oldest(self._by_plan, MOST_REMEMBERED)

    def _take_error(self, source: str, error: str) -> None:
        if ("execute" in error and (outcome := self._running.get(source) or self._running.get(None))) or (
            (outcome := self._building.get(source) or self._building.get(None)) and not outcome.has_plan
        ):
            outcome.fail(error)

    def _take_call(self, source: str, number: int, executing: re.Match[str]) -> None:
        call, gid, plan = self._calls.get(source), executing[1], executing[2]
        if gid is None:
            if plan:
                self._take_launch(source, plan)
            if call:
                call.is_launched = True
        else:
            self._launching[source] = self._launching[None] = int(gid)
            forget_oldest(self._launching, _MOST_SOURCES)
            if call and call.gid is None and not call.is_launched:
                call.gid = int(gid)
            else:
                self._start_call(source, _Call(number, int(gid)))

    def _take_launch(self, source: str, plan: str) -> None:
        """Marks a graph as run. Without a gid, the name of the plan identifies it if no other has that name."""
        owner = source if source in self._building else None
        gid = self._launching.pop(owner, None)
        named = None if gid is None else self._named(source, gid)
        outcomes = [self._outcome(named, source)] if named else self._by_plan.get((owner, plan), [])
        if len(outcomes) == 1:
            outcomes[0].succeed("ran", _engine(plan))
        self._running[source] = self._running[None] = outcomes[0] if len(outcomes) == 1 else Outcome()
        forget_oldest(self._running, _MOST_SOURCES)

    def _named(self, source: str, gid: int) -> Sighting | None:
        return self._by_gid.get((source, gid)) or self._by_gid.get((None, gid))

    def _take_dump(self, source: str, number: int, dump: re.Match[str]) -> None:
        call = self._calls.get(source)
        # Only since the spelling "uid" do the dumps of a call follow the line that names its graph.
        if call is None or (call.is_launched and dump[1] == "U"):
            self._start_call(source, call := _Call(number, None))
        call.dumps[int(dump[2])] = Dump(int(dump[2]), dump[3], integers(dump[4]))

    def _start_call(self, source: str, call: _Call) -> None:
        self._end_call(source)
        self._calls[source] = call
        if len(self._calls) > _MOST_SOURCES:
            self._end_call(next(iter(self._calls)))

    def _end_call(self, source: str) -> None:
        call = self._calls.pop(source, None)
        if not call or not call.dumps:
            return
        dumps, entries = list(call.dumps.values()), self._census.entries
        if call.gid is None:
            fits = self._census.dumps.fits(dumps)
            only = next(iter(entries.values())) if len(entries) == 1 else None
        else:
            named = self._named(source, call.gid)
            inputs = named and fit(named.entry.slots, named.ports, dumps)
            fits, only = {named.entry: inputs} if named and inputs else {}, named.entry if named else None
        if len(fits) == 1:
            ((entry, inputs),) = fits.items()
            entry.calls.pop(inputs, None)
            entry.calls[inputs] = None
            forget_oldest(entry.calls, _MOST_CALLS)
        elif not self._has_stray_dumps and (only is None or only.document):
            self._has_stray_dumps = True  # a training run would repeat it at every step
            cause = "fit several graphs" if fits else "are cut short, or fit no graph in the log"
            message = f"the tensor dumps of this call, and perhaps of later ones, {cause}"
            self._census.say(legacy.DUMP_NOT_PLACED.at(None, (), message), self._log, call.line)


def _engine(plan: str) -> str:
    """Drops the list of operations that starts a plan's name."""
    return plan[plan.rfind("eng") :]
