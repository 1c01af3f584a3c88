"""Turns a program's buffer slots into the addresses of one call."""

import ctypes
from typing import NamedTuple

from graphjson._backends.cudnn.compiler.program import KernelStep, Place, Program


class Arguments(NamedTuple):
    """Everything that varies between calls of a program."""

    #: For each of the caller's tensors, its address on the GPU, or the bytes of a host scalar.
    caller: tuple[int | bytes, ...]
    #: The address of each of the program's ragged scratch buffers.
    ragged: tuple[int, ...] = ()


class Operands:
    """The addresses of one call's operands. It owns the host memory that holds the scalars."""

    def __init__(self, program: Program, arguments: Arguments, workspace: int) -> None:
        self.scratch = workspace + program.tensors_size
        self._areas: dict[str, list[int | ctypes.Array[ctypes.c_char]]] = {
            "caller": [_to_host(value) if isinstance(value, bytes) else value for value in arguments.caller],
            "constant": [_to_host(value) for value in program.constants],
            "ragged": list(arguments.ragged),
            "workspace": [workspace],
        }
        self._pointers: list[ctypes.c_uint64] = []

    def address(self, place: Place) -> int:
        """Returns a host address for a scalar that is passed by value, and otherwise a GPU address."""
        buffer = self._areas[place.area][place.position]
        return place.offset + (buffer if isinstance(buffer, int) else ctypes.addressof(buffer))

    def parameters(self, step: KernelStep) -> "ctypes.Array[ctypes.c_void_p]":
        """Returns the array that cuLaunchKernel takes: the host address of each parameter, scalar or pointer."""
        addresses = []
        for place in step.operands:
            address = self.address(place)
            if isinstance(self._areas[place.area][place.position], int):
                self._pointers.append(ctypes.c_uint64(address))
                address = ctypes.addressof(self._pointers[-1])
            addresses.append(address)
        return (ctypes.c_void_p * len(addresses))(*addresses)


def _to_host(scalar: bytes) -> "ctypes.Array[ctypes.c_char]":
    # cuDNN may read eight bytes of a narrower scalar.
    return ctypes.create_string_buffer(scalar, max(len(scalar), 16))
