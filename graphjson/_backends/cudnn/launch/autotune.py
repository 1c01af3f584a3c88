"""Replaces cuDNN's first choice of engine with the fastest that gives the same results."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from graphjson._backends.cudnn.compiler.program import CudnnStep, Program
from graphjson._backends.cudnn.frontend.engines import Built, Refusal, ask, build
from graphjson._backends.cudnn.frontend.libraries import CudaError
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._runtime.errors import RunError

MOST_CANDIDATES = 24
#: A candidate must win by more than the noise in the timings.
_MARGIN = 0.98


class Judge(Protocol):
    def seconds(self, program: Program) -> float:
        """The time of one call."""

    def agrees(self, program: Program) -> bool:
        """Whether its outputs match those of the untuned program."""

    def has_faulted(self) -> bool:
        """Whether a kernel has left the GPU unusable for this process."""


def tune(program: Program, target: Target, judge: Judge, progress: Callable[[str], None]) -> Program:
    """Tunes one plan at a time, by the time of the whole program. Steps that share a plan change together."""
    parts = {step.plan: step.graph for step in program.steps if isinstance(step, CudnnStep) and step.graph}
    for number, (first, graph) in enumerate(parts.items(), 1):
        heading = f"tuning plan {number} of {len(parts)}"
        baseline = judge.seconds(program)
        progress(f"{heading}: first choice {first.engine}: {baseline * 1e6:.1f} µs")
        count = min(first.lowered.get_execution_plan_count(), MOST_CANDIDATES)
        timed: list[tuple[float, Built]] = []
        for index in range(count):
            outcome = "does not run"
            with _surviving_failure(judge, f"candidate {index + 1}"):
                plan = build(ask(graph, target), index)
                timed.append((judge.seconds(_with_plan(program, first, plan)), plan))
                outcome = f"{plan.engine}: {timed[-1][0] * 1e6:.1f} µs"
            progress(f"{heading}: candidate {index + 1} of {count} {outcome}")
        for _, plan in sorted((entry for entry in timed if entry[0] < baseline * _MARGIN), key=lambda entry: entry[0]):
            with _surviving_failure(judge, f"engine {plan.engine}"):
                if judge.agrees(candidate := _with_plan(program, first, plan)):
                    program = candidate
                    break
            progress(f"{heading}: {plan.engine} is faster, but does not give the first choice's results")
    return replace(program, is_tuned=True)


@contextlib.contextmanager
def _surviving_failure(judge: Judge, candidate: str) -> Iterator[None]:
    """A candidate that fails is passed over. One that faults ends the tuning, since nothing can run after it."""
    try:
        yield
    except (Refusal, CudaError, RunError) as error:
        if isinstance(error, CudaError) and judge.has_faulted():
            raise CudaError(f"tuning stopped, because {candidate} faulted on the GPU: {error}") from error


def _with_plan(program: Program, old: Built, new: Built) -> Program:
    steps = (replace(s, plan=new) if isinstance(s, CudnnStep) and s.plan is old else s for s in program.steps)
    return replace(program, steps=tuple(steps))
