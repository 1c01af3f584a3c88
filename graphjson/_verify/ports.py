"""The checks that follow from a kind's port declarations alone."""

from collections.abc import Collection
from itertools import count

from graphjson._diagnostics import closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import ragged, shapes, structure
from graphjson._ir import Findings, Node, Op, Ports, element_count, operand, present, report, shaped
from graphjson._ir.node import require
from graphjson._ir.op import Trait
from graphjson._ops.traits import OnPorts


class PortNames(Trait):
    """The node has the required ports, no unknown ones, and ragged tensors only where they have a meaning."""

    def check_ports(self, node: Node) -> Findings:
        op = node.op
        if not op.inputs.admit(node.inputs):
            yield from _explain_ports(node, "inputs", node.inputs, op.inputs)
        if not op.outputs.admit(node.outputs):
            yield from _explain_ports(node, "outputs", node.outputs, op.outputs)

    def check(self, node: Node) -> Findings:
        for name, tensor in (*node.inputs.items(), *node.outputs.items()):
            if tensor.ragged_offset is not None and not ((port := node.op.port(name)) and port.ragged):
                message = f"{operand(node, name)} is ragged, which has no meaning on this port of {node.tag}"
                return [report(ragged.NO_RAGGED_MEANING, node, name, message)]
        return ()


def _explain_ports(node: Node, side: str, ports: Collection[str], declared: Ports) -> Findings:
    if declared.numbered:
        gap = next(n for n in count() if str(n) not in ports)
        yield report(structure.MISSING_PORT, node, side, f"its {side} are numbered from 0, but {gap} is missing")
    elif unknown := [port for port in ports if port not in declared.names]:
        message = f"it has no port {quote(unknown[0])}{did_you_mean(closest(unknown[0], declared.names))}"
        yield report(structure.UNKNOWN_PORT, node, unknown[0], message)
    else:
        yield from require(node, declared.required, "its kind")


class ScalarPorts(OnPorts):
    """Each of the ports holds one element."""

    def check(self, node: Node) -> Findings:
        for port, tensor in present(node, *self.ports):
            if element_count(tensor) != 1:
                yield report(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but must be one element")


class TypedPorts(OnPorts):
    """Each of the ports has one of its declared types."""

    def check_outputs(self, node: Node) -> Findings:
        wrong = [port for port, tensor in present(node, *self.ports) if tensor.data_type not in port.types]
        for port in wrong:
            if port.types == wrong[0].types:  # the others often follow from the same mistake
                wanted = listing(sorted(port.types), "or")
                message = f"{operand(node, port)} is {node[port].data_type}, but must be {wanted}"
                yield report(shapes.OPERAND_TYPE, node, port, message)


def traits_of(kind: type[Op]) -> list[Trait]:
    """Returns the kind's own traits, among those that its port declarations imply."""
    traits: list[Trait] = [PortNames(), *kind.traits]
    if scalars := [port for port in kind.inputs if port.scalar]:
        traits.append(ScalarPorts(*scalars))
    if typed := [port for port in (*kind.inputs, *kind.outputs) if port.types]:
        traits.append(TypedPorts(*typed))
    return traits
