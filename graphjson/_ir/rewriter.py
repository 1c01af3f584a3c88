"""Changes a graph's nodes and ports one at a time, without building its index again after each."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphjson._ir.graph import Graph
from graphjson._ir.node import Node
from graphjson._ir.tensor import Tensor


class Rewriter:
    """Changes a graph in place and keeps its use-def index true. It verifies nothing.

    A new node's `origin` is the node that it stands for, so that findings and listings can name what the user wrote.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses = graph, graph._uses()
        self.origins: dict[Node, Node] = {}

    def append(self, node: Node) -> None:
        self._insert(len(self.graph.nodes), node)

    def insert_before(self, anchor: Node, node: Node) -> None:
        self._insert(self._position(anchor), node)
        self.origins[node] = self.origins.get(anchor, anchor)

    def insert_after(self, anchor: Node, node: Node) -> None:
        self._insert(self._position(anchor) + 1, node)
        self.origins[node] = self.origins.get(anchor, anchor)

    def erase(self, node: Node) -> None:
        with self._changing():
            del self.graph.nodes[self._position(node)]
            self.uses.remove(node)

    def set_port(self, node: Node, port: str, tensor: Tensor | None) -> None:
        """Puts a tensor on one of the node's ports. None removes the port."""
        side = node.outputs if port in node.outputs or port in node.op.outputs.names else node.inputs
        with self._changing():
            self.uses.remove(node)
            if tensor is None:
                del side[port]
            else:
                side[str(port)] = tensor
            self.uses.add(node)

    def declare(self, tensor: Tensor) -> None:
        """Makes the tensor part of the graph, even if no node refers to it."""
        self.graph._declared.append(tensor)
        self.uses.declare(tensor)

    def _insert(self, position: int, node: Node) -> None:
        with self._changing():
            self.graph.nodes.insert(position, node)
            self.graph._watch(node)
            self.uses.add(node)

    def _position(self, node: Node) -> int:
        nodes = self.graph.nodes  # most edits are near the end
        return next(position for position in reversed(range(len(nodes))) if nodes[position] is node)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        assert not self.uses.is_stale, "the graph was changed behind its rewriter's back"
        yield
        self.uses.is_stale = False
