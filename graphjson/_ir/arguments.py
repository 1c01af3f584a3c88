"""Checks on the Python values that callers pass, so that whatever is accepted can be written and read again."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from typing import SupportsIndex

from graphjson._diagnostics import GraphError, Rule, closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import shapes, structure
from graphjson._ir.dtypes import BITS, INT64_MAX, DataType
from graphjson._ir.strides import Dims


def refusal(rule: Rule, message: str, help: str | None = None) -> GraphError:
    return GraphError([rule.at(None, (), message, help).diagnostic()])


def wrong_value(what: str, value: object, wanted: str) -> GraphError:
    return refusal(structure.WRONG_VALUE, f"{what} is {value!r}, but must be {wanted}", "Correct the argument.")


def integer(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not -INT64_MAX - 1 <= int(value) <= INT64_MAX:
        raise wrong_value(what, value, "an integer of at most 64 bits")
    return int(value)


def integers(what: str, values: object) -> Dims:
    if not isinstance(values, Iterable):
        raise wrong_value(what, values, "a sequence of integers")
    return tuple(integer(f"an entry of {what}", value) for value in values)


def checked_dim(dim: object) -> Dims:
    """In a document, an empty dim would mean that it is left to inference."""
    if extents := integers("dim", dim):
        return extents
    raise wrong_value("dim", dim, "at least one extent; a scalar is [1]")


def axes_of(rank: int, axes: SupportsIndex | Sequence[int]) -> set[int]:
    """One axis or several; negative ones count from the end."""
    given = integers("axes", axes if isinstance(axes, Iterable) else [axes])
    distinct = {axis % rank for axis in given if -rank <= axis < rank}
    if len(distinct) != len(given):
        message = f"the axes are {list(given)}, but must be distinct, and from {-rank} to {rank - 1}"
        raise refusal(shapes.ATTRIBUTE_VALUE, message, "Correct the argument.")
    return distinct


def checked_name(name: object) -> str:
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise wrong_value("name", name, "text that UTF-8 can hold")
    return name


def require_known(what: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        message = f"unknown {what} {quote(str(value))}{did_you_mean(closest(str(value), known))}"
        raise refusal(structure.UNKNOWN_NAME, message, f"Use {listing(list(known), 'or')}.")


def checked_type(data_type: DataType | None) -> DataType | None:
    if data_type is not None:
        require_known("data type", data_type, BITS)
    return data_type
