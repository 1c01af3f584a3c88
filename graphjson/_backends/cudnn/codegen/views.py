"""Turns SLICE, TRANSPOSE and RESHAPE into views of their input's memory, with a copy where a view will not do.

A view will not do for an output, for a change of type, where strides cannot express it, or where it goes to cuDNN
without a unit stride and rows of a multiple of 16 bytes.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from math import gcd

from graphjson._backends.cudnn.codegen.limits import exact_type, why_no_kernel
from graphjson._ir import DataType, Dims, Node, Rewriter, Tensor, tensors_of, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.graph import with_offsets
from graphjson._ir.strides import axis_order, overlaps, packed, row_major, same_layout, span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.layout import Reshape, packed_view
from graphjson._ops.pointwise import Pointwise


@dataclass(frozen=True, slots=True)
class View:
    """A tensor with no memory of its own lies `offset` elements into `base`, which is not a view."""

    base: Tensor
    offset: int
    #: Whether it is laid out as cuDNN's kernels assume: a unit stride, and rows that start on 16 bytes.
    suits_cudnn: bool = False


def base_of(tensor: Tensor, views: Mapping[Tensor, View]) -> Tensor:
    """Returns the tensor that owns this one's memory."""
    return views[tensor].base if tensor in views else tensor


def copying(data_type: DataType) -> Pointwise:
    """Returns an IDENTITY that changes no value of this type."""
    return Pointwise(mode="IDENTITY", compute_data_type=exact_type(data_type))


def copy_node(source: Tensor, target: Tensor) -> Node:
    return Node(copying(type_of(source)), {"IN_0": source}, {"OUT_0": target})


def place_views(rewriter: Rewriter) -> dict[Tensor, View]:
    """Adds the copies, and returns the tensors that are views. Virtual tensors may be given other strides."""
    nodes, views = list(rewriter.graph.nodes), dict[Tensor, View]()
    pinned = {node["X"] for node in nodes if node.op.reads_memory()}  # their strides are part of the graph's meaning
    for_cudnn = with_offsets(tensor for node in nodes if why_no_kernel(node) for tensor in tensors_of(node))
    for node in nodes:
        results = list(node.outputs.values())
        if packed_view(node) and not why_no_kernel(node):
            if node["Y"] not in pinned:
                _make_storable(node["Y"])
            _place_packed_view(rewriter, node, views, for_cudnn)
            continue
        if node.op.is_view and not why_no_kernel(node):
            (result,), (viewed, view) = results, _view_of(rewriter, node, views)
            as_declared = viewed.stride == result.stride
            serves = as_declared and view.suits_cudnn if result in for_cudnn else as_declared or result not in pinned
            if serves and result.is_virtual and result.data_type == viewed.data_type:
                result.stride, views[result] = viewed.stride, view
                continue
            views[viewed] = view
            rewriter.set_port(node, "Y", viewed)
            rewriter.insert_after(node, copy_node(viewed, result))
        for result in results:
            if result not in pinned:
                _make_storable(result)
    return views


def _place_packed_view(rewriter: Rewriter, node: Node, views: dict[Tensor, View], for_cudnn: Container[Tensor]) -> None:
    """Lays the ragged side in the memory of the packed side, whose size does not depend on the offsets."""
    source, result = node["X"], node["Y"]
    port, packed_side, ragged = ("X", source, result) if result.ragged_offset else ("Y", result, source)
    token_step, unit = packed_side.stride[0], ragged.stride[2] // gcd(ragged.stride[2], ragged.ragged_offset_multiplier)
    if not token_step or token_step % unit:
        # No whole multiplier leads from the offsets to these tokens, so they pass through a copy with wider ones.
        _, heads, width = packed_side.dim
        stride = (-(-heads * width // unit) * unit, width, 1)
        stored = Tensor(packed_side.dim, stride, packed_side.data_type, is_virtual=True)
        rewriter.set_port(node, port, stored)
        if port == "X":
            rewriter.insert_before(node, copy_node(source, stored))
        else:
            rewriter.insert_after(node, copy_node(stored, result))
        packed_side = stored
    viewed, outer = _as_ragged(packed_side, ragged), views.get(packed_side, View(packed_side, 0))
    view = replace(outer, suits_cudnn=_suits_cudnn(packed_side, outer) and packed_side.stride[2] == 1)
    if ragged.is_virtual and ragged not in views and (view.suits_cudnn or ragged not in for_cudnn):
        ragged.stride, ragged.ragged_offset_multiplier = viewed.stride, viewed.ragged_offset_multiplier
        views[ragged] = view
        return
    views[viewed] = view
    rewriter.set_port(node, "Y" if port == "X" else "X", viewed)
    if port == "X":
        rewriter.insert_after(node, copy_node(viewed, result))
    else:
        rewriter.insert_before(node, copy_node(source, viewed))


def _as_ragged(packed_side: Tensor, ragged: Tensor) -> Tensor:
    """Describes packed tokens as a tensor that is ragged over the same offsets as `ragged`."""
    token_step, head_step, step = packed_side.stride
    multiplier = ragged.ragged_offset_multiplier * token_step // ragged.stride[2]
    stride = (token_step * ragged.dim[2], head_step, token_step, step)
    return replace(ragged, uid=None, is_virtual=True, stride=stride, ragged_offset_multiplier=multiplier)


def _view_of(rewriter: Rewriter, node: Node, views: Mapping[Tensor, View]) -> tuple[Tensor, View]:
    """Describes Y in X's memory. X is first replaced by a packed copy, if no strides can describe Y in it."""
    source, result = node["X"], node["Y"]
    start, stride = _window(node)
    if stride is None:
        source = Tensor(source.dim, row_major(source.dim), source.data_type, is_virtual=True)
        stride = row_major(result.dim)
        rewriter.insert_before(node, copy_node(node["X"], source))
        rewriter.set_port(node, "X", source)
    if same_layout(result.dim, stride, result.stride):
        stride = result.stride
    viewed, outer = Tensor(result.dim, stride, source.data_type, is_virtual=True), views.get(source, View(source, 0))
    view = View(outer.base, outer.offset + start)
    return viewed, replace(view, suits_cudnn=_suits_cudnn(viewed, view))


def _make_storable(tensor: Tensor) -> None:
    """Packs a result whose strides, which inference copied from an input, overlap or have no unit step."""
    if not tensor.is_virtual or tensor.ragged_offset or tensor.reordering_type != "NONE":
        return
    if overlaps(tensor.dim, tensor.stride) is not False or min(_steps(tensor), default=1) != 1:
        outermost = span(tensor.dim, tensor.stride)
        tensor.stride = packed(tensor.dim, axis_order([step or outermost for step in tensor.stride]))


def _steps(tensor: Tensor) -> list[int]:
    return [step for extent, step in zip(tensor.dim, tensor.stride, strict=True) if extent > 1]


def _suits_cudnn(tensor: Tensor, view: View) -> bool:
    innermost, *outer = sorted(_steps(tensor)) or [1]
    aligned = all(step * BITS[type_of(tensor)] % (8 * DEFAULT_ALIGNMENT) == 0 for step in (view.offset, *outer))
    return innermost == 1 and aligned and view.base.alignment >= DEFAULT_ALIGNMENT and not view.base.is_pass_by_value


def _window(node: Node) -> tuple[int, Dims | None]:
    """Returns the offset and the strides with which Y lies in X's memory, or no strides if it does not."""
    op, source, result = node.op, node["X"], node["Y"]
    if isinstance(op, Reshape):
        return 0, result.stride if node.op.reads_memory() else _regrouped(source, result.dim)
    taken = zip(op.source_ranges(node, list(map(range, result.dim))) or (), source.stride, strict=False)
    return sum(part.start * step for part, step in taken), op.infer(node)["Y"].stride(result.dim)


def _regrouped(source: Tensor, dim: Dims) -> Dims | None:
    """Returns strides that give the values in row-major order as `dim`, if the axes to be joined are contiguous."""
    axes = [axis for axis in zip(source.dim, source.stride, strict=True) if axis[0] > 1]
    stride: list[int] = []
    available, step = 1, 1
    for extent in reversed(dim):
        while available % extent:
            outer_extent, outer_step = axes.pop()
            if available == 1:
                step = outer_step
            elif outer_step != step * available:
                return None
            available *= outer_extent
        stride.insert(0, step)
        available, step = available // extent, step * extent
    return tuple(stride)
