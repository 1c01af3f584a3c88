"""What a stored program is tied to: a graph's fingerprint, and the canonical order of its nodes and tensors."""

from dataclasses import dataclass

from graphjson._compare.canonical import canonical
from graphjson._graph import Graph
from graphjson._ops.base import Node
from graphjson._runtime.binding import inputs_of
from graphjson._tensor import Tensor


@dataclass(frozen=True)
class Identity:
    graph: Graph
    fingerprint: str
    nodes: list[Node]
    #: The inputs and outputs.
    operands: list[Tensor]


def identify(graph: Graph) -> Identity:
    """The graph must be resolved."""
    form, bound = canonical(graph), {*inputs_of(graph), *graph.outputs}
    return Identity(graph, form.fingerprint, form.nodes, [tensor for tensor in form.tensors if tensor in bound])
