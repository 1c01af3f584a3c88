"""Binds a program's tensors to GPU memory: the caller's arrays where they lie, and memory of our own for the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphjson._diagnostics import Finding
from graphjson._dtypes import BITS
from graphjson._graph import Graph
from graphjson._rules import backends
from graphjson._runtime.cudnn.arrays import checked_size, is_raw, refuse_overlaps, room_for, steering_inputs, unfit
from graphjson._runtime.cudnn.device import Device, Memory
from graphjson._runtime.cudnn.dlpack import CUDA, GpuArray, View
from graphjson._runtime.cudnn.identity import Identity
from graphjson._runtime.cudnn.operands import Arguments
from graphjson._runtime.cudnn.program import RaggedScratch
from graphjson._runtime.cudnn.workspace import Lifetime, lay_out
from graphjson._runtime.errors import RunError, refuse
from graphjson._runtime.numbers import Array, Arrays, numpy_type
from graphjson._runtime.ragged import is_placed
from graphjson._runtime.reference import with_derived
from graphjson._runtime.storage import POISON, from_memory, memory_size, to_memory
from graphjson._runtime.values import check_values
from graphjson._tensor import Tensor, type_of


def allocate(device: Device, size: int, purpose: str) -> Memory:
    if size > (free := device.free_bytes()):
        message = f"{purpose} {size / 2**30:,.2f} GiB, and {device.target.name} has {free / 2**30:,.2f} GiB free"
        raise RunError([backends.GPU_MEMORY.at(None, (), f"the graph is too large: {message}")])
    return Memory(device, size)


@dataclass
class Call:
    """Everything that one launch needs. It keeps the memory behind its addresses alive."""

    graph: Graph
    device: Device
    stream: int
    arguments: Arguments
    warnings: list[Finding]
    #: The address and the size in bytes of each tensor in GPU memory.
    buffers: dict[Tensor, tuple[int, int]]
    borrowed: Mapping[Tensor, View]
    memory: Memory | None

    def fetch(self, tensor: Tensor) -> Array:
        """Waits for the launch."""
        return from_memory(self.graph, tensor, self.device.download(*self.buffers[tensor], self.stream))

    def lend(self, tensor: Tensor) -> GpuArray:
        (address, size), device, stream = self.buffers[tensor], self.device, self.stream
        data_type, shape, strides = type_of(tensor), tensor.dim, tensor.stride
        if is_raw(tensor):
            data_type, shape, strides = "UINT8", (size,), (1,)
        elif tensor.ragged_offset:
            shape, strides = (size * 8 // BITS[data_type],), (1,)

        def order_after_launch(consumer: int | None) -> None:
            # DLPack calls the default stream 1 or None, and has -1 for a consumer that sees to the order itself.
            if consumer != -1 and (consumer or 1) != (stream or 1):
                with device:
                    device.wait_for_all()

        return GpuArray(
            View(address, (CUDA, device.ordinal), data_type, shape, strides, self.memory), order_after_launch
        )

    def reset_outputs(self, byte: int) -> None:
        for tensor in self.graph.outputs:
            if tensor not in self.borrowed:
                self.device.fill(*self.buffers[tensor], byte, self.stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.memory:
            self.memory.free()


def prepare(
    identity: Identity,
    ragged: tuple[RaggedScratch, ...],
    device: Device,
    stream: int,
    on_host: Arrays,
    borrowed: Mapping[Tensor, View],
    poison: bool = False,
) -> Call:
    """Checks everything and uploads the host's arrays. With `poison`, gaps and outputs start as NaN, not as zeros."""
    graph = identity.graph
    sizes = {tensor: checked_size(graph, tensor, view, device.ordinal) for tensor, view in borrowed.items()}
    refuse_overlaps(borrowed, sizes, graph.outputs)
    known, warnings = _checked_values(graph, device, stream, on_host, borrowed, sizes)
    ours = [tensor for tensor in identity.operands if tensor not in borrowed and not tensor.is_pass_by_value]
    sizes |= {tensor: _size(graph, tensor, known) for tensor in ours}

    rooms: dict[Tensor | int, int] = {tensor: room_for(graph, tensor, sizes[tensor]) for tensor in ours}
    for position, scratch in enumerate(ragged):
        like = identity.operands[scratch.like]
        rooms[position] = scratch.size(room_for(graph, like, sizes[like]))
    offsets, total = lay_out({key: Lifetime(0, 0, max(room, 1)) for key, room in rooms.items()})
    memory = allocate(device, total, "its tensors take") if rooms else None
    addresses = {key: memory.address + offset for key, offset in offsets.items()} if memory else {}
    addresses |= {tensor: view.address for tensor, view in borrowed.items()}
    if memory:
        device.fill(memory.address, total, 0, stream)
    for tensor in (tensor for tensor in ours if tensor in on_host):
        device.upload(addresses[tensor], to_memory(graph, tensor, on_host[tensor], poison=poison), stream)

    caller = (
        to_memory(graph, tensor, on_host[tensor]).tobytes() if tensor.is_pass_by_value else addresses[tensor]
        for tensor in identity.operands
    )
    arguments = Arguments(tuple(caller), tuple(addresses[position] for position in range(len(ragged))))
    buffers = {tensor: (addresses[tensor], size) for tensor, size in sizes.items()}
    call = Call(graph, device, stream, arguments, warnings, buffers, borrowed, memory)
    if poison:
        call.reset_outputs(POISON)
    return call


def _checked_values(
    graph: Graph,
    device: Device,
    stream: int,
    on_host: Arrays,
    borrowed: Mapping[Tensor, View],
    sizes: dict[Tensor, int],
) -> tuple[Arrays, list[Finding]]:
    """The values that say where others lie, and the warnings about them. Those on the GPU are read back."""
    known, steering = dict(on_host), steering_inputs(graph)
    for tensor, view in borrowed.items():
        if tensor in steering:
            known[tensor] = from_memory(graph, tensor, device.download(view.address, sizes[tensor], stream))
        elif tensor.ragged_offset:
            # Only the size of a ragged buffer is looked at.
            count = sizes[tensor] * 8 // BITS[type_of(tensor)]
            known[tensor] = np.broadcast_to(np.zeros((), numpy_type(type_of(tensor))), count)
    findings = check_values(graph, known)
    refuse(findings)
    return with_derived(graph, known) if steering else known, findings


def _size(graph: Graph, tensor: Tensor, known: Arrays) -> int:
    if not is_placed(tensor, known):
        raise unfit(tensor, "is ragged over offsets that the graph computes, so its size is unknown", "Give its array.")
    return memory_size(graph, tensor, known)
