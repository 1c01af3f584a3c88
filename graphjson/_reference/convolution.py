"""Convolutions, as one matrix product for each tap of the filter, and pooling."""

import math
from collections.abc import Iterator
from itertools import product as combinations
from typing import Any

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._arrays.tracking import tracked
from graphjson._ir import Node
from graphjson._ops.convolution import INDEX, ConvDgrad, ConvFprop, Convolution, ConvWgrad, Resample
from graphjson._reference.kernels import ROWS, Undetermined, Values, kernel, product

Index = tuple[Any, ...]
_GEOMETRY = "pre_padding post_padding stride dilation math_mode"


def _taps(op: Convolution, node: Node) -> Iterator[tuple[Index, Index, Index]]:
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


def _filters(tap: Array, groups: int) -> Array:
    """Reshapes [K, C / groups] to [groups, K / groups, C / groups]."""
    return tap.reshape(groups, -1, tap.shape[1])


def _start(op: Convolution, node: Node, x: Values) -> tuple[Array, int]:
    """Returns a zeroed accumulator, and the number of groups."""
    (result,), (image, weight, _) = node.outputs.values(), op.operands
    return np.zeros(result.dim, np.result_type(*(x[port] for port in node.inputs))), node[image].dim[1] // node[
        weight
    ].dim[1]


def _add(target: Array, term: Array) -> None:
    target += term.reshape(target.shape)


def _at_pixels(op: Convolution, node: Node, x: Values) -> Values:
    """Computes CONV_FPROP or CONV_DGRAD only at the pixels that are asked for, in all channels."""
    (total, groups), ((port, mask),) = _start(op, node, x), x[ROWS].items()
    wanted = np.broadcast_to(mask.any(1), total[:, 0].shape)
    source, target = np.moveaxis(x[op.inputs.required[0]], 1, -1), np.moveaxis(total, 1, -1)
    for image, tap, result in _taps(op, node):
        read, written = (result, image) if op.operands[0] == port else (image, result)
        filters = _filters(x["W"][tap], groups)
        chosen = np.nonzero(wanted[written])
        pixels = source[*read, :][chosen].reshape(-1, groups, source.shape[-1] // groups).swapaxes(0, 1)
        term = product(pixels, filters if op.operands[0] == port else filters.mT)
        target[*written, :][chosen] += term.swapaxes(0, 1).reshape(-1, target.shape[-1])
    return {port: total}


@kernel(ConvFprop, implements=f"X W Y {_GEOMETRY}")
def forward(op: ConvFprop, node: Node, x: Values) -> Values:
    if ROWS in x:
        return _at_pixels(op, node, x)
    total, groups = _start(op, node, x)
    for image, tap, result in _taps(op, node):
        _add(total[result], product(_filters(x["W"][tap], groups), _by_group(x["X"][image], groups)))
    return {"Y": total}


@kernel(ConvDgrad, implements=f"DY W DX {_GEOMETRY}")
def image_gradient(op: ConvDgrad, node: Node, x: Values) -> Values:
    if ROWS in x:
        return _at_pixels(op, node, x)
    total, groups = _start(op, node, x)
    for image, tap, result in _taps(op, node):
        _add(total[image], product(_filters(x["W"][tap], groups).mT, _by_group(x["DY"][result], groups)))
    return {"DX": total}


@kernel(ConvWgrad, implements=f"DY X DW {_GEOMETRY}")
def filter_gradient(op: ConvWgrad, node: Node, x: Values) -> Values:
    total, groups = _start(op, node, x)
    for image, tap, result in _taps(op, node):
        for gradient, sample in zip(_by_group(x["DY"][result], groups), _by_group(x["X"][image], groups), strict=True):
            _add(total[tap], product(gradient, sample.mT))
    return {"DW": total}


_INTERPOLATION = Undetermined(
    "resample_mode", "BILINEAR or NEAREST, whose denominators the document does not hold", lambda op, _: op.interpolates
)
_INDEX = Undetermined(
    INDEX, "an Index output, whose encoding cuDNN does not specify", lambda _, node: INDEX in node, only_if_read=True
)


@kernel(
    Resample,
    implements="X Y Index generate_index resample_mode padding_mode window stride pre_padding post_padding",
    refuses=[_INTERPOLATION, _INDEX],
)
def pool(op: Resample, node: Node, x: Values) -> Values:
    source = x["X"].astype(float, copy=False)
    spatial = tuple(range(2, source.ndim))
    within = tuple(range(-len(spatial), 0))

    def windows(array: Array, padding_mode: str) -> Array:
        widths = [(0, 0), (0, 0), *zip(op.pre_padding, op.post_padding, strict=True)]
        if padding_mode == "EDGE_VAL_PAD":
            padded = np.pad(array, widths, "edge")
        else:
            padded = np.pad(array, widths, constant_values=0 if padding_mode == "ZERO_PAD" else -math.inf)
        every = np.lib.stride_tricks.sliding_window_view(padded, op.window, spatial)
        return np.asarray(every[:, :, *(slice(None, None, step) for step in op.stride)])

    if op.resample_mode == "MAXPOOL":
        return {"Y": windows(source, op.padding_mode or "NEG_INF_PAD").max(within)}
    if op.resample_mode == "AVGPOOL_INCLUDE_PADDING":
        return {"Y": windows(source, op.padding_mode or "ZERO_PAD").mean(within)}
    counts = windows(np.ones_like(source[:1, :1]), "ZERO_PAD").sum(within)
    return {"Y": windows(source, "ZERO_PAD").sum(within) / counts}
