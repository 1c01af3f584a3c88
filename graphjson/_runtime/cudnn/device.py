"""A GPU, through cuda-python: its context, memory, copies and timing."""

import functools
import json
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from graphjson._runtime.cudnn.libraries import CudaError, InstallationError, frontend
from graphjson._runtime.cudnn.profiles import Target

_ATTRIBUTE = driver.CUdevice_attribute


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which is raised if it is a failure."""
    if result[0]:
        name, text = driver.cuGetErrorName(result[0])[1], driver.cuGetErrorString(result[0])[1]
        raise CudaError(f"{(name or b'CUDA error').decode()}: {(text or b'unknown').decode()}")
    return result[-1]


class Device:
    """One GPU's primary context, which PyTorch, CuPy and JAX use too, with a stream and a cuDNN handle of our own.

    Entering makes the context current and keeps other threads out, since a cuDNN handle serves one at a time.
    The methods expect to be inside.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = checked(driver.cuDeviceGet(ordinal))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._lock = threading.RLock()
        with self:
            self.stream = int(checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))))
            self.handle: int = frontend().create_handle()
            self.send_cudnn_to(self.stream)
        major = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.target = Target(
            checked(driver.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode(),
            major * 10 + minor,
            self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            f"driver {checked(driver.cuDriverGetVersion())}",
            {"handle": self.handle},
        )

    def __enter__(self) -> Self:
        checked(driver.cuCtxPushCurrent(self.context))
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        driver.cuCtxPopCurrent()

    def _attribute(self, attribute: Any) -> int:
        return int(checked(driver.cuDeviceGetAttribute(attribute, self._device)))

    def profile(self) -> str:
        """cuDNN's description of this GPU, which `load_target` reads."""
        described = json.loads(frontend().create_device_properties(self.ordinal).serialize().rstrip("\0"))
        # cuDNN 9.19 leaves these out, and later versions need them.
        bus_width = self._attribute(_ATTRIBUTE.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
        later = {"smCountOrigin": 0, "oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": bus_width}
        return json.dumps(later | described) + "\n"

    def send_cudnn_to(self, stream: int) -> None:
        frontend()._raw_set_stream(self.handle, stream)

    def free_bytes(self) -> int:
        status, free, _ = driver.cuMemGetInfo()
        return int(checked((status, free)))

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

    def wait_for_all(self) -> None:
        checked(driver.cuCtxSynchronize())

    def seconds_per_call(self, call: Callable[[], object], calls: int) -> float:
        """The mean time, between CUDA events, of a call that launches on this device's own stream."""
        start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
        try:
            checked(driver.cuEventRecord(start, self.stream))
            for _ in range(calls):
                call()
            checked(driver.cuEventRecord(end, self.stream))
            checked(driver.cuEventSynchronize(end))
            return float(checked(driver.cuEventElapsedTime(start, end))) / 1000 / calls
        finally:
            driver.cuEventDestroy(start)
            driver.cuEventDestroy(end)


class Memory:
    """Device memory, aligned to 256 bytes. It is freed by `free()`, or else with the last reference to it."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        with device:
            self.address = int(checked(driver.cuMemAlloc(max(size, 1))))
        self.free = weakref.finalize(self, _free, device, self.address)
        self.free.atexit = False


def _free(device: Device, address: int) -> None:
    with device:
        # Work on any stream may still use the memory. A failure here is one that a launch has already reported.
        driver.cuCtxSynchronize()
        driver.cuMemFree(address)


def open_device(ordinal: int | None = None) -> Device:
    """The GPU with this number; by default, the one that the calling thread last used, or else the first."""
    checked(driver.cuInit(0))
    has_no_context, current = driver.cuCtxGetDevice()
    if ordinal is None:
        ordinal = 0 if has_no_context else int(current)
    if ordinal not in range(count := checked(driver.cuDeviceGetCount())):
        raise InstallationError(f"there is no GPU {ordinal}; this machine has {count}")
    device = _device(ordinal)
    if has_no_context:
        # As CUDA's runtime does. cuDNN unloads a plan's kernels whenever Python collects it.
        checked(driver.cuCtxSetCurrent(device.context))
    return device


_device = functools.cache(Device)
