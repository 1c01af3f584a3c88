"""Checks that each value has one producer, that there is no cycle, and that nothing is left over.

This runs before the graph is known to have those properties, which the use-def index takes for granted.
"""

from collections.abc import Iterator, Mapping

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import structure, tensors
from graphjson._ir import Node, Tensor, label, operand, report, title

#: A port of a node, and the node that must run before it can be read or written.
_Dependency = tuple[str, Node]


class Dataflow:
    """Sorts the nodes into dependency order, and collects the tensors that later stages must skip."""

    def __init__(self, nodes: list[Node], table: list[Tensor], ragged: list[Tensor], *, is_complete: bool) -> None:
        self.nodes = nodes
        self.findings: list[Finding] = []
        self.rejected: set[Tensor] = set()
        self._producer_of: dict[Tensor, Node] = {}
        self._read: set[Tensor | None] = {tensor.ragged_offset for tensor in ragged}
        producer_of, read = self._producer_of, self._read
        is_in_order = True
        for node in nodes:
            read.update(node.inputs.values())
            for port, tensor in node.outputs.items():
                if tensor in read:
                    is_in_order = False
                if tensor in producer_of:
                    message = f"{operand(node, port)} is also written by {title(producer_of[tensor])}"
                    self._reject(tensor, report(structure.TWO_PRODUCERS, node, port, message))
                producer_of[tensor] = node
        self._check_roles(table, is_complete)
        if not is_in_order:
            sorter = _Sorter(nodes, producer_of)
            self.nodes = sorter.ordered
            if sorter.in_cycles or not self.rejected:
                self.findings += sorter.findings()
            self.rejected.update(node[port] for node, port in sorter.in_cycles)

    def _reject(self, tensor: Tensor, finding: Finding) -> None:
        self.rejected.add(tensor)
        self.findings.append(finding)

    def _check_roles(self, table: list[Tensor], is_complete: bool) -> None:
        producer_of = self._producer_of
        for tensor in table:
            if tensor in producer_of:
                if tensor.is_pass_by_value:
                    message = f"{label(tensor)} is a host scalar, but {title(producer_of[tensor])} writes it"
                    self._reject(tensor, tensors.CONFLICTING_ROLES.at(tensor, ("is_pass_by_value",), message))
            elif not is_complete and (tensor.is_virtual or not tensor.dim or not tensor.stride):
                self.rejected.add(tensor)  # its producer may be among the entries that could not be read
            elif tensor.is_virtual:
                message = f"{label(tensor)} is virtual, but no node produces it"
                self._reject(tensor, structure.VIRTUAL_NEVER_PRODUCED.at(tensor, ("is_virtual",), message))

    def check_unused(self, declared: list[Tensor]) -> Iterator[Finding]:
        """Reports the tensors and nodes that have no effect."""
        read, producer_of = self._read, self._producer_of
        for tensor in declared:
            if tensor not in read and tensor not in producer_of:
                yield structure.UNUSED_TENSOR.at(tensor, (), f"nothing refers to {label(tensor)}")
        for node in {node: None for tensor, node in producer_of.items() if tensor not in read and tensor.is_virtual}:
            if all(tensor.is_virtual and tensor not in read for tensor in node.outputs.values()):
                yield report(
                    structure.UNUSED_RESULT, node, "outputs", "its outputs are virtual, and nothing reads them"
                )


class _Sorter:
    """A depth-first sort that keeps the written order where it can, and blames a cycle on a port that reads ahead."""

    def __init__(self, nodes: list[Node], producer_of: Mapping[Tensor, Node]) -> None:
        self._producer_of = producer_of
        self._position = {node: position for position, node in enumerate(nodes)}
        self._offsets_producer: dict[Tensor, Node | None] = {}
        self._finished: dict[Node, bool] = {}
        self._first_read_ahead: tuple[Node, str] | None = None
        self.in_cycles: dict[tuple[Node, str], None] = {}
        self.ordered: list[Node] = []
        for node in nodes:
            if node not in self._finished:
                self._visit(node)

    def findings(self) -> Iterator[Finding]:
        for node, port in self.in_cycles:
            yield report(structure.NODE_CYCLE, node, port, f"{operand(node, port)} depends on this node's own result")
        if self._first_read_ahead and not self.in_cycles:
            node, port = self._first_read_ahead
            yield report(structure.NODE_ORDER, node, port, f"{operand(node, port)} needs the result of a later node")

    def _visit(self, root: Node) -> None:
        self._finished[root] = False
        stack = [(root, self._dependencies(root), (root, ""))]
        while stack:
            node, dependencies, read_ahead = stack[-1]
            port, needed = next(dependencies, ("", None))
            if needed is None:
                self._finished[node] = True
                self.ordered.append(node)
                stack.pop()
                continue
            if self._position[needed] >= self._position[node]:
                read_ahead = node, port
                self._first_read_ahead = self._first_read_ahead or read_ahead
            if needed not in self._finished:
                self._finished[needed] = False
                stack.append((needed, self._dependencies(needed), read_ahead))
            elif not self._finished[needed]:
                self.in_cycles[read_ahead] = None

    def _dependencies(self, node: Node) -> Iterator[_Dependency]:
        for port, tensor in node.inputs.items():
            if tensor in self._producer_of:
                yield port, self._producer_of[tensor]
        for port, tensor in (*node.inputs.items(), *node.outputs.items()):
            if producer := self._producer_of_offsets(tensor):
                yield port, producer

    def _producer_of_offsets(self, tensor: Tensor) -> Node | None:
        """Returns the node that computes the nearest computed link of the tensor's chain of offsets."""
        chain, producer = [], None
        while tensor.ragged_offset is not None and producer is None and tensor not in self._offsets_producer:
            chain.append(tensor)
            tensor = tensor.ragged_offset
            producer = self._producer_of.get(tensor)
        producer = producer or self._offsets_producer.get(tensor)
        self._offsets_producer.update(dict.fromkeys(chain, producer))
        return producer
