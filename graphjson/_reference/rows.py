"""Works out which rows of a node are independent, so that it can run in blocks, or on only the rows that are needed."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._ir import Dims, Node, Port, Role, Tensor, connected, has, tensors_of
from graphjson._ops.attention import token_axis
from graphjson._ops.convolution import W
from graphjson._ops.matmul import OVERRIDES, C

#: Marks rows. It broadcasts to a dense tensor; for a ragged one, it is a [heads, rows, 1] array for each sequence.
Mask = Any
#: The rows that are needed of each tensor, or None for all of them.
Demand = Mapping[Tensor, Mask | None]
RowsByPort = dict[Port, Mask]

_BLOCK = 2**15  # elements, so that a block's temporaries stay in the processor's cache
_PRODUCT_ROWS = 1024  # fewer would slow BLAS down


def independent_axes(node: Node) -> Dims:
    """Returns the axes, counted from the end, along which a slice of the result needs only that slice of the data."""
    op, rank = node.op, max(len(tensor.dim) for tensor in tensors_of(node))
    if any(tensor.ragged_offset for tensor in tensors_of(node)):
        return ()
    if op.is_elementwise and not op.depends_on_position():
        return tuple(range(-rank, 0))
    if op.is_normalization and op.spanned_axes(node):
        return tuple(axis - rank for axis in range(rank) if axis not in op.normalized_axes(node))
    if op.is_convolution:
        return (-rank,) if W in node else ()
    return (-2,) if C in node and not has(node, *OVERRIDES) else ()


def row_ports(node: Node) -> list[Port]:
    """Returns the ports that are cut into blocks along an independent axis. The result comes last."""
    if not independent_axes(node):
        return []
    result = node.op.outputs.required[0]
    if node.op.is_contraction:
        return [node.op.inputs.required[0], result]
    return [*(port for port, _ in connected(node) if port != result), result]


def is_sampled(node: Node) -> bool:
    """Returns whether the node sums products, and can do so for chosen rows alone."""
    return node.op.is_attention or (node.op.is_contraction and bool(independent_axes(node)))


def has_rows(node: Node, port: Port) -> bool:
    """Returns whether chosen rows of an output can be computed. An amax or a bias gradient takes every row."""
    return bool(token_axis(port)) if node.op.is_attention else port.role is not Role.SCALE


def is_empty(mask: Mask) -> bool:
    return not any(each.any() for each in mask) if isinstance(mask, list) else not mask.any()


def _union(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None or second is None:
        return None
    return list(map(np.logical_or, first, second)) if isinstance(first, list) else first | second


def plan_rows(nodes: list[Node], wanted: Demand) -> tuple[Demand, dict[Node, RowsByPort]]:
    """Returns the rows that are needed of each tensor, and those that each node may confine itself to."""
    demand, selections = dict(wanted), dict[Node, RowsByPort]()
    for tensor in (tensor for node in nodes for tensor in tensors_of(node) if tensor.ragged_offset):
        demand[tensor.ragged_offset or tensor] = None
    for node in reversed(nodes):
        masks = {port: demand[t] for port, t in connected(node) if port in node.outputs and t in demand}
        is_partial = all(m is not None and (has_rows(node, port) or is_empty(m)) for port, m in masks.items())
        if is_partial and (is_sampled(node) or independent_axes(node) or node.op.is_elementwise):
            selections[node] = {port: _spread(node, port, m) for port, m in masks.items() if has_rows(node, port)}
        else:
            demand |= dict.fromkeys(node.outputs.values())
        for port, tensor in connected(node):
            if port not in node.outputs:
                needed = _needed_rows(node, port, tensor, selections[node]) if selections.get(node) else None
                demand[tensor] = _union(demand.get(tensor, needed), needed)
    return demand, selections


def _spread(node: Node, port: Port, mask: Mask) -> Mask:
    """Gives attention an entry for each row."""
    if isinstance(mask, list) or not node.op.is_attention:
        return mask
    return np.broadcast_to(mask.any(-1, keepdims=True), (*node[port].dim[:3], 1))


def _needed_rows(node: Node, port: Port, tensor: Tensor, selection: RowsByPort) -> Mask | None:
    if node.op.is_elementwise and tensor.ragged_offset:
        ((result, mask),) = selection.items()
        return mask if tensor.dim[:3] == node[result].dim[:3] else None
    if node.op.is_convolution or port not in (cut := row_ports(node)) or len(tensor.dim) != len(node[cut[-1]].dim):
        return None
    rank = len(tensor.dim)
    independent = range(-rank, -1) if C in node else independent_axes(node)
    mixed = tuple(axis for axis in range(-rank, 0) if axis not in independent or tensor.dim[axis] == 1)
    needed = np.zeros((1,) * rank, bool)
    for mask in selection.values():
        needed = needed | mask.any(mixed, keepdims=True)
    return needed


def row_blocks(node: Node, selection: RowsByPort | None) -> tuple[int, list[slice | Array]]:
    """Returns the axis to cut a node with independent rows along, and the rows of each block."""
    axes, dim = independent_axes(node), node[row_ports(node)[-1]].dim

    def needed(axis: int) -> Array:
        others = tuple(other for other in range(-len(dim), 0) if other != axis)
        masks = [np.broadcast_to(mask.any(others), dim[axis]) for mask in (selection or {}).values()]
        return np.flatnonzero(np.any(masks, 0))

    if selection is None:  # the outermost axis that gives small blocks, which then lie together in memory
        axis = max(axes, key=lambda axis: min(dim[axis], prod(dim) // _BLOCK))
    else:
        axis = min(axes, key=lambda axis: (len(needed(axis)) / dim[axis], -dim[axis]))
    pixels = prod(dim[2:]) if node.op.is_convolution else 1
    step = max(_BLOCK * dim[axis] // prod(dim), -(-_PRODUCT_ROWS // pixels) if node.op.is_contraction else 1)
    if selection is None or len(rows := needed(axis)) == dim[axis]:
        return axis, [slice(start, start + step) for start in range(0, dim[axis], step)]
    return axis, [rows[start : start + step] for start in range(0, len(rows), step)]


def block_of(dim: Dims, axis: int, rows: slice | Array) -> tuple[Any, ...]:
    """Returns the index of a block in an array, which may be broadcast along the axis."""
    return (..., rows, *[slice(None)] * (-1 - axis)) if len(dim) >= -axis and dim[axis] > 1 else (...,)
