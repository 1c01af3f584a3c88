"""Replaces cuDNN's first choice of engine with the fastest that gives the same results."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Arrays
from graphjson._backends.cudnn.compiler.engine_choice import candidates_with_bans
from graphjson._backends.cudnn.compiler.program import CudnnStep, Program
from graphjson._backends.cudnn.frontend.engines import Built, build, list_engines
from graphjson._backends.cudnn.frontend.reasons import Refusal
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._backends.errors import CudaError
from graphjson._compare import compare_outputs

if TYPE_CHECKING:
    from graphjson._backends.cudnn.launch.buffers import Buffers
    from graphjson._backends.cudnn.launch.session import CudnnSession

MOST_CANDIDATES = 24
#: A candidate must win by more than the noise in the timings.
_MARGIN = 0.98


class Trials:
    """Runs candidate programs on the buffers of one call of the untuned session."""

    def __init__(self, untuned: "CudnnSession", buffers: "Buffers", inputs: Arrays) -> None:
        self._untuned, self._buffers, self._inputs = untuned, buffers, inputs
        self._expected, self.has_faulted = untuned.execute(buffers), untuned.device.has_faulted

    def seconds(self, program: Program) -> float:
        with self._untuned.with_program(program) as candidate:
            return candidate.executable.seconds(self._buffers.arguments)

    def agrees(self, program: Program) -> bool:
        """Returns whether the program's outputs match those of the untuned one."""
        self._buffers.poison_outputs()
        with self._untuned.with_program(program) as candidate:
            got = candidate.execute(self._buffers)
        return all(result.matches for result in compare_outputs(candidate.graph, self._inputs, got, self._expected))


def tune(program: Program, target: Target, trials: Trials, log: Callable[[str], None]) -> Program:
    """Tunes one plan at a time, by the time of the whole program. Steps that share a plan change together."""
    subgraphs = {step.plan: step.graph for step in program.steps if isinstance(step, CudnnStep) and step.graph}
    for number, (first, graph) in enumerate(subgraphs.items(), 1):
        heading = f"tuning plan {number} of {len(subgraphs)}"
        baseline = trials.seconds(program)
        log(f"{heading}: first choice {first.engine}: {baseline * 1e6:.1f} µs")
        candidates = list(islice(candidates_with_bans(first.lowered, graph.nodes, target.stack), MOST_CANDIDATES))
        count, timed = len(candidates), list[tuple[float, Built]]()
        for index, (engine, ban) in enumerate(candidates):
            if ban:
                log(f"{heading}: candidate {index + 1} of {count} {engine} is passed over, because {ban}")
                continue
            outcome = "does not run"
            with _skipping_failure(trials, f"candidate {index + 1}"):
                plan = build(list_engines(graph, target), index)
                timed.append((trials.seconds(_with_plan(program, first, plan)), plan))
                outcome = f"{plan.engine}: {timed[-1][0] * 1e6:.1f} µs"
            log(f"{heading}: candidate {index + 1} of {count} {outcome}")
        for _, plan in sorted((entry for entry in timed if entry[0] < baseline * _MARGIN), key=lambda entry: entry[0]):
            with _skipping_failure(trials, f"engine {plan.engine}"):
                if trials.agrees(candidate := _with_plan(program, first, plan)):
                    program = candidate
                    break
            log(f"{heading}: {plan.engine} is faster, but does not give the first choice's results")
    return replace(program, is_tuned=True)


@contextlib.contextmanager
def _skipping_failure(trials: Trials, candidate: str) -> Iterator[None]:
    """Skips a candidate that fails, unless it has left the GPU unusable. That ends the tuning."""
    try:
        yield
    except (Refusal, CudaError, RunError) as error:
        if isinstance(error, CudaError) and trials.has_faulted():
            raise CudaError(f"tuning stopped, because {candidate} crashed on the GPU: {error}") from error


def _with_plan(program: Program, old: Built, new: Built) -> Program:
    steps = (replace(s, plan=new) if isinstance(s, CudnnStep) and s.plan is old else s for s in program.steps)
    return replace(program, steps=tuple(steps))
