"""Names and widths of cuDNN's data types."""

from typing import Literal, Protocol

DataType = Literal[
    "BOOLEAN", "FP4_E2M1", "INT4",
    "INT8", "UINT8", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "FP8_E5M3", "BYTE_BOOLEAN",
    "HALF", "BFLOAT16",
    "FLOAT", "INT32", "UINT32", "INT8x4", "UINT8x4",
    "DOUBLE", "INT64", "COMPLEX_FP32", "COMPLEX_FP64", "INT8x32",
    "FAST_FLOAT_FOR_FP8",
]  # fmt: skip
Reordering = Literal["NONE", "INT8x32", "F16x16", "F8_128x4"]


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class _PyTorchType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


#: A type as a caller may give it: its name, or a type object of NumPy, PyTorch or cudnn-frontend.
DataTypeLike = DataType | type | _Named | _PyTorchType

#: The name that NumPy, ml_dtypes and PyTorch share for each type.
ARRAY_TYPES: dict[DataType, str] = {
    "BOOLEAN": "bool", "BYTE_BOOLEAN": "bool",
    "INT4": "int4", "INT8": "int8", "UINT8": "uint8", "INT32": "int32", "UINT32": "uint32", "INT64": "int64",
    "FP4_E2M1": "float4_e2m1fn", "FP8_E4M3": "float8_e4m3fn", "FP8_E5M2": "float8_e5m2",
    "FP8_E8M0": "float8_e8m0fnu", "FP8_E5M3": "float8_e5m3fnu",
    "HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32", "DOUBLE": "float64",
}  # fmt: skip

BITS: dict[DataType, int] = {
    "BOOLEAN": 1, "FP4_E2M1": 4, "INT4": 4,
    "INT8": 8, "UINT8": 8, "FP8_E4M3": 8, "FP8_E5M2": 8, "FP8_E8M0": 8, "FP8_E5M3": 8, "BYTE_BOOLEAN": 8,
    "HALF": 16, "BFLOAT16": 16,
    "FLOAT": 32, "INT32": 32, "UINT32": 32, "INT8x4": 32, "UINT8x4": 32,
    "DOUBLE": 64, "INT64": 64, "COMPLEX_FP32": 64, "COMPLEX_FP64": 128, "INT8x32": 256,
    "FAST_FLOAT_FOR_FP8": 8,
}  # fmt: skip

INTEGERS = frozenset({"INT4", "INT8", "UINT8", "INT32", "UINT32", "INT64", "INT8x4", "UINT8x4", "INT8x32"})
BOOLEANS = frozenset({"BOOLEAN", "BYTE_BOOLEAN"})
FP8 = frozenset({"FP8_E4M3", "FP8_E5M2"})
FLOATS = frozenset({"HALF", "BFLOAT16", "FLOAT", "DOUBLE"})
INDEX_TYPES = frozenset({"INT32", "INT64"})

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def byte_size(data_type: DataType, elements: int) -> int:
    """Returns the bytes that `elements` values take. Types of fewer than 8 bits are packed."""
    return (elements * BITS[data_type] + 7) // 8
