"""Checks an attention kernel as Gemma 2 uses it: a softcap, a sliding window, grouped heads and packed sequences.

Run it with pytest, and put your own kernel in the place of `kernel`.
"""

from itertools import pairwise

import numpy as np

import graphjson

HEADS, KV_HEADS, WIDTH, WINDOW, CAP = 8, 4, 64, 32, 50.0
CU_SEQLENS = [0, 70, 75, 200]


def kernel(q, k, v, cap):
    """Stands in for FlashAttention or a Triton kernel. Its arrays are [tokens, heads, width]."""
    out = np.empty_like(q)
    for start, end in pairwise(CU_SEQLENS):
        queries, keys, values = (x[start:end].astype(np.float32).repeat(HEADS // x.shape[1], 1) for x in (q, k, v))
        scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(WIDTH)
        scores = cap * np.tanh(scores / cap) if cap else scores
        distance = np.arange(end - start)[:, None] - np.arange(end - start)
        weights = np.where((distance >= 0) & (distance < WINDOW), np.exp(scores), 0)
        out[start:end] = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
    return out


def judge(cap):
    random = np.random.default_rng(0)
    # The scores must be large, or the cap would change next to nothing.
    q, k, v = ((3 * random.standard_normal((200, n, WIDTH))).astype(np.float16) for n in (HEADS, KV_HEADS, KV_HEADS))
    return graphjson.compare_attention(
        kernel(q, k, v, cap), q, k, v,
        layout="THD", cu_seqlens=CU_SEQLENS, causal=True, window=(WINDOW - 1, 0), softcap=CAP,
    )  # fmt: skip


def test_the_kernel_is_right():
    judge(CAP).assert_matches()


def test_a_kernel_that_leaves_out_the_cap_fails():
    assert judge(None).status == "mismatch"


if __name__ == "__main__":
    test_the_kernel_is_right()
    test_a_kernel_that_leaves_out_the_cap_fails()
    print(judge(None))
