"""Moves tokens between the two sides of a packed view: a dense [tokens, heads, width] tensor and a ragged one."""

import numpy as np

from graphjson._arrays.ragged import packing, token_stride
from graphjson._arrays.rounding import Array, Arrays
from graphjson._ir.relations import PackedView


def token_ranges(view: PackedView, known: Arrays, lengths: list[int] | None = None) -> list[slice]:
    """Returns the packed tokens of each sequence: all that its offsets hold, unless lengths are given."""
    places = packing(view.ragged, known)
    starts = (start // token_stride(view.ragged) for start in places.starts)
    return [slice(start, start + rows) for start, rows in zip(starts, lengths or places.rows, strict=False)]


def to_ragged(view: PackedView, tokens: Array, known: Arrays) -> Array:
    places = packing(view.ragged, known)
    buffer = np.zeros(places.size, tokens.dtype)
    for sequence, rows in zip(places.sequences(buffer), token_ranges(view, known), strict=True):
        sequence[...] = tokens[rows].swapaxes(0, 1)
    return buffer


def to_packed(view: PackedView, buffer: Array, known: Arrays) -> Array:
    """Returns the packed tokens, with zeros in the rows that no sequence has."""
    tokens = np.zeros(view.packed.dim, buffer.dtype)
    for sequence, rows in zip(packing(view.ragged, known).sequences(buffer), token_ranges(view, known), strict=True):
        tokens[rows] = sequence.swapaxes(0, 1)
    return tokens
