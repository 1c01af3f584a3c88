"""A GPU, through cuda-bindings: its context, streams, events, copies and timing."""

import contextlib
import functools
import json
import threading
import weakref
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, Self

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from graphjson._backends.cudnn.frontend import libraries, private
from graphjson._backends.cudnn.frontend.libraries import frontend, likely_cause
from graphjson._backends.cudnn.frontend.targets import Target
from graphjson._backends.cudnn.launch.streams import LEGACY, current_streams
from graphjson._backends.errors import CudaError, InstallationError

_ROUNDS, _SECONDS_PER_ROUND, _MOST_CALLS_PER_ROUND = 5, 0.02, 1000
#: The first drivers that have cuCtxRecordEvent, and the cuEventElapsedTime that cuda-bindings 13 calls.
_RECORDS_CONTEXTS, _TIMES_EVENTS = 12050, 12080
_GLOBAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def checked(result: tuple[Any, ...]) -> Any:
    """Returns the value of a driver call, or raises CudaError if its status is a failure."""
    if result[0]:
        name, text = driver.cuGetErrorName(result[0])[1], driver.cuGetErrorString(result[0])[1]
        raise CudaError(f"{(name or b'CUDA error').decode()}: {(text or b'unknown').decode()}")
    return result[-1]


def is_capturing(stream: int) -> bool:
    """Returns whether work on the stream would go into a CUDA graph that is being captured, or would invalidate one."""
    status, capture = driver.cuStreamIsCapturing(stream)
    return status == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or bool(checked((status, capture)))


class Event:
    """A point in a stream's work. One that was never recorded counts as passed."""

    def __init__(self) -> None:
        self._handle = checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False

    def record(self, stream: int) -> Self:
        checked(driver.cuEventRecord(self._handle, stream))
        return self

    def record_all(self, device: "Device") -> Self:
        """Records the work of all streams, destroyed ones too. It invalidates any capture that is under way.

        With an older driver, the host waits for that work instead.
        """
        if device.driver_version < _RECORDS_CONTEXTS:
            checked(driver.cuCtxSynchronize())
        else:
            checked(driver.cuCtxRecordEvent(device.context, self._handle))
        return self

    def hold_back(self, stream: int) -> None:
        """Makes the stream's later work wait for the event. The host does not wait."""
        checked(driver.cuStreamWaitEvent(stream, self._handle, 0))

    def wait(self) -> None:
        checked(driver.cuEventSynchronize(self._handle))

    def has_passed(self) -> bool:
        return bool(driver.cuEventQuery(self._handle)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)


class Device:
    """One GPU's primary context, which PyTorch, CuPy and JAX use too, with streams and a cuDNN handle of our own.

    Call the methods inside `with device`. That makes the context current and keeps other threads out, since a cuDNN
    handle serves one at a time. It also relaxes the thread's capture mode: while a caller records a CUDA graph, CUDA
    would otherwise forbid allocating or waiting even on our own streams.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver_version: int = checked(driver.cuDriverGetVersion())
        self._device = checked(driver.cuDeviceGet(ordinal))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._lock = threading.RLock()
        self._outer_modes: list[Any] = []
        with self:
            non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = int(checked(driver.cuStreamCreate(non_blocking)))
            #: It only frees memory, and is never captured.
            self.cleanup_stream = int(checked(driver.cuStreamCreate(non_blocking)))
            try:
                self.handle: int = frontend().create_handle()
            except RuntimeError as error:
                raise InstallationError(f"cuDNN does not start on GPU {ordinal} ({error}){likely_cause()}") from None
            self.send_cudnn_to(self.stream)
        self.has_memory_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self.target = Target(
            checked(driver.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode(),
            self._attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + self._attribute("COMPUTE_CAPABILITY_MINOR"),
            self._attribute("MULTIPROCESSOR_COUNT"),
            f"driver {self.driver_version}",
            {"handle": self.handle},
        )

    def __enter__(self) -> Self:
        outer_mode = self._make_current()
        self._lock.acquire()
        self._outer_modes.append(outer_mode)
        return self

    def __exit__(self, *_: object) -> None:
        outer_mode = self._outer_modes.pop()
        self._lock.release()
        self._leave(outer_mode)

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        """Does what `with device` does without taking the lock, since a finalizer must not wait for another thread."""
        outer_mode = self._make_current()
        try:
            yield
        finally:
            self._leave(outer_mode)

    def _make_current(self) -> Any:
        checked(driver.cuCtxPushCurrent(self.context))
        return driver.cuThreadExchangeStreamCaptureMode(_RELAXED)[1] or _GLOBAL

    def _leave(self, outer_mode: Any) -> None:
        driver.cuThreadExchangeStreamCaptureMode(outer_mode)
        driver.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    def profile(self) -> str:
        """Returns cuDNN's description of this GPU, which `load_target` reads."""
        described = json.loads(frontend().create_device_properties(self.ordinal).serialize().rstrip("\0"))
        # cuDNN 9.19 leaves these out, and later versions need them.
        bus_width = self._attribute("GLOBAL_MEMORY_BUS_WIDTH")
        later = {"smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": bus_width}
        return json.dumps(later | described) + "\n"

    def sees_capture(self, *streams: int) -> bool:
        """Returns whether one of these streams, a library's current one or any blocking one is being captured.

        CUDA has no way to ask about the other streams.
        """
        current = (stream.handle for stream in current_streams(self.ordinal))
        return any(map(is_capturing, (*streams, LEGACY, *current)))

    def send_cudnn_to(self, stream: int) -> None:
        private.set_stream(frontend(), self.handle, stream)

    def upload(self, address: int, data: NDArray[np.uint8], stream: int) -> None:
        """Returns once `data` may be changed."""
        data = np.ascontiguousarray(data)
        if data.size:
            checked(driver.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))
        self.wait_for(stream)

    def download(self, address: int, size: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        if size:
            checked(driver.cuMemcpyDtoHAsync(data.ctypes.data, address, size, stream))
        self.wait_for(stream)
        return data

    def fill(self, address: int, size: int, byte: int, stream: int) -> None:
        if size:
            checked(driver.cuMemsetD8Async(address, byte, size, stream))

    def wait_for(self, stream: int) -> None:
        checked(driver.cuStreamSynchronize(stream))

    def has_faulted(self) -> bool:
        """Returns whether a launch failure has left the context unusable, as it stays until the process ends."""
        return bool(driver.cuStreamSynchronize(self.stream)[0])

    def warm_up(self, launch: Callable[[], object]) -> float:
        """Launches a few times, so that code is loaded and recorded, and returns a rough time for a launch."""
        self._mean_seconds(launch, 3)
        return self._mean_seconds(launch, 3)

    def median_seconds(self, launch: Callable[[], object]) -> float:
        """Returns the median time, between CUDA events, of a function that launches on this device's own stream."""
        estimate = max(self.warm_up(launch), _SECONDS_PER_ROUND / _MOST_CALLS_PER_ROUND)
        calls = max(1, round(_SECONDS_PER_ROUND / estimate))
        return median(self._mean_seconds(launch, calls) for _ in range(_ROUNDS))

    def _mean_seconds(self, call: Callable[[], object], calls: int) -> float:
        start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
        try:
            checked(driver.cuEventRecord(start, self.stream))
            for _ in range(calls):
                call()
            checked(driver.cuEventRecord(end, self.stream))
            checked(driver.cuEventSynchronize(end))
            if self.driver_version < _TIMES_EVENTS:
                return libraries.milliseconds_between(int(start), int(end)) / 1000 / calls
            return float(checked(driver.cuEventElapsedTime(start, end))) / 1000 / calls
        finally:
            driver.cuEventDestroy(start)
            driver.cuEventDestroy(end)


def open_device(ordinal: int | None = None) -> Device:
    """Returns the GPU with this number; by default, the one that the calling thread last used, or else the first."""
    checked(driver.cuInit(0))
    has_no_context, current = driver.cuCtxGetDevice()
    if ordinal is None:
        ordinal = 0 if has_no_context else int(current)
    if ordinal not in range(count := checked(driver.cuDeviceGetCount())):
        raise InstallationError(f"there is no GPU {ordinal}; this machine has {count}")
    return _device(ordinal)


_device = functools.cache(Device)
