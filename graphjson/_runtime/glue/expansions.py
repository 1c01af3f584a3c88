"""Node kinds that cuDNN has no engine for, or that its Python API cannot build, written with simpler ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphjson._ops import batchnorm
from graphjson._ops.base import Node, Op
from graphjson._ops.layout import Concatenate, Slice, Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8
from graphjson._ops.pointwise import PointwiseMode
from graphjson._ops.rope import Rope, RopeBackward, Rotation
from graphjson._runtime.glue.editor import Editor
from graphjson._tensor import Tensor, element_count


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


def _columns(edit: Editor, tensor: Tensor, start: int, limit: int, *, outer: int) -> Tensor:
    """tensor[:outer, :, :, start:limit]."""
    slices = ((0, outer), (0, tensor.dim[1]), (0, tensor.dim[2]), (start, limit))
    return edit.add(Slice(slices=slices), {"X": tensor}, edit.temporary(tensor.data_type))


def _rope(edit: Editor, op: Rotation, node: Node) -> None:
    source, result, apply = node[op.inputs.required[0]], node[op.outputs.required[0]], edit.apply
    batch, _, length, width = source.dim
    half = (op.rope_dim or width) // 2
    start = width - 2 * half
    angles = _columns(edit, node["FREQS"], 0, half, outer=length)
    angles = edit.add(Transpose(permutation=(1, 2, 0, 3)), {"X": angles}, edit.temporary(angles.data_type))
    cos, sin = apply("COS", angles), apply("SIN", angles)
    low, high = (_columns(edit, source, first, first + half, outer=batch) for first in (start, start + half))
    modes: tuple[PointwiseMode, ...] = ("SUB", "ADD") if isinstance(op, Rope) else ("ADD", "SUB")
    parts = [_columns(edit, source, 0, start, outer=batch)] if start else []
    for mode, own, other in zip(modes, (low, high), (high, low), strict=True):
        parts.append(apply(mode, apply("MUL", own, cos), apply("MUL", other, sin)))
    scaled = [apply("MUL", part, op.output_scale, into=edit.temporary(result.data_type)) for part in parts]
    edit.add(Concatenate(axis=3), {str(index): part for index, part in enumerate(scaled)}, result)


EXPANSIONS: dict[type[Op], Callable[[Editor, Any, Node], None]] = {
    batchnorm.BatchNormInference: _batchnorm_inference,
    batchnorm.GenStats: _genstats,
    batchnorm.BatchNormFinalize: _batchnorm_finalize,
    batchnorm.BatchNormWeightBackward: _batchnorm_weight_backward,
    MatmulFp8: _matmul_fp8,
    Rope: _rope,
    RopeBackward: _rope,
}
