"""Checks a caller's GPU arrays against the graph, before anything is launched on them."""

import warnings
from collections.abc import Iterable, Mapping
from math import prod

from graphjson._backends.cudnn.launch.dlpack import View, has_code
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Dims, Graph, Tensor, connected, label, type_of
from graphjson._ir.dtypes import BITS, byte_size
from graphjson._ir.graph import with_offsets
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.strides import row_major, same_layout, span
from graphjson._runtime.errors import RunError
from graphjson._runtime.storage import memory_size

_SPARE_TOKENS = 256
_MOST_SPARE_BYTES = 64 * 2**20


def unfit(tensor: Tensor, problem: str, help: str | None = None) -> RunError:
    return RunError([backends.UNFIT_ARRAY.at(tensor, (), f"{label(tensor)} {problem}", help)])


def warn(findings: Iterable[Finding]) -> None:
    for finding in findings:
        warnings.warn(str(finding.diagnostic()), RuntimeWarning, stacklevel=2)


def is_raw(tensor: Tensor) -> bool:
    """Whether DLPack cannot describe the tensor's elements, so that its array is the bytes of its buffer."""
    return tensor.reordering_type != "NONE" or not has_code(type_of(tensor))


def view_of(tensor: Tensor, address: int, size: int, device: tuple[int, int], owner: object) -> View:
    """A buffer of `size` bytes as the array that `checked_size` takes for the tensor."""
    data_type = type_of(tensor)
    if is_raw(tensor):
        return View(address, device, "UINT8", (size,), (1,), owner)
    if tensor.ragged_offset:
        return View(address, device, data_type, (size * 8 // BITS[data_type],), (1,), owner)
    return View(address, device, data_type, tensor.dim, tensor.stride, owner)


def checked_size(graph: Graph, tensor: Tensor, view: View, ordinal: int) -> int:
    """The bytes that the array spans. Raises RunError unless the kernels may take it for the tensor."""
    if tensor.is_pass_by_value:
        raise unfit(tensor, "is passed by value, but its array is on the GPU", "Give a number or a NumPy array.")
    if view.device[1] != ordinal:
        raise unfit(tensor, f"is on GPU {view.device[1]}, but the plan is for GPU {ordinal}")
    if view.data_type not in ((tensor.data_type, "UINT8") if is_raw(tensor) else (tensor.data_type,)):
        raise unfit(tensor, f"is {tensor.data_type}, but its array is {view.data_type or 'of a type that cuDNN lacks'}")
    alignment = max(tensor.alignment, BITS[type_of(tensor)] // 8)
    if view.address % alignment:
        raise unfit(tensor, f"must start on a multiple of {alignment} bytes, but its array is at {view.address:#x}")
    assert view.data_type is not None
    size = byte_size(view.data_type, span(view.shape, view.strides) if prod(view.shape) else 0)
    if is_raw(tensor):
        needed = 0 if tensor.ragged_offset else memory_size(graph, tensor, {})
        if size < needed or not same_layout(view.shape, view.strides, row_major(view.shape)):
            raise unfit(tensor, f"needs a contiguous array of {needed} bytes, but its array spans {size}")
    elif tensor.ragged_offset:
        _check_ragged(tensor, view)
    elif _axes(view.shape, view.strides) != _axes(tensor.dim, tensor.stride):
        raise unfit(tensor, f"has dim {list(tensor.dim)} and stride {list(tensor.stride)}, but {_layout_of(view)}")
    return size


def _axes(dim: Dims, stride: Dims) -> list[tuple[int, int]]:
    return [(extent, step) for extent, step in zip(dim, stride, strict=True) if extent != 1]


def _layout_of(view: View) -> str:
    return f"its array has shape {list(view.shape)} and strides {list(view.strides)}, in elements"


def _check_ragged(tensor: Tensor, view: View) -> None:
    (_, heads, _, width), (_, head_step, token_step, step) = tensor.dim, tensor.stride
    given, token = _axes(view.shape, view.strides), _axes((heads, width), (head_step, step))
    is_flat = [step for _, step in given] in ([], [1])
    is_tokens = given == token or (given[1:] == token and given[0][1] == token_step)
    if not (is_flat or is_tokens or 0 in view.shape):
        wanted = f"[tokens, {heads}, {width}] with strides {[token_step, head_step, step]}"
        raise unfit(tensor, f"is ragged, so it is flat or {wanted}, but {_layout_of(view)}")


def refuse_overlaps(views: Mapping[Tensor, View], sizes: Mapping[Tensor, int], outputs: list[Tensor]) -> None:
    """Arrays with gaps, such as slices of one QKV buffer, may interleave; then only a common start is refused."""

    def is_solid(tensor: Tensor) -> bool:
        view = views[tensor]
        return not tensor.ragged_offset and prod(view.shape) >= span(view.shape, view.strides)

    for output in (tensor for tensor in outputs if sizes.get(tensor)):
        for other in (tensor for tensor in views if tensor is not output and sizes[tensor]):
            distance = views[other].address - views[output].address
            if distance == 0 or (-sizes[other] < distance < sizes[output] and is_solid(output) and is_solid(other)):
                raise unfit(output, f"would be written over {label(other)}", "Give each output memory of its own.")


def steering_inputs(graph: Graph) -> set[Tensor]:
    """The inputs whose values decide which memory is touched: offsets, lengths and indices, or their sources."""
    found = {tensor.ragged_offset for tensor in graph.tensors if tensor.ragged_offset}
    found.update(tensor for node in graph.nodes for _, tensor in connected(node, *INDEX_ROLES))
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs.values()):
            found.update(node.inputs.values())
    return set(with_offsets(found)).intersection(graph.inputs)


def room_for(tensor: Tensor, size: int) -> int:
    """The bytes to allocate for a buffer of `size`.

    A correct kernel stays within a ragged tensor's tokens, so a caller's array needs no more. Our own buffers share
    one block, and a tile of spare rows keeps a faulty kernel from spoiling the next tensor in it.
    """
    if tensor.ragged_offset is None:
        return size
    return size + min(_SPARE_TOKENS * byte_size(type_of(tensor), tensor.stride[2]), _MOST_SPARE_BYTES)
