"""Refuses work that would not fit in the host's memory, before any of it is allocated."""

from collections.abc import Iterable

from graphjson._arrays.errors import RunError
from graphjson._arrays.ragged import is_placed, packing
from graphjson._arrays.rounding import Array, Arrays, numpy_type
from graphjson._diagnostics.rules import values
from graphjson._ir import Dims, Tensor, element_count, label, type_of
from graphjson._ir.strides import span
from graphjson._os.host import host_memory

#: For each element that is worked on: itself in float64, and about two temporaries.
WORKING_BYTES = 24


def elements(tensor: Tensor, arrays: Arrays) -> int:
    """Returns the size of a tensor in host form. For a ragged one that is 0 until its offsets are known."""
    if tensor.ragged_offset is None:
        return element_count(tensor)
    return packing(tensor, arrays).size if is_placed(tensor, arrays) else 0


def host_bytes(tensor: Tensor, arrays: Arrays) -> int:
    return elements(tensor, arrays) * numpy_type(type_of(tensor)).itemsize


def working_bytes(tensor: Tensor, arrays: Arrays) -> int:
    """Returns the memory that a kernel takes to work on a tensor. It never sees the gaps of a ragged one."""
    if tensor.ragged_offset and is_placed(tensor, arrays):
        return WORKING_BYTES * sum(packing(tensor, arrays).rows) * tensor.dim[1] * tensor.dim[3]
    return WORKING_BYTES * elements(tensor, arrays)


def require_memory(needed: int, tensors: Iterable[Tensor], arrays: Arrays, job: str = "it") -> None:
    """Refuses a job of `needed` bytes that the machine cannot hold, and names the largest of its tensors."""
    memory = host_memory()
    if needed > memory:
        largest = max(tensors, key=lambda tensor: elements(tensor, arrays))
        message = (
            f"the graph is too large: {job} needs about {needed / 2**30:,.1f} GiB of memory, and this process may use "
            f"{memory / 2**30:,.1f} GiB; {label(largest)} has dim {list(largest.dim)} and stride {list(largest.stride)}"
        )
        raise RunError([values.TOO_LARGE.at(largest, ("dim",), message)])


def require_span(tensor: Tensor, array: Array, stride: Dims) -> None:
    """Refuses to lay an array out at strides that reach past the machine's memory."""
    require_memory(span(array.shape, stride) * array.itemsize, [tensor], {})
