"""A graph: nodes linked by the tensors that they share. It knows nothing of JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Self

from graphjson._ir.dtypes import DataType
from graphjson._ir.op import Node
from graphjson._ir.tensor import Kept, Tensor, ownerless_copy

#: The newest cudnn-frontend whose documents graphjson knows, as major * 10000 + minor * 100 + patch.
NEWEST_FRONTEND = 13501
NO_BACKEND = "0.0.0"


@dataclass(frozen=True, slots=True)
class Context:
    """Graph-wide defaults."""

    io_data_type: DataType | None = None
    intermediate_data_type: DataType | None = None
    compute_data_type: DataType | None = None
    name: str = ""
    sm_count: int = -1
    is_dynamic_shape_enabled: bool = False
    is_override_shape_enabled: bool = False
    _kept: Kept | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Envelope:
    """Who wrote a graph, and how. None of it is part of the graph's meaning."""

    gid: int = 1
    cudnn_frontend_version: int = NEWEST_FRONTEND
    cudnn_backend_version: str = NO_BACKEND
    #: The uids of a tensor table that was not in ascending order.
    table_order: tuple[int, ...] = ()
    kept: Kept | None = None


_NO_DEFAULTS = Context()
_OWN_ENVELOPE = Envelope()


class Graph:
    """Nodes, in the order in which they are written, and the defaults that they share."""

    def __init__(self, nodes: Iterable[Node] = (), context: Context | None = None) -> None:
        self.nodes = list(nodes)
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
        """The tensors that the caller supplies: used, not produced, and with no value in the graph."""
        used = with_offsets(tensor for node in self.nodes for tensor in _ports(node))
        produced = producers(self)
        return [t for t in used if t not in produced and not t.is_virtual and t.scalar is None]

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that nodes write into the caller's buffers."""
        return [tensor for tensor in producers(self) if not tensor.is_virtual]

    def clone(self) -> tuple[Self, dict[Tensor, Tensor]]:
        """An independent copy, and the map from each tensor to its copy. The nodes keep their order."""
        twin = type(self)()
        copies = copy_into(twin, self, reachable(self, peer_stats=True))
        for tensor in copies.values():
            tensor._owner = twin
        return twin, copies

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def copy_into(twin: Graph, graph: Graph, tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Fill an empty graph with a copy of another, and give the copy of each of its `tensors`. These have no owner."""
    copies = {tensor: ownerless_copy(tensor) for tensor in tensors}
    for tensor in copies.values():
        if tensor.ragged_offset is not None:
            tensor.ragged_offset = copies[tensor.ragged_offset]
    for node in graph.nodes:
        inputs, outputs = {}, {}  # on a few ports, loops are faster than comprehensions
        for port, tensor in node.inputs.items():
            inputs[port] = copies[tensor]
        for port, tensor in node.outputs.items():
            outputs[port] = copies[tensor]
        peers = node.peer_stats and tuple(copies[tensor] for tensor in node.peer_stats)
        twin.nodes.append(Node(node.op, inputs, outputs, node.name, peers, node._kept))
    twin.context, twin._envelope = graph.context, graph._envelope
    twin._declared = [copies[tensor] for tensor in graph._declared]
    return copies


def _ports(node: Node) -> Iterator[Tensor]:
    yield from node.inputs.values()
    yield from node.outputs.values()


def with_offsets(tensors: Iterable[Tensor]) -> dict[Tensor, None]:
    """The tensors and then their ragged offsets, to any depth and each once, as an ordered set."""
    found = dict.fromkeys(tensors)
    for tensor in list(found):
        offsets = tensor.ragged_offset
        while offsets is not None and offsets not in found:
            found[offsets] = None
            offsets = offsets.ragged_offset
    return found


def reachable(graph: Graph, *, peer_stats: bool = False) -> dict[Tensor, None]:
    """The graph's tensors as an ordered set. Documents hold `peer_stats` in their nodes, not in the table."""
    roots: list[Tensor] = []
    for node in graph.nodes:
        roots += node.inputs.values()
        roots += node.outputs.values()
        if node.peer_stats:
            roots += node.peer_stats if peer_stats else filter(None, (peer.ragged_offset for peer in node.peer_stats))
    return with_offsets(roots + graph._declared)


def producers(graph: Graph) -> dict[Tensor, Node]:
    """The node that writes each computed tensor."""
    return {tensor: node for node in graph.nodes for tensor in node.outputs.values()}


def uids(tensors: Iterable[Tensor]) -> dict[Tensor, int]:
    """Each tensor's uid: its own, or else the smallest positive one that is free. The tensors are not changed."""
    given = {tensor: tensor.uid for tensor in tensors}
    if None not in given.values():
        return given  # type: ignore[return-value]
    taken = set(given.values())
    free = (uid for uid in count(1) if uid not in taken)
    return {tensor: next(free) if uid is None else uid for tensor, uid in given.items()}
