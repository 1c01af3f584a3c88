"""Works out which axes of a graph are cut together, from the named axes of its ops and a few rules for the rest."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from graphjson._diagnostics import quote
from graphjson._ir import Dims, Graph, Node, Role, Tensor, Uses, connected, label, tensors_of
from graphjson._ir.layouts import nesting
from graphjson._ir.node import numbered
from graphjson._ir.ports import Axis
from graphjson._ir.strides import packed, same_layout
from graphjson._ops.attention import Attention, mx_block, page_tables
from graphjson._ops.attention.ports import KEYS
from graphjson._ops.block_scale import BlockScaling
from graphjson._ops.convolution import Convolution, Resample
from graphjson._ops.layout import Concatenate, PackedView, Reshape, Slice, packed_view
from graphjson._ops.matmul import TOKEN, TOKEN_INDEX, MoeGroupedMatmul
from graphjson._ops.rope import Rotation
from graphjson._passes.resize.extents import Extent
from graphjson._passes.resize.rules import scale_multiple
from graphjson._reduce.factors import Factor, Selection, fix, indices, leaves, unify
from graphjson._runtime.ragged import token_stride
from graphjson._runtime.rounding import Array


class Dimension(NamedTuple):
    """One or more factors of the same extent that are worth cutting alike."""

    name: str
    factors: tuple[Factor, ...]
    #: The elements of the named axis that one index stands for.
    unit: int = 1


class _Follower(NamedTuple):
    """An axis with an entry for each `block` of another, then `surplus` more, and padded to a `multiple`."""

    source: Extent
    block: int = 1
    surplus: int = 0
    multiple: int = 1


class _Window(NamedTuple):
    """A side of an image that a window slides along, and the side of the result."""

    result: Extent
    step: int


def name_of(tensor: Tensor) -> str:
    return quote(tensor.name) if tensor.name else label(tensor)


def extent_of(axis: Extent) -> int:
    subject, position = axis
    if isinstance(position, tuple):
        return position[1]
    assert isinstance(subject, Tensor)
    return subject.dim[position]


def keys_axis(node: Node) -> Extent:
    """Returns the axis of attention's keys, which no tensor has if they are paged."""
    assert isinstance(node.op, Attention)
    return node, (KEYS.name, node.op.sizes(node).key_length)


class Axes:
    """Holds the factors of every axis of a resolved graph. An axis that no rule explains is fixed."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._uses = graph, Uses(graph.nodes)
        self._factors: dict[Extent, Factor] = {}
        self._followers: dict[Extent, _Follower] = {}
        self._windows: list[tuple[Extent, _Window]] = []
        for tensor in graph.tensors:
            if tensor.ragged_offset:
                self._followers[tensor.ragged_offset, 0] = _Follower((tensor, 0), surplus=1)
        for node in graph.nodes:
            explained = {*self._tie_named(node), *self._apply_rules(node)}
            axes = ((tensor, axis) for tensor in tensors_of(node) for axis in range(len(tensor.dim)))
            fix(factor for axis in axes if axis not in explained for factor in self.of(axis))
        for image, window in reversed(self._windows):
            if len(self.of(image)) != 1 or len(self.of(window.result)) > 1 or self.of(image)[0].is_fixed:
                fix(self.of(image) + self.of(window.result))
        #: The axes of packed tokens, each with a view whose sequences it follows.
        self.packed_tokens = self._tie_packed_views()

    def of(self, axis: Extent) -> list[Factor]:
        return leaves([self._factors.setdefault(axis, Factor(extent_of(axis)))])

    def kept(self, axis: Extent, selection: Selection) -> Array:
        """Returns the indices of an axis that a completed selection keeps."""
        if (follower := self._followers.get(axis)) is None:
            return indices(self.of(axis), selection)
        source = self.kept(follower.source, selection)
        if len(source) == extent_of(follower.source):
            return np.arange(extent_of(axis))
        chosen = np.unique(source // follower.block)
        size = -(-len(chosen) // follower.multiple) * follower.multiple + follower.surplus
        return np.append(chosen, chosen[-1] + 1 + np.arange(size - len(chosen))).clip(max=extent_of(axis) - 1)

    def completed(self, selection: Selection) -> Selection:
        """Adds the parts of images that the selected parts of convolutions' and poolings' results depend on."""
        complete = dict(selection)
        for image, (result, step) in reversed(self._windows):
            for factor in (factor for factor in self.of(result) if factor in complete):
                first, last = complete[factor][0], complete[factor][-1]
                complete[factor] = range(first, last + 1)
                stop = extent_of(image) - (factor.extent - 1 - last) * step
                complete[self.of(image)[0]] = range(first * step, max(stop, first * step + 1))
        return {factor: kept for factor, kept in complete.items() if kept and kept[-1] < factor.extent}

    def dimensions(self) -> list[Dimension]:
        """Returns everything that can be cut: what attention names, and then the other axes from the longest down."""
        following = {factor for image, _ in self._windows for factor in self.of(image)} | self.packed_tokens.keys()
        found: dict[frozenset[Factor], Dimension] = {}
        attention = [each for node in self.graph.nodes if node.op.is_attention for each in self._of_attention(node)]
        axes = [(tensor, axis) for tensor in self.graph.tensors for axis in range(len(tensor.dim))]
        others = [
            each
            for tensor, axis in axes
            if (tensor, axis) not in self._followers
            for each in self._named(f"axis {axis} of {name_of(tensor)}", (tensor, axis))
        ]
        for dimension in attention + sorted(others, key=lambda each: -each.factors[0].extent):
            if not any(factor.is_fixed or factor in following for factor in dimension.factors):
                found.setdefault(frozenset(dimension.factors), dimension)
        return list(found.values())

    def can_repage(self, node: Node) -> bool:
        """Returns whether the node's pools and page tables are inputs that nothing else reads."""
        pools = [node[pool] for pool in page_tables(node)]
        tensors = pools + [node[table] for table in page_tables(node).values()]
        return len(set(pools)) == len(pools) and all(self._uses.nodes_on(tensor) == [node] for tensor in tensors)

    def _named(self, name: str, first: Extent, second: Extent | None = None) -> Iterator[Dimension]:
        own, other = self.of(first), self.of(second or first)
        if [factor.extent for factor in own] == [factor.extent for factor in other]:
            for pair in zip(own, other, strict=True):
                yield Dimension(name, tuple(dict.fromkeys(pair)), extent_of(first) // pair[0].extent)

    def _of_attention(self, node: Node) -> Iterator[Dimension]:
        query, key, value = node["Q"], node["K"], node["V"]
        yield from self._named("batch", (query, 0))
        for factor in self.of((query, 1)):
            is_grouped = key.dim[1] != query.dim[1]
            name = (
                "heads per group" if factor not in self.of((key, 1)) else "groups of heads" if is_grouped else "heads"
            )
            yield Dimension(name, (factor,))
        yield from self._named("length", (query, 2), keys_axis(node))
        yield from self._named("query length", (query, 2))
        yield from self._named("key length", keys_axis(node))
        yield from self._named("head size", (query, 3), (value, 3))
        yield from self._named("head size of Q and K", (query, 3))
        yield from self._named("head size of V", (value, 3))
        for pool in page_tables(node):
            yield from self._named("page size", (node[pool], 2))

    def _tie_named(self, node: Node) -> Iterator[Extent]:
        for port, named in node.op.axes(node).items():
            for position, (axis, extent) in enumerate(zip(named, node[port].dim if port in node else (), strict=False)):
                if not isinstance(axis, Axis):
                    continue
                yield (own := (node[port], position))
                if axis.tile > 1 and isinstance(node.op, Attention):
                    self._follow(own, (node, (axis.name, getattr(node.op.sizes(node), axis.name))), axis.tile)
                elif axis.surplus:
                    self._followers[own] = _Follower((node, (axis.name, extent - axis.surplus)), surplus=axis.surplus)
                else:
                    unify(self.of(own), self.of((node, (axis.name, extent))))

    def _follow(self, axis: Extent, source: Extent, block: int, multiple: int = 1) -> None:
        self._followers[axis] = _Follower(source, block, multiple=multiple)
        count, spare = divmod(extent_of(source), block)
        if not spare:
            unify(self.of(source), [Factor(count), Factor(block, is_fixed=True)])
        elif count:
            fix(self.of(source))

    def _apply_rules(self, node: Node) -> Iterator[Extent]:
        """Relates the axes that names cannot, and yields each of them."""
        op = node.op
        if isinstance(op, Attention):
            yield from self._attention(node)
        elif isinstance(op, Convolution | Resample):
            yield from self._sliding(op, node)
        elif view := packed_view(node):
            yield from ((view.packed, 0), (view.ragged, 0), (view.ragged, 2))
        elif isinstance(op, Reshape):
            yield from self._reshape(op, node)
        elif isinstance(op, Slice):
            for axis, taken in enumerate(op.ranges()):
                if taken.step == 1:
                    yield from self._share_inner(axis, [node["X"], node["Y"]], taken.start)
        elif isinstance(op, Concatenate):
            yield from self._share_inner(op.axis or 0, [node["Y"], *numbered(node.inputs)])
        elif isinstance(op, BlockScaling):
            yield from self._scales(node["scale"], node["X"], op.block(node))
        elif isinstance(op, Rotation):
            data = node[op.inputs.required[0]]
            self._followers[node["FREQS"], 0] = _Follower((data, 2))
            pairs = Factor(data.dim[3] // 2, is_fixed=op.rope_dim not in (0, data.dim[3]))
            unify(self.of((data, 3)), [Factor(2, is_fixed=True), pairs])
            if pairs.is_fixed:
                fix(self.of((data, 3)) + self.of((node["FREQS"], 3)))
        elif isinstance(op, MoeGroupedMatmul):
            if TOKEN_INDEX in node:
                fix(factor for _, index in connected(node, Role.INDEX) for factor in self.of((index, 1)))
                fix(self.of((node[TOKEN], 1)))
            else:
                unify(self.of((node[TOKEN], 1)), self.of((node["Output"], 1)))
                yield node["Output"], 1
        for _, offsets in connected(node, Role.GROUP_OFFSETS):
            self._groups(node, offsets)

    def _tie_packed_views(self) -> dict[Factor, PackedView]:
        """Views of the same tokens must keep the same sequences. Where the tokens cannot follow those, none is cut."""
        groups: dict[tuple[Factor, ...], list[PackedView]] = defaultdict(list)
        for view in filter(None, map(packed_view, self.graph.nodes)):
            groups[tuple(self.of((view.packed, 0)))].append(view)
        following = {}
        for tokens, views in groups.items():
            batches = {(t.ragged_offset, t.dim[::2], t.ragged_offset_multiplier / token_stride(t)) for _, t in views}
            axes = [[factor for axis in (0, 2) for factor in self.of((t, axis))] for _, t in views]
            if len(batches) == len(tokens) == 1 and not tokens[0].is_fixed:
                following[tokens[0]] = views[0]
                for other in axes[1:]:
                    unify(axes[0], other)
            else:
                fix(chain(tokens, *axes))
        return following

    def _groups(self, node: Node, offsets: Tensor) -> None:
        """Lets offsets that close with the last group's end follow the groups. Several groups to an expert stay."""
        (result,) = node.outputs.values()
        groups = (node["Weight"] if isinstance(node.op, MoeGroupedMatmul) else result), 0
        if offsets.dim[0] == extent_of(groups) + 1:
            self._followers[offsets, 0] = _Follower(groups, surplus=1)
        elif offsets.dim[0] != extent_of(groups):
            fix(self.of(groups) + self.of((offsets, 0)))

    def _attention(self, node: Node) -> Iterator[Extent]:
        query = node["Q"]
        for shared in (node["K"], node["V"]):
            unify(self.of((query, 1)), [*self.of((shared, 1)), Factor(query.dim[1] // shared.dim[1])])
        for port, scale in connected(node, Role.BLOCK_SCALE):
            yield from self._scales(scale, node[port.like or port], mx_block(node, port))
        pools = [node[pool] for pool in page_tables(node)]
        if pools and not self.can_repage(node):
            fix(self.of(keys_axis(node)))
        elif pools:
            yield from ((pool, 2) for pool in pools)
            if pools[0].dim[2] == pools[-1].dim[2]:
                unify(self.of((pools[0], 2)), self.of((pools[-1], 2)))

    def _scales(self, scale: Tensor, data: Tensor, block: Dims) -> Iterator[Extent]:
        for axis, size in enumerate(block):
            multiple = scale_multiple(scale, axis, block)
            if size == multiple == 1 and scale.dim[axis] == data.dim[axis]:
                unify(self.of((scale, axis)), self.of((data, axis)))
            else:
                self._follow((scale, axis), (data, axis), size, multiple)
            yield scale, axis

    def _sliding(self, op: Convolution | Resample, node: Node) -> Iterator[Extent]:
        if isinstance(op, Convolution):
            image, weight, result = (node[port] for port in op.operands)
            groups = Factor(image.dim[1] // weight.dim[1])
            unify(self.of((image, 1)), [groups, *self.of((weight, 1))])
            unify(self.of((weight, 0)), [groups, Factor(weight.dim[0] // groups.extent)])
        elif op.interpolates:
            return
        else:
            image, result = node["X"], node["Y"]
        for axis, step in enumerate(op.stride, start=2):
            yield from ((image, axis), (result, axis))
            if step == 1 and image.dim[axis] == result.dim[axis]:
                unify(self.of((image, axis)), self.of((result, axis)))
            else:
                self._windows.append(((image, axis), _Window((result, axis), step)))

    def _reshape(self, op: Reshape, node: Node) -> Iterator[Extent]:
        both, is_logical = (node["X"], node["Y"]), op.reshape_mode == "LOGICAL"
        is_packed = all(same_layout(t.dim, t.stride, packed(t.dim, nesting(t))) for t in both)
        if (is_logical or is_packed) and len({prod(t.dim) for t in both}) == 1:
            sides = [[(t, axis) for axis in (range(len(t.dim)) if is_logical else nesting(t))] for t in both]
            unify(*([factor for axis in side for factor in self.of(axis)] for side in sides))
            yield from sides[0] + sides[1]

    def _share_inner(self, axis: int, tensors: list[Tensor], start: int = 0) -> Iterator[Extent]:
        """Treats the pieces of an axis as fixed numbers of one common run, such as Q, K and V in a packed QKV."""
        common = Factor(gcd(start, *(tensor.dim[axis] for tensor in tensors)))
        for tensor in tensors:
            unify(self.of((tensor, axis)), [Factor(tensor.dim[axis] // common.extent, is_fixed=True), common])
            yield tensor, axis
