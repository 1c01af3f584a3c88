"""The terms in which an op states how the axes of a node relate.

One solver reads them, to carry the new extents of a resize or the kept indices of a cut through a graph. It knows no
kind of node. An axis that is in no relation keeps its extent, unless inference gives it another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphjson._ir.node import Node
from graphjson._ir.ports import Axis
from graphjson._ir.tensor import Tensor

TensorAxis = tuple[Tensor, int]
#: An axis of a tensor, or all the axes of a node that have one name and one extent.
Extent = TensorAxis | tuple[Node, tuple[str, int]]


@dataclass(eq=False)
class Factor:
    """A part of an axis, such as the number of query heads that share one head of keys."""

    extent: int
    #: Whether it must be kept whole.
    is_fixed: bool = False
    #: The factors, outermost first, that stand for this one since it was split or merged.
    replacement: Sequence["Factor"] = ()


class Equal(NamedTuple):
    """`axis` has an entry for each one of `source`, and then `surplus` more. Either decides the other."""

    axis: TensorAxis
    source: Extent
    surplus: int = 0


class Blocks(NamedTuple):
    """`axis` follows `source`. It has an entry for each `block`, padded to a `multiple`, and then `surplus` more."""

    axis: TensorAxis
    source: Extent
    block: int = 1
    multiple: int = 1
    surplus: int = 0
    #: Whether it may have any number of further entries, which nothing reads.
    has_spare: bool = False

    def length(self, entries: int) -> int:
        return -(-entries // self.multiple) * self.multiple + self.surplus


class Product(NamedTuple):
    """`axis` is the product of `parts`, outermost first. If its extent changes, `follower` makes up for that."""

    axis: TensorAxis
    parts: Sequence[TensorAxis | Factor]
    follower: TensorAxis | None = None


class Regrouping(NamedTuple):
    """Two lists of axes, outermost first, count the same elements in the same order."""

    source: Sequence[TensorAxis]
    result: Sequence[TensorAxis]


class Window(NamedTuple):
    """A window slides along `image`, which has `padding` in all. `result` has an entry for each position."""

    image: TensorAxis
    result: TensorAxis
    step: int
    padding: int
    #: The window's size, or the axis of the filter that has it.
    taps: TensorAxis | int
    dilation: int = 1


class Pages(NamedTuple):
    """Pools of [pages, heads, page size, width] hold the entries of `tokens`. Each comes with its table of pages."""

    tokens: Extent
    pools: Sequence[tuple[Tensor, Tensor]]


class PackedView(NamedTuple):
    """The two sides of graphjson's own kind of RESHAPE. Row i of sequence n of `ragged` is token `start + i` of
    `packed`, where `start` is the sequence's offset in units of the ragged tensor's token stride.
    """

    packed: Tensor
    ragged: Tensor


class Folded(NamedTuple):
    """Only the extents of 1 on `port` say which axes of `source` the node folds."""

    source: Tensor
    port: str


class Whole(NamedTuple):
    """No index of these axes can be left out without changing what the others mean."""

    axes: Sequence[TensorAxis]


Relation = Equal | Blocks | Product | Regrouping | Window | Pages | PackedView | Folded | Whole


def extent_of(axis: Extent) -> int:
    subject, position = axis
    if isinstance(position, tuple):
        return position[1]
    assert isinstance(subject, Tensor)
    return subject.dim[position]


def all_axes(tensor: Tensor) -> list[TensorAxis]:
    return [(tensor, axis) for axis in range(len(tensor.dim))]


def relations_of(node: Node) -> Iterator[Relation]:
    """Yields the relations of a valid node: those that the names of its axes give, and then its op's own."""
    for port, named in node.op.axes(node).items():
        for own, axis in zip(all_axes(node[port]) if port in node else (), named, strict=False):
            if isinstance(axis, Axis) and axis.tile == 1 and (extent_of(own) > 1 or not axis.broadcasts):
                yield Equal(own, (node, (axis.name, extent_of(own) - axis.surplus)), axis.surplus)
    yield from node.op.relations(node)


def offset_relations(tensors: Sequence[Tensor]) -> list[Equal]:
    """Returns that ragged offsets have an entry for each sequence, and one for the end."""
    return [Equal((tensor.ragged_offset, 0), (tensor, 0), 1) for tensor in tensors if tensor.ragged_offset]
