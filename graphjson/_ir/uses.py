"""The use-def index: which node writes each tensor, and which nodes use it.

A node uses a tensor if it reads it on an input port, or if the tensor holds the ragged offsets, at any depth, of one of
the node's tensors.
"""

from collections.abc import Container, Iterable, Iterator

from graphjson._ir.node import Node, tensors_of
from graphjson._ir.tensor import Tensor


class Uses:
    """Indexes nodes, and `declared` tensors that belong to the graph even if no node refers to them.

    The index describes the nodes as they were given. Change them through a `Rewriter`, which keeps it true.
    """

    def __init__(self, nodes: Iterable[Node], declared: Iterable[Tensor] = ()) -> None:
        #: Set when a node that the index watches is changed by hand; see `Graph._uses`.
        self.is_stale = False
        self._producers: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, dict[Node, None]] = {}
        self._declared: set[Tensor] = set()
        #: For each offsets tensor, the tensors that have been ragged over it. Queries skip those that no longer are.
        self._ragged: dict[Tensor, dict[Tensor, None]] = {}
        for node in nodes:
            self.add(node)
        for tensor in declared:
            self.declare(tensor)

    def producer(self, tensor: Tensor) -> Node | None:
        return self._producers.get(tensor)

    def readers(self, tensor: Tensor) -> list[Node]:
        """Returns the nodes that have the tensor on an input port, each once."""
        return list(self._readers.get(tensor, ()))

    def nodes_on(self, tensor: Tensor) -> list[Node]:
        """Returns the tensor's producer, if it has one, and its readers."""
        return [*filter(None, [self.producer(tensor)]), *self.readers(tensor)]

    def consumers(self, tensor: Tensor) -> list[Node]:
        """Returns the nodes that use the tensor, each once: its readers, and then those that use it as offsets."""
        addressing = (node for ragged in self.ragged_over(tensor) for node in self.nodes_on(ragged))
        return list(dict.fromkeys([*self.readers(tensor), *addressing]))

    def is_used(self, tensor: Tensor) -> bool:
        """Returns whether a node reads the tensor, or a tensor of the graph is ragged over it."""
        return bool(self._readers.get(tensor)) or any(self.ragged_over(tensor))

    def ragged_over(self, offsets: Tensor) -> Iterator[Tensor]:
        """Yields the graph's tensors that are addressed through these offsets, the nearest first."""
        chain, seen = [offsets], {offsets}
        for outer in chain:
            for tensor in self._ragged.get(outer, ()):
                if tensor.ragged_offset is outer and tensor not in seen:
                    seen.add(tensor)
                    chain.append(tensor)
                    if tensor in self._declared or tensor in self._producers or self._readers.get(tensor):
                        yield tensor

    def backward_slice(
        self, wanted: Iterable[Tensor], known: Container[Tensor] = ()
    ) -> tuple[set[Node], dict[Tensor, None]]:
        """Returns the nodes that compute `wanted` when `known` is given, and the tensors that this takes."""
        nodes: set[Node] = set()
        needed: dict[Tensor, None] = {}
        pending: list[Tensor | None] = list(wanted)
        while pending:
            if (tensor := pending.pop()) is None or tensor in needed:
                continue
            needed[tensor] = None
            pending.append(tensor.ragged_offset)
            if tensor not in known and (node := self.producer(tensor)) and node not in nodes:
                nodes.add(node)
                pending += (*node.inputs.values(), *(result.ragged_offset for result in node.outputs.values()))
        return nodes, needed

    def add(self, node: Node) -> None:
        for tensor in node.inputs.values():
            self._readers.setdefault(tensor, {})[node] = None
        for tensor in node.outputs.values():
            self._producers[tensor] = node
        for tensor in tensors_of(node):
            self.link_offsets(tensor)

    def remove(self, node: Node) -> None:
        for tensor in node.inputs.values():
            self._readers[tensor].pop(node, None)
        for tensor in node.outputs.values():
            if self._producers.get(tensor) is node:
                del self._producers[tensor]

    def declare(self, tensor: Tensor) -> None:
        self._declared.add(tensor)
        self.link_offsets(tensor)

    def link_offsets(self, tensor: Tensor) -> None:
        """Records the tensor's chain of ragged offsets."""
        while (offsets := tensor.ragged_offset) is not None and tensor not in self._ragged.setdefault(offsets, {}):
            self._ragged[offsets][tensor] = None
            tensor = offsets
