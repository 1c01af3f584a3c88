"""Checks one call's arrays and lays out its memory, before anything is allocated or launched. It needs no CUDA."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import prod

import numpy as np

from graphjson._arrays.binding import bind
from graphjson._arrays.errors import refuse
from graphjson._arrays.ragged import is_placed, packing
from graphjson._arrays.rounding import Array, Arrays, numpy_type
from graphjson._arrays.storage import from_memory, memory_size, to_memory
from graphjson._backends.cudnn.compiler.identity import Identity
from graphjson._backends.cudnn.compiler.memory_plan import Lifetime, place_buffers
from graphjson._backends.cudnn.compiler.program import Program
from graphjson._backends.cudnn.launch.dlpack import TYPE_CODES, ArrayView
from graphjson._backends.cudnn.launch.operands import Arguments
from graphjson._backends.interface import CallerArrays, array_error
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._inputs.index_checks import check_values
from graphjson._ir import Dims, Graph, Tensor, Uses, label, type_of
from graphjson._ir.dtypes import BITS, byte_size
from graphjson._ir.graph import index_tensors
from graphjson._ir.strides import row_major, same_layout, span
from graphjson._reference import with_derived

_SPARE_TOKENS = 256
_MOST_SPARE_BYTES = 64 * 2**20
_ReadBack = Callable[[int, int], Array]


class CallLayout:
    """The caller's GPU arrays are used in place. The other tensors, `ours`, share one block of `total` bytes.

    `read_back` returns the bytes at an address on the GPU, and is used for the index inputs. It is None while the
    caller captures a CUDA graph: their values do not exist yet, so they go unchecked.
    """

    def __init__(
        self,
        identity: Identity,
        program: Program,
        on_host: Arrays,
        borrowed: Mapping[Tensor, ArrayView],
        ordinal: int,
        read_back: _ReadBack | None,
    ) -> None:
        self.graph = graph = identity.graph
        self.on_host, self.borrowed, self._operands = on_host, borrowed, identity.operands
        #: The bytes of each tensor in GPU memory.
        self.sizes = {tensor: checked_size(graph, tensor, view, ordinal) for tensor, view in borrowed.items()}
        _refuse_overlaps(borrowed, self.sizes, graph.outputs)
        #: The host's arrays, and the offsets, lengths and indices that were read back or follow from those.
        self.known, self.warnings = self._checked_values(read_back)
        if program.drops_operands:
            refuse(_misread_offsets(graph, self.known))

        def size_of(tensor: Tensor) -> int:
            if not is_placed(tensor, self.known):
                cause = "the graph computes" if read_back else "cannot be read while a CUDA graph is recorded"
                help = "Make it an output, and give its array." if tensor.is_virtual else "Give its array."
                raise array_error(tensor, f"is ragged over offsets that {cause}, so its size is unknown", help)
            return memory_size(graph, tensor, self.known)

        self.ours = [tensor for tensor in self._operands if tensor not in borrowed and not tensor.is_pass_by_value]
        self.sizes |= {tensor: size_of(tensor) for tensor in self.ours}
        blocks: dict[Tensor | int, int] = {tensor: padded_size(tensor, self.sizes[tensor]) for tensor in self.ours}
        self._scratch_count = len(program.ragged)
        for position, scratch in enumerate(program.ragged):
            like = identity.sized[scratch.like]
            blocks[position] = scratch.size(padded_size(like, size_of(like) if like.is_virtual else self.sizes[like]))
        self._offsets, self.total = place_buffers({key: Lifetime(0, 0, max(size, 1)) for key, size in blocks.items()})

    def address(self, tensor: Tensor, block: int) -> int:
        return self.borrowed[tensor].address if tensor in self.borrowed else block + self._offsets[tensor]

    def arguments(self, block: int) -> Arguments:
        caller = (
            _scalar_bytes(self.graph, tensor, self.on_host) if tensor.is_pass_by_value else self.address(tensor, block)
            for tensor in self._operands
        )
        return Arguments(tuple(caller), tuple(block + self._offsets[index] for index in range(self._scratch_count)))

    def _checked_values(self, read_back: _ReadBack | None) -> tuple[Arrays, list[Finding]]:
        known, indices = dict(self.on_host), index_inputs(self.graph)
        for tensor, view in self.borrowed.items():
            if tensor in indices and read_back:
                known[tensor] = from_memory(self.graph, tensor, read_back(view.address, self.sizes[tensor]))
            elif tensor.ragged_offset and tensor not in indices:
                # Only the size of a ragged buffer is looked at.
                count = self.sizes[tensor] * 8 // BITS[type_of(tensor)]
                known[tensor] = np.broadcast_to(np.zeros((), numpy_type(type_of(tensor))), count)
        findings = check_values(self.graph, known)
        refuse(findings)
        return with_derived(self.graph, known) if indices else known, findings


def _misread_offsets(graph: Graph, known: Arrays) -> Iterator[Finding]:
    """Yields an error for nested offsets that are not laid out densely, since cuDNN reads them as if they were."""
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

    def __init__(self, identity: Identity, inputs: CallerArrays, arguments: Arguments) -> None:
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


def is_raw(tensor: Tensor) -> bool:
    """Returns whether DLPack cannot describe the tensor's elements, so that its array holds raw bytes."""
    return tensor.reordering_type != "NONE" or type_of(tensor) not in TYPE_CODES


def view_of(tensor: Tensor, address: int, size: int, device: tuple[int, int], owner: object) -> ArrayView:
    """Describes a buffer of `size` bytes as the array that `checked_size` accepts for the tensor."""
    data_type = type_of(tensor)
    if is_raw(tensor):
        return ArrayView(address, device, "UINT8", (size,), (1,), owner)
    if tensor.ragged_offset:
        return ArrayView(address, device, data_type, (size * 8 // BITS[data_type],), (1,), owner)
    return ArrayView(address, device, data_type, tensor.dim, tensor.stride, owner)


def checked_size(graph: Graph, tensor: Tensor, view: ArrayView, ordinal: int) -> int:
    """Returns the bytes that the array spans. Raises RunError unless it matches the tensor."""
    error, alignment = partial(array_error, tensor), max(tensor.alignment, BITS[type_of(tensor)] // 8)
    if tensor.is_pass_by_value:
        raise error("is passed by value, but its array is on the GPU", "Give a number or a NumPy array.")
    if view.device[1] != ordinal:
        raise error(f"is on GPU {view.device[1]}, but the plan is for GPU {ordinal}")
    if view.data_type is None or view.data_type not in (tensor.data_type, "UINT8" if is_raw(tensor) else None):
        raise error(f"is {tensor.data_type}, but its array is {view.data_type or 'of a type that cuDNN lacks'}")
    if view.address % alignment:
        raise error(f"must start on a multiple of {alignment} bytes, but its array is at {view.address:#x}")
    size = byte_size(view.data_type, span(view.shape, view.strides) if prod(view.shape) else 0)
    layout = f"its array has shape {list(view.shape)} and strides {list(view.strides)}, in elements"
    if is_raw(tensor):
        needed = 0 if tensor.ragged_offset else memory_size(graph, tensor, {})
        if size < needed or not same_layout(view.shape, view.strides, row_major(view.shape)):
            raise error(f"needs a contiguous array of {needed} bytes, but its array spans {size}")
    elif tensor.ragged_offset:
        (_, heads, _, width), (_, head_step, token_step, step) = tensor.dim, tensor.stride
        given, token = _axes(view.shape, view.strides), _axes((heads, width), (head_step, step))
        is_flat = [step for _, step in given] in ([], [1])
        is_tokens = given == token or (given[1:] == token and given[0][1] == token_step)
        if not (is_flat or is_tokens or 0 in view.shape):
            wanted = f"[tokens, {heads}, {width}] with strides {[token_step, head_step, step]}"
            raise error(f"is ragged, so it is flat or {wanted}, but {layout}")
    elif _axes(view.shape, view.strides) != _axes(tensor.dim, tensor.stride):
        raise error(f"has dim {list(tensor.dim)} and stride {list(tensor.stride)}, but {layout}")
    return size


def _axes(dim: Dims, stride: Dims) -> list[tuple[int, int]]:
    return [(extent, step) for extent, step in zip(dim, stride, strict=True) if extent != 1]


def _refuse_overlaps(views: Mapping[Tensor, ArrayView], sizes: Mapping[Tensor, int], outputs: list[Tensor]) -> None:
    """Raises RunError if an output overlaps another array. Slices with gaps, as of a QKV buffer, may interleave."""

    def is_dense(tensor: Tensor) -> bool:
        view = views[tensor]
        return not tensor.ragged_offset and prod(view.shape) >= span(view.shape, view.strides)

    for output in (tensor for tensor in outputs if sizes.get(tensor)):
        for other in (tensor for tensor in views if tensor is not output and sizes[tensor]):
            distance = views[other].address - views[output].address
            if distance == 0 or (-sizes[other] < distance < sizes[output] and is_dense(output) and is_dense(other)):
                help = "Give each output memory of its own."
                raise array_error(output, f"would be written over {label(other)}", help)


def index_inputs(graph: Graph) -> set[Tensor]:
    """Returns the inputs that decide which memory is touched: offsets, lengths and indices, or their sources."""
    return Uses(graph.nodes).backward_slice(index_tensors(graph))[1].keys() & graph.inputs


def padded_size(tensor: Tensor, size: int) -> int:
    """Returns the bytes to allocate for a buffer of `size`.

    A correct kernel stays within a ragged tensor's tokens, so a caller's array needs no more. Our own buffers share
    one block, and a tile of spare rows keeps a buggy kernel from overwriting the next tensor in it.
    """
    if tensor.ragged_offset is None:
        return size
    return size + min(_SPARE_TOKENS * byte_size(type_of(tensor), tensor.stride[2]), _MOST_SPARE_BYTES)
