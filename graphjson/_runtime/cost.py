"""The arithmetic and the memory traffic that a graph calls for, to set its time against."""

import numpy as np

from graphjson._ir import Graph, Node, type_of
from graphjson._ir.dtypes import byte_size
from graphjson._ops.attention import Attention
from graphjson._runtime.capacity import elements
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.sides import sides_of


def operations(graph: Graph, arrays: Arrays) -> int:
    """A multiply-add is two. Scores that the lengths or the band mask out do not count."""
    return sum(_operations(node, arrays) for node in graph.nodes)


def traffic(graph: Graph, arrays: Arrays) -> int:
    """The bytes of reading each input, and writing each output, once."""
    tensors = [tensor for tensor in (*graph.inputs, *graph.outputs) if not tensor.is_pass_by_value]
    return sum(byte_size(type_of(tensor), elements(tensor, arrays)) for tensor in tensors)


def _operations(node: Node, arrays: Arrays) -> int:
    op, unmasked = node.op, node.op.flops(node) or 0
    if not isinstance(op, Attention):
        return unmasked
    sizes = op.sizes(node)
    lengths = (side.lengths(arrays) or side.decode(None) for side in sides_of(op, node))
    visible = sum(_visible_scores(op, *pair) for pair in zip(*lengths, strict=True))
    return unmasked * visible // (sizes.batch * sizes.query_length * sizes.key_length)


def _visible_scores(op: Attention, queries: int, keys: int) -> int:
    diagonal = np.arange(queries, dtype=np.float64) + (keys - queries if op.diagonal_alignment == "BOTTOM_RIGHT" else 0)
    end = diagonal + (np.inf if op.right_bound is None else op.right_bound + 1)
    start = diagonal - (np.inf if op.left_bound is None else op.left_bound - 1)
    return int((end.clip(0, keys) - start.clip(0, keys)).clip(0).sum())
