"""Converts from host form to the bytes of a device buffer, and back."""

from math import prod

import numpy as np

from graphjson._arrays.capacity import require_span
from graphjson._arrays.ragged import packing, strided
from graphjson._arrays.rounding import Array, Arrays, compact, numpy_type, unsupported_type
from graphjson._ir import Dims, Graph, Tensor, type_of
from graphjson._ir.dtypes import BITS, byte_size
from graphjson._ir.strides import overlaps, row_major, same_layout, span
from graphjson._ops.block_scale import block_counts

#: NaN in every floating type that has one.
POISON = 0xFF
_TILE = (128, 4)
#: [matrix, tile row, row // 32, row % 32, tile column, column] to the order in memory. It is its own inverse.
_TILE_ORDER = (0, 1, 4, 3, 2, 5)


def obstacle(graph: Graph, tensor: Tensor) -> str | None:
    """Returns why the layout of a tensor's bytes is not known, if it is not."""
    if reason := unsupported_type(type_of(tensor)):
        return reason
    if tensor.reordering_type == "NONE":
        return None
    if tensor.reordering_type != "F8_128x4":
        return f"the {tensor.reordering_type} reordering is cuDNN's own, and not documented"
    if len(tensor.dim) < 2 or tensor.ragged_offset or max(_block(graph, tensor)[:-2], default=1) > 1:
        return "F8_128x4 tiles are known only for a dense scale whose blocks lie along one of its last two axes"
    return None


def memory_size(graph: Graph, tensor: Tensor, arrays: Arrays) -> int:
    """Returns the size of a tensor's buffer in bytes. A ragged tensor needs itself or its offsets in `arrays`."""
    if tensor.ragged_offset:
        elements = arrays[tensor].size if tensor in arrays else packing(tensor, arrays).size
    elif tensor.reordering_type == "F8_128x4":
        elements = prod(_padded_dim(graph, tensor))
    else:
        elements = span(tensor.dim, tensor.stride)
    return byte_size(type_of(tensor), elements)


def to_memory(graph: Graph, tensor: Tensor, array: Array, *, poison: bool = False) -> Array:
    """Returns the bytes of a tensor's buffer. Gaps between its rows are zero, or NaN with `poison`."""
    if tensor.ragged_offset:
        elements = array.ravel()
    elif tensor.reordering_type == "F8_128x4":
        # Tensor cores multiply by a tile's padding too, so it is never poisoned.
        padded = np.zeros(_padded_dim(graph, tensor), array.dtype)
        _untiled_view(graph, tensor, padded)[...] = array
        rows, columns = padded.shape[-2:]
        elements = padded.reshape(-1, rows // 128, 4, 32, columns // 4, 4).transpose(_TILE_ORDER).ravel()
    else:
        require_span(tensor, array, tensor.stride)
        elements = lay_out(array, tensor.stride, POISON if poison else 0)
    raw, bits = elements.view(np.uint8), BITS[type_of(tensor)]
    if bits >= 8:
        return raw
    return np.packbits(np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")


def from_memory(graph: Graph, tensor: Tensor, memory: Array) -> Array:
    """Converts the bytes of a tensor's buffer to host form."""
    bits = BITS[type_of(tensor)]
    elements = (unpack(memory, bits) if bits < 8 else memory).view(numpy_type(type_of(tensor)))
    if tensor.ragged_offset:
        return elements
    if tensor.reordering_type == "F8_128x4":
        *_, rows, columns = dim = _padded_dim(graph, tensor)
        padded = elements[: prod(dim)].reshape(-1, rows // 128, columns // 4, 32, 4, 4).transpose(_TILE_ORDER)
        return _untiled_view(graph, tensor, padded.reshape(dim))
    return np.ascontiguousarray(strided(elements, tensor.dim, tensor.stride))


def unpack(memory: Array, bits: int) -> Array:
    """Gives each value of fewer than 8 bits a byte. The first value is in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.ravel((memory[:, None] >> shifts) & ((1 << bits) - 1))


def lay_out(array: Array, stride: Dims, gap_byte: int = 0) -> Array:
    """Returns a flat buffer that holds the array at these strides."""
    if same_layout(array.shape, stride, row_major(array.shape)):
        return array.ravel()
    buffer = np.full(span(array.shape, stride) * array.itemsize, gap_byte, np.uint8).view(array.dtype)
    distinct = compact(strided(buffer, array.shape, stride))
    distinct[...] = array[tuple(map(slice, distinct.shape))]
    return buffer


def survives(tensor: Tensor, array: Array, stride: Dims) -> bool:
    """Returns whether the elements that share an address at these strides are equal."""
    raw = array.view(f"u{array.itemsize}")
    require_span(tensor, array, stride)
    stored = strided(lay_out(raw, stride), raw.shape, stride)
    return bool((compact(stored) == compact(raw)).all())


def as_held(tensor: Tensor, array: Array) -> Array:
    """Returns a tensor's values as its memory would hold them: elements that share an address become equal."""
    if tensor.ragged_offset:
        return array
    array = np.broadcast_to(array, tensor.dim)
    if tensor.reordering_type != "NONE" or overlaps(tensor.dim, tensor.stride) is False:
        return array
    require_span(tensor, array, tensor.stride)
    return strided(lay_out(array, tensor.stride), tensor.dim, tensor.stride)


def _block(graph: Graph, scale: Tensor) -> Dims:
    """Returns the block that one entry of a scale covers. A tiled tensor's strides do not say; its node does."""
    blocks = (
        block for node in graph.nodes for port, block in node.op.scale_blocks(node).items() if node[port] is scale
    )
    return next(blocks, (1, 1))


def _is_transposed(graph: Graph, scale: Tensor) -> bool:
    """The columns of a tile count blocks, so a scale whose blocks lie along its rows is tiled transposed."""
    rows, columns = _block(graph, scale)[-2:]
    return rows > columns


def _padded_dim(graph: Graph, scale: Tensor) -> Dims:
    matrix = scale.dim[:-3:-1] if _is_transposed(graph, scale) else scale.dim[-2:]
    return (*scale.dim[:-2], *(count * size for count, size in zip(block_counts(matrix, _TILE), _TILE, strict=True)))


def _untiled_view(graph: Graph, scale: Tensor, padded: Array) -> Array:
    upright = padded.swapaxes(-1, -2) if _is_transposed(graph, scale) else padded
    return upright[..., : scale.dim[-2], : scale.dim[-1]]
