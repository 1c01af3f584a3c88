"""Locates the sequences of a ragged tensor in its packed buffer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Array, Arrays
from graphjson._diagnostics.rules import values
from graphjson._ir import Graph, Tensor, label
from graphjson._ir.strides import span

_DEEPEST = 64


def strided(buffer: Array, dim: Sequence[int], stride: Sequence[int], start: int = 0) -> Array:
    """Returns a view of a flat buffer. Nothing outside the buffer is ever addressed."""
    if 0 in dim:
        return buffer[:0].reshape(dim)
    if start < 0 or start + span(dim, stride) > buffer.size:
        raise IndexError("the view leaves its buffer")
    steps = [step * buffer.strides[0] if extent > 1 else 0 for extent, step in zip(dim, stride, strict=True)]
    # as_strided describes the type in words that the types of ml_dtypes lack.
    raw = buffer[start:].view(f"u{buffer.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, dim, steps).view(buffer.dtype)


def token_stride(tensor: Tensor) -> int:
    return max(tensor.stride[2], 1)


def sequence_span(tensor: Tensor, length: int) -> int:
    """Counts the elements from the first to the last one of a sequence of this length."""
    return span((tensor.dim[1], length, tensor.dim[3]), tensor.stride[1:]) if length else 0


@dataclass(frozen=True)
class Packing:
    """A ragged tensor and the values of its offsets."""

    tensor: Tensor
    offsets: list[int]

    @cached_property
    def steps(self) -> list[int]:
        return [end - start for start, end in pairwise(self.offsets)]

    @cached_property
    def starts(self) -> list[int]:
        """The element at which each sequence starts, and then the end."""
        return [offset * self.tensor.ragged_offset_multiplier for offset in self.offsets]

    @cached_property
    def rows(self) -> list[int]:
        """The whole rows that fit between each offset and the next."""
        stride = token_stride(self.tensor)
        return [min(self.tensor.dim[2], (end - start) // stride) for start, end in pairwise(self.starts)]

    @cached_property
    def size(self) -> int:
        """The elements of a buffer that holds every sequence."""
        placed = zip(self.starts, self.rows, strict=False)
        return max(self.starts[-1], *(start + sequence_span(self.tensor, rows) for start, rows in placed))

    def sequences(self, buffer: Array, lengths: Sequence[int] | None = None) -> Iterator[Array]:
        """Yields a [heads, length, width] view of each sequence, with all rows that fit unless lengths are given."""
        _, heads, _, width = self.tensor.dim
        for start, length in zip(self.starts, self.rows if lengths is None else lengths, strict=False):
            yield strided(buffer, (heads, length, width), self.tensor.stride[1:], start)

    def mask(self, size: int, lengths: Sequence[int] | None = None) -> Array:
        """Marks the elements of a buffer that belong to a sequence."""
        used = np.zeros(size, bool)
        for sequence in self.sequences(used, lengths):
            sequence[...] = True
        return used


def offsets_of(tensor: Tensor) -> list[Tensor]:
    """Returns a tensor's offsets, then the offsets of those, and so on."""
    chain = [tensor]
    while (outer := chain[-1].ragged_offset) is not None:
        if len(chain) > _DEEPEST:
            message = f"{label(tensor)} has offsets nested more than {_DEEPEST} deep, which is too deep to run"
            raise RunError([values.TOO_LARGE.at(tensor, ("ragged_offset_uid",), message, "Nest them less deeply.")])
        chain.append(outer)
    return chain[1:]


def is_placed(tensor: Tensor, arrays: Arrays) -> bool:
    return all(offsets in arrays for offsets in offsets_of(tensor))


def ragged_tensors(graph: Graph) -> list[Tensor]:
    """Returns the ragged tensors, each after its offsets where those are ragged too."""
    return sorted((t for t in graph.tensors if t.ragged_offset), key=lambda tensor: len(offsets_of(tensor)))


def entries(tensor: Tensor, arrays: Arrays) -> list[int]:
    """Returns the offsets or lengths, one for each index of axis 0. They may be ragged themselves, to any depth."""
    *inners, outermost = tensor, *offsets_of(tensor)
    numbers: list[int] = arrays[outermost].ravel().tolist()
    for inner in reversed(inners):
        numbers = arrays[inner][Packing(inner, numbers).starts[: inner.dim[0]]].tolist()
    return numbers


def packing(tensor: Tensor, arrays: Arrays) -> Packing:
    assert tensor.ragged_offset is not None
    return Packing(tensor, entries(tensor.ragged_offset, arrays))


def by_sequence(tensor: Tensor, array: Array, arrays: Arrays) -> Any:
    """Returns an array in host form as something that is indexed by sequence first: a list, if it is ragged."""
    return list(packing(tensor, arrays).sequences(array)) if tensor.ragged_offset else array


def places_in_pool(pool: Tensor, table: Tensor, keys: Iterable[range], arrays: Arrays) -> Array:
    """Marks the places in a pool of pages that hold these keys of each sequence."""
    mask = np.zeros((pool.dim[0], 1, pool.dim[2], 1), bool)
    for pages, own in zip(by_sequence(table, arrays[table], arrays), keys, strict=True):
        page, place = np.divmod(np.arange(own.start, own.stop), pool.dim[2])
        mask[pages.ravel()[page], 0, place] = True
    return mask


def leading_rows(tensor: Tensor, rows: list[int]) -> Array:
    """Marks the first rows of each sequence of a dense tensor."""
    return np.asarray(np.arange(tensor.dim[2])[:, None] < np.reshape(rows, (-1, 1, 1, 1)))
