"""Attention, forward and backward. It works on some rows of one head of one sequence at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphjson._interpreter.block_scale import per_element
from graphjson._interpreter.kernels import Refusal, Values, amax, kernel, scalar, sum_to
from graphjson._ir import Node, Port, Role, connected, present, type_of
from graphjson._ops import attention
from graphjson._ops.attention import Attention, length_port, mx_block, page_tables, ports, token_axis
from graphjson._ops.attention.ports import DK, DO, DQ, DV, KEYS, MASK_TILE, QUERIES, RNG_DUMP, STATS, K, O, Q, V
from graphjson._runtime.rounding import Array, generator, store, widen
from graphjson._runtime.sides import sides_of

_SCORES_AT_ONCE = 2**21
_REMARK = "Dropout by probability draws from a stream that is not cuDNN's."
_SHARED = """Q K V O Stats Attn_scale attn_scale_value Bias alibi_mask SINK_TOKEN padding_mask SEQ_LEN_Q SEQ_LEN_KV
    left_bound right_bound diagonal_alignment dropout_probability Seed Offset Dropout_mask Dropout_scale RNG_DUMP
    Descale_Q Descale_K Descale_V Descale_S Scale_S"""
_HINTS = "max_total_seq_len_q max_total_seq_len_kv is_mxfp8 rescale_threshold"
_SCORE_CALLBACK = Refusal(
    "padding_mask",
    "lengths without padding_mask, the sign of a score callback that the document does not hold",
    lambda op, node: not op.padding_mask and connected(node, Role.LENGTHS),
)
_RAGGED_POOL = Refusal(
    "inputs", "a pool of pages that is ragged", lambda _, node: any(node[of].ragged_offset for of in page_tables(node))
)


@dataclass(frozen=True)
class _Tile:
    """Some query rows of one head of one sequence, against all of that sequence's keys."""

    sequence: int
    head: int
    rows: slice
    queries: int
    keys: int

    def within(self, array: Array) -> Array:
        """Returns the tile's view of an array that broadcasts to [batch, heads, queries, keys]."""
        batch, heads, queries, keys = array.shape
        plane: Array = array[self.sequence % batch, self.head % heads]
        return plane[self.rows if queries > 1 else slice(1), : self.keys if keys > 1 else 1]


class Problem:
    """An attention node and its operands."""

    def __init__(self, op: Attention, node: Node, x: Values) -> None:
        self.op, self.node, self.x, self.sizes = op, node, x, op.sizes(node)
        sides = zip((QUERIES, KEYS), sides_of(op, node), strict=True)
        self.lengths = {tokens: side.decode(x.get(length_port(node, tokens))) for tokens, side in sides}
        self.scale = scalar(x, ports.ATTN_SCALE) if op.attn_scale_value is None else op.attn_scale_value
        #: Whether each tensor has one scale factor. The ports of those factors are then required ones.
        self.is_scaled = op.is_fp8 and not op.is_mx

    def length(self, port: Port, sequence: int) -> int:
        return self.lengths[token_axis(port) or QUERIES][sequence]

    def descale(self, port: Port, sequence: int) -> Array | float:
        """Returns the factor from the stored values of one sequence to the true ones."""
        for scales, _ in connected(self.node, Role.BLOCK_SCALE):
            if scales.like == port:
                shape = (self.node[port].dim[1], self.length(port, sequence), self.node[port].dim[3])
                return per_element(self.x[scales][sequence], mx_block(self.node, scales)[1:], shape)
        return self.x[f"Descale_{port}"].item() if self.is_scaled and port.role is Role.DATA else 1.0

    def tokens(self, port: Port, sequence: int) -> Array:
        """Returns the true values of one sequence as [heads, length, width], however they are stored."""
        stored, length = self.x[port], self.length(port, sequence)
        if table := page_tables(self.node).get(port):
            page, place = np.divmod(np.arange(length), stored.shape[2])
            held = stored[self.x[table][sequence][0, page, 0], :, place].swapaxes(0, 1)
        else:
            held = stored[sequence][:, :length]
        return np.asarray(held * self.descale(port, sequence))

    def allocate(self, port: Port, fill: float = 0.0) -> Any:
        """Returns storage for a port's values, indexed by sequence first."""
        batch, heads, _, width = dim = self.node[port].dim
        if self.node[port].ragged_offset is None:
            return np.full(dim, fill)
        return [np.full((heads, self.length(port, sequence), width), fill) for sequence in range(batch)]

    def tiles(self, sequence: int) -> Iterator[_Tile]:
        queries, keys = self.lengths[QUERIES][sequence], self.lengths[KEYS][sequence]
        step = max(1, _SCORES_AT_ONCE // max(keys, 1))
        for head in range(self.sizes.heads):
            for first in range(0, queries, step):
                yield _Tile(sequence, head, slice(first, min(first + step, queries)), queries, keys)

    def shared(self, array: Array, tile: _Tile) -> Array:
        """Returns the head of keys or values that the tile's head reads."""
        return np.asarray(array[tile.head // (self.sizes.heads // len(array))])

    def scores(self, tile: _Tile, query: Array, key: Array) -> Array:
        """Returns the scaled and biased scores, with -inf where they are masked."""
        op, x = self.op, self.x
        row, column = np.arange(tile.rows.start, tile.rows.stop)[:, None], np.arange(tile.keys)
        scores: Array = query[tile.head, tile.rows] @ self.shared(key, tile).T * self.scale
        if ports.BIAS in x:
            scores += tile.within(x[ports.BIAS])
        if isinstance(op, attention.ForwardAttention | attention.SdpaBackward) and op.alibi_mask:
            scores += _alibi_slope(tile.head, self.sizes.heads) * (column - row)
        diagonal = row + (tile.keys - tile.queries if op.diagonal_alignment == "BOTTOM_RIGHT" else 0)
        # In floats, since a writer may spell "no bound" as the largest INT64.
        if op.right_bound is not None:
            scores[column > diagonal + float(op.right_bound)] = -math.inf
        if op.left_bound is not None:
            scores[column <= diagonal - float(op.left_bound)] = -math.inf
        if ports.BLOCK_MASK in x:
            bits = np.unpackbits(x[ports.BLOCK_MASK][tile.sequence, tile.head].astype(np.uint8), 1, bitorder="little")
            scores[bits[row // MASK_TILE, column // MASK_TILE] == 0] = -math.inf
        return scores

    def sink(self, tile: _Tile) -> float:
        return float(self.x[ports.SINK][0, tile.head, 0, 0]) if ports.SINK in self.x else -math.inf

    def dropout(self, tile: _Tile, results: Values) -> Array | float:
        """Returns the factors of the probabilities, and writes the mask to RNG_DUMP if the results have one."""
        x, probability = self.x, self.op.dropout_probability
        keep: Array | float = 1.0
        if ports.DROPOUT_MASK in x:
            keep = tile.within(x[ports.DROPOUT_MASK])
        elif probability and RNG_DUMP in x:
            keep = tile.within(x[RNG_DUMP]) > 0
        elif probability:
            stream = generator(x["Seed"].item(), x["Offset"].item(), tile.sequence, tile.head, tile.rows.start)
            keep = stream.random((tile.rows.stop - tile.rows.start, tile.keys)) >= probability
        if RNG_DUMP in results:
            tile.within(results[RNG_DUMP])[...] = keep
        return keep * scalar(x, ports.DROPOUT_SCALE) if ports.DROPOUT_MASK in x else keep / (1 - (probability or 0))

    def requantized(self, values: Array, name: str, like: Port) -> Array:
        """Scales an FP8 intermediate, rounds it to the type of the port `like`, and descales it."""
        if not self.is_scaled:
            return values
        rounded = widen(store(values * self.x[f"Scale_{name}"].item(), type_of(self.node[like])))
        return np.asarray(rounded * self.x[f"Descale_{name}"].item())

    def rescale(self, results: dict[str, Any]) -> None:
        """Records the largest magnitude of each FP8 data output, and then applies its scale."""
        for port in self.op.outputs.required if self.op.is_fp8 else ():
            results[f"Amax_{port}"] = max(map(amax, results[port]))
            for sequence in results[port] if self.is_scaled else ():
                sequence *= self.x[f"Scale_{port}"].item()


def _alibi_slope(head: int, heads: int) -> float:
    whole = 1 << (heads.bit_length() - 1)
    return math.exp2(-8 * (head + 1) / whole if head < whole else -4 * (2 * (head - whole) + 1) / whole)


def _exp_below(scores: Array | float, top: Array) -> Array:
    """Returns exp(scores - top), and 0 for a masked score even in a row where all are masked."""
    return np.asarray(np.exp(scores - np.where(top == -math.inf, 0, top)))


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
    problem = Problem(op, node, x)
    results = attend(problem)
    problem.rescale(results)
    return results


def attend(problem: Problem) -> dict[str, Any]:
    """Computes forward attention, unscaled. For a backward node, it gives the O and Stats that suit its inputs."""
    op, node = problem.op, problem.node
    fills = {O: 0.0, STATS: -math.inf, ports.MAX: -math.inf, ports.SUM_EXP: 0.0, RNG_DUMP: 0.0}
    results: dict[str, Any] = {port: problem.allocate(port, fill) for port, fill in fills.items() if port in node}
    log_base = math.log(2) if isinstance(op, attention.ForwardAttention) and op.stats_use_log2 else 1
    results["Amax_S"] = 0.0
    for sequence in range(problem.sizes.batch):
        query, key, value = (problem.tokens(port, sequence) for port in (Q, K, V))
        for tile in problem.tiles(sequence):
            scores, sink = problem.scores(tile, query, key), problem.sink(tile)
            top = scores.max(1, keepdims=True, initial=sink)
            weights = _exp_below(scores, top)
            total = weights.sum(1, keepdims=True) + _exp_below(sink, top)
            weights *= problem.dropout(tile, results)
            divisor = np.where(total == 0, 1, total)
            if problem.is_scaled:
                results["Amax_S"] = max(results["Amax_S"], amax(weights / divisor))
            # cuDNN divides last. Divided first, the weights of a long row would be too small for FP8.
            attended = problem.requantized(weights, "S", Q) @ problem.shared(value, tile) / divisor
            by_port = {O: attended, STATS: (top + np.log(total)) / log_base, ports.MAX: top, ports.SUM_EXP: total}
            for port in by_port.keys() & results.keys():
                results[port][sequence][tile.head, tile.rows] = by_port[port]
    return results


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
    """Follows FlashAttention: P is the softmax, D is rowsum(dO * O), and dS = P * (dO @ V^T - D)."""
    problem = Problem(op, node, x)
    results: dict[str, Any] = {port: problem.allocate(port) for port, _ in present(node, *op.outputs)}
    results["Amax_dP"] = 0.0
    for sequence in range(problem.sizes.batch):
        held = {port: problem.tokens(port, sequence) for port in op.inputs.required if token_axis(port)}
        # MXFP8 has a copy of an operand for each axis that it is summed along; the other kinds have the one.
        copies = (ports.Q_T, ports.K_T, ports.DO_T, ports.DO_F16)
        q_t, k_t, do_t, do_f16 = (held[port if op.is_mx else port.like or port] for port in copies)
        for tile in problem.tiles(sequence):
            rows = tile.head, tile.rows
            stats, dropout = held[STATS][rows], problem.dropout(tile, results)
            p = _exp_below(problem.scores(tile, held[Q], held[K]), stats)
            d = (do_f16[rows] * held[O][rows]).sum(1, keepdims=True)
            ds = p * (held[DO][rows] @ problem.shared(held[V], tile).T * dropout - d)
            if ports.DBIAS in results:
                place = tile.within(results[ports.DBIAS])
                place += sum_to(ds, place.shape)
            if ports.DSINK in results:
                results[ports.DSINK][0, tile.head] -= (_exp_below(problem.sink(tile), stats) * d).sum()
            ds *= problem.scale
            if problem.is_scaled:
                results["Amax_dP"] = max(results["Amax_dP"], amax(ds))
            ds, p = problem.requantized(ds, "dP", DO), problem.requantized(p * dropout, "S", Q)
            results[DQ][sequence][rows] = ds @ problem.shared(k_t, tile)
            problem.shared(results[DK][sequence], tile)[: tile.keys] += ds.T @ q_t[rows]
            problem.shared(results[DV][sequence], tile)[: tile.keys] += p.T @ do_t[rows]
    problem.rescale(results)
    return results
