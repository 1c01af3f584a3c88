"""Lists the forms of forward attention that cuDNN accepts and then gets wrong, and those of both directions."""

from graphjson._diagnostics.rules import attention, values
from graphjson._ops.attention import (
    LARGEST_BATCH,
    Attention,
    ForwardAttention,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaFp8Backward,
    SdpaMxfp8,
    SdpaMxfp8Backward,
)
from graphjson._ops.attention.ports import BIAS, BLOCK_MASK, MAX, SINK, STATS, SUM_EXP, K, O, Q, V
from graphjson._ops.attention.score_mod import ScoreModAttention
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.known_bugs.record import (
    BLACKWELL,
    FRONTEND,
    JAX,
    PYTORCH,
    PYTORCH_ATTENTION,
    RECORDED,
    RELEASE_NOTES,
    SM10X,
    SM12X,
    SM90,
    TRANSFORMER_ENGINE,
    TRANSFORMER_ENGINE_ATTENTION,
    Gpus,
    KnownBug,
    header,
)

_GUARD, _SURFACE = "cudnn/sdpa/fwd/backend_guard.py", header("sdpa_support_surface")
_SM100_AND_SM103 = Gpus("SM100 and SM103", [100, 103])
_TWO_QUERIES = "Declare two queries."

# Each family of kernels has one number under COMPOSITE and another under UNIFIED. NVIDIA found the same faults under
# both wherever it tried both, so a bug of one counts for the other.
_HOPPER, _BLACKWELL, _SM12X = (2, 9), (3, 10, 16, 18), (4, 11)


def _boolean_capture(facts: AttentionFacts) -> str | None:
    return next((port for port, tensor in facts.captures.items() if tensor.data_type == "BOOLEAN"), None)


def _nested_offsets(facts: AttentionFacts) -> str | None:
    return next((port for port, t in facts.ragged.items() if t.ragged_offset and t.ragged_offset.ragged_offset), None)


def _decodes(facts: AttentionFacts) -> bool:
    return facts.is_16_bit and facts.queries == 1


def _decodes_large_groups_from_pages(facts: AttentionFacts) -> bool:
    is_large = facts.sizes.heads > 16 * facts.node[K].dim[1] and 64 < facts.widths[0] <= 128 and facts.keys > 256
    return _decodes(facts) and facts.is_paged and Q not in facts.ragged and is_large


def _decodes_densely_from_ragged_keys(facts: AttentionFacts) -> bool:
    is_mixed = Q not in facts.ragged and (K in facts.ragged or V in facts.ragged)
    return _decodes(facts) and is_mixed and facts.is_grouped and not facts.is_paged


def _decodes_fp8_from_pages(facts: AttentionFacts) -> bool:
    is_dense_decode = facts.queries == 1 and facts.is_paged and Q not in facts.ragged
    return is_dense_decode and facts.widths == (128, 128) and facts.node[O].data_type == "BFLOAT16"


def _decodes_unpadded_fp8(facts: AttentionFacts) -> bool:
    return (
        facts.queries == 1 and not (facts.op.padding_mask or facts.is_paged) and facts.widths in ((64, 64), (128, 128))
    )


def _drops(facts: AttentionFacts) -> bool:
    return facts.op.draws_random_numbers()


#: One query.
DECODING = (
    KnownBug(
        Sdpa, "one query is ragged, K and V are paged, and the head size is 128",
        lambda f: _decodes(f) and f.is_paged and Q in f.ragged and f.widths[0] == 128, _GUARD,
        "gives a wrong O for sequences of more than one page", Q, seen_with=("9.28.1", "later"), gpus=SM10X,
        engines=_BLACKWELL, way_round=_TWO_QUERIES, is_avoided=True,
    ),
    KnownBug(
        Sdpa, "one dense query reads over 256 paged keys, in groups of over 16 heads of size 65 to 128",
        _decodes_large_groups_from_pages, _GUARD, "gives a wrong O", Q, seen_with=("9.28.1", "9.29"), gpus=SM10X,
        engines=_BLACKWELL, is_avoided=True,
    ),
    KnownBug(
        Sdpa, "one dense query reads ragged keys, and K has fewer heads than Q", _decodes_densely_from_ragged_keys,
        _GUARD, "gives a wrong O for some sequences, or hangs,", Q, seen_with=("9.28.1", "later"), gpus=SM10X,
        engines=_BLACKWELL, way_round="Make Q and O ragged too, or declare two queries.", is_avoided=True,
    ),
    KnownBug(
        Sdpa, "16-bit attention has one query", _decodes, f"{PYTORCH}/pull/194927",
        "gives wrong results, most of all for very negative scores,", Q, since=(9, 19), fixed=(9, 25, 1),
        backported=(9, 24, 1), gpus=Gpus("SM10x and SM11x", range(100, 120)), way_round=_TWO_QUERIES, is_avoided=True,
    ),
    KnownBug(
        Sdpa, "there is one query, K has fewer heads than Q, and Stats is ragged",
        lambda f: f.queries == 1 and f.is_grouped and STATS in f.ragged, f"{FRONTEND}/issues/1083",
        "writes Stats for only one head of each group", STATS, seen_with=("9.26", "9.27", "an early 9.28"),
        way_round="Make Stats dense, or declare two queries.", is_avoided=True,
    ),
    KnownBug(
        Sdpa, "one query has a causal mask and K has fewer heads than Q",
        lambda f: f.queries == 1 and f.op.right_bound == 0 and f.is_grouped, RELEASE_NOTES,
        "has a known issue with its results", "right_bound", since=(9, 10), seen_with=("9.18.1",),
        way_round="Decode with no causal mask, which hides nothing from the last query.", is_avoided=True,
    ),
    KnownBug(
        SdpaFp8, "FP8 attention has one query, no padding_mask, a head size of 64 or 128, and very negative scores",
        _decodes_unpadded_fp8, _GUARD, "gives an O of zeros and infinite Stats", Q, fixed=(9, 25, 1),
        seen_with=("9.21.1", "later"), gpus=_SM100_AND_SM103, way_round="Set padding_mask and give the full lengths.",
        is_avoided=True,
    ),
    KnownBug(
        SdpaFp8, "FP8 attention has one dense query, paged keys, a head size of 128 and a BFLOAT16 O",
        _decodes_fp8_from_pages, _GUARD, "gives a wrong O", O, fixed=(9, 25, 1), seen_with=("9.24", "9.25.0"),
        gpus=_SM100_AND_SM103, engines=_BLACKWELL, way_round="Make O HALF.", is_avoided=True,
    ),
    KnownBug(
        SdpaMxfp8, "MXFP8 attention has one query and no sink",
        lambda f: f.queries == 1 and SINK not in f.ports and not f.is_paged, _GUARD,
        "crashes the process while it builds the plan", Q, fixed=(9, 29), seen_with=("9.23.1", "later"), gpus=SM10X,
        way_round=_TWO_QUERIES, is_avoided=True, crashes=True,
    ),
    KnownBug(
        Sdpa, "there is one query, and the call overrides the shapes", None, "cudnn_frontend/plans.h",
        "ignores the new key length", since=(9, 21), last=(9, 30), engines=(8,), knobs=(("STREAM_K", 1),),
        way_round="Set is_override_shape_enabled, with which cudnn-frontend 1.35.1 passes over that plan.",
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "one query has dropout", lambda f: f.queries == 1 and _drops(f), PYTORCH_ATTENTION,
        "is blocked by PyTorch", "dropout_probability", way_round="Decode with no dropout.", is_confirmed=False,
    ),
)  # fmt: skip

OTHERS = (
    KnownBug(
        Attention, "ragged offsets are ragged themselves", _nested_offsets, RECORDED,
        "never receives the outer offsets, and reads the inner ones as if they were dense",
        seen_with=("9.19", "9.29"), way_round="Gather the offsets first.", is_avoided=True,
    ),
    KnownBug(
        Attention, f"the batch or the number of heads is above {LARGEST_BATCH}",
        lambda f: max(f.sizes.batch, f.sizes.heads) > LARGEST_BATCH, PYTORCH_ATTENTION, "fails at launch", Q,
        way_round="Split the batch or the heads.", is_confirmed=False, rule=attention.BATCH_TOO_LARGE,
        detail=lambda f: f"{f.sizes.batch} and {f.sizes.heads}",
    ),
    KnownBug(
        ForwardAttention, "dense Stats is not packed as [b,h,s,1]", lambda f: f.has_permuted_stats,
        f"{FRONTEND}/pull/1023", "writes Stats as if it were packed", STATS, fixed=(9, 12),
        way_round="Give Stats the strides [h*s, s, 1, 1].", is_avoided=True, rule=attention.STATS_LAYOUT,
    ),
    KnownBug(
        Sdpa, "16-bit attention has a FLOAT Bias", lambda f: f.is_16_bit and "FLOAT" in f.bias_types, _GUARD,
        "faults with a misaligned address", BIAS, since=(9, 28), gpus=SM10X, engines=_BLACKWELL,
        knobs=(("TILE_N", 1),), way_round="Give Bias the type of Q.", is_avoided=True,
    ),
    KnownBug(
        ForwardAttention, "the head size of K is at most 128 and that of V is larger",
        lambda f: f.widths[0] <= 128 < f.widths[1], f"{FRONTEND}/issues/2401", "computes O from K in place of V", V,
        since=(9, 23, 1), fixed=(9, 29), gpus=SM10X, engines=_BLACKWELL, is_avoided=True,
    ),
    KnownBug(
        (SdpaFp8, SdpaMxfp8), "FP8 attention has several queries", lambda f: f.queries > 1, _GUARD,
        "splits the keys and scales O wrongly, whatever its type,", O, since=(9, 24), fixed=(9, 26),
        gpus=_SM100_AND_SM103, engines=_BLACKWELL, knobs=(("STREAM_K", 1),), is_avoided=True,
    ),
    KnownBug(
        Sdpa, "a sequence has queries and no keys", lambda f: f.is_16_bit and f.is_padded, _GUARD,
        "leaves its O and Stats unwritten", Q, fixed=(9, 25), seen_with=("9.23.2", "9.24"), gpus=SM90, engines=_HOPPER,
        way_round="Drop the sequence.", is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        Attention, "a sequence has queries and no keys", None, f"{FRONTEND}/issues/943", "gives NaN rows",
        fixed=(9, 25), way_round="Drop the sequence.", rule=values.NO_KEYS,
    ),
    KnownBug(
        Sdpa, "a ragged sequence has no queries", lambda f: f.is_16_bit and Q in f.ragged, _GUARD,
        "runs an illegal instruction", Q, fixed=(9, 26), seen_with=("9.23.2", "later"), gpus=SM12X, engines=_SM12X,
        way_round="Drop the sequence.", is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        Sdpa, "ragged attention has Max or Sum_exp",
        lambda f: f.is_16_bit and Q in f.ragged and (MAX in f.ports or SUM_EXP in f.ports), f"{FRONTEND}/issues/3085",
        "fails to compile, and falls back to a slower engine with the right results,", since=(9, 20), gpus=SM90,
        engines=_HOPPER, is_avoided=True, is_quiet=True,
    ),
    KnownBug(
        ForwardAttention, "attention has a Block_mask", lambda f: BLOCK_MASK in f.ports, _SURFACE,
        "reads memory that it has not initialized if a row's first tile is masked,", BLOCK_MASK,
        since=(9, 14), fixed=(9, 26), gpus=SM10X, is_avoided=True, is_guarded=True,
    ),
    KnownBug(
        ForwardAttention, "UNIFIED attention has dropout and Stats",
        lambda f: f.is_unified and f.op.dropout_probability is not None and STATS in f.ports, _SURFACE,
        "can draw another mask than backward attention does, which gives wrong gradients,", "implementation",
        since=(9, 22), fixed=(9, 28), gpus=SM10X, way_round="Use COMPOSITE.", is_of_implementation=True,
        is_guarded=True,
    ),
    KnownBug(
        (SdpaMxfp8, SdpaMxfp8Backward), "attention is MXFP8", lambda _: True, f"{TRANSFORMER_ENGINE}/pull/3173",
        "can give infinities and NaN", since=(9, 23), fixed=(9, 23, 2), is_avoided=True,
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "there are over 1024 keys, and a left_bound with no right_bound",
        lambda f: f.keys > 1024 and f.has_window and f.op.right_bound is None, f"{TRANSFORMER_ENGINE}/pull/2344",
        "gives NaN", "left_bound", since=(9, 14), fixed=(9, 14, 1), is_avoided=True, is_guarded=True,
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "attention has dropout", _drops, f"{PYTORCH}/pull/163903",
        "may fail in its heuristics, and so is blocked by PyTorch,", "dropout_probability",
        since=(9, 11), fixed=(9, 14), is_confirmed=False,
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "the dropout probability is no multiple of 1/16",
        lambda f: (f.op.dropout_probability or 0) * 16 % 1, f"{PYTORCH}/pull/174245",
        "rounds the rate to sixteenths in some kernels", "dropout_probability", way_round="Use a multiple of 1/16.",
        is_confirmed=False, detail=lambda f: f"{f.op.dropout_probability:.6g}",
    ),
    KnownBug(
        Sdpa, "16-bit attention has large values in Q and K", None, f"{PYTORCH}/issues/139298", "gives wrong Stats",
        fixed=(9, 3),
    ),
    KnownBug(
        Attention, "a sequence is empty", None, f"{TRANSFORMER_ENGINE}/pull/1179", "fails at launch",
        since=(9, 4), last=(9, 4), way_round="Drop the sequence.",
    ),
    KnownBug(
        Attention, "Bias masks with very large negative numbers", None, JAX,
        "mishandles the difference of two of them", is_confirmed=False,
        way_round="Mask with -2^41 in BFLOAT16 and -2^15 in HALF, as JAX does.",
    ),
    KnownBug(
        (SdpaFp8, SdpaFp8Backward), "FP8 attention has 16-bit results", lambda f: f.has_wide_results,
        f"{TRANSFORMER_ENGINE}/pull/2236", "can give wrong results", since=(9, 13), fixed=(9, 14), gpus=BLACKWELL,
        is_avoided=True,
    ),
    KnownBug(
        (Sdpa, SdpaBackward), "a BOTTOM_RIGHT window has more keys than queries",
        lambda f: f.has_window and f.is_bottom_right and f.queries != f.keys, TRANSFORMER_ENGINE_ATTENTION,
        "has a known issue", "left_bound", since=(9, 7), fixed=(9, 7, 1), gpus=BLACKWELL,
    ),
    KnownBug(
        Sdpa, "K and V are paged", lambda f: f.is_paged, f"{TRANSFORMER_ENGINE}/pull/1776",
        "has numerical errors, and so is blocked by TransformerEngine,", K, gpus=Gpus("SM89", [89]),
        way_round="Check the result with `graphjson run --check`.", is_confirmed=False, is_quiet=True,
    ),
    KnownBug(
        Sdpa, "forward attention has one key", lambda f: f.keys == 1, PYTORCH_ATTENTION, "is blocked by PyTorch", K,
        way_round="Pad the keys and set padding_mask.", is_confirmed=False,
    ),
    KnownBug(
        ScoreModAttention, "a score_mod reads a BOOLEAN tensor", _boolean_capture, RECORDED,
        "crashes the process while it builds the plan", seen_with=("9.29",),
        way_round="Give the tensor the type HALF.", is_avoided=True, crashes=True,
    ),
)  # fmt: skip
