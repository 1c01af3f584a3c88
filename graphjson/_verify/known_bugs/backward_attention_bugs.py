"""Lists the forms of backward attention that cuDNN accepts and then gets wrong."""

from math import prod

from graphjson._diagnostics.rules import attention
from graphjson._ir import Tensor, element_count
from graphjson._ir.strides import same_layout
from graphjson._ops.attention import BackwardAttention, SdpaBackward
from graphjson._ops.attention.ports import BIAS, DBIAS, DO, DSINK, SINK, STATS, K, O, Q
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.known_bugs.record import (
    FRONTEND,
    PYTORCH,
    RELEASE_NOTES,
    SM8X_AND_SM12X,
    SM10X,
    SM90,
    TRANSFORMER_ENGINE,
    TRANSFORMER_ENGINE_ATTENTION,
    KnownBug,
    header,
    in_wheel,
)

_NODE = header("scaled_dot_product_flash_attention")
_PAD, _PACK = "Set padding_mask and give the full lengths.", "Give Stats the strides [h*s, s, 1, 1]."


def _differ_in_layout(first: Tensor, second: Tensor) -> bool:
    skipped = int(first.ragged_offset is not None)  # offsets take the place of the batch stride
    return not same_layout(first.dim[skipped:], first.stride[skipped:], second.stride[skipped:])


def _has_head_major_stats(facts: AttentionFacts) -> bool:
    stats = facts.ragged.get(STATS)
    return stats is not None and facts.op.max_total_seq_len_q is not None and stats.stride[2] < facts.sizes.heads


def _has_unequal_large_heads(facts: AttentionFacts) -> bool:
    return min(facts.widths) >= 128 and len(set(facts.widths)) == 2 and facts.widths != (192, 128)


def _has_ragged_queries_and_dense_stats(facts: AttentionFacts) -> bool:
    return DSINK in facts.ports and STATS not in facts.ragged and not facts.ragged.keys().isdisjoint((Q, O, DO))


BUGS = (
    KnownBug(
        BackwardAttention, "dense Stats is not packed as [b,h,s,1]", lambda f: f.has_permuted_stats,
        f"{FRONTEND}/pull/304", "gives wrong gradients", STATS, fixed=(9, 26), gpus=SM8X_AND_SM12X, way_round=_PACK,
        is_avoided=True, is_guarded=True, rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        BackwardAttention, "there is a dBias, and dense Stats is not packed as [b,h,s,1]",
        lambda f: f.has_permuted_stats and DBIAS in f.ports, f"{FRONTEND}/pull/304", "gives wrong gradients", STATS,
        fixed=(9, 26), gpus=SM10X, way_round=_PACK, is_avoided=True, is_guarded=True, rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        BackwardAttention, "Q is ragged and Stats is dense", _has_ragged_queries_and_dense_stats, _NODE,
        "gives a wrong DSINK_TOKEN", STATS, since=(9, 26), fixed=(9, 30), way_round="Make Stats ragged.",
        is_avoided=True, is_guarded=True, rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        BackwardAttention, "a ragged backward has a sink", lambda f: f.is_ragged and SINK in f.ports,
        f"{TRANSFORMER_ENGINE}/issues/3249", "can read out of bounds and give a wrong DSINK_TOKEN", SINK,
        since=(9, 13), fixed=(9, 26), is_avoided=True, is_guarded=True,
    ),
    KnownBug(
        SdpaBackward, "a ragged backward has a key head size of 193 to 256 and a value head size of 65 to 128",
        lambda f: f.is_16_bit and Q in f.ragged and 192 < f.widths[0] <= 256 and 64 < f.widths[1] <= 128,
        "cudnn/sdpa/bwd/backend_guard.py", "skips half of the keys and gives wrong gradients", Q, fixed=(9, 25, 1),
        seen_with=("9.16", "later"), gpus=SM90, engines=(6,), way_round="Use dense tensors with padding_mask.",
        is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has two different head sizes of 128 or more, other than 192 and 128",
        _has_unequal_large_heads, f"{FRONTEND}/pull/166", "has a bug", Q, since=(9, 11), fixed=(9, 13), gpus=SM90,
        is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has two different head sizes of 128 or more, other than 192 and 128",
        _has_unequal_large_heads, TRANSFORMER_ENGINE_ATTENTION, "is still blocked by TransformerEngine", Q,
        since=(9, 13), gpus=SM90, way_round="Pad V to the head size of K.", is_confirmed=False,
    ),
    KnownBug(
        BackwardAttention, "dO has other strides than O", lambda f: _differ_in_layout(f.ports[O], f.ports[DO]),
        f"{PYTORCH}/pull/141147", "reads dO with O's strides and gives wrong gradients", DO, fixed=(9, 5, 1),
        way_round="Give dO the strides of O.", is_avoided=True,
    ),
    KnownBug(
        BackwardAttention, "a ragged dO has other strides than O",
        lambda f: DO in f.ragged and _differ_in_layout(f.ports[DO], f.ports[O]), "cudnn/sdpa/fwd/torch_op.py",
        "gives wrong gradients", DO, since=(9, 5, 1), gpus=SM8X_AND_SM12X, engines=(7,),
        way_round="Give dO the strides of O.", is_avoided=True,
    ),
    KnownBug(
        SdpaBackward, "backward has one sequence, one head and one query",
        lambda f: f.sizes[:3] == (1, 1, 1), f"{FRONTEND}/issues/1071", "crashes the process while it builds the plan",
        Q, since=(9, 26), last=(9, 26), gpus=SM90, way_round="Use cuDNN 9.29 or later.", is_confirmed=False,
        is_avoided=True, crashes=True,
    ),
    KnownBug(
        SdpaBackward, "backward has one query, no padding_mask and strongly negative scores",
        lambda f: f.queries == 1 and not f.op.padding_mask, f"{FRONTEND}/issues/1072", "gives NaN in dK and dV", Q,
        seen_with=("9.25.1", "9.26"), gpus=SM90, way_round=_PAD, is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "backward has one query", lambda f: f.queries == 1, f"{PYTORCH}/issues/138529", "fails", Q,
        last=(9, 5), way_round="Use a later cuDNN, or another kernel for one query.", is_confirmed=False,
    ),
    KnownBug(
        BackwardAttention, "backward has one key", lambda f: f.keys == 1 and f.queries > 1, RELEASE_NOTES,
        "does not support it", K, seen_with=("9.18.1",), way_round="Pad the keys and set padding_mask.",
    ),
    KnownBug(
        SdpaBackward, "ragged Stats is head-major and max_total_seq_len_q is set", _has_head_major_stats,
        f"{FRONTEND}/pull/462", "gets too little workspace and gives zero gradients", STATS,
        since=(9, 6), frontend_fixed=12700, way_round="Make Stats token-major.",
    ),
    KnownBug(
        SdpaBackward, "backward has a Bias, a key length of 64 mod 128 and a row whose logsumexp is below -88.7",
        lambda f: BIAS in f.ports and f.keys % 128 == 64 and not f.op.padding_mask, f"{PYTORCH}/issues/196678",
        "gives NaN in dQ", BIAS, since=(9, 15, 1), fixed=(9, 26), gpus=SM90,
        way_round="Pad the keys to a multiple of 128.",
    ),
    KnownBug(
        SdpaBackward, "dBias has the shape [1,1,1,s]",
        lambda f: DBIAS in f.ports and f.ports[DBIAS].dim[:3] == (1, 1, 1) and f.queries > 1,
        f"{TRANSFORMER_ENGINE}/pull/2537", "does not support the gradient, according to TransformerEngine,", DBIAS,
        seen_with=("9.18",), way_round="Ask for a dBias with a row for each query, and sum it.", is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "backward has a key length that is not a multiple of 128, and no padding_mask",
        lambda f: f.keys % 128 and not (f.op.padding_mask or f.is_ragged), f"{FRONTEND}/releases/tag/v1.16.0",
        "makes illegal memory accesses in the replay of a CUDA graph", K, fixed=(9, 15, 1), frontend_fixed=11600,
        way_round=_PAD,
    ),
    KnownBug(
        SdpaBackward, "backward has a Bias of more than 2^31 elements",
        lambda f: BIAS in f.ports and element_count(f.ports[BIAS]) > 2**31,
        "https://github.com/openxla/xla/issues/36454", "makes an illegal memory access, for an unconfirmed cause,",
        BIAS, seen_with=("9.13.1",), way_round="Split the batch or the queries.", is_confirmed=False,
        detail=lambda f: f"{element_count(f.ports[BIAS]):,}",
    ),
    KnownBug(
        SdpaBackward, "a ragged backward has gaps between its sequences", lambda f: f.is_ragged and f.sizes.batch > 1,
        f"{TRANSFORMER_ENGINE}/issues/2186", "reads workspace that it has not initialized, and can give NaN,", Q,
        fixed=(9, 18), gpus=SM90, way_round="Leave no gaps.",
    ),
    KnownBug(
        SdpaBackward, "a deterministic ragged backward has 2^30 scores or more",
        lambda f: f.is_ragged and f.op.is_deterministic_algorithm and prod(f.sizes[:4]) >= 2**30,
        in_wheel("transformer-engine", "2.21.0", "dot_product_attention/utils.py"),
        "asks for 128 GiB of workspace or more", "is_deterministic_algorithm", gpus=SM90,
        way_round="Split the batch, or do without the deterministic algorithm.", is_confirmed=False,
    ),
    KnownBug(
        SdpaBackward, "raw scores are in the negative thousands", None, f"{FRONTEND}/issues/744",
        "loses about 7% of dQ and dK", gpus=SM10X, way_round="Keep the scores nearer to zero.", is_confirmed=False,
    ),
)  # fmt: skip
