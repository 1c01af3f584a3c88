"""The arithmetic and the memory traffic that a graph calls for, to set its time against."""

import numpy as np

from graphjson._arrays.capacity import elements
from graphjson._arrays.rounding import Arrays
from graphjson._arrays.sides import Side, attentions, band
from graphjson._ir import Graph, Node, type_of
from graphjson._ir.dtypes import byte_size
from graphjson._ops.attention import attention_of


def operations(graph: Graph, arrays: Arrays) -> int:
    """Counts the arithmetic, a multiply-add as two. Scores that the lengths or the band mask out do not count."""
    plain = sum(node.op.flops(node) or 0 for node in graph.nodes if not node.op.is_attention)
    return plain + sum(_visible_operations(*attention, arrays) for attention in attentions(graph))


def traffic(graph: Graph, arrays: Arrays) -> int:
    """Counts the bytes of reading each input, and writing each output, once."""
    tensors = [tensor for tensor in (*graph.inputs, *graph.outputs) if not tensor.is_pass_by_value]
    return sum(byte_size(type_of(tensor), elements(tensor, arrays)) for tensor in tensors)


def _visible_operations(node: Node, queries: Side, keys: Side, arrays: Arrays) -> int:
    op, visible = attention_of(node), 0
    for rows, columns in zip(*(side.lengths(arrays) or side.decode(None) for side in (queries, keys)), strict=True):
        (first, last), row = band(op, rows, columns), np.arange(rows)
        start, end = row + first, row + last + 1
        visible += int((end.clip(0, columns) - start.clip(0, columns)).clip(0).sum())
    return op.flops(node) * visible // (queries.batch * queries.longest * keys.longest)
