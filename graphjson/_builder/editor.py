"""What lets a graph be changed one node at a time, each change checked in constant time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from graphjson._diagnostics import Finding, GraphError
from graphjson._diagnostics.rules import structure, tensors
from graphjson._ir.arguments import refusal, wrong_value
from graphjson._ir.graph import Graph
from graphjson._ir.op import Node, Op
from graphjson._ir.tensor import Tensor, label
from graphjson._verify import check
from graphjson._verify.nodes import Verifier
from graphjson._verify.ragged import check_ragged, check_shared_offsets
from graphjson._verify.tensors import check_declared, check_filled


@contextmanager
def restored_on_error(objects: Iterable[Any]) -> Iterator[None]:
    """Puts back the attributes of tensors, nodes and graphs. Code inside must replace containers, not change them."""
    saved = [(item, _attributes(item)) for item in objects]
    try:
        yield
    except BaseException:
        for item, values in saved:
            for key, value in values.items():
                setattr(item, key, value)
        raise


def _attributes(item: Any) -> dict[str, object]:
    return dict(vars(item)) if isinstance(item, Graph) else {key: getattr(item, key) for key in item.__slots__}


def infer_in_place(graph: Graph) -> None:
    """Makes the graph what `resolve` makes of it, but for the uids. Its tensors and nodes stay the same objects."""
    checked = check(graph)
    resolved = checked.require()
    origin: dict[Any, Any] = checked.analysis.origins()
    for filled, tensor in origin.items():
        if isinstance(tensor, Tensor):
            if not (len(tensor.dim) == len(tensor.stride) == 1 and tensor.scalar is None):  # offsets stay [n]
                tensor.dim, tensor.stride = filled.dim, filled.stride
            tensor.data_type = filled.data_type
            tensor.ragged_offset = origin.get(filled.ragged_offset)
            tensor.ragged_offset_multiplier = filled.ragged_offset_multiplier
    for node in resolved.nodes:
        origin[node].op = node.op
        origin[node].inputs = {port: origin[tensor] for port, tensor in node.inputs.items()}
    graph.nodes = [origin[node] for node in resolved.nodes]


class Editor:
    """An index of a valid, inferred graph. A change is first verified, which may raise, and then committed."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producer: dict[Tensor, Node] = {}
        self.readers: dict[Tensor, list[Node]] = {}
        #: Nodes with equal attributes share an Op, which is then validated and serialized once.
        self.ops: dict[str, Op] = {}
        #: Ascends along `graph.nodes`. A node with no entry was folded away, and returns when its result is used.
        self._position: dict[Node, int] = {}
        self._next_position = 0
        #: For each offsets tensor, a copy of the first tensor that was ragged over it.
        self._first_ragged: dict[Tensor, Tensor] = {}
        for node in graph.nodes:
            self._index(node)
        for tensor in graph.tensors:
            self.commit_offsets(tensor)

    @property
    def is_current(self) -> bool:
        """False once the caller has added to or taken from `graph.nodes`."""
        return len(self._position) == len(self.graph.nodes)

    def is_read(self, tensor: Tensor) -> bool:
        return tensor in self.readers or tensor in self._first_ragged

    def nodes_on(self, tensor: Tensor) -> list[Node]:
        """The node that writes the tensor, if any, and those that read it."""
        return [*filter(None, [self.producer.get(tensor)]), *self.readers.get(tensor, ())]

    def own(self, what: str, tensor: object) -> Tensor:
        """The argument, if it is a tensor of this graph."""
        if not isinstance(tensor, Tensor):
            raise wrong_value(what, tensor, "a Tensor")
        if tensor._owner is not self.graph:
            help = "Use this graph's tensor; clone() returns the map from each original to its copy."
            raise refusal(structure.DANGLING_PORT, f"{what}, {label(tensor)}, is not a tensor of this graph", help)
        if tensor.is_virtual and tensor not in self.producer:
            message = f"{what}, {label(tensor)}, is virtual, and its node is no longer in the graph"
            raise refusal(structure.VIRTUAL_NEVER_PRODUCED, message, "Compute it again.")
        return tensor

    def verify(self, node: Node) -> None:
        """Fills in the node's outputs, or raises the validator's errors."""
        verifier = Verifier(self.graph.context, self.graph._envelope.cudnn_backend_version)
        self._raise_errors(verifier.verify(node))
        ragged = [tensor for tensor in node.outputs.values() if tensor.ragged_offset]
        if ragged:
            self._verify_sharing(ragged)

    def add_input(self, tensor: Tensor) -> Tensor:
        if tensor.data_type is None:
            raise refusal(tensors.MISSING_TYPE, f"{label(tensor)} has no data_type, and the context has none")
        self._raise_errors([check_declared(tensor)])
        if tensor.ragged_offset:
            self._raise_errors([check_ragged(tensor, tensor.ragged_offset)])
            self._verify_sharing([tensor])
        self._raise_errors([check_filled(tensor, is_output=False)])
        tensor._owner = self.graph
        self.graph._declared.append(tensor)
        self.commit_offsets(tensor)
        return tensor

    def _verify_sharing(self, ragged: list[Tensor]) -> None:
        earlier = [self._first_ragged[t.ragged_offset] for t in ragged if t.ragged_offset in self._first_ragged]
        self._raise_errors(check_shared_offsets(earlier + ragged))

    @staticmethod
    def _raise_errors(findings: Iterable[Finding | None]) -> None:
        if errors := [finding.diagnostic() for finding in findings if finding and finding.is_error]:
            raise GraphError(errors)

    def commit(self, node: Node) -> None:
        for tensor in node.inputs.values():
            self.revive(tensor)
            tensor._owner = self.graph
        self.graph.nodes.append(node)
        self._index(node)
        for tensor in node.outputs.values():
            tensor._owner = self.graph
            self.commit_offsets(tensor)

    def commit_offsets(self, tensor: Tensor) -> None:
        if tensor.ragged_offset and tensor.ragged_offset not in self._first_ragged:
            self.revive(tensor.ragged_offset)
            self._first_ragged[tensor.ragged_offset] = copy(tensor)

    def _index(self, node: Node) -> None:
        self._place(node)
        for tensor in node.inputs.values():
            self.readers.setdefault(tensor, []).append(node)
        for tensor in node.outputs.values():
            self.producer[tensor] = node

    def _place(self, node: Node) -> None:
        self._position[node] = self._next_position
        self._next_position += 1

    def fold_away(self, chain: list[Node]) -> None:
        """Takes out of the graph, last first, those nodes of a chain of views that nothing else needs."""
        nodes, position = self.graph.nodes, self._position
        for node in chain:
            result = node["Y"]
            if result in self._first_ragged or any(reader in position for reader in self.readers.get(result, ())):
                return
            if node in position:
                del nodes[bisect_left(nodes, position[node], key=position.__getitem__)], position[node]

    def revive(self, tensor: Tensor) -> None:
        """Puts back the nodes that compute the tensor, if they were folded away."""
        chain = []
        while (node := self.producer.get(tensor)) and node not in self._position:
            chain.append(node)
            tensor = node["X"]
        for node in reversed(chain):
            self.graph.nodes.append(node)
            self._place(node)
