"""Checks the Python values that callers pass, so that whatever is accepted can be written and read again."""

import struct
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import SupportsIndex, cast

from graphjson._diagnostics import GraphError, Rule, closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import shapes, structure
from graphjson._ir.dtypes import ARRAY_TYPES, BITS, INT64_MAX, DataType, DataTypeLike
from graphjson._ir.scalars import ScalarType, hex_bits
from graphjson._ir.strides import Dims


def graph_error(rule: Rule, message: str, help: str | None = None) -> GraphError:
    return GraphError([rule.at(None, (), message, help).diagnostic()])


def wrong_value(what: str, value: object, wanted: str) -> GraphError:
    return graph_error(
        structure.WRONG_VALUE, f"{what} is {_shown(value)}, but must be {wanted}", "Correct the argument."
    )


def _shown(value: object) -> str:
    """Describes an array by its shape, since its elements would fill the message."""
    if hasattr(value, "dtype") and (shape := list(getattr(value, "shape", ()))):
        return f"a {type(value).__module__.partition('.')[0]}.{type(value).__name__} of shape {shape}"
    return repr(value)


def integer(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not -INT64_MAX - 1 <= int(value) <= INT64_MAX:
        raise wrong_value(what, value, "an integer of at most 64 bits")
    return int(value)


def integers(what: str, values: object) -> Dims:
    if not isinstance(values, Iterable):
        raise wrong_value(what, values, "a sequence of integers")
    return tuple(integer(f"an entry of {what}", value) for value in values)


def scalar_digits(what: str, value: object, data_type: ScalarType) -> str:
    """Returns the hex digits of a caller's number in the given type."""
    if not isinstance(value, Real):
        raise wrong_value(what, value, "a number")
    try:
        return hex_bits(data_type, integer(what, value) if data_type.startswith("INT") else float(value))
    except (OverflowError, struct.error):
        raise wrong_value(what, value, f"within the range of {data_type}") from None


def checked_dim(dim: object) -> Dims:
    """Refuses an empty dim too, which in a document would leave the shape to inference."""
    if hasattr(dim, "dtype") and not (len(getattr(dim, "shape", ())) == 1 and "int" in str(dim.dtype)):
        raise wrong_value("dim", dim, "the extents, such as an array's shape")
    if extents := integers("dim", dim):
        return extents
    raise wrong_value("dim", dim, "at least one extent; a scalar is [1]")


def axes_of(rank: int, axes: SupportsIndex | Sequence[int]) -> set[int]:
    """Normalizes one axis or several. Negative ones count from the end."""
    given = integers("axes", axes if isinstance(axes, Iterable) else [axes])
    distinct = {axis % rank for axis in given if -rank <= axis < rank}
    if len(distinct) != len(given):
        message = f"the axes are {list(given)}, but must be distinct, and from {-rank} to {rank - 1}"
        raise graph_error(shapes.ATTRIBUTE_VALUE, message, "Correct the argument.")
    return distinct


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not (name.isascii() or name.encode(errors="replace").decode() == name):
        raise wrong_value("name", name, "text that UTF-8 can hold")
    return name


def require_known(what: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        message = f"unknown {what} {quote(str(value))}{did_you_mean(closest(str(value), known))}"
        raise graph_error(structure.UNKNOWN_NAME, message, f"Use {listing(list(known), 'or')}.")


def checked_type(data_type: DataTypeLike | None) -> DataType | None:
    """Returns the name of a type. The libraries that type objects come from are never imported."""
    if data_type is None or (type(data_type) is str and data_type in BITS):
        return data_type
    name: object = data_type
    if not isinstance(data_type, str):
        name = getattr(data_type, "__name__", None) or getattr(data_type, "name", None) or str(data_type)
        # A framework's bool takes a byte, so it comes last and wins over BOOLEAN, which is packed in bits.
        name = {theirs: ours for ours, theirs in ARRAY_TYPES.items()}.get(str(name).removeprefix("torch."), name)
    require_known("data type", name, BITS)
    return cast("DataType", name)
