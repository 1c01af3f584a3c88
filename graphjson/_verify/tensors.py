"""Checks on one tensor."""

from collections.abc import Iterator
from math import prod

from graphjson._diagnostics import Finding, quote
from graphjson._dtypes import BITS, BOOLEANS, INT32_MAX, INT64_MAX, INTEGERS, byte_size
from graphjson._layout import MAX_RANK, overlaps, span
from graphjson._rules import ragged, shapes, structure, tensors
from graphjson._tensor import Tensor, element_count, label, type_of


def check_declared(tensor: Tensor) -> Finding | None:
    """The first fault in what is declared; `dim`, `stride` and the type may still be empty."""
    dim, stride, name = tensor.dim, tensor.stride, label(tensor)
    if tensor.data_type is not None and tensor.data_type not in BITS:
        return structure.UNKNOWN_NAME.at(tensor, ("data_type",), f"unknown data_type {quote(str(tensor.data_type))}")
    for key, values in (("dim", dim), ("stride", stride)):
        if len(values) > MAX_RANK:
            return tensors.RANK.at(tensor, (key,), f"{name} has rank {len(values)}, above the limit of {MAX_RANK}")
        if not all(type(value) is int for value in values):
            return structure.WRONG_VALUE.at(tensor, (key,), f"{name}: {key} must hold integers, not {list(values)}")
    if dim and stride and len(dim) != len(stride):
        return tensors.RANK.at(tensor, ("stride",), f"{name} has {len(dim)} extents but {len(stride)} strides")
    if dim and (least := min(dim)) < 1:
        return tensors.EXTENT.at(tensor, ("dim", dim.index(least)), f"{name} has the extent {least}")
    if stride and (least := min(stride)) < 0:
        return tensors.NEGATIVE_STRIDE.at(tensor, ("stride", stride.index(least)), f"{name} has the stride {least}")
    return None


def check_filled(tensor: Tensor, *, is_output: bool) -> Iterator[Finding]:
    """A tensor whose type, extents and strides are all there and passed `check_declared`."""
    if tensor.alignment < 1 or tensor.alignment & (tensor.alignment - 1):
        yield tensors.ALIGNMENT.at(tensor, ("alignment",), f"{label(tensor)} has alignment {tensor.alignment}")
    if tensor.is_pass_by_value or tensor.scalar is not None:
        yield from _check_scalar(tensor)
    elif tensor.ragged_offset is None and tensor.ragged_offset_multiplier != 1:
        message = f"{label(tensor)} has a ragged_offset_multiplier, but no ragged offsets"
        yield ragged.RAGGED_LAYOUT.at(tensor, ("ragged_offset_multiplier",), message)
    else:
        yield from _check_addressing(tensor, is_output)


def _check_scalar(tensor: Tensor) -> Iterator[Finding]:
    name, scalar, data_type = label(tensor), tensor.scalar, type_of(tensor)
    if not tensor.is_pass_by_value:
        yield tensors.CONFLICTING_ROLES.at(
            tensor, ("is_pass_by_value",), f"{name} has a value, but is not a host scalar"
        )
    elif element_count(tensor) != 1 or tensor.ragged_offset:
        message = f"{name} is a host scalar, but is ragged" if tensor.ragged_offset else None
        yield tensors.CONFLICTING_ROLES.at(
            tensor, ("is_pass_by_value",), message or f"{name} is a host scalar, but has dim {list(tensor.dim)}"
        )
    elif scalar is not None and scalar.data_type != data_type:
        is_misread = BITS[scalar.data_type] < BITS[data_type] or (
            scalar.data_type not in INTEGERS and data_type in INTEGERS | BOOLEANS
        )
        rule = tensors.SCALAR_ENCODING if is_misread else tensors.SCALAR_CONVERSION
        message = f"{name} is {data_type}, but holds the {scalar.data_type} {scalar.value}"
        yield rule.at(tensor, ("data_type",), message)
    elif scalar is not None and scalar.value is None:
        yield shapes.NOT_CHECKABLE.at(tensor, ("pass_by_value",), f"{name} held inf, -inf or NaN, written as null")


def _check_addressing(tensor: Tensor, is_output: bool) -> Iterator[Finding]:
    # Offsets take the place of a ragged tensor's batch stride.
    first_axis = 0 if tensor.ragged_offset is None else 1
    dim, stride = tensor.dim[first_axis:], tensor.stride[first_axis:]
    if max(prod(dim), byte_size(type_of(tensor), span(dim, stride))) > INT64_MAX:
        yield tensors.SIZE_OVERFLOW.at(
            tensor, ("dim",), f"{_layout(tensor)}, which is more than 2^63 bytes or elements"
        )
    elif len(dim) == 4 and first_axis == 0 and stride[0] == INT32_MAX:
        yield ragged.OFFSETS_LOST.at(tensor, ("stride", 0), f"{_layout(tensor)}, but no ragged offsets")
    elif not tensor.is_virtual and tensor.reordering_type == "NONE":
        if not is_output:
            dim = tuple(extent if step else 1 for extent, step in zip(dim, stride, strict=True))
        overlap = overlaps(dim, stride)
        if overlap is None:
            yield tensors.OVERLAP_UNDECIDED.at(tensor, ("stride",), f"{_layout(tensor)}, which may overlap")
        elif overlap:
            rule, help = tensors.OUTPUT_OVERLAP if is_output else tensors.INPUT_OVERLAP, None
            if len(dim) == 4 and stride[0] == stride[2]:
                help = "The batch stride is one token: if the sequences are packed, give the tensor ragged offsets."
            yield rule.at(tensor, ("stride",), f"{_layout(tensor)}, so its elements overlap", help)


def _layout(tensor: Tensor) -> str:
    return f"{label(tensor)} has dim {list(tensor.dim)} and stride {list(tensor.stride)}"
