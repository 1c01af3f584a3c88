"""Gives, for each node kind, the method of cudnn-frontend's builder that makes it."""

from collections.abc import Callable
from copy import copy
from typing import Any

from graphjson import ops
from graphjson._ir import Node, Op, present
from graphjson._ir.coverage import handled
from graphjson._ir.node import numbered
from graphjson._ops.attention.ports import CAPTURES, DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV, STATS
from graphjson._ops.attention.score_mod import LOST, WITH_SCORE_MOD, ScoreModAttention, score_mod_of
from graphjson._ops.attention.steps import ARGUMENTS, op_of
from graphjson._ops.batchnorm import MOMENTUM
from graphjson._ops.layout import packed_view
from graphjson._ops.norm import DBIAS
from graphjson._ops.rng import OFFSET, SEED

Keywords = dict[str, Any]

#: The enumerations that are not named as their keyword is. That of `mode` is named after the method.
ENUMERATIONS = {"compute_data_type": "data_type", "implementation": "attention_implementation"}


class Method:
    """Describes one of the builder's methods. Lists of ports and attributes are separated by spaces.

    A misspelt name raises NameError. A node that sets a port or an attribute which no list names is refused.

    Args:
        arguments: `key=keyword` passes a port or an attribute, and a bare key is passed in lower case.
        results: The output ports, in the order in which the method returns them.
        derive: Returns the arguments that take more than a renaming, in the forms that calls.py lists.
        indirect: What reaches the frontend through `derive`, through its JSON reader, or from the environment.
        free: What the frontend may print differently, since it repeats the tensors or does not change the result.
        readable: Whether the JSON reader rebuilds the kind correctly. It takes a few things that the builder does not.
    """

    def __init__(
        self, kind: type[Op], name: str, arguments: str, results: str,
        derive: Callable[[Any, Node], Keywords] = lambda *_: {},
        indirect: str = "", free: str = "", readable: bool = False,
    ) -> None:  # fmt: skip
        pairs = (entry.partition("=") for entry in arguments.split())
        self.keywords = {key: keyword or key.lower() for key, _, keyword in pairs}
        self.kind, self.name, self.results, self.derive = kind, name, results.split(), derive
        self.free, self.readable = free.split(), readable
        self.handles = handled(kind, " ".join([*self.keywords, results, indirect, free]))


#: The kinds that the frontend's Python API cannot make, and why.
UNREACHABLE: dict[type[Op], str] = {
    **dict.fromkeys(
        (ops.BatchNormFinalize, ops.BatchNormWeightBackward, ops.MatmulFp8, ops.Resample, ops.Rng),
        "cudnn-frontend's Python API cannot build this kind of node",
    ),
    ops.CustomReduction: "its reducer is a callback, which the document does not hold",
}


def why_unreachable(node: Node) -> str | None:
    if packed_view(node):
        return "a RESHAPE with a ragged side is graphjson's extension, which cuDNN lacks"
    if node.op.has_lost_score_mod():
        return f"it had {LOST}"
    for _, name, step in score_mod_of(node).named_steps() if node.op.has_score_mod else ():
        if unknown := op_of(step).parameters().keys() - _POINTWISE_KEYWORDS.keys():
            return f"cudnn-frontend's Python API cannot set the {min(unknown)} of {name}"
    return UNREACHABLE.get(type(node.op))


_POINTWISE_KEYWORDS = {
    "relu_lower_clip": "lower_clip",
    "relu_upper_clip": "upper_clip",
    "relu_lower_clip_slope": "negative_slope",
    "swish_beta": "swish_beta",
    "axis": "axis",
}


def _pointwise(op: ops.Pointwise, *_: object) -> Keywords:
    return {_POINTWISE_KEYWORDS[name]: value for name, value in op.parameters().items() if name in _POINTWISE_KEYWORDS}


def _slices(op: ops.Slice, *_: object) -> Keywords:
    return {"slices": [slice(taken.start, taken.stop, taken.step) for taken in op.ranges()]}


def _inputs(_: Op, node: Node) -> Keywords:
    return {"inputs": list(numbered(node.inputs))}


def _batchnorm(op: Op, node: Node) -> Keywords:
    absent = () if op.is_backward or MOMENTUM in node else ("in_running_mean", "in_running_var", "momentum")
    return {"peer_stats": list(node.peer_stats)} | dict.fromkeys(absent)


def _attention(op: Any, node: Node) -> Keywords:
    arguments: Keywords = {} if op.is_backward else {"generate_stats": STATS in node}
    if op.is_mx and not op.is_backward:
        return arguments
    if op.dropout_probability is not None and SEED in node:
        arguments["dropout"] = (op.dropout_probability, node[SEED], node[OFFSET])
    elif mask := present(node, DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV):
        arguments["dropout"] = tuple(tensor for _, tensor in mask)
    return arguments


_TYPE = "compute_data_type"
_CONVOLUTION = f"pre_padding post_padding stride dilation math_mode=convolution_mode {_TYPE}"
_NORM = f"forward_phase=norm_forward_phase X=input SCALE BIAS EPSILON {_TYPE}"
_RMS_BACKWARD = f"DY=grad X=input SCALE INV_VARIANCE {_TYPE}"
_NORM_BACKWARD = f"{_RMS_BACKWARD} MEAN"
_NORMALIZED = "Y MEAN INV_VARIANCE"
_GRADIENTS = "DX DSCALE DBIAS"
_ROTATION = f"FREQS output_scale rope_dim {_TYPE}"
_EXPERTS = "Token FirstTokenOffset=first_token_offset"

_ATTENTION = (
    "Q K V attn_scale_value=attn_scale Attn_scale padding_mask=use_padding_mask SEQ_LEN_Q SEQ_LEN_KV SINK_TOKEN "
    "diagonal_alignment max_total_seq_len_q max_total_seq_len_kv"
)
_FORWARD = (
    f"{_ATTENTION} CU_SEQ_LEN_Q CU_SEQ_LEN_KV implementation unfuse_fma max_seq_len_kv=paged_attention_max_seq_len_kv "
    f"Page_table_K=paged_attention_k_table Page_table_V=paged_attention_v_table {_TYPE}"
)
_BACKWARD = f"{_ATTENTION} dO=dO Stats DSINK_TOKEN=dSink_token is_deterministic_algorithm=use_deterministic_algorithm"
_BAND = "left_bound=diagonal_band_left_bound right_bound=diagonal_band_right_bound"
_SCORES = "Bias alibi_mask=use_alibi_mask RNG_DUMP"
_SOFTMAX = "Max=score_max Sum_exp=score_sum_exp stats_use_log2"
_DESCALES = "Descale_Q Descale_K Descale_V"
_FP8_BACKWARD = f"{_BACKWARD} left_bound right_bound {_DESCALES} Descale_dO=descale_dO {_TYPE}"
_AMAX_OF_GRADIENTS = "dQ dK dV Amax_dQ Amax_dK Amax_dV"
_DROPOUT = "dropout_probability Seed Offset Dropout_mask Dropout_scale"
_IMPLIED = "is_mxfp8 rescale_threshold"
_CHOSEN = "generate_stats implementation"

METHODS: dict[type[Op], Method] = {method.kind: method for method in (
    # The mode names the method, which takes its operands by position.
    Method(
        ops.Pointwise, "", _TYPE, "OUT_0", _pointwise,
        f"IN_0 IN_1 IN_2 mode elu_alpha softplus_beta {' '.join(_POINTWISE_KEYWORDS)}", readable=True,
    ),
    Method(
        ops.Reduction, "reduction", f"X=input Group_offset mode {_TYPE}", "Y",
        indirect="is_deterministic", readable=True,
    ),
    Method(
        ops.Matmul, "matmul", f"A=A B=B padding_value=padding {_TYPE}", "C",
        indirect="M_override N_override K_override", readable=True,
    ),
    Method(ops.ConvFprop, "conv_fprop", f"X=image W=weight {_CONVOLUTION}", "Y", readable=True),
    Method(ops.ConvDgrad, "conv_dgrad", f"DY=loss W=filter {_CONVOLUTION}", "DX", readable=True),
    Method(ops.ConvWgrad, "conv_wgrad", f"X=image DY=loss {_CONVOLUTION}", "DW", readable=True),
    Method(ops.Reshape, "reshape", "X=input reshape_mode", "Y", free=f"dim stride {_TYPE}"),
    Method(ops.Transpose, "transpose", f"X=input permutation {_TYPE}", "Y", readable=True),
    Method(ops.Slice, "slice", f"X=input {_TYPE}", "Y", _slices, "slices", "slice_strides", readable=True),
    Method(ops.Concatenate, "concatenate", "axis in_place_index", "Y", _inputs),
    Method(ops.Rope, "rope", f"INPUT {_ROTATION}", "OUTPUT"),
    Method(ops.RopeBackward, "rope_backward", f"DY=dY {_ROTATION}", "DX"),
    Method(ops.BlockScaleQuantize, "block_scale_quantize", f"X=input block_size axis {_TYPE}", "Y scale"),
    Method(
        ops.BlockScaleDequantize, "block_scale_dequantize",
        f"X=input scale=descale block_size is_negative_scale {_TYPE}", "Y",
    ),
    Method(
        ops.MoeGroupedMatmul, "moe_grouped_matmul",
        f"{_EXPERTS} Weight TokenIndex=token_index TokenKs=token_ks TopKScores=top_k_scores top_k mode", "Output",
    ),
    Method(ops.MoeGroupedMatmulBackward, "moe_grouped_matmul_bwd", f"{_EXPERTS} DOutput", "DWeight"),
    Method(ops.LayerNorm, "layernorm", _NORM, _NORMALIZED),
    Method(ops.AdaLayerNorm, "adalayernorm", _NORM, _NORMALIZED),
    Method(ops.InstanceNorm, "instancenorm", _NORM, _NORMALIZED),
    Method(ops.RmsNorm, "rmsnorm", _NORM, "Y INV_VARIANCE"),
    Method(ops.LayerNormBackward, "layernorm_backward", _NORM_BACKWARD, _GRADIENTS),
    Method(ops.AdaLayerNormBackward, "adalayernorm_backward", _NORM_BACKWARD, _GRADIENTS),
    Method(ops.InstanceNormBackward, "instancenorm_backward", _NORM_BACKWARD, _GRADIENTS),
    Method(
        ops.RmsNormBackward, "rmsnorm_backward", _RMS_BACKWARD, _GRADIENTS,
        lambda _, node: {"has_dbias": DBIAS in node},
    ),
    Method(
        ops.BatchNorm, "batchnorm",
        f"X=input SCALE BIAS EPSILON MOMENTUM {_TYPE} "
        "PREV_RUNNING_MEAN=in_running_mean PREV_RUNNING_VAR=in_running_var",
        f"{_NORMALIZED} NEXT_RUNNING_MEAN NEXT_RUNNING_VAR", _batchnorm,
    ),
    Method(ops.BatchNormInference, "batchnorm_inference", f"X=input MEAN INV_VARIANCE SCALE BIAS {_TYPE}", "Y"),
    Method(ops.BatchNormBackward, "batchnorm_backward", _NORM_BACKWARD, _GRADIENTS, _batchnorm),
    Method(ops.GenStats, "genstats", f"X=input {_TYPE}", "SUM SQ_SUM"),
    Method(
        ops.Sdpa, "sdpa", f"{_FORWARD} {_BAND} {_SCORES} {_SOFTMAX} Block_mask", "O Stats",
        _attention, f"{_DROPOUT} {_IMPLIED}", _CHOSEN,
    ),
    Method(
        ops.SdpaFp8, "sdpa_fp8",
        f"{_FORWARD} left_bound right_bound {_SCORES} {_SOFTMAX} {_DESCALES} Descale_S Scale_S Scale_O",
        "O Stats Amax_S Amax_O", _attention, f"{_DROPOUT} {_IMPLIED}", f"{_CHOSEN} mma_core_mode",
    ),
    Method(
        ops.SdpaMxfp8, "sdpa_mxfp8", f"{_FORWARD} {_BAND} {_DESCALES}", "O Stats Amax_O",
        _attention, _IMPLIED, f"{_CHOSEN} mma_core_mode",
    ),
    Method(
        ops.SdpaBackward, "sdpa_backward", f"{_BACKWARD} O {_BAND} {_SCORES} dBias=dBias", "dQ dK dV",
        _attention, f"{_DROPOUT} Dropout_scale_inv",
    ),
    Method(
        ops.SdpaFp8Backward, "sdpa_fp8_backward",
        f"{_FP8_BACKWARD} O Descale_O Descale_S Descale_dP=descale_dP "
        "Scale_S Scale_dQ=scale_dQ Scale_dK=scale_dK Scale_dV=scale_dV Scale_dP=scale_dP",
        f"{_AMAX_OF_GRADIENTS} Amax_dP", _attention, f"{_DROPOUT} Dropout_scale_inv {_IMPLIED}",
    ),
    Method(
        ops.SdpaMxfp8Backward, "sdpa_mxfp8_backward",
        f"{_FP8_BACKWARD} O=o_f16 Q_T=q_T K_T=k_T dO_T=dO_T dO_f16=dO_f16 "
        "Descale_Q_T=descale_q_T Descale_K_T=descale_k_T Descale_dO_T=descale_dO_T",
        _AMAX_OF_GRADIENTS, _attention, f"{_DROPOUT} Dropout_scale_inv {_IMPLIED}",
    ),
)}  # fmt: skip


def _with_callbacks(kind: type[ScoreModAttention]) -> Method:
    """Returns the method of the plain kind. The frontend prints neither the callbacks nor what they capture."""
    method, callbacks = copy(METHODS[kind.plain]), [key for key in ARGUMENTS if key in kind.model_fields]
    method.kind, method.free = kind, [*method.free, "tag", *callbacks]
    method.handles |= {*callbacks, *CAPTURES}
    return method


METHODS |= {kind: _with_callbacks(kind) for kind in WITH_SCORE_MOD.values()}
