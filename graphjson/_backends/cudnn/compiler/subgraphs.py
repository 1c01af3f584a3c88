"""Extracts nodes from a graph, as a graph of their own for cuDNN.

cuDNN 9.19 and 9.29 crash on COMPOSITE or backward attention whose K is the same tensor as its Q, V or dO, and on
backward attention whose V is the same as its Q or dO. So such a tensor reaches cuDNN as several at one address.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from graphjson._diagnostics import listing
from graphjson._ir import Context, Graph, Node, Rewriter, Tensor
from graphjson._ir.scalars import Constant
from graphjson._ir.strides import span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.matmul import Matmul


@dataclass(frozen=True)
class Subgraph:
    """`graph` has no names, and its uids count from 1, so that no text of a document reaches cuDNN's compiler and
    subgraphs that are alike are written alike.
    """

    #: The nodes that were extracted, in the order of their copies in `graph`.
    nodes: tuple[Node, ...]
    graph: Graph
    #: For each uid that takes an address at launch, the tensor that it stands for.
    sources: dict[int, Tensor]
    #: Which axes were added or dropped, if any were.
    note: str = ""


def extract(
    nodes: Sequence[Node], context: Context, stored: Container[Tensor] = (), as_written: bool = False
) -> Subgraph:
    """Copies the nodes. A virtual tensor becomes a real one if it comes from outside them or is among the `stored`.

    A scalar's value stays behind, to be passed at launch. `as_written` keeps compile-time constants, and operands
    that are on several ports of a node.
    """
    graph, copies = Graph(nodes, context).clone()
    rewriter = Rewriter(graph)
    source_of = {tensor: source for source, tensor in copies.items()}
    if not as_written:
        source_of |= {twin: source_of[tensor] for twin, tensor in _separate_operands(rewriter)}
    sources = {}
    for uid, (tensor, source) in enumerate(source_of.items(), 1):
        tensor.uid, tensor.name, tensor._extra = uid, "", None
        if tensor.is_virtual and (not rewriter.uses.producer(tensor) or source in stored):
            tensor.is_virtual, tensor.alignment = False, DEFAULT_ALIGNMENT
        if not (as_written and isinstance(tensor.scalar, Constant)):
            tensor.scalar = None
        if not tensor.is_virtual and tensor.scalar is None:
            sources[uid] = source
    graph.nodes = [replace(node, name="", _extra=None) for node in graph.nodes]
    graph.context = replace(context, name="", _extra=None)
    return Subgraph(tuple(nodes), graph, sources)


def _separate_operands(rewriter: Rewriter) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each further port that reads an input a twin of it, and yields the two.

    The frontend transposes attention's K in place, which would reach a Q or a V that is the same tensor.
    """
    for node in (node for node in rewriter.graph.nodes if not node.op.is_elementwise):
        seen = set()
        for port, tensor in list(node.inputs.items()):
            if tensor in seen and not rewriter.uses.producer(tensor):
                rewriter.set_port(node, port, replace(tensor))
                yield node[port], tensor
            seen.add(tensor)


def _batch_axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(extent, step) for extent, step in zip(tensor.dim[:-2], tensor.stride, strict=False) if extent > 1]


def is_foldable(tensor: Tensor) -> bool:
    """Returns whether one stride steps through all of the batch axes."""
    return all(outer == extent * step for (_, outer), (extent, step) in pairwise(_batch_axes(tensor)))


def fold_batches(subgraph: Subgraph) -> Subgraph:
    """Brings a matmul to rank 3, the only one that cuDNN multiplies, if that moves no element. It changes `graph`."""
    result = next((node["C"] for node in subgraph.graph.nodes if isinstance(node.op, Matmul)), None)
    if result is None or len(result.dim) == 3:
        return subgraph
    batch, tensors = result.dim[:-2], subgraph.graph.tensors
    for tensor in tensors:
        is_whole_or_none = tensor.dim[:-2] in (batch, (1,) * len(batch)) and len(tensor.dim) == len(result.dim)
        if not (is_whole_or_none and (tensor.is_virtual or is_foldable(tensor))):
            return subgraph
    for tensor in tensors:
        _, step = (_batch_axes(tensor) or [(1, max(span(tensor.dim, tensor.stride), *tensor.stride))])[-1]
        tensor.dim, tensor.stride = (prod(tensor.dim[:-2]), *tensor.dim[-2:]), (step, *tensor.stride[-2:])
    return replace(subgraph, note=f"axes {listing(range(len(batch)))} folded into one" if batch else "axis 0 added")
