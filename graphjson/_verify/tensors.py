"""Checks on one tensor. Each returns the first problem that it finds."""

from math import prod

from graphjson._diagnostics import Finding, quote
from graphjson._diagnostics.rules import ragged, shapes, structure, tensors
from graphjson._ir import Tensor, element_count, label, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS, INT32_MAX, INT64_MAX, INTEGERS, byte_size
from graphjson._ir.strides import MAX_RANK, axis_order, nested_span, overlaps, packed, span

_SPAN_THAT_ANY_TYPE_FITS = INT64_MAX * 8 // max(BITS.values())


def check_declared(tensor: Tensor) -> Finding | None:
    """Checks what the document declares. `dim`, `stride` and the type may still be empty."""
    dim, stride = tensor.dim, tensor.stride
    if tensor.data_type is not None and tensor.data_type not in BITS:
        return structure.UNKNOWN_NAME.at(tensor, ("data_type",), f"unknown data_type {quote(str(tensor.data_type))}")
    if len(dim) > MAX_RANK or len(stride) > MAX_RANK:
        rank = max(len(dim), len(stride))
        message = f"{label(tensor)} has rank {rank}, above the limit of {MAX_RANK}"
        return tensors.RANK.at(tensor, ("dim" if len(dim) == rank else "stride",), message)
    is_positive = True
    for value in dim + stride:
        if type(value) is not int:
            return structure.WRONG_VALUE.at(tensor, (), f"{_layout(tensor)}, but both must hold Python integers")
        if value < 1:
            is_positive = False
    if dim and stride and len(dim) != len(stride):
        return tensors.RANK.at(tensor, ("stride",), f"{label(tensor)} has {len(dim)} extents but {len(stride)} strides")
    if is_positive:
        return None
    if dim and (least := min(dim)) < 1:
        return tensors.EXTENT.at(tensor, ("dim", dim.index(least)), f"{label(tensor)} has the extent {least}")
    if stride and (least := min(stride)) < 0:
        message = f"{label(tensor)} has the stride {least}"
        return tensors.NEGATIVE_STRIDE.at(tensor, ("stride", stride.index(least)), message)
    return None


def check_filled(tensor: Tensor, *, is_output: bool) -> Finding | None:
    """Checks a tensor whose type, extents and strides are all filled in, and which has passed `check_declared`."""
    if tensor.alignment < 1 or tensor.alignment & (tensor.alignment - 1):
        return tensors.ALIGNMENT.at(tensor, ("alignment",), f"{label(tensor)} has alignment {tensor.alignment}")
    if tensor.ragged_offset is None and tensor.ragged_offset_multiplier != 1:
        message = f"{label(tensor)} has a ragged_offset_multiplier, but no ragged offsets"
        return ragged.RAGGED_LAYOUT.at(tensor, ("ragged_offset_multiplier",), message)
    if tensor.is_pass_by_value or tensor.scalar is not None:
        return _check_role(tensor) or _check_value(tensor)
    return _check_addressing(tensor, is_output)


def _check_role(tensor: Tensor) -> Finding | None:
    if not tensor.is_pass_by_value:
        conflict = "has a value, but is not a host scalar"
    elif tensor.ragged_offset:
        conflict = "is a host scalar, but is ragged"
    elif element_count(tensor) != 1:
        conflict = f"is a host scalar, but has dim {list(tensor.dim)}"
    else:
        return None
    return tensors.CONFLICTING_ROLES.at(tensor, ("is_pass_by_value",), f"{label(tensor)} {conflict}")


def _check_value(tensor: Tensor) -> Finding | None:
    scalar, data_type = tensor.scalar, type_of(tensor)
    if scalar is not None and scalar.data_type != data_type:
        is_float_as_integer = scalar.data_type not in INTEGERS and data_type in INTEGERS | BOOLEANS
        is_misread = is_float_as_integer or BITS[scalar.data_type] < BITS[data_type]
        rule = tensors.SCALAR_ENCODING if is_misread else tensors.SCALAR_CONVERSION
        message = f"{label(tensor)} is {data_type}, but holds the {scalar.data_type} {scalar.value}"
        return rule.at(tensor, ("data_type",), message)
    if scalar is not None and scalar.value is None:
        message = f"{label(tensor)} held inf, -inf or NaN, written as null"
        return shapes.NOT_CHECKABLE.at(tensor, ("pass_by_value",), message)
    return None


def _check_addressing(tensor: Tensor, is_output: bool) -> Finding | None:
    dim, stride = tensor.dim, tensor.stride
    if tensor.ragged_offset is not None:
        dim, stride = dim[1:], stride[1:]  # the offsets take the place of the batch stride
    nested = nested_span(dim, stride)
    may_overflow = nested is None or nested > _SPAN_THAT_ANY_TYPE_FITS
    if may_overflow and max(byte_size(type_of(tensor), span(dim, stride)), prod(dim)) > INT64_MAX:
        return tensors.SIZE_OVERFLOW.at(
            tensor, ("dim",), f"{_layout(tensor)}, which is more than 2^63 bytes or elements"
        )
    if len(dim) == 4 and stride[0] == INT32_MAX:
        return ragged.OFFSETS_LOST.at(tensor, ("stride", 0), f"{_layout(tensor)}, but no ragged offsets")
    # A virtual tensor has no addresses, except that a ragged one is held packed between nodes.
    if nested or (tensor.is_virtual and tensor.ragged_offset is None) or tensor.reordering_type != "NONE":
        return None
    if not is_output:
        dim = tuple(extent if step else 1 for extent, step in zip(dim, stride, strict=True))
    overlap = overlaps(dim, stride)
    if overlap is None:
        return tensors.OVERLAP_UNDECIDED.at(tensor, ("stride",), f"{_layout(tensor)}, which may overlap")
    if not overlap:
        return None
    rule, order = tensors.OUTPUT_OVERLAP if is_output else tensors.INPUT_OVERLAP, axis_order(tensor.stride)
    layout = " (channels-last)" * (len(order) > 3 and order[-1] == 1 and order[:-1] == sorted(order[:-1]))
    help = f"Packed in the same order of axes{layout}, the strides would be {list(packed(tensor.dim, order))}."
    if tensor.ragged_offset is not None:
        help = rule.help
    elif len(dim) == 4 and stride[0] == stride[2] > stride[3] == 1:
        help = "The batch stride is one token: if the sequences are packed, give the tensor ragged offsets."
    return rule.at(tensor, ("stride",), f"{_layout(tensor)}, so its elements overlap", help)


def _layout(tensor: Tensor) -> str:
    return f"{label(tensor)} has dim {list(tensor.dim)} and stride {list(tensor.stride)}"
