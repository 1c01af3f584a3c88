"""Imports and exports GPU arrays through DLPack, with no copy and no framework."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphjson._backends.cudnn.launch.streams import LEGACY, StreamSource, current_stream, library_of
from graphjson._backends.interface import gpu_of
from graphjson._ir import DataType, Dims
from graphjson._ir.dtypes import BITS
from graphjson._ir.strides import row_major

# DLPack's type code for each of cuDNN's types that has one. The width is cuDNN's.
TYPE_CODES: dict[DataType, int] = {
    "INT8": 0, "INT32": 0, "INT64": 0, "UINT8": 1, "UINT32": 1,
    "HALF": 2, "FLOAT": 2, "DOUBLE": 2, "BFLOAT16": 4, "COMPLEX_FP32": 5, "COMPLEX_FP64": 5, "BYTE_BOOLEAN": 6,
    "FP8_E4M3": 10, "FP8_E5M2": 12, "FP8_E8M0": 14,
}  # fmt: skip
_TYPES = {(code, BITS[data_type], 1): data_type for data_type, code in TYPE_CODES.items()}
# PyTorch's float4_e2m1fn_x2 holds two values in each byte, and tensors of 4-bit types are taken as their bytes.
_TYPES[17, 4, 2] = "UINT8"


class _Header(ctypes.Structure):
    """DLTensor, with which the struct in a "dltensor" capsule begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: object) -> _Header:
    return _Header.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass(frozen=True, slots=True)
class ArrayView:
    """The address and layout of an array. Strides count elements."""

    address: int
    #: DLPack's device type, and the device's number.
    device: tuple[int, int]
    #: None for a type that cuDNN does not have.
    data_type: DataType | None
    shape: Dims
    strides: Dims
    #: Keeps the memory alive.
    owner: object


def borrow(array: Any, stream: int) -> ArrayView:
    """Returns a view of the array, once its library has ordered `stream` after the work that fills it."""
    if isinstance(array, GpuArray):
        array._make_ready(stream or LEGACY)
        return array._view
    # The capsule is not consumed, so it releases the array when it is collected.
    capsule = array.__dlpack__(stream=_stream_argument(array, stream))
    header = _header(capsule)
    shape = tuple(header.shape[: header.ndim])
    return ArrayView(
        header.data + header.byte_offset,
        (header.device_type, header.device_id),
        _TYPES.get((header.code, header.bits, header.lanes)),
        shape,
        tuple(header.strides[: header.ndim]) if header.strides else row_major(shape),
        capsule,
    )


def _stream_argument(array: Any, stream: int) -> int | None:
    """Returns what `__dlpack__` is told. A stream that is being captured must not be made to wait for outside work."""
    if (ordinal := gpu_of(array)) is None:
        return None
    if not _is_captured(stream):
        return stream or LEGACY
    library = library_of(array)
    if library in ("torch", "cupy") and _is_captured(current_stream(library, ordinal).handle):
        return stream
    # -1 asks for no ordering. JAX would take it for a handle; given None, it waits for the array on the host.
    return None if library == "jax" else -1


def _is_captured(stream: int) -> bool:
    if stream in (0, LEGACY):
        return False
    from graphjson._backends.cudnn.launch.device import is_capturing  # the rest of this module needs no CUDA

    return is_capturing(stream)


class GpuArray:
    """An output in GPU memory. The `from_dlpack` of PyTorch, CuPy or JAX takes it with no copy."""

    __module__ = "graphjson"

    def __init__(
        self,
        view: ArrayView,
        make_ready: Callable[[int | None], None],
        stream_source: StreamSource | None = None,
        note_export: Callable[[int | None], None] = lambda stream: None,
    ) -> None:
        #: Both functions take the consumer's stream. A plan that is given this array calls only the first.
        self._view, self._make_ready, self._note_export = view, make_ready, note_export
        #: A plan that is given this array follows the library whose arrays it was computed from.
        self._stream_source = stream_source

    def __repr__(self) -> str:
        return f"<GpuArray {self._view.data_type}{list(self._view.shape)}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view = self._view
        if copy or dl_device not in (None, view.device):
            raise BufferError("a GpuArray cannot be copied or moved by DLPack; copy it after from_dlpack")
        self._make_ready(stream)
        self._note_export(stream)
        assert view.data_type is not None
        width = BITS[view.data_type] // 8
        # NumPy makes the capsule, whose deleter, in C, keeps the owner alive. It never reads the memory.
        interface = {
            "version": 3,
            "data": (view.address, False),
            "typestr": "<c16" if width == 16 else f"<u{width}",
            "shape": view.shape,
            "strides": tuple(step * width for step in view.strides),
        }
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner)).__dlpack__()
        header = _header(capsule)
        header.device_type, header.device_id = view.device
        header.code = TYPE_CODES[view.data_type]
        return capsule
