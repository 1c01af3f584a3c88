"""Scalars as documents store them. Each keeps its digits, so -0.0 and NaN payloads survive a round trip."""

import struct
from dataclasses import dataclass
from typing import Literal, Self

ScalarType = Literal["INT64", "INT32", "HALF", "FLOAT", "DOUBLE", "BFLOAT16"]

#: The position of a type is its `pass_by_value.index`.
SCALAR_TYPES: tuple[ScalarType, ...] = ("INT64", "INT32", "HALF", "FLOAT", "DOUBLE", "BFLOAT16")

_STRUCT_CODES = {"INT64": ">q", "INT32": ">i", "HALF": ">e", "FLOAT": ">f", "DOUBLE": ">d"}


def hex_bits(data_type: ScalarType, number: float) -> str:
    """Returns the hex digits of the number's bits. Raises OverflowError or struct.error if it does not fit."""
    return struct.pack(_STRUCT_CODES[data_type], number).hex().upper()


def from_hex_bits(data_type: ScalarType, digits: str) -> int | float:
    """Returns the number whose bits in `data_type` are the hex `digits`."""
    if data_type == "BFLOAT16":
        data_type, digits = "FLOAT", digits + "0000"
    number: int | float = struct.unpack(_STRUCT_CODES[data_type], bytes.fromhex(digits))[0]
    return number


class Float32(float):
    """A binary32 value. It computes as a float and is written as its eight hex `digits`."""

    __module__ = "graphjson"
    __slots__ = ("digits",)
    digits: str

    def __new__(cls, digits: str) -> Self:
        self = super().__new__(cls, from_hex_bits("FLOAT", digits))
        self.digits = digits
        return self

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.digits,)

    @classmethod
    def of(cls, number: float) -> Self:
        """Returns the nearest binary32, or raises OverflowError if a finite number has none."""
        return cls(hex_bits("FLOAT", number))


@dataclass(frozen=True, slots=True)
class Embedded:
    """A run-time scalar held in the document.

    `value` is an int for the integer types and a Float32 for HALF, BFLOAT16 and FLOAT. For DOUBLE it is a float, or
    None where the writer lost an infinity or a NaN.
    """

    __module__ = "graphjson"

    data_type: ScalarType
    value: int | float | None


@dataclass(frozen=True, slots=True)
class Constant:
    """A compile-time constant: the hex digits of its own type's bits."""

    __module__ = "graphjson"

    data_type: ScalarType
    raw: str

    @property
    def value(self) -> int | float:
        return from_hex_bits(self.data_type, self.raw)


Scalar = Embedded | Constant


def with_value(scalar: Scalar, number: int) -> Scalar:
    """Returns a scalar of the same kind and type that holds another whole number."""
    if isinstance(scalar, Constant):
        return Constant(scalar.data_type, hex_bits(scalar.data_type, number))
    value = Float32.of(number) if isinstance(scalar.value, Float32) else type(scalar.value or 0)(number)
    return Embedded(scalar.data_type, value)
