"""Turns Python numbers into the scalars of a graph."""

from math import isfinite
from numbers import Integral, Real
from typing import Literal, get_args

from graphjson._ir import DataType, Tensor
from graphjson._ir.arguments import require_known, scalar_digits, wrong_value
from graphjson._ir.dtypes import INT32_MAX
from graphjson._ir.scalars import Constant, Embedded, Float32

NumberType = Literal["INT32", "INT64", "FLOAT", "DOUBLE"]


def real_type(compute_type: DataType | None) -> Literal["FLOAT", "DOUBLE"]:
    """cuDNN cannot compile a DOUBLE scalar into arithmetic of any other type."""
    return "DOUBLE" if compute_type == "DOUBLE" else "FLOAT"


def natural_type(value: object, compute_type: DataType | None) -> NumberType:
    if isinstance(value, Integral):
        return "INT32" if -INT32_MAX - 1 <= int(value) <= INT32_MAX else "INT64"
    # Documents lose which infinity a DOUBLE was.
    return real_type(compute_type) if isinstance(value, Real) and isfinite(value) else "FLOAT"


def scalar_tensor(what: str, value: object, data_type: NumberType, *, is_constant: bool = False) -> Tensor:
    require_known("scalar type", data_type, get_args(NumberType))
    constant = Constant(data_type, scalar_digits(what, value, data_type))
    if data_type == "DOUBLE" and not is_constant and not isfinite(constant.value):
        raise wrong_value(what, value, "finite, for a document to hold it as DOUBLE")
    embedded = Embedded(data_type, Float32(constant.raw) if data_type == "FLOAT" else constant.value)
    return Tensor((1,), (1,), data_type, is_pass_by_value=True, scalar=constant if is_constant else embedded)
