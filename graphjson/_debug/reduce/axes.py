"""Finds the choices that a cut has, from the relations that a graph's ops state. The solver works out the rest.

A resize only has to leave a valid graph, but a cut must keep together the values that belong together. So each axis is
split into factors, which related axes share. An axis of 32 query heads over 8 key heads is the factors (8, 4), and
shares the first with the keys. A cut chooses indices of factors.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from graphjson._arrays.ragged import token_stride
from graphjson._diagnostics import quote
from graphjson._ir import Graph, Node, Tensor, Uses, label, tensors_of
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
    Whole,
    Window,
    all_axes,
    extent_of,
    offset_relations,
    relations_of,
)


class Dimension(NamedTuple):
    """One or more factors of the same extent that are worth cutting alike."""

    name: str
    factors: tuple[Factor, ...]
    #: The elements of the named axis that one index stands for.
    unit: int = 1


def name_of(tensor: Tensor) -> str:
    return quote(tensor.name) if tensor.name else label(tensor)


def keys_axis(node: Node) -> Extent:
    """Returns the axis of attention's keys, which no tensor has if they are paged."""
    return node.op.batch_and_lengths(node)[-1]


class Factoring:
    """Holds the factors of every axis of a resolved graph. An axis that no relation explains is fixed."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, Uses(graph.nodes)
        self._factors: dict[Extent, Factor] = {}
        #: The relations that shared factors cannot express, and that the solver therefore has to follow.
        self.followers: dict[Extent, Blocks] = {}
        self.windows: list[Window] = []
        self._views: list[PackedView] = []
        #: The paged caches that can be given new pages: their pools and tables are inputs that nothing else reads.
        self.repageable: dict[Node, Pages] = {}
        for offsets in offset_relations(graph.tensors):
            self.followers[offsets.axis] = Blocks(offsets.axis, offsets.source, surplus=offsets.surplus)
        for node in graph.nodes:
            explained = {axis for relation in relations_of(node) for axis in self._relate(node, relation)}
            self._fix(axis for tensor in tensors_of(node) for axis in all_axes(tensor) if axis not in explained)
        for image, result, *_ in reversed(self.windows):
            if len(self.of(image)) != 1 or len(self.of(result)) > 1 or self.of(image)[0].is_fixed:
                self._fix([image, result])
        # Later images go first, since earlier ones follow them. The first window over an image decides it.
        images = [self.of(window.image) for window in self.windows]
        self.windows.sort(key=lambda window: -images.index(self.of(window.image)))
        #: The axes of packed tokens, each with a view whose sequences it follows.
        self.packed_tokens = self._tie_packed_views()

    def of(self, axis: Extent) -> list[Factor]:
        return _leaves([self._factors.setdefault(axis, Factor(extent_of(axis)))])

    def factors(self) -> dict[Extent, list[Factor]]:
        """Returns the factors of each axis that follows no other."""
        return {axis: self.of(axis) for axis in self._factors if axis not in self.followers}

    def dimensions(self) -> list[Dimension]:
        """Returns everything that can be cut: what attention names, and then the other axes from the longest down."""
        following = {factor for window in self.windows for factor in self.of(window.image)} | self.packed_tokens.keys()
        found: dict[frozenset[Factor], Dimension] = {}
        attention = [each for node in self._graph.nodes if node.op.is_attention for each in self._of_attention(node)]
        leading = [axis for tensor in self._graph.tensors for axis in all_axes(tensor) if axis not in self.followers]
        others = [each for t, axis in leading for each in self._named(f"axis {axis} of {name_of(t)}", (t, axis))]
        for dimension in attention + sorted(others, key=lambda each: -each.factors[0].extent):
            if not any(factor.is_fixed or factor in following for factor in dimension.factors):
                found.setdefault(frozenset(dimension.factors), dimension)
        return list(found.values())

    def free_factors(self) -> set[Factor]:
        return {factor for dimension in self.dimensions() for factor in dimension.factors}

    def covering(self, axis: Extent, wanted: Iterable[int]) -> dict[Factor, list[int]]:
        """Returns the smallest selection that keeps the wanted indices of an axis."""
        if not (factors := self.of(axis)):
            return {}
        digits = zip(factors, np.unravel_index(list(wanted), [factor.extent for factor in factors]), strict=True)
        return {factor: np.unique(own).tolist() for factor, own in digits if not factor.is_fixed}

    def _named(self, name: str, first: Extent, second: Extent | None = None) -> Iterator[Dimension]:
        own, other = self.of(first), self.of(second or first)
        if [factor.extent for factor in own] == [factor.extent for factor in other]:
            for pair in zip(own, other, strict=True):
                yield Dimension(name, tuple(dict.fromkeys(pair)), extent_of(first) // pair[0].extent)

    def _of_attention(self, node: Node) -> Iterator[Dimension]:
        query, key, value = node["Q"], node["K"], node["V"]
        yield from self._named("batch", (query, 0))
        shared = "heads" if key.dim[1] == query.dim[1] else "groups of heads"
        for factor in self.of((query, 1)):
            yield Dimension(shared if factor in self.of((key, 1)) else "heads per group", (factor,))
        yield from self._named("length", (query, 2), keys_axis(node))
        yield from self._named("query length", (query, 2))
        yield from self._named("key length", keys_axis(node))
        yield from self._named("head size", (query, 3), (value, 3))
        yield from self._named("head size of Q and K", (query, 3))
        yield from self._named("head size of V", (value, 3))
        for pool, _ in self.repageable[node].pools if node in self.repageable else ():
            yield from self._named("page size", (pool, 2))

    def _fix(self, parts: Iterable[Extent | Factor]) -> None:
        for factor in _leaves(self._product(parts)):
            factor.is_fixed = True

    def _product(self, parts: Iterable[Extent | Factor]) -> list[Factor]:
        return [factor for part in parts for factor in ([part] if isinstance(part, Factor) else self.of(part))]

    def _relate(self, node: Node, relation: Relation) -> Sequence[Extent]:
        """Makes related axes share their factors, or follow each other. Returns the axes that this explains."""
        match relation:
            case Equal(axis, source, surplus):
                return self._follow(Blocks(axis, source, surplus=surplus))
            case Blocks():
                return self._follow(relation)
            case Product(axis, parts):
                _unify(self.of(axis), self._product(parts))
                return [axis]
            case Regrouping(source_axes, result_axes):
                _unify(self._product(source_axes), self._product(result_axes))
                return [*source_axes, *result_axes]
            case Window(image, result, step):
                if step == 1 and extent_of(image) == extent_of(result):
                    _unify(self.of(image), self.of(result))
                else:
                    self.windows.append(relation)
                return [image, result]
            case Pages():
                return self._page(node, relation)
            case PackedView(packed, ragged):
                self._views.append(relation)
                return [(packed, 0), (ragged, 0), (ragged, 2)]
            case Whole(axes):
                self._fix(axes)
        return []

    def _follow(self, blocks: Blocks) -> list[Extent]:
        axis, source = blocks.axis, blocks.source
        if blocks == Blocks(axis, source) and extent_of(axis) == extent_of(source):
            _unify(self.of(axis), self.of(source))
            return [axis]
        self.followers[axis] = blocks._replace(has_spare=False)  # its entries must stay in line
        count, spare = divmod(extent_of(source), blocks.block)
        if not spare:
            _unify(self.of(source), [Factor(count), Factor(blocks.block, is_fixed=True)])
        elif count:
            self._fix([source])
        return [axis]

    def _page(self, node: Node, pages: Pages) -> list[Extent]:
        sizes: list[Extent] = [(pool, 2) for pool, _ in pages.pools]
        if len(set(sizes)) < len(sizes) or any(self._uses.nodes_on(t) != [node] for t in chain(*pages.pools)):
            self._fix([pages.tokens])
            return []
        self.repageable[node] = pages
        if extent_of(sizes[0]) == extent_of(sizes[-1]):
            _unify(self.of(sizes[0]), self.of(sizes[-1]))
        return sizes

    def _tie_packed_views(self) -> dict[Factor, PackedView]:
        """Views of the same tokens must keep the same sequences. Where the tokens cannot follow those, none is cut."""
        groups: dict[tuple[Factor, ...], list[PackedView]] = defaultdict(list)
        for view in self._views:
            groups[tuple(self.of((view.packed, 0)))].append(view)
        following = {}
        for tokens, views in groups.items():
            batches = {(t.ragged_offset, t.dim[::2], t.ragged_offset_multiplier / token_stride(t)) for _, t in views}
            axes = [[factor for axis in (0, 2) for factor in self.of((t, axis))] for _, t in views]
            if len(batches) == len(tokens) == 1 and not tokens[0].is_fixed:
                following[tokens[0]] = views[0]
                for other in axes[1:]:
                    _unify(axes[0], other)
            else:
                self._fix(chain(tokens, *axes))
        return following


def _leaves(factors: Iterable[Factor]) -> list[Factor]:
    """Returns the factors that stand for these now, outermost first, without those of extent 1."""
    found, pending = [], list(factors)[::-1]
    while pending:
        factor = pending.pop()
        if factor.replacement:
            pending += reversed(factor.replacement)
        elif factor.extent > 1:
            found.append(factor)
    return found


def _unify(first: Sequence[Factor], second: Sequence[Factor]) -> None:
    """Makes two products of one size share their factors. Where neither divides the other, both become fixed."""
    while (first := _leaves(first)) and (second := _leaves(second)):
        small, large = sorted((first[0], second[0]), key=lambda factor: factor.extent)
        if large.extent % small.extent:
            for factor in (*first, *second):
                factor.is_fixed = True
            return
        if small is not large:
            small.is_fixed |= large.is_fixed
            large.replacement = small, Factor(large.extent // small.extent, large.is_fixed)
        first, second = _leaves(first)[1:], _leaves(second)[1:]
