"""For each node kind, the call on cudnn-frontend's builder that makes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._ir import Node, Tensor
from graphjson._ir.node import numbered

Arguments = dict[str, Any]
Lowered = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Call:
    """One of the builder's methods. In `arguments`, `key=keyword` passes a port or an attribute; a bare key is
    passed in lower case. `results` names the output ports in the order in which the method returns them.
    """

    method: str | Callable[[Any], str]
    arguments: str
    results: str
    #: Arguments that take more than a renaming.
    derived: Callable[[Node, Lowered], Arguments] = field(default=lambda node, lowered: {})

    def keywords(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.arguments.split())
        return {key: keyword or key.lower() for key, _, keyword in pairs}


#: The builder's enumeration for each argument that takes one.
ENUMERATIONS = {
    "compute_data_type": "data_type",
    "convolution_mode": "convolution_mode",
    "diagonal_alignment": "diagonal_alignment",
    "implementation": "attention_implementation",
    "norm_forward_phase": "norm_forward_phase",
    "reshape_mode": "reshape_mode",
}

#: Kinds that the frontend's Python API cannot make, and why.
UNREACHABLE = {
    **dict.fromkeys(
        ("BN_FINALIZE", "DBN_WEIGHT", "MATMUL_FP8", "RESAMPLE", "RNG"),
        "cudnn-frontend's Python API cannot build this kind of node",
    ),
    "CUSTOM_REDUCTION": "its reducer is a callback, which the document does not hold",
}

_TYPE = "compute_data_type"
_POINTWISE_KEYWORDS = {
    "relu_lower_clip": "lower_clip",
    "relu_upper_clip": "upper_clip",
    "relu_lower_clip_slope": "negative_slope",
    "swish_beta": "swish_beta",
    "axis": "axis",
}


def _pointwise_method(op: Any) -> str:
    return str(op.mode).removesuffix("_FWD").replace("_BWD", "_BACKWARD").lower()


def _pointwise(node: Node, _: Lowered) -> Arguments:
    op: Any = node.op
    return {_POINTWISE_KEYWORDS[name]: value for name, value in op.parameters().items() if name in _POINTWISE_KEYWORDS}


def _mode(enumeration: str) -> Callable[[Node, Lowered], Arguments]:
    return lambda node, _: {"mode": getattr(getattr(frontend(), enumeration), dict(node.op)["mode"] or "NONE")}


def _slices(node: Node, _: Lowered) -> Arguments:
    op: Any = node.op
    return {"slices": [slice(taken.start, taken.stop, taken.step) for taken in op.ranges()]}


def _peers(node: Node, lowered: Lowered) -> Arguments:
    return {"peer_stats": [lowered(tensor) for tensor in node.peer_stats]}


def _batchnorm(node: Node, lowered: Lowered) -> Arguments:
    absent = () if "MOMENTUM" in node else ("in_running_mean", "in_running_var", "momentum")
    return _peers(node, lowered) | dict.fromkeys(absent)


def _dropout(node: Node, lowered: Lowered) -> Arguments:
    probability = dict(node.op)["dropout_probability"]
    if probability is not None and "Seed" in node:
        return {"dropout": (probability, lowered(node["Seed"]), lowered(node["Offset"]))}
    ports = [port for port in ("Dropout_mask", "Dropout_scale", "Dropout_scale_inv") if port in node]
    return {"dropout": tuple(lowered(node[port]) for port in ports)} if ports else {}


def _forward_attention(node: Node, lowered: Lowered) -> Arguments:
    dropout = {} if node.tag == "SDPA_MXFP8_FWD" else _dropout(node, lowered)
    return dropout | {"generate_stats": "Stats" in node}


_CONVOLUTION = f"pre_padding post_padding stride dilation math_mode=convolution_mode {_TYPE}"
_NORM = f"forward_phase=norm_forward_phase X=input SCALE BIAS EPSILON {_TYPE}"
_NORM_BACKWARD = f"DY=grad X=input SCALE MEAN INV_VARIANCE {_TYPE}"
_NORMALIZED = "Y MEAN INV_VARIANCE"
_GRADIENTS = "DX DSCALE DBIAS"
_ROTATION = f"FREQS output_scale rope_dim {_TYPE}"

_ATTENTION = (
    "Q K V attn_scale_value=attn_scale Attn_scale padding_mask=use_padding_mask SEQ_LEN_Q SEQ_LEN_KV SINK_TOKEN "
    f"diagonal_alignment max_total_seq_len_q max_total_seq_len_kv {_TYPE}"
)
_FORWARD = (
    f"{_ATTENTION} CU_SEQ_LEN_Q CU_SEQ_LEN_KV implementation unfuse_fma max_seq_len_kv=paged_attention_max_seq_len_kv "
    "Page_table_K=paged_attention_k_table Page_table_V=paged_attention_v_table"
)
_BACKWARD = f"{_ATTENTION} dO=dO Stats DSINK_TOKEN=dSink_token is_deterministic_algorithm=use_deterministic_algorithm"
_BAND = "left_bound=diagonal_band_left_bound right_bound=diagonal_band_right_bound"
_BOUNDS = "left_bound right_bound"
_SCORES = "Bias alibi_mask=use_alibi_mask RNG_DUMP"
_SOFTMAX = "Max=score_max Sum_exp=score_sum_exp stats_use_log2"
_DESCALES = "Descale_Q Descale_K Descale_V"
_AMAX_OF_GRADIENTS = "dQ dK dV Amax_dQ Amax_dK Amax_dV"

CALLS: Mapping[str, Call] = {
    "POINTWISE": Call(_pointwise_method, _TYPE, "OUT_0", _pointwise),
    "REDUCTION": Call("reduction", f"X=input Group_offset {_TYPE}", "Y", _mode("reduction_mode")),
    "MATMUL": Call("matmul", f"A=A B=B padding_value=padding {_TYPE}", "C"),
    "CONV_FPROP": Call("conv_fprop", f"X=image W=weight {_CONVOLUTION}", "Y"),
    "CONV_DGRAD": Call("conv_dgrad", f"DY=loss W=filter {_CONVOLUTION}", "DX"),
    "CONV_WGRAD": Call("conv_wgrad", f"X=image DY=loss {_CONVOLUTION}", "DW"),
    "RESHAPE": Call("reshape", "X=input reshape_mode", "Y"),
    "TRANSPOSE": Call("transpose", f"X=input permutation {_TYPE}", "Y"),
    "SLICE": Call("slice", f"X=input {_TYPE}", "Y", _slices),
    "CONCATENATE": Call(
        "concatenate",
        "axis in_place_index",
        "Y",
        lambda node, lowered: {"inputs": [lowered(tensor) for tensor in numbered(node.inputs)]},
    ),
    "ROPE": Call("rope", f"INPUT {_ROTATION}", "OUTPUT"),
    "ROPE_BWD": Call("rope_backward", f"DY=dY {_ROTATION}", "DX"),
    "BLOCK_SCALE_QUANTIZE": Call("block_scale_quantize", f"X=input block_size axis {_TYPE}", "Y scale"),
    "BLOCK_SCALE_DEQUANTIZE": Call(
        "block_scale_dequantize", f"X=input scale=descale block_size is_negative_scale {_TYPE}", "Y"
    ),
    "MOE_GROUPED_MATMUL": Call(
        "moe_grouped_matmul",
        "Token Weight FirstTokenOffset=first_token_offset TokenIndex=token_index TokenKs=token_ks "
        "TopKScores=top_k_scores top_k",
        "Output",
        _mode("moe_grouped_matmul_mode"),
    ),
    "MOE_GROUPED_MATMUL_BWD": Call(
        "moe_grouped_matmul_bwd", "DOutput Token FirstTokenOffset=first_token_offset", "DWeight"
    ),
    "LAYER_NORM": Call("layernorm", _NORM, _NORMALIZED),
    "ADA_LAYER_NORM": Call("adalayernorm", _NORM, _NORMALIZED),
    "INSTANCE_NORM": Call("instancenorm", _NORM, _NORMALIZED),
    "RMS_NORM": Call("rmsnorm", _NORM, "Y INV_VARIANCE"),
    "LAYER_NORM_BPROP": Call("layernorm_backward", _NORM_BACKWARD, _GRADIENTS),
    "ADA_LAYER_NORM_BPROP": Call("adalayernorm_backward", _NORM_BACKWARD, _GRADIENTS),
    "INSTANCE_NORM_BPROP": Call("instancenorm_backward", _NORM_BACKWARD, _GRADIENTS),
    "RMS_NORM_BPROP": Call(
        "rmsnorm_backward", _NORM_BACKWARD, _GRADIENTS, lambda node, _: {"has_dbias": "DBIAS" in node}
    ),
    "BATCHNORM": Call(
        "batchnorm",
        "X=input SCALE BIAS EPSILON PREV_RUNNING_MEAN=in_running_mean PREV_RUNNING_VAR=in_running_var "
        f"MOMENTUM {_TYPE}",
        f"{_NORMALIZED} NEXT_RUNNING_MEAN NEXT_RUNNING_VAR",
        _batchnorm,
    ),
    "BATCHNORM_INFERENCE": Call("batchnorm_inference", f"X=input MEAN INV_VARIANCE SCALE BIAS {_TYPE}", "Y"),
    "DBN": Call("batchnorm_backward", _NORM_BACKWARD, _GRADIENTS, _peers),
    "GENSTATS": Call("genstats", f"X=input {_TYPE}", "SUM SQ_SUM"),
    "SDPA": Call("sdpa", f"{_FORWARD} {_BAND} {_SCORES} {_SOFTMAX} Block_mask", "O Stats", _forward_attention),
    "SDPA_FP8_FWD": Call(
        "sdpa_fp8",
        f"{_FORWARD} {_BOUNDS} {_SCORES} {_SOFTMAX} {_DESCALES} Descale_S Scale_S Scale_O",
        "O Stats Amax_S Amax_O",
        _forward_attention,
    ),
    "SDPA_MXFP8_FWD": Call("sdpa_mxfp8", f"{_FORWARD} {_BAND} {_DESCALES}", "O Stats Amax_O", _forward_attention),
    "SDPA_BWD": Call("sdpa_backward", f"{_BACKWARD} O {_BAND} {_SCORES} dBias=dBias", "dQ dK dV", _dropout),
    "SDPA_FP8_BWD": Call(
        "sdpa_fp8_backward",
        f"{_BACKWARD} O {_BOUNDS} {_DESCALES} Descale_O Descale_dO=descale_dO Descale_S Descale_dP=descale_dP "
        "Scale_S Scale_dQ=scale_dQ Scale_dK=scale_dK Scale_dV=scale_dV Scale_dP=scale_dP",
        f"{_AMAX_OF_GRADIENTS} Amax_dP",
        _dropout,
    ),
    "SDPA_MXFP8_BWD": Call(
        "sdpa_mxfp8_backward",
        f"{_BACKWARD} O=o_f16 {_BOUNDS} {_DESCALES} Q_T=q_T K_T=k_T dO_T=dO_T dO_f16=dO_f16 Descale_Q_T=descale_q_T "
        "Descale_K_T=descale_k_T Descale_dO=descale_dO Descale_dO_T=descale_dO_T",
        _AMAX_OF_GRADIENTS,
        _dropout,
    ),
}
