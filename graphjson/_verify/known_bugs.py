"""Patterns that cuDNN accepts and then gets wrong. `validate` warns of them, and the cuDNN backend avoids them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import backends
from graphjson._ir.graph import Graph
from graphjson._ir.op import Node, fault
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction


@dataclass(frozen=True)
class Fault:
    effect: str
    seen_with: tuple[str, ...]
    #: The port or attribute of a node that has the pattern, if one does.
    find: Callable[[Node], str | None]
    #: Whether only the engine for graphs of pointwise nodes and reductions has the fault.
    unfused_only: bool
    #: Whether the fault is attention's. The others are those of POINTWISE nodes.
    in_attention: bool = False


def _vector_against_batch(node: Node) -> str | None:
    dim = node["OUT_0"].dim
    if len(dim) != 3 or 1 in dim:
        return None
    return next((port for port, tensor in node.inputs.items() if len(tensor.dim) - tensor.dim.count(1) == 1), None)


def _no_unit_stride(node: Node) -> str | None:
    dim = node["OUT_0"].dim
    for port, tensor in (node.inputs | node.outputs).items():
        if not tensor.is_virtual and tensor.dim == dim and max(dim) > 1 and min(tensor.stride) > 1:
            return port
    return None


def _leaky_and_clipped(node: Node) -> str | None:
    op = node.op
    assert isinstance(op, Pointwise)
    clipped = op.mode == "RELU_FWD" and op.relu_lower_clip_slope and op.relu_upper_clip is not None
    return "relu_upper_clip" if clipped else None


def _nested_offsets(node: Node) -> str | None:
    ports = (node.inputs | node.outputs).items()
    return next((port for port, tensor in ports if tensor.ragged_offset and tensor.ragged_offset.ragged_offset), None)


FAULTS = (
    Fault(
        "computes only batch entry 0 correctly when an operand of rank 3 is broadcast along two axes",
        ("9.19", "9.27"),
        _vector_against_batch,
        unfused_only=True,
    ),
    Fault(
        "faults with a misaligned address when an operand has no axis of stride 1",
        ("9.19", "9.27"),
        _no_unit_stride,
        unfused_only=True,
    ),
    Fault(
        "lets large results pass the upper clip of a RELU that also has a slope",
        ("9.19",),
        _leaky_and_clipped,
        unfused_only=False,
    ),
    Fault(
        "never receives the offsets of nested offsets, and reads the inner ones as if they were dense",
        ("9.19", "9.29"),
        _nested_offsets,
        unfused_only=False,
        in_attention=True,
    ),
)


def _unusual_nodes(graph: Graph) -> Iterator[Node]:
    """A quick sieve, since this runs on every validation: every fault needs one of these signs."""
    for node in graph.nodes:
        op = node.op
        if type(op) is Pointwise:
            result = node.outputs["OUT_0"]
            dim, stride = result.dim, result.stride
            unusual = op.relu_lower_clip_slope or 1 not in stride
            for tensor in node.inputs.values():
                if tensor.dim != dim or tensor.stride != stride:
                    unusual = True
            if unusual:
                yield node
        elif op.is_attention:
            yield node


def faults_in(graph: Graph) -> Iterator[tuple[Node, str, Fault]]:
    """Each pattern in a resolved graph, with its node and its port or attribute."""
    unfused = None
    for node in _unusual_nodes(graph):
        for known in FAULTS:
            if known.in_attention == node.op.is_attention and (where := known.find(node)):
                if unfused is None:
                    unfused = all(type(other.op) in (Pointwise, Reduction) for other in graph.nodes)
                if unfused or not known.unfused_only:
                    yield node, where, known


def known_faults(graph: Graph) -> Iterator[Finding]:
    for node, where, known in faults_in(graph):
        yield fault(backends.KNOWN_FAULT, node, where, f"cuDNN {known.effect} (seen with {listing(known.seen_with)})")
