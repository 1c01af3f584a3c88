"""The elementwise trait: each output element is a function of the input elements at its place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import ragged, shapes
from graphjson._ir import Dims, Findings, Inferred, Node, Tensor, label, operand, report, shaped
from graphjson._ir.node import exclude, require
from graphjson._ir.op import Trait, copy_of
from graphjson._ir.strides import axis_order, broadcast, nested_span, packed

_TOKENS_OUTERMOST = (0, 2, 1, 3)


@dataclass(frozen=True)
class Elementwise(Trait):
    """Gives a kind its arity check, broadcasting, inference and ragged propagation."""

    #: The op's name in messages, and how many of its input ports it takes.
    signature: Callable[[Any], tuple[str, int]]

    def check_ports(self, node: Node) -> Findings:
        name, arity = self.signature(node.op)
        if tuple(node.inputs) == node.op.inputs.names[:arity]:
            return ()
        ports = list(node.op.inputs)
        return [*require(node, ports[:arity], name), *exclude(node, ports[arity:], name)]

    def check(self, node: Node) -> Findings:
        if len(node.inputs) > 1 and len({tensor.dim for tensor in node.inputs.values()}) > 1:
            if mismatch := _check_broadcast(node):
                yield mismatch
                return
            yield from _check_ranks(node, _result_dim(node))
        if lead := _ragged_port(node):
            yield from _check_ragged_operands(node, lead, _result_dim(node))

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        (port,), dim = node.outputs, _result_dim(node)
        if lead := _ragged_port(node):
            return {port: ragged_result(node[lead], dim)}
        operands = sorted(node.inputs.items())
        for _, tensor in reversed(operands):  # cudnn-frontend copies the last operand of full size
            if tensor.dim == dim:
                return {port: copy_of(tensor)}
        order = axis_order(next(tensor.stride for _, tensor in operands if len(tensor.dim) == len(dim)))
        return {port: Inferred(dim, lambda dim: packed(dim, order))}

    def check_outputs(self, node: Node) -> Findings:
        ((port, result),), lead = node.outputs.items(), _ragged_port(node)
        if lead is None:
            if result.ragged_offset:
                yield report(ragged.MIXED_RAGGEDNESS, node, port, f"{operand(node, port)} is ragged, but no input is")
            return
        source = node[lead]
        same_rows = (
            result.ragged_offset is source.ragged_offset
            and result.ragged_offset_multiplier * source.stride[2] == source.ragged_offset_multiplier * result.stride[2]
        )
        if not same_rows:
            yield report(ragged.MIXED_RAGGEDNESS, node, port, f"{_storage(node, port)}, but {_storage(node, lead)}")


def _result_dim(node: Node) -> Dims:
    dim: Dims = ()
    for tensor in node.inputs.values():
        dim = broadcast(dim, tensor.dim) or dim
    return dim


def _check_broadcast(node: Node) -> Finding | None:
    operands = sorted(node.inputs.items())
    for index, (port, tensor) in enumerate(operands):
        for earlier, other in operands[:index]:
            if broadcast(other.dim, tensor.dim) is None:
                message = f"{shaped(node, port)} and {shaped(node, earlier)}, which do not broadcast"
                return report(shapes.OPERAND_SHAPES, node, port, message, "Make the extents equal, or one of them 1.")
    return None


def _check_ranks(node: Node, dim: Dims) -> Findings:
    for port, tensor in sorted(node.inputs.items()):
        if len(tensor.dim) != len(dim) and tensor.scalar is None:
            yield report(shapes.MIXED_RANKS, node, port, f"{shaped(node, port)}, but the result has rank {len(dim)}")


def _ragged_port(node: Node) -> str | None:
    first = None
    for port, tensor in node.inputs.items():
        if tensor.ragged_offset and (first is None or port < first):
            first = port
    return first


def _storage(node: Node, port: str) -> str:
    tensor = node[port]
    if tensor.ragged_offset is None:
        return f"{operand(node, port)} is dense, with dim {list(tensor.dim)}"
    return (
        f"{operand(node, port)} is ragged over {label(tensor.ragged_offset)}, "
        f"with multiplier {tensor.ragged_offset_multiplier} and token stride {tensor.stride[2]}"
    )


def _rows(tensor: Tensor) -> tuple[Tensor | None, int, int]:
    return tensor.ragged_offset, tensor.ragged_offset_multiplier, tensor.stride[2]


def _check_ragged_operands(node: Node, lead: str, dim: Dims) -> Findings:
    for port, tensor in sorted(node.inputs.items()):
        batch, _, tokens, _ = (1, 1, 1, *tensor.dim)[-4:]
        if tensor.ragged_offset is None:
            fits = batch == tokens == 1 and len(tensor.dim) <= 4
        else:
            fits = _rows(tensor) == _rows(node[lead])
        if not fits:
            yield report(ragged.MIXED_RAGGEDNESS, node, port, f"{_storage(node, port)}, but {_storage(node, lead)}")
            return
    for port, tensor in sorted(node.inputs.items()):
        if tensor.ragged_offset and tensor.dim[2] != dim[2]:
            message = f"{shaped(node, port)}, but a ragged axis does not broadcast to {dim[2]}"
            yield report(ragged.MIXED_RAGGEDNESS, node, port, message, "Give the ragged operands one largest length.")


def ragged_result(source: Tensor, dim: Dims) -> Inferred:
    """Infers a result of shape `dim` that is ragged over the same offsets as `source`."""
    offsets, multiplier, token_stride = _rows(source)
    if dim == source.dim and nested_span(dim[1:], source.stride[1:]):
        return Inferred(dim, lambda _: source.stride, None, offsets, multiplier)
    # Wider tokens need a larger multiplier for the same offsets to find them; pad the token until it is a whole one.
    unit = token_stride // gcd(multiplier, token_stride)
    wider = -(-dim[1] * dim[3] // unit) * unit
    _, head_stride, _, _ = packed(dim, _TOKENS_OUTERMOST)
    stride = (wider * dim[2], head_stride, wider, 1)
    return Inferred(dim, lambda _: stride, None, offsets, multiplier * wider // token_stride)
