"""Quantization with one scale for each block of elements."""

import numpy as np

from graphjson._arrays.rounding import Array, limits, store, widen
from graphjson._ir import DataType, Dims, Node, type_of
from graphjson._ops.block_scale import BlockScaleDequantize, BlockScaleQuantize
from graphjson._reference.kernels import Values, kernel


def per_element(scales: Array, block: Dims, shape: Dims) -> Array:
    """Returns each element's scale. The last block of an axis may be short, and the scales may be padded."""
    return scales[np.ix_(*(np.arange(extent) // size for extent, size in zip(shape, block, strict=True)))]


def _rounded_up(positive: Array, data_type: DataType) -> Array:
    nearest = store(positive, data_type)
    is_short = widen(nearest) < np.minimum(positive, limits(data_type)[1])
    # Positive numbers are in the order of their bits.
    return widen((nearest.view(f"u{nearest.itemsize}") + is_short).view(nearest.dtype))


@kernel(BlockScaleQuantize, implements="X Y scale block_size axis")
def quantize(op: BlockScaleQuantize, node: Node, x: Values) -> Values:
    source, block = x["X"], op.block(node)
    axis = int(np.argmax(block))
    largest = np.maximum.reduceat(np.abs(source), range(0, source.shape[axis], block[axis]), axis)
    scales = _rounded_up(largest / limits(type_of(node["Y"]))[1], type_of(node["scale"]))
    divisor = per_element(scales, block, source.shape)
    padding = [(0, declared - used) for declared, used in zip(node["scale"].dim, scales.shape, strict=True)]
    return {"Y": np.where(divisor == 0, 0, source / divisor), "scale": np.pad(scales, padding)}


@kernel(BlockScaleDequantize, implements="X Y scale block_size", ignores="is_negative_scale")
def dequantize(op: BlockScaleDequantize, node: Node, x: Values) -> Values:
    return {"Y": x["X"] * per_element(x["scale"], op.block(node), x["X"].shape)}
