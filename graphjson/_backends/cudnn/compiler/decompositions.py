"""Writes the kinds that cuDNN has no engine for, or that its Python API cannot build, with simpler ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import inf, prod
from typing import Any

from graphjson._backends.cudnn.codegen.limits import exact_type
from graphjson._backends.cudnn.compiler.emitter import Emitter
from graphjson._ir import Node, Op, Tensor, element_count, type_of
from graphjson._ir.coverage import first_unhandled, handled
from graphjson._ops import batchnorm
from graphjson._ops.convolution import INDEX, PaddingMode, Resample
from graphjson._ops.layout import Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8
from graphjson._ops.pointwise import PointwiseMode
from graphjson._ops.rope import Rope, RopeBackward, Rotation

#: Pooling takes a few nodes for each position along a window.
_MOST_TAPS = 1024


def _normalized(emit: Emitter, node: Node) -> Tensor:
    return emit.apply("MUL", emit.apply("SUB", node["X"], node["MEAN"]), node["INV_VARIANCE"])


def _unrounded(emit: Emitter, output: Tensor) -> Tensor:
    """Returns a temporary for an output that others are computed from, so that they do not inherit its rounding."""
    return replace(emit.temporary(), dim=output.dim, stride=output.stride)


def _batchnorm_inference(emit: Emitter, _: Op, node: Node) -> None:
    emit.apply("ADD", emit.apply("MUL", _normalized(emit, node), node["SCALE"]), node["BIAS"], into=node["Y"])


def _genstats(emit: Emitter, _: Op, node: Node) -> None:
    emit.fold("ADD", node["X"], node["SUM"])
    emit.fold("ADD", emit.apply("MUL", node["X"], node["X"]), node["SQ_SUM"])


def _batchnorm_finalize(emit: Emitter, _: Op, node: Node) -> None:
    emit.precision = "DOUBLE"  # the variance is a difference of nearly equal numbers
    apply, count = emit.apply, node["ACCUM_COUNT"]
    mean = apply("DIV", node["SUM"], count)
    variance = apply("SUB", apply("DIV", node["SQ_SUM"], count), apply("MUL", mean, mean))
    inverse = apply("RSQRT", apply("ADD", variance, node["EPSILON"]))
    scale = apply("MUL", node["SCALE"], inverse)
    apply("SUB", node["BIAS"], apply("MUL", mean, scale), into=node["EQ_BIAS"])
    for port, value in {"EQ_SCALE": scale, "MEAN": mean, "INV_VARIANCE": inverse}.items():
        apply("IDENTITY", value, into=node[port])
    if batchnorm.MOMENTUM in node:
        unbiased = apply("DIV", apply("MUL", variance, count), apply("SUB", count, 1))
        for name, batch in {"RUNNING_MEAN": mean, "RUNNING_VAR": unbiased}.items():
            old = apply("MUL", node[f"PREV_{name}"], apply("SUB", 1, node["MOMENTUM"]))
            apply("ADD", old, apply("MUL", batch, node["MOMENTUM"]), into=node[f"NEXT_{name}"])


def _batchnorm_weight_backward(emit: Emitter, _: Op, node: Node) -> None:
    apply, count = emit.apply, element_count(node["X"]) // element_count(node["SCALE"])
    dbias = emit.fold("ADD", node["DY"], _unrounded(emit, node["DBIAS"]))
    dscale = emit.fold("ADD", apply("MUL", node["DY"], _normalized(emit, node)), _unrounded(emit, node["DSCALE"]))
    of_dy = apply("MUL", node["SCALE"], node["INV_VARIANCE"])
    per_element = apply("DIV", of_dy, -count)
    of_x = apply("MUL", apply("MUL", per_element, dscale), node["INV_VARIANCE"])
    apply("SUB", apply("MUL", per_element, dbias), apply("MUL", of_x, node["MEAN"]), into=node["EQ_BIAS"])
    for port, value in {"DBIAS": dbias, "DSCALE": dscale, "EQ_SCALE_DY": of_dy, "EQ_SCALE_X": of_x}.items():
        apply("IDENTITY", value, into=node[port])


def _matmul_fp8(emit: Emitter, _: Op, node: Node) -> None:
    operands = {port: tensor for port, tensor in node.inputs.items() if port in Matmul.inputs.names}
    product = emit.add(Matmul(compute_data_type=emit.precision), operands)
    descaled = emit.apply("MUL", emit.apply("MUL", product, node["Descale_A"]), node["Descale_B"])
    emit.apply("MUL", descaled, node["Scale_C"], into=node["C"])
    emit.fold("AMAX", descaled, node["Amax_C"])


def _rope(emit: Emitter, op: Rotation, node: Node) -> None:
    source, result, apply = node[op.inputs.required[0]], node[op.outputs.required[0]], emit.apply
    _, _, length, width = source.dim
    half = (op.rope_dim or width) // 2
    start = width - 2 * half
    angles = emit.take(node["FREQS"], {0: range(length), 3: range(half)})
    angles = emit.add(Transpose(permutation=(1, 2, 0, 3)), {"X": angles}, emit.temporary(angles.data_type))
    cos, sin = apply("COS", angles), apply("SIN", angles)
    low, high = (emit.take(source, {3: range(first, first + half)}) for first in (start, start + half))
    modes: tuple[PointwiseMode, ...] = ("SUB", "ADD") if op.direction > 0 else ("ADD", "SUB")
    pieces = [emit.take(source, {3: range(start)})] if start else []
    for mode, own, other in zip(modes, (low, high), (high, low), strict=True):
        pieces.append(apply(mode, apply("MUL", own, cos), apply("MUL", other, sin)))
    emit.join([apply("MUL", piece, op.output_scale) for piece in pieces], 3, into=result)


def _pool(emit: Emitter, op: Resample, node: Node) -> None:
    source, result = node["X"], node["Y"]
    emit.precision = "FLOAT" if exact_type(type_of(source)) == "FLOAT" else "DOUBLE"
    if op.resample_mode == "MAXPOOL":
        emit.apply("IDENTITY", _windows(emit, op, source, op.padding_mode or "NEG_INF_PAD"), into=result)
    elif op.resample_mode == "AVGPOOL_INCLUDE_PADDING":
        emit.apply("DIV", _windows(emit, op, source, op.padding_mode or "ZERO_PAD"), prod(op.window), into=result)
    else:
        ones = _filled(emit, emit.take(source, {0: range(1), 1: range(1)}), 1)
        emit.apply("DIV", *(_windows(emit, op, tensor, "ZERO_PAD") for tensor in (source, ones)), into=result)


def _windows(emit: Emitter, op: Resample, source: Tensor, padding: PaddingMode) -> Tensor:
    """Returns the sum or the maximum of each window, taken along one axis after another."""
    apply = emit.apply

    def combine(a: Tensor, b: Tensor) -> Tensor:
        if op.resample_mode != "MAXPOOL":
            return apply("ADD", a, b)
        wins = apply("LOGICAL_OR", apply("CMP_GT", a, b), apply("CMP_NEQ", a, a))  # MAX would drop a NaN
        return apply("BINARY_SELECT", a, b, wins)

    def margin(axis: int, index: int, size: int) -> list[Tensor]:
        edge = emit.take(source, {axis: range(index, index + 1)})
        return size * [edge if padding == "EDGE_VAL_PAD" else _filled(emit, edge, 0 if padding == "ZERO_PAD" else -inf)]

    geometry = zip(op.window, op.stride, op.pre_padding, op.post_padding, strict=True)
    for axis, (window, step, before, after) in enumerate(geometry, 2):
        if before or after:
            source = emit.join([*margin(axis, 0, before), source, *margin(axis, source.dim[axis] - 1, after)], axis)
        starts = source.dim[axis] - window + 1
        source = reduce(combine, [emit.take(source, {axis: range(tap, tap + starts, step)}) for tap in range(window)])
    return source


def _filled(emit: Emitter, like: Tensor, value: float) -> Tensor:
    return emit.apply("BINARY_SELECT", like, value, 0)


_TYPE = "compute_data_type"
_RUNNING = "MOMENTUM PREV_RUNNING_MEAN PREV_RUNNING_VAR NEXT_RUNNING_MEAN NEXT_RUNNING_VAR"
_TABLE: list[tuple[type[Op], Callable[[Emitter, Any, Node], None], str]] = [
    (batchnorm.BatchNormInference, _batchnorm_inference, f"X MEAN INV_VARIANCE SCALE BIAS Y {_TYPE}"),
    (batchnorm.GenStats, _genstats, f"X SUM SQ_SUM {_TYPE}"),
    (
        batchnorm.BatchNormFinalize,
        _batchnorm_finalize,
        f"SUM SQ_SUM SCALE BIAS EPSILON ACCUM_COUNT EQ_SCALE EQ_BIAS MEAN INV_VARIANCE {_RUNNING} {_TYPE}",
    ),
    (
        batchnorm.BatchNormWeightBackward,
        _batchnorm_weight_backward,
        f"DY X SCALE MEAN INV_VARIANCE DSCALE DBIAS EQ_SCALE_DY EQ_SCALE_X EQ_BIAS {_TYPE}",
    ),
    (MatmulFp8, _matmul_fp8, f"A B C Descale_A Descale_B Scale_C Amax_C M_override N_override K_override {_TYPE}"),
    (Resample, _pool, "X Y resample_mode padding_mode generate_index window stride pre_padding post_padding"),
    (Rope, _rope, f"INPUT FREQS OUTPUT output_scale rope_dim {_TYPE}"),
    (RopeBackward, _rope, f"DY FREQS DX output_scale rope_dim {_TYPE}"),
]
DECOMPOSITIONS = {kind: decomposition for kind, decomposition, _ in _TABLE}
_IMPLEMENTED = {kind: handled(kind, names) for kind, _, names in _TABLE}


def why_not_decomposed(node: Node) -> str | None:
    """Says why a node of one of these kinds must stay as it is, or returns None if it can be decomposed."""
    if isinstance(op := node.op, Resample):
        if INDEX in node:
            return "generated kernels cannot give an Index, whose encoding cuDNN does not specify"
        if op.interpolates or max(*op.window, *op.pre_padding, *op.post_padding) > _MOST_TAPS:
            return f"generated kernels only pool, with windows and padding up to {_MOST_TAPS}"
    name = first_unhandled(node, _IMPLEMENTED[type(op)])
    return name and f"its decomposition does not implement {name}"
