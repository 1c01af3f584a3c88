"""Compares outputs with the reference's, or with each other, and says where they differ.

The first pass holds each row to the tolerance. Only for the rows that miss it does the reference go on to work out
its error bounds, which excuse sums that cancel and large logits. That gives the same verdict for less work.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from math import sqrt

import numpy as np

from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.errors import refuse
from graphjson._arrays.loops import blocks
from graphjson._arrays.rounding import Array, Arrays, all_finite, widen
from graphjson._compare.confusions import hint_for
from graphjson._compare.criterion import ANY_NUMBER
from graphjson._compare.draws import judge_draws, random_numbers, random_tensors
from graphjson._compare.dropout import is_linear, judge_dropout
from graphjson._compare.output import SAMPLE_STRIDE, Output, any_in_row, count
from graphjson._compare.power import doubt, survey
from graphjson._compare.regions import beside_failures
from graphjson._compare.screening import screen
from graphjson._compare.tolerance import tolerances
from graphjson._compare.verdict import Comparison, Status, verdict, wrong_amaxes
from graphjson._inputs.undefined import defined_rows, poisoned, poisoned_padding
from graphjson._ir import Graph, Node, Tensor, Uses
from graphjson._reference import refusals, with_derived
from graphjson._reference.executor import evaluate, evaluate_rows
from graphjson._reference.rows import Demand

__all__ = [
    "Comparison",
    "Status",
    "check_outputs",
    "compare_outputs",
    "doubted",
    "has_bounds",
    "poisoned",
    "random_outputs",
    "reached_by_padding",
]

#: With more failing rows than this, a sample of them shows whether the bounds are worth computing for all.
_MANY_ROWS = 2**14


def check_outputs(
    graph: Graph, inputs: Arrays, got: Arrays, *, sample: bool = False, only: Collection[Tensor] | None = None
) -> list[Comparison]:
    """Judges outputs by the reference, which reuses any random numbers among them, even those that `only` omits."""
    refuse(refusals(graph))
    keys, reused = keys_of(graph), _reused(graph, got)
    wanted = [tensor for tensor in graph.outputs if tensor in got and (only is None or tensor in only)]
    outputs, masks = _outputs(graph, inputs, [tensor for tensor in wanted if tensor not in reused])
    random, found, spoilt = random_tensors(graph, reused), dict[Tensor, Comparison](), dict[Node, str]()
    for node in graph.nodes:
        if (dump := random_numbers(node)) and dump in reused:
            found[dump] = judge_draws(graph, node, inputs, keys[dump], got[dump])
            if found[dump].regions:
                spoilt[node] = f"it follows from the random numbers in {keys[dump]}, which are wrong"
        elif node.op.is_attention and node.op.draws_random_numbers() and random.isdisjoint(node.inputs.values()):
            linear = {output: keys[output.tensor] for output in outputs if is_linear(output, node)}
            found |= {each.tensor: each for each in judge_dropout(graph, node, inputs, linear, got, sample=sample)}
    for output in (output for output in outputs if output.tensor in random and output.tensor not in found):
        found[output.tensor] = _scanned(graph, inputs, output, keys[output.tensor], got[output.tensor], masks)

    outputs = [output for output in outputs if output.tensor not in found]
    computed: Demand = {output.tensor: output.sample() if sample else None for output in outputs}
    alone = outputs[0] if len(outputs) == 1 and not sample and not random else None
    if not (alone and screen(graph, alone, got[alone.tensor], masks.get(alone.tensor))):
        values, _, computed = evaluate_rows(graph, inputs, computed, reused)
        for output in outputs:
            tensor = output.tensor
            output.attach(got[tensor], np.require(values[tensor], requirements="W"), masks.get(tensor))
            output.measure(computed[tensor])
    doubts = _excuse(graph, inputs, outputs, reused, adopt=sample)
    if sample:  # find the ends of each wrong run of rows, unless that would take longer than the sample did
        ends = {o: [any_in_row(np.logical_xor(*beside_failures(s.ratio))) for s in o.scores] for o in outputs}
        cheap = {o: rows for o, rows in ends.items() if count(rows) <= max(1024, count(o.compared()))}
        _with_bounds(graph, inputs, cheap, reused, adopt=True)
    for output in outputs:
        result = verdict(keys[output.tensor], output, computed[output.tensor], doubts[output])
        found[output.tensor] = replace(result, hint=hint_for(graph, output, reused)) if result.regions else result
    found |= {each.tensor: each for each in wrong_amaxes(outputs, found)}
    spared = {*reused, *(set(wanted) - random_tensors(graph))}
    return list(doubted(graph, [found[tensor] for tensor in wanted], spoilt, spare=spared))


def compare_outputs(
    graph: Graph, inputs: Arrays, got: Arrays, expected: Arrays, only: Collection[Tensor] | None = None
) -> list[Comparison]:
    """Compares the outputs that both sides have. Without all the inputs, a share of each output's size is its bound."""
    shared = [t for t in graph.outputs if t in got and t in expected and (only is None or t in only)]
    (outputs, masks), is_bounded, keys = _outputs(graph, inputs, shared), has_bounds(graph, inputs), keys_of(graph)
    doubts = {}
    for output in outputs:
        output.attach(got[output.tensor], expected[output.tensor], masks.get(output.tensor))
        if is_bounded:
            output.measure(None)
        else:
            doubts[output] = _measure_unbounded(output)
    if is_bounded:
        doubts = _excuse(graph, inputs, outputs, _reused(graph, got), adopt=False)
    return [verdict(keys[output.tensor], output, None, doubts[output]) for output in outputs]


def doubted(
    graph: Graph, comparisons: list[Comparison], reasons: Mapping[Node, str], spare: Collection[Tensor] = ()
) -> Iterator[Comparison]:
    """Takes the pass from each output that follows from one of these nodes, and tells a wrong one the reason too."""
    spoilt: dict[Tensor, str] = {}
    for node in graph.nodes if reasons else ():
        if reason := reasons.get(node) or next((spoilt[t] for t in node.inputs.values() if t in spoilt), None):
            spoilt |= dict.fromkeys(node.outputs.values(), reason)
    for found in comparisons:
        if found.tensor not in spoilt or found.tensor in spare or found.skipped:
            yield found
        elif found.regions:
            yield replace(found, details=(*found.details, spoilt[found.tensor]))
        else:
            yield replace(found, inconclusive=spoilt[found.tensor])


def has_bounds(graph: Graph, inputs: Arrays) -> bool:
    """Returns whether the reference can work out error bounds from these inputs."""
    return all(tensor in inputs for tensor in inputs_of(graph)) and not refusals(graph)


def reached_by_padding(
    graph: Graph, inputs: Arrays, got: Arrays, run: Callable[[Arrays], Arrays]
) -> list[Tensor] | None:
    """Returns the outputs that change when the rows past each length are NaN, or None if there are no such rows."""
    padded = poisoned_padding(graph, inputs)
    if not padded:
        return None
    again = run(poisoned(graph, inputs) | padded)
    return [found.tensor for found in compare_outputs(graph, inputs, again, got) if found.regions]


def _outputs(graph: Graph, inputs: Arrays, tensors: list[Tensor]) -> tuple[list[Output], Arrays]:
    known, uses, shares = with_derived(graph, inputs), Uses(graph.nodes), tolerances(graph)
    lengths, masks = defined_rows(graph, known)
    return [Output(tensor, uses, known, lengths, shares[tensor]) for tensor in tensors], masks


def _scanned(graph: Graph, inputs: Arrays, output: Output, name: str, got: Array, masks: Arrays) -> Comparison:
    """Looks for NaN and infinity in an output whose values cannot be judged."""
    if not all_finite(got):
        output.attach(got, evaluate(graph, inputs, [output.tensor])[output.tensor], masks.get(output.tensor))
        output.measure(None, ANY_NUMBER)
        if count(output.failing()):
            for scores in output.scores:
                scores.bias[...] = np.nan
            return verdict(name, output, None)
    reason = "a random stream decides it, and no output holds the numbers; it was checked only for NaN and infinity"
    return Comparison(name, output.tensor, skipped=reason)


def _measure_unbounded(output: Output) -> str | None:
    """Measures with a bound that is a share of the typical element. Returns why a pass is inconclusive, if it is."""
    typical = 0.0 if output.limit.is_logarithm else output.limit.tolerance * _typical_size(output)
    for scores in output.scores:
        scores.measure(bound=typical / 15, spread=0.5)
    node = output.root[0] if output.root else None
    if not (node and node.op.is_attention and node.op.is_backward and count(output.failing())):
        return doubt(output, survey(output))
    # The rounding of O moves every row of the gradients by about the same amount, however small the row is.
    for scores in output.scores:
        scores.measure(bound=20 * typical, spread=0.5)
    return "only the inputs can tell these differences from rounding; give Q, K, V and dO"


def _excuse(
    graph: Graph, inputs: Arrays, outputs: list[Output], reused: Arrays, *, adopt: bool
) -> dict[Output, str | None]:
    """Measures the failing rows again with the reference's bounds, and returns why a pass would be inconclusive.

    No bound excuses a NaN.
    """
    suspects = {}
    for output in outputs:
        is_exact = not output.limit.tolerance
        suspects[output] = [any_in_row((s.ratio > 1) & (is_exact | np.isfinite(s.ratio))) for s in output.scores]
    probes = {}
    for output, rows in suspects.items():
        if count(rows) > _MANY_ROWS and output.sample() is not None:
            probes[output] = [each & (each.cumsum().reshape(each.shape) % SAMPLE_STRIDE == 1) for each in rows]
    _with_bounds(graph, inputs, probes, reused, adopt=adopt)
    for output, rows in probes.items():
        if 2 * count(list(map(np.logical_and, rows, output.failing()))) > count(rows):
            del suspects[output]
    _with_bounds(graph, inputs, suspects, reused, adopt=adopt)
    surveyed = {output: [] if count(output.failing()) else survey(output) for output in outputs}
    _with_bounds(graph, inputs, surveyed, reused, adopt=False)
    return {output: doubt(output, rows) for output, rows in surveyed.items()}


def _with_bounds(graph: Graph, inputs: Arrays, rows: dict[Output, list[Array]], reused: Arrays, *, adopt: bool) -> None:
    masks = {output: output.mask(chosen) for output, chosen in rows.items() if count(chosen)}
    if masks:
        found = evaluate_rows(graph, inputs, {o.tensor: mask for o, mask in masks.items()}, reused, with_bounds=True)
        for output, mask in masks.items():
            output.measure(mask, found.bounds.get(output.tensor, 0.0), found.values[output.tensor] if adopt else None)


def _typical_size(output: Output) -> float:
    """Returns the median, over blocks, of the root mean square of the expected values."""
    sizes = []
    for scores in output.scores:
        for index in blocks(scores.expected.shape):
            values = widen(scores.expected[index])
            values = values[np.isfinite(values) & (True if scores.defined is None else scores.defined[index])]
            if unit := float(np.abs(values).max(initial=0)):
                sizes.append(unit * sqrt(np.square(values / unit).mean()))
    return float(np.median(sizes)) if sizes else 0


def _reused(graph: Graph, got: Arrays) -> Arrays:
    return {dump: got[dump] for node in graph.nodes if (dump := random_numbers(node)) and dump in got}


def random_outputs(graph: Graph) -> list[Tensor]:
    """Returns the outputs that depend on a random stream."""
    random = random_tensors(graph)
    return [tensor for tensor in graph.outputs if tensor in random]
