"""Computes BFLOAT16 attention in float32, and then in float64 only the rows that could change the report.

float32 leaves each element in a range, and so each row's error too. A row is cleared if its error is certainly below
both the tolerance and the worst row's error.
"""

from dataclasses import replace

import numpy as np

from graphjson._arrays.rounding import Array, numpy_type
from graphjson._compare.criterion import SEGMENT, matters, segment_norms
from graphjson._compare.output import Output, any_in_row, count
from graphjson._ir import Graph, has, type_of
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.ports import DROPOUT_MASK, K, O, Q, V
from graphjson._reference.calls import host_form, operands
from graphjson._reference.executor import evaluate, evaluate_rows
from graphjson._reference.tiles import Problem, Tile

#: With fewer scores in a head than this, the work on each row costs more than float32 saves.
_FEWEST_SCORES = 2**20


def can_screen(output: Output) -> bool:
    """Other types have steps so fine that float32 would leave the rounding of most rows in doubt."""
    node, port = output.root or (None, None)
    if not (node and node.op.is_attention and port == O and output.is_direct and not output.tokens):
        return False
    return (
        all(type_of(node[each]) == "BFLOAT16" for each in (Q, K, V, O))
        and not (node.op.draws_random_numbers() or node.op.has_score_mod or has(node, DROPOUT_MASK))
        and node[Q].dim[2] * attention_of(node).sizes(node).key_length >= _FEWEST_SCORES
    )


def screened(graph: Graph, output: Output, got: Array) -> Array:
    """Returns expected values that give the same verdict and error as the reference's own."""
    assert output.root
    node, tensor = output.root[0], output.tensor
    known = output.known | evaluate(graph, output.known, node.inputs.values())
    problem = Problem(attention_of(node), node, operands(node, known), np.float32)
    expected = host_form(tensor, problem.allocate(O, type_of(tensor)), known)
    theirs, ours = output.pieces(got), output.pieces(expected)
    # For each segment: the expected norm, and the least and the greatest distance from the given values.
    norms = [np.full((3, *piece.shape[:-1], -(-tensor.dim[3] // SEGMENT)), np.nan) for piece in ours]

    def screen(tile: Tile) -> None:
        piece, sequence = (tile.sequence, 0) if output.lengths else (0, tile.sequence)
        place = sequence, tile.head, tile.rows
        values, radius = _estimate(problem, tile)
        ours[piece][place], given = values, theirs[piece][place].astype(np.float32)
        low, high = ((values + end).astype(numpy_type("BFLOAT16")).astype(np.float32) for end in (-radius, radius))
        above, below = given - low, high - given
        sides = values, np.minimum(np.minimum(above, below), 0), np.maximum(above, below)
        norms[piece][:, *place] = segment_norms(np.array(sides, float))

    with np.errstate(all="ignore"):
        list(problem.map_tiles(screen, node.tag))
        worst = max(np.fmax.reduce(least / size, None, where=matters(size), initial=0) for size, least, _ in norms)
        ceiling = 0.98 * min(worst, output.limit.share)  # the margin is for the rounding of the norm
        doubtful = [any_in_row(~(greatest < ceiling * size)) for size, _, greatest in norms]
    if 2 * count(doubtful) > sum(rows.size for rows in doubtful):
        return evaluate(graph, known, [tensor])[tensor]
    exact = evaluate_rows(graph, known, {tensor: output.mask(doubtful)}).values[tensor]
    for target, source, rows in zip(ours, output.pieces(exact), doubtful, strict=True):
        target[rows] = source[rows]
    return expected


def _estimate(problem: Problem, tile: Tile) -> tuple[Array, Array]:
    """Returns a tile of O, and how far float32 may have moved each row's elements. That is NaN if out of range."""
    whole = replace(tile, keys=slice(None))

    def columns() -> Array:
        """Two more columns give the sum of the weights, and the size of the terms before they cancel."""
        value = problem.read(V, whole)
        return np.column_stack([value, np.ones(len(value), np.float32), np.abs(value).max(1)])

    scores = problem.scores(tile)
    sums = np.exp(scores, out=scores) @ problem.shared("columns", tile.sequence, tile.head, columns)[tile.keys]
    total = sums[:, -2:-1] + np.exp(np.float32(problem.sink(tile)))
    total[(total < 1e-10) | (total > 1e30)] = np.nan
    key_norms = problem.shared("norms", tile.sequence, tile.head, lambda: _norms(problem.read(K, whole)))
    # A score's absolute error is the relative error of its weight.
    largest_score = abs(problem.scale) * _norms(problem.read(Q, tile)) * key_norms.max(initial=0)
    roundings = 16 + largest_score + np.abs(np.log(total))
    radius = 2.0**-24 * roundings * sums[:, -1:] / total + 1e-25  # the last term is for products that underflow
    return sums[:, :-2] / total, radius.astype(np.float32)


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows, dtype=float))[:, None])
