"""Tries the usual confusions on a few rows of a wrong output, and names the one under which they match."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, permutations
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from graphjson._arrays.ragged import token_stride
from graphjson._arrays.rounding import Array, Arrays, compact, widen
from graphjson._compare.output import Output, any_in_row, spread_over
from graphjson._compare.power import underflow
from graphjson._compare.verdict import Comparison
from graphjson._inputs.implausible import marking_value
from graphjson._ir import Graph, Node, Port, Uses, title
from graphjson._ir.graph import NO_BACKEND
from graphjson._ops.attention import attention_of, token_axis
from graphjson._ops.attention.ports import BIAS, KEYS, QUERIES, RNG_DUMP, STATS, K, O, V
from graphjson._ops.attention.score_mod import may_hide_callback
from graphjson._reference.attention import backward_tile, forward_tile
from graphjson._reference.calls import operands
from graphjson._reference.executor import evaluate, evaluate_rows
from graphjson._reference.kernels import Values
from graphjson._reference.tiles import Problem, Tile

_WRONG_ROWS, _RIGHT_ROWS = 8, 4
#: A Bias below this is meant as a mask.
_MASKED = -5000
_ORDERS: dict[tuple[int, ...], str] = {(0, 1, 2): "head-major", (0, 2, 1): "token-major"}


class _Row(NamedTuple):
    piece: int
    at: tuple[int, ...]
    got: Array
    expected: Array
    is_wrong: bool

    @property
    def place(self) -> tuple[int, int, int]:
        """The sequence, head and token."""
        return self.piece + self.at[0], self.at[1], self.at[2]


#: Words for a confusion, and a function that gives a row's two sides under it.
_Guess = tuple[str, Callable[[_Row], tuple[Array, Array]]]


def hint_for(graph: Graph, output: Output, reused: Arrays) -> str | None:
    """Returns words such as "it would match with a scale of 1", if any confusion fits."""
    node, port = output.root or (None, None)
    if not (node and port and (node.op.is_attention or node.op.is_convolution)):
        return None
    rows = _rows(output)
    if not any(row.is_wrong and row.got.any() for row in rows):
        return None
    guesses: Iterable[_Guess] = ()
    if node.op.is_convolution:
        guesses = _of_convolution(graph, output, node, rows)
    elif token_axis(port) is QUERIES and output.is_direct:
        guesses = _of_attention(graph, output, node, port, reused)
    with np.errstate(all="ignore"):
        for words, sides in guesses:
            if all(_fits(output, row, *sides(row)) for row in rows):
                return f"it would match {words}"
    return underflow(output)


def on_hidden_callbacks(graph: Graph, comparisons: list[Comparison]) -> list[str]:
    """Returns a remark if a callback, of which cudnn-frontend's documents hold no trace, could explain a mismatch."""
    unexplained = [found.tensor for found in comparisons if found.regions and not found.hint]
    if not unexplained or graph._envelope.cudnn_backend_version == NO_BACKEND:
        return []
    sources, _ = Uses(graph.nodes).backward_slice(unexplained)
    suspects = (node for node in graph.nodes if node in sources and may_hide_callback(node))
    return [
        f"if {title(node)} had a score_mod callback, cudnn-frontend's document has lost it, which could explain this; "
        "`graphjson capture` and `graphjson.from_pygraph` keep callbacks"
        for node in islice((node for node in suspects if not attention_of(node).padding_mask), 1)
    ]


def _rows(output: Output) -> list[_Row]:
    """Returns a few wrong rows, and then a few right ones, which a confusion must leave right."""
    rows = []
    for is_wrong, most in ((True, _WRONG_ROWS), (False, _RIGHT_ROWS)):
        marked = [
            any_in_row(s.matters() & np.isfinite(s.error) & (s.ratio <= 1e30)) & (failing == is_wrong)
            for s, failing in zip(output.scores, output.failing(), strict=True)
        ]
        for piece, (scores, chosen) in enumerate(zip(output.scores, spread_over(marked, most), strict=True)):
            for index in map(tuple, np.argwhere(chosen).tolist()):
                rows.append(_Row(piece, index, widen(scores.got[index]), widen(scores.expected[index]), is_wrong))
    return [row for row in rows if np.isfinite(row.expected).all()]


def _fits(output: Output, row: _Row, got: Array, expected: Array) -> bool:
    if got.shape != expected.shape:
        return False
    before, after = np.linalg.norm(row.got - row.expected), np.linalg.norm(got - expected)
    near = 3 * output.limit.share * (1 if output.limit.is_logarithm else np.linalg.norm(expected))
    return bool(after <= min(max(near, before / 20), before / 3) if row.is_wrong else after <= max(near, 2 * before))


def _of_convolution(graph: Graph, output: Output, node: Node, rows: list[_Row]) -> Iterator[_Guess]:
    mode = "CONVOLUTION" if vars(node.op)["math_mode"] == "CROSS_CORRELATION" else "CROSS_CORRELATION"
    flipped = Node(node.op.model_copy(update={"math_mode": mode}), node.inputs, node.outputs)
    other = Graph([flipped if each is node else each for each in graph.nodes], graph.context)
    chosen = np.zeros(output.scores[0].ratio.shape[:-1], bool)
    for row in rows:
        chosen[row.at] = True
    (values,) = output.pieces(
        evaluate_rows(other, output.known, {output.tensor: output.mask([chosen])}).values[output.tensor]
    )
    yield f"with the filter flipped, as math_mode {mode} has it", lambda row: (row.got, widen(values[row.at]))


@dataclass(frozen=True)
class _Change:
    words: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    bias: Array | None = None
    interleaves_heads: bool = False
    #: The callbacks that the kernel left out.
    skips: tuple[str, ...] = ()


class _Changed(Problem):
    """An attention node as a confused kernel reads it. With `redo`, its forward pass was confused too."""

    def __init__(self, original: Problem, *changes: _Change, redo: bool) -> None:
        attributes = {name: value for change in changes for name, value in change.attributes.items()}
        bias = next((change.bias for change in changes if change.bias is not None), None)
        x = original.x if bias is None else {**original.x, BIAS: bias}
        super().__init__(original.op.model_copy(update=attributes), original.node, x)
        self._skips = {key for change in changes for key in change.skips}
        self.callbacks = None if "score_mod" in self._skips else self.callbacks
        self._heads, self._redo = original._heads, redo
        self._own.latest = original._own.latest
        self._interleaves = any(change.interleaves_heads for change in changes)

    def head_of(self, port: Port, head: int) -> int:
        return head % self.node[port].dim[1] if self._interleaves else super().head_of(port, head)

    def through_bprop(self, tile: Tile, gradient: Array) -> Array:
        return gradient if self._skips else super().through_bprop(tile, gradient)

    def read(self, port: Port, tile: Tile) -> Array:
        if self._redo and port in (O, STATS):
            scratch, self._own.scratch = self._own.scratch, {}  # the backward pass still needs its scores
            result, self._own.scratch = forward_tile(self, tile)[port], scratch
            return np.asarray(result)
        return super().read(port, tile)

    def sides(self, port: Port, row: _Row) -> tuple[Array, Array]:
        sequence, head, token = row.place
        keys = slice(0, self.lengths[KEYS][sequence])
        tile = Tile(sequence, head, slice(token, token + 1), keys, for_keys=False, is_careful=True)
        shares = (backward_tile if self.op.is_backward else forward_tile)(self, tile)
        factor = self.x[f"Scale_{port}"].item() if f"Scale_{port}" in self.x else 1
        return row.got, shares[port][0] * factor


def _of_attention(graph: Graph, output: Output, node: Node, port: Port, reused: Arrays) -> Iterator[_Guess]:
    yield from _layouts(output)
    x: Values = operands(node, output.known | evaluate(graph, output.known, node.inputs.values(), reused))
    problem = Problem(
        attention_of(node), node, {**x, RNG_DUMP: reused[node[RNG_DUMP]]} if node.outputs.get(RNG_DUMP) in reused else x
    )
    scales, others = list(_scales(problem)), list(_masks_and_heads(problem, port))
    singles = [(change,) for change in scales + others]
    for changes in (*singles, *((scale, other) for scale in scales for other in others)):
        for redo in (False, True) if node.op.is_backward else (False,):
            words = ", and ".join(change.words for change in changes)
            yield words, partial(_Changed(problem, *changes, redo=redo).sides, port)


def _scales(problem: Problem) -> Iterator[_Change]:
    width = problem.sizes.key_width
    for words, scale in ((f"1/sqrt({width})", 1 / sqrt(width)), ("1", 1.0)):
        if abs(scale - problem.scale) > 1e-4 * scale:
            yield _Change(f"with a scale of {words}, not {problem.scale:.4g}", {"attn_scale_value": scale})


def _masks_and_heads(problem: Problem, port: Port) -> Iterator[_Change]:
    op, node = problem.op, problem.node
    if problem.callbacks:
        yield _Change("with no softcap or score_mod", skips=("score_mod",))
        if problem.callbacks.has("score_mod_bprop"):
            yield _Change("if the gradient did not pass through the softcap or score_mod", skips=("score_mod_bprop",))
    if op.left_bound is not None or op.right_bound is not None:
        other = "TOP_LEFT" if op.diagonal_alignment == "BOTTOM_RIGHT" else "BOTTOM_RIGHT"
        yield _Change(f"with diagonal_alignment {other}", {"diagonal_alignment": other})
    for name, bound in (("left_bound", op.left_bound), ("right_bound", op.right_bound)):
        for wider, words in ((1, "one key more"), (-1, "one key fewer")) if bound is not None else ():
            yield _Change(f"with {name} {(bound or 0) + wider}, which is {words}", {name: (bound or 0) + wider})
    if op.right_bound is None:
        yield _Change("with a causal mask", {"right_bound": 0})
    else:
        yield _Change("with no causal mask", {"right_bound": None})
    if shared := [node[each].dim[1] for each in (K, V) if 1 < node[each].dim[1] < problem.sizes.heads]:
        words = (
            f"if head h used the keys and values of head h % {shared[0]}, not h // {problem.sizes.heads // shared[0]}"
        )
        yield _Change(words, interleaves_heads=True)
    if port == STATS and not op.is_backward:
        yield _Change(f"in base {'e' if op.has_log2_stats() else 2}", {"stats_use_log2": not op.has_log2_stats()})
    if BIAS in problem.x:
        yield from _biases(problem.x[BIAS])


def _biases(bias: Array) -> Iterator[_Change]:
    def change(words: str, marked: Array, *values: float) -> _Change:
        return _Change(words, bias=np.broadcast_to(np.where(marked, *map(np.float16, values)), bias.shape))

    if marking_value(bias) == 1:
        for masked in (0, 1):
            yield change(f"if Bias were a mask, with {masked} for -inf", compact(bias) == masked, -np.inf, 0)
    elif (is_masked := compact(bias).astype(np.float32) < _MASKED).any():
        for seen in (1, 0):
            words = f"if the mask in Bias were added as a boolean one: {seen} where a key is seen, and else {1 - seen}"
            yield change(words, is_masked, 1 - seen, seen)


def _layouts(output: Output) -> Iterator[_Guess]:
    """Reads the output's memory with its sequences, heads and tokens in another order."""
    batch, heads, length, width = output.dim

    def read(memory: Array, number: Callable[[int, int, int], int], row: _Row) -> tuple[Array, Array]:
        start = number(*row.place) * width
        return widen(memory.flat[start : start + width]), row.expected

    def dense(order: tuple[int, ...], *place: int) -> int:
        return int(np.ravel_multi_index([place[axis] for axis in order], [output.dim[axis] for axis in order]))

    if output.places or output.tokens:
        total, step = output.got.size // (heads * width), token_stride(output.tensor)
        starts = (
            [at // step for at in output.places.starts] if output.places else [t.start for t in output.tokens or ()]
        )
        for words, number in (
            ("token-major, as [tokens, heads]", lambda n, head, token: (starts[n] + token) * heads + head),
            ("head-major, as [heads, tokens]", lambda n, head, token: head * total + starts[n] + token),
            (f"padded, as [{batch}, {heads}, {length}]", partial(dense, (0, 1, 2))),
        ):
            yield f"if it were read {words}", partial(read, output.got, number)
        return
    declared = sorted(range(3), key=lambda axis: -output.tensor.stride[axis])
    for memory in (output.got.transpose(*declared, 3), output.got):
        for order in permutations(range(3)):
            axes = ", ".join(("batch", "heads", "tokens")[axis] for axis in order)
            words = ", ".join(filter(None, [_ORDERS.get(order), f"as [{axes}]"]))
            yield f"if it were read {words}", partial(read, memory, partial(dense, order))
