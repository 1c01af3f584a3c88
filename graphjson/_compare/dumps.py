"""Sorts the arrays of a user's dumps into a graph's inputs and outputs, and compares them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphjson._arrays.binding import Key, bind, bind_output, inputs_of, keys_naming, keys_of, match_keys
from graphjson._arrays.errors import refuse
from graphjson._arrays.ragged import offsets_of
from graphjson._arrays.rounding import Arrays, is_whole
from graphjson._arrays.sides import attentions
from graphjson._compare import Comparison, check_outputs, compare_outputs, has_bounds, random_outputs
from graphjson._compare.confusions import on_hidden_callbacks
from graphjson._compare.saved_inputs import distrust
from graphjson._diagnostics import Finding, abridged, listing, quote
from graphjson._diagnostics.rules import values
from graphjson._inputs.index_checks import review_inputs
from graphjson._inputs.offset_checks import check_output_buffers
from graphjson._inputs.random_inputs import random_inputs
from graphjson._inputs.random_inputs.consistency import derivable
from graphjson._ir import Graph, Tensor, label
from graphjson._reference import refusals, with_derived

_MOST_NAMED = 12
_ONLY = "to judge the others alone, name them with --only or only="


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


def select_outputs(graph: Graph, only: Iterable[Key] | None) -> list[Tensor]:
    """Returns the outputs that the keys name, or all of them."""
    if only is None:
        return graph.outputs
    chosen = set(match_keys(graph, dict.fromkeys(only), graph.outputs, "output").values())
    return [tensor for tensor in graph.outputs if tensor in chosen]


def compare_dumps(
    graph: Graph,
    got: Dump,
    expected: Dump | None,
    given: Dump | None,
    *,
    sample: bool,
    only: Iterable[Key] | None = None,
    trust_inputs: bool = False,
) -> Judged:
    """Holds `got` to `expected`, or else to the reference. An input comes from the first dump that has it."""
    remarks: list[str] = []
    sides, wanted = [got, expected] if expected else [got], select_outputs(graph, only)
    raw = _gather_inputs(graph, [given, *sides] if given else sides, remarks)
    inputs = bind(graph, raw)
    findings = review_inputs(graph, inputs, raw)
    refuse(findings)
    outputs = [
        {t: bind_output(t, a) for t, a in _select(graph, dump, graph.outputs, "output").items()} for dump in sides
    ]
    if not any(all(tensor in side for side in outputs) for tensor in wanted):
        holders = f"{got.title} and {expected.title} share" if expected else f"{got.title} holds"
        help = f"The outputs are {named(wanted)}." if wanted else "There is no output to compare."
        which = "the graph's outputs" if only is None else "the chosen outputs"
        refuse([values.NO_OUTPUT.at(None, (), f"{holders} none of {which}", help)])
    left_out = _left_out(graph, wanted, sides, outputs)
    shared = dict.fromkeys(tensor for tensor in wanted if tensor not in left_out)

    missing = [tensor for tensor in inputs_of(graph) if tensor not in inputs]
    if missing and derivable(graph).issuperset(missing) and not refusals(graph):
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
        comparisons = check_outputs(graph, inputs, outputs[0], sample=sample, only=shared)
        remarks += on_hidden_callbacks(graph, comparisons)
    else:
        comparisons = compare_outputs(graph, inputs, outputs[0], outputs[1], shared)
        remarks += _on_two_sides(graph, known, comparisons, sample)
    if not trust_inputs and has_bounds(graph, inputs):
        comparisons = distrust(graph, inputs, comparisons, raw, sample=sample)
    found = left_out | {each.tensor: each for each in comparisons}
    return Judged([found[tensor] for tensor in wanted], findings, remarks)


def _left_out(graph: Graph, wanted: list[Tensor], sides: list[Dump], outputs: list[Arrays]) -> dict[Tensor, Comparison]:
    """Returns verdicts for the outputs that a side lacks, or that are one array on both sides."""
    reasons = {}
    for dump, arrays in zip(sides, outputs, strict=True):
        used = keys_naming(dump.arrays, inputs_of(graph) + graph.outputs)
        strays = {getattr(array, "shape", None): key for key, array in dump.arrays.items() if key not in used}
        for tensor in (tensor for tensor in wanted if tensor not in arrays):
            advice = f"is it under {quote(str(strays[tensor.dim]))}?" if tensor.dim in strays else _ONLY
            reasons[tensor] = f"{dump.title} lacks it; {advice}"
    for tensor in (tensor for tensor in wanted if len(sides) == 2 and tensor not in reasons):
        first, second = (arrays[tensor].__array_interface__ for arrays in outputs)
        if sides[0].arrays is sides[1].arrays or all(first[key] == second[key] for key in ("data", "strides")):
            reasons[tensor] = f"{sides[0].title} and {sides[1].title} are the same data, so it could only match itself"
    keys = keys_of(graph)
    return {tensor: Comparison(keys[tensor], tensor, skipped=reason) for tensor, reason in reasons.items()}


def _on_two_sides(graph: Graph, known: Arrays, comparisons: list[Comparison], sample: bool) -> Iterator[str]:
    if sample:
        yield "two sets of outputs are compared in full, since a sample saves only the reference's time"
    if lengths := [s.source for _, *both in attentions(graph) for s in both if s.source and s.source not in known]:
        yield f"without {named(list(dict.fromkeys(lengths)))}, the rows past each length are compared too"
    wrong = {found.tensor for found in comparisons if found.regions}
    if wrong and not has_bounds(graph, known):
        yield "without the reference and all its inputs, sums that cancel and large logits may look wrong"
    if not wrong.isdisjoint(random_outputs(graph)):
        yield "two kernels agree under dropout only if they draw one mask; judge each without the other's outputs"


def _select(graph: Graph, dump: Dump, candidates: list[Tensor], role: str) -> dict[Tensor, Any]:
    keys = keys_naming(dump.arrays, candidates)
    return {tensor: dump.arrays[key] for key, tensor in match_keys(graph, keys, candidates, role).items()}


def _gather_inputs(graph: Graph, dumps: list[Dump], remarks: list[str]) -> dict[Tensor, Any]:
    inputs, arrays, sources = inputs_of(graph), dict[Tensor, Any](), dict[Tensor, Dump]()
    for number, dump in enumerate(dumps):
        if any(dump.arrays is earlier.arrays for earlier in dumps[:number]):
            continue
        used = keys_naming(dump.arrays, inputs + graph.outputs)
        if unused := [key for key in dump.arrays if key not in used]:
            keys = listing(abridged([quote(str(key)) for key in unused], _MOST_NAMED))
            remarks.append(f"{dump.title} also holds {keys}, which the graph does not use")
        own = _select(graph, dump, inputs, "input")
        repeated = [tensor for tensor in own if tensor in arrays]
        earlier, later = (bind(graph, {tensor: side[tensor] for tensor in repeated}) for side in (arrays, own))
        for tensor in (tensor for tensor in repeated if _differ(earlier[tensor], later[tensor])):
            first = sources[tensor].title
            remarks.append(f"the input {label(tensor)} differs between {first} and {dump.title}; {first} counts")
        arrays, sources = own | arrays, dict.fromkeys(own, dump) | sources
    return arrays


def _differ(first: Any, second: Any) -> bool:
    bits = first.dtype if is_whole(first) else f"u{first.itemsize}"
    return not np.array_equal(first.view(bits), second.view(bits))
