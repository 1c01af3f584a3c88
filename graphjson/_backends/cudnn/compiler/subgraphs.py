"""Cuts nodes out of a graph, as a graph of their own for cuDNN."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.scalars import Constant
from graphjson._ir.tensor import DEFAULT_ALIGNMENT


@dataclass(frozen=True)
class Part:
    """`graph` has no names, and its uids count from 1, so that no text of a document reaches cuDNN's compiler and
    parts that are alike are written alike.
    """

    #: The nodes that were cut out, in the order of their copies in `graph`.
    nodes: tuple[Node, ...]
    graph: Graph
    #: For each uid that takes an address at launch, the tensor that it stands for.
    sources: dict[int, Tensor]
    #: Which axes were added or dropped, if any were.
    note: str = ""


def cut(nodes: Sequence[Node], context: Context, stored: Container[Tensor] = (), as_written: bool = False) -> Part:
    """A virtual tensor becomes a real one if it comes from outside the nodes or is among the `stored`.

    A scalar's value stays behind, to be passed at launch. `as_written` keeps compile-time constants, and operands
    that are on several ports of a node.
    """
    graph, copies = Graph(nodes, context).clone()
    written = {t: n for n in graph.nodes for t in n.outputs.values()}
    source_of = {tensor: source for source, tensor in copies.items()}
    if not as_written:
        source_of |= {twin: source_of[tensor] for twin, tensor in _separate_operands(graph, written)}
    sources = {}
    for uid, (tensor, source) in enumerate(source_of.items(), 1):
        tensor.uid, tensor.name, tensor._extra = uid, "", None
        if tensor.is_virtual and (tensor not in written or source in stored):
            tensor.is_virtual, tensor.alignment = False, DEFAULT_ALIGNMENT
        if not (as_written and isinstance(tensor.scalar, Constant)):
            tensor.scalar = None
        if not tensor.is_virtual and tensor.scalar is None:
            sources[uid] = source
    graph.nodes = [replace(node, name="", _extra=None) for node in graph.nodes]
    graph.context = replace(context, name="", _extra=None)
    return Part(tuple(nodes), graph, sources)


def _separate_operands(graph: Graph, written: Container[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each further port that reads an input a twin of it, and yields the two.

    The frontend transposes attention's K in place, which would reach a Q or a V that is the same tensor.
    """
    for node in (node for node in graph.nodes if node.tag != "POINTWISE"):
        seen = set()
        for port, tensor in node.inputs.items():
            if tensor in seen and tensor not in written:
                node.inputs[port] = replace(tensor)
                yield node[port], tensor
            seen.add(tensor)
