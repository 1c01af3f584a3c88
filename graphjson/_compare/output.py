"""One output under comparison: its sequences, the node that gives its axes their meaning, and its sampled rows."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from graphjson._arrays.packed import token_ranges
from graphjson._arrays.ragged import is_placed, packing
from graphjson._arrays.rounding import Array, Arrays, compact, generator, is_floating
from graphjson._compare.criterion import Limit, Scores
from graphjson._ir import Node, Port, Tensor, Uses, type_of
from graphjson._ir.relations import PackedView
from graphjson._ops.attention import token_axis
from graphjson._ops.layout import packed_view
from graphjson._reference.rows import Mask, has_rows, independent_axes, is_sampled
from graphjson._reference.tiles import is_logarithm

#: A sample has one of any this many neighbouring rows.
SAMPLE_STRIDE = 64
_PIXEL_STRIDE = 61  # a prime, so that the sampled pixels do not line up in one column


def root_of(tensor: Tensor, uses: Uses) -> tuple[Node, Port] | None:
    """Returns the node and the port that a tensor comes from, looking through epilogues such as a bias or a norm."""
    pending, seen, nearest = [tensor], {tensor}, None
    for current in pending:
        if (node := uses.producer(current)) is None:
            continue
        port = node.op.port(next(name for name, result in node.outputs.items() if result is current))
        if node.op.is_contraction and port:
            return node, port
        nearest = nearest or (port and (node, port)) or None
        if node.op.is_elementwise or independent_axes(node):
            pending += (sources := [t for t in node.inputs.values() if t.dim == tensor.dim and t not in seen])
            seen.update(sources)
    return nearest


def _view_behind(tensor: Tensor, uses: Uses) -> PackedView | None:
    """Returns the view that packs the tensor's tokens, looking through elementwise nodes."""
    pending = [tensor]
    for current in pending:
        node = uses.producer(current)
        if node and (view := packed_view(node)) and view.packed is current:
            return view
        if node and node.op.is_elementwise:
            pending += [each for each in node.inputs.values() if each.dim == tensor.dim and each not in pending]
    return None


class Output:
    """Cuts an output's arrays into pieces whose last axis holds the rows: one for each sequence, or one in all."""

    def __init__(
        self, tensor: Tensor, uses: Uses, known: Arrays, lengths: Mapping[Tensor, list[int]], tolerance: float
    ) -> None:
        view = _view_behind(tensor, uses) if len(tensor.dim) == 3 else None
        view = view if view and is_placed(view.ragged, known) else None
        unpacked = view.ragged if view else tensor
        #: The extents of the axes that messages name. Packed tokens go by sequence, as ragged ones do.
        self.tensor, self.dim, self.known, self.root = tensor, unpacked.dim, known, root_of(unpacked, uses)
        self.places = packing(tensor, known) if tensor.ragged_offset else None
        self.lengths = lengths.get(unpacked) or (packing(unpacked, known).rows if unpacked.ragged_offset else None)
        #: The rows of each sequence, if the tensor is [tokens, heads, width].
        self.tokens = token_ranges(view, known, self.lengths) if view else None
        self.has_tokens = bool(
            self.lengths or (self.root and self.root[0].op.is_attention and token_axis(self.root[1]))
        )
        #: The axes up to the one that holds the rows. Those after it have extent 1.
        self.rank = 4 if self.has_tokens else max([1, *(axis + 1 for axis, n in enumerate(tensor.dim) if n > 1)])
        #: Whether the tensor holds the root's own result, with no epilogue.
        self.is_direct = bool(self.root and uses.producer(unpacked) is self.root[0])
        self.is_direct &= not view or view.packed is tensor
        is_log = bool(self.root and self.is_direct and is_logarithm(self.root[1]))
        self.limit = Limit(type_of(tensor), tolerance if is_floating(type_of(tensor)) else 0, is_log)
        self.scores: list[Scores] = []

    def pieces(self, array: Any) -> list[Array]:
        """Returns views of an array in host form, or of a mask."""
        if self.places and not isinstance(array, list):
            return [sequence[None] for sequence in self.places.sequences(array, self.lengths)]
        if not self.places and array.shape != self.tensor.dim:
            array = np.broadcast_to(array, self.tensor.dim)
        if self.tokens:
            return [array[rows].swapaxes(0, 1)[None] for rows in self.tokens]
        if self.lengths:
            return [array[sequence][None, :, :length] for sequence, length in enumerate(self.lengths)]
        return [array[..., *[0] * (array.ndim - self.rank)]]

    def _pieces_or_none(self, array: Mask | None) -> list[Any]:
        return [None] * len(self.lengths or [0]) if array is None else self.pieces(array)

    def attach(self, got: Array, expected: Array, defined: Array | None) -> None:
        pieces = zip(self.pieces(got), self.pieces(expected), self._pieces_or_none(defined), strict=True)
        self.got, self.scores = got, [Scores(*each, self.limit) for each in pieces]

    def measure(self, mask: Mask | None, bound: Array | float = 0.0, values: Array | None = None) -> None:
        bounds: list[Any] = [bound] * len(self.scores) if isinstance(bound, float) else self.pieces(bound)
        pieces = self._pieces_or_none(mask), bounds, self._pieces_or_none(values)
        for scores, *arguments in zip(self.scores, *pieces, strict=True):
            scores.measure(*arguments)

    def mask(self, rows: list[Array]) -> Mask:
        """Turns a mask of each piece's rows into one for the reference."""
        batch, heads, *_ = dim = (*self.tensor.dim, 1)
        if not self.lengths:
            return rows[0].reshape(*rows[0].shape, *[1] * (len(self.tensor.dim) - rows[0].ndim))
        if self.tokens:
            packed = np.zeros((*dim[:2], 1), bool)
            for tokens, chosen in zip(self.tokens, rows, strict=True):
                packed[tokens, :, 0] = chosen[0].T
            return packed
        mask: Mask = [np.zeros((heads, n, 1), bool) for n in self.places.rows] if self.places else None
        mask = mask or np.zeros((batch, heads, dim[2], 1), bool)
        for sequence, chosen in enumerate(rows):
            mask[sequence][:, : chosen.shape[2], 0] = chosen[0]
        return mask

    def own_boxes(self, box: tuple[tuple[int, int], ...]) -> list[tuple[tuple[int, int], ...]]:
        """Returns a box by sequence, head and token as boxes along the tensor's own axes."""
        if not self.tokens:
            return [box]
        sequences, heads, (start, stop), columns = box
        runs = (range(rows.start, rows.stop)[start:stop] for rows in self.tokens[slice(*sequences)])
        return [((run.start, run.stop), heads, columns) for run in runs if run]

    def sample(self) -> Mask | None:
        """Returns the rows that a sampled check computes, or None if sampling would save nothing."""
        dim = self.tensor.dim
        if self.root is None or self.tokens or not is_sampled(self.root[0]):
            return None
        node, port = self.root
        if not has_rows(node, port):
            return np.zeros((1,) * len(dim), bool)
        if self.has_tokens:
            # Each head starts elsewhere, so that a row which is wrong in every head is likely to be met.
            starts = [37 * (n * dim[1] + np.arange(dim[1])[:, None]) for n in range(dim[0])]
            rows = list(map(_one_in, self.lengths or [dim[2]] * dim[0], starts))
            return self.mask([each[None] for each in rows] if self.lengths else [np.stack(rows)])
        if node.op.data_axes == "channels":
            return _one_in(prod(dim[2:]), np.arange(dim[0])[:, None], _PIXEL_STRIDE).reshape(dim[0], 1, *dim[2:])
        return _one_in(dim[-2], np.array(SAMPLE_STRIDE // 2)).reshape(*[1] * (len(dim) - 2), -1, 1)

    def coverage(self, sample: Mask) -> str:
        """Says what a sample covered."""
        pieces = zip(self.pieces(sample), self.scores, strict=True)
        chosen = sum(compact(piece).mean() * scores.got.size for piece, scores in pieces if piece.size)
        share = chosen / max(1, sum(scores.got.size for scores in self.scores))
        is_image = not self.has_tokens and self.root and self.root[0].op.data_axes == "channels"
        row, whole = ("token", "head") if self.has_tokens else ("pixel", "image") if is_image else ("row", "matrix")
        stride = _PIXEL_STRIDE if is_image else SAMPLE_STRIDE
        return f"sampled {share:.1%}: the first and last {row} of each {whole}, one in every {stride}, and all for NaN"

    def compared(self) -> list[Array]:
        return [any_in_row(~np.isnan(scores.ratio)) for scores in self.scores]

    def failing(self) -> list[Array]:
        return [any_in_row(scores.ratio > 1) for scores in self.scores]


def any_in_row(segments: Array) -> Array:
    return np.asarray(segments.any(-1))


def count(rows: list[Array]) -> int:
    return sum(int(np.count_nonzero(each)) for each in rows)


def spread_over(rows: list[Array], most: int) -> list[Array]:
    """Keeps at most this many of the marked rows, at places that no tile or head size lines up with."""
    places = np.flatnonzero(flat := np.concatenate([each.ravel() for each in rows]))
    if len(places) > most:
        flat[:] = False
        flat[generator(0).choice(places, most, replace=False)] = True
    parts = np.split(flat, np.cumsum([each.size for each in rows])[:-1])
    return [part.reshape(each.shape) for part, each in zip(parts, rows, strict=True)]


def _one_in(length: int, start: Array, stride: int = SAMPLE_STRIDE) -> Array:
    index = np.arange(length)
    return np.asarray((index % stride == start % stride) | (index == 0) | (index == length - 1))
