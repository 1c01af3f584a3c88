"""Finds the CUDA stream that a caller means: the one given, or the current one of an array's library."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

#: CUDA's handles for the default stream, and for the stream that each thread has to itself.
LEGACY, PER_THREAD = 1, 2


class Stream(NamedTuple):
    handle: int
    #: An object that keeps the stream alive. With None, the handle may be used only during the caller's call.
    owner: object = None


#: Gives the stream that is current at the moment of the call.
StreamSource = Callable[[], Stream]


def _pytorchs(ordinal: int) -> Stream:
    stream = sys.modules["torch"].cuda.current_stream(ordinal)
    return Stream(int(stream.cuda_stream), stream)


def _cupys(ordinal: int) -> Stream:
    stream = sys.modules["cupy"].cuda.get_current_stream(ordinal)
    return Stream(int(stream.ptr), stream)


#: The libraries that have a current stream. JAX has none.
_CURRENT_STREAM = {"torch": _pytorchs, "cupy": _cupys}


def library_of(array: object) -> str | None:
    """`torch`, `cupy` or `jax`, if the array is of one of these."""
    packages = {kind.__module__.partition(".")[0].replace("jaxlib", "jax") for kind in type(array).__mro__}
    return next((name for name in (*_CURRENT_STREAM, "jax") if name in packages), None)


def source_of(library: str | None, ordinal: int) -> StreamSource | None:
    return partial(_CURRENT_STREAM[library], ordinal) if library in _CURRENT_STREAM else None


def current_streams(ordinal: int) -> list[Stream]:
    """The calling thread's current stream in each library that is in use. It starts none of them."""
    streams = [_cupys(ordinal)] if "cupy" in sys.modules else []
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        streams.append(_pytorchs(ordinal))
    return streams


def stream_handle(stream: Any) -> int:
    """The handle of a stream of PyTorch, CuPy or cuda-python. A handle itself is returned as it is."""
    for attribute in ("cuda_stream", "ptr", "native_handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return operator.index(stream)
    except TypeError:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}") from None
