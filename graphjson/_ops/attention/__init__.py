"""Scaled dot-product attention: forward and backward, in 16 bits, FP8 and MXFP8.

The declarations hold what gives a node its meaning. What cuDNN supports is checked in `_verify.attention`.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import attention, shapes
from graphjson._ir.dtypes import FLOATS, FP8, INDEX_TYPES, DataType
from graphjson._ir.op import (
    Findings,
    HexFloat,
    Inferred,
    Int,
    Node,
    Op,
    Ports,
    Traits,
    attribute,
    exclude,
    fault,
    operand,
    present,
    require,
    shaped,
)
from graphjson._ir.strides import Dims, as_column, broadcasts_to
from graphjson._ops.block_scale import block_counts, covers
from graphjson._ops.traits import Needs, Rank, Scalars, Typed, all_or_none

LENGTH_PORTS = "SEQ_LEN_Q SEQ_LEN_KV CU_SEQ_LEN_Q CU_SEQ_LEN_KV"
DATA_PORTS = "Q K V O dO dQ dK dV"
#: Ports with a row for each query token, and for each key token.
QUERY_SIDE = "Q O dO dQ Q_T dO_T dO_f16 Stats Max Sum_exp"
KEY_SIDE = "K V dK dV K_T"
#: A larger batch passes cuDNN's checks and fails at launch.
LARGEST_BATCH = 65535
MX_BLOCK = 32
MASK_TILE = 128

_SHARED_INPUTS = "Attn_scale Bias SEQ_LEN_Q SEQ_LEN_KV Seed Offset Dropout_mask Dropout_scale SINK_TOKEN"
_FORWARD_INPUTS = f"{_SHARED_INPUTS} CU_SEQ_LEN_Q CU_SEQ_LEN_KV Page_table_K Page_table_V Block_mask"
_FORWARD_OUTPUTS = "Stats Max Sum_exp RNG_DUMP"
_BACKWARD_INPUTS = f"{_SHARED_INPUTS} Dropout_scale_inv"
_FP8_FORWARD_FACTORS = "Descale_Q Descale_K Descale_V Descale_S Scale_S Scale_O"
_FP8_BACKWARD_FACTORS = (
    "Descale_Q Descale_K Descale_V Descale_O Descale_dO Descale_S Descale_dP "
    "Scale_S Scale_dQ Scale_dK Scale_dV Scale_dP"
)
_MX_FORWARD_SCALES = "Descale_Q Descale_K Descale_V"
_MX_BACKWARD_SCALES = f"{_MX_FORWARD_SCALES} Descale_Q_T Descale_K_T Descale_dO Descale_dO_T"
_TOTALS = frozenset({"max_total_seq_len_q", "max_total_seq_len_kv"})
_WIDE_TYPES = frozenset({"HALF", "BFLOAT16", "FLOAT"})


class Sizes(NamedTuple):
    batch: int
    heads: int
    query_length: int
    key_length: int
    key_width: int
    value_width: int


_DIM_RULES: dict[str, Callable[[Sizes, Node], Dims]] = {
    "O dO dO_T dO_f16": lambda s, _: (s.batch, s.heads, s.query_length, s.value_width),
    "Stats Max Sum_exp": lambda s, _: (s.batch, s.heads, s.query_length, 1),
    "Q_T dQ": lambda _, node: node["Q"].dim,
    "K_T dK": lambda _, node: node["K"].dim,
    "dV": lambda _, node: node["V"].dim,
    "dBias": lambda _, node: node["dBias"].dim or node["Bias"].dim,
    "SEQ_LEN_Q SEQ_LEN_KV": lambda s, _: (s.batch, 1, 1, 1),
    "CU_SEQ_LEN_Q CU_SEQ_LEN_KV": lambda s, _: (s.batch + 1, 1, 1, 1),
    "SINK_TOKEN DSINK_TOKEN": lambda s, _: (1, s.heads, 1, 1),
    "RNG_DUMP": lambda s, _: s[:4],
    "Block_mask": lambda s, _: (s.batch, s.heads, *block_counts(s[2:4], (MASK_TILE, MASK_TILE * 8))),
    "Page_table_K": lambda s, node: (s.batch, 1, node["Page_table_K"].dim[2], 1),
    "Page_table_V": lambda s, node: (s.batch, 1, node["Page_table_V"].dim[2], 1),
}
#: The shape that Q, K and V give each other port, input or output.
_DIMS = {port: rule for ports, rule in _DIM_RULES.items() for port in ports.split()}


class Attention(Op):
    """What every attention node shares."""

    traits: ClassVar[Traits] = (
        Needs("Dropout_mask", "Dropout_scale"),
        all_or_none("Seed Offset"),
        Rank("Q K V Page_table_K Page_table_V Bias", 4, 4),
        Scalars("Attn_scale Seed Offset Dropout_scale Dropout_scale_inv"),
        Typed(f"{LENGTH_PORTS} Seed Offset", INDEX_TYPES),
        Typed("Stats SINK_TOKEN", {"FLOAT"}),
        Typed("O dQ dK dV dO_f16 dBias Max Sum_exp DSINK_TOKEN", FLOATS | FP8),
        Typed("Page_table_K Page_table_V", {"INT32"}),
        Typed("Block_mask", {"UINT8"}),
    )
    ragged_ports = frozenset(f"{QUERY_SIDE} {KEY_SIDE} Page_table_K Page_table_V".split())
    optional_keys = _TOTALS
    is_attention = True

    attn_scale_value: HexFloat | None = attribute("Multiplies the scores; null takes Attn_scale, or else 1.", None)
    padding_mask: bool = attribute("Whether only the tokens within each sequence's length take part.", False)
    left_bound: Int | None = attribute("A query sees this many keys up to and with the diagonal; null is all.", None)
    right_bound: Int | None = attribute("A query sees this many keys past the diagonal: 0 is causal, null all.", None)
    diagonal_alignment: Literal["TOP_LEFT", "BOTTOM_RIGHT"] = attribute(
        "The corner of the scores that the bounds' diagonal starts from.", "TOP_LEFT"
    )
    dropout_probability: HexFloat | None = attribute("Dropout drawn from Seed and Offset; null is none.", None)
    max_total_seq_len_q: Int | None = attribute("The most query tokens in a ragged batch.", None)
    max_total_seq_len_kv: Int | None = attribute("The most key tokens in a ragged batch.", None)

    def sizes(self, node: Node) -> Sizes:
        batch, heads, query_length, key_width = node.inputs["Q"].dim
        return Sizes(batch, heads, query_length, self._key_length(node), key_width, node.inputs["V"].dim[3])

    def _key_length(self, node: Node) -> int:
        return node["K"].dim[2]

    def check_ports(self, node: Node) -> Findings:
        if self.attn_scale_value is not None:
            yield from exclude(node, "Attn_scale", "a node with attn_scale_value")
        if self.dropout_probability is not None:
            yield from exclude(node, "Dropout_mask", "a node with dropout_probability")
            if not 0 <= self.dropout_probability < 1:
                message = f"dropout_probability is {self.dropout_probability:g}, but must be from 0 to below 1"
                yield fault(shapes.ATTRIBUTE_VALUE, node, "dropout_probability", message)
            elif self.dropout_probability:
                yield from require(node, "Seed Offset", "dropout_probability")
        if self.padding_mask:
            sides = [side for side in ("SEQ_LEN_Q", "SEQ_LEN_KV") if f"CU_{side}" not in node.inputs]
            yield from require(node, " ".join(sides), "padding_mask")

    def check(self, node: Node) -> Findings:
        sizes = self.sizes(node)
        # One disagreement among Q, K and V would be repeated by every other port.
        if mismatch := _check_keys_or_values(node, "K", sizes) or _check_keys_or_values(node, "V", sizes):
            yield mismatch
            return
        for port, tensor in node.inputs.items():
            if port in _DIMS:
                wanted = _DIMS[port](sizes, node)
                if tensor.dim != wanted and not ("SEQ_LEN" in port and as_column(tensor.dim) == wanted):
                    message = f"{shaped(node, port)}, but Q, K and V call for {list(wanted)}"
                    yield fault(attention.ATTENTION_SHAPES, node, port, message, f"Give {port} dim {list(wanted)}.")
        scores = sizes[:4]
        for port, tensor in present(node, "Bias Dropout_mask dBias"):
            if tensor.dim and not broadcasts_to(tensor.dim, scores):
                message = f"{shaped(node, port)}, which does not broadcast to the scores, {list(scores)}"
                yield fault(attention.ATTENTION_SHAPES, node, port, message)

    def infer(self, node: Node) -> Mapping[str, Inferred]:
        sizes = self.sizes(node)
        return {
            port: Inferred(
                _DIMS[port](sizes, node) if port in _DIMS else (1, 1, 1, 1),
                data_type="FLOAT" if port == "Stats" else None,
            )
            for port in node.outputs
        }


def _check_keys_or_values(node: Node, port: str, sizes: Sizes) -> Finding | None:
    batch, heads, length, width = node.inputs[port].dim
    table = node.inputs.get(f"Page_table_{port}")
    if port == "K" and width != sizes.key_width:
        problem = f"its head size is not Q's, {sizes.key_width}"
    elif sizes.heads % heads:
        problem = f"its {heads} heads do not divide Q's {sizes.heads}"
    elif table is None and batch != sizes.batch:
        problem = f"its batch is not Q's, {sizes.batch}"
    elif table is None and length != sizes.key_length:
        problem = f"its length is not the keys', {sizes.key_length}"
    elif table is not None and table.dim[2] * length < sizes.key_length:
        problem = f"{table.dim[2]} pages of {length} tokens do not hold {sizes.key_length} keys"
    else:
        return None
    return fault(attention.ATTENTION_SHAPES, node, port, f"{shaped(node, port)}, but {problem}")


def mx_block(node: Node, port: str) -> Dims:
    """The extent, on each axis of its operand, of what one MXFP8 scale on a Descale port covers."""
    along_tokens = port.endswith("_T") or (port == "Descale_V" and "dO" not in node)
    return (1, 1, MX_BLOCK, 1) if along_tokens else (1, 1, 1, MX_BLOCK)


class _BlockScales(Typed):
    """MXFP8: each Descale_X holds one tiled E8M0 scale for each 32 elements of X."""

    def check(self, node: Node) -> Findings:
        for port, scale in present(node, self.ports):
            scaled = port.removeprefix("Descale_")
            block = mx_block(node, port)
            if scale.reordering_type != "F8_128x4":
                message = f"{operand(node, port)} has reordering_type {scale.reordering_type}, but must have F8_128x4"
                yield fault(shapes.OPERAND_TYPE, node, port, message, "Tile the scales as F8_128x4.")
            elif len(node[scaled].dim) == 4 and not covers(scale, counts := block_counts(node[scaled].dim, block)):
                message = f"{shaped(node, port)}, but {scaled} has {list(counts)} blocks of {MX_BLOCK}"
                yield fault(attention.ATTENTION_SHAPES, node, port, message)


class ForwardAttention(Attention):
    optional_keys = _TOTALS | {"compute_data_type", "stats_use_log2", "rescale_threshold"}
    omitted_when_unset = frozenset({"rescale_threshold"})

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)
    alibi_mask: bool = attribute("Whether each head adds its ALiBi slope times the distance to the key.", False)
    generate_stats: bool | None = attribute("Whether Stats, the log-sum-exp of each row, is an output.", False)
    stats_use_log2: bool = attribute("Whether Stats is in base 2.", False)
    max_seq_len_kv: Int | None = attribute("The longest key sequence of a paged cache; null derives it.", None)
    mma_core_mode: Literal["HALF", "FP8_E4M3", "FP8_E5M2"] = attribute("HALF for all but FP8 data.", "HALF")
    implementation: Literal["COMPOSITE", "UNIFIED"] = attribute(
        "How the writer's cuDNN chose to build the node; it does not change the meaning.", "UNIFIED"
    )
    unfuse_fma: bool = attribute("Whether the softmax rounds between its multiply and its add.", False)
    is_mxfp8: bool = attribute("Repeats what the tag says.", False)
    rescale_threshold: HexFloat | None = attribute("The writer's CUDNN_RESCALE_THRESHOLD.", None)

    def _key_length(self, node: Node) -> int:
        if "Page_table_K" not in node.inputs and "Page_table_V" not in node.inputs:
            return super()._key_length(node)
        if self.max_seq_len_kv is not None:
            return self.max_seq_len_kv
        unpaged = [node[port].dim[2] for port in "KV" if f"Page_table_{port}" not in node]
        scores = [tensor.dim[-1] for _, tensor in present(node, "Bias RNG_DUMP") if tensor.dim]
        if stated := unpaged or scores:
            return stated[0]
        return min(node[f"Page_table_{port}"].dim[2] * node[port].dim[2] for port in "KV")

    def check_ports(self, node: Node) -> Findings:
        yield from super().check_ports(node)
        if self.generate_stats:
            yield from require(node, "Stats", "generate_stats")
        else:
            yield from exclude(node, "Stats", "a node without generate_stats")
        for totals in ("CU_SEQ_LEN_Q", "CU_SEQ_LEN_KV"):
            if totals in node.inputs:
                yield from exclude(node, totals.removeprefix("CU_"), f"a node with {totals}")
        if self.max_seq_len_kv is not None and self.max_seq_len_kv < 1:
            yield fault(shapes.ATTRIBUTE_VALUE, node, "max_seq_len_kv", "max_seq_len_kv must be positive")


class Sdpa(ForwardAttention):
    """O = softmax(mask(Q @ K^T * scale + Bias)) @ V, for Q [b,hq,sq,d], K [b,hk,skv,d] and V [b,hv,skv,dv]."""

    tag = "SDPA"
    inputs = Ports("Q K V", optional=_FORWARD_INPUTS)
    outputs = Ports("O", optional=_FORWARD_OUTPUTS)
    traits = (*Attention.traits, Typed("Q K V", _WIDE_TYPES))


class SdpaFp8(ForwardAttention):
    """SDPA on FP8 data, with one scale factor for each tensor."""

    tag = "SDPA_FP8_FWD"
    inputs = Ports(f"Q K V {_FP8_FORWARD_FACTORS}", optional=_FORWARD_INPUTS)
    outputs = Ports("O", optional=f"{_FORWARD_OUTPUTS} Amax_S Amax_O")
    traits = (
        *Attention.traits,
        Scalars(_FP8_FORWARD_FACTORS),
        Typed(_FP8_FORWARD_FACTORS, FLOATS),
        Typed("Q K V", FP8),
    )

    mma_core_mode: Literal["FP8_E4M3", "FP8_E5M2"] = attribute("FP8_E4M3, also for E5M2 data.", "FP8_E4M3")


class SdpaMxfp8(ForwardAttention):
    """SDPA on FP8 data, with a scale for each 32 elements: along the features of Q and K, and the tokens of V."""

    tag = "SDPA_MXFP8_FWD"
    inputs = Ports(f"Q K V {_MX_FORWARD_SCALES}", optional=_FORWARD_INPUTS)
    outputs = Ports("O", optional=f"{_FORWARD_OUTPUTS} Amax_O")
    traits = (*Attention.traits, _BlockScales(_MX_FORWARD_SCALES, {"FP8_E8M0"}), Typed("Q K V", FP8))

    mma_core_mode: Literal["FP8_E4M3", "FP8_E5M2"] = attribute("FP8_E4M3, also for E5M2 data.", "FP8_E4M3")
    is_mxfp8: bool = attribute("Repeats what the tag says.", True)


class BackwardAttention(Attention):
    traits: ClassVar[Traits] = (Needs("DSINK_TOKEN", "SINK_TOKEN"), *Attention.traits)

    is_deterministic_algorithm: bool = attribute("Whether the order of the additions is fixed.", False)

    def check_ports(self, node: Node) -> Findings:
        yield from super().check_ports(node)
        if "dBias" in node and not node["dBias"].dim:
            yield from require(node, "Bias", "a dBias with no dim")


class SdpaBackward(BackwardAttention):
    """The gradients of SDPA, from its O and Stats."""

    tag = "SDPA_BWD"
    inputs = Ports("Q K V O dO Stats", optional=_BACKWARD_INPUTS)
    outputs = Ports("dQ dK dV", optional="dBias RNG_DUMP DSINK_TOKEN")
    traits = (*BackwardAttention.traits, Typed("Q K V O dO", _WIDE_TYPES))
    optional_keys = frozenset()

    alibi_mask: bool = attribute("Whether each head adds its ALiBi slope times the distance to the key.", False)


class Fp8BackwardAttention(BackwardAttention):
    optional_keys = _TOTALS | {"rescale_threshold"}
    omitted_when_unset = frozenset({"rescale_threshold"})

    compute_data_type: DataType | None = attribute("The type to compute in; null takes the context's.", None)
    is_mxfp8: bool = attribute("Repeats what the tag says.", False)
    rescale_threshold: HexFloat | None = attribute("The writer's CUDNN_RESCALE_THRESHOLD.", None)


class SdpaFp8Backward(Fp8BackwardAttention):
    """The gradients of SDPA_FP8_FWD. Each Amax is taken before its Scale is applied."""

    tag = "SDPA_FP8_BWD"
    inputs = Ports(f"Q K V O dO Stats {_FP8_BACKWARD_FACTORS}", optional=_BACKWARD_INPUTS)
    outputs = Ports("dQ dK dV", optional="Amax_dQ Amax_dK Amax_dV Amax_dP DSINK_TOKEN")
    traits = (
        *BackwardAttention.traits,
        Scalars(_FP8_BACKWARD_FACTORS),
        Typed(_FP8_BACKWARD_FACTORS, FLOATS),
        Typed("Q K V dO", FP8),
    )


class SdpaMxfp8Backward(Fp8BackwardAttention):
    """The gradients of SDPA_MXFP8_FWD. The _T ports hold the same values, quantized along the tokens."""

    tag = "SDPA_MXFP8_BWD"
    inputs = Ports(f"Q K V O dO Stats Q_T K_T dO_T dO_f16 {_MX_BACKWARD_SCALES}", optional=_BACKWARD_INPUTS)
    outputs = Ports("dQ dK dV", optional="Amax_dQ Amax_dK Amax_dV DSINK_TOKEN")
    traits = (
        *BackwardAttention.traits,
        _BlockScales(_MX_BACKWARD_SCALES, {"FP8_E8M0"}),
        Typed("Q K V dO Q_T K_T dO_T", FP8),
    )

    is_mxfp8: bool = attribute("Repeats what the tag says.", True)
