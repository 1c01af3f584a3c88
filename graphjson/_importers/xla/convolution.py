"""Translates XLA's convolutions: cuDNN's custom calls, and the instructions that XLA would turn into them."""

from typing import NamedTuple

from graphjson._importers.opgraph.fields import Untranslatable
from graphjson._importers.opgraph.steps import Steps
from graphjson._importers.xla.hlo import Instruction, Shape
from graphjson._ir import DataType, Dims, Node, Tensor
from graphjson._ir.scalars import Float32
from graphjson._ir.strides import channels_last
from graphjson._ops.convolution import ConvDgrad, ConvFprop, Convolution, ConvWgrad
from graphjson._ops.traits import per_channel

_FUSED = "convBiasActivationForward"
#: For each call, the kind and the ports of its two operands and its result.
CALLS: dict[str, tuple[type[Convolution], tuple[str, str, str]]] = {
    "convForward": (ConvFprop, ("X", "W", "Y")),
    _FUSED: (ConvFprop, ("X", "W", "Y")),
    "convBackwardInput": (ConvDgrad, ("DY", "W", "DX")),
    "convBackwardFilter": (ConvWgrad, ("X", "DY", "DW")),
}
#: Older versions of XLA print the numbers.
_ACTIVATIONS = {"0": "kNone", "2": "kRelu", "3": "kRelu6", "7": "kElu", "8": "kLeakyRelu"}


class _Window(NamedTuple):
    stride: Dims
    lhs_dilate: Dims
    rhs_dilate: Dims
    before: Dims
    after: Dims
    is_reversed: bool


def custom_call(instruction: Instruction) -> list[Node]:
    """The labels and the window are those of the forward convolution, whatever the direction."""
    kind, ports = CALLS[instruction.target]
    shapes = dict(zip(ports, (*instruction.operands[:2], instruction.results[0]), strict=True))
    axes = _axes(instruction)
    tensors = {str(port): shapes[port].tensor(port, order) for port, order in zip(kind.operands, axes, strict=True)}
    window = _window(instruction, len(axes[0]) - 2)
    if set(window.lhs_dilate) - {1}:
        raise Untranslatable("cuDNN's convolutions have no dilation of the image")
    node = _node(instruction.target, tensors, window)
    return [node, *_epilogue(node, instruction, axes[2])] if instruction.target == _FUSED else [node]


def plain(instruction: Instruction) -> list[Node]:
    """JAX writes a gradient as a forward convolution with exchanged axes, which this undoes."""
    shapes = (*instruction.operands, instruction.results[0])
    lhs, rhs, result = (shape.tensor("", axes).dim for shape, axes in zip(shapes, _axes(instruction), strict=True))
    window = _window(instruction, len(lhs) - 2)
    is_dilated, is_strided = (bool(set(steps) - {1}) for steps in (window.lhs_dilate, window.stride))
    has_batch_groups = int(instruction.attribute("batch_group_count") or 1) > 1
    groups = int(instruction.attribute("feature_group_count") or 1)
    # A gradient of the filter contracts the axis that the image has outermost.
    contracts_batch = instruction.attribute("dim_labels").startswith("f") and groups == 1
    if is_dilated and (is_strided or has_batch_groups):
        raise Untranslatable("no convolution of cuDNN has both this dilation of the image and these strides or groups")
    if not is_dilated and (has_batch_groups or contracts_batch):
        target, dims = "convBackwardFilter", [(dim[1], dim[0], *dim[2:]) for dim in (lhs, rhs, result)]
        window = window._replace(stride=window.rhs_dilate, rhs_dilate=window.stride)
    elif is_dilated or (instruction.is_filter_reversed and not is_strided):
        target, dims = "convBackwardInput", [lhs, (lhs[1], rhs[0] // groups, *rhs[2:]), result]
        reach = [gap * (taps - 1) for gap, taps in zip(window.rhs_dilate, rhs[2:], strict=True)]
        before, after = (tuple(map(int.__sub__, reach, pads)) for pads in (window.before, window.after))
        window = window._replace(stride=window.lhs_dilate, before=before, after=after)
    else:
        target, dims = "convForward", [lhs, rhs, result]
    kind, ports = CALLS[target]
    tensors = {
        port: Tensor(dim, channels_last(dim), shape.tensor(port).data_type, port)
        for port, dim, shape in zip(ports, dims, shapes, strict=True)
    }
    return [_node(target, tensors, _evened(window, *(tensors[port].dim for port in kind.operands)))]


def _evened(window: _Window, image: Dims, weight: Dims, result: Dims) -> _Window:
    """A gradient's padding ends at the last tap, so it may be uneven or negative where the forward one's was not."""
    after = []
    for axis, (step, gap, before) in enumerate(zip(window.stride, window.rhs_dilate, window.before, strict=True)):
        positions = (image[axis + 2] + 2 * before - gap * (weight[axis + 2] - 1) - 1) // step + 1
        after.append(before if positions == result[axis + 2] else max(window.after[axis], 0))
    return window._replace(after=tuple(after))


def _axes(instruction: Instruction) -> list[list[int]]:
    """Returns the axes of the image, the filter and the result, in cuDNN's order."""
    labels = instruction.attribute("dim_labels").replace("->", "_").split("_")
    if len(labels) != 3 or len(set(map(len, labels))) != 1 or "?" in labels[0]:
        raise Untranslatable("its dim_labels are missing, or have a vectorized axis")
    spatial = "0123456789"[: len(labels[0]) - 2]
    return [[*map(label.index, first + spatial)] for label, first in zip(labels, ("bf", "oi", "bf"), strict=True)]


def _window(instruction: Instruction, rank: int) -> _Window:
    given = dict(word.split("=") for word in instruction.attribute("window").split())

    def per_axis(key: str, default: str) -> list[str]:
        return given[key].split("x") if key in given else [default] * rank

    stride, lhs, rhs = (tuple(map(int, per_axis(key, "1"))) for key in ("stride", "lhs_dilate", "rhs_dilate"))
    before, after = (tuple(int(pad.split("_")[side]) for pad in per_axis("pad", "0_0")) for side in (0, 1))
    if len(reversals := set(per_axis("rhs_reversal", "0"))) > 1:
        raise Untranslatable("cuDNN reverses a filter along all of its axes or none")
    return _Window(stride, lhs, rhs, before, after, "1" in reversals)


def _node(target: str, tensors: dict[str, Tensor], window: _Window) -> Node:
    if min((*window.before, *window.after), default=0) < 0:
        raise Untranslatable("cuDNN's convolutions have no negative padding")
    kind, (*inputs, output) = CALLS[target]
    missing = max(2 - len(window.stride), 0)  # XLA gives cuDNN at least two spatial axes
    for tensor in tensors.values():
        _extend(tensor, missing)
    types: dict[DataType | None, DataType] = {"DOUBLE": "DOUBLE", "INT8": "INT32"}
    op = kind(
        compute_data_type=types.get(tensors[inputs[0]].data_type, "FLOAT"),
        pre_padding=window.before + (0,) * missing,
        post_padding=window.after + (0,) * missing,
        stride=window.stride + (1,) * missing,
        dilation=window.rhs_dilate + (1,) * missing,
        math_mode="CONVOLUTION" if window.is_reversed else "CROSS_CORRELATION",
    )
    return Node(op, {port: tensors[port] for port in inputs}, {output: tensors[output]})


def _extend(tensor: Tensor, axes: int) -> Tensor:
    tensor.dim, tensor.stride = tensor.dim + (1,) * axes, tensor.stride + tensor.stride[-1:] * axes
    return tensor


def _epilogue(convolution: Node, instruction: Instruction, axes: list[int]) -> list[Node]:
    """Makes the result activation(scale * convolution + side scale * side input + bias)."""
    config = instruction.config("cudnn_conv_backend_config")
    output = convolution.outputs["Y"]
    steps = Steps(output.data_type)
    convolution.outputs["Y"] = result = steps.virtual(output)
    result = steps.scaled(result, float(config.get("conv_result_scale", 1)))
    if factor := config.get("side_input_scale"):
        side = _extend(instruction.operands[3].tensor("side_input", axes), len(output.dim) - len(axes))
        result = steps.apply("ADD", result, steps.scaled(side, float(factor)))
    dim = per_channel(output.dim)
    bias = Shape(instruction.operands[2].element_type, dim, (0, *range(2, len(dim)), 1)).tensor("bias")
    result = steps.apply("ADD", result, bias)
    mode = str(config.get("activation_mode", "kNone"))
    match _ACTIVATIONS.get(mode, mode):
        case "kRelu":
            steps.apply("RELU_FWD", result)
        case "kRelu6":
            steps.apply("RELU_FWD", result, relu_upper_clip=Float32.of(6))
        case "kLeakyRelu":
            steps.apply("RELU_FWD", result, relu_lower_clip_slope=Float32.of(config["leakyrelu_alpha"]))
        case "kElu":
            steps.apply("ELU_FWD", result)
        case other if other != "kNone":
            raise Untranslatable(f"graphjson does not know the activation {mode}")
    return steps.ending_in(output)
