"""Error bounds for attention. `bounds.py` says what they mean.

A sound kernel holds its scores in FLOAT. It may round Q after scaling it, and rounds P and dS to the operands' type.
Backward, it may take D from an O that is rounded differently from the one that it is given.
"""

from functools import partial

import numpy as np

from graphjson._arrays.rounding import Array, epsilon, smallest
from graphjson._ir import Node, Port, type_of
from graphjson._ops.attention import Attention, ports
from graphjson._ops.attention.ports import DK, DO, DQ, DV, STATS, K, O, Q, V
from graphjson._reference.attention import exp_below, log_base, softmax_terms
from graphjson._reference.kernels import Values
from graphjson._reference.sweep import sweep
from graphjson._reference.tiles import Problem, Tile

_FLOAT_ERROR, _TF32_STEP = 2.0**-21, 2.0**-10


def attention_bounds(op: Attention, node: Node, x: Values, errors: Values) -> Values:
    problem = Problem(op, node, x)
    model = _Model(problem, Problem(op, node, {**x, **errors}), errors)
    return sweep(problem, tuple(op.outputs), partial(_backward if op.is_backward else _forward, model), squared=True)


class _Model:
    """Gives the squares of the errors of a tile's operands and intermediates."""

    def __init__(self, problem: Problem, of_errors: Problem, errors: Values) -> None:
        self.problem, self._of_errors, self._errors = problem, of_errors, errors
        #: FP8 kernels hold what is not FP8 in at least 16 bits.
        self.step = min(max(epsilon(type_of(problem.node[Q])), _TF32_STEP), epsilon("BFLOAT16"))

    def values(self, port: Port, tile: Tile) -> Array:
        values = self.problem.read(port, tile)
        return np.where(np.isfinite(values), values, 0) if tile.is_careful else values

    def inherited(self, port: Port, tile: Tile) -> Array | float:
        return np.nan_to_num(self._of_errors.read(port, tile)) ** 2 if port in self._errors else 0.0

    def through(self, weights: Array, port: Port, tile: Tile, transposed: bool = False) -> Array | float:
        """Returns what the error of an operand adds to its product with the weights."""
        if port not in self._errors:
            return 0.0
        error = np.asarray(self.inherited(port, tile))
        return np.asarray(weights**2 @ (error.T if transposed else error))

    def rounding(self, values: Array, name: str, like: Port) -> Array:
        """Returns the error of rounding P or dS. Values below the type's range may become 0."""
        data_type, magnitude = type_of(self.problem.node[like]), np.abs(values)
        least = smallest(data_type) * (self.problem.x[f"Descale_{name}"].item() if self.problem.is_scaled else 1)
        return np.asarray(
            np.maximum(max(epsilon(data_type), _TF32_STEP) * magnitude, np.minimum(magnitude, least)) ** 2
        )

    def flushed(self, ds: Array, operand: Array) -> Array | float:
        """Returns the error of ds @ operand from the elements of dS that become 0 in HALF, with or without the scale.

        Many of them have one sign, so their errors add up as they are, and not in quadrature.
        """
        if type_of(self.problem.node[DO]) != "HALF":
            return 0.0
        limits = (smallest("HALF") / 2 * factor for factor in (1, abs(self.problem.scale)))
        return np.asarray(np.maximum(*((np.where(np.abs(ds) <= limit, ds, 0) @ operand) ** 2 for limit in limits)))

    def _of_products(self, tile: Tile) -> Array:
        problem, query, key = self.problem, self.values(Q, tile), self.values(K, tile)
        variance = ((self.step * query) ** 2 + self.inherited(Q, tile)) @ (key**2).T
        return np.asarray((variance + self.through(query, K, tile, transposed=True)) * problem.scale**2)

    def through_callback(self, key: str, tile: Tile, variance: Array, gradient: Array | None = None) -> Array:
        """Returns the error of a callback's result, given that of its argument."""
        if not ((callbacks := self.problem.callbacks) and callbacks.has(key)):
            return variance
        arguments, variances = {"score_mod": self.problem.products(tile, "products")}, {key: variance}
        if gradient is not None:
            arguments[key], variances["score_mod"] = gradient, self._of_products(tile)
        return callbacks.variance(key, tile, arguments, variances, self._errors)

    def of_scores(self, tile: Tile, scores: Array) -> Array:
        variance = self.through_callback("score_mod", tile, self._of_products(tile))
        if ports.BIAS in self._errors:
            variance += tile.within(self._errors[ports.BIAS]) ** 2
        return np.asarray(variance + (_FLOAT_ERROR * np.where(np.isfinite(scores), scores, 0)) ** 2)


def _forward(model: _Model, problem: Problem, tile: Tile) -> Values:
    scores, value, (keep, factor) = problem.scores(tile), model.values(V, tile), problem.dropout(tile)
    of_scores = model.of_scores(tile, scores)
    weights, _, total = softmax_terms(problem, tile, scores)
    divisor, dropout = np.where(total == 0, 1, total), 1 if keep is None else keep * factor
    p, of_weights = weights / divisor, model.rounding(weights * dropout, "S", Q) / divisor**2
    moved, attended = p**2 * of_scores, (p * dropout) @ value
    of_total = moved.sum(1, keepdims=True)
    # A score's error moves O along that key's value minus O.
    of_o = (moved * dropout**2) @ value**2 - 2 * attended * ((moved * dropout) @ value) + attended**2 * of_total
    of_o = np.abs(of_o) + of_weights @ value**2 + model.through(p * dropout, V, tile)
    of_total = of_total + (model.step**2 * p**2).sum(1, keepdims=True)
    of_top = np.where(weights > 0.5, of_scores, 0).max(1, keepdims=True, initial=0)
    of_stats = of_total / log_base(problem.op) ** 2
    return {O: of_o, STATS: of_stats, ports.MAX: of_top, ports.SUM_EXP: (of_total + of_top) * total**2}


def _backward(model: _Model, problem: Problem, tile: Tile) -> Values:
    scores, stats, (keep, factor) = problem.scores(tile), problem.read(STATS, tile), problem.dropout(tile)
    query, key, value, result, gradient = (model.values(port, tile) for port in (Q, K, V, O, DO))
    of_scores, dropout = model.of_scores(tile, scores), 1 if keep is None else keep * factor
    of_scores += np.nan_to_num(model.inherited(STATS, tile))
    p = np.nan_to_num(exp_below(scores, stats), posinf=0)
    dp = gradient @ value.T * dropout
    ds = p * (dp - np.vecdot(gradient, result)[:, None])
    step_of_o = max(model.step, epsilon(type_of(problem.node[O])))
    of_d = gradient**2 * ((step_of_o * result) ** 2 + model.inherited(O, tile)) + model.inherited(DO, tile) * result**2
    of_d = of_d.sum(1, keepdims=True)
    of_dp = (model.step * dp) ** 2 + model.through(gradient, V, tile, transposed=True)
    of_dp += (model.inherited(DO, tile) + (_FLOAT_ERROR * gradient) ** 2) @ (value**2).T
    of_ds = ds**2 * of_scores + p**2 * (of_dp + of_d)
    sink = exp_below(np.full(stats.shape, problem.sink(tile)), stats)
    of_sink = sink**2 * (of_d + (model.step * np.vecdot(gradient, result)[:, None]) ** 2)
    shares: dict[str, Array] = {ports.DBIAS: of_ds + (model.step * ds) ** 2, ports.DSINK: of_sink.sum()}
    scale, of_ds = problem.scale, model.through_callback("score_mod_bprop", tile, of_ds, ds)
    ds, moved_by_d = (np.where(p > 0, problem.through_bprop(tile, x), 0) if problem.callbacks else x for x in (ds, p))
    of_ds, ds = of_ds * scale**2 + model.rounding(ds * scale, "dP", DO), ds * scale
    if tile.for_queries:  # the error of D is the same for all of a row's keys
        shares[DQ] = (
            of_ds @ key**2
            + of_d * (scale * moved_by_d @ key) ** 2
            + model.through(ds, K, tile)
            + model.flushed(ds, key)
        )
    if tile.for_keys:
        p = p * dropout
        shares[DK] = of_ds.T @ query**2 + model.through(ds.T, Q, tile)
        # A key's sum runs over several tiles and heads, whose squares are added.
        parts = problem.length(Q, tile.sequence) / max(len(query), 1) * problem.sizes.heads / problem.node[K].dim[1]
        shares[DK] += parts * model.flushed(ds.T, query)
        shares[DV] = (model.rounding(p, "S", Q) + p**2 * of_scores).T @ gradient**2 + model.through(p.T, DO, tile)
    return shares
