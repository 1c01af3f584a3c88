"""Legalizes matmul, convolution, norm and attention nodes for cuDNN.

Where cuDNN refuses a node's types or layouts, this yields equivalent forms with casts and copies before and after it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

from graphjson import ops
from graphjson._backends.cudnn.codegen import View, why_no_kernel
from graphjson._backends.cudnn.codegen.views import copy_node, copying
from graphjson._backends.cudnn.compiler.allowlist import is_packed, is_plain_matrix, suits_attention
from graphjson._backends.cudnn.compiler.subgraphs import is_foldable
from graphjson._ir import (
    DataType,
    Dims,
    Graph,
    Node,
    Op,
    Port,
    Rewriter,
    Role,
    Tensor,
    connected,
    element_count,
    present,
    tensors_of,
    type_of,
)
from graphjson._ir.dtypes import BITS
from graphjson._ir.op import Computing
from graphjson._ir.scalars import Embedded
from graphjson._ir.strides import channels_last, packed, row_major, same_layout
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import Attention, page_tables
from graphjson._ops.attention.ports import BIAS, CUMULATIVE_LENGTHS
from graphjson._ops.block_scale import BlockScaling
from graphjson._ops.norm import EPSILON, Normalization
from graphjson._ops.rng import SEED

#: The types whose every value FLOAT holds.
_WITHIN_FLOAT = frozenset({"FLOAT", "HALF", "BFLOAT16", "FP8_E4M3", "FP8_E5M2", "INT8", "UINT8"})


class Form(Rewriter):
    """Holds a copy of a root op, `node`, in a graph of its own with the nodes that convert its operands."""

    def __init__(self, root: Node, views: dict[Tensor, View]) -> None:
        self.root, self.node, self.views = root, replace(root), views
        super().__init__(Graph([self.node]))
        #: What each added node does, for the list of steps.
        self.purposes: dict[Node, str] = {}

    def alias(self, tensor: Tensor, start: int = 0, **changes: Any) -> Tensor:
        """Returns another description of the tensor's memory, and adds it to `views`."""
        alias = replace(tensor, uid=None, is_virtual=True, **changes)
        view = self.views.get(tensor, View(tensor, 0))
        self.views[alias] = View(view.base, view.offset + start)
        return alias

    def redescribe(self, port: str, **changes: Any) -> None:
        self.set_port(self.node, port, self.alias(self.node[port], **changes))

    def compute(self, op: Op, data_type: DataType, *operands: Tensor) -> Tensor:
        dim = operands[0].dim
        result = Tensor(dim, row_major(dim), data_type, is_virtual=True)
        node = Node(op, dict(zip(op.inputs.names, operands, strict=False)), {"OUT_0": result})
        self.insert_before(self.node, node)
        self.purposes[node] = "computes plain offsets and lengths"
        return result

    def convert(self, port: str, data_type: DataType | None = None, stride: Dims = ()) -> None:
        """Puts a copy on the port, unless its tensor is aligned, and of this type and layout, already."""
        tensor = self.node[port]
        data_type, stride = data_type or type_of(tensor), stride or tensor.stride
        is_alike = data_type == tensor.data_type and same_layout(tensor.dim, stride, tensor.stride)
        if tensor.is_pass_by_value or (is_alike and tensor.alignment >= DEFAULT_ALIGNMENT):
            return
        copy = replace(
            tensor, uid=None, is_virtual=True, data_type=data_type, stride=stride, alignment=DEFAULT_ALIGNMENT
        )
        self.substitute(port, copy, copy)

    def substitute(self, port: str, operand: Tensor, copy: Tensor) -> None:
        """Puts `operand` on the port. The values pass through `copy`, which is the operand or a view of it."""
        tensor = self.node[port]
        self.set_port(self.node, port, operand)
        source, target = (tensor, copy) if port in self.node.inputs else (copy, tensor)
        node = copy_node(source, target)
        (self.insert_before if source is tensor else self.insert_after)(self.node, node)
        is_cast = source.data_type != target.data_type
        change = f"from {source.data_type} to {target.data_type}" if is_cast else f"to stride {list(target.stride)}"
        peers = (other for other, t in connected(self.root, Role.DATA, Role.WEIGHT) if t.data_type == copy.data_type)
        if is_cast and (peer := next(peers, None)):
            change += f" to match {peer}"
        self.purposes[node] = f"{'converts' if is_cast else 'copies'} {port} {change}"


def legalize(root: Node, views: dict[Tensor, View]) -> Iterator[Form]:
    """Yields the other forms to offer cuDNN, those with fewer copies first."""
    if root.op.inputs.numbered:
        return  # no conversion helps a concatenation or a custom reduction
    attempts: list[tuple[Callable[[Form], None], ...]] = [(), (_widen,), (_repack,), (_widen, _repack)]
    if root.op.is_attention:
        # Ragged and paged attention has been checked only on 16-bit data, and widening would copy whole pools.
        is_dense = not page_tables(root) and not any(tensor.ragged_offset for tensor in tensors_of(root))
        narrow_at = len(attempts) if is_dense else 1
        attempts[narrow_at:narrow_at] = [(_narrow,), (_narrow, _repack)]
        attempts[1:1] = [(_usual_types,), (_usual_types, _repack)]
        attempts = [
            edits + offsets for edits in attempts for offsets in ((_gather_offsets,), (_gather_offsets, _plain_offsets))
        ]
    elif isinstance(root.op, ops.BatchNorm | ops.BatchNormBackward):
        attempts.append((_as_padded_images,))
    elif isinstance(root.op, ops.LayerNorm | ops.LayerNormBackward | ops.RmsNorm | ops.RmsNormBackward):
        attempts.append((_as_rows,))
    for edits in attempts:
        form = Form(root, views)
        for edit in (_simplify, *edits):
            edit(form)
        is_new = (form.node.op, connected(form.node)) != (root.op, connected(root))
        if is_new and not any(why_no_kernel(node) for node in form.graph.nodes if node is not form.node):
            yield form


def _simplify(form: Form) -> None:
    """Computes in FLOAT, and leaves out what has no effect. Neither needs a copy."""
    node = form.node
    if node.op.is_backward and EPSILON in node:
        form.set_port(node, EPSILON, None)
    if isinstance(node.op, Attention) and not node.op.draws_random_numbers() and SEED not in node:
        node.op = node.op.model_copy(update={"dropout_probability": None})
    if getattr(node.op, "compute_data_type", None) in ("HALF", "BFLOAT16"):  # forward attention has one too
        node.op = node.op.model_copy(update={"compute_data_type": "FLOAT"})


def _widen(form: Form) -> None:
    """Converts the operands to FLOAT, which changes no value. An integer product is instead cast once complete."""
    node, op = form.node, form.node.op
    if isinstance(op, Computing) and op.compute_data_type == "INT32":
        for port in list(node.outputs):
            form.convert(port, "INT32")
        return
    operands = connected(node) if op.is_normalization else connected(node, Role.DATA, Role.WEIGHT)
    if isinstance(op, ops.Matmul | ops.MoeGroupedMatmul | ops.MoeGroupedMatmulBackward):
        operands = [(port, tensor) for port, tensor in operands if port in node.inputs]  # cuDNN casts their results
    if _fit_in_float(operands) and not (isinstance(op, Attention) and op.is_fp8):
        for port, _ in operands:
            form.convert(port, "FLOAT")


def _fit_in_float(operands: list[tuple[Port, Tensor]]) -> bool:
    return all(tensor.data_type in _WITHIN_FLOAT or tensor.is_pass_by_value for _, tensor in operands)


def _usual_types(form: Form) -> None:
    """Gives attention FLOAT scale factors, and results in the 16-bit type to which it rounds its probabilities."""
    for port, _ in connected(form.node, Role.SCALE):
        form.convert(port, "FLOAT")
    if BITS[data_type := type_of(form.node["Q"])] == 16:
        for port in sorted(port for port, _ in connected(form.node, Role.DATA) if port in form.node.outputs):
            form.convert(port, data_type)


def _narrow(form: Form) -> None:
    """Converts all of attention's data to the 16-bit type that some of it has."""
    data = connected(form.node, Role.DATA)
    narrow = {type_of(tensor) for _, tensor in data} - {"FLOAT"}
    if narrow in ({"HALF"}, {"BFLOAT16"}):
        for port, _ in data:
            form.convert(port, min(narrow))


def _repack(form: Form) -> None:
    node = form.node
    for port, tensor in connected(node):
        if tensor.reordering_type != "NONE" or element_count(tensor) == 1:
            continue
        if isinstance(node.op, ops.Matmul):
            tensor = _with_whole_batch(form, port)
            # Only 8-bit operands need one particular axis innermost.
            suits = BITS[type_of(tensor)] > 8 and is_foldable(tensor) and is_plain_matrix(tensor)
        else:
            suits = node.op.is_attention and suits_attention(port, tensor)
        form.convert(port, stride=tensor.stride if suits or tensor.ragged_offset else _usual_stride(node, port))


def _with_whole_batch(form: Form, port: str) -> Tensor:
    """Repeats an operand that is broadcast along only some of several batch axes, since cuDNN has one."""
    tensor, batch = form.node[port], form.node["C"].dim[:-2]
    if tensor.dim[:-2] != batch and max(tensor.dim[:-2]) > 1:
        stride = tuple(step if extent > 1 else 0 for extent, step in zip(tensor.dim[:-2], tensor.stride, strict=False))
        form.redescribe(port, dim=batch + tensor.dim[-2:], stride=stride + tensor.stride[-2:])
    return form.node[port]


def _usual_stride(node: Node, port: Port) -> Dims:
    op, dim = node.op, node[port].dim
    axes = range(len(dim))
    if op.data_axes == "channels" or isinstance(op, BlockScaling | ops.Reduction):
        return channels_last(dim)
    if port == BIAS:
        return row_major((*dim[:3], -(-dim[3] // 8) * 8))
    if port.role is Role.WEIGHT:
        return packed(dim, (*axes[:-2], axes[-1], axes[-2]))
    if isinstance(op, Normalization):
        return packed(dim, sorted(axes, key=op.normalized_axes(node).__contains__))
    return row_major(dim)


def _as_padded_images(form: Form) -> None:
    """Pads a batch norm to a multiple of 8 channels. What the added ones hold reaches no other."""

    def padded(dim: Dims) -> tuple[Dims, Dims]:
        batch, channels = dim[0], -(-dim[1] // 8) * 8
        return (batch, channels, prod(dim[2:]), 1), channels_last((batch, channels, *dim[2:]))

    _at_rank_4(form, padded)


def _as_rows(form: Form) -> None:
    """Turns a layer or RMS norm into one of the rows of a matrix, wherever its axes lie."""
    assert isinstance(form.node.op, Normalization)
    normalized = form.node.op.normalized_axes(form.node)

    def rows(dim: Dims) -> tuple[Dims, Dims]:
        columns = prod(dim[axis] for axis in normalized)
        return (prod(dim) // columns, columns, 1, 1), packed(dim, sorted(range(len(dim)), key=normalized.__contains__))

    _at_rank_4(form, rows)


def _at_rank_4(form: Form, layout: Callable[[Dims], tuple[Dims, Dims]]) -> None:
    """Gives a norm channels-last FLOAT copies. `layout` maps an operand's dim to the copy's, and its strides there."""
    if not _fit_in_float(operands := connected(form.node)):
        return
    for port, tensor in operands:
        if port.scalar:
            form.redescribe(port, dim=(1, 1, 1, 1), stride=(1, 1, 1, 1))
        else:
            dim, stride = layout(tensor.dim)
            operand = Tensor(dim, channels_last(dim), "FLOAT", is_virtual=True)
            form.substitute(port, operand, form.alias(operand, dim=tensor.dim, stride=stride))


def _gather_offsets(form: Form) -> None:
    """Makes dense copies of offsets that are ragged themselves, since cuDNN never receives the offsets of offsets."""
    gathered: dict[Tensor, Tensor] = {}
    for port, tensor in connected(form.node):
        if (offsets := tensor.ragged_offset) and offsets.ragged_offset:
            if offsets not in gathered:
                gathered[offsets] = form.compute(copying(type_of(offsets)), type_of(offsets), offsets)
            form.redescribe(port, ragged_offset=gathered[offsets])


def _plain_offsets(form: Form) -> None:
    """Gives offsets in elements and lengths one by one, as cuDNN needs before 9.24."""
    node = form.node
    subtract, multiply = (ops.Pointwise(mode=mode, compute_data_type="INT64") for mode in ("SUB", "MUL"))
    for port, totals in present(node, *CUMULATIVE_LENGTHS):
        if port.like and totals.ragged_offset is None:
            dim = (totals.dim[0] - 1, *totals.dim[1:])
            ends, starts = form.alias(totals, totals.stride[0], dim=dim), form.alias(totals, dim=dim)
            form.set_port(node, port.like, form.compute(subtract, "INT32", ends, starts))
            form.set_port(node, port, None)
    ragged = {port: (t.ragged_offset, t.ragged_offset_multiplier) for port, t in connected(node) if t.ragged_offset}
    if all(multiplier == 1 and is_packed(offsets) for offsets, multiplier in ragged.values()):
        return
    scaled = {}
    for offsets, multiplier in dict.fromkeys(ragged.values()):
        ones = (1,) * len(offsets.dim)
        factor = Tensor(ones, ones, "INT64", is_pass_by_value=True, scalar=Embedded("INT64", multiplier))
        scaled[offsets, multiplier] = form.compute(multiply, "INT64", offsets, factor)
    for port, key in ragged.items():
        form.redescribe(port, ragged_offset=scaled[key], ragged_offset_multiplier=1)
