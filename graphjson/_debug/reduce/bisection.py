"""Narrows a list down to the items that a failure needs, in a number of tries that grows with its logarithm."""

from collections.abc import Callable, Sequence, Sized
from enum import Enum, auto
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")

#: Runs between the ends are dropped in at most this many places.
_MOST_GAPS = 3


class Attempt(Enum):
    FAILS = auto()
    PASSES = auto()
    #: The candidate is invalid, is refused, or goes wrong in another way. That says nothing about the failure.
    UNRESOLVED = auto()


def _powers_below(count: int) -> list[int]:
    return [2**exponent for exponent in range(max(0, count - 1).bit_length())]


def smallest_drop(items: Sized, attempt: Callable[[int], Attempt]) -> tuple[int, Attempt]:
    """Returns the smallest power of two below the number of items for which `attempt` is resolved, and its outcome."""
    outcomes = ((count, attempt(count)) for count in _powers_below(len(items)))
    return next((pair for pair in outcomes if pair[1] is not Attempt.UNRESOLVED), (0, Attempt.UNRESOLVED))


def narrow(
    items: list[Item],
    attempt: Callable[[Sequence[Item]], Attempt],
    *,
    is_new: bool,
    tries_least: bool = True,
    only_end: bool = False,
) -> list[Item]:
    """Returns the last list for which `attempt` failed, or else the items. It is never empty.

    Runs are dropped in falling powers of two. That keeps a length's alignment and its remainder for as long as it can,
    and those are what kernels go wrong on.

    Args:
        is_new: False for items that were narrowed before, which are left alone unless a small drop succeeds.
        tries_least: Whether to start with the shortest valid list, which settles most axes in one try.
        only_end: Whether only the last items may be dropped.
    """

    def keep(candidate: list[Item]) -> Attempt:
        nonlocal items
        if (outcome := attempt(candidate)) is Attempt.FAILS:
            items = candidate
        return outcome

    def drop(start: int | None, count: int) -> Attempt:
        """Drops `count` items from `start` on, or from the end. Only the latter may take the last item."""
        if count + (start or 0) >= len(items):
            return Attempt.UNRESOLVED
        return keep(items[:-count] if start is None else items[:start] + items[start + count :])

    def yields(start: int | None) -> bool:
        return smallest_drop(items, partial(drop, start))[1] is Attempt.FAILS

    ends: list[int | None] = [None] if only_end else [None, 0]
    if is_new or any(map(yields, ends)):
        if tries_least:
            smallest_drop(items, lambda count: keep(items[:count]))
        for count in reversed(_powers_below(len(items))):
            for end in ends:
                drop(end, count)
    start = 0
    for _ in range(0 if only_end else _MOST_GAPS):
        unit, outcome = smallest_drop(items, partial(drop, start := start + 1))
        # Where only multiples of a unit are valid, the needed item may be anywhere in the first of them.
        if outcome is not Attempt.FAILS and not (unit > 1 and yields(start := start + unit - 1)):
            break
        for count in reversed(_powers_below(len(items))):
            drop(start, count)
    return items
