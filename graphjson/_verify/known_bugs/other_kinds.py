"""Lists cuDNN's known bugs and limits outside attention."""

from collections.abc import Callable
from math import prod

from graphjson import ops
from graphjson._ir import Op, tensors_of
from graphjson._ir.strides import channels_last, same_layout
from graphjson._ops.block_scale import BlockScaling
from graphjson._ops.convolution import Convolution
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._ops.rope import Rotation
from graphjson._verify.facts import Facts
from graphjson._verify.known_bugs.record import FRONTEND, PYTORCH, RECORDED, RELEASE_NOTES, KnownBug, Version, header


def _vector_against_batch(facts: Facts) -> str | None:
    node, dim = facts.node, facts.node["OUT_0"].dim
    if len(dim) != 3 or 1 in dim or not facts.graph.is_unfused:
        return None
    return next((port for port, tensor in node.inputs.items() if len(tensor.dim) - tensor.dim.count(1) == 1), None)


def _no_unit_stride(facts: Facts) -> str | None:
    node, dim = facts.node, facts.node["OUT_0"].dim
    for port, tensor in (node.inputs | node.outputs).items() if facts.graph.is_unfused else ():
        if not tensor.is_virtual and tensor.dim == dim and max(dim) > 1 and min(tensor.stride) > 1:
            return port
    return None


def _leaky_and_clipped(facts: Facts) -> bool:
    op: ops.Pointwise = facts.op
    return op.mode == "RELU_FWD" and bool(op.relu_lower_clip_slope) and op.relu_upper_clip is not None


def _is_int8_with_relu(facts: Facts) -> bool:
    image, result, modes = facts.node["X"], facts.node["Y"], list[str]()
    is_nhwc = image.dim[1] > 1 and same_layout(image.dim, image.stride, channels_last(image.dim))
    if image.data_type != "INT8" or not is_nhwc:
        return False
    while result.is_virtual and len(modes) < 5 and len(readers := facts.graph.uses.readers(result)) == 1:
        if not isinstance(op := readers[0].op, ops.Pointwise):
            break
        modes.append(op.mode)
        result = readers[0]["OUT_0"]
    return {"MUL", "ADD", "RELU_FWD"} <= set(modes)


def _is_3d(facts: Facts, *types: str) -> bool:
    image, weights, _ = (facts.node[port] for port in facts.op.operands)
    return len(image.dim) == 5 and image.data_type in types and max(weights.dim[2:]) > 1


BUGS = (
    KnownBug(
        ops.Pointwise, "an operand of rank 3 is broadcast along two axes", _vector_against_batch, RECORDED,
        "computes only batch entry 0 correctly", seen_with=("9.19", "9.27"), is_avoided=True,
        way_round="It happens in a graph of pointwise nodes alone. Repeat the operand along one of the axes.",
    ),
    KnownBug(
        ops.Pointwise, "an operand has no axis of stride 1", _no_unit_stride, RECORDED,
        "faults with a misaligned address", seen_with=("9.19", "9.27"), is_avoided=True,
        way_round="It happens in a graph of pointwise nodes alone. Pack the operand.",
    ),
    KnownBug(
        ops.Pointwise, "a RELU has both a slope and an upper clip", _leaky_and_clipped, RECORDED,
        "lets large results pass the upper clip", "relu_upper_clip", seen_with=("9.19",), is_avoided=True,
        way_round="Clip with a MIN node.",
    ),
    KnownBug(
        ops.ConvFprop, "an INT8 NHWC convolution is fused with a scale, a bias and a ReLU", _is_int8_with_relu,
        f"{FRONTEND}/issues/422", "crashes at execution", seen_with=("9.4",),
        way_round="Use NCHW, or leave the ReLU out of the graph.",
    ),
    KnownBug(
        (ops.AdaLayerNorm, ops.AdaLayerNormBackward), "the norm is an adaptive layer norm", lambda _: True,
        RELEASE_NOTES, "answers NOT_SUPPORTED", since=(9, 9), last=(9, 9), way_round="Use a later cuDNN.",
    ),
    KnownBug(
        Convolution, "a large 3D convolution is 16-bit and its filter is not 1x1x1",
        lambda f: _is_3d(f, "HALF", "BFLOAT16"), f"{PYTORCH}/pull/166480", "can give wrong results",
        since=(9, 8), fixed=(9, 15), is_confirmed=False,
    ),
    KnownBug(
        Convolution, "a FLOAT 3D convolution runs in TF32", lambda f: _is_3d(f, "FLOAT"), f"{PYTORCH}/pull/167024",
        "can choose a broken kernel", since=(9, 10, 2), last=(9, 15),
        way_round="Deselect the engines that have the numerical note TENSOR_CORE.",
    ),
)  # fmt: skip


def _needs(
    version: Version, condition: str, kinds: type[Op] | tuple[type[Op], ...], node_header: str,
    applies: Callable[[Facts], object] = lambda _: True,
) -> KnownBug:  # fmt: skip
    return KnownBug(kinds, condition, applies, header(node_header), fixed=version)


LIMITS = (
    _needs((9, 24), "RoPE", Rotation, "rope"),
    _needs((9, 24), "Group_offset", ops.Reduction, "reduction", lambda f: GROUP_OFFSET in f.node),
    _needs((9, 22), "TRANSPOSE", ops.Transpose, "transpose"),
    _needs((9, 22), "a LOGICAL reshape", ops.Reshape, "reshape", lambda f: f.op.reshape_mode == "LOGICAL"),
    _needs((9, 22), "the backward grouped matmul", ops.MoeGroupedMatmulBackward, "moe_grouped_matmul_bwd"),
    _needs((9, 15), "the grouped matmul", ops.MoeGroupedMatmul, "moe_grouped_matmul"),
    _needs((9, 11), "a deterministic reduction", ops.Reduction, "reduction", lambda f: f.op.is_deterministic),
    _needs((9, 9), "adaptive layer norm", (ops.AdaLayerNorm, ops.AdaLayerNormBackward), "adaptive_layernorm"),
    _needs((9, 7), "block scaling", BlockScaling, "block_scale_quantize"),
    _needs((9, 7), "CONCATENATE", ops.Concatenate, "concatenate"),
    KnownBug(
        Convolution, "a convolution with over 2^31 elements in one batch entry",
        lambda f: any(prod(tensor.dim[1:]) > 2**31 for tensor in tensors_of(f.node)),
        f"{PYTORCH}/pull/134890", fixed=(9, 3),
    ),
)  # fmt: skip
