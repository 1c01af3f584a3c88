"""FlexAttention's functions become callbacks that agree with PyTorch in both directions."""

import pytest

import graphjson

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

BATCH, HEADS, LENGTH, WIDTH = 2, 4, 48, 16
SHAPE = (BATCH, HEADS, LENGTH, WIDTH)
_random = torch.Generator().manual_seed(0)
Q, K, V, DOUT = (size * torch.randn(SHAPE, generator=_random) for size in (3, 1, 1, 1))
SLOPES, PREFIX = 2.0 ** -torch.arange(1.0, HEADS + 1), torch.tensor([7, 30])
DOCUMENTS = torch.arange(BATCH * LENGTH).reshape(BATCH, -1) // 20
RELATIVE, BIAS = torch.randn(2 * LENGTH, generator=_random), torch.randn(HEADS, LENGTH, LENGTH, generator=_random)

MAIN = {
    "softcap": (lambda s, b, h, q, k: torch.tanh(s / 5) * 5, None),
    "alibi": (lambda s, b, h, q, k: s + SLOPES[h] * (k - q), lambda b, h, q, k: q >= k),
    "prefix": (None, lambda b, h, q, k: (k < PREFIX[b]) | (q >= k)),
    "document": (None, lambda b, h, q, k: DOCUMENTS[b, q] == DOCUMENTS[b, k]),
}
OTHERS = {
    "slopes from the head": (lambda s, b, h, q, k: s - torch.exp2(-(h + 1) * 2.0) * (q - k).abs(), None),
    "chained indices": (lambda s, b, h, q, k: s * BIAS[h][q][k] + BIAS[0, q, k], None),
    "blocks": (None, lambda b, h, q, k: q // 7 == k // 7),
    "dilation": (None, lambda b, h, q, k: ((q - k) % 3 == 0) & ~((q - k) // 5 < -2)),
    "clamp": (lambda s, b, h, q, k: s.clamp(-2, 3) + torch.sigmoid(s) + s.relu() - (1 - s).abs(), None),
    "where": (lambda s, b, h, q, k: torch.where(q >= k, s, s.new_full((), -torch.inf)), None),
    "relative": (lambda s, b, h, q, k: s + RELATIVE[q - k + LENGTH], None),
}


def by_autograd(score_mod, mask_mod):
    q, k, v = (x.double().requires_grad_() for x in (Q, K, V))
    scores = q @ k.mT / WIDTH**0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*indices), -torch.inf) if mask_mod else scores
    out = scores.softmax(-1) @ v
    gradients = torch.autograd.grad(out, (q, k, v), DOUT.double())
    return {"out": out, "lse": scores.logsumexp(-1)} | dict(zip(("dq", "dk", "dv"), gradients, strict=True))


@pytest.mark.parametrize("name", MAIN | OTHERS)
def test_the_reference_agrees_with_float64_autograd(name):
    score_mod, mask_mod = (MAIN | OTHERS)[name]
    on_grids = (lambda s, b, h, q, k: s * BIAS[h, q, k] + BIAS[0, q, k]) if name == "chained indices" else score_mod
    wanted = by_autograd(on_grids, mask_mod)
    result = graphjson.compare_attention(
        **wanted, q=Q, k=K, v=V, dout=DOUT, layout="BHSD", score_mod=score_mod, mask_mod=mask_mod
    )
    result.assert_matches()
    graph = graphjson.loads(graphjson.dumps(result.graph))
    got = graphjson.run(graph, {t.name: result.tensors[t.name] for t in graph.inputs if t.name}, backend="reference")
    for key, value in wanted.items():
        assert got[key].ravel() == pytest.approx(value.detach().ravel().numpy(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_itself_passes_and_fails_without_its_functions():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    score_mod, mask_mod = MAIN["softcap"][0], MAIN["document"][1]
    block_mask = create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH, device="cpu")
    q, k, v = (x.bfloat16() for x in (Q, K, V))
    out = flex_attention(q, k, v, score_mod, block_mask)
    graphjson.compare_attention(out, q, k, v, layout="BHSD", score_mod=score_mod, mask_mod=block_mask).assert_matches()
    assert graphjson.compare_attention(out, q, k, v, layout="BHSD", mask_mod=mask_mod).status == "mismatch"


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
def test_the_translations_run_on_cudnn(name):
    from graphjson._importers.torch.flex import flex_graph

    for backward in (False, True):
        graph, tables = flex_graph(Q.half(), K.half(), V.half(), *MAIN[name], 0.25, backward=backward)
        graphjson.check(graph, tables).assert_matches()


@pytest.mark.parametrize(
    "score_mod, words",
    [
        (OTHERS["relative"][0], "aten.index.*both the query and the key"),
        (lambda s, b, h, q, k: torch.atan(s), "aten.atan"),
        (lambda s, b, h, q, k: s if q > k else -s, "as `if` does"),
    ],
)
def test_what_cudnn_cannot_express_is_refused_by_name(score_mod, words):
    from graphjson._importers.torch.flex import flex_graph

    with pytest.raises(ValueError, match=words):
        flex_graph(Q, K, V, score_mod, None, 0.25)


def test_no_value_is_read():
    from graphjson._importers.torch.flex import flex_graph

    q, documents = Q.to("meta"), DOCUMENTS.to("meta")
    graph, tables = flex_graph(q, q, q, None, lambda b, h, q, k: documents[b, q] == documents[b, k], 0.25)
    assert {name: table.shape for name, table in tables.items()} == {
        "table_0": graph["table_0"].dim,
        "table_1": (BATCH, 1, 1, LENGTH),
    }
