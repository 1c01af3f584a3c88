"""Constraints that several node kinds share. Each skips the ports that a node lacks."""

from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir import Dims, Findings, Node, Port, operand, present, report, shaped
from graphjson._ir.node import require
from graphjson._ir.op import Trait
from graphjson._ir.strides import broadcasts_to


class AttributesSet(Trait):
    """The format lets these attributes be null, but the node cannot do without them."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def check_ports(self, node: Node) -> Findings:
        for name in self.names:
            if getattr(node.op, name) is None:
                yield report(shapes.ATTRIBUTE_VALUE, node, name, f"{name} is null, and has no default", f"Set {name}.")


class OnPorts(Trait):
    """A trait that constrains some ports, usually against the first of them."""

    def __init__(self, *ports: Port) -> None:
        assert all(isinstance(port, Port) for port in ports), "a trait takes declared ports, not their names"
        self.ports, (self.first, *self.others) = ports, ports


class Needs(OnPorts):
    """The first port calls for all of the others."""

    def check_ports(self, node: Node) -> Findings:
        return require(node, self.others, self.first) if self.first in node else ()


class AllOrNone(OnPorts):
    def check_ports(self, node: Node) -> Findings:
        found = present(node, *self.ports)
        return require(node, self.ports, found[0][0]) if found else ()


class Rank(OnPorts):
    """The first port has a rank in the range, and the others have the same rank."""

    def __init__(self, *ports: Port, at_least: int = 1, exactly: int | None = None) -> None:
        super().__init__(*ports)
        self.at_least, self.exactly = at_least, exactly

    def check(self, node: Node) -> Findings:
        first, rank = self.first, len(node[self.first].dim)
        if rank < self.at_least or rank != (self.exactly or rank):
            wanted = self.exactly or f"at least {self.at_least}"
            yield report(shapes.OPERAND_RANK, node, first, f"{shaped(node, first)}, but its rank must be {wanted}")
            return
        for port, tensor in present(node, *self.others):
            if tensor.dim and len(tensor.dim) != rank:
                message = f"{shaped(node, port)}, but must have the rank of {first}, {rank}"
                yield report(shapes.OPERAND_RANK, node, port, message)


class SameShape(OnPorts):
    def check(self, node: Node) -> Findings:
        for port, tensor in present(node, *self.others):
            if tensor.dim != node[self.first].dim:
                yield report(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but {shaped(node, self.first)}")


class BroadcastTo(OnPorts):
    """On each axis, the other ports have the first one's extent or 1."""

    def check(self, node: Node) -> Findings:
        for port, tensor in present(node, *self.others):
            if not broadcasts_to(tensor.dim, node[self.first].dim):
                message = f"{shaped(node, port)}, which does not broadcast: {shaped(node, self.first)}"
                yield report(shapes.OPERAND_SHAPES, node, port, message)


def per_channel(dim: Dims) -> Dims:
    """Returns [1, C, 1, ...] for an [N, C, ...] tensor."""
    return tuple(extent if axis == 1 else 1 for axis, extent in enumerate(dim))


class PerChannel(OnPorts):
    """The other ports hold one value for each channel of the first one."""

    def check(self, node: Node) -> Findings:
        wanted = per_channel(node[self.first].dim)
        for port, tensor in present(node, *self.others):
            if tensor.dim != wanted:
                message = f"{shaped(node, port)}, but one value per channel of {self.first} is {list(wanted)}"
                yield report(shapes.OPERAND_SHAPES, node, port, message)


class Declared(OnPorts):
    """The inputs do not determine this output's shape, so the document must declare it."""

    def check(self, node: Node) -> Findings:
        if not node[self.first].dim:
            message = f"{operand(node, self.first)} has no dim, and the inputs do not determine it"
            yield report(tensors.MISSING_SHAPE, node, self.first, message)
