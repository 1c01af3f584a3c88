"""One call's tensors in GPU memory."""

from typing import Self

from graphjson._rules import backends
from graphjson._runtime.cudnn.arrays import view_of
from graphjson._runtime.cudnn.device import Device, Memory
from graphjson._runtime.cudnn.dlpack import CUDA, GpuArray
from graphjson._runtime.cudnn.staging import Staging
from graphjson._runtime.errors import RunError
from graphjson._runtime.numbers import Array
from graphjson._runtime.storage import POISON, from_memory, to_memory
from graphjson._tensor import Tensor


def allocate(device: Device, size: int, purpose: str) -> Memory:
    if size > (free := device.free_bytes()):
        message = f"{purpose} {size / 2**30:,.2f} GiB, and {device.target.name} has {free / 2**30:,.2f} GiB free"
        raise RunError([backends.GPU_MEMORY.at(None, (), f"the graph is too large: {message}")])
    return Memory(device, size)


class Call:
    """Uploads the host's arrays. With `poison`, the gaps in inputs and the outputs start as NaN, not as zeros.

    It keeps the memory behind its arguments alive, until it is left as a context manager or is collected.
    The methods expect to be inside the device.
    """

    def __init__(self, staging: Staging, device: Device, stream: int, poison: bool = False) -> None:
        self.staging, self.stream, self._device = staging, stream, device
        self._memory = allocate(device, staging.total, "its tensors take") if staging.total else None
        self._block = self._memory.address if self._memory else 0
        self.arguments = staging.arguments(self._block)
        if self._memory:
            device.fill(self._block, staging.total, 0, stream)
        for tensor in staging.ours:
            if tensor in staging.on_host:
                data = to_memory(staging.graph, tensor, staging.on_host[tensor], poison=poison)
                device.upload(staging.address(tensor, self._block), data, stream)
        if poison:
            self.poison_outputs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._memory:
            self._memory.free()

    def _buffer(self, tensor: Tensor) -> tuple[int, int]:
        return self.staging.address(tensor, self._block), self.staging.sizes[tensor]

    def poison_outputs(self) -> None:
        for tensor in self.staging.graph.outputs:
            self._device.fill(*self._buffer(tensor), POISON, self.stream)

    def fetch(self, tensor: Tensor) -> Array:
        """Waits for the launch."""
        return from_memory(self.staging.graph, tensor, self._device.download(*self._buffer(tensor), self.stream))

    def lend(self, tensor: Tensor) -> GpuArray:
        device, stream = self._device, self.stream

        def order_after_launch(consumer: int | None) -> None:
            # DLPack calls the default stream 1 or None, and has -1 for a consumer that sees to the order itself.
            if consumer != -1 and (consumer or 1) != (stream or 1):
                with device:
                    device.wait_for_all()

        return GpuArray(
            view_of(tensor, *self._buffer(tensor), (CUDA, device.ordinal), self._memory), order_after_launch
        )
