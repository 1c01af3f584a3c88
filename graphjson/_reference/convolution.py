"""Convolutions, as matrix products, and pooling."""

import math
from collections.abc import Iterator
from itertools import product as combinations
from typing import Any

import numpy as np

from graphjson._arrays.loops import blocks, tracked
from graphjson._arrays.rounding import Array, all_finite
from graphjson._ir import Dims, Node
from graphjson._ops.common import DX
from graphjson._ops.convolution import INDEX, ConvDgrad, ConvFprop, Convolution, ConvWgrad, Resample
from graphjson._reference.kernels import ROWS, RefusedForm, Values, kernel, product

#: The windows of this many pixels stay in the cache, and are enough for BLAS to run at full speed.
_PIXELS_AT_ONCE = 256
_GEOMETRY = "pre_padding post_padding stride dilation math_mode"


def _taps(op: Convolution, node: Node) -> Iterator[tuple[Any, Any, Any]]:
    """Yields, for each tap of the filter, its indices into the image, the filter and the result."""
    image, weight, result = (node[port].dim[2:] for port in op.operands)
    per_axis: list[list[tuple[slice, int, slice]]] = [[] for _ in image]
    for axis, (step, gap, before) in enumerate(zip(op.stride, op.dilation, op.pre_padding, strict=True)):
        for tap in range(weight[axis]):
            shift = tap * gap - before
            first, last = max(0, -(shift // step)), min(result[axis] - 1, (image[axis] - 1 - shift) // step)
            if first <= last:
                place = weight[axis] - 1 - tap if op.math_mode == "CONVOLUTION" else tap
                met = slice(first * step + shift, last * step + shift + 1, step)
                per_axis[axis].append((met, place, slice(first, last + 1)))
    for chosen in tracked(list(combinations(*per_axis)), node.tag, "tap"):
        image_slices, places, result_slices = zip(*chosen, strict=True)
        yield (..., *image_slices), (..., *places), (..., *result_slices)


def _by_group(array: Array, groups: int) -> Array:
    """Reshapes [N, C, spatial...] to [N, groups, C / groups, positions]."""
    return array.reshape(len(array), groups, array.shape[1] // groups, -1)


def _groups(op: Convolution, node: Node) -> int:
    image, weight, _ = op.operands
    return node[image].dim[1] // node[weight].dim[1]


def _windows(padded: Array, window: Dims, stride: Dims) -> Array:
    """Returns a view as [N, C, positions..., window...]."""
    every = np.lib.stride_tricks.sliding_window_view(padded, window, tuple(range(2, padded.ndim)))
    return np.asarray(every[:, :, *(slice(None, None, step) for step in stride)])


@kernel(ConvFprop, implements=f"X W Y {_GEOMETRY}")
def forward(op: ConvFprop, node: Node, x: Values) -> Values:
    """One product for all taps is the fastest, but it stores the padding, and multiplies it by the weights."""
    image, weight, spatial = x["X"], x["W"], range(2, x["X"].ndim)
    padding = [(0, 0), (0, 0), *zip(op.pre_padding, op.post_padding, strict=True)]
    padded_size = math.prod(extent + sum(ends) for extent, ends in zip(image.shape, padding, strict=True))
    if ROWS in x or padded_size > 4 * image.size or not all_finite(weight):
        return by_taps(op, node, x)
    spans = tuple(gap * (taps - 1) + 1 for gap, taps in zip(op.dilation, weight.shape[2:], strict=True))
    gaps: Any = (slice(None, None, -gap if op.math_mode == "CONVOLUTION" else gap) for gap in op.dilation)
    windows: Any = _windows(np.pad(np.ascontiguousarray(image), padding), spans, op.stride)[..., *gaps]
    windows = np.moveaxis(windows, (0, *spatial), range(1 - image.ndim, 0))  # [C, taps..., N, positions...]
    filters = weight.reshape(_groups(op, node), -1, weight[0].size)
    total = np.empty((len(weight), len(image), *node["Y"].dim[2:]), np.result_type(image, weight))
    for pixels in blocks(total.shape[1:], _PIXELS_AT_ONCE):
        columns = windows[..., *pixels].reshape(len(filters), filters.shape[2], -1)
        total[:, *pixels] = product(filters, columns).reshape(total[:, *pixels].shape)
    return {"Y": total.swapaxes(0, 1)}


@kernel(ConvDgrad, implements=f"DY W DX {_GEOMETRY}")
def by_taps(op: Convolution, node: Node, x: Values) -> Values:
    """Computes CONV_FPROP or CONV_DGRAD with a product for each tap, in all channels of the pixels that are needed."""
    (port,), source = node.outputs, x[op.inputs.required[0]].swapaxes(0, 1)
    _, channels, *sides = node[port].dim
    total = np.zeros((channels, source.shape[1], *sides), np.result_type(source, x["W"]))
    wanted = np.broadcast_to(x[ROWS][port].any(1), total.shape[1:]) if ROWS in x else None
    for image, tap, result in _taps(op, node):
        filters = np.ascontiguousarray(x["W"][tap]).reshape(_groups(op, node), -1, x["W"].shape[1])
        read, written, filters = (result, image, filters.mT) if port == DX else (image, result, filters)
        chosen = ... if wanted is None else (slice(None), *np.nonzero(wanted[written]))
        pixels = source[read][chosen]
        term = product(filters, pixels.reshape(len(filters), filters.shape[2], -1))
        total[written][chosen] += term.reshape(channels, *pixels.shape[1:])
    return {port: total.swapaxes(0, 1)}


@kernel(ConvWgrad, implements=f"DY X DW {_GEOMETRY}")
def filter_gradient(op: ConvWgrad, node: Node, x: Values) -> Values:
    total, groups = np.zeros(node["DW"].dim, np.result_type(x["DY"], x["X"])), _groups(op, node)
    for image, tap, result in _taps(op, node):
        for gradient, sample in zip(_by_group(x["DY"][result], groups), _by_group(x["X"][image], groups), strict=True):
            total[tap] += product(gradient, sample.mT).reshape(total.shape[:2])
    return {"DW": total}


_INTERPOLATION = RefusedForm(
    "resample_mode", "BILINEAR or NEAREST, whose denominators the document does not hold", lambda op, _: op.interpolates
)
_INDEX = RefusedForm(
    INDEX, "an Index output, whose encoding cuDNN does not specify", lambda _, node: INDEX in node, only_if_read=True
)


@kernel(
    Resample,
    implements="X Y Index generate_index resample_mode padding_mode window stride pre_padding post_padding",
    refuses=[_INTERPOLATION, _INDEX],
)
def pool(op: Resample, node: Node, x: Values) -> Values:
    source = x["X"].astype(float, copy=False)
    within = tuple(range(2 - source.ndim, 0))

    def windows(array: Array, padding_mode: str) -> Array:
        widths = [(0, 0), (0, 0), *zip(op.pre_padding, op.post_padding, strict=True)]
        if padding_mode == "EDGE_VAL_PAD":
            padded = np.pad(array, widths, "edge")
        else:
            padded = np.pad(array, widths, constant_values=0 if padding_mode == "ZERO_PAD" else -math.inf)
        return _windows(padded, op.window, op.stride)

    if op.resample_mode == "MAXPOOL":
        return {"Y": windows(source, op.padding_mode or "NEG_INF_PAD").max(within)}
    if op.resample_mode == "AVGPOOL_INCLUDE_PADDING":
        return {"Y": windows(source, op.padding_mode or "ZERO_PAD").mean(within)}
    counts = windows(np.ones_like(source[:1, :1]), "ZERO_PAD").sum(within)
    return {"Y": windows(source, "ZERO_PAD").sum(within) / counts}
