"""cuDNN multiplies tensors of rank 3 only, so other matmuls have their batch axes folded into one."""

from dataclasses import replace
from itertools import pairwise
from math import prod

from graphjson._backends.cudnn.compiler.subgraphs import Part
from graphjson._diagnostics import listing
from graphjson._ir import Tensor
from graphjson._ir.strides import span


def _batch_axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(extent, step) for extent, step in zip(tensor.dim[:-2], tensor.stride, strict=False) if extent > 1]


def is_foldable(tensor: Tensor) -> bool:
    """Whether one stride steps through all of the batch axes."""
    return all(outer == extent * step for (_, outer), (extent, step) in pairwise(_batch_axes(tensor)))


def fold_batches(part: Part) -> Part:
    """The part at rank 3, if it has a matmul of another rank and that moves no element. It takes over `part.graph`."""
    result = next((node["C"] for node in part.graph.nodes if node.tag == "MATMUL"), None)
    if result is None or len(result.dim) == 3:
        return part
    batch, tensors = result.dim[:-2], part.graph.tensors
    for tensor in tensors:
        is_whole_or_none = tensor.dim[:-2] in (batch, (1,) * len(batch)) and len(tensor.dim) == len(result.dim)
        if not (is_whole_or_none and (tensor.is_virtual or is_foldable(tensor))):
            return part
    for tensor in tensors:
        _, step = (_batch_axes(tensor) or [(1, max(span(tensor.dim, tensor.stride), *tensor.stride))])[-1]
        tensor.dim, tensor.stride = (prod(tensor.dim[:-2]), *tensor.dim[-2:]), (step, *tensor.stride[-2:])
    return replace(part, note=f"axes {listing(range(len(batch)))} folded into one" if batch else "axis 0 added")
