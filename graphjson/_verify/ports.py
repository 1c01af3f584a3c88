"""The checks that follow from a kind's port declarations alone."""

from itertools import count

from graphjson._diagnostics import closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import ragged, shapes, structure
from graphjson._ir import Findings, Node, connected, element_count, operand, report, shaped
from graphjson._ir.node import require
from graphjson._ir.op import Trait


class PortNames(Trait):
    """The node has the required ports, no unknown ones, and ragged tensors only where they have a meaning."""

    def check_ports(self, node: Node) -> Findings:
        for side, ports, declared in (
            ("inputs", node.inputs, node.op.inputs),
            ("outputs", node.outputs, node.op.outputs),
        ):
            if declared.admit(ports):
                continue
            if declared.numbered:
                gap = next(n for n in count() if str(n) not in ports)
                yield report(
                    structure.MISSING_PORT, node, side, f"its {side} are numbered from 0, but {gap} is missing"
                )
            elif unknown := [port for port in ports if port not in declared.names]:
                message = f"it has no port {quote(unknown[0])}{did_you_mean(closest(unknown[0], declared.names))}"
                yield report(structure.UNKNOWN_PORT, node, unknown[0], message)
            else:
                yield from require(node, declared.required, "its kind")

    def check(self, node: Node) -> Findings:
        for name, tensor in (node.inputs | node.outputs).items():
            if tensor.ragged_offset is not None and not ((port := node.op.port(name)) and port.ragged):
                message = f"{operand(node, name)} is ragged, which has no meaning on this port of {node.tag}"
                return [report(ragged.NO_RAGGED_MEANING, node, name, message)]
        return ()


class PortContents(Trait):
    """Scalar ports hold one element, and each port has one of its declared types."""

    def check(self, node: Node) -> Findings:
        for port in node.op.inputs.scalars:
            if port in node.inputs and element_count(node[port]) != 1:
                yield report(shapes.OPERAND_SHAPES, node, port, f"{shaped(node, port)}, but must be one element")

    def check_outputs(self, node: Node) -> Findings:
        wrong = [port for port, tensor in connected(node) if port.types and tensor.data_type not in port.types]
        wrong.sort(key=(*node.op.inputs, *node.op.outputs).index)
        for port in wrong:
            if port.types == wrong[0].types:  # the others often follow from the same mistake
                wanted = listing(sorted(port.types), "or")
                message = f"{operand(node, port)} is {node[port].data_type}, but must be {wanted}"
                yield report(shapes.OPERAND_TYPE, node, port, message)
