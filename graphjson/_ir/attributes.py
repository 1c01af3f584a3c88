"""The types of ops' attributes, as Pydantic validates them."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Annotated, Any, get_args

from pydantic import Field, GetPydanticSchema, Strict
from pydantic_core import core_schema

from graphjson._ir.arguments import scalar_digits
from graphjson._ir.dtypes import INT64_MAX
from graphjson._ir.scalars import Float32


def hex_float_schema(*_: object) -> core_schema.CoreSchema:
    digits = core_schema.str_schema(pattern="^[0-9A-Fa-f]{8}$", max_length=8, strict=True)
    return core_schema.no_info_wrap_validator_function(
        lambda value, check: value if isinstance(value, Float32) else Float32(check(value)), digits
    )


def _number_schema(*_: object) -> core_schema.CoreSchema:
    def keep_as_written(value: object, check: Callable[[object], float]) -> object:
        check(value)
        return value

    number = core_schema.float_schema(allow_inf_nan=False, strict=True)
    return core_schema.no_info_wrap_validator_function(keep_as_written, number)


Int = Annotated[int, Field(strict=True, ge=-INT64_MAX - 1, le=INT64_MAX)]
Ints = Annotated[tuple[Int, ...], Strict(False)]
HexFloat = Annotated[Float32, GetPydanticSchema(hex_float_schema)]
Number = Annotated[float, GetPydanticSchema(_number_schema)]


def attribute(description: str, default: object = ...) -> Any:
    """Declares an attribute. The schema and the builder's docstrings repeat its description."""
    return Field(default, description=description)


def from_python(name: str, annotation: object, value: object) -> object:
    """Converts a caller's value to what the attribute holds: NumPy's numbers, lists and floats that become binary32."""
    if value is None or isinstance(value, Float32):
        return value
    if _is_float32(annotation):
        return Float32(scalar_digits(name, value, "FLOAT"))
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return tuple(from_python(name, None, item) for item in value) if isinstance(value, Iterable) else value


def _is_float32(annotation: object) -> bool:
    return annotation is Float32 or any(map(_is_float32, get_args(annotation)))
