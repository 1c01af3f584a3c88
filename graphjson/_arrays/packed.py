"""Moves tokens between the two sides of a packed view: a dense [tokens, heads, width] tensor and a ragged one."""

import numpy as np

from graphjson._arrays.ragged import packing, token_stride
from graphjson._arrays.rounding import Array, Arrays
from graphjson._ir import Tensor
from graphjson._ir.relations import PackedView


def token_ranges(view: PackedView, known: Arrays, lengths: list[int] | None = None) -> list[slice]:
    """Returns the packed tokens of each sequence: all that its offsets hold, unless lengths are given."""
    places = packing(view.ragged, known)
    starts = (start // token_stride(view.ragged) for start in places.starts)
    return [slice(start, start + rows) for start, rows in zip(starts, lengths or places.rows, strict=False)]


def through_view(view: PackedView, source: Tensor, array: Array, known: Arrays) -> Array:
    """Moves the array of one side of the view to the other. The rows that no sequence has are zero there."""
    places, is_packing = packing(view.ragged, known), source is view.ragged
    result = np.zeros(view.packed.dim if is_packing else places.size, array.dtype)
    sequences = places.sequences(array if is_packing else result)
    for sequence, rows in zip(sequences, token_ranges(view, known), strict=True):
        if is_packing:
            result[rows] = sequence.swapaxes(0, 1)
        else:
            sequence[...] = array[rows].swapaxes(0, 1)
    return result
