"""Cuts attention into tiles of scores.

Only the heads in use are held in float64. A tile leaves out the keys that the band masks for all of its queries.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import RLock, local
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from graphjson._arrays.loops import in_threads
from graphjson._arrays.rounding import Array, generator, numpy_type, store, widen
from graphjson._arrays.sides import band, sides_of
from graphjson._ir import DataType, Dims, Node, Port, Role, connected, type_of
from graphjson._ops.attention import Attention, length_port, mx_block, page_tables, ports, token_axis
from graphjson._ops.attention.ports import KEYS, MASK_TILE, QUERIES, RNG_DUMP, K, Q
from graphjson._reference.block_scale import per_element
from graphjson._reference.kernels import ROWS, Values, scalar
from graphjson._reference.score_mod import Callbacks

R = TypeVar("R")

_SCORES_AT_ONCE = 2**21
_FEWEST_ROWS, _MOST_ROWS, _MOST_CHOSEN = 128, 512, 64
#: A run of tokens, or chosen ones in ascending order.
Tokens = slice | Array


@dataclass(frozen=True)
class Tile:
    """Some queries and some keys of one head of one sequence."""

    sequence: int
    head: int
    rows: Tokens
    keys: Tokens
    #: Whether the tile counts towards the outputs that have a row for each query, and for each key.
    for_queries: bool = True
    for_keys: bool = True
    #: Whether to take the slow path, on which NaN and infinity stay out of masked scores.
    is_careful: bool = False

    def within(self, array: Array) -> Array:
        """Returns the tile's place in an array that broadcasts to [batch, heads, queries, keys]."""
        batch, heads, queries, keys = array.shape
        plane: Array = array[self.sequence % batch, self.head % heads]
        return plane[self.rows if queries > 1 else slice(1), self.keys if keys > 1 else slice(1)]

    def indices(self) -> tuple[Array, Array]:
        """Returns a column of the queries' indices, and a row of the keys'."""
        return _indices(self.rows)[:, None], _indices(self.keys)


def _indices(tokens: Tokens) -> Array:
    return np.arange(tokens.start, tokens.stop) if isinstance(tokens, slice) else tokens


def _count(tokens: Tokens) -> int:
    return int(tokens.stop - tokens.start) if isinstance(tokens, slice) else len(tokens)


class _OwnToThread(local):
    def __init__(self) -> None:
        self.scratch: dict[str, Array] = {}
        self.latest: dict[str, Array] = {}


class Problem:
    """An attention node and its operands, as they are stored. Several threads may work on its tiles."""

    def __init__(self, op: Attention, node: Node, x: Values, dtype: type = np.float64) -> None:
        self.op, self.node, self.x, self.sizes, self._dtype = op, node, x, op.sizes(node), dtype
        sides = zip((QUERIES, KEYS), sides_of(op, node), strict=True)
        self.lengths = {tokens: side.decode(x.get(length_port(node, tokens))) for tokens, side in sides}
        self.scale = scalar(x, ports.ATTN_SCALE) if op.attn_scale_value is None else float(op.attn_scale_value)
        #: Whether each tensor has one scale factor. The ports of those factors are then required ones.
        self.is_scaled = op.is_fp8 and not op.is_mx
        self._heads, self._lock = WeakValueDictionary[tuple[str, int, int], Array](), RLock()
        self._own = _OwnToThread()
        self.callbacks = Callbacks(node, x) if op.has_score_mod else None

    def length(self, port: Port, sequence: int) -> int:
        return self.lengths[token_axis(port) or QUERIES][sequence]

    def head_of(self, port: Port, head: int) -> int:
        """Returns the port's head that a head of Q uses."""
        return head // (self.sizes.heads // self.node[port].dim[1])

    def descale(self, port: Port, sequence: int, head: int) -> Array | float:
        """Returns the factor from the stored values of one of the port's heads to the true ones."""
        for scales, _ in connected(self.node, Role.BLOCK_SCALE) if self.op.is_mx else ():
            if scales.like == port:
                shape = (self.length(port, sequence), self.node[port].dim[3])
                return per_element(widen(self.x[scales][sequence][head]), mx_block(self.node, scales)[2:], shape)
        return self.x[f"Descale_{port}"].item() if self.is_scaled and port.role is Role.DATA else 1.0

    def shared(self, name: str, sequence: int, head: int, make: Callable[[], Array]) -> Array:
        """Makes an array for a head once, and keeps it while it is any thread's latest of that name."""
        key = name, sequence, head
        if (array := self._heads.get(key)) is None:  # a thread that has its head need not wait for the next one
            with self._lock:
                if (array := self._heads.get(key)) is None:
                    array = self._heads[key] = make()
        self._own.latest[name] = array
        return array

    def head(self, port: Port, sequence: int, head: int) -> Array:
        """Returns the true values of one of the port's heads as [length, width], however they are stored."""

        def gather() -> Array:
            stored, length = self.x[port], self.length(port, sequence)
            if table := page_tables(self.node).get(port):
                page, place = np.divmod(np.arange(length), stored.shape[2])
                held = stored[self.x[table][sequence][0, page, 0], head, place]
            else:
                held = stored[sequence][head, :length]
            if self.op.is_fp8:
                return widen(held) * self.descale(port, sequence, head)
            return np.ascontiguousarray(held, self._dtype)

        return self.shared(port, sequence, head, gather)

    def read(self, port: Port, tile: Tile) -> Array:
        """Returns the tile's rows of an operand. Only MXFP8 has copies of operands; the other kinds have the one."""
        if port.role is Role.COPY and not self.op.is_mx:
            port = port.like or port
        values = self.head(port, tile.sequence, self.head_of(port, tile.head))
        return values[tile.keys if token_axis(port) is KEYS else tile.rows]

    def allocate(self, port: Port, data_type: DataType, fill: float = 0.0) -> Any:
        """Returns storage for a port's values, indexed by sequence first."""
        batch, heads, _, width = dim = self.node[port].dim
        is_ragged, dtype = self.node[port].ragged_offset, numpy_type(data_type)
        shapes = [(heads, self.length(port, sequence), width) for sequence in range(batch)] if is_ragged else [dim]
        arrays = [np.full(shape, store(fill, data_type)) if fill else np.zeros(shape, dtype) for shape in shapes]
        return arrays if is_ragged else arrays[0]

    def scratch(self, name: str, shape: Dims) -> Array:
        """Returns memory that every tile uses again, since fresh pages would cost as much as the softmax."""
        arrays, size = self._own.scratch, math.prod(shape)
        if name not in arrays or arrays[name].size < size:
            arrays[name] = np.empty(2 * size, self._dtype)
        return arrays[name][:size].reshape(shape)

    def band(self, sequence: int) -> tuple[int, int]:
        return band(self.op, self.lengths[QUERIES][sequence], self.lengths[KEYS][sequence])

    def map_tiles(self, work: Callable[[Tile], R], label: str) -> Iterator[tuple[Tile, R]]:
        """Yields every tile in order, with the result for it, which must not lie in scratch memory."""
        tiles = [tile for place in np.ndindex(self.sizes[:2]) for tile in self.tiles(*place)]
        elements = sum((_count(tile.rows) + self.sizes.key_width) * _count(tile.keys) for tile in tiles)
        return in_threads(lambda tile: (tile, work(tile)), tiles, elements // max(len(tiles), 1), label, "tile")

    def tiles(self, sequence: int, head: int) -> Iterator[Tile]:
        queries, keys = self.lengths[QUERIES][sequence], self.lengths[KEYS][sequence]
        # The random mask covers every score, and is generated in blocks of whole rows.
        is_random = self.op.dropout_probability or RNG_DUMP in self.node
        first, last = (-queries, keys) if is_random else self.band(sequence)

        def reach(start: int, stop: int, length: int) -> slice:
            return slice(start := min(max(start, 0), length), min(max(stop, start), length))

        if ROWS not in self.x:
            # Tall tiles suit BLAS, but hold more masked scores at the edges of the band.
            tall = (
                _MOST_ROWS if first <= -queries and last >= keys else max(_FEWEST_ROWS, min(last - first, keys) // 16)
            )
            step = max(1, min(_SCORES_AT_ONCE // max(keys, 1), queries if is_random else tall))
            for start in range(0, queries, step):
                stop = min(start + step, queries)
                yield Tile(sequence, head, slice(start, stop), reach(start + first, stop + last, keys))
            return
        for rows in self._chosen(QUERIES, sequence, head):
            yield Tile(sequence, head, rows, reach(rows[0] + first, rows[-1] + last + 1, keys), for_keys=False)
        for some in self._chosen(KEYS, sequence, head):
            yield Tile(sequence, head, reach(some[0] - last, some[-1] - first + 1, queries), some, for_queries=False)

    def _chosen(self, tokens: object, sequence: int, head: int) -> list[Array]:
        """Returns the queries or the keys that are asked for, a few at a time."""
        wanted = (
            np.flatnonzero(mask[sequence][self.head_of(port, head), : self.length(port, sequence)])
            for port, mask in self.x[ROWS].items()
            if token_axis(port) is tokens
        )
        chosen = np.unique(np.concatenate([np.zeros(0, int), *wanted]))
        return [chosen[start : start + _MOST_CHOSEN] for start in range(0, len(chosen), _MOST_CHOSEN)]

    def products(self, tile: Tile, scratch: str) -> Array:
        """Returns the scaled scores, before anything else is done to them."""
        query, key = self.read(Q, tile), self.read(K, tile)
        query, key = (query * self.scale, key) if len(query) < len(key) else (query, key * self.scale)
        return np.matmul(query, key.T, out=self.scratch(scratch, (len(query), len(key))))

    def through_bprop(self, tile: Tile, gradient: Array) -> Array:
        """Returns the gradient of the scaled scores, from that of the callback's result."""
        if not (self.callbacks and self.callbacks.has("score_mod_bprop")):
            return gradient
        result = self.scratch("gradient", gradient.shape)
        result[...] = gradient
        arguments = {"score_mod": self.products(tile, "products"), "score_mod_bprop": result}
        self.callbacks.apply("score_mod_bprop", tile, arguments)
        return result

    def scores(self, tile: Tile) -> Array:
        """Returns the scaled, modified and biased scores, with -inf where they are masked."""
        op, x, (row, column) = self.op, self.x, tile.indices()
        scores = self.products(tile, "S")
        if self.callbacks:
            self.callbacks.apply("score_mod", tile, {"score_mod": scores})
        if ports.BIAS in x:
            scores += (bias := widen(tile.within(x[ports.BIAS])))
            if tile.is_careful:
                np.copyto(scores, -math.inf, where=bias == -math.inf)
        if op.has_alibi():
            scores += _alibi_slope(tile.head, self.sizes.heads) * (column - row)
        if scores.size:
            first, last = self.band(tile.sequence)
            # Every row sees the keys from `left` to `right`.
            left, right = np.searchsorted(column, [row[-1, 0] + first, row[0, 0] + last + 1])
            np.copyto(scores[:, :left], -math.inf, where=column[:left] < row + first)
            np.copyto(scores[:, right:], -math.inf, where=column[right:] > row + last)
        if ports.BLOCK_MASK in x:
            bits = np.unpackbits(x[ports.BLOCK_MASK][tile.sequence, tile.head], 1, bitorder="little")
            scores[bits[row // MASK_TILE, column // MASK_TILE] == 0] = -math.inf
        return scores

    def sink(self, tile: Tile) -> float:
        return float(self.x[ports.SINK][0, tile.head, 0, 0]) if ports.SINK in self.x else -math.inf

    def dropout(self, tile: Tile) -> tuple[Array | None, float]:
        """Returns the mask of the probabilities that survive dropout, if there is any, and their factor."""
        x, probability = self.x, self.op.dropout_probability
        if ports.DROPOUT_MASK in x:
            return widen(tile.within(x[ports.DROPOUT_MASK])), scalar(x, ports.DROPOUT_SCALE)
        if not probability:
            return None, 1
        if RNG_DUMP in x:
            return tile.within(x[RNG_DUMP]) > 0, 1 / (1 - probability)
        rows = _indices(tile.rows)
        stream = generator(x["Seed"].item(), x["Offset"].item(), tile.sequence, tile.head, *rows[:1])
        return stream.random((len(rows), _count(tile.keys))) >= probability, 1 / (1 - probability)

    def requantized(self, values: Array, name: str, like: Port) -> Array:
        """Scales an FP8 intermediate, rounds it to the type of the port `like`, and descales it."""
        if not self.is_scaled:
            return values
        rounded = widen(store(values * self.x[f"Scale_{name}"].item(), type_of(self.node[like])))
        return np.asarray(rounded * self.x[f"Descale_{name}"].item())


def _alibi_slope(head: int, heads: int) -> float:
    whole = 1 << (heads.bit_length() - 1)
    return math.exp2(-8 * (head + 1) / whole if head < whole else -4 * (2 * (head - whole) + 1) / whole)


def is_logarithm(port: Port) -> bool:
    """Returns whether the port holds scores, or a logarithm that is on their scale."""
    return port in (ports.STATS, ports.MAX)
