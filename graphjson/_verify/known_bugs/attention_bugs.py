"""Lists the forms of attention that cuDNN accepts and then gets wrong."""

from graphjson._diagnostics.rules import attention, values
from graphjson._ir import Tensor, element_count
from graphjson._ir.strides import row_major, same_layout
from graphjson._ops.attention import (
    LARGEST_BATCH,
    Attention,
    BackwardAttention,
    ForwardAttention,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaMxfp8,
    SdpaMxfp8Backward,
)
from graphjson._ops.attention.ports import BIAS, DBIAS, DO, DSINK, STATS, K, O, Q
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.known_bugs.record import (
    FRONTEND,
    PYTORCH,
    RECORDED,
    RELEASE_NOTES,
    SM10X,
    SM90,
    TRANSFORMER_ENGINE,
    KnownBug,
    header,
)

_BLOCKLIST = f"{PYTORCH}/blob/001f694aef6f/aten/src/ATen/native/transformers/cuda/sdp_utils.cpp"
_PAD = "Set padding_mask and give the full lengths."


def _nested_offsets(facts: AttentionFacts) -> str | None:
    return next((port for port, t in facts.ragged.items() if t.ragged_offset and t.ragged_offset.ragged_offset), None)


def _has_permuted_stats(facts: AttentionFacts) -> bool:
    stats = facts.ports.get(STATS)
    if stats is None or stats.ragged_offset or stats.is_virtual:
        return False
    return not same_layout(stats.dim, stats.stride, row_major(stats.dim))


def _differ_in_layout(first: Tensor, second: Tensor) -> bool:
    skipped = int(first.ragged_offset is not None)  # offsets take the place of the batch stride
    return not same_layout(first.dim[skipped:], first.stride[skipped:], second.stride[skipped:])


def _has_head_major_stats(facts: AttentionFacts) -> bool:
    stats = facts.ragged.get(STATS)
    return stats is not None and facts.op.max_total_seq_len_q is not None and stats.stride[2] < facts.sizes.heads


def _may_split_the_keys(facts: AttentionFacts) -> bool:
    is_plain = not (facts.has_bounds or facts.is_paged or facts.is_ragged or facts.has_dropout)
    return is_plain and facts.node[O].data_type == "BFLOAT16" and facts.queries > 1 and facts.keys >= 4096


def _has_unequal_large_heads(facts: AttentionFacts) -> bool:
    return min(facts.widths) >= 128 and len(set(facts.widths)) == 2 and facts.widths != (192, 128)


def _drops(facts: AttentionFacts) -> bool:
    return facts.op.draws_random_numbers()


BUGS = (
    KnownBug(
        Attention, "ragged offsets are ragged themselves", _nested_offsets, RECORDED,
        "never receives the outer offsets, and reads the inner ones as if they were dense",
        seen_with=("9.19", "9.29"), way_round="Gather the offsets first.", is_avoided=True,
    ),
    KnownBug(
        Attention, f"the batch or the number of heads is above {LARGEST_BATCH}",
        lambda f: max(f.sizes.batch, f.sizes.heads) > LARGEST_BATCH, _BLOCKLIST, "fails at launch", Q,
        way_round="Split the batch or the heads.", is_confirmed=False, rule=attention.BATCH_TOO_LARGE,
        detail=lambda f: f"{f.sizes.batch} and {f.sizes.heads}",
    ),
    KnownBug(
        BackwardAttention, "dense Stats is not packed as [b,h,s,1]", _has_permuted_stats, f"{FRONTEND}/pull/304",
        "gives wrong gradients", STATS, fixed=(9, 26),
        way_round="Or give Stats the strides [h*s, s, 1, 1].", rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        ForwardAttention, "dense Stats is not packed as [b,h,s,1]", _has_permuted_stats, f"{FRONTEND}/pull/1023",
        "writes Stats as if it were packed", STATS, fixed=(9, 12),
        way_round="Or give Stats the strides [h*s, s, 1, 1].", rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        BackwardAttention, "Q is ragged and Stats is dense",
        lambda f: DSINK in f.ports and Q in f.ragged and STATS not in f.ragged,
        header("scaled_dot_product_flash_attention"), "gives a wrong DSINK_TOKEN", STATS, fixed=(9, 30),
        way_round="Or make Stats ragged.", rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        Attention, "a sequence has queries and no keys", None, f"{FRONTEND}/issues/943", "gives NaN rows",
        fixed=(9, 25), way_round="Or drop the sequence.", rule=values.NO_KEYS,
    ),
    KnownBug(
        Sdpa, "there is one query, K has fewer heads than Q, and Stats is ragged",
        lambda f: f.queries == 1 and f.is_grouped and STATS in f.ragged,
        "https://github.com/flashinfer-ai/flashinfer/pull/5245", "writes Stats for only one head of each group", STATS,
        since=(9, 26), seen_with=("9.26", "9.27"), gpus=SM10X, way_round="Declare two queries.", is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has one sequence, one head and one query",
        lambda f: f.sizes[:3] == (1, 1, 1), f"{FRONTEND}/issues/1071", "crashes while it makes the plan", Q,
        since=(9, 26), last=(9, 26), gpus=SM90, is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "backward has one query, no padding_mask and strongly negative scores",
        lambda f: f.queries == 1 and not f.op.padding_mask, f"{FRONTEND}/issues/1072", "gives NaN in dK and dV", Q,
        since=(9, 25), seen_with=("9.25.1", "9.26"), gpus=SM90, way_round=_PAD, is_confirmed=False,
    ),
    KnownBug(
        (SdpaFp8, SdpaMxfp8), "FP8 forward has a BFLOAT16 O, 4096 keys or more, and no bounds",
        _may_split_the_keys, f"{FRONTEND}/pull/414", "can store HALF bits in O, which read as nearly zero,", O,
        since=(9, 24), fixed=(9, 25), gpus=SM10X, way_round="Or make O HALF.", is_avoided=True,
    ),
    KnownBug(
        (SdpaMxfp8, SdpaMxfp8Backward), "attention is MXFP8", lambda _: True, f"{TRANSFORMER_ENGINE}/pull/3173",
        "can give infinities and NaN", since=(9, 23), fixed=(9, 23, 2), is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "ragged Stats is head-major and max_total_seq_len_q is set", _has_head_major_stats,
        f"{FRONTEND}/pull/462", "gets too little workspace and gives zero gradients", STATS,
        since=(9, 6), frontend_fixed=12700, way_round="Or make Stats token-major.",
    ),
    KnownBug(
        SdpaBackward, "backward has a Bias, a key length of 64 mod 128 and a row whose logsumexp is below -88.7",
        lambda f: BIAS in f.ports and f.keys % 128 == 64 and not f.op.padding_mask, f"{PYTORCH}/issues/196678",
        "gives NaN in dQ", BIAS, since=(9, 15, 1), fixed=(9, 26), gpus=SM90,
        way_round="Or pad the keys to a multiple of 128.",
    ),
    KnownBug(
        SdpaBackward, "dBias has the shape [1,1,1,s]",
        lambda f: DBIAS in f.ports and f.ports[DBIAS].dim[:3] == (1, 1, 1) and f.queries > 1,
        f"{TRANSFORMER_ENGINE}/pull/2537", "does not support the gradient, according to TransformerEngine,", DBIAS,
        seen_with=("9.18",), way_round="Ask for a dBias with a row for each query, and sum it.", is_confirmed=False,
    ),
    KnownBug(
        Sdpa, "one query has a causal mask and K has fewer heads than Q",
        lambda f: f.queries == 1 and f.op.right_bound == 0 and f.is_grouped, RELEASE_NOTES,
        "has a known issue with its results", "right_bound", since=(9, 10), last=(9, 18), seen_with=("9.18.1",),
        way_round="Decode with no causal mask.",
    ),
    KnownBug(
        BackwardAttention, "backward has one key", lambda f: f.keys == 1, RELEASE_NOTES, "does not support it", K,
        seen_with=("9.18.1",), way_round="Pad the keys and set padding_mask.",
    ),
    KnownBug(
        SdpaBackward, "backward has a key length that is not a multiple of 128, and no padding_mask",
        lambda f: f.keys % 128 and not (f.op.padding_mask or f.is_ragged), f"{FRONTEND}/releases/tag/v1.16.0",
        "makes illegal memory accesses in the replay of a CUDA graph", K, fixed=(9, 15, 1), frontend_fixed=11600,
        way_round="Or set padding_mask and give the full lengths.",
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "there are over 1024 keys, and a left_bound with no right_bound",
        lambda f: f.keys > 1024 and f.has_window and f.op.right_bound is None, f"{TRANSFORMER_ENGINE}/pull/2344",
        "gives NaN", "left_bound", since=(9, 14), fixed=(9, 14, 1), is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has a Bias of more than 2^31 elements",
        lambda f: BIAS in f.ports and element_count(f.ports[BIAS]) > 2**31,
        "https://github.com/openxla/xla/issues/36454", "makes an illegal memory access, for an unconfirmed cause,",
        BIAS, seen_with=("9.13.1",), way_round="Split the batch or the queries.", is_confirmed=False,
        detail=lambda f: f"{element_count(f.ports[BIAS]):,}",
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "attention has dropout", _drops, f"{PYTORCH}/pull/163903",
        "may fail in its heuristics, and so is blocked by PyTorch,", "dropout_probability",
        since=(9, 11), fixed=(9, 14), is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "a ragged backward has gaps between its sequences", lambda f: f.is_ragged and f.sizes.batch > 1,
        f"{TRANSFORMER_ENGINE}/issues/2186", "reads workspace that it has not initialized, and can give NaN,", Q,
        fixed=(9, 18), gpus=SM90, way_round="Or leave no gaps.",
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "one query has dropout", lambda f: f.queries == 1 and _drops(f), _BLOCKLIST,
        "is blocked by PyTorch", "dropout_probability", way_round="Decode with no dropout.", is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "backward has two different head sizes of 128 or more, other than 192 and 128",
        _has_unequal_large_heads, f"{FRONTEND}/pull/166", "has a bug", Q, since=(9, 11), fixed=(9, 13), gpus=SM90,
        is_avoided=True,
    ),
    KnownBug(
        BackwardAttention, "dO has other strides than O", lambda f: _differ_in_layout(f.ports[O], f.ports[DO]),
        f"{PYTORCH}/pull/141147", "reads dO with O's strides and gives wrong gradients", DO, fixed=(9, 5, 1),
        way_round="Or give dO the strides of O.", is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has one query", lambda f: f.queries == 1, f"{PYTORCH}/issues/138529", "fails", Q,
        last=(9, 5), way_round="Use a later cuDNN, or another kernel for one query.", is_confirmed=False,
    ),
)  # fmt: skip
