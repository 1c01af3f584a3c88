"""Decides which nodes a kernel can be generated for."""

from graphjson._ir import DataType, Node, Op, Tensor, element_count, operand
from graphjson._ir.coverage import first_unhandled, handled
from graphjson._ir.dtypes import INTEGERS
from graphjson._ir.graph import with_offsets
from graphjson._ir.strides import overlaps, span
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction

#: The type in prelude.cuh that holds one element.
ELEMENT_TYPES: dict[DataType, str] = {
    "DOUBLE": "double",
    "FLOAT": "float",
    "HALF": "Half",
    "BFLOAT16": "BFloat16",
    "FP8_E4M3": "Fp8E4M3",
    "FP8_E5M2": "Fp8E5M2",
    "INT64": "Index",
    "INT32": "int",
    "UINT32": "unsigned",
    "INT8": "Int8",
    "UINT8": "Byte",
    "BYTE_BOOLEAN": "Flag",
    "BOOLEAN": "Bit",
}
_DEEPEST_OFFSETS = 8
_PARAMETERS = "axis relu_lower_clip relu_upper_clip relu_lower_clip_slope swish_beta elu_alpha softplus_beta"

#: The kinds that have kernels, with the ports and attributes that those implement or that do not change the result.
GENERATED: dict[type[Op], frozenset[str]] = {
    Pointwise: handled(Pointwise, f"IN_0 IN_1 IN_2 OUT_0 compute_data_type mode {_PARAMETERS}"),
    Reduction: handled(Reduction, "X Y compute_data_type mode is_deterministic"),
    Concatenate: handled(Concatenate, "Y axis in_place_index"),
    Slice: handled(Slice, "X Y compute_data_type slices slice_strides"),
    Transpose: handled(Transpose, "X Y compute_data_type permutation"),
    Reshape: handled(Reshape, "X Y compute_data_type dim stride reshape_mode"),
}


def why_no_kernel(node: Node) -> str | None:
    """Says why no kernel can be generated for the node, or returns None if one can."""
    if (implemented := GENERATED.get(type(node.op))) is None:
        return f"no kernel is generated for {node.tag}"
    if name := first_unhandled(node, implemented):
        return f"generated kernels do not implement {name}"
    for port, tensor in (*node.inputs.items(), *node.outputs.items()):
        if tensor.data_type not in ELEMENT_TYPES:
            return f"{operand(node, port)} is {tensor.data_type}, which generated kernels do not implement"
        if tensor.reordering_type != "NONE":
            return f"{operand(node, port)} is reordered as {tensor.reordering_type}, which no kernel can read"
        if tensor.ragged_offset and len(with_offsets([tensor.ragged_offset])) > _DEEPEST_OFFSETS:
            return f"the offsets of {operand(node, port)} are nested more than {_DEEPEST_OFFSETS} deep"
    if node.op.converts_operands and compute_type(node.op) not in ELEMENT_TYPES:
        return f"generated kernels do not compute in {node.op.own_compute_type()}"
    return _undefined_view(node) if node.op.reads_memory() else None


def compute_type(op: Op) -> DataType:
    """Returns the type that the operands and the result are rounded to. Booleans and FP8 are computed in FLOAT."""
    declared = op.own_compute_type() or "FLOAT"
    return declared if declared in INTEGERS or declared in ("HALF", "BFLOAT16", "DOUBLE") else "FLOAT"


def exact_type(data_type: DataType) -> DataType:
    """Returns a compute type that holds every value of `data_type`."""
    return "INT64" if data_type in INTEGERS else "DOUBLE" if data_type == "DOUBLE" else "FLOAT"


def _undefined_view(node: Node) -> str | None:
    source = node["X"]
    if source.is_virtual and overlaps(source.dim, source.stride) is not False:
        return f"the strides of {operand(node, 'X')} may give different values one address"
    if span(source.dim, source.stride) > element_count(source) and _runs(source) != _runs(node["Y"]):
        return f"{operand(node, 'Y')} may read the gaps between the elements of {operand(node, 'X')}"
    return None


def _runs(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns the step and extent of each evenly spaced run, innermost first. Equal runs have equal addresses."""
    runs: list[tuple[int, int]] = []
    for step, extent in sorted(zip(tensor.stride, tensor.dim, strict=True)):
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * extent
        elif extent > 1:
            runs.append((step, extent))
    return runs
