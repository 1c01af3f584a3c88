"""Adds nodes and tensors to a valid graph one at a time, and verifies each in constant time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from graphjson._diagnostics import Finding, GraphError
from graphjson._diagnostics.rules import structure, tensors
from graphjson._ir import Graph, Node, Rewriter, Tensor, Uses, label
from graphjson._ir.arguments import graph_error, wrong_value
from graphjson._ir.watched import WatchedList
from graphjson._verify import check_graph
from graphjson._verify.blame import blame
from graphjson._verify.nodes import Verifier
from graphjson._verify.ragged import check_ragged, check_shared_offsets
from graphjson._verify.tensors import check_declared, check_filled


@contextmanager
def restored_on_error(objects: Iterable[Any]) -> Iterator[None]:
    """Restores the fields of tensors, nodes and graphs on an error. It does not undo edits inside a container."""
    saved = [(item, _attributes(item)) for item in objects]
    try:
        yield
    except BaseException:
        for item, values in saved:
            for key, value in values.items():
                if getattr(item, key) is not value:
                    setattr(item, key, value)
        raise


def _attributes(item: Any) -> dict[str, object]:
    return dict(vars(item)) if isinstance(item, Graph) else {key: getattr(item, key) for key in item.__slots__}


def infer_in_place(graph: Graph) -> None:
    """Does to the graph what `resolve` does to a copy, except that it gives out no uids."""
    checked = check_graph(graph)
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
        if (inputs := {port: origin[tensor] for port, tensor in node.inputs.items()}) != origin[node].inputs:
            origin[node].inputs = inputs
    graph.nodes = WatchedList(origin[node] for node in resolved.nodes)


def owned(graph: Graph, what: str, tensor: object, producer: Callable[[Tensor], Node | None]) -> Tensor:
    """Returns the argument if it is a tensor of the graph, and raises GraphError otherwise."""
    if not isinstance(tensor, Tensor):
        raise wrong_value(what, tensor, "a Tensor")
    if tensor._owner is not graph:
        help = "Use this graph's tensor; clone() returns the map from each original to its copy."
        raise graph_error(structure.DANGLING_PORT, f"{what}, {label(tensor)}, is not a tensor of this graph", help)
    if tensor.is_virtual and not producer(tensor):
        message = f"{what}, {label(tensor)}, is virtual, and its node is no longer in the graph"
        raise graph_error(structure.VIRTUAL_NEVER_PRODUCED, message, "Compute it again.")
    return tensor


class Editor(Rewriter):
    """A rewriter of a valid, inferred graph. A change is first verified, which may raise, and then committed."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        #: The views that were folded into later ones and left the graph. They return if their results are used.
        self._folded = Uses(())
        #: The folded views that came back, so that `atomically` can undo that.
        self._revived: list[Node] = []

    @property
    def is_current(self) -> bool:
        """Whether nobody has changed the graph's nodes or their ports by hand."""
        return self.graph._uses() is self.uses

    def producer(self, tensor: Tensor) -> Node | None:
        return self.uses.producer(tensor) or self._folded.producer(tensor)

    def is_used(self, tensor: Tensor) -> bool:
        return self.uses.is_used(tensor) or self._folded.is_used(tensor)

    def nodes_on(self, tensor: Tensor) -> list[Node]:
        return self.uses.nodes_on(tensor) + self._folded.nodes_on(tensor)

    def own(self, what: str, tensor: object) -> Tensor:
        return owned(self.graph, what, tensor, self.producer)

    @contextmanager
    def atomically(self) -> Iterator[None]:
        """Erases the nodes that a call has added if it then fails. No earlier view may be folded away inside."""
        count, revived = len(self.graph.nodes), len(self._revived)
        try:
            yield
        except BaseException:
            for node in reversed(self.graph.nodes[count:]):
                self.erase(node)
            while len(self._revived) > revived:
                self._folded.add(self._revived.pop())
            raise

    def verify(self, node: Node) -> None:
        """Fills in the node's outputs, or raises the validator's errors."""
        verifier = Verifier(self.graph.context)
        self._raise_errors(blame(verifier.verify(node), [node], self.graph.context))
        ragged = [tensor for tensor in node.outputs.values() if tensor.ragged_offset]
        if ragged:
            self._verify_sharing(ragged)

    def add_input(self, tensor: Tensor) -> Tensor:
        if tensor.data_type is None:
            raise graph_error(tensors.MISSING_TYPE, f"{label(tensor)} has no data_type, and the context has none")
        self._raise_errors([check_declared(tensor)])
        if tensor.ragged_offset:
            self._raise_errors([check_ragged(tensor, tensor.ragged_offset)])
            self._verify_sharing([tensor])
        self._raise_errors([check_filled(tensor, is_output=False)])
        tensor._owner = self.graph
        self.declare(tensor)
        self.commit_offsets(tensor)
        return tensor

    def _verify_sharing(self, ragged: list[Tensor]) -> None:
        earlier = [first for tensor in ragged for first in islice(self._sharing_offsets(tensor), 1)]
        self._raise_errors(check_shared_offsets(earlier + ragged))

    def _sharing_offsets(self, tensor: Tensor) -> Iterator[Tensor]:
        others = self.uses.ragged_over(tensor.ragged_offset) if tensor.ragged_offset else ()
        return (other for other in others if other is not tensor and other.ragged_offset is tensor.ragged_offset)

    @staticmethod
    def _raise_errors(findings: Iterable[Finding | None]) -> None:
        if errors := [finding.diagnostic() for finding in findings if finding and finding.is_error]:
            raise GraphError(errors)

    def commit(self, node: Node) -> None:
        for tensor in node.inputs.values():
            self.revive(tensor)
            tensor._owner = self.graph
        self.append(node)
        for tensor in node.outputs.values():
            tensor._owner = self.graph
            self.commit_offsets(tensor)

    def commit_offsets(self, tensor: Tensor) -> None:
        if tensor.ragged_offset:
            self.revive(tensor.ragged_offset)
            self.uses.link_offsets(tensor)

    def fold_away(self, chain: list[Node]) -> None:
        """Erases the views of a chain, last first, for as long as nothing else uses their results."""
        for node in chain:
            if self.uses.is_used(node["Y"]):
                return
            if self.uses.producer(node["Y"]):
                self.erase(node)
                self._folded.add(node)

    def revive(self, tensor: Tensor) -> None:
        """Puts back the views that compute the tensor, if they were folded away."""
        chain = []
        while node := self._folded.producer(tensor):
            chain.append(node)
            tensor = node["X"]
        for node in reversed(chain):
            self._folded.remove(node)
            self._revived.append(node)
            self.append(node)
