"""Arithmetic on extents and strides. Strides count elements."""

from collections.abc import Sequence
from itertools import accumulate, zip_longest
from math import gcd, prod

Dims = tuple[int, ...]

MAX_RANK = 8
_OVERLAP_SEARCH_STEPS = 200


def packed(dim: Sequence[int], order: Sequence[int]) -> Dims:
    """Returns strides with no gaps. `order` lists the axes from outermost to innermost."""
    stride, step = [0] * len(dim), 1
    for axis in reversed(order):
        stride[axis] = step
        step *= dim[axis]
    return tuple(stride)


def row_major(dim: Sequence[int]) -> Dims:
    return packed(dim, range(len(dim)))


def channels_last(dim: Sequence[int]) -> Dims:
    return packed(dim, (0, *range(2, len(dim)), 1)) if len(dim) > 1 else (1,)


def axis_order(stride: Sequence[int]) -> list[int]:
    """Returns the axes from outermost to innermost. On a tie the lower axis is the inner one, as in cudnn-frontend."""
    return sorted(range(len(stride)), key=stride.__getitem__)[::-1]


def as_column(values: Dims) -> Dims:
    """Turns the extents or strides of a vector [n] into those of [n,1,1,1], as offsets and lengths have."""
    return (*values, 1, 1, 1) if len(values) == 1 else values


def span(dim: Sequence[int], stride: Sequence[int]) -> int:
    """Counts the elements from the first to the last one addressed, gaps included."""
    return 1 + sum((extent - 1) * step for extent, step in zip(dim, stride, strict=True))


def nested_span(dim: Sequence[int], stride: Sequence[int]) -> int | None:
    """Returns the span if each axis steps over all the axes with smaller strides, as in every ordinary layout."""
    reach = 1
    for step, extent in sorted(zip(stride, dim, strict=True)):
        if extent > 1:
            if step < reach:
                return None
            reach += step * (extent - 1)
    return reach


def same_layout(dim: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Returns whether two sets of strides address alike. The stride of an axis of extent 1 is never used."""
    return all(extent == 1 or a == b for extent, a, b in zip(dim, first, second, strict=True))


def broadcast(first: Dims, second: Dims) -> Dims | None:
    """Returns the right-aligned broadcast of two shapes, or None if they have none."""
    if first == second or not first:
        return second
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(max(pair) for pair in reversed(pairs))


def broadcasts_to(dim: Dims, target: Dims) -> bool:
    return len(dim) == len(target) and broadcast(dim, target) == target


def overlaps(dim: Sequence[int], stride: Sequence[int]) -> bool | None:
    """Returns whether two elements share an address, or None if a short search cannot tell (the problem is NP-hard)."""
    if nested_span(dim, stride):
        return False
    axes = sorted((step, extent - 1) for extent, step in zip(dim, stride, strict=True) if extent > 1)
    reach = [0, *accumulate(step * last for step, last in axes)]
    if axes[0][0] == 0 or prod(dim) > reach[-1] + 1:
        return True
    for index, (inner, inner_last) in enumerate(axes):
        for outer, outer_last in axes[index + 1 :]:
            common = gcd(inner, outer)
            if outer // common <= inner_last and inner // common <= outer_last:
                return True
    return _search_collision(axes, reach) if len(axes) > 2 else False


def _search_collision(axes: list[tuple[int, int]], reach: list[int]) -> bool | None:
    """Looks for index differences, not all zero, whose addresses cancel. It tries the outermost axis first."""
    pending, budget = [(len(axes), 0, False)], _OVERLAP_SEARCH_STEPS
    while pending:
        remaining, distance, moved = pending.pop()
        if moved and distance == 0:
            return True
        if remaining == 0:
            continue
        (step, last), below = axes[remaining - 1], reach[remaining - 1]
        lowest = max(-last, -((below + distance) // step)) if moved else 0
        highest = min(last, (below - distance) // step)
        budget -= max(0, highest - lowest + 1)
        if budget < 0:
            return None
        pending += [(remaining - 1, distance + n * step, moved or n != 0) for n in range(lowest, highest + 1)]
    return False
