"""Python numbers as the scalars of a graph."""

import struct
from math import isfinite
from numbers import Integral, Real
from typing import Literal

from graphjson._ir.arguments import integer, require_known, wrong_value
from graphjson._ir.dtypes import INT32_MAX, DataType
from graphjson._ir.scalars import Constant, Embedded, Float32
from graphjson._ir.tensor import Tensor

NumberType = Literal["INT32", "INT64", "FLOAT", "DOUBLE"]

_STRUCT_CODES = {"INT32": ">i", "INT64": ">q", "FLOAT": ">f", "DOUBLE": ">d"}


def real_type(compute_type: DataType | None) -> Literal["FLOAT", "DOUBLE"]:
    """cuDNN cannot compile a DOUBLE scalar into arithmetic of any other type."""
    return "DOUBLE" if compute_type == "DOUBLE" else "FLOAT"


def natural_type(value: object, compute_type: DataType | None) -> NumberType:
    if isinstance(value, Integral):
        return "INT32" if -INT32_MAX - 1 <= int(value) <= INT32_MAX else "INT64"
    # Documents lose which infinity a DOUBLE was.
    return real_type(compute_type) if isinstance(value, Real) and isfinite(value) else "FLOAT"


def single(what: str, value: object) -> Float32:
    """The nearest FLOAT."""
    return Float32(_digits(what, value, "FLOAT"))


def scalar_tensor(what: str, value: object, data_type: NumberType, *, is_constant: bool = False) -> Tensor:
    require_known("scalar type", data_type, _STRUCT_CODES)
    constant = Constant(data_type, _digits(what, value, data_type))
    if data_type == "DOUBLE" and not is_constant and not isfinite(constant.value):
        raise wrong_value(what, value, "finite, for a document to hold it as DOUBLE")
    embedded = Embedded(data_type, Float32(constant.raw) if data_type == "FLOAT" else constant.value)
    return Tensor((1,), (1,), data_type, is_pass_by_value=True, scalar=constant if is_constant else embedded)


def _digits(what: str, value: object, data_type: NumberType) -> str:
    if not isinstance(value, Real):
        raise wrong_value(what, value, "a number")
    try:
        number = integer(what, value) if data_type.startswith("INT") else float(value)
        return struct.pack(_STRUCT_CODES[data_type], number).hex().upper()
    except (OverflowError, struct.error):
        raise wrong_value(what, value, f"within the range of {data_type}") from None
