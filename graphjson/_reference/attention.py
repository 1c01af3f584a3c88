"""Attention, forward and backward, for one tile of scores at a time."""

import math
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._ir import Node, Role, connected, has
from graphjson._ops import attention
from graphjson._ops.attention import Attention, page_tables, ports
from graphjson._ops.attention.ports import DK, DO, DQ, DV, RNG_DUMP, STATS, O, Q, V
from graphjson._ops.attention.score_mod import LOST, WITH_SCORE_MOD
from graphjson._ops.attention.steps import ARGUMENTS
from graphjson._reference.kernels import KERNELS, RefusedForm, Values, amax, kernel
from graphjson._reference.sweep import sweep
from graphjson._reference.tiles import Problem, Tile

_REMARK = "Dropout by probability uses a random stream that is not cuDNN's."
_SHARED = """Q K V O Stats Attn_scale attn_scale_value Bias alibi_mask SINK_TOKEN padding_mask SEQ_LEN_Q SEQ_LEN_KV
    left_bound right_bound diagonal_alignment dropout_probability Seed Offset Dropout_mask Dropout_scale RNG_DUMP
    Descale_Q Descale_K Descale_V Descale_S Scale_S"""
_HINTS = "max_total_seq_len_q max_total_seq_len_kv is_mxfp8 rescale_threshold"
_SCORE_CALLBACK = RefusedForm(
    "padding_mask",
    "lengths without padding_mask, the sign of a score callback that the document does not hold",
    lambda op, node: not op.padding_mask and connected(node, Role.LENGTHS),
)
_LOST_CALLBACK = RefusedForm("score_mod", LOST, lambda op, _: op.has_lost_score_mod())
_RAGGED_POOL = RefusedForm(
    "inputs", "a pool of pages that is ragged", lambda _, node: any(node[of].ragged_offset for of in page_tables(node))
)


def exp_below(scores: Array, top: Array) -> Array:
    """Turns the scores into exp(scores - top), in place. A masked score gives 0, even in a row where all are masked."""
    scores -= np.where(top == -math.inf, 0, top)
    return np.asarray(np.exp(scores, out=scores))


def _masked_product(weights: Array, operand: Array, visible: Array | None) -> Array:
    """Returns weights @ operand. With `visible`, NaN and infinity in the operand reach only the rows that see them."""
    if visible is None:
        # BLAS is nearly twice as fast when the large matrix is not the transposed one.
        return np.asarray(weights @ operand if weights.flags.c_contiguous else (operand.T @ weights.T).T)
    result: Array = weights @ np.where(np.isfinite(operand), operand, 0)
    rows = ~np.isfinite(operand).all(1)
    sees, held = visible[:, rows].astype(float), operand[rows]
    for value, places in ((math.nan, np.isnan(held)), (math.inf, held == math.inf), (-math.inf, held == -math.inf)):
        result += np.where(sees @ places, value, 0)
    return result


def softmax_terms(problem: Problem, tile: Tile, scores: Array) -> tuple[Array, Array, Array]:
    """Returns exp(scores - top), which overwrites the scores, with each row's top and the softmax's denominator."""
    sink = problem.sink(tile)
    top = scores.max(1, keepdims=True, initial=sink)
    weights = exp_below(scores, top)
    return weights, top, weights.sum(1, keepdims=True) + exp_below(np.full(top.shape, sink), top)


def log_base(op: Attention) -> float:
    return math.log(2) if op.has_log2_stats() else 1


def forward_tile(problem: Problem, tile: Tile) -> Values:
    scores, (keep, factor) = problem.scores(tile), problem.dropout(tile)
    visible = scores != -math.inf if tile.is_careful else None
    if tile.is_careful or problem.is_scaled or has(problem.node, ports.MAX, ports.SUM_EXP):
        weights, top, total = softmax_terms(problem, tile, scores)
        divisor = np.where(total == 0, 1, total)
    else:
        # In float64, the usual scores need no maximum taken off. A NaN sends any others down the careful path.
        weights, top = np.exp(scores, out=scores), np.zeros(1)
        total = weights @ np.ones((weights.shape[1], 1)) + np.exp(problem.sink(tile))
        divisor = np.where((total > 1e-100) & (total < 1e100), total, math.nan)
    if keep is not None:
        weights *= keep * factor
    # cuDNN divides last. Divided first, the weights of a long row would be too small for FP8.
    attended = _masked_product(problem.requantized(weights, "S", Q), problem.read(V, tile), visible) / divisor
    return {
        O: attended,
        STATS: (top + np.log(total)) / log_base(problem.op),
        ports.MAX: top,
        ports.SUM_EXP: total,
        RNG_DUMP: 1 if keep is None else keep,
        "Amax_S": problem.is_scaled and amax(weights / divisor),
    }


def backward_tile(problem: Problem, tile: Tile) -> Values:
    """Follows FlashAttention: P is the softmax, D is rowsum(dO * O), and dS = P * (dO @ V^T - D)."""
    scores, stats, (keep, factor) = problem.scores(tile), problem.read(STATS, tile), problem.dropout(tile)
    visible = scores != -math.inf if tile.is_careful else None
    p = exp_below(scores, stats)
    d = np.vecdot(problem.read(ports.DO_F16, tile), problem.read(O, tile))[:, None]
    ds = np.matmul(problem.read(DO, tile), problem.read(V, tile).T, out=problem.scratch("dS", p.shape))
    if keep is not None:
        ds *= keep * factor
    ds -= d
    ds *= p
    if visible is not None:
        p[~visible] = ds[~visible] = 0
    dsink = -(exp_below(np.full(stats.shape, problem.sink(tile)), stats) * d).sum()
    shares: dict[str, Any] = {ports.DBIAS: ds, ports.DSINK: dsink, RNG_DUMP: 1 if keep is None else keep}
    scale, ds = problem.scale, problem.through_bprop(tile, ds)
    if visible is not None:
        ds[~visible] = 0
    if problem.is_scaled:  # FP8 rounds dS with the scale applied
        ds, scale = ds * scale, 1
        shares["Amax_dP"], ds = amax(ds), problem.requantized(ds, "dP", DO)
    if tile.for_queries:
        shares[DQ] = _masked_product(ds, problem.read(ports.K_T, tile), visible) * scale
    if tile.for_keys:
        p = problem.requantized(p if keep is None else p * (keep * factor), "S", Q)
        seen = None if visible is None else visible.T
        shares[DK] = _masked_product(ds.T, problem.read(ports.Q_T, tile) * scale, seen)
        shares[DV] = _masked_product(p.T, problem.read(ports.DO_T, tile), seen)
    return shares


@kernel(
    attention.Sdpa,
    attention.SdpaFp8,
    attention.SdpaMxfp8,
    implements=f"""{_SHARED} CU_SEQ_LEN_Q CU_SEQ_LEN_KV Page_table_K Page_table_V max_seq_len_kv Block_mask
        generate_stats stats_use_log2 Max Sum_exp Scale_O Amax_S Amax_O""",
    ignores=f"{_HINTS} mma_core_mode implementation unfuse_fma",
    refuses=[_SCORE_CALLBACK, _RAGGED_POOL],
    remark=_REMARK,
)
def forward(op: Attention, node: Node, x: Values) -> Values:
    return sweep(Problem(op, node, x), tuple(op.outputs), forward_tile)


@kernel(
    attention.SdpaBackward,
    attention.SdpaFp8Backward,
    attention.SdpaMxfp8Backward,
    implements=f"""{_SHARED} dO dQ dK dV dBias DSINK_TOKEN Dropout_scale_inv Descale_O Descale_dO Descale_dP
        Scale_dQ Scale_dK Scale_dV Scale_dP Amax_dQ Amax_dK Amax_dV Amax_dP
        Q_T K_T dO_T dO_f16 Descale_Q_T Descale_K_T Descale_dO_T""",
    ignores=f"{_HINTS} is_deterministic_algorithm",
    refuses=[_SCORE_CALLBACK],
    remark=_REMARK,
)
def backward(op: Attention, node: Node, x: Values) -> Values:
    return sweep(Problem(op, node, x), tuple(op.outputs), backward_tile)


for _kind in WITH_SCORE_MOD.values():
    _plain = KERNELS[_kind.plain]
    KERNELS[_kind] = _plain._replace(
        refusals=(_LOST_CALLBACK, *(form for form in _plain.refusals if form is not _SCORE_CALLBACK)),
        handles=_plain.handles | {*ARGUMENTS, *ports.CAPTURES},
    )
