"""The extents of a graph while it is resized: which are decided, and which must change with which."""

from collections import defaultdict

from graphjson._diagnostics.rules import shapes
from graphjson._ir.arguments import refusal
from graphjson._ir.graph import Graph
from graphjson._ir.op import Node, title
from graphjson._ir.tensor import Tensor, label
from graphjson._passes.resize.axes import letters

#: An axis of a tensor; or the axes of a node that had one letter and one extent.
Axis = tuple[Tensor, int] | tuple[Node, tuple[str, int]]


class Extents:
    """Each extent is decided at most once, and is written into its tensor at that moment."""

    def __init__(self, graph: Graph) -> None:
        self.decided: dict[Axis, int] = {}
        #: The tensors that have had an axis decided since the caller last emptied this list.
        self.touched: list[Tensor] = []
        self._ties: defaultdict[Axis, list[tuple[Axis, int]]] = defaultdict(list)
        for tensor in graph.tensors:
            if tensor.ragged_offset:
                self._tie((tensor, 0), (tensor.ragged_offset, 0), 1)
        for node in graph.nodes:
            named = letters(node)
            for port, tensor in (*node.inputs.items(), *node.outputs.items()):
                surplus = port.startswith("CU_SEQ_LEN")
                for axis, (letter, extent) in enumerate(zip(named.get(port, ""), tensor.dim, strict=False)):
                    if letter.islower() or (letter.isupper() and extent > 1):
                        self._tie((node, (letter.lower(), extent - surplus)), (tensor, axis), surplus)

    def _tie(self, first: Axis, second: Axis, surplus: int) -> None:
        self._ties[first].append((second, surplus))
        self._ties[second].append((first, -surplus))

    def decide(self, axis: Axis, extent: int) -> None:
        """Sets the axis and all that are tied to it. Raises GraphError if one already has another extent."""
        pending = [(axis, extent)]
        while pending:
            axis, extent = pending.pop()
            if axis in self.decided:
                if self.decided[axis] != extent:
                    message = f"{_name(axis)} cannot be both {self.decided[axis]} and {extent}"
                    raise refusal(shapes.OPERAND_SHAPES, message, "Give tensors that share an axis one extent for it.")
                continue
            self.decided[axis] = extent
            subject, position = axis
            if isinstance(subject, Tensor) and isinstance(position, int):
                subject.dim = (*subject.dim[:position], extent, *subject.dim[position + 1 :])
                self.touched.append(subject)
            pending += [(other, extent + surplus) for other, surplus in self._ties.get(axis, ())]

    def propose(self, tensor: Tensor, axis: int, extent: int) -> None:
        """Changes an axis that is still open. If it is not, validation has the last word."""
        if (tensor, axis) not in self.decided and extent != tensor.dim[axis] and extent > 0:
            self.decide((tensor, axis), extent)


def _name(axis: Axis) -> str:
    subject, position = axis
    return f"axis {position} of {label(subject)}" if isinstance(subject, Tensor) else f"an axis of {title(subject)}"
