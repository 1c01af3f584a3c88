"""SLICE, TRANSPOSE and RESHAPE as views of their input's memory, followed by a copy where a view will not do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphjson._backends.cudnn.codegen.support import exact_type, reads_memory, refusal
from graphjson._backends.cudnn.compiler.emitter import Editor
from graphjson._ir import DataType, Dims, Node, Tensor, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.graph import with_offsets
from graphjson._ir.strides import axis_order, overlaps, packed, row_major, same_layout, span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.layout import Reshape, Slice, Transpose
from graphjson._ops.pointwise import Pointwise


@dataclass(frozen=True, slots=True)
class View:
    """Where a tensor with no memory of its own lies: `offset` elements into `base`, which is not a view."""

    base: Tensor
    offset: int
    #: Whether it is laid out as cuDNN's kernels assume: a unit stride, and rows that start on 16 bytes.
    suits_cudnn: bool = False


def place_views(origins: Mapping[Node, Node]) -> tuple[dict[Node, Node], dict[Tensor, View]]:
    """The nodes with copies added, and the outputs that are views. Virtual tensors may be given other strides."""
    placer = _Placer(list(origins))
    for node, origin in origins.items():
        placer.origin = origin
        placer.place(node)
    return placer.origins, placer.views


def base_of(tensor: Tensor, views: Mapping[Tensor, View]) -> Tensor:
    """The tensor that owns this one's memory."""
    return views[tensor].base if tensor in views else tensor


def copying(data_type: DataType) -> Pointwise:
    """An IDENTITY that changes no value of this type."""
    return Pointwise(mode="IDENTITY", compute_data_type=exact_type(data_type))


class _Placer(Editor):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.views: dict[Tensor, View] = {}
        #: Tensors whose strides are part of the graph's meaning.
        self.pinned = {node["X"] for node in nodes if reads_memory(node)}
        ports = (ports for node in nodes if refusal(node) for ports in (node.inputs, node.outputs))
        self.for_cudnn = with_offsets(tensor for side in ports for tensor in side.values())

    def place(self, node: Node) -> None:
        if isinstance(node.op, Slice | Transpose | Reshape) and refusal(node) is None:
            self._place_view(node)
            return
        for result in node.outputs.values():
            self._make_storable(result)
        self.keep(node)

    def _place_view(self, node: Node) -> None:
        source, result = node["X"], node["Y"]
        start, stride = _window(node)
        if stride is None:
            source = self._copy(source, Tensor(source.dim, row_major(source.dim), source.data_type, is_virtual=True))
            stride = row_major(result.dim)
        as_declared = same_layout(result.dim, stride, result.stride)
        viewed = Tensor(result.dim, result.stride if as_declared else stride, source.data_type, is_virtual=True)
        outer = self.views.get(source, View(source, 0))
        view = View(outer.base, outer.offset + start)
        view = replace(view, suits_cudnn=_suits_cudnn(viewed, view))
        if result in self.for_cudnn:
            serves = as_declared and view.suits_cudnn
        else:
            serves = as_declared or result not in self.pinned
        if serves and result.is_virtual and result.data_type == source.data_type:
            result.stride, viewed = viewed.stride, result
        self.views[self.add(node.op, {"X": source}, viewed)] = view
        if viewed is not result:
            self._make_storable(result)
            self._copy(viewed, result)

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        return self.add(copying(type_of(source)), {"IN_0": source}, target)

    def _make_storable(self, tensor: Tensor) -> None:
        """Inference copies an input's strides, which for a result may overlap, or skip elements as cuDNN cannot."""
        if not tensor.is_virtual or tensor in self.pinned or tensor.ragged_offset or tensor.reordering_type != "NONE":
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
    """The offset and the strides with which Y lies in X's memory; no strides if it does not."""
    op, source, result = node.op, node["X"], node["Y"]
    if isinstance(op, Reshape):
        return 0, result.stride if reads_memory(node) else _regrouped(source, result.dim)
    starts = zip(op.slices, source.stride, strict=True) if isinstance(op, Slice) else ()
    return sum(start * step for (start, _), step in starts), op.infer(node)["Y"].stride(result.dim)


def _regrouped(source: Tensor, dim: Dims) -> Dims | None:
    """Strides that give the source's values in row-major order as `dim`, if the axes to be joined are contiguous."""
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
