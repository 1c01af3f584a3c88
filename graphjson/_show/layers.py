"""Places boxes in columns, so that arrows run from left to right and seldom cross."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean

MAX_PLACES = 50_000
_SWEEPS = 6
_GAP = 12


class TooLarge(ValueError):
    """The picture would have more than MAX_PLACES boxes and bends."""


@dataclass(eq=False)
class Spot:
    """Locates a box or, with no height, a point at which an arrow passes a column."""

    width: float = 0
    height: float = 0
    column: int = 0
    y: float = 0
    #: The arrows on the left and on the right: where each meets this place, its other place, and where it meets that.
    ties: tuple[list[tuple[float, "Spot", float]], ...] = field(default_factory=lambda: ([], []))


#: A place, and the distance from its top at which an arrow meets it.
Endpoint = tuple[Spot, float]
Route = list[Endpoint]


def arrange(boxes: list[Spot], arrows: list[Route]) -> tuple[list[list[Spot]], list[Route]]:
    """Sets each box's column and y. Returns the columns, and the route of each arrow through them."""
    _assign_columns(boxes, [(tail, head) for (tail, _), (head, _) in arrows])
    if len(boxes) + sum(max(head.column - tail.column - 1, 0) for (tail, _), (head, _) in arrows) > MAX_PLACES:
        raise TooLarge
    columns: list[list[Spot]] = [[] for _ in range(1 + max((box.column for box in boxes), default=0))]
    routes = []
    for tail, head in arrows:
        bends = [(Spot(column=column), 0.0) for column in range(tail[0].column + 1, head[0].column)]
        routes.append([tail, *bends, head])
        for (left, at_left), (right, at_right) in pairwise(routes[-1]):
            left.ties[1].append((at_left, right, at_right))
            right.ties[0].append((at_right, left, at_left))
    places = [*boxes, *(bend for route in routes for bend, _ in route[1:-1])]
    for place in places:
        columns[place.column].append(place)

    for sweep in range(_SWEEPS):
        side = sweep % 2
        for column in columns[:: -1 if side else 1]:
            _align(column, side)
    for column in columns:
        _align(column, None)
    top = min((place.y for place in places), default=0)
    for place in places:
        place.y -= top
    return columns, routes


def _assign_columns(boxes: list[Spot], arrows: list[tuple[Spot, Spot]]) -> None:
    heads: dict[Spot, list[Spot]] = {box: [] for box in boxes}
    for tail, head in arrows:
        heads[tail].append(head)
    waiting = Counter(head for _, head in arrows)
    ordered: dict[Spot, None] = {}
    for root in sorted(boxes, key=lambda box: waiting[box] > 0):  # the later roots open the cycles of an invalid graph
        ready = [root]
        while ready:
            if (box := ready.pop()) in ordered:
                continue
            ordered[box] = None
            for head in heads[box]:
                waiting[head] -= 1
                if head not in ordered:
                    head.column = max(head.column, box.column + 1)
                    ready += [head] * (waiting[head] == 0)
    for box in reversed(ordered):  # inputs move up to their first reader
        box.column = max(box.column, min((head.column - 1 for head in heads[box]), default=0))


def _align(column: list[Spot], side: int | None) -> None:
    """Moves the places as near as they fit to where their arrows on one side, or on both, would be level."""

    def ideal_y(place: Spot) -> float:
        ties = (place.ties[side] if side is not None else []) or place.ties[0] + place.ties[1]
        return fmean(other.y + there - here for here, other, there in ties) if ties else place.y

    ideal = {place: ideal_y(place) for place in column}
    if side is not None:
        column.sort(key=lambda place: ideal[place] + place.height / 2)
    offsets = list(accumulate((place.height + _GAP for place in column), initial=0.0))
    # Neighbours that would overlap move as one stack, to the mean of their ideal positions.
    stacks: list[tuple[float, int]] = []
    for place, offset in zip(column, offsets, strict=False):
        total, size = ideal[place] - offset, 1
        while stacks and stacks[-1][0] / stacks[-1][1] > total / size:
            total, size = total + stacks[-1][0], size + stacks.pop()[1]
        stacks.append((total, size))
    starts = (total / size for total, size in stacks for _ in range(size))
    for place, offset, start in zip(column, offsets, starts, strict=False):
        place.y = start + offset
