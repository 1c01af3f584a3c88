"""Sorts the arrays of a user's dumps into a graph's inputs and outputs, and compares them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphjson._diagnostics import Finding, abridged, listing, quote
from graphjson._diagnostics.rules import values
from graphjson._interpreter import with_derived
from graphjson._ir import Graph, Tensor, label
from graphjson._runtime.binding import bind, bind_output, inputs_of, match_keys, names_any
from graphjson._runtime.errors import refuse
from graphjson._runtime.ragged import offsets_of
from graphjson._runtime.rounding import Arrays, is_whole
from graphjson._runtime.sides import attentions
from graphjson._values.comparison import Comparison, check_outputs, compare, has_bounds
from graphjson._values.index_checks import review_inputs
from graphjson._values.offset_checks import check_output_buffers
from graphjson._values.random_inputs import random_inputs
from graphjson._values.random_inputs.consistency import derivable

_MOST_NAMED = 12


class Dump(NamedTuple):
    """Arrays by name, uid or tensor, and the name that messages give them."""

    title: str
    arrays: Mapping[Any, Any]


class Judged(NamedTuple):
    comparisons: list[Comparison]
    #: Warnings and notes about the inputs.
    findings: list[Finding]
    remarks: list[str]


def named(tensors: list[Tensor]) -> str:
    return listing(abridged(list(map(label, tensors)), _MOST_NAMED))


def compare_dumps(graph: Graph, got: Dump, expected: Dump | None, given: Dump | None, *, sample: bool) -> Judged:
    """Holds `got` to `expected`, or else to the reference. An input comes from the first dump that has it."""
    remarks: list[str] = []
    sides = [got, expected] if expected else [got]
    raw = _gather_inputs(graph, [given, *sides] if given else sides, remarks)
    inputs = bind(graph, raw)
    findings = review_inputs(graph, inputs, raw)
    refuse(findings)
    outputs = [_outputs_in(graph, dump, remarks) for dump in sides]
    shared = [tensor for tensor in graph.outputs if all(tensor in side for side in outputs)]
    if not shared:
        holders = f"{got.title} and {expected.title} share" if expected else f"{got.title} holds"
        help = f"The outputs are {named(graph.outputs)}." if graph.outputs else "The graph has no outputs."
        refuse([values.NO_OUTPUT.at(None, (), f"{holders} none of the graph's outputs", help)])

    missing = [tensor for tensor in inputs_of(graph) if tensor not in inputs]
    if missing and not expected and derivable(graph).issuperset(missing):
        inputs = random_inputs(graph, inputs)
        remarks.append(f"{named(missing)} were not given, so the reference's forward pass stands in for them")
    known = with_derived(graph, inputs)
    needed = [offsets for tensor in shared for offsets in offsets_of(tensor)] if expected else missing
    help = "Give it with --inputs, or in the dump. `run --save-inputs FILE` writes the inputs that a run made up."
    absent = dict.fromkeys(tensor for tensor in needed if tensor not in known)
    refuse(values.MISSING_INPUT.at(tensor, (), f"no value is given for {label(tensor)}", help) for tensor in absent)
    for side in outputs:
        refuse(check_output_buffers(graph, known, side))
    if expected is None:
        return Judged(check_outputs(graph, inputs, outputs[0], sample=sample), findings, remarks)
    if sample:
        remarks.append("two sets of outputs are compared in full, since a sample saves only the reference's time")
    if lengths := [s.source for _, *both in attentions(graph) for s in both if s.source and s.source not in known]:
        remarks.append(f"without {named(list(dict.fromkeys(lengths)))}, the rows past each length are compared too")
    comparisons = compare(graph, inputs, *outputs)
    if not has_bounds(graph, inputs) and not all(found.matches for found in comparisons):
        remarks.append("without the reference and all its inputs, sums that cancel and large logits may look wrong")
    return Judged(comparisons, findings, remarks)


def _select(graph: Graph, dump: Dump, candidates: list[Tensor], role: str) -> dict[Tensor, Any]:
    keys = [key for key in dump.arrays if names_any(key, candidates)]
    return {tensor: dump.arrays[key] for key, tensor in match_keys(graph, keys, candidates, role).items()}


def _gather_inputs(graph: Graph, dumps: list[Dump], remarks: list[str]) -> dict[Tensor, Any]:
    inputs, arrays, sources = inputs_of(graph), dict[Tensor, Any](), dict[Tensor, Dump]()
    for number, dump in enumerate(dumps):
        if any(dump.arrays is earlier.arrays for earlier in dumps[:number]):
            continue
        if unused := [key for key in dump.arrays if not names_any(key, inputs + graph.outputs)]:
            keys = listing(abridged([quote(str(key)) for key in unused], _MOST_NAMED))
            remarks.append(f"{dump.title} also holds {keys}, which the graph does not use")
        for tensor, array in _select(graph, dump, inputs, "input").items():
            if tensor not in arrays:
                arrays[tensor], sources[tensor] = array, dump
            elif _differ(*(bind(graph, {tensor: each})[tensor] for each in (arrays[tensor], array))):
                first = sources[tensor].title
                remarks.append(f"the input {label(tensor)} differs between {first} and {dump.title}; {first} counts")
    return arrays


def _differ(first: Any, second: Any) -> bool:
    bits = first.dtype if is_whole(first) else f"u{first.itemsize}"
    return not np.array_equal(first.view(bits), second.view(bits))


def _outputs_in(graph: Graph, dump: Dump, remarks: list[str]) -> Arrays:
    found = _select(graph, dump, graph.outputs, "output")
    if found and (absent := [tensor for tensor in graph.outputs if tensor not in found]):
        remarks.append(f"not compared, since {dump.title} lacks it: {named(absent)}")
    return {tensor: bind_output(tensor, array) for tensor, array in found.items()}
