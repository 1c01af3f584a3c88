"""Copies the tensors of a variant pack to the host, reading each buffer as its tensor declares, as cuDNN does."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphjson._arrays.binding import inputs_of
from graphjson._arrays.ragged import offsets_of, packing, sequence_span
from graphjson._arrays.rounding import Array, Arrays
from graphjson._arrays.sides import rows_in_use
from graphjson._arrays.storage import from_memory, memory_size
from graphjson._backends.cudnn.frontend.interception import Execution
from graphjson._backends.cudnn.launch.device import is_capturing, open_device
from graphjson._backends.cudnn.launch.dlpack import borrow
from graphjson._backends.interface import gpu_of
from graphjson._ir import Graph, Tensor, Uses, label, type_of
from graphjson._ir.dtypes import byte_size
from graphjson._ir.graph import index_tensors
from graphjson._reference import with_derived


class PackReader:
    """Reads the buffers of one call, on the call's own stream."""

    def __init__(self, graph: Graph, execution: Execution) -> None:
        self._graph, buffers = graph, execution.buffers()
        operands = [*inputs_of(graph), *graph.outputs]
        if missing := next((tensor for tensor in operands if tensor.uid not in buffers), None):
            raise ValueError(f"the variant pack lacks {label(missing)}")
        self._buffers = {tensor: buffers[tensor.uid or 0] for tensor in operands}
        on_gpu = [buffer for tensor, buffer in self._buffers.items() if self._is_on_gpu(tensor)]
        self._device = open_device(next((n for n in map(gpu_of, on_gpu) if n is not None), None)) if on_gpu else None
        self._stream = execution.stream(self._device.ordinal) if self._device else 0
        self.arrays: Arrays = {}

    def is_capturing(self) -> bool:
        """Returns whether the call goes into a CUDA graph. Nothing runs then, and a copy would spoil the graph."""
        if self._device is None:
            return False
        with self._device:
            return is_capturing(self._stream)

    def overwritten(self) -> list[Tensor]:
        """Returns the inputs whose buffers start where an output's does."""
        written = set(map(self._address, self._graph.outputs))
        return [tensor for tensor in inputs_of(self._graph) if self._address(tensor) in written]

    def read(self, tensors: Iterable[Tensor]) -> Arrays:
        """Returns the tensors in host form. Each is copied once, after the index inputs that say how large it is."""
        graph, tensors = self._graph, list(tensors)
        sources = [t for t in Uses(graph.nodes).backward_slice(index_tensors(graph))[1] if t in self._buffers]
        for tensor in sorted(sources, key=lambda tensor: len(offsets_of(tensor))):
            self._copy(tensor, self.arrays, None)
        known = with_derived(graph, self.arrays)
        in_use = rows_in_use(graph, known)
        for tensor in tensors:
            self._copy(tensor, known, in_use.get(tensor))
        return {tensor: self.arrays[tensor] for tensor in tensors}

    def _copy(self, tensor: Tensor, known: Arrays, rows: list[int] | None) -> None:
        if tensor in self.arrays:
            return
        size = readable = memory_size(self._graph, tensor, known)
        if tensor.ragged_offset:  # the buffer may end with the last token in use
            places = packing(tensor, known)
            used = zip(places.starts, map(min, rows or places.rows, places.rows), strict=False)
            ends = (start + sequence_span(tensor, count) for start, count in used if count)
            readable = byte_size(type_of(tensor), max(ends, default=0))
        if readable > self._capacity(tensor):
            raise ValueError(f"the buffer of {label(tensor)} is smaller than the {readable} bytes that it must hold")
        memory = self._bytes(tensor, readable)
        padded = memory if readable >= size else np.pad(memory, (0, size - readable))
        self.arrays[tensor] = from_memory(self._graph, tensor, padded)

    def _bytes(self, tensor: Tensor, size: int) -> Array:
        if self._device is None or not self._is_on_gpu(tensor):
            return np.frombuffer(bytes((ctypes.c_char * size).from_address(self._address(tensor))), np.uint8)
        with self._device:
            return self._device.download(self._address(tensor), size, self._stream)

    def _is_on_gpu(self, tensor: Tensor) -> bool:
        buffer = self._buffers[tensor]
        return not tensor.is_pass_by_value and (isinstance(buffer, int) or gpu_of(buffer) is not None)

    def _capacity(self, tensor: Tensor) -> float:
        """Returns the bytes from a buffer's start to the end of its memory, where PyTorch tells."""
        buffer = self._buffers[tensor]
        if not hasattr(buffer, "untyped_storage"):
            return np.inf
        return int(buffer.untyped_storage().nbytes() - buffer.storage_offset() * buffer.element_size())

    def _address(self, tensor: Tensor) -> int:
        buffer: Any = self._buffers[tensor]
        if isinstance(buffer, int):
            return buffer
        if isinstance(buffer, np.ndarray):
            return int(buffer.ctypes.data)
        return int(buffer.data_ptr()) if hasattr(buffer, "data_ptr") else borrow(buffer, self._stream).address
