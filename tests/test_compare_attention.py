"""`compare_attention` passes a NumPy attention, fails it when a word is wrong, and asks where libraries differ."""

import ml_dtypes
import numpy as np
import pytest

import graphjson
from tests.support import cli

BATCH, HEADS, KV_HEADS, QUERIES, KEYS, WIDTH = 2, 4, 2, 24, 40, 16


def normal(*shape, seed=0, size=1.0, dtype=np.float16):
    return (size * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def kernel(q, k, v, *, seen=True, cap=None, bias=0.0, sinks=None, kept=1.0, dout=None):
    """Attention on [..., heads, tokens, width], which rounds its weights as a fused kernel does."""
    dtype, group, scale = q.dtype, q.shape[-3] // k.shape[-3], q.shape[-1] ** -0.5
    q, k, v = q.astype(float), *(np.repeat(x.astype(float), group, -3) for x in (k, v))
    raw = q @ k.swapaxes(-1, -2) * scale
    weights = np.where(seen, np.exp((cap * np.tanh(raw / cap) if cap else raw) + bias), 0)
    sink = 0 if sinks is None else np.exp(sinks.astype(float))[:, None, None]
    total = weights.sum(-1, keepdims=True) + sink
    p = weights / total
    out = (p * kept).astype(dtype).astype(float) @ v
    results = {"out": out.astype(dtype), "lse": np.log(total[..., 0]).astype(np.float32)}
    if dout is not None:
        dout = dout.astype(float)
        d = (dout * out).sum(-1, keepdims=True)
        dbias = p * (dout @ v.swapaxes(-1, -2) * kept - d)
        ds = (dbias * (np.cosh(raw / cap) ** -2 if cap else 1) * scale).astype(dtype).astype(float)
        shared = (ds.swapaxes(-1, -2) @ q, (p * kept).swapaxes(-1, -2) @ dout)
        dk, dv = (x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3).astype(dtype) for x in shared)
        results |= {"dq": (ds @ k).astype(dtype), "dk": dk, "dv": dv}
        results |= {"dbias": dbias.sum(0).astype(dtype)} if np.ndim(bias) else {}
        results |= {} if sinks is None else {"dsinks": -(sink / total * d).sum((0, 2, 3)).astype(np.float32)}
    return results


def band(queries, keys, left=10**6, right=0, shift=0):
    distance = np.arange(keys) - np.arange(queries)[:, None] - shift
    return (distance >= -left) & (distance <= right)


Q, DOUT = (normal(BATCH, HEADS, QUERIES, WIDTH, seed=seed, size=size) for seed, size in ((1, 3), (2, 1)))
K, V = (normal(BATCH, KV_HEADS, KEYS, WIDTH, seed=seed) for seed in (3, 4))
BIAS, SINKS = normal(HEADS, QUERIES, KEYS), normal(HEADS, size=2, dtype=np.float32) + 4
MASK, KEPT = normal(BATCH, 1, QUERIES, KEYS) < 0.5, normal(BATCH, HEADS, QUERIES, KEYS) < 0.7
WORDS = {
    "top left": ({"causal": True, "diagonal": "top_left"}, {"seen": band(QUERIES, KEYS)}),
    "bottom right": ({"causal": True, "diagonal": "bottom_right"}, {"seen": band(QUERIES, KEYS, shift=16)}),
    "window": ({"window": (3, 2), "diagonal": "top_left"}, {"seen": band(QUERIES, KEYS, 3, 2)}),
    "softcap": ({"softcap": 5.0}, {"cap": 5.0}),
    "mask": ({"mask": MASK}, {"seen": MASK}),
    "cap, bias and mask": ({"softcap": 5.0, "bias": BIAS, "mask": MASK}, {"cap": 5.0, "bias": BIAS, "seen": MASK}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS}),
    "dropout": ({"dropout_p": 0.25, "dropout_mask": KEPT}, {"kept": KEPT / 0.75}),
    "lengths": ({"seqlens_k": [7, 31]}, {"seen": np.arange(KEYS) < np.reshape([7, 31], (2, 1, 1, 1))}),
}


@pytest.mark.parametrize("layout", ["BHSD", "BSHD"])
@pytest.mark.parametrize("name", WORDS)
def test_each_word_is_judged_in_both_directions(name, layout):
    words, behaviour = WORDS[name]

    def judged(results):
        arrays = {"q": Q, "k": K, "v": V, "dout": DOUT} | results
        arrays = {key: x.swapaxes(1, 2) if layout == "BSHD" and x.ndim == 4 else x for key, x in arrays.items()}
        return graphjson.compare_attention(**arrays, layout=layout, **words)

    right = judged(results := kernel(Q, K, V, dout=DOUT, **behaviour))
    right.assert_matches()
    assert right.outputs.keys() == results.keys()
    assert judged(kernel(Q, K, V, dout=DOUT)).outputs["out"].status == "mismatch"


def packed(dtype=ml_dtypes.bfloat16, cap=5.0):
    starts = [0, 5, 5, 42, 70]
    q, dout = (normal(70, HEADS, WIDTH, seed=seed, size=size, dtype=dtype) for seed, size in ((1, 3), (2, 1)))
    k, v = (normal(70, KV_HEADS, WIDTH, seed=seed, dtype=dtype) for seed in (3, 4))
    pieces = []
    for start, end in ((0, 5), (5, 42), (42, 70)):
        *operands, gradient = (x[start:end].swapaxes(0, 1) for x in (q, k, v, dout))
        pieces.append(kernel(*operands, seen=band(end - start, end - start, 7), cap=cap, dout=gradient))
    results = {key: np.concatenate([piece[key] for piece in pieces], 1).swapaxes(0, 1) for key in pieces[0]}
    words = {"layout": "THD", "cu_seqlens": starts, "causal": True, "window": (7, -1), "softcap": 5.0}
    return {"q": q, "k": k, "v": v, "dout": dout} | results | words


@pytest.mark.parametrize("sample", [False, True])
def test_packed_attention_with_a_cap_a_window_and_grouped_heads(sample):
    graphjson.compare_attention(**packed(), sample=sample).assert_matches()
    uncapped = graphjson.compare_attention(**packed(cap=None), sample=sample)
    assert {found.status for found in uncapped.outputs.values()} == {"mismatch"}
    assert uncapped.outputs["out"].hint == "it would match with no softcap or score_mod"


def test_a_gradient_that_skips_the_cap_is_wrong():
    arguments = packed()
    found = graphjson.compare_attention(**arguments | {"dq": packed(cap=None)["dq"]})
    assert [name for name, output in found.outputs.items() if not output.matches] == ["dq"]


def test_the_log_sum_exp_may_be_head_major():
    arguments = packed()
    assert graphjson.compare_attention(**arguments | {"lse": arguments["lse"].T})


@pytest.mark.parametrize("layout", ["BSHD", "THD"])
def test_pages(layout):
    table, lengths = np.random.default_rng(0).permutation(10).reshape(2, 5), np.array([29, 40])
    pools = [np.empty((10, 8, KV_HEADS, WIDTH), np.float16) for _ in "kv"]
    for pool, values in zip(pools, (K, V), strict=True):
        pool[table.ravel()] = values.swapaxes(1, 2).reshape(pool.shape)
    seen = np.stack([band(QUERIES, KEYS, shift=length - QUERIES) for length in lengths])[:, None]
    out, q = (x.swapaxes(1, 2) for x in (kernel(Q, K, V, seen=seen, cap=5.0)["out"], Q))
    words = {"layout": layout, "seqlens_k": lengths, "causal": True, "diagonal": "bottom_right", "softcap": 5.0}
    if layout == "THD":
        out, q, words["cu_seqlens"] = *(x.reshape(-1, HEADS, WIDTH) for x in (out, q)), [0, QUERIES, 2 * QUERIES]
    graphjson.compare_attention(out, q, *pools, page_table=table, **words).assert_matches()
    assert graphjson.compare_attention(out, q, *pools, page_table=table[::-1], **words).status == "mismatch"


def test_dropout_with_no_mask_never_passes_a_kernel_that_drops_nothing():
    assert not graphjson.compare_attention(kernel(Q, K, V)["out"], Q, K, V, layout="BHSD", dropout_p=0.5)


SQUARE = normal(1, 4, 4, 16)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"causal": True}, 'diagonal="bottom_right"'),
        ({"window": 8}, "window=(n - 1, 0)"),
        ({"layout": "BSHD", "out": None, **dict.fromkeys("qkv", SQUARE), "lse": SQUARE[..., 0]}, "lse_layout"),
        ({"layout": "THD"}, "cu_seqlens"),
        ({"layout": "THD", "cu_seqlens": [0, 4], "q": SQUARE[0], "k": K[0]}, "cu_seqlens_k"),
        ({"mask": BIAS}, "additive mask"),
        ({"bias": MASK}, "mask="),
        ({"dq": Q}, "dout"),
        ({"out": None}, "nothing to judge"),
        ({"out": Q.swapaxes(1, 2)}, "out has shape [2, 24, 4, 16]"),
        ({"q": Q[0]}, "has 4 axes"),
        ({"softcap": -1.0}, "positive"),
        ({"seqlens_k": [7, 99]}, "99"),
    ],
)
def test_it_asks_and_does_not_guess(changes, words):
    with pytest.raises(graphjson.GraphError) as raised:
        graphjson.compare_attention(**{"out": Q, "q": Q, "k": K, "v": V, "layout": "BHSD"} | changes)
    assert words in str(raised.value)


def test_the_commands_take_a_saved_result(tmp_path):
    graphjson.compare_attention(**packed(np.float16, cap=None)).save(tmp_path / "case.json")
    compared = cli("compare", tmp_path / "case.json", tmp_path / "case.safetensors")
    assert compared.status == 1 and "MISMATCH" in compared.out
