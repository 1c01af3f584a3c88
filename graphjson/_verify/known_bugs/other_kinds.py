"""Lists cuDNN's known bugs outside attention and convolutions, and its limits outside attention."""

from collections.abc import Callable
from math import prod

from graphjson import ops
from graphjson._ir import Op, tensors_of
from graphjson._ir.dtypes import FP8
from graphjson._ops.block_scale import BlockScaling
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._ops.rope import Rotation
from graphjson._verify.facts import Facts
from graphjson._verify.known_bugs.record import (
    BLACKWELL,
    FLASHINFER,
    PYTORCH,
    RECORDED,
    RELEASE_NOTES,
    SM12X,
    TRANSFORMER_ENGINE,
    Gpus,
    KnownBug,
    Version,
    header,
    in_wheel,
)


def _vector_against_batch(facts: Facts) -> str | None:
    node, dim = facts.node, facts.node.outputs["OUT_0"].dim
    for port, tensor in node.inputs.items() if len(dim) == 3 and 1 not in dim else ():
        if len(tensor.dim) - tensor.dim.count(1) == 1 and facts.graph.is_unfused:
            return port
    return None


def _no_unit_stride(facts: Facts) -> str | None:
    node, dim = facts.node, facts.node.outputs["OUT_0"].dim
    for port, tensor in (node.inputs | node.outputs).items():
        if min(tensor.stride) > 1 and not tensor.is_virtual and tensor.dim == dim and max(dim) > 1:
            return port if facts.graph.is_unfused else None
    return None


def _leaky_and_clipped(facts: Facts) -> bool:
    op: ops.Pointwise = facts.op
    return op.mode == "RELU_FWD" and bool(op.relu_lower_clip_slope) and op.relu_upper_clip is not None


def _dequantized_types(facts: Facts) -> list[str | None]:
    """Returns the stored type of each operand that is block-scaled."""
    producers = [facts.graph.uses.producer(tensor) for tensor in facts.node.inputs.values() if tensor.is_virtual]
    return [node["X"].data_type for node in producers if node and node.op.has_virtual_result]


def _has_mx_scales(facts: Facts) -> bool:
    producer = facts.graph.uses.producer(facts.node["A"])
    return bool(producer and "scale" in producer and producer["scale"].data_type == "FP8_E8M0")


def _is_small_mxfp8(facts: Facts) -> bool:
    is_mxfp8 = [data_type in FP8 for data_type in _dequantized_types(facts)] == [True, True] and _has_mx_scales(facts)
    return is_mxfp8 and min(facts.node["B"].dim[-2:]) < 128


def _quantizes_a_norm(facts: Facts) -> bool:
    producer = facts.graph.uses.producer(facts.node["X"])
    while producer and isinstance(producer.op, ops.Reshape):
        producer = facts.graph.uses.producer(producer["X"])
    return bool(producer and producer.op.is_normalization) and facts.node["scale"].data_type == "FP8_E8M0"


def _experts(facts: Facts) -> tuple[int, int]:
    """Returns the number of experts and that of offsets."""
    return facts.node["Weight"].dim[0], facts.node["FirstTokenOffset"].dim[0]


_GROUPED = in_wheel("flashinfer-python", "0.7.8", "grouped_mm/cudnn/core.py")
_GEMM = in_wheel("flashinfer-python", "0.7.8", "gemm/gemm_base.py")

BUGS = (
    KnownBug(
        ops.Pointwise, "an operand of rank 3 is broadcast along two axes", _vector_against_batch, RECORDED,
        "computes only batch entry 0 correctly", seen_with=("9.19", "9.27"), is_avoided=True,
        way_round="Repeat the operand along one of the axes. It happens in a graph of pointwise nodes alone.",
    ),
    KnownBug(
        ops.Pointwise, "an operand has no axis of stride 1", _no_unit_stride, RECORDED,
        "faults with a misaligned address", seen_with=("9.19", "9.27"), is_avoided=True,
        way_round="Pack the operand. It happens in a graph of pointwise nodes alone.",
    ),
    KnownBug(
        ops.Pointwise, "a RELU has both a slope and an upper clip", _leaky_and_clipped, RECORDED,
        "lets large results pass the upper clip", "relu_upper_clip", seen_with=("9.19",), is_avoided=True,
        way_round="Clip with a MIN node.",
    ),
    KnownBug(
        (ops.AdaLayerNorm, ops.AdaLayerNormBackward), "the norm is an adaptive layer norm", lambda _: True,
        RELEASE_NOTES, "answers NOT_SUPPORTED", since=(9, 9), last=(9, 9), way_round="Use a later cuDNN.",
    ),
    KnownBug(
        ops.MoeGroupedMatmul, "a grouped matmul has several FP8 experts",
        lambda f: f.node["Weight"].data_type in FP8 and _experts(f)[0] > 1, f"{FLASHINFER}/issues/3792",
        "computes only the first expert, as seen on SM120,", "Weight", since=(9, 18), fixed=(9, 21),
        is_confirmed=False, is_avoided=True,
    ),
    KnownBug(
        ops.MoeGroupedMatmul, "a grouped matmul is BFLOAT16", lambda f: f.node["Weight"].data_type == "BFLOAT16",
        _GROUPED, "leaves tiles of the result unwritten", fixed=(9, 29), gpus=Gpus("SM107", [107]), engines=(0,),
        is_confirmed=False, is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        ops.Matmul, "B of an MXFP8 matmul has fewer than 128 rows or columns", _is_small_mxfp8, _GEMM,
        "can give infinities and NaN, for an unconfirmed cause,", "B", gpus=BLACKWELL,
        way_round="Pad B to 128 rows and columns.", is_confirmed=False, is_quiet=True,
    ),
    KnownBug(
        ops.Matmul, "an FP8 matmul runs on some of its engines", None, f"{FLASHINFER}/pull/4165",
        "faults with a misaligned address", gpus=SM12X, way_round="Keep to cuDNN's first choice of engine.",
        is_confirmed=False,
    ),
    KnownBug(
        ops.BlockScaleQuantize, "a norm is fused with MXFP8 quantization", _quantizes_a_norm,
        f"{TRANSFORMER_ENGINE}/pull/1700", "gives wrong results", since=(9, 7), fixed=(9, 10),
        way_round="Quantize in a graph of its own.", is_avoided=True,
    ),
    KnownBug(
        (ops.LayerNorm, ops.RmsNorm), "the norm is a layer or RMS norm", lambda _: True, RELEASE_NOTES,
        "can take very long to compile, though its results are right,", last=(9, 18), gpus=Gpus("SM120", [120]),
        way_round="Keep the plan, as graphjson's cache does.", is_quiet=True,
    ),
    KnownBug(
        ops.Resample, "max pooling runs in forward-compatibility mode", None, RELEASE_NOTES,
        "cannot serialize the plan", since=(9, 9), last=(9, 9), way_round="Use a later cuDNN.",
    ),
    KnownBug(
        BlockScaling, "a program was compiled against headers from before 9.10", None, RELEASE_NOTES,
        "misreads the block-scale types, whose numbers changed,", since=(9, 10), last=(9, 10),
        way_round="Compile the program again.",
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
    KnownBug(
        ops.MoeGroupedMatmul, "a grouped matmul with an offset for the end of its experts",
        lambda f: 1 < _experts(f)[0] == _experts(f)[1] - 1, _GROUPED, fixed=(9, 28),
    ),
    KnownBug(
        ops.MoeGroupedMatmul, "one expert with one offset from 9.28 on", lambda f: _experts(f) == (1, 1), _GROUPED,
        where="FirstTokenOffset", since=(9, 28), way_round="Give two offsets, the start and the end.",
    ),
    KnownBug(
        ops.MoeGroupedMatmul, "a block-scaled grouped matmul", _dequantized_types, _GROUPED, fixed=(9, 21),
        is_confirmed=False,
    ),
    KnownBug(
        ops.Matmul, "a matmul of 16-bit values by block-scaled FP4 ones",
        lambda f: _dequantized_types(f) == ["FP4_E2M1"] and not f.node["A"].is_virtual,
        in_wheel("flashinfer-python", "0.7.8", "gemm/gemm_bf16_fp4.py"), fixed=(9, 23, 1), is_confirmed=False,
    ),
    KnownBug(
        ops.Matmul, "an MXFP4 matmul", lambda f: "FP4_E2M1" in _dequantized_types(f) and _has_mx_scales(f), _GEMM,
        fixed=(9, 14), gpus=SM12X, is_confirmed=False,
    ),
    _needs((9, 22), "TRANSPOSE", ops.Transpose, "transpose"),
    _needs((9, 22), "a LOGICAL reshape", ops.Reshape, "reshape", lambda f: f.op.reshape_mode == "LOGICAL"),
    _needs((9, 22), "the backward grouped matmul", ops.MoeGroupedMatmulBackward, "moe_grouped_matmul_bwd"),
    _needs((9, 15), "the grouped matmul", ops.MoeGroupedMatmul, "moe_grouped_matmul"),
    _needs((9, 11), "a deterministic reduction", ops.Reduction, "reduction", lambda f: f.op.is_deterministic),
    _needs((9, 9), "adaptive layer norm", (ops.AdaLayerNorm, ops.AdaLayerNormBackward), "adaptive_layernorm"),
    _needs((9, 7), "block scaling", BlockScaling, "block_scale_quantize"),
    _needs((9, 7), "CONCATENATE", ops.Concatenate, "concatenate"),
    KnownBug(
        ops.Convolution, "a convolution with over 2^31 elements in one batch entry",
        lambda f: any(prod(tensor.dim[1:]) > 2**31 for tensor in tensors_of(f.node)),
        f"{PYTORCH}/pull/134890", fixed=(9, 3),
    ),
)  # fmt: skip
