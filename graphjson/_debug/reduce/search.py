"""Searches for a small case that still fails. Each round tries every kind of cut, until one changes nothing.

A graph that newly meets a limit of every cuDNN, such as a head size that is not a multiple of 8, is never tried.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from graphjson._arrays.rounding import all_finite
from graphjson._arrays.sides import attentions
from graphjson._debug.reduce.axes import Dimension, Factoring, name_of
from graphjson._debug.reduce.bisection import Attempt, narrow, smallest_drop
from graphjson._debug.reduce.blanking import Blanker
from graphjson._debug.reduce.case import Case, agrees_with_forward, has_slopes, recomputed
from graphjson._debug.reduce.criteria import Criterion, Files, encoded
from graphjson._debug.reduce.cutting import select, tightened
from graphjson._debug.reduce.features import features, in_row_major, unusual_layouts
from graphjson._debug.reduce.nodes import bypassed, leading_to, stand_in, with_index_inputs, with_nodes
from graphjson._debug.reduce.probes import Location
from graphjson._debug.reduce.reading import unread_elements
from graphjson._debug.reduce.sources import Sources
from graphjson._diagnostics import GraphError, abridged, listing
from graphjson._diagnostics.rules import values
from graphjson._ir import Node, Tensor, Uses, title
from graphjson._ir.relations import Factor
from graphjson._verify.known_bugs import KnownBug, matches, stack_of

#: Cutting these first makes all later work cheap, the reference's included.
_INDEPENDENT = ("batch", "groups of heads", "heads per group", "heads")
#: Each sequence of a batch of at most this size is also shortened on its own.
_FEW_SEQUENCES = 4
_SPARE_ROWS = "rows between or after the sequences"
_MOST_GROWTH = 1.25
_MOST_NAMED = 4


class Progress(NamedTuple):
    #: Is called before each try.
    on_try: Callable[[], object]
    #: Is called with each smaller case that fails.
    on_best: Callable[[Case, Files], object]
    #: Is called with the best case before and after the search, once what the call does not read has been taken out.
    on_blanked: Callable[[Case, Files], object] = lambda case, files: None


class Search:
    """Holds the smallest failing case so far. The start must be known to fail."""

    def __init__(self, start: Case, criterion: Criterion, progress: Progress, sources: Sources | None = None) -> None:
        self.best, self.tries, self.sources = start, 0, sources or Sources()
        #: What the last round could not remove without losing the failure.
        self.needs: dict[str, None] = {}
        self._criterion, self._progress = criterion, progress
        self._outcomes = {_digest(encoded(start)): Attempt.UNRESOLVED}
        self._allowed = start.changed(start.graph.clone()[0], start.inputs).warnings
        self._known = _known_entries(start)

    def run(self, location: Location | None = None) -> None:
        self._blank()
        if location:
            self._start_from(location)
        if self._criterion.shrinks_last:
            self._repeat(self._cut_nodes, self._simplify)
            structure = self.needs
            self._repeat(self._shrink)
            self.needs |= structure
        else:
            if len(self.best.graph.nodes) > 1:
                self._cut_axes(is_first=True, only=_INDEPENDENT)
            self._repeat(self._cut_nodes, self._shrink, self._simplify)
        self._blank()  # shorter sequences leave more unread

    def _blank(self) -> None:
        """Takes from the user's inputs whatever the call does not read, as far as the failure allows."""
        blanker = Blanker(self.best, self.sources.private(self.best.graph))
        blanker.tested(lambda case: self._attempt(lambda: case, changes_forward=False, reports=False))
        self.sources = self.sources.after(blanker)
        self._progress.on_blanked(self.best, encoded(self.best))

    def _repeat(self, *steps: Callable[[bool], None]) -> None:
        before, is_first = None, True
        while self.best is not before:
            before, self.needs = self.best, {}
            for step in steps:
                step(is_first)
            is_first = False

    def _shrink(self, is_first: bool) -> None:
        if self.best.inputs and any(tensor.ragged_offset for tensor in self.best.graph.tensors):
            self._remove(_SPARE_ROWS, lambda: tightened(with_index_inputs(self.best)), changes_forward=False)
        self._cut_axes(is_first)
        self._shorten_sequences()

    def _simplify(self, _: bool) -> None:
        self._remove_features()
        self._simplify_layouts([tensor.uid for tensor in unusual_layouts(self.best.graph)])

    @cached_property
    def _recomputes(self) -> bool:
        """It is first asked before any cut that changes the forward pass, and by then the case is often small."""
        return bool(self.best.inputs) and agrees_with_forward(self.best)

    def _attempt(self, make: Callable[[], Case], *, changes_forward: bool = True, reports: bool = True) -> Attempt:
        """Tests a candidate, and adopts it if it fails. One that is invalid or was tested before costs no try."""
        try:
            case = make()
        except GraphError:
            return Attempt.UNRESOLVED
        # Such a candidate would fail for a reason of its own.
        new = case.warnings - self._allowed
        if not case.graph.outputs or values.NO_KEYS in new or (new and self._criterion.avoids_warnings):
            return Attempt.UNRESOLVED
        unmet = [entry for entry in _known_entries(case) if entry not in self._known]
        if any(entry.is_everywhere or (entry.effect and self._criterion.avoids_warnings) for entry in unmet):
            return Attempt.UNRESOLVED
        if changes_forward and self._recomputes:
            case = recomputed(case)
        if self._criterion.avoids_new_nan and (found := _non_finite(case)) and found - _non_finite(self.best):
            return Attempt.UNRESOLVED
        if (digest := _digest(files := encoded(case))) in self._outcomes:
            return self._outcomes[digest]
        self.tries += 1
        self._progress.on_try()
        outcome = self._criterion.test(files)
        self._outcomes[digest] = Attempt.UNRESOLVED if outcome is Attempt.FAILS else outcome
        if outcome is Attempt.FAILS:
            self.best = case
            if reports:
                self._progress.on_best(case, files)
        return outcome

    def _remove(self, name: str, make: Callable[[], Case], *, changes_forward: bool = True) -> bool:
        try:
            case = make()
        except GraphError:
            return False
        if _elements(case) > _MOST_GROWTH * _elements(self.best):  # as padding uneven sequences would
            return False
        outcome = self._attempt(lambda: case, changes_forward=changes_forward)
        if outcome is Attempt.PASSES:
            self.needs[name] = None
        return outcome is Attempt.FAILS

    def _indexable(self) -> Case | None:
        try:
            return with_index_inputs(self.best)
        except GraphError:
            return None

    def _start_from(self, location: Location) -> None:
        """Keeps the first wrong matrix of the output, and then its rows and columns around the error."""

        def output(case: Case) -> Tensor:
            return next(tensor for tensor in case.graph.outputs if tensor.uid == location.uid)

        if base := self._indexable():
            axes, tensor, chosen = Factoring(base.graph), output(base), dict[Factor, list[int]]()
            rows = max(0, len(tensor.dim) - 2)
            spans = [
                range(start, start + 1 if axis < rows else stop) for axis, (start, stop) in enumerate(location.box)
            ]
            free = axes.free_factors()
            for step in (range(rows), *(range(axis, axis + 1) for axis in range(rows, len(spans)))):
                more = (axes.covering((tensor, axis), spans[axis]) for axis in step)
                wider = chosen | {factor: kept for each in more for factor, kept in each.items() if factor in free}
                changes = step.stop > rows or has_slopes(base.graph)
                if self._attempt(partial(select, base, axes, wider), changes_forward=changes) is Attempt.FAILS:
                    chosen = wider
        if len(self.best.graph.nodes) > 1:
            self._attempt(lambda: leading_to(self.best, [output(self.best)]), changes_forward=False)

    def _cut_nodes(self, is_first: bool) -> None:
        if self._criterion.keeps_outputs:
            self._drop_nodes(is_first, adds_outputs=False)
        self._drop_nodes(is_first, adds_outputs=True)
        for position in reversed(range(len(self.best.graph.nodes))):
            graph = self.best.graph
            if position < len(graph.nodes) and (operand := stand_in(graph, graph.nodes[position])):
                self._attempt(partial(bypassed, self.best, graph.nodes[position], operand))
        if len(left := self.best.graph.nodes) > 1:
            self.needs[f"the nodes {listing(abridged(list(map(title, left)), _MOST_NAMED))}"] = None

    def _drop_nodes(self, is_first: bool, *, adds_outputs: bool) -> None:
        def attempt(nodes: Sequence[Node]) -> Attempt:
            # The best case has already been fed, which saves the reference the nodes before it.
            graph, results = self.best.graph, {tensor.uid for node in nodes for tensor in node.outputs.values()}
            kept: Collection[Node] = [n for n in graph.nodes if any(t.uid in results for t in n.outputs.values())]
            if not adds_outputs:
                kept = Uses(kept).backward_slice(graph.outputs)[0]
            if not kept:
                return Attempt.UNRESOLVED
            return self._attempt(partial(with_nodes, self.best, kept), changes_forward=False)

        if len(self.best.graph.nodes) > 1:
            nodes = narrow(list(self.best.graph.nodes), attempt, is_new=is_first, tries_least=False)
            for node in reversed(nodes):
                if len(nodes) > 1 and attempt(rest := [n for n in nodes if n is not node]) is Attempt.FAILS:
                    nodes = rest

    def _cut_axes(self, is_first: bool, only: Sequence[str] = ()) -> None:
        if not (base := self._indexable()):
            return
        axes, selection = Factoring(base.graph), dict[Factor, Sequence[int]]()
        explained: set[Factor] = set()
        is_forward_changed = False

        def attempt(dimension: Dimension, kept: Sequence[int]) -> Attempt:
            nonlocal selection, is_forward_changed
            wider = selection | dict.fromkeys(dimension.factors, kept)
            changes = is_forward_changed or has_slopes(base.graph) or dimension.name not in _INDEPENDENT
            outcome = self._attempt(partial(select, base, axes, wider), changes_forward=changes)
            if outcome is Attempt.FAILS:
                selection, is_forward_changed = wider, changes
            return outcome

        seen: set[Factor] = set()
        for dimension in axes.dimensions():
            each = [list(selection.get(factor, range(factor.extent))) for factor in dimension.factors]
            if (only and dimension.name not in only) or each[0] != each[-1]:
                continue
            is_new = is_first and seen.isdisjoint(dimension.factors)
            seen.update(dimension.factors)
            kept = narrow(each[0], partial(attempt, dimension), is_new=is_new)
            drop, outcome = smallest_drop(kept, lambda count: attempt(dimension, kept[:-count]))  # noqa: B023
            if outcome is Attempt.PASSES and not explained.issuperset(dimension.factors):
                explained.update(dimension.factors)
                self.needs[f"{dimension.name} above {(len(kept) - drop) * dimension.unit}"] = None

    def _shorten_sequences(self) -> None:
        """Shortens each sequence of a small batch on its own: queries and keys together if they are equally long."""
        if not self.best.inputs or not (base := self._indexable()):
            return
        lengths: dict[Tensor, list[int]] = {}

        def attempt(sources: list[Tensor], sequence: int, tokens: Sequence[int]) -> Attempt:
            shorter = {t: [len(tokens) if n == sequence else old for n, old in enumerate(lengths[t])] for t in sources}
            outcome = self._attempt(partial(tightened, base, lengths | shorter))
            if outcome is Attempt.FAILS:
                lengths.update(shorter)
            return outcome

        for _, *sides in attentions(base.graph):
            own = {
                s.source: known
                for s in sides
                if s.source in base.inputs and s.source and (known := s.lengths(base.inputs))
            }
            lengths = own | lengths
            is_packed = any(tensor.ragged_offset for side in sides for tensor in side.holders)
            for sequence in range(sides[0].batch) if is_packed and 1 < sides[0].batch <= _FEW_SEQUENCES else ():
                for length in {lengths[source][sequence] for source in own}:
                    sources = [source for source in own if lengths[source][sequence] == length]
                    narrow(list(range(length)), partial(attempt, sources, sequence), is_new=False, only_end=True)

    def _remove_features(self) -> None:
        tried: set[str] = set()
        while feature := next((each for each in features(self.best) if each.name not in tried), None):
            if not self._remove(*feature):
                tried.add(feature.name)

    def _simplify_layouts(self, uids: list[int | None]) -> None:
        if len(uids) == 1:
            tensor = next(tensor for tensor in self.best.graph.tensors if tensor.uid == uids[0])
            self._remove(f"the layout of {name_of(tensor)}", partial(in_row_major, self.best, uids))
        elif uids and self._attempt(partial(in_row_major, self.best, uids)) is not Attempt.FAILS:
            self._simplify_layouts(uids[: len(uids) // 2])
            self._simplify_layouts(uids[len(uids) // 2 :])


def _digest(files: Files) -> bytes:
    return b"".join(hashlib.sha256(data).digest() for data in files)


def _known_entries(case: Case) -> list[KnownBug]:
    """Returns the known bugs and limits that a case meets. Many of them share one rule."""
    return [match.entry for match in matches(case.graph.nodes, stack_of(case.graph))]


def _elements(case: Case) -> int:
    return sum(array.size for array in case.inputs.values())


def _non_finite(case: Case) -> set[tuple[int | None, str]]:
    """Returns the inputs that hold NaN or infinity, and where. A forward pass puts -inf in the padding of Stats."""
    suspects = {tensor: array for tensor, array in case.inputs.items() if not all_finite(array)}
    unread, found = unread_elements(case.graph, case.inputs) if suspects else {}, set()
    for tensor, array in suspects.items():
        special, is_unread = ~np.isfinite(array), unread.get(tensor, np.zeros((), bool))
        places = {"read": special & ~is_unread, "unread": special & is_unread & (array != -np.inf)}
        found |= {(tensor.uid, where) for where, mask in places.items() if mask.any()}
    return found
