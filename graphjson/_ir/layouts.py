"""Turns named layouts into strides, and strides back into an order of axes."""

from collections.abc import Sequence
from typing import Literal, get_args

from graphjson._diagnostics.rules import tensors
from graphjson._ir.arguments import graph_error, integers, require_known, wrong_value
from graphjson._ir.strides import Dims, packed
from graphjson._ir.tensor import Tensor

LayoutName = Literal[
    "ROW_MAJOR", "COLUMN_MAJOR", "BHSD", "BSHD", "SBHD", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"
]  # fmt: skip
#: A name, or the axes from outermost to innermost.
Layout = LayoutName | Sequence[int]

_LOGICAL_ORDERS = ("BHSD", "NCW", "NCHW", "NCDHW")


def strides(dim: Dims, layout: Layout | None, stride: Sequence[int] | None, *, is_ragged: bool = False) -> Dims:
    """Returns the strides that a caller asks for. By default a ragged tensor is BSHD, and a dense one row-major."""
    if stride is not None:
        if layout is not None:
            raise wrong_value("layout", layout, "left out where stride is given")
        if len(steps := integers("stride", stride)) != len(dim):
            raise graph_error(
                tensors.RANK, f"dim {list(dim)} has {len(dim)} extents, but there are {len(steps)} strides"
            )
        return steps
    if layout is None:
        layout = "BSHD" if is_ragged and len(dim) == 4 else "ROW_MAJOR"
    order = _named_order(layout, len(dim)) if isinstance(layout, str) else integers("layout", layout)
    if sorted(order) != list(range(len(dim))):
        message = f"the layout {layout} does not name each axis of dim {list(dim)} once"
        raise graph_error(tensors.RANK, message, "Use a layout of the tensor's rank.")
    return integers("stride", packed(dim, order))


def _named_order(name: str, rank: int) -> Dims:
    require_known("layout", name, get_args(LayoutName))
    if name == "ROW_MAJOR":
        return tuple(range(rank))
    if name == "COLUMN_MAJOR":
        return (*range(rank - 2), rank - 1, rank - 2)
    logical = next(order for order in _LOGICAL_ORDERS if sorted(order) == sorted(name))
    return tuple(map(logical.index, name))


def nesting(tensor: Tensor) -> list[int]:
    """Returns the axes from outermost to innermost. An axis of extent 1 lies inside a longer one of the same stride."""
    dim, stride = tensor.dim, tensor.stride
    # Offsets take the place of a ragged tensor's batch stride, which may be anything.
    outermost = [0] if tensor.ragged_offset else []
    others = range(len(outermost), len(dim))
    return outermost + sorted(others, key=lambda axis: (stride[axis] != 0, -stride[axis], -dim[axis]))


def restrided(tensor: Tensor, dim: Dims) -> Dims:
    """Returns the tensor's strides for other extents. Those inside the innermost changed axis stay, gaps included."""
    stride, reach, is_inside = list(tensor.stride), 1, True
    for axis in reversed(nesting(tensor)):
        is_changed = dim[axis] != tensor.dim[axis]
        if stride[axis] == 0 and (tensor.dim[axis] > 1 or not is_changed) and not (tensor.ragged_offset and axis == 0):
            continue  # a broadcast
        if is_changed or not is_inside:
            stride[axis] = max(stride[axis], reach) if is_inside else reach
            is_inside = False
        reach = max(reach, stride[axis] * dim[axis]) if dim[axis] > 1 or not is_inside else reach
    return tuple(stride)
