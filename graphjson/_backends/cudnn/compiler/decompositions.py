"""Node kinds that cuDNN has no engine for, or that its Python API cannot build, written with simpler ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import inf, prod
from typing import Any

from graphjson._backends.cudnn.codegen.support import exact_type
from graphjson._backends.cudnn.compiler.emitter import Editor
from graphjson._ir import Node, Op, Tensor, element_count, type_of
from graphjson._ops import batchnorm
from graphjson._ops.convolution import PaddingMode, Resample
from graphjson._ops.layout import Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8
from graphjson._ops.pointwise import PointwiseMode
from graphjson._ops.rope import Rope, RopeBackward, Rotation

#: Pooling takes a few nodes for each position along a window.
_MOST_TAPS = 1024


def _normalized(edit: Editor, node: Node) -> Tensor:
    return edit.apply("MUL", edit.apply("SUB", node["X"], node["MEAN"]), node["INV_VARIANCE"])


def _unrounded(edit: Editor, output: Tensor) -> Tensor:
    """A temporary for an output that others are computed from, so that they do not inherit its rounding."""
    return replace(edit.temporary(), dim=output.dim, stride=output.stride)


def _batchnorm_inference(edit: Editor, _: Op, node: Node) -> None:
    edit.apply("ADD", edit.apply("MUL", _normalized(edit, node), node["SCALE"]), node["BIAS"], into=node["Y"])


def _genstats(edit: Editor, _: Op, node: Node) -> None:
    edit.fold("ADD", node["X"], node["SUM"])
    edit.fold("ADD", edit.apply("MUL", node["X"], node["X"]), node["SQ_SUM"])


def _batchnorm_finalize(edit: Editor, _: Op, node: Node) -> None:
    edit.precision = "DOUBLE"  # the variance is a difference of nearly equal numbers
    apply, count = edit.apply, node["ACCUM_COUNT"]
    mean = apply("DIV", node["SUM"], count)
    variance = apply("SUB", apply("DIV", node["SQ_SUM"], count), apply("MUL", mean, mean))
    inverse = apply("RSQRT", apply("ADD", variance, node["EPSILON"]))
    scale = apply("MUL", node["SCALE"], inverse)
    apply("SUB", node["BIAS"], apply("MUL", mean, scale), into=node["EQ_BIAS"])
    for port, value in {"EQ_SCALE": scale, "MEAN": mean, "INV_VARIANCE": inverse}.items():
        apply("IDENTITY", value, into=node[port])
    if "MOMENTUM" in node:
        unbiased = apply("DIV", apply("MUL", variance, count), apply("SUB", count, 1))
        for name, batch in {"RUNNING_MEAN": mean, "RUNNING_VAR": unbiased}.items():
            old = apply("MUL", node[f"PREV_{name}"], apply("SUB", 1, node["MOMENTUM"]))
            apply("ADD", old, apply("MUL", batch, node["MOMENTUM"]), into=node[f"NEXT_{name}"])


def _batchnorm_weight_backward(edit: Editor, _: Op, node: Node) -> None:
    apply, count = edit.apply, element_count(node["X"]) // element_count(node["SCALE"])
    dbias = edit.fold("ADD", node["DY"], _unrounded(edit, node["DBIAS"]))
    dscale = edit.fold("ADD", apply("MUL", node["DY"], _normalized(edit, node)), _unrounded(edit, node["DSCALE"]))
    of_dy = apply("MUL", node["SCALE"], node["INV_VARIANCE"])
    per_element = apply("DIV", of_dy, -count)
    of_x = apply("MUL", apply("MUL", per_element, dscale), node["INV_VARIANCE"])
    apply("SUB", apply("MUL", per_element, dbias), apply("MUL", of_x, node["MEAN"]), into=node["EQ_BIAS"])
    for port, value in {"DBIAS": dbias, "DSCALE": dscale, "EQ_SCALE_DY": of_dy, "EQ_SCALE_X": of_x}.items():
        apply("IDENTITY", value, into=node[port])


def _matmul_fp8(edit: Editor, _: Op, node: Node) -> None:
    operands = {port: tensor for port, tensor in node.inputs.items() if port in Matmul.inputs.names}
    product = edit.add(Matmul(compute_data_type=edit.precision), operands)
    descaled = edit.apply("MUL", edit.apply("MUL", product, node["Descale_A"]), node["Descale_B"])
    edit.apply("MUL", descaled, node["Scale_C"], into=node["C"])
    edit.fold("AMAX", descaled, node["Amax_C"])


def _rope(edit: Editor, op: Rotation, node: Node) -> None:
    source, result, apply = node[op.inputs.required[0]], node[op.outputs.required[0]], edit.apply
    _, _, length, width = source.dim
    half = (op.rope_dim or width) // 2
    start = width - 2 * half
    angles = edit.take(node["FREQS"], {0: range(length), 3: range(half)})
    angles = edit.add(Transpose(permutation=(1, 2, 0, 3)), {"X": angles}, edit.temporary(angles.data_type))
    cos, sin = apply("COS", angles), apply("SIN", angles)
    low, high = (edit.take(source, {3: range(first, first + half)}) for first in (start, start + half))
    modes: tuple[PointwiseMode, ...] = ("SUB", "ADD") if isinstance(op, Rope) else ("ADD", "SUB")
    parts = [edit.take(source, {3: range(start)})] if start else []
    for mode, own, other in zip(modes, (low, high), (high, low), strict=True):
        parts.append(apply(mode, apply("MUL", own, cos), apply("MUL", other, sin)))
    edit.join([apply("MUL", part, op.output_scale) for part in parts], 3, into=result)


def _pool(edit: Editor, op: Resample, node: Node) -> None:
    if op.interpolates or "Index" in node or max(*op.window, *op.pre_padding, *op.post_padding) > _MOST_TAPS:
        edit.keep(node)
        return
    source, result = node["X"], node["Y"]
    edit.precision = "FLOAT" if exact_type(type_of(source)) == "FLOAT" else "DOUBLE"
    if op.resample_mode == "MAXPOOL":
        edit.apply("IDENTITY", _windows(edit, op, source, op.padding_mode or "NEG_INF_PAD"), into=result)
    elif op.resample_mode == "AVGPOOL_INCLUDE_PADDING":
        edit.apply("DIV", _windows(edit, op, source, op.padding_mode or "ZERO_PAD"), prod(op.window), into=result)
    else:
        ones = _filled(edit, edit.take(source, {0: range(1), 1: range(1)}), 1)
        edit.apply("DIV", *(_windows(edit, op, tensor, "ZERO_PAD") for tensor in (source, ones)), into=result)


def _windows(edit: Editor, op: Resample, source: Tensor, padding: PaddingMode) -> Tensor:
    """The sum or the maximum of each window, taken along one axis after another."""
    apply = edit.apply

    def combine(a: Tensor, b: Tensor) -> Tensor:
        if op.resample_mode != "MAXPOOL":
            return apply("ADD", a, b)
        wins = apply("LOGICAL_OR", apply("CMP_GT", a, b), apply("CMP_NEQ", a, a))  # MAX would drop a NaN
        return apply("BINARY_SELECT", a, b, wins)

    def margin(axis: int, index: int, size: int) -> list[Tensor]:
        edge = edit.take(source, {axis: range(index, index + 1)})
        return size * [edge if padding == "EDGE_VAL_PAD" else _filled(edit, edge, 0 if padding == "ZERO_PAD" else -inf)]

    geometry = zip(op.window, op.stride, op.pre_padding, op.post_padding, strict=True)
    for axis, (window, step, before, after) in enumerate(geometry, 2):
        if before or after:
            source = edit.join([*margin(axis, 0, before), source, *margin(axis, source.dim[axis] - 1, after)], axis)
        starts = source.dim[axis] - window + 1
        source = reduce(combine, [edit.take(source, {axis: range(tap, tap + starts, step)}) for tap in range(window)])
    return source


def _filled(edit: Editor, like: Tensor, value: float) -> Tensor:
    return edit.apply("BINARY_SELECT", like, value, 0)


EXPANSIONS: dict[type[Op], Callable[[Editor, Any, Node], None]] = {
    batchnorm.BatchNormInference: _batchnorm_inference,
    batchnorm.GenStats: _genstats,
    batchnorm.BatchNormFinalize: _batchnorm_finalize,
    batchnorm.BatchNormWeightBackward: _batchnorm_weight_backward,
    MatmulFp8: _matmul_fp8,
    Resample: _pool,
    Rope: _rope,
    RopeBackward: _rope,
}
