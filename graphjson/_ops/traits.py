"""Constraints that several node kinds share. Ports are given as space-separated names; absent ones are skipped."""

from collections.abc import Collection
from dataclasses import dataclass

from graphjson._diagnostics import listing
from graphjson._diagnostics.rules import shapes, tensors
from graphjson._ir.op import Checks, Findings, Node, fault, operand, present, require, shaped
from graphjson._ir.strides import Dims, broadcasts_to
from graphjson._ir.tensor import element_count


class OnPorts(Checks):
    """A trait that has nothing to say of a node with none of its `ports`, so that the verifier may skip it."""

    ports: str


@dataclass(frozen=True)
class AttributesSet(Checks):
    """Attributes that the format lets be null and the node cannot do without."""

    names: str

    def check_ports(self, node: Node) -> Findings:
        for name in self.names.split():
            if getattr(node.op, name) is None:
                yield fault(shapes.ATTRIBUTE_VALUE, node, name, f"{name} is null, and has no default", f"Set {name}.")


@dataclass(frozen=True)
class Needs(OnPorts):
    """Any of `ports` calls for all of `needed`."""

    ports: str
    needed: str

    def check_ports(self, node: Node) -> Findings:
        for port, _ in present(node, self.ports):
            return require(node, self.needed, port)
        return ()


def all_or_none(ports: str) -> Needs:
    return Needs(ports, ports)


@dataclass(frozen=True)
class Rank(Checks):
    """The first port has a rank in the range, and the others have the same."""

    ports: str
    at_least: int = 1
    at_most: int | None = None

    def check(self, node: Node) -> Findings:
        (first, lead), *others = present(node, self.ports)
        rank = len(lead.dim)
        if not self.at_least <= rank <= (self.at_most or rank):
            wanted = self.at_least if self.at_least == self.at_most else f"at least {self.at_least}"
            yield fault(shapes.OPERAND_RANK, node, first, f"{shaped(node, first)}, but its rank must be {wanted}")
            return
        for port, tensor in others:
            if tensor.dim and len(tensor.dim) != rank:
                message = f"{shaped(node, port)}, but must have the rank of {first}, {rank}"
                yield fault(shapes.OPERAND_RANK, node, port, message)


@dataclass(frozen=True)
class SameShape(Checks):
    ports: str

    def check(self, node: Node) -> Findings:
        (first, lead), *others = present(node, self.ports)
        for port, tensor in others:
            if tensor.dim != lead.dim:
                yield fault(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but {shaped(node, first)}")


@dataclass(frozen=True)
class BroadcastTo(OnPorts):
    """On each axis, the ports have the target's extent or 1."""

    target: str
    ports: str

    def check(self, node: Node) -> Findings:
        for port, tensor in present(node, self.ports):
            if not broadcasts_to(tensor.dim, node[self.target].dim):
                message = f"{shaped(node, port)}, which does not broadcast: {shaped(node, self.target)}"
                yield fault(shapes.OPERAND_SHAPES, node, port, message)


def per_channel(dim: Dims) -> Dims:
    """[1, C, 1, ...] for an [N, C, ...] tensor."""
    return tuple(extent if axis == 1 else 1 for axis, extent in enumerate(dim))


@dataclass(frozen=True)
class PerChannel(OnPorts):
    """The ports hold one value for each channel of the target."""

    target: str
    ports: str

    def check(self, node: Node) -> Findings:
        wanted = per_channel(node[self.target].dim)
        for port, tensor in present(node, self.ports):
            if tensor.dim != wanted:
                message = f"{shaped(node, port)}, but one value per channel of {self.target} is {list(wanted)}"
                yield fault(shapes.OPERAND_SHAPES, node, port, message)


@dataclass(frozen=True)
class Scalars(OnPorts):
    ports: str

    def check(self, node: Node) -> Findings:
        for port, tensor in present(node, self.ports):
            if element_count(tensor) != 1:
                yield fault(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but must be one element")


@dataclass(frozen=True)
class Typed(OnPorts):
    """The ports have one of these data types."""

    ports: str
    types: Collection[str]

    def check_outputs(self, node: Node) -> Findings:
        for port, tensor in present(node, self.ports):
            if tensor.data_type not in self.types:
                wanted = listing(sorted(self.types), "or")
                message = f"{operand(node, port)} is {tensor.data_type}, but must be {wanted}"
                yield fault(shapes.OPERAND_TYPE, node, port, message)


@dataclass(frozen=True)
class Declared(Checks):
    """An output whose shape the inputs do not determine."""

    port: str

    def check(self, node: Node) -> Findings:
        if not node[self.port].dim:
            message = f"{operand(node, self.port)} has no dim, and the inputs do not determine it"
            yield fault(tensors.MISSING_SHAPE, node, self.port, message)


class KeepsType(Checks):
    """Y holds X's values unconverted."""

    def check_outputs(self, node: Node) -> Findings:
        before, after = node["X"].data_type, node["Y"].data_type
        if before != after:
            message = f"{operand(node, 'Y')} is {after}, but {operand(node, 'X')} is {before}, and nothing converts"
            help = f"Declare Y as {before}: where the context has a type, a null type is that one."
            yield fault(shapes.OPERAND_TYPE, node, "Y", message, help)
