"""A graph is a list of nodes, linked by the tensors that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Self

from graphjson._ir.dtypes import DataType
from graphjson._ir.node import Node, connected, node_over, tensors_of
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.tensor import ExtraFields, Tensor, ownerless_copy, pack_extra, unpack_extra
from graphjson._ir.uses import Uses
from graphjson._ir.watched import WatchedDict, WatchedList

#: The newest cudnn-frontend whose documents graphjson knows, as major * 10000 + minor * 100 + patch.
NEWEST_FRONTEND = 13501
NO_BACKEND = "0.0.0"


@dataclass(frozen=True, slots=True)
class Context:
    """The graph-wide defaults of a document, under their names in it. A type of None gives no default."""

    __module__ = "graphjson"

    io_data_type: DataType | None = None
    intermediate_data_type: DataType | None = None
    compute_data_type: DataType | None = None
    name: str = ""
    sm_count: int = -1
    is_dynamic_shape_enabled: bool = False
    is_override_shape_enabled: bool = False
    _extra: ExtraFields | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self._extra:
            object.__setattr__(self, "_extra", unpack_extra(self._extra))

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, plain_fields(self)


@dataclass(frozen=True, slots=True)
class Envelope:
    """Records who wrote a document, and how. None of it is part of the graph's meaning."""

    gid: int = 1
    cudnn_frontend_version: int = NEWEST_FRONTEND
    cudnn_backend_version: str = NO_BACKEND
    #: The uids of a tensor table that was not in ascending order.
    table_order: tuple[int, ...] = ()
    extra: ExtraFields | None = None

    def __post_init__(self) -> None:
        if self.extra:
            object.__setattr__(self, "extra", unpack_extra(self.extra))


def plain_fields(record: Context | Envelope) -> tuple[Any, ...]:
    """Returns the arguments that make the record again, with no private class among them."""
    return tuple(pack_extra(getattr(record, entry.name)) for entry in fields(record))


_NO_DEFAULTS = Context()
_OWN_ENVELOPE = Envelope()


class Graph:
    """Holds nodes, in the order in which they are written, and the defaults that they share."""

    _index: Uses | None = None

    def __init__(self, nodes: Iterable[Node] = (), context: Context | None = None) -> None:
        self.nodes: list[Node] = WatchedList(nodes)
        self.context = context or _NO_DEFAULTS
        #: Tensors that belong to the graph even if nothing refers to them.
        self._declared: list[Tensor] = []
        self._envelope = _OWN_ENVELOPE

    @property
    def tensors(self) -> list[Tensor]:
        """Each tensor once: those on ports, the unused ones, and their ragged offsets to any depth."""
        return list(reachable(self))

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that the caller supplies: those that are used, not produced, and have no value in the graph."""
        used = with_offsets(tensor for node in self.nodes for tensor in tensors_of(node))
        produced = set(self.outputs)
        return [t for t in used if t not in produced and not t.is_virtual and t.scalar is None]

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that nodes write into the caller's buffers."""
        return list({t: None for node in self.nodes for t in node.outputs.values() if not t.is_virtual})

    def _uses(self) -> Uses:
        """Returns the graph's own index. It is made again after any change to the nodes or their ports by hand."""
        if self._index:
            is_watched = getattr(self.nodes, "watcher", None) is self._index
            if is_watched and not self._index.is_stale:
                return self._index
            self._index.is_stale = True
        if not isinstance(self.nodes, WatchedList):
            self.nodes = WatchedList(self.nodes)
        index = self._index = self.nodes.watcher = Uses(self.nodes, self._declared)
        for node in self.nodes:
            self._watch(node)
        return index

    def _watch(self, node: Node) -> None:
        for side in (node.inputs, node.outputs):
            assert isinstance(side, WatchedDict) and self._index
            side.watcher = self._index

    def clone(self) -> tuple[Self, dict[Tensor, Tensor]]:
        """Returns an independent copy, and the map from each tensor to its copy. The nodes keep their order."""
        twin = type(self)()
        copies = copy_into(twin, self, reachable(self, peer_stats=True))
        for tensor in copies.values():
            tensor._owner = twin
        return twin, copies

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def copy_into(twin: Graph, graph: Graph, tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Fills an empty graph with a copy of another, and returns the copy of each of its `tensors`, with no owner."""
    copies = {tensor: ownerless_copy(tensor) for tensor in tensors}
    for tensor in copies.values():
        if tensor.ragged_offset is not None:
            tensor.ragged_offset = copies[tensor.ragged_offset]
    twin.nodes = WatchedList([node_over(node, copies) for node in graph.nodes])
    twin.context, twin._envelope = graph.context, graph._envelope
    twin._declared = list(map(copies.__getitem__, graph._declared))
    return copies


def with_offsets(tensors: Iterable[Tensor]) -> dict[Tensor, None]:
    """Returns the tensors and then their ragged offsets, to any depth, as an ordered set."""
    found = dict.fromkeys(tensors)
    for tensor in list(found):
        offsets = tensor.ragged_offset
        while offsets is not None and offsets not in found:
            found[offsets] = None
            offsets = offsets.ragged_offset
    return found


def reachable(graph: Graph, *, peer_stats: bool = False) -> dict[Tensor, None]:
    """Returns the graph's tensors as an ordered set. Documents hold `peer_stats` in their nodes, not in the table."""
    roots: list[Tensor] = []
    for node in graph.nodes:
        roots += node.inputs.values()
        roots += node.outputs.values()
        if node.peer_stats:
            roots += node.peer_stats if peer_stats else filter(None, (peer.ragged_offset for peer in node.peer_stats))
    return with_offsets(roots + graph._declared)


def index_tensors(graph: Graph) -> list[Tensor]:
    """Returns the tensors whose values say where other values are: offsets at any depth, lengths and indices."""
    offsets = [tensor.ragged_offset for tensor in graph.tensors if tensor.ragged_offset]
    return offsets + [tensor for node in graph.nodes for _, tensor in connected(node, *INDEX_ROLES)]


def uids(tensors: Iterable[Tensor]) -> dict[Tensor, int]:
    """Returns each tensor's own uid, or else the smallest positive one that is free. The tensors are not changed."""
    given = {tensor: tensor.uid for tensor in tensors}
    taken = set(given.values())
    free = (uid for uid in count(1) if uid not in taken)
    return {tensor: next(free) if uid is None else uid for tensor, uid in given.items()}
