"""Works out what follows for the other axes of a graph once some have changed. `resize` and `cut` both solve with it.

A change is the entries that an axis keeps. A cut may keep any of them. A resize to n keeps the first n, and those past
the old extent are new. The solver only reads the graph, so `extent_of` always gives the old extent.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod

from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir import Tensor, label, title
from graphjson._ir.arguments import graph_error
from graphjson._ir.dtypes import INT64_MAX
from graphjson._ir.relations import (
    Blocks,
    Equal,
    Extent,
    Factor,
    PackedView,
    Pages,
    Product,
    Regrouping,
    Relation,
    TensorAxis,
    Window,
    all_axes,
    extent_of,
)

#: Ascending indices. A range has a step of 1, and is never listed, since a resize may make it very long.
Kept = Sequence[int]


class Solver:
    """Decides each axis at most once. An axis that is not decided stays whole.

    The equalities among the relations hold at all times. Any other relation waits for `follow`.
    """

    def __init__(self, relations: Sequence[Relation] = ()) -> None:
        self.decided: dict[Extent | Factor, Kept] = {}
        self._pools = [pair for relation in relations if isinstance(relation, Pages) for pair in relation.pools]
        self._ties: defaultdict[Extent | Factor, list[tuple[Extent | Factor, int]]] = defaultdict(list)
        for relation in relations:
            if isinstance(relation, Equal):
                self.tie(*relation)

    def tie(self, axis: Extent, source: Extent | Factor, surplus: int = 0) -> None:
        self._ties[source].append((axis, surplus))
        self._ties[axis].append((source, -surplus))

    def kept(self, axis: Extent) -> Kept:
        return self.decided.get(axis, range(extent_of(axis)))

    def extent(self, axis: Extent) -> int:
        return len(self.kept(axis))

    def differs(self, *axes: Extent) -> bool:
        return any(self.extent(axis) != extent_of(axis) for axis in axes)

    def decide(self, axis: Extent | Factor, kept: Kept) -> None:
        """Sets the axis and all that are tied to it. Raises GraphError if one cannot take that extent."""
        pending = [(axis, kept)]
        while pending:
            axis, kept = pending.pop()
            if isinstance(kept, range) and kept.stop > INT64_MAX:
                raise graph_error(tensors.SIZE_OVERFLOW, f"{_name(axis)} would have extent {kept.stop}")
            if axis not in self.decided:
                self.decided[axis] = kept
                self.on_decided(axis, len(kept))
                pending += [(other, _extended(kept, surplus)) for other, surplus in self._ties.get(axis, ())]
            elif len(self.decided[axis]) != len(kept):
                message = f"{_name(axis)} cannot be both {len(self.decided[axis])} and {len(kept)}"
                raise graph_error(shapes.OPERAND_SHAPES, message, "Give tensors that share an axis one extent for it.")

    def on_decided(self, axis: Extent | Factor, extent: int) -> None:
        """Lets a subclass act on each decision."""

    def propose(self, axis: TensorAxis, kept: Kept) -> None:
        """Changes an axis unless it is already decided. Validation later reports any conflict."""
        if axis not in self.decided and kept and kept != range(extent_of(axis)):
            self.decide(axis, kept)

    def follow(self, relation: Relation) -> None:
        """Proposes what a relation implies for those of its axes that are not decided."""
        match relation:
            case Blocks(axis, source, block, has_spare=False) if self.differs(source):
                blocks = _blocks_of(self.kept(source), block)
                self.propose(axis, _extended(blocks, relation.length(len(blocks)) - len(blocks)))
            case Product(axis, _, follower) if follower:
                self.propose(follower, range(self.extent(axis) // (extent_of(axis) // extent_of(follower))))
            case PackedView(packed, ragged) if self.differs(*all_axes(ragged)):
                # No batch needs more tokens than its longest sequences hold.
                most = self.extent((ragged, 0)) * self.extent((ragged, 2))
                self.propose((packed, 0), range(min(packed.dim[0], most)))
            case Window():
                self._slide(relation)
            case Pages():
                self._page(relation)
            case Regrouping():
                self._regroup(relation)

    def fill_pools(self) -> None:
        """Gives a page to each entry of the tables that have changed, which must be final."""
        for pool, table in self._pools:
            if self.differs(*all_axes(table)):
                self.propose((pool, 0), range(self._elements(all_axes(table))))

    def is_balanced(self, regrouping: Regrouping) -> bool:
        """Returns whether the axes that held the same elements still do."""
        return all(self._elements(ours) == self._elements(theirs) for ours, theirs in _runs(regrouping))

    def _elements(self, axes: Iterable[Extent]) -> int:
        return prod(map(self.extent, axes))

    def _slide(self, window: Window) -> None:
        """Keeps the part of the image that a kept run of positions reads, or else the positions that fit."""
        image, result, step, padding, taps, dilation = window
        if (positions := self.decided.get(result)) and (isinstance(taps, int) or not self.differs(taps)):
            start, stop = positions[0] * step, extent_of(image) - (extent_of(result) - 1 - positions[-1]) * step
            if start < extent_of(image):  # otherwise they read only padding
                self.propose(image, range(start, max(stop, start + 1)))
        reach = dilation * ((taps if isinstance(taps, int) else self.extent(taps)) - 1) + 1
        self.propose(result, range((self.extent(image) + padding - reach) // step + 1))

    def _page(self, pages: Pages) -> None:
        """Takes the number of tokens from a table that was given, and cuts the other tables to it."""
        given = [self._elements([(table, 2), (pool, 2)]) for pool, table in pages.pools if self.differs((table, 2))]
        if given and pages.tokens not in self.decided and min(given) != extent_of(pages.tokens):
            self.decide(pages.tokens, range(min(given)))
        for pool, table in pages.pools:
            if self.differs(pages.tokens, (pool, 2)):
                self.propose((table, 2), _blocks_of(self.kept(pages.tokens), self.extent((pool, 2))))

    def _regroup(self, regrouping: Regrouping) -> None:
        """Lets the one open axis of a run make up for a change to the run on the other side."""
        for runs in _runs(regrouping):
            counts = [self._elements(run) for run in runs]
            undecided = [[axis for axis in run if axis not in self.decided] for run in runs]
            for side in (1, 0):
                is_led = len(undecided[1 - side]) < len(runs[1 - side])
                if is_led and len(undecided[side]) == 1:
                    extent, spare = divmod(counts[1 - side] * extent_of(undecided[side][0]), counts[side])
                    if not spare:
                        self.propose(undecided[side][0], range(extent))
                    break


def _runs(regrouping: Regrouping) -> Iterator[tuple[list[TensorAxis], list[TensorAxis]]]:
    """Yields the shortest runs of axes on each side that held the same elements. An extent of 1 is in none."""
    remaining = [[axis for axis in side if extent_of(axis) > 1] for side in regrouping]
    while remaining[0]:
        runs: tuple[list[TensorAxis], list[TensorAxis]] = [], []
        counts = [1, 1]
        while not runs[0] or counts[0] != counts[1]:
            side = int(counts[1] < counts[0])
            runs[side].append(remaining[side].pop(0))
            counts[side] *= extent_of(runs[side][-1])
        yield runs


def _extended(kept: Kept, more: int) -> Kept:
    """Adds the entries that follow the last one."""
    if isinstance(kept, range):
        return range(kept.start, kept.stop + more)
    return [*kept, *range(kept[-1] + 1, kept[-1] + 1 + more)] if more else kept


def _blocks_of(kept: Kept, size: int) -> Kept:
    if isinstance(kept, range):
        return range(kept.start // size, -(-kept.stop // size))
    return sorted({entry // size for entry in kept})


def _name(axis: Extent | Factor) -> str:
    if isinstance(axis, Factor):
        return "a part of an axis"
    subject, position = axis
    return f"axis {position} of {label(subject)}" if isinstance(subject, Tensor) else f"an axis of {title(subject)}"
