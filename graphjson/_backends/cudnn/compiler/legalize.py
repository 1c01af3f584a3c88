"""Legalizes matmul, convolution, norm and attention nodes for cuDNN.

Where cuDNN refuses a node's types or layouts, this yields equivalent forms with casts and copies before and after it.
"""

from collections.abc import Callable, Iterator
from math import prod

from graphjson import ops
from graphjson._backends.cudnn.codegen import View, why_no_kernel
from graphjson._backends.cudnn.compiler.allowlist import is_matmul, is_plain_matrix, suits_attention
from graphjson._backends.cudnn.compiler.attention_forms import attention_attempts
from graphjson._backends.cudnn.compiler.form import Edit, Form
from graphjson._backends.cudnn.compiler.subgraphs import is_foldable
from graphjson._ir import Dims, Node, Port, Role, Tensor, connected, element_count, type_of
from graphjson._ir.dtypes import BITS
from graphjson._ir.node import set_attributes
from graphjson._ir.strides import channels_last, packed, row_major
from graphjson._ops.attention import attention_of
from graphjson._ops.attention.ports import BIAS
from graphjson._ops.attention.steps import NotSteps
from graphjson._ops.block_scale import BlockScaling
from graphjson._ops.norm import EPSILON
from graphjson._ops.rng import SEED

#: The types whose every value FLOAT holds.
_WITHIN_FLOAT = frozenset({"FLOAT", "HALF", "BFLOAT16", "FP8_E4M3", "FP8_E5M2", "INT8", "UINT8"})


def legalize(root: Node, views: dict[Tensor, View]) -> Iterator[Form]:
    """Yields the other forms to offer cuDNN, those with fewer copies first."""
    if root.op.inputs.numbered or root.op.has_lost_score_mod():
        return  # no conversion helps a concatenation, or what the document does not hold
    attempts: list[tuple[Edit, ...]] = [(), (_widen,), (_repack,), (_widen, _repack)]
    if root.op.is_attention:
        attempts = attention_attempts(root, _widen, _repack)
    elif isinstance(root.op, ops.BatchNorm | ops.BatchNormBackward):
        attempts.append((_as_padded_images,))
    elif isinstance(root.op, ops.LayerNorm | ops.LayerNormBackward | ops.RmsNorm | ops.RmsNormBackward):
        attempts.append((_as_rows,))
    for edits in attempts:
        form = Form(root, views)
        try:
            for edit in (_simplify, *edits):
                edit(form)
        except NotSteps:  # the masks cannot go into the callback
            return
        is_new = (form.node.op, connected(form.node)) != (root.op, connected(root))
        if is_new and not any(why_no_kernel(node) for node in form.graph.nodes if node is not form.node):
            yield form


def _simplify(form: Form) -> None:
    """Computes in FLOAT, and leaves out what has no effect. Neither needs a copy."""
    node = form.node
    if node.op.is_backward and EPSILON in node:
        form.set_port(node, EPSILON, None)
    if node.op.is_attention and not node.op.draws_random_numbers() and SEED not in node:
        set_attributes(node, dropout_probability=None)
    if node.op.own_compute_type() in ("HALF", "BFLOAT16"):
        set_attributes(node, compute_data_type="FLOAT")


def _widen(form: Form) -> None:
    """Converts the operands to FLOAT, which changes no value. An integer product is instead cast once complete."""
    node, op = form.node, form.node.op
    if not op.is_attention and op.own_compute_type() == "INT32":
        for port in list(node.outputs):
            form.convert(port, "INT32")
        return
    operands = connected(node) if op.is_normalization else connected(node, Role.DATA, Role.WEIGHT)
    if op.is_contraction and not (op.is_attention or op.is_convolution):
        operands = [(port, tensor) for port, tensor in operands if port in node.inputs]  # cuDNN casts their results
    if _fit_in_float(operands) and not (op.is_attention and attention_of(node).is_fp8):
        for port, _ in operands:
            form.convert(port, "FLOAT")


def _fit_in_float(operands: list[tuple[Port, Tensor]]) -> bool:
    return all(tensor.data_type in _WITHIN_FLOAT or tensor.is_pass_by_value for _, tensor in operands)


def _repack(form: Form) -> None:
    node = form.node
    for port, tensor in connected(node):
        if tensor.reordering_type != "NONE" or element_count(tensor) == 1:
            continue
        if is_matmul(node):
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
    return packed(dim, sorted(axes, key=op.normalized_axes(node).__contains__))


def _as_padded_images(form: Form) -> None:
    """Pads a batch norm to a multiple of 8 channels. What the added ones hold reaches no other."""

    def padded(dim: Dims) -> tuple[Dims, Dims]:
        batch, channels = dim[0], -(-dim[1] // 8) * 8
        return (batch, channels, prod(dim[2:]), 1), channels_last((batch, channels, *dim[2:]))

    _at_rank_4(form, padded)


def _as_rows(form: Form) -> None:
    """Turns a layer or RMS norm into one of the rows of a matrix, wherever its axes lie."""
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
