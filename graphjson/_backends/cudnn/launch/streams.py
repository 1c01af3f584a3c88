"""Finds the CUDA stream that a caller means: the one given, or the current one of an array's library."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

#: CUDA's handles for the default stream, and for the stream that each thread has to itself.
LEGACY, PER_THREAD = 1, 2


class Stream(NamedTuple):
    handle: int
    #: An object that keeps the stream alive. With None, the handle may be used only during the caller's call.
    owner: object = None


#: Returns the stream that is current at the moment of the call.
StreamSource = Callable[[], Stream]


def current_stream(library: str, ordinal: int) -> Stream:
    """Returns the calling thread's current stream in `torch` or `cupy`. JAX has none."""
    cuda = sys.modules[library].cuda
    stream = cuda.current_stream(ordinal) if library == "torch" else cuda.get_current_stream(ordinal)
    handle = int(stream.cuda_stream if library == "torch" else stream.ptr)
    # An ExternalStream does not keep its stream alive. PyTorch marks one by using the handle as its id.
    is_external = stream.stream_id == handle if library == "torch" else type(stream).__name__ == "ExternalStream"
    return Stream(handle, None if handle and is_external else stream)


def current_streams(ordinal: int) -> list[Stream]:
    """Returns the current stream of each library that is in use. It initializes none of them."""
    streams = [current_stream("cupy", ordinal)] if "cupy" in sys.modules else []
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        streams.append(current_stream("torch", ordinal))
    return streams


def library_of(array: object) -> str | None:
    """Returns `torch`, `cupy` or `jax`, if the array belongs to one of these."""
    packages = {kind.__module__.partition(".")[0].replace("jaxlib", "jax") for kind in type(array).__mro__}
    return next((name for name in ("torch", "cupy", "jax") if name in packages), None)


def stream_handle(stream: Any) -> int:
    """Returns the handle of a stream of PyTorch, CuPy or cuda-python. A handle itself is returned as it is."""
    for attribute in ("cuda_stream", "ptr", "native_handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return operator.index(stream)
    except TypeError:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}") from None
