"""Finds mistakes that leave a node valid, so that cuDNN computes something else than was meant with no error."""

from math import isclose, sqrt

from graphjson._diagnostics.rules import attention, shapes, tensors
from graphjson._ir import Findings, Node, Role, Tensor, connected, label, operand, report
from graphjson._ir.strides import axis_order, channels_last, packed, row_major, same_layout
from graphjson._ops.rope import FREQS, Rotation
from graphjson._verify.facts import AttentionFacts


def check_mask(facts: AttentionFacts) -> Findings:
    op, node, queries, keys = facts.op, facts.node, facts.queries, facts.keys
    is_top_left = op.diagonal_alignment == "TOP_LEFT"
    if op.left_bound is not None and op.right_bound is None and (keys if is_top_left else queries) > 1:
        message = f"left_bound is {op.left_bound} and right_bound is null, so every query also sees all later keys"
        yield report(attention.OPEN_WINDOW, node, "left_bound", message)
    if op.right_bound == 0 and is_top_left and queries == 1 < keys:
        message = f"the causal mask starts at the TOP_LEFT, so the one query sees only the first of its {keys} keys"
        yield report(attention.CAUSAL_DECODE, node, "diagonal_alignment", message)


def scale_mistake(node: Node, scale: float) -> tuple[str, str] | None:
    """Says what is wrong with an attention node's scale, and what to give instead."""
    width = node["Q"].dim[3]
    if scale == 0:
        problem = "is 0, so every key gets the same weight"
    elif width >= 16 and isclose(scale, sqrt(width), rel_tol=1e-3):
        problem = f"is {scale:g}, the square root of the head size"
    else:
        return None
    return problem, f"The scale multiplies the scores. The usual one is 1 / sqrt({width}), or {1 / sqrt(width):.6g}."


def check_scale(node: Node, scale: float | None) -> Findings:
    if scale is not None and (mistake := scale_mistake(node, scale)):
        problem, help = mistake
        yield report(shapes.IMPLAUSIBLE_SCALE, node, "attn_scale_value", f"attn_scale_value {problem}", help)


def check_frequencies(op: Rotation, node: Node) -> Findings:
    batch, _, length, _ = node[op.inputs.required[0]].dim
    if batch > 1 and node[FREQS].dim[0] == batch * length:
        given = f"{length} rows" if length > 1 else "one row"
        taken = f"rows 0 to {length - 1}" if length > 1 else "row 0"
        message = f"{operand(node, FREQS)} has {given} for each of the {batch} sequences, but they all take {taken}"
        yield report(shapes.FREQUENCIES_PER_SEQUENCE, node, FREQS, message)


class InferredLayouts:
    """Notes each output whose strides were left to inference and came out in another order than the input's."""

    def __init__(self) -> None:
        #: For each such tensor, virtual ones too, the input that it differs from.
        self._differs_from: dict[Tensor, Tensor] = {}

    def check(self, node: Node, port: str) -> Findings:
        """Checks an output whose strides have just been inferred."""
        result, source = node[port], self._source(node, port)
        if source is None or len(source.dim) != len(result.dim) or result.ragged_offset or 0 in source.stride:
            return
        if same_layout(source.dim, source.stride, packed(source.dim, axis_order(result.stride))):
            return
        expected = packed(result.dim, axis_order(source.stride))
        if same_layout(result.dim, result.stride, expected):
            return
        self._differs_from[result] = source
        if not result.is_virtual:
            inferred = f"{label(result)} has no strides and is inferred as {_layout(node, result)}"
            message = f"{inferred}, while {label(source)} is {_layout(node, source)}"
            help = f"For the input's layout, declare the strides {list(expected)}."
            yield tensors.INFERRED_LAYOUT.at(result, ("stride",), message, help)

    def _source(self, node: Node, port: str) -> Tensor | None:
        if node.op.is_elementwise:
            return next(filter(None, map(self._differs_from.get, node.inputs.values())), None)
        declared = node.op.port(port)
        if not (node.op.data_axes and declared and declared.role is Role.DATA):
            return None
        return node[declared.like] if declared.like else connected(node, Role.DATA)[0][1]


def _layout(node: Node, tensor: Tensor) -> str:
    spatial = "DHW"[5 - len(tensor.dim) :] if 2 < len(tensor.dim) < 6 else None
    is_row_major = same_layout(tensor.dim, tensor.stride, row_major(tensor.dim))
    if node.op.data_axes == "heads":
        if is_row_major:
            return "BHSD"
    elif spatial and is_row_major:
        return f"NC{spatial}"
    elif spatial and same_layout(tensor.dim, tensor.stride, channels_last(tensor.dim)):
        return f"N{spatial}C"
    return f"strided {list(tensor.stride)}"
