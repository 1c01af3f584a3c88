"""What a log says happened to a graph: where it was built, with which engine, and why it failed."""

import re
from dataclasses import dataclass, field
from typing import Literal

_MOST_REASONS = 32
_LONGEST_ERROR = 1000

#: An engine's configuration, as cuDNN prints it above the reasons for refusing it.
ENGINE = re.compile(r'\{\\?"engineId\\?": ?-?\d+, ?\\?"smVersion\\?": ?(\d{1,6})')
#: The end of a message, which in a structured log is the end of a string.
END = r'\\n"|(?<!\\)"(?:,|}|, ?"\w+":.*)?$|$'
#: A line of a call stack.
REASON = re.compile(rf"(CUDNN_STATUS_\w+); Reason: (.{{0,400}}?)(?:{END}|(?<=.{{400}}))")


@dataclass(eq=False)
class Outcome:
    """Describes the attempts of one process to build and run one graph. A later success clears a failure."""

    cudnn_version: str = ""
    #: The compute capability without its dot, such as 90.
    sm_version: int | None = None
    stage: Literal["", "built", "ran"] = ""
    engine: str = ""
    error: str = ""
    #: The innermost status and reason of each refusal, as an ordered set.
    reasons: dict[tuple[str, str], None] = field(default_factory=dict)
    #: Whether the latest attempt has a plan, after which the refusals of other engines do not matter.
    has_plan: bool = False
    #: The engine configurations that the heuristics offered and cuDNN did not refuse, if they were asked.
    viable: int | None = None
    #: Whether the log has the start of an attempt, without which that count may lack some.
    is_started: bool = False
    #: Whether the process gave up. Until then, another mode of the heuristics or another engine may yet succeed.
    is_concluded: bool = False
    #: Says why the log may hold more about the graph than could be credited to it.
    doubt: str = ""

    @property
    def setback(self) -> str:
        """The error that stands unless the process goes on to succeed."""
        has_no_engine = self.is_started and not self.has_plan and self.viable is not None and self.viable <= 0
        return self.error or ("No valid engine configs" if has_no_engine else "")

    @property
    def failure(self) -> str:
        return self.error if self.is_concluded else ""

    def conclude(self) -> None:
        self.error = self.setback
        self.is_concluded = bool(self.error)

    def start_attempt(self) -> None:
        self.has_plan, self.viable, self.is_started = False, None, True

    def fail(self, error: str, *, is_final: bool = True) -> None:
        """Keeps the first error, since the later ones are usually its consequences."""
        self.error = self.error or error[:_LONGEST_ERROR].rstrip().rstrip(".")
        self.is_concluded |= is_final

    def add_reason(self, status: str, reason: str) -> None:
        if len(self.reasons) < _MOST_REASONS:
            self.reasons[status, reason.strip()] = None

    def succeed(self, stage: Literal["built", "ran"], engine: str) -> None:
        self.has_plan, self.error, self.is_concluded = True, "", False
        self.reasons.clear()
        if stage == "ran" or self.stage != "ran":
            self.stage, self.engine = stage, engine or self.engine

    def refusal(self) -> str:
        """Returns the reasons in the form in which cudnn-frontend raises them."""
        return "".join(f'\n{{"engineId"}}\n{status}; Reason: {reason}' for status, reason in self.reasons)


def _rank(outcome: Outcome) -> tuple[bool, bool, bool, bool, bool, str, str]:
    """Puts the most telling outcome first, whatever the order of the logs."""
    has_run = outcome.stage == "ran"
    known = (not outcome.failure, not outcome.reasons, not has_run, not outcome.stage, not outcome.sm_version)
    return (*known, outcome.failure, outcome.engine)


def combined(outcomes: list[Outcome]) -> Outcome:
    """Merges the outcomes of several processes or logs. A failure in any of them comes first."""
    ranked = sorted(outcomes, key=_rank)
    first = ranked[0] if ranked else Outcome()
    version = next((outcome.cudnn_version for outcome in ranked if outcome.cudnn_version), "")
    # Another process's GPU says nothing about a failure, unless all of them are alike.
    architectures = {outcome.sm_version for outcome in ranked if outcome.sm_version}
    sm_version = first.sm_version or (architectures.pop() if len(architectures) == 1 else None)
    merged = Outcome(version, sm_version, first.stage, first.engine)
    if first.failure:
        merged.error, merged.reasons = first.failure, first.reasons
    elif unfinished := next((outcome for outcome in ranked if outcome.setback), None):
        so_far = f" Its error so far: {unfinished.error}." if unfinished.error else ""
        merged.doubt = f"The log ends before a process had built the graph or given up.{so_far}"
    elif not first.stage:
        merged.doubt = next((outcome.doubt for outcome in ranked if outcome.doubt), "")
    return merged
