"""Nodes that move elements without changing them."""

import numpy as np

from graphjson._arrays.errors import RunError
from graphjson._arrays.ragged import strided
from graphjson._arrays.rounding import Array
from graphjson._arrays.storage import lay_out, survives
from graphjson._ir import Node
from graphjson._ir.strides import span
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._reference.kernels import Values, kernel, refused


@kernel(
    Reshape,
    implements="X Y dim stride reshape_mode",
    remark="Refuses a VIEW_ONLY reshape that reads memory which is not an element of X.",
)
def reshape(op: Reshape, node: Node, x: Values) -> Values:
    source, result = node["X"], node["Y"]
    if op.reshape_mode == "LOGICAL":
        return {"Y": x["X"].reshape(result.dim)}

    def viewed(array: Array) -> Array:
        return strided(lay_out(array, source.stride), result.dim, result.stride)

    if not survives(source, x["X"], source.stride):
        raise RunError([refused(node, "X", "a view of X, whose strides give different values one address")])
    if span(result.dim, result.stride) > span(source.dim, source.stride) or not viewed(np.ones(source.dim, bool)).all():
        raise RunError([refused(node, "Y", "a view that reads the gaps between the rows of X, or past its end")])
    return {"Y": viewed(x["X"])}


@kernel(Transpose, implements="X Y permutation")
def transpose(op: Transpose, node: Node, x: Values) -> Values:
    return {"Y": x["X"].transpose(op.permutation)}


@kernel(Slice, implements="X Y slices slice_strides")
def take_slice(op: Slice, node: Node, x: Values) -> Values:
    return {"Y": x["X"][tuple(slice(taken.start, taken.stop, taken.step) for taken in op.ranges())]}


@kernel(Concatenate, implements="Y axis", ignores="in_place_index")
def concatenate(op: Concatenate, node: Node, x: Values) -> Values:
    return {"Y": np.concatenate([x[port] for port in sorted(x, key=int)], op.axis)}
