"""One call's tensors in GPU memory."""

import weakref
from typing import Self

from graphjson._arrays.rounding import Array
from graphjson._arrays.storage import POISON, from_memory, to_memory
from graphjson._backends.cudnn.launch.arguments import CallLayout, view_of
from graphjson._backends.cudnn.launch.device import Device, Event, is_capturing
from graphjson._backends.cudnn.launch.dlpack import GpuArray
from graphjson._backends.cudnn.launch.memory import Memory, hold_behind, reclaim, reclaim_from_any_stream
from graphjson._backends.cudnn.launch.streams import LEGACY, PER_THREAD, Stream, StreamSource, current_streams
from graphjson._backends.interface import CUDA
from graphjson._ir import Tensor


class Buffers:
    """Allocates what `staging` lays out, and uploads the host's arrays.

    With `poison`, the gaps in inputs and the outputs start as NaN, not as zeros.
    It keeps the memory behind its arguments alive, until it is left as a context manager or is collected.
    `launched` is the event that follows each launch. Call the methods inside `with device`.
    """

    def __init__(
        self, staging: CallLayout, device: Device, stream: Stream, launched: Event, poison: bool = False
    ) -> None:
        self.staging, self.stream, self._device, self._launched = staging, stream.handle, device, launched
        self._memory, self._block, self._is_captured = None, 0, False
        for view in staging.borrowed.values():
            if isinstance(view.owner, Memory):
                view.owner.used_until(launched)
        if stream.owner is None and staging.borrowed:
            # Their library does not know of this stream. A bound call may be dropped while its last launch runs.
            weakref.finalize(self, hold_behind, device, staging.borrowed, launched).atexit = False
            reclaim(device)
        reclaim_from_any_stream(device, self.stream)
        if staging.total:
            # Allocating on a stream that is being captured would put the allocation into the caller's graph.
            is_captured = is_capturing(self.stream)
            self._memory = Memory(device, staging.total, None if is_captured else self.stream, "its tensors take")
            self._block = self._memory.address
            self._memory.used_until(launched)
            device.fill(self._block, staging.total, 0, self.stream)
            if is_captured:
                self.mark_captured()
            elif stream.owner is None:
                self._memory.used_until(Event().record(self.stream))
            else:
                self._memory.used_on(stream)
        self.arguments = staging.arguments(self._block)
        for tensor in staging.ours:
            if tensor in staging.on_host:
                data = to_memory(staging.graph, tensor, staging.on_host[tensor], poison=poison)
                device.upload(staging.address(tensor, self._block), data, self.stream)
        if poison:
            self.poison_outputs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._memory:
            self._memory.free()

    def mark_captured(self) -> None:
        """Notes that a caller's CUDA graph holds a launch of this call."""
        self._is_captured = True
        if self._memory:
            self._memory.keep_forever()

    def _buffer(self, tensor: Tensor) -> tuple[int, int]:
        return self.staging.address(tensor, self._block), self.staging.sizes[tensor]

    def poison_outputs(self) -> None:
        for tensor in self.staging.graph.outputs:
            self._device.fill(*self._buffer(tensor), POISON, self.stream)

    def fetch(self, tensor: Tensor) -> Array:
        """Waits for the launch, and copies the tensor to the host."""
        return from_memory(self.staging.graph, tensor, self._device.download(*self._buffer(tensor), self.stream))

    def lend(self, tensor: Tensor, stream_source: StreamSource | None = None) -> GpuArray:
        """Returns the tensor as a GpuArray, which keeps the memory alive."""
        device, memory, launched, is_captured = self._device, self._memory, self._launched, self._is_captured
        assert memory is not None

        def make_ready(consumer: int | None) -> None:
            # In DLPack, -1 stands for a consumer that orders the work itself. So does whoever replays a CUDA graph.
            if consumer == -1 or is_captured:
                return
            handle = consumer or LEGACY
            with device:
                if is_capturing(handle):
                    launched.wait()  # a capture cannot depend on work outside it
                else:
                    launched.hold_back(handle)

        def note_export(consumer: int | None) -> None:
            if stream := _lasting_stream(consumer, device.ordinal):
                memory.used_on(stream)
            else:
                memory.used_anywhere()

        view = view_of(tensor, *self._buffer(tensor), (CUDA, device.ordinal), memory)
        return GpuArray(view, make_ready, stream_source, note_export)


def _lasting_stream(consumer: int | None, ordinal: int) -> Stream | None:
    """Returns the stream that a DLPack consumer named, if the consumer works on it and it will outlive the array.

    Only the default streams and those of PyTorch and CuPy are known to. JAX names one stream and computes on another.
    """
    if consumer in (0, LEGACY, PER_THREAD):
        return Stream(consumer or LEGACY)
    return next((s for s in current_streams(ordinal) if s.handle == consumer and s.owner is not None), None)
