"""Two ways to allocate and free in stream order: CUDA's memory pool, and a cache for GPUs that have no pools.

Some virtual GPUs have no pools. There, freed blocks are given back at the next `compile` or `close`, and the oldest
ones before that if a call needs a new size.
"""

import functools
from typing import Any, NamedTuple

from cuda.bindings import driver

from graphjson._backends.cudnn.launch.device import Device, Event, checked

#: The share of the GPU's memory that freed blocks may go on taking when another size is asked for.
_SPARE_SHARE = 1 / 8


class PoolAllocator:
    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, size: int, stream: int) -> int | None:
        """Returns an address that the stream may use at once, or None if the GPU is too full."""
        return _address(driver.cuMemAllocAsync(size, stream))

    def free(self, address: int, size: int, stream: int) -> None:
        """Frees a block behind the stream's work. A finalizer may call it."""
        checked(driver.cuMemFreeAsync(address, stream))

    def trim(self) -> None:
        """Waits, and gives freed memory back to the GPU's other users."""
        self._device.wait_for(self._device.cleanup_stream)  # the pool shrinks at a synchronization


class _Spare(NamedTuple):
    address: int
    size: int
    freed: Event


class CachingAllocator:
    """Keeps freed blocks for requests of the same size, since cuMemFree waits for the whole GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        #: The oldest comes first. Finalizers append to it without the device's lock, which all other changes hold.
        self._spares: list[_Spare] = []

    def allocate(self, size: int, stream: int) -> int | None:
        for index, spare in enumerate(self._spares):
            if spare.size == size:
                spare.freed.hold_back(stream)
                return self._spares.pop(index).address
        if self._spares and not self._device.sees_capture():
            self.trim(checked(driver.cuMemGetInfo()) * _SPARE_SHARE)
        if (address := _address(driver.cuMemAlloc(size))) is not None:
            return address
        self.trim()
        return _address(driver.cuMemAlloc(size))

    def free(self, address: int, size: int, stream: int) -> None:
        self._spares.append(_Spare(address, size, Event().record(stream)))

    def trim(self, kept_bytes: float = 0) -> None:
        while sum(spare.size for spare in self._spares) > kept_bytes:
            oldest = self._spares.pop(0)
            oldest.freed.wait()
            checked(driver.cuMemFree(oldest.address))


@functools.cache
def allocator_of(device: Device) -> PoolAllocator | CachingAllocator:
    """Returns the device's allocator. Call its methods, other than `free`, inside `with device`."""
    return PoolAllocator(device) if device.has_memory_pools else CachingAllocator(device)


def _address(result: tuple[Any, ...]) -> int | None:
    return None if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else int(checked(result))
