"""Works out which graph each step in cudnn-frontend's log is about, since those lines do not name one.

If a plan or an error is logged while several graphs of a process wait for one, their outcomes stay unknown, unless all
of them are built or a later call names one.
"""

from dataclasses import dataclass, field

from graphjson._importers.logs.census import Entry
from graphjson._importers.logs.outcome import Outcome

_MOST_WAITING = 64
_AMBIGUOUS = "The log does not say which of several graphs its lines about plans and errors belong to."
#: The stages of a build, in order.
LOGGED, VALIDATED, HAS_ENGINES, HAS_PLAN = range(4)


@dataclass(eq=False)
class Build:
    """One attempt to build a graph. A truncated document has no entry."""

    entry: Entry | None
    outcome: Outcome
    #: None for a document that was logged with no banners, after which any step may come.
    stage: int | None
    has_failed: bool = False
    has_unnamed_node: bool = False
    #: The builds, itself among them, with which it may have been confused.
    rivals: list["Build"] = field(default_factory=list)


class Builds:
    """The unfinished builds of one writer, which may be several processes if no prefix tells them apart.

    A step is credited only if it can be about just one graph. Otherwise the graphs that it may be about are rivals,
    and nothing is said of them until all have come equally far.
    """

    def __init__(self) -> None:
        self._waiting: list[Build] = []
        #: How many validations have begun whose document has not come yet.
        self.announced = 0
        #: Whether two builds were seen to overlap in a way that one thread's cannot.
        self.is_shared = False

    def announce(self) -> None:
        self.is_shared |= bool(self.announced)
        self.announced += 1
        self._waiting = [build for build in self._waiting if build.stage is not None]

    def start(self, entry: Entry | None, outcome: Outcome) -> None:
        stage, self.announced = LOGGED if self.announced else None, max(self.announced - 1, 0)
        if stage is None and any(build.outcome is outcome and not build.has_failed for build in self._waiting):
            return  # the program printed the graph that it is building
        self.is_shared |= any(build.stage == LOGGED and not build.has_failed for build in self._waiting)
        waiting = [build for build in self._waiting[-_MOST_WAITING:] if not self._is_over(build, entry)]
        for build in self._waiting:
            if build not in waiting:
                build.outcome.conclude()
        if all(build.outcome is not outcome for build in waiting):
            outcome.start_attempt()
        self._waiting = [*waiting, Build(entry, outcome, stage)]

    def advance(self, stage: int, engine: str = "") -> Outcome | None:
        """Takes a step that went well, and returns the outcome of its graph if that is certain."""
        if stage == VALIDATED and not any(build.stage == LOGGED for build in self._waiting):
            self.announced = 0
        if not (candidates := self._at(stage - 1)):
            return None
        build = _choose(candidates)
        build.has_failed = False
        if build.stage is not None or stage == HAS_PLAN:
            build.stage = stage
        if stage == HAS_PLAN:
            self._waiting.remove(build)
        rivals = build.rivals
        if not rivals or all(rival.stage == stage and not rival.has_failed for rival in rivals):
            for settled in rivals or [build]:
                settled.rivals, settled.outcome.doubt = [], ""
                if settled.entry and settled.entry.is_validated is not True:
                    settled.entry.is_validated = True if stage == VALIDATED or build.stage else None
                if stage == HAS_PLAN and not (self.is_shared and settled.outcome.failure):
                    settled.outcome.succeed("built", "" if rivals else engine)
                elif not settled.outcome.is_concluded:
                    settled.outcome.error = ""  # another mode of the heuristics had failed
        return None if rivals else build.outcome

    def fail(self, *stages: int) -> Build | None:
        """Takes an error at one of these stages, and returns its build if that is certain."""
        if not (candidates := self._at(*stages)):
            return None
        build = _choose(candidates)
        build.has_failed = True
        return None if build.rivals else build

    def note_unnamed_node(self) -> None:
        for build in self._at(LOGGED, VALIDATED):
            if build.entry and not build.has_unnamed_node:
                build.has_unnamed_node = True
                build.entry.builds_with_unnamed_nodes += 1

    def awaits_plan(self) -> bool:
        return bool(self._at(HAS_ENGINES))

    def is_ambiguous(self, *stages: int) -> bool:
        return len({build.outcome for build in self._at(*stages)}) > 1

    def _at(self, *stages: int) -> list[Build]:
        return [build for build in self._waiting if build.stage is None or build.stage in stages]

    def _is_over(self, build: Build, next_entry: Entry | None) -> bool:
        """Returns whether no more steps can come for a build, now that another document has been logged."""
        if build.stage is None:
            return True
        if self.is_shared or build.rivals:
            return False
        # A program may validate a graph twice, or only to look up the plan that it already has.
        is_repeated = build.stage == VALIDATED and (build.entry is next_entry or bool(build.outcome.stage))
        return build.has_failed or is_repeated


def _choose(candidates: list[Build]) -> Build:
    """Returns a build to stand for the candidates, and makes them rivals unless they are all of one graph."""
    if len(candidates) == 1 and not candidates[0].rivals:
        return candidates[0]
    if len({build.outcome for build in candidates}) > 1 or any(build.rivals for build in candidates):
        rivals = list(dict.fromkeys(rival for build in candidates for rival in build.rivals or [build]))
        # Those that are dropped stay in doubt, and the oldest, which is unlikely to move, keeps the rest so.
        del rivals[1:-_MOST_WAITING]
        for build in rivals:
            build.rivals, build.outcome.doubt = rivals, _AMBIGUOUS
    return min(reversed(candidates), key=lambda build: build.has_failed)
