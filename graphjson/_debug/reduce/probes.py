"""The functions that a worker process runs on a candidate's two files, to see how it goes wrong."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from graphjson._api import load
from graphjson._arrays.binding import bind
from graphjson._arrays.rounding import Array, Arrays
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.compiler.pinning import MissingEngine
from graphjson._backends.interface import Options
from graphjson._compare import Comparison, check_outputs
from graphjson._compare.result import CheckResult
from graphjson._debug.ask import Answer
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.origins import KINDS, origins, places_of
from graphjson._debug.reduce.reading import defined_outputs, with_indices
from graphjson._debug.trial import Judging, Trial, run_trial
from graphjson._diagnostics import GraphError, listing
from graphjson._ir import Graph, Tensor, Uses, label
from graphjson._reference import refusals
from graphjson._verify import resolve

Cause = tuple[str, int | None]

_ORIGIN, _KERNEL = "the reference makes it here", "only the kernel makes it"
#: The graph's own extents in a reason. A known limit puts them in brackets, and cuDNN anywhere but in a name.
_OWN_NUMBERS, _ANY_NUMBER = re.compile(r" \(here [^)]*\)"), re.compile(r"(?<![\w.])\d+(?![\w.])")


class Location(NamedTuple):
    """An output, and a start and a stop on each of its logical axes."""

    uid: int | None
    box: tuple[tuple[int, int], ...]


class Symptom(NamedTuple):
    """The way in which a run went wrong, if it did."""

    kind: str = ""
    #: False for trouble of another sort than the one sought, such as a refusal in a hunt for a mismatch.
    is_failure: bool = False
    remark: str = ""
    location: Location | None = None
    #: What is wrong with which tensors, by uid.
    causes: frozenset[Cause] = frozenset()
    #: The same faults in the intermediates that lead to those tensors, which a cut may turn into outputs.
    upstream: frozenset[Cause] = frozenset()
    #: The steps and the verdict, for a bug report.
    report: tuple[str, ...] = ()
    #: The message and the help, if cuDNN lacks the engine that was named.
    lack: tuple[str, str] | None = None

    def repeats(self, first: "Symptom") -> bool:
        is_same_place = not first.causes or not self.causes.isdisjoint(first.causes | first.upstream)
        return self.is_failure and self.kind == first.kind and is_same_place


def mismatch(document: str, inputs: str, engine: str | None) -> Symptom:
    """Compares cuDNN's outputs for the graph as it is written with the reference's."""
    graph = resolve(load(document))
    arrays = bind(graph, read_tensors(inputs))
    judging = None if refusals(graph) else Judging()
    try:
        trial = run_trial(graph, arrays, Options(split=False, cache=False, engine=engine), judging)
    except GraphError as error:
        return Symptom(error.diagnostics[0].message)
    if trial.result is None:
        return _trouble(trial) or Symptom("the reference cannot run it", report=tuple(trial.steps))
    symptom = mismatch_in(graph, arrays, trial.outputs, trial.result)
    remark = "; ".join(filter(None, (symptom.remark, *trial.result.departures)))
    return symptom._replace(remark=remark, report=(*trial.steps, *str(trial.result).split("\n")))


def mismatch_in(graph: Graph, inputs: Arrays, outputs: Arrays, result: CheckResult) -> Symptom:
    comparisons = result.outputs.values()
    if wrong := [found for found in comparisons if found.regions]:
        known = with_indices(graph, inputs)
        faults = [(_fault(found, outputs[found.tensor], known), found.tensor) for found in wrong]
        remark = f"cuDNN differs from the reference in {listing([label(found.tensor) for found in wrong])}"
        return Symptom("a mismatch", True, remark, _first_error(wrong), _causes(faults), _upstream(graph, faults))
    if (unjudged := next((found for found in comparisons if not found.matches), None)) is not None:
        return Symptom(f"{label(unjudged.tensor)} is {unjudged.status}: {unjudged.reason}")
    return Symptom(remark="cuDNN matches the reference")


def _fault(found: Comparison, array: Array, known: Arrays) -> str:
    """Says whether an output's wrong regions hold NaN, infinity or only wrong numbers."""
    wrong = np.zeros(found.tensor.dim, bool)
    for box in found.regions:
        wrong[tuple(slice(*ends) for ends in box)] = True
    return next((kind for kind in KINDS if places_of(kind, found.tensor, array, wrong, known) is not None), "numbers")


def _causes(faults: Iterable[tuple[str, Tensor]]) -> frozenset[Cause]:
    return frozenset((fault, tensor.uid) for fault, tensor in faults)


def _upstream(graph: Graph, faults: Iterable[tuple[str, Tensor]]) -> frozenset[Cause]:
    uses = Uses(graph.nodes)
    return _causes((fault, t) for fault, last in faults for t in uses.backward_slice([last])[1] if t.is_virtual)


def first_error_in(case: Case, outputs: Arrays) -> Location | None:
    """Returns where the outputs of the original run are first wrong, if the reference can tell."""
    is_judged = outputs and not refusals(case.graph)
    return _first_error(check_outputs(case.graph, case.inputs, outputs)) if is_judged else None


def _first_error(comparisons: Iterable[Comparison]) -> Location | None:
    return next((Location(found.tensor.uid, found.regions[0]) for found in comparisons if found.regions), None)


def nonfinite(document: str, inputs: str, engine: str | None, backend: str, traces: bool) -> Symptom:
    """Looks for NaN and infinity among the defined elements of the outputs. With `traces`, it finds their origins."""
    graph = resolve(load(document))
    arrays = bind(graph, read_tensors(inputs))
    trial = run_trial(graph, arrays, Options(split=False, cache=False, engine=engine), None, backend=backend)
    if trouble := _trouble(trial):
        return trouble
    known = with_indices(graph, arrays)
    defined = defined_outputs(graph, known)
    for kind in KINDS:
        found = {t: places_of(kind, t, array, defined[t], known) for t, array in trial.outputs.items()}
        if holders := {tensor: places for tensor, places in found.items() if places is not None}:
            tensor, places = next(iter(holders.items()))
            box = tuple((int(n), int(n) + 1) for n in np.unravel_index(places.argmax(), places.shape))
            remark = f"{label(tensor)} holds {kind} on the {backend} backend"
            untraced = _causes((kind, t) for t in holders), _causes(())
            causes, upstream = _traced(graph, arrays, list(holders), kind) if traces else untraced
            return Symptom(kind, True, remark, Location(tensor.uid, box), causes, upstream)
    return Symptom(remark=f"every output is finite on the {backend} backend")


def _traced(graph: Graph, inputs: Arrays, holders: list[Tensor], kind: str) -> tuple[frozenset[Cause], ...]:
    """Returns the causes and what lies upstream. Where the reference's output is finite, the kernel is the cause."""
    try:
        found = origins(graph, inputs, holders, kind)
    except GraphError:  # a smaller case may still be traced, and then any origin will do
        anywhere = _causes((fault, tensor) for fault in (_ORIGIN, _KERNEL) for tensor in graph.tensors)
        return _causes((_KERNEL, tensor) for tensor in holders), anywhere
    untraced = [(_KERNEL, tensor) for tensor, own in found.items() if not own]
    traced = [(_ORIGIN, tensor) for own in found.values() for tensor in own]
    return _causes(traced + untraced), _upstream(graph, untraced)


def refusal_in(answer: Answer) -> Symptom:
    if answer.status == "refused":
        kind = (_OWN_NUMBERS if answer.is_explained else _ANY_NUMBER).sub("", answer.reason)
        return Symptom(kind, True, f"cuDNN refuses it: {answer.reason}")
    return Symptom(answer.message) if answer.status == "unknown" else Symptom(remark="cuDNN builds it")


def _trouble(trial: Trial) -> Symptom | None:
    """A launch that fails is a crash, and so a failure. A refusal leaves the question open."""
    if trial.failure:
        return Symptom(kind := f"the launch fails: {trial.failure}", True, report=(*trial.steps, kind))
    if trial.refusal:
        found = trial.refusal.findings[0]
        lack = (found.message, found.help) if isinstance(trial.refusal, MissingEngine) else None
        return Symptom(found.message, report=(*trial.steps, found.message), lack=lack)
    return None
