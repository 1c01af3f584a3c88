"""Attention, forward and backward. It works on some rows of one head of one sequence at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphjson._interpreter.block_scale import per_element
from graphjson._interpreter.kernels import Refusal, Values, amax, kernel, scalar, sum_to
from graphjson._ir import Node, Role, connected, type_of
from graphjson._ops import attention
from graphjson._ops.attention import Attention, length_port, mx_block, page_tables, token_axis
from graphjson._ops.attention.ports import KEYS, MASK_TILE, QUERIES
from graphjson._runtime.rounding import Array, generator, store, widen
from graphjson._runtime.sides import sides_of

_SCORES_AT_ONCE = 2**21
_REMARK = "Dropout by probability draws from a stream that is not cuDNN's."
_SHARED = """Q K V O Stats Attn_scale attn_scale_value Bias alibi_mask SINK_TOKEN padding_mask SEQ_LEN_Q SEQ_LEN_KV
    left_bound right_bound diagonal_alignment dropout_probability Seed Offset Dropout_mask Dropout_scale RNG_DUMP
    Descale_Q Descale_K Descale_V Descale_S Scale_S"""
_HINTS = "max_total_seq_len_q max_total_seq_len_kv is_mxfp8 rescale_threshold"
_REFUSALS = (
    Refusal(
        "padding_mask",
        "lengths without padding_mask, the sign of a score callback that the document does not hold",
        lambda op, node: not op.padding_mask and connected(node, Role.LENGTHS),
    ),
)
_RAGGED_POOL = Refusal(
    "inputs",
    "a pool of pages that is ragged",
    lambda _, node: any(node[pool].ragged_offset for pool in page_tables(node)),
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
        """A view of the tile in an array that broadcasts to [batch, heads, queries, keys]."""
        batch, heads, queries, keys = array.shape
        plane: Array = array[self.sequence % batch, self.head % heads]
        return plane[self.rows if queries > 1 else slice(1), : self.keys if keys > 1 else 1]


class Problem:
    """An attention node and its operands."""

    def __init__(self, op: Attention, node: Node, x: Values) -> None:
        self.op, self.node, self.x, self.sizes = op, node, x, op.sizes(node)
        self.query_lengths, self.key_lengths = (
            side.decode(x.get(length_port(node, tokens)))
            for tokens, side in zip((QUERIES, KEYS), sides_of(op, node), strict=True)
        )
        self.token_axes = {port.name: axis for port, _ in connected(node) if (axis := token_axis(port))}
        self.scale = scalar(x, "Attn_scale") if op.attn_scale_value is None else op.attn_scale_value

    def length(self, port: str, sequence: int) -> int:
        return (self.key_lengths if self.token_axes[port] is KEYS else self.query_lengths)[sequence]

    def descale(self, port: str, sequence: int) -> Array | float:
        """What the stored values of one sequence are multiplied by."""
        name = f"Descale_{port}"
        if name not in self.x or self.node[name].data_type != "FP8_E8M0":
            return scalar(self.x, name)
        _, heads, _, width = self.node[port].dim
        shape = (heads, self.length(port, sequence), width)
        return per_element(self.x[name][sequence], mx_block(self.node, name)[1:], shape)

    def tokens(self, port: str, sequence: int) -> Array:
        """The true values of one sequence, [heads, length, width], wherever and however they are stored."""
        stored, length = self.x[port], self.length(port, sequence)
        if f"Page_table_{port}" in self.x:
            page, place = np.divmod(np.arange(length), stored.shape[2])
            held = stored[self.x[f"Page_table_{port}"][sequence][0, page, 0], :, place].swapaxes(0, 1)
        else:
            held = stored[sequence][:, :length]
        return np.asarray(held * self.descale(port, sequence))

    def blank(self, port: str, fill: float = 0.0) -> Any:
        """Room for a port's values, indexed by sequence first."""
        batch, heads, _, width = dim = self.node[port].dim
        if self.node[port].ragged_offset is None:
            return np.full(dim, fill)
        return [np.full((heads, self.length(port, sequence), width), fill) for sequence in range(batch)]

    def tiles(self, sequence: int) -> Iterator[_Tile]:
        queries, keys = self.query_lengths[sequence], self.key_lengths[sequence]
        step = max(1, _SCORES_AT_ONCE // max(keys, 1))
        for head in range(self.sizes.heads):
            for first in range(0, queries, step):
                yield _Tile(sequence, head, slice(first, min(first + step, queries)), queries, keys)

    def shared(self, array: Array, tile: _Tile) -> Array:
        """The head of keys or values that the tile's head reads."""
        head: Array = array[tile.head // (self.sizes.heads // len(array))]
        return head

    def scores(self, tile: _Tile, query: Array, key: Array) -> Array:
        """The scaled and biased scores, with -inf where they are masked."""
        op, x = self.op, self.x
        row, column = np.arange(tile.rows.start, tile.rows.stop)[:, None], np.arange(tile.keys)
        scores: Array = query[tile.head, tile.rows] @ self.shared(key, tile).T * self.scale
        if "Bias" in x:
            scores += tile.within(x["Bias"])
        if getattr(op, "alibi_mask", False):
            scores += _alibi_slope(tile.head, self.sizes.heads) * (column - row)
        diagonal = row + (tile.keys - tile.queries if op.diagonal_alignment == "BOTTOM_RIGHT" else 0)
        # In floats, since a writer may spell "no bound" as the largest INT64.
        if op.right_bound is not None:
            scores[column > diagonal + float(op.right_bound)] = -math.inf
        if op.left_bound is not None:
            scores[column <= diagonal - float(op.left_bound)] = -math.inf
        if "Block_mask" in x:
            bits = np.unpackbits(x["Block_mask"][tile.sequence, tile.head].astype(np.uint8), 1, bitorder="little")
            scores[bits[row // MASK_TILE, column // MASK_TILE] == 0] = -math.inf
        return scores

    def sink(self, tile: _Tile) -> float:
        logit: float = self.x["SINK_TOKEN"][0, tile.head, 0, 0] if "SINK_TOKEN" in self.x else -math.inf
        return logit

    def dropout(self, tile: _Tile, results: Values) -> Array | float:
        """What the probabilities are multiplied by. The mask goes into RNG_DUMP, if that is among the results."""
        x, probability = self.x, self.op.dropout_probability
        keep: Array | float = 1.0
        if "Dropout_mask" in x:
            keep = tile.within(x["Dropout_mask"])
        elif probability and "RNG_DUMP" in x:
            keep = tile.within(x["RNG_DUMP"]) > 0
        elif probability:
            stream = generator(scalar(x, "Seed"), scalar(x, "Offset"), tile.sequence, tile.head, tile.rows.start)
            keep = stream.random((tile.rows.stop - tile.rows.start, tile.keys)) >= probability
        if "RNG_DUMP" in results:
            tile.within(results["RNG_DUMP"])[...] = keep
        if "Dropout_mask" in x:
            return keep * scalar(x, "Dropout_scale")
        return keep / (1 - (probability or 0))

    def requantized(self, values: Array, name: str, like: str) -> Array:
        """FP8: an intermediate after it is scaled, rounded to the type of the port `like`, and descaled."""
        if f"Scale_{name}" not in self.x:
            return values
        rounded = widen(store(values * scalar(self.x, f"Scale_{name}"), type_of(self.node[like])))
        return rounded * scalar(self.x, f"Descale_{name}")

    def rescale(self, results: dict[str, Any], port: str) -> None:
        """Note a result's largest magnitude, and then apply its scale."""
        results[f"Amax_{port}"] = max(map(amax, results[port]))
        for sequence in results[port]:
            sequence *= scalar(self.x, f"Scale_{port}")


def _alibi_slope(head: int, heads: int) -> float:
    whole = 1 << (heads.bit_length() - 1)
    return math.exp2(-8 * (head + 1) / whole if head < whole else -4 * (2 * (head - whole) + 1) / whole)


def _exp_below(scores: Array | float, top: Array) -> Array:
    """exp(scores - top), and 0 for a masked score even in a row where all are."""
    return np.asarray(np.exp(scores - np.where(top == -math.inf, 0, top)))


@kernel(
    attention.Sdpa,
    attention.SdpaFp8,
    attention.SdpaMxfp8,
    implements=f"""{_SHARED} CU_SEQ_LEN_Q CU_SEQ_LEN_KV Page_table_K Page_table_V max_seq_len_kv Block_mask
        generate_stats stats_use_log2 Max Sum_exp Scale_O Amax_S Amax_O""",
    ignores=f"{_HINTS} mma_core_mode implementation unfuse_fma",
    refuses=[*_REFUSALS, _RAGGED_POOL],
    remark=_REMARK,
)
def forward(op: Attention, node: Node, x: Values) -> Values:
    """Also gives a backward node the O and Stats that its other inputs call for."""
    problem = Problem(op, node, x)
    fills = {"O": 0.0, "Stats": -math.inf, "Max": -math.inf, "Sum_exp": 0.0, "RNG_DUMP": 0.0}
    results = {port: problem.blank(port, fill) for port, fill in fills.items() if port in node}
    log_base = math.log(2) if getattr(op, "stats_use_log2", False) else 1
    results["Amax_S"] = 0.0
    for sequence in range(problem.sizes.batch):
        query, key, value = (problem.tokens(port, sequence) for port in "QKV")
        for tile in problem.tiles(sequence):
            scores, sink = problem.scores(tile, query, key), problem.sink(tile)
            top = scores.max(1, keepdims=True, initial=sink)
            weights = _exp_below(scores, top)
            total = weights.sum(1, keepdims=True) + _exp_below(sink, top)
            weights *= problem.dropout(tile, results)
            divisor = np.where(total == 0, 1, total)
            if "Amax_S" in node:
                results["Amax_S"] = max(results["Amax_S"], amax(weights / divisor))
            # cuDNN divides last. Divided first, the weights of a long row would be too small for FP8.
            attended = problem.requantized(weights, "S", "Q") @ problem.shared(value, tile) / divisor
            by_port = {"O": attended, "Stats": (top + np.log(total)) / log_base, "Max": top, "Sum_exp": total}
            for port in by_port.keys() & results.keys():
                results[port][sequence][tile.head, tile.rows] = by_port[port]
    problem.rescale(results, "O")
    return results


@kernel(
    attention.SdpaBackward,
    attention.SdpaFp8Backward,
    attention.SdpaMxfp8Backward,
    implements=f"""{_SHARED} dO dQ dK dV dBias DSINK_TOKEN Dropout_scale_inv Descale_O Descale_dO Descale_dP
        Scale_dQ Scale_dK Scale_dV Scale_dP Amax_dQ Amax_dK Amax_dV Amax_dP
        Q_T K_T dO_T dO_f16 Descale_Q_T Descale_K_T Descale_dO_T""",
    ignores=f"{_HINTS} is_deterministic_algorithm",
    refuses=_REFUSALS,
    remark=_REMARK,
)
def backward(op: Attention, node: Node, x: Values) -> Values:
    problem = Problem(op, node, x)
    results = {port: problem.blank(port) for port in node.outputs if not port.startswith("Amax")}
    results["Amax_dP"] = 0.0
    for sequence in range(problem.sizes.batch):
        held = {port: problem.tokens(port, sequence) for port in problem.token_axes if port in x}
        # MXFP8 has a copy of an operand for each axis that it is summed along; the other kinds have the one.
        held |= {port: held[port.split("_")[0]] for port in ("Q_T", "K_T", "dO_T", "dO_f16") if port not in held}
        for tile in problem.tiles(sequence):
            rows = tile.head, tile.rows
            stats, dropout = held["Stats"][rows], problem.dropout(tile, results)
            weights = _exp_below(problem.scores(tile, held["Q"], held["K"]), stats)
            agreement = (held["dO_f16"][rows] * held["O"][rows]).sum(1, keepdims=True)
            by_score = weights * (held["dO"][rows] @ problem.shared(held["V"], tile).T * dropout - agreement)
            if "dBias" in results:
                place = tile.within(results["dBias"])
                place += sum_to(by_score, place.shape)
            if "DSINK_TOKEN" in results:
                results["DSINK_TOKEN"][0, tile.head] -= (_exp_below(problem.sink(tile), stats) * agreement).sum()
            by_score *= problem.scale
            if "Amax_dP" in node:
                results["Amax_dP"] = max(results["Amax_dP"], amax(by_score))
            by_score = problem.requantized(by_score, "dP", "dO")
            weights = problem.requantized(weights * dropout, "S", "Q")
            results["dQ"][sequence][rows] = by_score @ problem.shared(held["K_T"], tile)
            problem.shared(results["dK"][sequence], tile)[: tile.keys] += by_score.T @ held["Q_T"][rows]
            problem.shared(results["dV"][sequence], tile)[: tile.keys] += weights.T @ held["dO_T"][rows]
    for port in ("dQ", "dK", "dV"):
        problem.rescale(results, port)
    return results
