"""Tracks a graph's extents during a resize: which are decided, and which must change together."""

from collections import defaultdict

from graphjson._diagnostics.rules import shapes
from graphjson._ir import Graph, Node, Tensor, label, title
from graphjson._ir.arguments import graph_error
from graphjson._ir.ports import Axis

#: An axis of a tensor, or all the axes of a node that had one name and one extent.
Extent = tuple[Tensor, int] | tuple[Node, tuple[str, int]]


class Extents:
    """Decides each extent at most once, and writes it into its tensor at that moment."""

    def __init__(self, graph: Graph) -> None:
        self.decided: dict[Extent, int] = {}
        #: The tensors that have had an axis decided since the caller last emptied this list.
        self.touched: list[Tensor] = []
        self._ties: defaultdict[Extent, list[tuple[Extent, int]]] = defaultdict(list)
        for tensor in graph.tensors:
            if tensor.ragged_offset:
                self._tie((tensor, 0), (tensor.ragged_offset, 0), 1)
        for node in graph.nodes:
            for port, axes in node.op.axes(node).items():
                for position, (axis, extent) in enumerate(
                    zip(axes, node[port].dim if port in node else (), strict=False)
                ):
                    if isinstance(axis, Axis) and axis.tile == 1 and (extent > 1 or not axis.broadcasts):
                        self._tie((node, (axis.name, extent - axis.surplus)), (node[port], position), axis.surplus)

    def _tie(self, first: Extent, second: Extent, surplus: int) -> None:
        self._ties[first].append((second, surplus))
        self._ties[second].append((first, -surplus))

    def decide(self, axis: Extent, extent: int) -> None:
        """Sets the axis and all that are tied to it. Raises GraphError if one already has another extent."""
        pending = [(axis, extent)]
        while pending:
            axis, extent = pending.pop()
            if axis in self.decided:
                if self.decided[axis] != extent:
                    message = f"{_name(axis)} cannot be both {self.decided[axis]} and {extent}"
                    raise graph_error(
                        shapes.OPERAND_SHAPES, message, "Give tensors that share an axis one extent for it."
                    )
                continue
            self.decided[axis] = extent
            subject, position = axis
            if isinstance(subject, Tensor) and isinstance(position, int):
                subject.dim = (*subject.dim[:position], extent, *subject.dim[position + 1 :])
                self.touched.append(subject)
            pending += [(other, extent + surplus) for other, surplus in self._ties.get(axis, ())]

    def propose(self, tensor: Tensor, axis: int, extent: int) -> None:
        """Changes an axis unless it is already decided. Validation later reports any conflict."""
        if (tensor, axis) not in self.decided and extent != tensor.dim[axis] and extent > 0:
            self.decide((tensor, axis), extent)


def _name(axis: Extent) -> str:
    subject, position = axis
    return f"axis {position} of {label(subject)}" if isinstance(subject, Tensor) else f"an axis of {title(subject)}"
