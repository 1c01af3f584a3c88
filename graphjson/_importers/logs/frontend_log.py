"""Follows cudnn-frontend's log: the verdict on each document, its plan, its errors, and the dumps of its calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from graphjson._diagnostics.rules import legacy
from graphjson._importers.logs.builds import HAS_ENGINES, HAS_PLAN, LOGGED, VALIDATED, Builds
from graphjson._importers.logs.census import MOST_REMEMBERED, Census, Sighting, forget_oldest
from graphjson._importers.logs.dumps import LoggedTensor, dumped_values, fit
from graphjson._importers.logs.finder import LABEL, Logged
from graphjson._importers.logs.outcome import END, Outcome
from graphjson._importers.logs.writers import Writers

CALL = "Executing "
#: The frontend names each node that it expands attention into, and numbers those that a callback leaves unnamed.
_UNNAMED = "pointwise node 0"
#: A plan that is loaded is logged just like one that is built, but after this banner.
_LOADING = "DESERIALIZE PLAN WITH"
#: A line matters only if it has one of these.
KEYWORDS = ("VALIDAT", CALL, "Tensor Dump", "] ERROR: ", "PLAN_DESCRIPTOR : ", "QUERY ALL OK", _UNNAMED, _LOADING)

_MOST_SOURCES = 1024
_MOST_CALLS = 8

_EXECUTING = re.compile(r"Executing (?:(?:gid|graph_uid) +(\d{1,20})|(\S*eng\d[\w=-]*))?")
_PLAN = re.compile(r"PLAN_DESCRIPTOR : (\S*eng\d[\w=-]*)")
_DUMP = re.compile(r"Tensor Dump ([Uu])id: +(-?\d{1,20}) Name: ?(.*?) Data: (.*)")
_ERROR = re.compile(rf"\] ERROR: (.*?)(?:\. \[\W+\w+\W+\] because | at /|{END})")
#: The frontend logs this as an error, and then goes on.
_HARMLESS = "CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED"
#: The frontend logs this when it merely tries that implementation, and passes it on only if the user chose that.
_PROBE = "Unified SDPA"
#: Each function that passes an error on logs the expression that returned it.
_PASSED_ON = re.compile(r"[\w:.>-]+(?:\(.*\))?")


@dataclass
class _Call:
    """The tensors that were dumped for one call. Frontends before 1.26 do not say which graph it was."""

    line: int
    gid: int | None
    dumps: dict[int, LoggedTensor] = field(default_factory=dict)
    is_launched: bool = False


@dataclass
class _Writer:
    builds: Builds = field(default_factory=Builds)
    #: The gid that the last line of a call named, and the graph that was last launched.
    launching: int | None = None
    running: Outcome | None = None
    #: Whether two calls named their graphs before either named its plan.
    is_launch_unclear: bool = False
    #: How many plans are about to be loaded, and whether the last one may have changed places with a built one.
    loading: int = 0
    is_plan_unclear: bool = False
    #: Takes the reasons that follow the last error.
    failing: Outcome | None = None
    #: Whether only the line that passes that error on can tell at which stage it arose.
    is_unplaced: bool = False


class FrontendLog:
    def __init__(self, census: Census, log: str, writers: Writers) -> None:
        self._census, self._log, self._source_of = census, log, writers.of
        self._has_stray_dumps = False
        self._writer: Callable[[int], _Writer] = lru_cache(_MOST_SOURCES)(lambda source: _Writer())
        self._calls: dict[int, _Call] = {}
        #: A gid is None here once two graphs have had it, as in processes that no prefix tells apart.
        self._by_gid: dict[tuple[int, int], Sighting | None] = {}
        #: The graphs that have a plan of each name. Two stand for all, and None is an unknown one.
        self._by_plan: dict[tuple[int, str], list[Outcome | None]] = {}

    def add_document(self, logged: Logged) -> Outcome | None:
        """Returns the graph's outcome, unless the frontend logged it itself and so will also log its errors."""
        self._end_call(source := self._source_of(logged.prefix))
        sighting = self._census.add_document(logged, self._log)
        if (gid := logged.json.gid) is not None:
            earlier = self._by_gid.get((source, gid), sighting)
            self._by_gid[source, gid] = sighting if earlier and earlier.entry is sighting.entry else None
            forget_oldest(self._by_gid, 16 * MOST_REMEMBERED)
        outcome, builds = self._outcome(sighting, source), self._writer(source).builds
        is_announced = builds.announced
        builds.start(sighting.entry, outcome)
        return None if is_announced else outcome

    def add_fragment(self, logged: Logged) -> None:
        self._end_call(source := self._source_of(logged.prefix))
        self._writer(source).builds.start(None, Outcome())

    def failing(self, source: int) -> Outcome | None:
        """Returns the outcome that cuDNN's reasons explain, if the frontend has just logged an error."""
        return self._writer(source).failing

    def read(self, number: int, line: str) -> None:
        if LABEL not in line:
            return
        if "VALIDAT" in line:
            writer = self._writer(self._source_of(line))
            if "VALIDATING GRAPH" in line:
                writer.builds.announce()
            elif "VALIDATED ALL OK" in line:
                writer.builds.advance(VALIDATED)
        elif "QUERY ALL OK" in line:
            self._writer(self._source_of(line)).builds.advance(HAS_ENGINES)
        elif _UNNAMED in line:
            self._writer(self._source_of(line)).builds.note_unnamed_node()
        elif _LOADING in line and "ALL OK" not in line:
            self._writer(self._source_of(line)).loading += 1
        elif "Tensor Dump" in line and (dump := _DUMP.search(line)):
            self._take_dump(self._source_of(line), number, dump)
        elif executing := _EXECUTING.search(line):
            self._take_call(self._source_of(line), number, executing)
        elif plan := _PLAN.search(line):
            self._take_plan(self._source_of(line), plan[1])
        elif _HARMLESS not in line and (error := _ERROR.search(line)):
            self._take_error(self._writer(self._source_of(line)), number, error[1])

    def finish(self) -> None:
        for source in list(self._calls):
            self._end_call(source)

    def _outcome(self, sighting: Sighting, source: int) -> Outcome:
        outcome = sighting.entry.outcome_in((self._log, source))
        outcome.cudnn_version = sighting.cudnn_version
        return outcome

    def _take_plan(self, source: int, name: str) -> None:
        writer = self._writer(source)
        is_awaited = writer.builds.awaits_plan()
        if writer.loading:
            writer.loading, writer.is_plan_unclear = writer.loading - 1, is_awaited
            owner = None
        else:
            owner = writer.builds.advance(HAS_PLAN, "" if writer.is_plan_unclear else _engine(name))
            owner, writer.is_plan_unclear = None if writer.is_plan_unclear else owner, False
        if is_awaited and owner not in (others := self._by_plan.get((source, name), [])):
            self._by_plan[source, name] = [*others[-1:], owner]
            forget_oldest(self._by_plan, MOST_REMEMBERED)

    def _take_error(self, writer: _Writer, number: int, error: str) -> None:
        earlier, stages = Outcome(), _stages_of(error)
        if writer.failing and _PASSED_ON.fullmatch(error):
            if not writer.is_unplaced or (_PROBE in writer.failing.error and "valid" not in error):
                return
            earlier, error = writer.failing, writer.failing.error
        is_of_either = error.startswith("No valid") and len(stages) > 1 and writer.builds.is_ambiguous(*stages)
        writer.is_unplaced = is_of_either or (_PROBE in error and not earlier.error)
        is_final = True
        if "execute" in error and writer.running:
            outcome = writer.running
        elif not writer.is_unplaced and (build := writer.builds.fail(*stages)):
            outcome = build.outcome
            # The frontend goes on to the next mode of the heuristics, or to the next engine.
            may_go_on = build.stage == HAS_ENGINES or "ENGINEHEUR" in error or "EXECUTION_PLAN" in error
            is_final = "No valid" in error or not may_go_on
            if build.entry and build.stage == LOGGED and not build.entry.is_validated:
                build.entry.is_validated = False
        else:
            outcome = earlier
            if _PROBE not in error:
                self._census.stray_error = f"{self._log}:{number}", error
        outcome.fail(error, is_final=is_final)
        outcome.sm_version = earlier.sm_version or outcome.sm_version
        outcome.reasons |= earlier.reasons
        if outcome is not earlier and earlier.error:
            self._census.stray_error = None
        writer.failing = outcome

    def _take_call(self, source: int, number: int, executing: re.Match[str]) -> None:
        call, gid, plan = self._calls.get(source), executing[1], executing[2]
        if gid is None:
            if plan:
                self._take_launch(source, plan)
            if call:
                call.is_launched = True
        else:
            writer = self._writer(source)
            writer.is_launch_unclear, writer.launching = writer.launching not in (None, int(gid)), int(gid)
            if call and call.gid is None and not call.is_launched:
                call.gid = int(gid)
            else:
                self._start_call(source, _Call(number, int(gid)))

    def _take_launch(self, source: int, plan: str) -> None:
        """Marks a graph as run. Without a gid, the name of the plan identifies it if no other has that name."""
        writer = self._writer(source)
        gid, writer.launching = writer.launching, None
        named = None if gid is None else self._by_gid.get((source, gid))
        owners = self._by_plan.get((source, plan), [])
        outcomes = [self._outcome(named, source)] if named else owners
        outcome = outcomes[0] if len(outcomes) == 1 else None
        writer.running = outcome if outcome and (outcome.stage or not outcome.failure) else Outcome()
        may_be_anothers = writer.builds.is_shared or writer.is_launch_unclear or len(owners) == 1
        writer.running.succeed("ran", _engine(plan))
        if may_be_anothers and owners != outcomes:
            writer.running.engine = ""

    def _take_dump(self, source: int, number: int, dump: re.Match[str]) -> None:
        call = self._calls.get(source)
        # Only since the spelling "uid" do the dumps of a call follow the line that names its graph.
        if call is None or (call.is_launched and dump[1] == "U"):
            self._start_call(source, call := _Call(number, None))
        call.dumps[int(dump[2])] = LoggedTensor(int(dump[2]), dump[3], dumped_values(dump[4]))

    def _start_call(self, source: int, call: _Call) -> None:
        self._end_call(source)
        self._calls[source] = call
        if len(self._calls) > _MOST_SOURCES:
            self._end_call(next(iter(self._calls)))

    def _end_call(self, source: int) -> None:
        call = self._calls.pop(source, None)
        if not call or not call.dumps:
            return
        dumps, entries = list(call.dumps.values()), self._census.entries
        if call.gid is None:
            fits = self._census.dumps.fits(dumps)
            only = next(iter(entries.values())) if len(entries) == 1 else None
        else:
            named = self._by_gid.get((source, call.gid))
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


def _stages_of(error: str) -> tuple[int, ...]:
    """Returns the stages that a build may have reached when it logs this error."""
    if "validate" in error:
        return (LOGGED,)
    if "No valid engine" in error:
        return VALIDATED, HAS_ENGINES
    if "heur" in error.lower() or "OPERATIONGRAPH" in error:
        return (VALIDATED,)
    if "plan" in error.lower():
        return (HAS_ENGINES,)
    return LOGGED, VALIDATED, HAS_ENGINES


def _engine(plan: str) -> str:
    """Drops the list of operations that starts a plan's name."""
    return plan[plan.rfind("eng") :]
