"""Lays the tensors between steps out in one workspace, reusing the memory of those no longer needed.

The size of a ragged tensor depends on the batch. At each call it is taken from an input or output that has the same
offsets, or else from the values of the offsets. The ragged side of a packed view needs no memory of its own.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

ALIGNMENT = 256

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """The first and the last step that use a buffer, and its size in bytes."""

    first: int
    last: int
    size: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place_buffers(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Returns each buffer's offset, and the size of the whole. A buffer takes the lowest gap that holds it."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for key, (first, last, size) in sorted(lifetimes.items(), key=lambda item: (item[1].first, -item[1].size)):
        live = sorted(block for block in live if block[2] >= first)
        offset = 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        offsets[key] = offset
        live.append((offset, offset + aligned(size), last))
        total = max(total, offset + aligned(size))
    return offsets, total
