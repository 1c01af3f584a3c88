"""How far dropout scatters the rows of attention's outputs, whatever the mask.

A row is its mean plus a sum of terms `noise * coefficient * vector`, each with a draw of its own. In O, the
coefficients are a row of P and the vectors are V's rows.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphjson._arrays.rounding import Array, widen
from graphjson._ir import Port
from graphjson._ops.attention import token_axis
from graphjson._ops.attention.ports import DBIAS, DK, DO, DQ, DV, KEYS, STATS, K, O, Q, V
from graphjson._reference.attention import exp_below, softmax_terms
from graphjson._reference.tiles import Problem, Tile, Tokens

#: The outputs that are linear in the mask.
LINEAR_PORTS = (O, DQ, DK, DV, DBIAS)


class Terms(NamedTuple):
    """Sums and maxima over each row's terms, without their draws."""

    #: The sums of the terms' norms, of their squares and of their fourth powers.
    norms: Array
    squares: Array
    fourths: Array
    #: The sum of the squares of the terms' products with the row's direction.
    squares_along: Array
    #: The largest norm, and the largest of those products.
    largest: Array
    largest_along: Array


def calmest(problem: Problem, means: Mapping[Port, list[Array]]) -> dict[Port, list[Array]]:
    """Returns a direction in which each row shows its mean well. Both are [heads, rows, width] for each sequence.

    That is the mean itself, except in dQ and dK. Most of their noise lies along one key or query, or along what all
    have in common, where their mean cancels. So that part is taken out.
    """
    noisy = {port: [np.zeros(each.shape, np.float32) for each in means[port]] for port in (DQ, DK) if port in means}
    shares = _shares(problem, noisy, lambda _tile, _direction, coefficients, vectors: coefficients**2 @ vectors)
    for port, (sequence, head, rows), share in shares if noisy else ():
        noisy[port][sequence][head, rows] += share
    for port, arrays in noisy.items():
        for axes, mean in zip(arrays, means[port], strict=True):
            for axis, row in zip(axes, map(widen, mean), strict=True):
                unit = np.nan_to_num(widen(axis) / np.linalg.norm(widen(axis), axis=1, keepdims=True), posinf=0)
                axis[...] = row - unit * np.vecdot(unit, row)[:, None]
    return {**means, **noisy}


def terms(problem: Problem, directions: Mapping[Port, list[Array]]) -> dict[Port, Terms]:
    """Describes the rows of each port, in the order of sequence, head and token."""
    totals = {port: [np.zeros((6, *each.shape[:2])) for each in arrays] for port, arrays in directions.items()}
    for port, (sequence, head, rows), share in _shares(problem, directions, _terms_of_tile):
        total = totals[port][sequence][:, head]
        total[:4, rows] += share[:4]
        total[4:, rows] = np.maximum(total[4:, rows], share[4:])
    return {port: Terms(*np.hstack([each.reshape(6, -1) for each in arrays])) for port, arrays in totals.items()}


def _terms_of_tile(tile: Tile, direction: Array, coefficients: Array, vectors: Array | None) -> Terms:
    direction, norms = np.nan_to_num(widen(direction)), np.abs(coefficients)
    if vectors is None:  # each term has an element to itself
        along = np.abs(norms * direction[:, tile.keys])
    else:
        along, norms = np.abs(direction @ vectors.T) * norms, norms * np.linalg.norm(vectors, axis=1)
    squares = norms * norms
    sums = norms.sum(1), squares.sum(1), np.vecdot(squares, squares), np.vecdot(along, along)
    return Terms(*sums, norms.max(1, initial=0), along.max(1, initial=0))


def _shares(
    problem: Problem, wanted: Mapping[Port, list[Array]], fold: Callable[[Tile, Array, Array, Any], Any]
) -> Iterator[tuple[Port, tuple[int, int, Tokens], Any]]:
    """Yields the rows of each port that a tile adds to, and what `fold` makes of them and of their terms."""

    def of_tile(tile: Tile) -> Iterator[tuple[Port, tuple[int, int, Tokens], Any]]:
        for port, coefficients, vectors in _factors(problem, tile, wanted):
            rows = tile.keys if token_axis(port) is KEYS else tile.rows
            sequence, head = tile.sequence % len(wanted[port]), problem.head_of(port, tile.head)
            scale = problem.x[f"Scale_{port}"].item() if problem.is_scaled else 1
            vectors = None if vectors is None else np.nan_to_num(vectors) * scale
            yield port, (sequence, head, rows), fold(tile, wanted[port][sequence][head, rows], coefficients, vectors)

    for _, shares in problem.map_tiles(lambda tile: list(of_tile(tile)), "dropout"):
        yield from shares


def _factors(problem: Problem, tile: Tile, wanted: Mapping[Port, object]) -> Iterator[tuple[Port, Array, Array | None]]:
    scores = problem.scores(tile)
    if not problem.op.is_backward:
        weights, _, total = softmax_terms(problem, tile, scores)
        yield O, weights / np.where(total == 0, 1, total), problem.read(V, tile)
        return
    p = exp_below(scores, problem.read(STATS, tile))
    ds = p * np.nan_to_num(problem.read(DO, tile) @ problem.read(V, tile).T)
    of_scores = np.where(p > 0, problem.through_bprop(tile, ds), 0) if problem.callbacks else ds
    if tile.for_queries and DQ in wanted:
        yield DQ, of_scores, problem.read(K, tile) * problem.scale
    if tile.for_keys and DK in wanted:
        yield DK, of_scores.T, problem.read(Q, tile) * problem.scale
    if tile.for_keys and DV in wanted:
        yield DV, p.T, problem.read(DO, tile)
    if DBIAS in wanted:
        yield DBIAS, ds, None
