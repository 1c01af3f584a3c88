"""Summarizes attention, so that a graph in cuDNN's own log can be matched with the frontend's document of it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphjson._importers.opgraph import scores
from graphjson._ir import DataType, Graph, Node, Role, Tensor, connected, has, tensors_of
from graphjson._ops.attention import attention_of, ports

#: For these versions of cuDNN, the frontend adds a padding mask to some backward passes.
_PADS_BACKWARD = re.compile(r"9\.(?:(?:[0-9]|1[0-4])\.\d+|15\.0)")

#: A tensor's type, extents and strides, in a form that swapping its axes does not change.
_Footprint = tuple[DataType | None, tuple[tuple[int, int], ...]]


class _Key(NamedTuple):
    is_backward: bool
    query: _Footprint
    key: _Footprint


@dataclass(frozen=True)
class AttentionSummary:
    """Holds enough of an attention graph to find the same graph in the other log, and to see what one of them lacks."""

    key: _Key
    features: Counter[str]
    buffers: Counter[_Footprint]
    #: The features of a document that the frontend may add or leave out when it builds the graph.
    optional: frozenset[str] = frozenset()
    #: cuDNN's JSON of the graph, from which a document can get back its callbacks.
    operation_graph: object = field(default=None, compare=False, repr=False)


def summary_of(
    query: Tensor, key: Tensor, features: Counter[str], tensors: Iterable[Tensor], *, is_backward: bool
) -> AttentionSummary:
    buffers = Counter(_footprint(t) for t in set(tensors) if not (t.is_virtual or t.is_pass_by_value))
    return AttentionSummary(_Key(is_backward, _footprint(query), _footprint(key)), +features, buffers)


def _footprint(tensor: Tensor) -> _Footprint:
    axes = zip(tensor.dim, tensor.stride, strict=False)
    return tensor.data_type, tuple(sorted(axis for axis in axes if axis[0] > 1))


def features_of(node: Node) -> Counter[str]:
    """Counts what the options of an SDPA node do to its scores."""
    op = attention_of(node)
    return Counter({
        scores.SCALE: op.attn_scale_value is not None or ports.ATTN_SCALE in node,
        scores.BIAS: ports.BIAS in node,
        scores.ALIBI: op.has_alibi(),
        scores.PADDING: op.padding_mask,
        scores.RIGHT_BOUND: op.right_bound is not None,
        scores.LEFT_BOUND: op.left_bound is not None,
    })  # fmt: skip


def summary_of_document(resolved: Graph) -> AttentionSummary | None:
    """Summarizes a document's first attention."""
    for node in resolved.nodes:
        if node.op.is_attention and has(node, ports.Q) and has(node, ports.K):
            op, query = attention_of(node), node[ports.Q]
            scales = {tensor for _, tensor in connected(node, Role.BLOCK_SCALE)}  # a build changes their strides
            tensors = (tensor for other in resolved.nodes for tensor in tensors_of(other) if tensor not in scales)
            summary = summary_of(query, node[ports.K], features_of(node), tensors, is_backward=op.is_backward)
            # The frontend leaves out a bottom-right bound of a single query, since it masks nothing.
            masks_nothing = query.dim[2:3] == (1,) and op.diagonal_alignment == "BOTTOM_RIGHT" and op.left_bound is None
            gets_padding = op.is_backward and bool(_PADS_BACKWARD.fullmatch(resolved._envelope.cudnn_backend_version))
            optional = [scores.RIGHT_BOUND] * masks_nothing + [scores.PADDING] * (gets_padding and not op.padding_mask)
            return replace(summary, optional=frozenset(optional))
    return None
