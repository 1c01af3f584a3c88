"""Fills in what a call to a builder method may leave out. A new node kind needs no entry here."""

from collections.abc import Callable, Iterable
from functools import cache
from numbers import Real
from typing import Any

from graphjson._builder.composites import resolve_dim
from graphjson._ir import Context, DataType, Op, Role, Tensor
from graphjson._ir.arguments import axes_of, checked_dim, wrong_value
from graphjson._ir.dtypes import BOOLEANS, INDEX_TYPES
from graphjson._ir.layouts import nesting, strides
from graphjson._ir.ports import Axis
from graphjson._ir.strides import packed
from graphjson._ops.attention import Attention, ports
from graphjson._ops.batchnorm import BatchNorm, BatchNormFinalize
from graphjson._ops.convolution import INDEX, ConvDgrad, Convolution, ConvWgrad, Resample
from graphjson._ops.elementwise import ragged_result
from graphjson._ops.layout import Concatenate, Reshape, Transpose
from graphjson._ops.norm import DBIAS, SCALE, BackwardNorm, ForwardNorm
from graphjson._ops.pointwise import IN_2, Pointwise
from graphjson._ops.reduction import GROUP_OFFSET, CustomReduction, Reduction
from graphjson._ops.rng import Rng

#: The modes that give integers for integers.
_INTEGRAL_MODES = {"IDENTITY", "NEG", "ABS", "ADD", "SUB", "MUL", "MIN", "MAX", "ADD_SQUARE", "MOD", "BINARY_SELECT"}


class NodeCall:
    """Collects the parts of a node that is being built. `arguments` holds the attributes, by parameter name."""

    def __init__(self, kind: type[Op], arguments: dict[str, Any], context: Context) -> None:
        self.kind, self.arguments = kind, arguments
        self.compute_type: DataType | None = arguments.get("compute_data_type") or context.compute_data_type
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def drop_outputs(self, ports: Iterable[str]) -> None:
        for port in ports:
            self.outputs.pop(port, None)


def take_numbers_as_attributes(call: NodeCall) -> None:
    """The format has an attribute for these ports, for when the value is fixed."""
    arguments = call.arguments
    if call.kind.is_attention and isinstance(arguments["attn_scale"], Real):
        arguments["attn_scale_value"] = arguments.pop("attn_scale")
    elif call.kind is Rng and isinstance(arguments["seed"], Real) and arguments["offset"] is None:
        arguments["fixed_seed"] = arguments.pop("seed")


def complete(call: NodeCall) -> None:
    for step in _steps(call.kind):
        step(call)


def _pointwise(call: NodeCall) -> None:
    """The context's types are for data. Truth values and indices keep theirs, as cuDNN and exactness demand."""
    mode, result = call.arguments["mode"], call.outputs["OUT_0"]
    operands = [tensor for port, tensor in call.inputs.items() if port != IN_2]
    types = {tensor.data_type for tensor in operands}
    own_type: DataType | None = None
    if mode.startswith(("CMP_", "LOGICAL_")):
        result.data_type = result.data_type or "BOOLEAN"
        own_type = "BOOLEAN" if mode.startswith("LOGICAL_") and types <= BOOLEANS else _index_type(types)
    elif mode in _INTEGRAL_MODES and not all(tensor.scalar for tensor in operands):
        own_type = _index_type(types | {result.data_type or "INT32"})
    if own_type and call.arguments["compute_data_type"] is None:
        call.compute_type = own_type
        result.data_type = result.data_type or own_type


def _index_type(types: set[DataType | None]) -> DataType | None:
    return None if not types <= INDEX_TYPES else "INT64" if "INT64" in types else "INT32"


def _negative_axis(call: NodeCall) -> None:
    if call.arguments.get("axis") is not None and call.inputs:
        (call.arguments["axis"],) = axes_of(len(next(iter(call.inputs.values())).dim), [call.arguments["axis"]])


def _reduction(call: NodeCall) -> None:
    source, result, axes, dim = call.inputs["X"], call.outputs["Y"], call.arguments["axes"], call.arguments["dim"]
    if dim is None:
        if GROUP_OFFSET in call.inputs:
            raise wrong_value("dim", dim, "given with group_offset, to say how many groups there are")
        reduced = range(len(source.dim)) if axes is None else axes_of(len(source.dim), axes)
        dim = [1 if axis in reduced else extent for axis, extent in enumerate(source.dim)]
    elif axes is not None:
        raise wrong_value("axes", axes, "left out where dim is given")
    result.dim = checked_dim(dim)
    if len(result.dim) == len(source.dim):
        result.stride = packed(result.dim, nesting(source))


def _windows(call: NodeCall) -> None:
    arguments, spatial = call.arguments, len(next(iter(call.inputs.values())).dim) - 2
    for side in ("pre_padding", "post_padding"):
        if arguments[side] is None:
            arguments[side] = arguments["padding"]
    for name in ("pre_padding", "post_padding", "stride", "dilation", "window"):
        if isinstance(arguments.get(name), Real):
            arguments[name] = (arguments[name],) * spatial


def _declared_result(call: NodeCall) -> None:
    (result,) = call.outputs.values()
    dim = call.arguments.pop("dim")
    result.dim = checked_dim(resolve_dim(call.inputs["X"], dim) if call.kind.is_view else dim)


def _resample(call: NodeCall) -> None:
    arguments = call.arguments
    if arguments["padding_mode"] is None:
        arguments["padding_mode"] = "NEG_INF_PAD" if arguments["resample_mode"] == "MAXPOOL" else "ZERO_PAD"
    if arguments["generate_index"]:
        call.outputs["Index"].data_type = "INT8"
    else:
        call.drop_outputs([INDEX])


def _same_type(call: NodeCall) -> None:
    call.outputs["Y"].data_type = call.inputs["X"].data_type


def _reshape(call: NodeCall) -> None:
    result = call.outputs["Y"]
    result.stride = strides(result.dim, call.arguments["layout"], call.arguments.pop("stride"))


def _streams(call: NodeCall) -> None:
    call.outputs = {port: Tensor(is_virtual=True) for port in call.inputs}


def _forward_norm(call: NodeCall) -> None:
    if call.arguments["forward_phase"] != "TRAINING":
        call.drop_outputs(call.kind.outputs.optional)


def _backward_norm(call: NodeCall) -> None:
    if SCALE not in call.inputs:
        call.drop_outputs(call.kind.outputs.optional)
    elif not call.arguments.get("has_dbias", True):
        call.drop_outputs([DBIAS])


def _running_statistics(call: NodeCall) -> None:
    if call.inputs.keys().isdisjoint(call.kind.inputs.optional):
        call.drop_outputs(call.kind.outputs.optional)


def _attention(call: NodeCall) -> None:
    arguments, inputs = call.arguments, call.inputs
    arguments["padding_mask"] = any(port.role is Role.LENGTHS and port in inputs for port in call.kind.inputs)
    if arguments["use_causal_mask"]:
        if arguments["right_bound"] not in (None, 0):
            raise wrong_value("right_bound", arguments["right_bound"], "0 with use_causal_mask")
        arguments["right_bound"] = 0
    if not arguments.get("generate_stats"):
        call.drop_outputs([ports.STATS])
    if any(len(inputs[port].dim) != 4 for port in "QKV"):
        return  # for the validator to report
    widths = {ports.KEY_WIDTH: inputs["Q"].dim[3], ports.VALUE_WIDTH: inputs["V"].dim[3]}
    for port in call.kind.outputs:
        if (result := call.outputs.get(port)) and port.ragged and port.like:
            result.data_type = port.only_type or result.data_type
            _lay_out_like(inputs[port.like], result, widths[axis] if isinstance(axis := port.axes[3], Axis) else 1)


def _lay_out_like(source: Tensor, result: Tensor, width: int) -> None:
    """Gives a result that the caller has not declared the rows of its source: the same offsets, or the same nesting."""
    if result.dim:
        return
    result.dim = (*source.dim[:3], width)
    if source.ragged_offset:
        rows = ragged_result(source, result.dim)
        result.stride = rows.stride(result.dim)
        result.ragged_offset, result.ragged_offset_multiplier = rows.ragged_offset, rows.ragged_offset_multiplier
    elif width > 1:  # cuDNN wants dense statistics row-major
        result.stride = packed(result.dim, nesting(source))


_STEPS: list[tuple[type[Op] | tuple[type[Op], ...], Callable[[NodeCall], None]]] = [
    (Pointwise, _pointwise),
    ((Pointwise, Concatenate), _negative_axis),
    (Reduction, _reduction),
    (CustomReduction, _streams),
    ((Convolution, Resample), _windows),
    ((ConvDgrad, ConvWgrad, Reshape), _declared_result),
    (Resample, _resample),
    ((Reshape, Transpose), _same_type),
    (Reshape, _reshape),
    (ForwardNorm, _forward_norm),
    (BackwardNorm, _backward_norm),
    ((BatchNorm, BatchNormFinalize), _running_statistics),
    (Attention, _attention),
]


@cache
def _steps(kind: type[Op]) -> list[Callable[[NodeCall], None]]:
    return [step for kinds, step in _STEPS if issubclass(kind, kinds)]
