"""Lists the forms of attention that cuDNN refuses: everywhere, before some version, or on some GPUs."""

from collections.abc import Callable
from typing import Any

from graphjson._ir import Op
from graphjson._ops.attention import (
    Attention,
    BackwardAttention,
    ForwardAttention,
    Fp8BackwardAttention,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaFp8Backward,
    SdpaMxfp8,
    SdpaMxfp8Backward,
)
from graphjson._ops.attention.ports import BIAS, BLOCK_MASK, DBIAS, PAGE_TABLES, SINK, STATS, Q
from graphjson._ops.attention.score_mod import SdpaScoreMod, SdpaScoreModBackward
from graphjson._ops.rng import OFFSET, SEED
from graphjson._verify.facts import AttentionFacts
from graphjson._verify.known_bugs import record
from graphjson._verify.known_bugs.record import (
    BELOW_SM100,
    SM8X,
    SM8X_AND_SM12X,
    SM10X,
    SM12X,
    SM90,
    TRANSFORMER_ENGINE,
    Gpus,
    KnownBug,
    Version,
    header,
)

_SURFACE, _NODE, _FP8_NODE = map(header, ("sdpa_support_surface", "scaled_dot_product_flash_attention", "sdpa_fp8_bwd"))
_TE = record.TRANSFORMER_ENGINE_ATTENTION
_TE_PYTHON = record.in_wheel("transformer-engine", "2.21.0", "dot_product_attention/utils.py")
_PER_TENSOR, _MX = (SdpaFp8, SdpaFp8Backward), (SdpaMxfp8, SdpaMxfp8Backward)
_FP8, _WIDE = (*_PER_TENSOR, *_MX), (Sdpa, SdpaBackward)

_NOT_SM10X = Gpus("GPUs before SM100, and SM12x", [*range(100), *range(120, 130)])

Test = Callable[[AttentionFacts], object]


def _always(_: AttentionFacts) -> bool:
    return True


def _needs(
    version: Version, condition: str, applies: Test = _always,
    kinds: type[Op] | tuple[type[Op], ...] = Attention, source: str = _SURFACE, **more: Any,
) -> KnownBug:  # fmt: skip
    return KnownBug(kinds, condition, applies, source, fixed=version, **more)


def _unified_needs(
    version: Version, condition: str, applies: Test = _always, source: str = _SURFACE, **more: Any
) -> KnownBug:
    return _needs(
        version, condition, lambda f: f.is_unified and applies(f), Attention, source, is_of_implementation=True, **more
    )


def _has_odd_lengths(facts: AttentionFacts) -> bool:
    return bool(facts.queries % 64 or facts.keys % 64)


def _lengths(facts: AttentionFacts) -> str:
    return f"{facts.queries} and {facts.keys}"


def _has_large_heads(facts: AttentionFacts) -> bool:
    return max(facts.widths) > 128


def _has_heads_of_hopper_only(facts: AttentionFacts) -> bool:
    return 128 < max(facts.widths) <= 256 and facts.widths not in ((192, 128), (256, 256))


def _is_deterministic(facts: AttentionFacts) -> bool:
    return bool(facts.attribute("is_deterministic_algorithm"))


#: Newest first.
BY_VERSION = (
    _unified_needs(
        (9, 28), "UNIFIED with dropout and Stats", lambda f: f.has_dropout and STATS in f.ports, is_quiet=True,
    ),
    _needs((9, 27), "stats_use_log2", lambda f: f.attribute("stats_use_log2")),
    _needs(
        (9, 26), "backward with a dense Stats that is not packed as [b,h,s,1]", lambda f: f.has_permuted_stats,
        BackwardAttention, _NODE, is_quiet=True,
    ),
    _needs((9, 26), "FP8 with head size 256", lambda f: f.widths == (256, 256), (SdpaFp8, SdpaMxfp8), gpus=SM10X),
    _unified_needs((9, 25), "UNIFIED with FP8", lambda f: f.is_fp8, _NODE),
    _needs(
        (9, 25), "a ragged backward with head size 256", lambda f: f.is_ragged and f.widths == (256, 256),
        SdpaBackward, _TE, gpus=SM10X, is_confirmed=False,
    ),
    _needs(
        (9, 25, 1), "a head size above 128, other than 192/128,",
        lambda f: _has_large_heads(f) and f.widths != (192, 128), _WIDE, f"{record.PYTORCH}/pull/190949",
        gpus=Gpus("SM107", [107]), is_confirmed=False, is_quiet=True,
    ),
    _needs((9, 25), "mixing SEQ_LEN and CU_SEQ_LEN", lambda f: f.has_totals and f.has_lengths),
    _needs((9, 24), "CU_SEQ_LEN", lambda f: f.has_totals, source=_NODE),
    _needs((9, 24), "a ragged_offset_multiplier", lambda f: f.has_multiplier),
    _needs((9, 23), "backward with head size 256", lambda f: f.widths == (256, 256), SdpaBackward, _NODE, gpus=SM10X),
    _unified_needs((9, 22), "UNIFIED with dropout", lambda f: f.has_dropout),
    _unified_needs((9, 21), "UNIFIED with more than a padding mask", lambda f: f.modifies_scores),
    _needs(
        (9, 21), "FP8 with a sink or a left_bound", lambda f: SINK in f.ports or f.has_window, _PER_TENSOR,
        _TE_PYTHON, is_confirmed=False,
    ),
    _needs((9, 21), "MXFP8", kinds=_MX, source=_NODE),
    _needs((9, 19), "FP8 with head sizes 192 and 128", lambda f: f.widths == (192, 128), _FP8, gpus=SM10X),
    _needs((9, 19), "a deterministic FP8 backward", _is_deterministic, Fp8BackwardAttention, _FP8_NODE, gpus=SM10X),
    _needs((9, 18, 1), "ragged data", lambda f: f.is_ragged, _WIDE, gpus=SM8X),
    _needs(
        (9, 18, 1), "ragged data", lambda f: f.is_ragged, _WIDE, f"{TRANSFORMER_ENGINE}/pull/2693",
        gpus=SM12X, is_confirmed=False,
    ),
    _needs((9, 18), "a deterministic backward", _is_deterministic, SdpaBackward, _NODE, gpus=SM10X),
    _needs(
        (9, 18), "a sink with ragged data", lambda f: f.is_ragged and SINK in f.ports,
        ForwardAttention, f"{TRANSFORMER_ENGINE}/pull/2568", is_confirmed=False,
    ),
    _unified_needs((9, 15), "UNIFIED with padding", lambda f: f.is_padded, _NODE),
    _needs((9, 14), "Block_mask", lambda f: BLOCK_MASK in f.ports, source=_NODE),
    _unified_needs((9, 13, 1), "UNIFIED"),
    _needs((9, 13), "a sink", lambda f: SINK in f.ports, source=_NODE),
    _needs((9, 13), "FP8 with 16-bit results", lambda f: f.has_wide_results, _PER_TENSOR),
    _needs(
        (9, 11), "backward with head sizes 192 and 128", lambda f: f.widths == (192, 128),
        SdpaBackward, _NODE, gpus=SM10X,
    ),
    _needs((9, 11), "attention", source=record.JAX, gpus=Gpus("SM103", [103])),
    _needs((9, 10, 2), "16-bit attention, which has known bugs in 9.10.0 and 9.10.1,", kinds=_WIDE, since=(9, 10)),
    _needs((9, 10, 2), "a ragged page table", lambda f: any(port in f.ragged for port in PAGE_TABLES)),
    _needs(
        (9, 10, 2), "a left_bound with dropout, with Bias or with no right_bound",
        lambda f: f.has_window and (f.op.right_bound is None or f.has_dropout or BIAS in f.ports), Sdpa,
    ),
    _needs((9, 10, 1), "FP8 attention, which has known bugs in 9.10.0,", kinds=_FP8, since=(9, 10)),
    _needs((9, 10), "a left_bound below 1", lambda f: f.op.left_bound is not None and f.op.left_bound < 1),
    _needs((9, 10), "one query with a right_bound", lambda f: f.queries == 1 and f.op.right_bound is not None, Sdpa),
    _needs((9, 10), "paging with a head size above 128", lambda f: f.is_paged and _has_large_heads(f), Sdpa),
    _needs((9, 10), "a head size above 128", _has_large_heads, Sdpa, gpus=SM8X),
    _needs((9, 10), "a head size above 256", lambda f: max(f.widths) > 256, Sdpa, gpus=SM90),
    _needs(
        (9, 10), "one query with a head size above 128", lambda f: f.queries == 1 and _has_large_heads(f),
        Sdpa, gpus=SM10X,
    ),
    _needs(
        (9, 10), "a BOTTOM_RIGHT window over as many queries as keys",
        lambda f: f.has_window and f.is_bottom_right and f.queries == f.keys, _WIDE, gpus=SM90,
    ),
    _needs((9, 9), "a head size above 128", _has_large_heads, Sdpa, gpus=SM10X),
    _needs((9, 7), "paging with ragged data", lambda f: f.is_paged and f.is_ragged),
    _needs((9, 7), "FP8 with a BOTTOM_RIGHT bound", lambda f: f.is_bottom_right, _FP8),
    _needs((9, 7), "FP8 with padding_mask", lambda f: f.op.padding_mask, _FP8, _TE),
    _needs((9, 7), "attention", source=_TE, gpus=record.BLACKWELL),
    _needs(
        (9, 6), "a BOTTOM_RIGHT bound with lengths that are not multiples of 64",
        lambda f: f.is_bottom_right and _has_odd_lengths(f), detail=_lengths,
    ),
    _needs(
        (9, 6), "a BOTTOM_RIGHT window over more keys than queries",
        lambda f: f.has_window and f.is_bottom_right and f.queries != f.keys,
    ),
    _needs(
        (9, 6), "a ragged backward with fewer key heads than query heads", lambda f: f.is_ragged and f.is_grouped,
        SdpaBackward, _NODE,
    ),
    _needs((9, 5), "paging", lambda f: f.is_paged),
    _needs(
        (9, 5), "backward with a head size above 128", _has_large_heads, SdpaBackward, _TE,
        detail=lambda f: str(max(f.widths)),
    ),
    _needs((9, 5), "dBias with padding_mask", lambda f: DBIAS in f.ports and f.op.padding_mask, SdpaBackward, _NODE),
    _needs(
        (9, 5), "dBias with lengths that are not multiples of 64", lambda f: DBIAS in f.ports and _has_odd_lengths(f),
        SdpaBackward, _NODE, detail=_lengths,
    ),
    _needs(
        (9, 5), "ragged data over INT64 offsets",
        lambda f: any(t.ragged_offset and t.ragged_offset.data_type == "INT64" for t in f.ragged.values()), source=_TE,
    ),
    _needs((9, 3), "a BOTTOM_RIGHT bound", lambda f: f.is_bottom_right, source=_TE),
    _needs((9, 2), "a left_bound", lambda f: f.has_window, source=_TE),
    _needs((9, 1), "FP8 attention", kinds=_FP8),
    _needs((9, 1), "ragged data", lambda f: f.is_ragged, source=_TE),
    _needs((9, 1), "a head size above 128", _has_large_heads, Sdpa, _TE, gpus=SM90),
)  # fmt: skip


def _needs_gpu(
    needed: str, refusing: Gpus, condition: str, applies: Test = _always,
    kinds: type[Op] | tuple[type[Op], ...] = Attention, source: str = _SURFACE, **more: Any,
) -> KnownBug:  # fmt: skip
    return KnownBug(kinds, condition, applies, source, gpus=refusing, way_round=needed, **more)


BY_GPU = (
    _needs_gpu("SM80 or later", record.BELOW_SM80, "attention"),
    _needs_gpu("SM90 or later", record.BELOW_SM90, "FP8 attention", kinds=_PER_TENSOR),
    _needs_gpu(
        "another GPU than SM10x", SM10X, "dropout with an INT32 Seed or Offset",
        lambda f: f.op.draws_random_numbers() and "INT32" in (f.type_of(SEED), f.type_of(OFFSET)),
        _WIDE, f"{record.PYTORCH}/pull/146734", is_quiet=True,
    ),
    _needs_gpu("SM100 or later, but not SM12x", _NOT_SM10X, "MXFP8", kinds=_MX),
    _needs_gpu(
        "SM100 or later", BELOW_SM100, "FP8 with a BOTTOM_RIGHT bound or 16-bit results",
        lambda f: f.is_bottom_right or f.has_wide_results, _PER_TENSOR,
    ),
    _needs_gpu(
        "SM100 or later", SM90, "FP8 backward with ragged data or another head size than 128",
        lambda f: f.widths != (128, 128) or f.is_ragged, SdpaFp8Backward, _FP8_NODE,
    ),
    _needs_gpu("SM100 or later", SM90, "FP8 with a head size above 256", lambda f: max(f.widths) > 256, SdpaFp8),
    _needs_gpu(
        "SM90", record.BLACKWELL, "FP8 with a head size of 129 to 256, other than 192/128 and 256/256,",
        _has_heads_of_hopper_only, SdpaFp8,
    ),
    _needs_gpu(
        "SM90, or SM10x for 192/128 and 256/256", SM8X_AND_SM12X, "backward with a head size of 129 to 256",
        lambda f: 128 < max(f.widths) <= 256, SdpaBackward, _NODE,
    ),
    _needs_gpu(
        "SM90", SM10X, "backward with a head size of 129 to 256, other than 192/128 and 256/256,",
        _has_heads_of_hopper_only, SdpaBackward, _NODE,
    ),
    _needs_gpu(
        "SM90 or SM10x", SM8X_AND_SM12X, "a ragged backward with ragged Stats or the deterministic algorithm",
        lambda f: f.is_ragged and (STATS in f.ragged or _is_deterministic(f)), SdpaBackward, _NODE,
    ),
    _needs_gpu(
        "another GPU than SM10x", SM10X,
        "a deterministic backward, or one of head size 256, with dBias, dropout or ALiBi",
        lambda f: (_is_deterministic(f) or f.widths == (256, 256))
        and (DBIAS in f.ports or f.has_dropout or f.attribute("alibi_mask")), SdpaBackward, _NODE,
    ),
    _needs_gpu(
        "another GPU than SM10x", SM10X, "a ragged backward with dBias", lambda f: f.is_ragged and DBIAS in f.ports,
        SdpaBackward, _NODE,
    ),
)  # fmt: skip


def _never(
    condition: str, applies: Test, where: str, way_round: str,
    kinds: type[Op] | tuple[type[Op], ...] = Attention, source: str = _SURFACE, **more: Any,
) -> KnownBug:  # fmt: skip
    return KnownBug(kinds, condition, applies, source, where=where, way_round=way_round, **more)


def _head_sizes(facts: AttentionFacts) -> str:
    return " and ".join(map(str, dict.fromkeys(facts.widths)))


def _is_fp8_backward(facts: AttentionFacts) -> bool:
    return facts.is_fp8 and facts.is_backward


def _adds_to_bottom_right(facts: AttentionFacts) -> bool:
    # FP8 backward does not count a given mask as dropout.
    drops = facts.op.dropout_probability is not None if _is_fp8_backward(facts) else facts.has_dropout
    return facts.is_bottom_right and (BIAS in facts.ports or facts.attribute("alibi_mask") or drops)


def _has_window_past_the_keys(facts: AttentionFacts) -> bool:
    is_checked = (facts.is_backward or not facts.is_fp8) and not (facts.is_bottom_right or facts.op.padding_mask)
    return is_checked and facts.has_window and facts.queries > facts.keys


def _has_broadcast_paged_bias(facts: AttentionFacts) -> bool:
    is_stated = facts.is_paged and facts.attribute("max_seq_len_kv") is not None
    return is_stated and BIAS in facts.ports and facts.ports[BIAS].dim[3] != facts.keys


_ALIGNMENT, _PAD = "diagonal_alignment", "Set padding_mask and give the full lengths."
_PYTHON_ENGINES = "One of the frontend's Python engines may take it, as `graphjson support` tells."

#: These have a meaning, and the reference runs them.
EVERYWHERE = (
    _never(
        "a score_mod beside bounds, ALiBi or padding_mask",
        lambda f: f.has_bounds or f.op.has_alibi() or f.op.padding_mask,
        "score_mod", "Apply the mask in the callback, as graphjson does when it runs the graph.",
        (SdpaScoreMod, SdpaScoreModBackward),
    ),
    _never(
        "a head size that is not a multiple of 8, or of 16 in FP8", lambda f: f.odd_head, Q,
        "Pad the heads with zeros.", detail=_head_sizes,
    ),
    _never(
        "backward with a head size above 256", lambda f: max(f.widths) > 256, Q, _PYTHON_ENGINES,
        SdpaBackward, _NODE, detail=_head_sizes,
    ),
    _never(
        "a sink with one query", lambda f: f.queries == 1 and SINK in f.ports, SINK,
        "Leave the sink out and multiply O by sigmoid(Stats - sink), as graphjson does when it runs the graph.",
        Sdpa,
    ),
    _never(
        "backward attention with one query and one key", lambda f: f.queries == f.keys == 1, Q,
        "Pad the queries and the keys, and set padding_mask.", SdpaBackward, _NODE,
    ),
    _never(
        "a Bias in forward FP8 attention", lambda f: BIAS in f.ports, BIAS, "Use 16-bit attention.",
        (SdpaFp8, SdpaMxfp8),
    ),
    _never("paged MXFP8 attention", lambda f: f.is_paged, "inputs", _PYTHON_ENGINES, SdpaMxfp8),
    _never("pages with no padding_mask", lambda f: f.is_paged and not f.is_padded, "padding_mask", _PAD, Sdpa),
    _never(
        "COMPOSITE FP8 pages with no padding_mask", lambda f: f.is_paged and not (f.is_padded or f.is_unified),
        "padding_mask", "Set padding_mask and give the full lengths, or use UNIFIED.", SdpaFp8,
        is_of_implementation=True,
    ),
    _never(
        "pages with a Bias that is broadcast along the keys", _has_broadcast_paged_bias, "max_seq_len_kv",
        "Give Bias a column for each key.", Sdpa,
    ),
    _never(
        "a BOTTOM_RIGHT bound together with a Bias, ALiBi or dropout", _adds_to_bottom_right, _ALIGNMENT,
        "Use TOP_LEFT, which is the same where there are as many queries as keys, or put the mask into Bias.",
    ),
    _never(
        "a BOTTOM_RIGHT bound with more queries than keys",
        lambda f: f.is_bottom_right and f.queries > f.keys and (_is_fp8_backward(f) or not f.op.padding_mask),
        _ALIGNMENT, "Leave out the first queries, which see no key.", detail=_lengths,
    ),
    _never(
        "a BOTTOM_RIGHT bound in FP8 backward with lengths that are not multiples of 64",
        lambda f: f.is_bottom_right and _has_odd_lengths(f), _ALIGNMENT, "Pad the queries and the keys.",
        Fp8BackwardAttention, _FP8_NODE, detail=_lengths,
    ),
    _never(
        "a left_bound with more queries than keys and no padding_mask", _has_window_past_the_keys, "left_bound", _PAD,
        detail=_lengths,
    ),
)  # fmt: skip
