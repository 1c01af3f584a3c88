"""Works out, before anything is allocated, what one call needs: its checks, its memory and its arguments."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.memory_plan import Lifetime, lay_out
from graphjson._backends.cudnn.compiler.program import Program
from graphjson._backends.cudnn.launch.arrays import checked_size, refuse_overlaps, room_for, steering_inputs, unfit
from graphjson._backends.cudnn.launch.dlpack import View
from graphjson._backends.cudnn.launch.operands import Arguments
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._interpreter import with_derived
from graphjson._ir import Graph, Tensor, label, type_of
from graphjson._ir.dtypes import BITS
from graphjson._runtime.binding import bind
from graphjson._runtime.errors import refuse
from graphjson._runtime.ragged import is_placed, packing
from graphjson._runtime.rounding import Array, Arrays, numpy_type
from graphjson._runtime.storage import from_memory, memory_size, to_memory
from graphjson._values.index_checks import check_values

_ReadBack = Callable[[int, int], Array]


class Staging:
    """The caller's GPU arrays are used where they lie. The other tensors share one block of `total` bytes.

    `read_back` gives the bytes at an address on the GPU, for the values that say where other values are. It is
    None while the caller records a CUDA graph: those values do not exist yet, so they go unchecked.
    """

    def __init__(
        self,
        identity: Identity,
        program: Program,
        on_host: Arrays,
        borrowed: Mapping[Tensor, View],
        ordinal: int,
        read_back: _ReadBack | None,
    ) -> None:
        self.graph = graph = identity.graph
        self.on_host, self.borrowed, self._operands = on_host, borrowed, identity.operands
        #: The bytes of each tensor in GPU memory.
        self.sizes = {tensor: checked_size(graph, tensor, view, ordinal) for tensor, view in borrowed.items()}
        refuse_overlaps(borrowed, self.sizes, graph.outputs)
        #: The host's arrays, and the offsets, lengths and indices that were read back or follow from those.
        self.known, self.warnings = self._checked_values(read_back)
        if program.drops_operands:
            refuse(_misread_offsets(graph, self.known))

        def size_of(tensor: Tensor) -> int:
            if not is_placed(tensor, self.known):
                cause = "the graph computes" if read_back else "cannot be read while a CUDA graph is recorded"
                help = "Make it an output, and give its array." if tensor.is_virtual else "Give its array."
                raise unfit(tensor, f"is ragged over offsets that {cause}, so its size is unknown", help)
            return memory_size(graph, tensor, self.known)

        self.ours = [tensor for tensor in self._operands if tensor not in borrowed and not tensor.is_pass_by_value]
        self.sizes |= {tensor: size_of(tensor) for tensor in self.ours}
        rooms: dict[Tensor | int, int] = {tensor: room_for(tensor, self.sizes[tensor]) for tensor in self.ours}
        self._scratch_count = len(program.ragged)
        for position, scratch in enumerate(program.ragged):
            like = identity.sized[scratch.like]
            rooms[position] = scratch.size(room_for(like, size_of(like) if like.is_virtual else self.sizes[like]))
        self._offsets, self.total = lay_out({key: Lifetime(0, 0, max(room, 1)) for key, room in rooms.items()})

    def address(self, tensor: Tensor, block: int) -> int:
        return self.borrowed[tensor].address if tensor in self.borrowed else block + self._offsets[tensor]

    def arguments(self, block: int) -> Arguments:
        caller = (
            _scalar_bytes(self.graph, tensor, self.on_host) if tensor.is_pass_by_value else self.address(tensor, block)
            for tensor in self._operands
        )
        return Arguments(tuple(caller), tuple(block + self._offsets[index] for index in range(self._scratch_count)))

    def _checked_values(self, read_back: _ReadBack | None) -> tuple[Arrays, list[Finding]]:
        known, steering = dict(self.on_host), steering_inputs(self.graph)
        for tensor, view in self.borrowed.items():
            if tensor in steering and read_back:
                known[tensor] = from_memory(self.graph, tensor, read_back(view.address, self.sizes[tensor]))
            elif tensor.ragged_offset and tensor not in steering:
                # Only the size of a ragged buffer is looked at.
                count = self.sizes[tensor] * 8 // BITS[type_of(tensor)]
                known[tensor] = np.broadcast_to(np.zeros((), numpy_type(type_of(tensor))), count)
        findings = check_values(self.graph, known)
        refuse(findings)
        return with_derived(self.graph, known) if steering else known, findings


def _misread_offsets(graph: Graph, known: Arrays) -> Iterator[Finding]:
    """cuDNN reads nested offsets as if they were dense, which is right only where they lie so."""
    for offsets in dict.fromkeys(tensor.ragged_offset for tensor in graph.tensors):
        if offsets and offsets.ragged_offset:
            dense = [entry * offsets.stride[0] for entry in range(offsets.dim[0])]
            if not is_placed(offsets, known) or packing(offsets, known).starts[:-1] != dense:
                message = f"this plan would read {label(offsets)} densely, and ignore {label(offsets.ragged_offset)}"
                help = "Compile the graph again without --no-split, so that graphjson gathers the offsets first."
                yield backends.NOT_ON_GPU.at(offsets, ("ragged_offset_uid",), message, help)


def _scalar_bytes(graph: Graph, tensor: Tensor, arrays: Arrays) -> bytes:
    return to_memory(graph, tensor, arrays[tensor]).tobytes()


class HostScalars:
    """Keeps a bound call's arguments in step with scalars that the caller changes in place between launches."""

    def __init__(self, identity: Identity, inputs: Mapping[Tensor, Any], arguments: Arguments) -> None:
        self._identity, self._arguments = identity, arguments
        self._arrays = {at: np.asarray(inputs[t]) for at, t in enumerate(identity.operands) if t.is_pass_by_value}
        self._seen = {at: array.tobytes() for at, array in self._arrays.items()}

    def arguments(self) -> Arguments:
        for at, array in self._arrays.items():
            if (bits := array.tobytes()) != self._seen[at]:
                graph, tensor, caller = self._identity.graph, self._identity.operands[at], list(self._arguments.caller)
                caller[at] = _scalar_bytes(graph, tensor, bind(graph, {tensor: array}))
                self._arguments, self._seen[at] = self._arguments._replace(caller=tuple(caller)), bits
        return self._arguments
