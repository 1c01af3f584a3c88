"""Nodes that move elements without changing them."""

import numpy as np

from graphjson._layout import Dims, span
from graphjson._ops.base import Node
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._runtime.capacity import require_memory
from graphjson._runtime.errors import RunError
from graphjson._runtime.numbers import Array
from graphjson._runtime.ragged import strided
from graphjson._runtime.reference.kernels import Values, kernel, refused
from graphjson._runtime.storage import lay_out, survives


@kernel(Reshape, remark="Refuses a VIEW_ONLY reshape that reads a gap between the rows of X.")
def reshape(op: Reshape, node: Node, x: Values) -> Values:
    source, result = node["X"], node["Y"]
    if op.reshape_mode == "LOGICAL":
        return {"Y": x["X"].reshape(result.dim)}
    require_memory(2 * x["X"].itemsize * span(source.dim, source.stride), [source], {})
    if not survives(x["X"], source.stride):
        raise RunError([refused(node, "X", "a view of X, whose strides give different values one address")])
    if not _viewed(np.ones(source.dim, bool), source.stride, result.dim, result.stride).all():
        raise RunError([refused(node, "Y", "a view that reads the gaps between the rows of X")])
    return {"Y": _viewed(x["X"], source.stride, result.dim, result.stride)}


def _viewed(array: Array, stride: Dims, view_dim: Dims, view_stride: Dims) -> Array:
    return strided(lay_out(array, stride), view_dim, view_stride)


@kernel(Transpose)
def transpose(op: Transpose, node: Node, x: Values) -> Values:
    return {"Y": x["X"].transpose(op.permutation)}


@kernel(Slice)
def take_slice(op: Slice, node: Node, x: Values) -> Values:
    return {"Y": x["X"][tuple(slice(taken.start, taken.stop, taken.step) for taken in op.ranges())]}


@kernel(Concatenate)
def concatenate(op: Concatenate, node: Node, x: Values) -> Values:
    return {"Y": np.concatenate([x[port] for port in sorted(x, key=int)], op.axis)}
