"""The state of the simulated device: memory, streams, events and captures, with CUDA's rules for them.

It takes the most awkward schedule that CUDA allows. Work runs only when something waits for it, memory is freed as
early as possible, fresh memory is all NaN, and a new stream gets the handle of a destroyed one.
"""

import ctypes
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from tests.backends.cudnn.support import aligned_block

TOTAL_BYTES, FREE_BYTES = 80 << 30, 4 << 30
GLOBAL, THREAD_LOCAL, RELAXED = range(3)

OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 2, 201, 600, 700, 801
INVALID_IMAGE = 200
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 900, 901, 906


class Failure(Exception):
    """A driver call fails with this status."""

    def __init__(self, status):
        self.status = status


class Fault(Exception):
    """A kernel or a copy touched memory that it does not own."""


class Misuse(Exception):
    """A call that CUDA leaves undefined, or that would harm the caller without an error. It fails the test."""


@dataclass
class Capture:
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    work: list = field(default_factory=list)
    is_spoiled: bool = False


@dataclass(eq=False)
class Stream:
    #: Whether the default stream synchronizes with it. Only what that means for a capture is simulated.
    is_blocking: bool = False
    queue: deque = field(default_factory=deque)
    capture: Capture | None = None


@dataclass
class Mark:
    """A point in a stream's work. An event holds one, or one for each stream of the context."""

    stream: Stream
    has_passed: bool = False


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], GLOBAL


class Gpu:
    def __init__(self):
        self.thread, self.handles = _Thread(), itertools.count(0x1000, 16)
        #: For each address, the size of the allocation and the object that holds its bytes.
        self.allocations = {}
        self.streams, self.events, self.graphs = {0: Stream()}, {}, {}
        #: The handles of destroyed streams, and those streams whose work has yet to run.
        self.spare_handles, self.destroyed = [], []
        self.has_memory_pools = True
        #: How often each driver function was called.
        self.calls = Counter()
        #: The first fault. As on a real GPU, every later call fails.
        self.fault = None
        self.misuses = []

    def allocate(self, size):
        if size > FREE_BYTES:
            raise Failure(OUT_OF_MEMORY)
        block = aligned_block(size)
        self.allocations[block.ctypes.data] = size, block
        return block.ctypes.data

    def room(self, address):
        """The bytes from an address to the end of its allocation."""
        rooms = (start + size - address for start, (size, _) in self.allocations.items() if start <= address)
        return max([0, *rooms])

    def bytes_at(self, address, size, what):
        if size > (room := self.room(address)):
            raise Fault(f"{what} needs {size} bytes at {address:#x}, where {room} are allocated")
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def new_stream(self, is_blocking=False):
        handle = self.spare_handles.pop() if self.spare_handles else next(self.handles)
        self.streams[handle] = Stream(is_blocking)
        return handle

    def all_streams(self):
        self.destroyed = [stream for stream in self.destroyed if stream.queue]
        return [*self.streams.values(), *self.destroyed]

    def stream(self, handle):
        if (handle := 0 if handle == 1 else handle) not in self.streams:
            raise Misuse(f"stream {handle:#x} does not exist")
        return self.streams[handle]

    def enqueue(self, handle, work):
        self.require_context()
        stream = self.stream(handle)
        self.spoil(self.implicit_captures(stream))
        if stream.capture and stream.capture.is_spoiled:
            raise Failure(CAPTURE_INVALIDATED)
        (stream.capture.work if stream.capture else stream.queue).append(work)

    def mark(self, stream):
        if stream.capture:
            raise Misuse("an event that is recorded in a capture says nothing about work outside it")
        self.spoil(self.implicit_captures(stream))
        mark = Mark(stream)
        stream.queue.append(lambda: setattr(mark, "has_passed", True))
        return mark

    def hold_back(self, handle, mark):
        """A capture cannot depend on work outside it."""
        self.outside_capture(handle)
        self.enqueue(handle, lambda: self.run(mark.stream, until=mark))

    def run(self, stream, until=None):
        """Runs a stream's work: all of it, or up to a mark."""
        while stream.queue and not (until and until.has_passed):
            try:
                stream.queue.popleft()()
            except Fault as fault:
                self.fault = self.fault or str(fault)
            if self.fault:
                raise Failure(ILLEGAL_ADDRESS)

    def run_all(self):
        self.spoil(self.captures())
        self.drain()

    def drain(self):
        """Runs all work, as freeing memory that is not a pool's does."""
        for stream in self.all_streams():
            self.run(stream)

    def require_context(self):
        if not self.thread.contexts:
            raise Failure(INVALID_CONTEXT)

    def captures(self):
        return [stream.capture for stream in self.streams.values() if stream.capture]

    def implicit_captures(self, stream):
        """The captures that work on this stream would have to wait for."""
        others = self.streams.values() if stream is self.streams[0] else []
        return [other.capture for other in others if other.capture and other.is_blocking]

    def spoil(self, captures):
        for capture in captures:
            capture.is_spoiled = True
        if captures:
            raise Failure(CAPTURE_UNSUPPORTED)

    def outside_capture(self, handle):
        """The stream, for a call that must not be recorded into a graph."""
        stream = self.stream(handle)
        self.spoil([stream.capture] if stream.capture else [])
        return stream

    def potentially_unsafe(self):
        """CUDA's name for calls, such as allocating and waiting, that a capture forbids unless the mode is relaxed."""
        mode, thread = self.thread.capture_mode, threading.get_ident()
        if mode != RELAXED:
            strict = [capture for capture in self.captures() if capture.mode != RELAXED]
            self.spoil([c for c in strict if c.thread == thread or mode == c.mode == GLOBAL])

    def recover(self):
        """Forgets a fault and the work that was queued, which a real GPU cannot do."""
        self.fault = None
        self.misuses.clear()
        for stream in self.all_streams():
            stream.queue.clear()
            stream.capture = None
        self.events = dict.fromkeys(self.events, ())


GPU = Gpu()
