"""Runs a graph and judges its outputs. `run`, `check`, the self-test, `reduce` and `repro` are views of this."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Arrays
from graphjson._backends.errors import CudaError
from graphjson._backends.interface import Options, Session
from graphjson._backends.plan import select_provider
from graphjson._backends.reference import ReferenceProvider
from graphjson._compare import check_outputs, poisoned, reached_by_padding
from graphjson._compare.dumps import named
from graphjson._compare.result import CheckResult, result_of
from graphjson._compare.saved_inputs import distrust
from graphjson._ir import Graph, Tensor


class Judging(NamedTuple):
    sample: bool = False
    #: The outputs to judge, or None for all.
    only: Collection[Tensor] | None = None
    #: The inputs that have to agree with the forward pass, if they come from one.
    untrusted: Collection[Tensor] = ()
    #: Whether to run again, and see if NaN in the padding reaches the outputs.
    tries_padding: bool = False


@dataclass
class Trial:
    """What came of running a graph. It has a `refusal`, a `failure`, or else outputs."""

    #: The backend and the steps of the plan, if it got that far.
    steps: list[str] = field(default_factory=list)
    known_bugs: list[str] = field(default_factory=list)
    refusal: RunError | None = None
    failure: CudaError | None = None
    outputs: Arrays = field(default_factory=dict)
    result: CheckResult | None = None

    def require(self) -> None:
        if error := self.refusal or self.failure:
            raise error

    def verdict(self) -> CheckResult:
        self.require()
        assert self.result is not None, "the trial was not judged"
        return self.result

    def has_spoilt_the_gpu(self) -> bool:
        """Returns whether the failure makes every later CUDA call of this process fail."""
        from graphjson._backends.cudnn.launch.device import open_device

        if self.failure is None:
            return False
        with open_device() as device:
            return device.has_faulted()


def require_backend(graph: Graph, backend: str, *, is_judged: bool) -> str:
    """Returns the backend that a trial would take. Raises if it is missing, or if the reference cannot serve."""
    is_reference = isinstance(select_provider(backend), ReferenceProvider)
    if is_reference or is_judged:
        ReferenceProvider().require_support(graph)
    return "reference" if is_reference else "cudnn"


def run_trial(
    graph: Graph,
    inputs: Arrays,
    options: Options,
    judging: Judging | None,
    *,
    backend: str = "cudnn",
    launch: Callable[..., Arrays] = lambda session, inputs, poison: session.run(inputs, poison),
    keep: Callable[[Arrays], None] = lambda outputs: None,
) -> Trial:
    """Runs a resolved graph and, with `judging`, compares it with the reference.

    A judged run has NaN in all memory that no input fills. The steps go to `options.log` before the launch, and the
    outputs to `keep` before the comparison, so that neither is lost if the next stage fails.

    Raises:
        RunError: The reference cannot judge the graph.
        InstallationError: The backend is not available.
    """
    trial = Trial()
    try:
        session: Session = select_provider(backend).start(graph, options)
    except (RunError, CudaError) as error:
        return _ended(trial, error)
    with session:
        trial.steps, trial.known_bugs = session.report(), session.known_bugs()
        for line in trial.steps:
            options.log(line)
        try:
            trial.outputs = launch(session, inputs if judging is None else poisoned(graph, inputs), judging is not None)
        except (RunError, CudaError) as error:
            return _ended(trial, error)
        keep(trial.outputs)
        if judging is not None:
            result = judge_outputs(graph, inputs, trial.outputs, judging, partial(session.run, poison=True))
            trial.result = replace(result, departures=tuple(session.departures()))
    return trial


def offered_engines(graph: Graph) -> tuple[str, list[str]]:
    """Returns the GPU's name, and the engines that cuDNN offers on it for the graph as it is written."""
    from graphjson._backends.cudnn.compiler.pinning import candidates
    from graphjson._backends.cudnn.launch.device import open_device

    with open_device() as device:
        return device.target.name, candidates(graph, device.target)


def engine_trial(graph: Graph, inputs: Arrays, engine: str, judging: Judging) -> Trial:
    """Tries one of several engines. Raises CudaError if it leaves the GPU unusable for the others."""
    trial = run_trial(graph, inputs, Options(engine=engine), judging)
    if trial.has_spoilt_the_gpu():
        raise CudaError(f"{engine} crashed on the GPU, so no more engines can be checked: {trial.failure}")
    return trial


def _ended(trial: Trial, error: RunError | CudaError) -> Trial:
    return replace(trial, refusal=error) if isinstance(error, RunError) else replace(trial, failure=error)


def judge_outputs(
    graph: Graph, inputs: Arrays, got: Arrays, judging: Judging, run_again: Callable[[Arrays], Arrays] | None = None
) -> CheckResult:
    sample, only = judging.sample, None if judging.only is None else set(judging.only)
    comparisons = check_outputs(graph, inputs, got, sample=sample, only=only)
    comparisons = distrust(graph, inputs, comparisons, judging.untrusted, sample=sample)
    reached = reached_by_padding(graph, inputs, got, run_again) if run_again and judging.tries_padding else None
    reaches = f"{named(reached)}, so those rows must be finite" if reached else "no output"
    return result_of(comparisons, [] if reached is None else [f"NaN in the rows past the lengths reaches {reaches}"])
