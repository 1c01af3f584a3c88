"""GPU memory that is allocated and freed in stream order, so that neither waits for the GPU.

Python may drop a result at any time and on any thread, even while the caller records a CUDA graph. So a free is queued
behind the work that uses the memory, and is put off while one of that work's streams is being captured. Memory that
streams unknown to us may use is freed behind all of the context's work, at a later call.
"""

import contextlib
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field

from cuda.bindings import driver

from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.launch.allocators import allocator_of
from graphjson._backends.cudnn.launch.device import Device, Event, checked, is_capturing
from graphjson._backends.cudnn.launch.streams import LEGACY, PER_THREAD, Stream
from graphjson._backends.errors import CudaError
from graphjson._diagnostics.rules import backends


@dataclass
class _Allocation:
    address: int
    size: int
    #: The work that must end before the memory is used again: up to these events, and all that these streams hold.
    events: set[Event] = field(default_factory=set)
    streams: dict[int, Stream] = field(default_factory=dict)
    is_used_anywhere: bool = False


_unfreed: defaultdict[Device, deque[_Allocation]] = defaultdict(deque)
_used_anywhere: defaultdict[Device, deque[_Allocation]] = defaultdict(deque)
_held_arrays: defaultdict[Device, deque[tuple[Event, object]]] = defaultdict(deque)


class Memory:
    """A block of GPU memory, aligned to 256 bytes. `free()` frees it, and so does losing the last reference to it.

    It may be used on `stream` at once, or on any stream if none is given. `purpose` says, in the error for a full GPU,
    what the memory is for.
    """

    def __init__(self, device: Device, size: int, stream: int | None = None, purpose: str = "it takes") -> None:
        with device:
            reclaim(device)
            size = max(size, 1)
            address = allocator_of(device).allocate(size, device.stream if stream is None else stream)
            if address is None:
                raise _out_of_memory(device, size, purpose)
            self.address, self._block = address, _Allocation(address, size)
            self.free = weakref.finalize(self, _free, device, self._block)
            self.free.atexit = False
            if stream is None:
                device.wait_for(device.stream)

    def used_until(self, event: Event) -> None:
        """Makes the free wait for the event's latest recording."""
        self._block.events.add(event)

    def used_on(self, stream: Stream) -> None:
        """Makes the free wait for all that has been queued on the stream by then. The stream must live that long."""
        # The free may run on another thread. The default stream waits for every thread's own.
        handle = LEGACY if stream.handle in (0, PER_THREAD) else stream.handle
        self._block.streams[handle] = stream

    def used_anywhere(self) -> None:
        """Makes the free wait for all that has been queued on any stream by then."""
        self._block.is_used_anywhere = True

    def keep_forever(self) -> None:
        """Never frees the memory. A caller's CUDA graph uses it, and nothing says when that graph is destroyed."""
        self.free.detach()


def _out_of_memory(device: Device, size: int, purpose: str) -> RunError:
    status, free, total = driver.cuMemGetInfo()
    checked((status,))
    message = f"{purpose} {size / 2**30:,.2f} GiB, and {device.target.name} has"
    if size > total:
        message, help = f"the graph is too large: {message} {total / 2**30:,.2f} GiB", "Make the graph smaller."
    else:
        message = f"the GPU is too full for the graph: {message} {free / 2**30:,.2f} of {total / 2**30:,.2f} GiB free"
        help = (
            "PyTorch and JAX hold on to memory that they do not use. "
            "Call torch.cuda.empty_cache(), or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
    return RunError([backends.GPU_MEMORY.at(None, (), message, help)])


def hold(device: Device, arrays: object, stream: int) -> None:
    """Keeps a caller's arrays alive until the stream's work has ended, so that their library does not reuse them."""
    _held_arrays[device].append((Event().record(stream), arrays))


def hold_behind(device: Device, arrays: object, event: Event) -> None:
    """Keeps them alive until the event's latest recording has passed. A finalizer may call it."""
    with contextlib.suppress(CudaError), device.made_current():
        event.hold_back(device.cleanup_stream)
        hold(device, arrays, device.cleanup_stream)


def _free(device: Device, block: _Allocation) -> None:
    if block.is_used_anywhere:
        _used_anywhere[device].append(block)
        return
    _unfreed[device].append(block)
    # A failure here is a sticky one, which a launch reports.
    with contextlib.suppress(CudaError), device.made_current():
        _queue_frees(device)


def reclaim(device: Device) -> None:
    """Does the deferred frees, and drops the arrays that the GPU is done with. Call it inside `with device`."""
    _queue_frees(device)
    held = _held_arrays[device]
    while held and held[0][0].has_passed():
        held.popleft()


def reclaim_from_any_stream(device: Device, *streams: int) -> None:
    """Frees the dropped blocks that any stream may still use, behind all of the context's work. The host does not wait.

    That would invalidate a capture, so no finalizer may do it, and it is put off while one is seen on `streams` or
    elsewhere. Call it inside `with device`.
    """
    blocks = _used_anywhere[device]
    # A block that is dropped after the count may have later uses than the event covers.
    if (count := len(blocks)) and not device.sees_capture(*streams):
        all_work = Event().record_all(device)
        for _ in range(count):
            block = blocks.popleft()
            _unfreed[device].append(_Allocation(block.address, block.size, {all_work}))
        _queue_frees(device)


def _queue_frees(device: Device) -> None:
    blocks = _unfreed[device]
    with contextlib.suppress(IndexError):  # another thread, or a finalizer within this one, took the last block
        for _ in range(len(blocks)):
            block = blocks.popleft()
            if any(map(is_capturing, block.streams)):
                blocks.append(block)
                continue
            # On the stream that used it last, the next allocation can take the memory at once.
            *others, stream = block.streams or [device.cleanup_stream]
            for event in (*block.events, *(Event().record(other) for other in others)):
                event.hold_back(stream)
            allocator_of(device).free(block.address, block.size, stream)
