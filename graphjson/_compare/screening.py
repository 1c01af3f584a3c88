"""Computes a large 16-bit result in float32, and then in float64 only the rows that could fail or be the worst.

In attention, float32 leaves each element in a range, and so each row's error too. A row is cleared if its error is
certainly below both the tolerance and the worst row's error.

A sound matmul or convolution is as exact as float32 is, so its errors are the few elements that round the other way,
and no range could rank them. A row is cleared if it would pass even were every element rounded the other way. The
reported error is that of a row in float64, but it may miss an element that float32 rounds as the kernel did.
"""

from dataclasses import replace
from math import prod, sqrt
from typing import cast

import numpy as np

from graphjson._arrays.rounding import Array, Arrays, epsilon, limits, numpy_type
from graphjson._compare.criterion import SEGMENT, matters, segment_lengths, segment_norms
from graphjson._compare.output import Output, any_in_row, count
from graphjson._ir import Graph, Node, has, tensors_of, type_of
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.ports import DROPOUT_MASK, K, O, Q, V
from graphjson._ops.common import DX
from graphjson._reference.calls import host_form, operands
from graphjson._reference.executor import evaluate, evaluate_rows
from graphjson._reference.rows import row_ports
from graphjson._reference.tiles import Problem, Tile

#: With fewer scores in a head, or fewer operations in a product, the work on each row costs more than float32 saves.
_FEWEST_SCORES, _FEWEST_OPERATIONS = 2**20, 2**30
#: A float32 sum is taken to be off by at most this many roundings of the sum of its terms' magnitudes.
_ROUNDINGS, _ROUNDING = 16, 2.0**-24
#: A tile's scores for this many keys stay in a core's own cache, so that threads do not compete for memory.
_KEYS_AT_ONCE = 1024
#: Leaves room for the rounding of a row's norm.
_MARGIN = 0.98


def screen(graph: Graph, output: Output, got: Array, defined: Array | None) -> bool:
    """Measures the output, unless float32 does not suit it. Returns whether it did."""
    node, port = output.root or (None, None)
    if not (node and node.op.is_contraction and output.is_direct and not output.tokens):
        return False
    if not (port == O and _suits_attention(node) if node.op.is_attention else _suits_product(node)):
        return False
    known = output.known | evaluate(graph, output.known, node.inputs.values())
    if node.op.is_attention:
        output.attach(got, np.require(_screened_attention(graph, node, known, output, got), requirements="W"), defined)
        output.measure(None)
        return True
    magnitudes = _magnitudes(node, known)
    if not (magnitudes < limits(type_of(output.tensor))[1] / 2).all():  # so that nothing is NaN or overflows
        return False
    estimate = evaluate_rows(graph, known, {output.tensor: None}, dtype=np.float32).values[output.tensor]
    output.attach(got, estimate, defined)
    output.measure(None)
    _settle_product(graph, node, known, output, _ROUNDINGS * _ROUNDING * magnitudes)
    return True


def _suits_product(node: Node) -> bool:
    return (
        all(type_of(tensor) in ("HALF", "BFLOAT16") for tensor in tensors_of(node))
        and any(node[result].dim[-1] > 1 for result in row_ports(node)[-1:])
        and (node.op.flops(node) or 0) >= _FEWEST_OPERATIONS
    )


def _magnitudes(node: Node, known: Arrays) -> Array:
    """Bounds the sum of the terms' magnitudes by the operands' norms, for each row of a matmul or for each image."""
    first, second = (known[node[port]] for port in node.op.inputs.required)

    def norms(array: Array, *axes: int) -> Array:
        squares = np.square(single := array.astype(np.float32), out=single)
        return np.asarray(np.sqrt(squares.sum(axes, keepdims=True)) + 1e-15)  # for the squares that underflow

    with np.errstate(all="ignore"):
        if not node.op.is_convolution:
            return np.asarray(norms(first, -1) * norms(second, -2).max())
        spatial = tuple(range(2, first.ndim))
        windows = sqrt(prod(second.shape[2:])) * norms(first, 1).max(spatial, keepdims=True)
        return np.asarray(windows * norms(second, 0 if DX in node else 1, *spatial).max())


def _settle_product(graph: Graph, node: Node, known: Arrays, output: Output, radius: Array) -> None:
    """Measures again in float64 the rows that could fail, and then ever more of the worst, until one stays so."""
    (scores,), tensor = output.scores, output.tensor
    lengths = segment_lengths(tensor.dim[-1])
    with np.errstate(all="ignore"):
        greatest = scores.error + epsilon(type_of(tensor)) + radius * np.sqrt(lengths) / scores.size
    doubtful = any_in_row(~(greatest < _MARGIN * output.limit.share))
    is_exact = np.zeros(doubtful.shape, bool)
    for most in (8, 64, 512, doubtful.size):
        errors, rows = np.where(scores.matters(), scores.error, 0).max(-1), doubtful & ~is_exact
        rivals = np.flatnonzero(errors > errors[is_exact].max(initial=0))
        rows.flat[rivals[np.argsort(-errors.flat[rivals])[:most]]] = True
        if not rows.any():
            return
        # A convolution computes all channels of a chosen pixel, and far more slowly than it does whole images.
        rows |= node.op.is_convolution and rows.any(1).mean() > 1 / 8
        mask = None if rows.all() else output.mask([rows])
        output.measure(mask, values=evaluate_rows(graph, known, {tensor: mask}).values[tensor])
        is_exact |= rows


def _suits_attention(node: Node) -> bool:
    """Other types have steps so fine that float32 would leave the rounding of most rows in doubt."""
    return (
        all(type_of(node[each]) == "BFLOAT16" for each in (Q, K, V, O))
        and not (node.op.draws_random_numbers() or node.op.has_score_mod or has(node, DROPOUT_MASK))
        and node[Q].dim[2] * attention_of(node).sizes(node).key_length >= _FEWEST_SCORES
    )


def _screened_attention(graph: Graph, node: Node, known: Arrays, output: Output, got: Array) -> Array:
    """Returns expected values that give the same verdict and error as the reference's own."""
    tensor = output.tensor
    problem = Problem(attention_of(node), node, operands(node, known), np.float32)
    expected = host_form(tensor, problem.allocate(O, type_of(tensor)), known)
    theirs, ours = output.pieces(got), output.pieces(expected)
    # For each segment: the expected norm, and the least and the greatest distance from the given values.
    norms = [np.full((3, *piece.shape[:-1], -(-tensor.dim[3] // SEGMENT)), np.nan) for piece in ours]

    def screen_tile(tile: Tile) -> None:
        piece, sequence = (tile.sequence, 0) if output.lengths else (0, tile.sequence)
        place = sequence, tile.head, tile.rows
        values, radius = _estimate(problem, tile)
        ours[piece][place], given = values, theirs[piece][place].astype(np.float32)
        low, high = ((values + end).astype(numpy_type("BFLOAT16")).astype(np.float32) for end in (-radius, radius))
        above, below = given - low, high - given
        sides = values, np.minimum(np.minimum(above, below), 0), np.maximum(above, below)
        norms[piece][:, *place] = segment_norms(np.array(sides, float))

    with np.errstate(all="ignore"):
        list(problem.map_tiles(screen_tile, node.tag))
        worst = max(np.fmax.reduce(least / size, None, where=matters(size), initial=0) for size, least, _ in norms)
        ceiling = _MARGIN * min(worst, output.limit.share)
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

    query, keys = problem.read(Q, tile), cast("slice", tile.keys)
    summands = problem.shared("columns", tile.sequence, tile.head, columns)
    sums = np.zeros((len(query), summands.shape[1]), np.float32)
    for start in range(keys.start, keys.stop, _KEYS_AT_ONCE):
        part = replace(tile, keys=slice(start, min(start + _KEYS_AT_ONCE, keys.stop)))
        scores = problem.scores(part)
        sums += np.exp(scores, out=scores) @ summands[part.keys]
    total = sums[:, -2:-1] + np.exp(np.float32(problem.sink(tile)))
    total[(total < 1e-10) | (total > 1e30)] = np.nan
    key_norms = problem.shared("norms", tile.sequence, tile.head, lambda: _norms(problem.read(K, whole)))
    # A score's absolute error is the relative error of its weight.
    largest_score = abs(problem.scale) * _norms(query) * key_norms.max(initial=0)
    roundings = _ROUNDINGS + largest_score + np.abs(np.log(total))
    radius = _ROUNDING * roundings * sums[:, -1:] / total + 1e-25  # the last term is for products that underflow
    return sums[:, :-2] / total, radius.astype(np.float32)


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows, dtype=float))[:, None])
