"""Puts Python functions in the place of the driver's, underneath cuda-bindings, whose own code still runs."""

import ctypes
import gc
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

from tests.simulated.gpu import GPU, ILLEGAL_ADDRESS, Failure

_UNKNOWN_ERROR = 999
#: The calls that still work after a fault.
_OUTLIVE_FAULTS = ("cuCtx", "cuDevice", "cuThreadExchange", "cuInit", "cuDriver")

_lock = threading.RLock()
_functions = {}


def c_function(name, body, *argument_types):
    """A C function that returns the status of `body`."""

    def call(*arguments):
        with _lock:
            GPU.calls[name] += 1
            if GPU.fault and not name.startswith(_OUTLIVE_FAULTS):
                return ILLEGAL_ADDRESS
            # A finalizer could not run in the middle of a real driver call.
            collects = gc.isenabled()
            gc.disable()
            try:
                body(*(argument or 0 for argument in arguments))
                return 0
            except Failure as failure:
                return failure.status
            except Exception:
                GPU.misuses.append(f"{name}: {traceback.format_exc()}")
                print(GPU.misuses[-1], file=sys.__stderr__)
                return _UNKNOWN_ERROR
            finally:
                if collects:
                    gc.enable()

    _functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(call)
    return _functions[name]


def replaces(name, *argument_types):
    """Declares the function that stands for one of the driver's."""
    return lambda body: c_function(name, body, *argument_types)


def replace_driver():
    """cuda-bindings keeps a pointer to each driver function in its module's data. This overwrites them there."""
    try:
        from cuda.bindings._internal import driver as bindings
    except ImportError:
        from cuda.bindings._bindings import cydriver as bindings

    real, tables = bindings._inspect_function_pointers(), list(_writable_words(bindings.__file__))
    for name, function in _functions.items():
        if name.startswith("cu") and not name.startswith(("cuda", "cudnn")):
            places = [(table, table == real[f"__{name}"]) for table in tables]
            assert real[f"__{name}"] and any(found.any() for _, found in places), f"{name} was not found"
            for table, found in places:
                table[found] = ctypes.cast(function, ctypes.c_void_p).value


def _writable_words(library):
    """The library's data, and the zero-filled data that is mapped right after it."""
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    own = [index for index, fields in enumerate(mappings) if fields[-1] == str(Path(library).resolve())]
    following = mappings[own[-1] + 1]
    for addresses, permissions, *_ in [mappings[index] for index in own] + [following] * (len(following) == 5):
        start, end = (int(address, 16) for address in addresses.split("-"))
        if "w" in permissions:
            yield np.ctypeslib.as_array((ctypes.c_uint64 * (min(end - start, 1 << 16) // 8)).from_address(start))
