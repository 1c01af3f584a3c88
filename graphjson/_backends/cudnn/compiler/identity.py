"""Ties a stored program to a graph's fingerprint, and to the canonical order of its nodes and tensors."""

from dataclasses import dataclass

from graphjson._analysis.canonical import canonical
from graphjson._arrays.binding import inputs_of
from graphjson._ir import Graph, Node, Tensor


@dataclass(frozen=True)
class Identity:
    graph: Graph
    fingerprint: str
    nodes: list[Node]
    #: The inputs and outputs.
    operands: list[Tensor]
    #: The operands, and then the virtual ragged tensors: all that a call can tell the size of.
    sized: list[Tensor]


def identify(graph: Graph) -> Identity:
    """Identifies a resolved graph."""
    form, bound = canonical(graph), {*inputs_of(graph), *graph.outputs}
    operands = [tensor for tensor in form.tensors if tensor in bound]
    ragged = [tensor for tensor in form.tensors if tensor.ragged_offset and tensor.is_virtual]
    return Identity(graph, form.fingerprint, form.nodes, operands, operands + ragged)
