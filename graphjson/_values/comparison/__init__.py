"""Compares outputs with the reference's, or with each other, and says where they differ.

The first pass holds each row to the tolerance. Only for the rows that miss it does the reference go on to work out
its error bounds, which excuse sums that cancel and large logits. That gives the same verdict for less work.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np

from graphjson._diagnostics import abridged
from graphjson._interpreter import refusals, with_derived
from graphjson._interpreter.executor import evaluate_rows
from graphjson._interpreter.rows import Mask, is_empty
from graphjson._ir import Graph, Node, Role, Tensor, Uses, connected
from graphjson._ops.attention.ports import MAX, STATS, SUM_EXP
from graphjson._runtime.binding import inputs_of, keys_of
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import Array, Arrays, widen
from graphjson._support.progress import progress
from graphjson._values.comparison.criterion import SEGMENT, UNVERIFIED, Scores, blocks, tolerance
from graphjson._values.comparison.output import SAMPLE_STRIDE, Output, any_in_row, count
from graphjson._values.comparison.patterns import axis_names, describe, shown
from graphjson._values.comparison.regions import Box, across_sequences, beside_failures, boxes_of
from graphjson._values.comparison.verdict import Comparison, verdict
from graphjson._values.undefined import defined_rows, poisoned, poisoned_padding

__all__ = [
    "SEGMENT",
    "UNVERIFIED",
    "Box",
    "Comparison",
    "abridged",
    "across_sequences",
    "axis_names",
    "boxes_of",
    "check_outputs",
    "compare",
    "describe",
    "has_bounds",
    "is_empty",
    "poisoned",
    "progress",
    "random_outputs",
    "reached_by_padding",
    "shown",
    "tolerance",
]

#: With more failing rows than this, a sample of them shows whether the bounds are worth computing for all.
_MANY_ROWS = 2**14


def check_outputs(graph: Graph, inputs: Arrays, got: Arrays, *, sample: bool = False) -> list[Comparison]:
    """Compares outputs with the reference's. The reference reuses any random numbers that are among them."""
    refuse(refusals(graph))
    reused = _reused(graph, got)
    skipped = dict.fromkeys(random_outputs(graph, reused), "cuDNN's random stream decides it, and no output holds that")
    skipped |= dict.fromkeys(reused, "it holds cuDNN's random numbers, which the reference took over")
    outputs, masks = _outputs(graph, inputs, [tensor for tensor in got if tensor not in skipped])
    first = evaluate_rows(graph, inputs, {o.tensor: o.sample() if sample else None for o in outputs}, reused)
    for output in outputs:
        tensor = output.tensor
        _attach(output, got[tensor], np.require(first.values[tensor], requirements="W"), masks.get(tensor))
        _measure(output, first.rows[tensor])
    _excuse(graph, inputs, outputs, reused, adopt=sample)
    if sample:  # find the ends of each wrong run of rows, unless that would take longer than the sample did
        ends = {o: [any_in_row(np.logical_xor(*beside_failures(s.ratio))) for s in o.scores] for o in outputs}
        cheap = {o: rows for o, rows in ends.items() if count(rows) <= max(1024, count(o.compared()))}
        _with_bounds(graph, inputs, cheap, reused, adopt=True)
    keys, found = keys_of(graph), {output.tensor: output for output in outputs}
    return [
        verdict(keys[tensor], found[tensor], first.rows[tensor])
        if tensor in found
        else Comparison(keys[tensor], tensor, skipped=skipped[tensor])
        for tensor in graph.outputs
        if tensor in got
    ]


def compare(graph: Graph, inputs: Arrays, got: Arrays, expected: Arrays) -> list[Comparison]:
    """Compares the outputs that both sides have. Without all the inputs, a share of each output's size is its bound."""
    outputs, masks = _outputs(graph, inputs, [t for t in graph.outputs if t in got and t in expected])
    for output in outputs:
        _attach(output, got[output.tensor], expected[output.tensor], masks.get(output.tensor))
        if has_bounds(graph, inputs):
            _measure(output, None)
        else:
            floor = 0 if output.limit.is_logarithm else output.limit.tolerance * _typical_size(output) / 15
            for scores in output.scores:
                scores.measure(bound=float(floor), spread=0.5)
    if has_bounds(graph, inputs):
        _excuse(graph, inputs, outputs, _reused(graph, got), adopt=False)
    keys = keys_of(graph)
    return [verdict(keys[output.tensor], output, None) for output in outputs]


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
    return [found.tensor for found in compare(graph, inputs, again, got) if not found.matches]


def _outputs(graph: Graph, inputs: Arrays, tensors: list[Tensor]) -> tuple[list[Output], Arrays]:
    known, uses = with_derived(graph, inputs), Uses(graph.nodes)
    lengths, masks = defined_rows(graph, known)
    return [Output(tensor, uses, known, lengths.get(tensor), tolerance(graph)) for tensor in tensors], masks


def _attach(output: Output, got: Array, expected: Array, defined: Array | None) -> None:
    pairs = list(zip(output.pieces(got), output.pieces(expected), strict=True))
    masks = _pieces_or(None, output, defined)
    output.scores = [Scores(*pair, mask, output.limit) for pair, mask in zip(pairs, masks, strict=True)]


def _pieces_or(default: float | None, output: Output, array: Mask | None) -> list[Any]:
    return [default] * len(output.lengths or [0]) if array is None else output.pieces(array)


def _measure(output: Output, mask: Mask | None, bound: Array | None = None, values: Array | None = None) -> None:
    pieces = _pieces_or(None, output, mask), _pieces_or(0.0, output, bound), _pieces_or(None, output, values)
    for scores, *arguments in zip(output.scores, *pieces, strict=True):
        scores.measure(*arguments)


def _excuse(graph: Graph, inputs: Arrays, outputs: list[Output], reused: Arrays, *, adopt: bool) -> None:
    """Measures the failing rows again, with the reference's bounds. No bound excuses a NaN."""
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


def _with_bounds(graph: Graph, inputs: Arrays, rows: dict[Output, list[Array]], reused: Arrays, *, adopt: bool) -> None:
    masks = {output: output.mask(chosen) for output, chosen in rows.items() if count(chosen)}
    if masks:
        found = evaluate_rows(graph, inputs, {o.tensor: mask for o, mask in masks.items()}, reused, with_bounds=True)
        for output, mask in masks.items():
            _measure(output, mask, found.bounds.get(output.tensor), found.values[output.tensor] if adopt else None)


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
    return {dump: got[dump] for node in graph.nodes if (dump := _random_numbers(node)) and dump in got}


def _random_numbers(node: Node) -> Tensor | None:
    """Returns the output that holds a node's random numbers, if it has one."""
    return next((tensor for _, tensor in connected(node, Role.RANDOM)), None)


def random_outputs(graph: Graph, reused: Arrays | None = None) -> list[Tensor]:
    """Returns the outputs that depend on a random stream which the `reused` numbers do not replace."""
    random: set[Tensor] = set()
    for node in graph.nodes:
        if not random.isdisjoint(node.inputs.values()):
            random.update(node.outputs.values())
        elif node.op.draws_random_numbers() and _random_numbers(node) not in (reused or ()):
            # The softmax's statistics are taken before dropout.
            random.update(tensor for port, tensor in node.outputs.items() if port not in (STATS, MAX, SUM_EXP))
    return [tensor for tensor in graph.outputs if tensor in random]
