"""The arithmetic and the memory traffic that a graph calls for, to set its time against."""

from math import prod

import numpy as np

from graphjson._dtypes import byte_size
from graphjson._graph import Graph
from graphjson._ops.attention import Attention, BackwardAttention
from graphjson._ops.base import Node
from graphjson._ops.convolution import Convolution
from graphjson._runtime.capacity import elements
from graphjson._runtime.numbers import Arrays
from graphjson._runtime.sides import sides_of
from graphjson._tensor import element_count, type_of


def operations(graph: Graph, arrays: Arrays) -> int:
    """The multiplications and additions of the products, convolutions and attention. Masked scores do not count."""
    return 2 * sum(_multiplications(node, arrays) for node in graph.nodes)


def traffic(graph: Graph, arrays: Arrays) -> int:
    """The bytes of reading each input, and writing each output, once."""
    tensors = [tensor for tensor in (*graph.inputs, *graph.outputs) if not tensor.is_pass_by_value]
    return sum(byte_size(type_of(tensor), elements(tensor, arrays)) for tensor in tensors)


def _multiplications(node: Node, arrays: Arrays) -> int:
    op = node.op
    if isinstance(op, Attention):
        sizes = op.sizes(node)
        # The backward pass works the scores out again, and then has two products for each forward one.
        widths = sizes.key_width + sizes.value_width
        per_score = 2 * widths + sizes.key_width if isinstance(op, BackwardAttention) else widths
        lengths = (side.lengths(arrays) or side.decode(None) for side in sides_of(op, node))
        return per_score * sizes.heads * sum(_visible_scores(op, *pair) for pair in zip(*lengths, strict=True))
    if isinstance(op, Convolution):
        _, weights, result = op.roles
        return element_count(node[result]) * prod(node[weights].dim[1:])
    if node.tag in ("MATMUL", "MATMUL_FP8"):
        return element_count(node["C"]) * node["A"].dim[-1]
    if node.tag == "MOE_GROUPED_MATMUL":
        return element_count(node["Output"]) * node["Token"].dim[-1]
    if node.tag == "MOE_GROUPED_MATMUL_BWD":
        return element_count(node["DOutput"]) * node["Token"].dim[-1]
    return 0


def _visible_scores(op: Attention, queries: int, keys: int) -> int:
    diagonal = np.arange(queries, dtype=np.float64) + (keys - queries if op.diagonal_alignment == "BOTTOM_RIGHT" else 0)
    end = diagonal + (np.inf if op.right_bound is None else op.right_bound + 1)
    start = diagonal - (np.inf if op.left_bound is None else op.left_bound - 1)
    return int((end.clip(0, keys) - start.clip(0, keys)).clip(0).sum())
