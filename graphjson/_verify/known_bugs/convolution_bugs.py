"""Lists the convolutions that cuDNN accepts and then gets wrong."""

from graphjson import ops
from graphjson._ir import Tensor, element_count
from graphjson._ir.strides import channels_last, same_layout
from graphjson._ops.convolution import Convolution
from graphjson._verify.facts import Facts
from graphjson._verify.known_bugs.record import FRONTEND, PYTORCH, Gpus, KnownBug

_SM120 = Gpus("SM120", [120])
_CUBLAS = "a convolution is not fused, and cuBLAS is older than 13.6.1"


def _image_and_filter(facts: Facts) -> tuple[Tensor, Tensor]:
    image, weights, _ = (facts.node[port] for port in facts.op.operands)
    return image, weights


def _is_channels_last(image: Tensor) -> bool:
    return image.dim[1] > 1 and same_layout(image.dim, image.stride, channels_last(image.dim))


def _is_int8_with_relu(facts: Facts) -> bool:
    image, result, modes = facts.node["X"], facts.node["Y"], list[str]()
    if image.data_type != "INT8" or not _is_channels_last(image):
        return False
    while result.is_virtual and len(modes) < 5 and len(readers := facts.graph.uses.readers(result)) == 1:
        if not isinstance(op := readers[0].op, ops.Pointwise):
            break
        modes.append(op.mode)
        result = readers[0]["OUT_0"]
    return {"MUL", "ADD", "RELU_FWD"} <= set(modes)


def _is_alone(facts: Facts) -> bool:
    return facts.graph.is_one_node


def _is_lone_3d(facts: Facts) -> bool:
    return _is_alone(facts) and len(_image_and_filter(facts)[0].dim) == 5


def _is_tf32_3d(facts: Facts) -> bool:
    image, weights = _image_and_filter(facts)
    return len(image.dim) == 5 and image.data_type == "FLOAT" and max(weights.dim[2:]) > 1


def _is_huge_depthwise(facts: Facts) -> bool:
    image, weights = _image_and_filter(facts)
    return weights.dim[1] == 1 and _is_channels_last(image) and element_count(image) >= 2**31


BUGS = (
    KnownBug(
        ops.ConvFprop, "an INT8 NHWC convolution is fused with a scale, a bias and a ReLU", _is_int8_with_relu,
        f"{FRONTEND}/issues/422", "crashes at execution", seen_with=("9.4",),
        way_round="Use NCHW, or leave the ReLU out of the graph.",
    ),
    KnownBug(
        ops.ConvFprop, "a 3D convolution is not fused", _is_lone_3d, f"{PYTORCH}/pull/166480",
        "can give wrong results", since=(9, 8), fixed=(9, 15), engines=(23,), is_confirmed=False, is_avoided=True,
    ),
    KnownBug(
        ops.ConvDgrad, "the data gradient of a 3D convolution is not fused", _is_lone_3d, f"{PYTORCH}/pull/171747",
        "is blocked by PyTorch, probably for numerical errors,", engines=(23,), is_confirmed=False, is_avoided=True,
        is_quiet=True,
    ),
    KnownBug(
        ops.ConvFprop, _CUBLAS, _is_alone, f"{PYTORCH}/pull/191701", "makes illegal memory accesses", since=(9, 23),
        gpus=_SM120, engines=(58,), is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        (ops.ConvDgrad, ops.ConvWgrad), _CUBLAS, _is_alone, f"{PYTORCH}/pull/191701", "makes illegal memory accesses",
        since=(9, 23), gpus=_SM120, engines=(63,), is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        ops.ConvFprop, "a convolution is not fused", _is_alone, f"{PYTORCH}/pull/188318",
        "gives results that differ between runs", since=(9, 23, 1), fixed=(9, 24), gpus=Gpus("SM86", [86]),
        engines=(5,), is_confirmed=False, is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        Convolution, "a depthwise convolution is channels-last and has 2^31 elements or more", _is_huge_depthwise,
        f"{PYTORCH}/pull/163171", "gives wrong results", since=(9, 11), fixed=(9, 15), way_round="Use NCHW.",
        is_confirmed=False, is_avoided=True,
    ),
    KnownBug(
        Convolution, "a FLOAT 3D convolution runs in TF32", _is_tf32_3d, f"{PYTORCH}/pull/167024",
        "can choose a broken kernel", since=(9, 10, 2), last=(9, 15),
        way_round="Deselect the engines that have the numerical note TENSOR_CORE.",
    ),
)  # fmt: skip
