import numpy as np
import pytest

from graphjson import Graph
from tests.builder.support import evaluate, ragged, refused, reloaded

LENGTHS = np.array([5, 0, 3], np.int32)
STARTS = np.cumsum([0, *LENGTHS], dtype=np.int32)


@pytest.fixture
def g():
    return Graph()


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("multiplier", [1, 32])
def test_elementwise_results_lie_over_the_same_offsets(g, multiplier):
    x = ragged(g, ragged_offset_multiplier=multiplier)
    y = ragged(g, "y", offsets=x.ragged_offset, ragged_offset_multiplier=multiplier)

    out = g.output(g.relu(2 * x + y) * g.tensor([1, 2, 1, 16], "gain"), "out")

    assert (out.ragged_offset, out.ragged_offset_multiplier, out.stride) == (x.ragged_offset, multiplier, x.stride)
    data = {"x": draw(8, 2, 16), "y": -draw(8, 2, 16) / 3, "gain": draw(1, 2, 1, 16)}
    result = evaluate(reloaded(g), x_offsets=STARTS * 32 // multiplier, **data)["out"]
    expected = np.maximum(2 * data["x"] + data["y"], 0) * data["gain"].reshape(2, 16)
    np.testing.assert_allclose(result.ravel(), expected.ravel(), rtol=1e-6)


def test_a_wider_result_gets_the_multiplier_that_keeps_the_offsets_right(g):
    out = g.output(ragged(g, dim=[3, 2, 8, 1]) * g.tensor([1, 1, 1, 4], "row"), "out")

    assert (out.ragged_offset_multiplier, out.stride[1:]) == (4, (4, 8, 1))
    x, row = draw(8, 2, 1), draw(1, 1, 1, 4)
    np.testing.assert_allclose(evaluate(g, x=x, row=row, x_offsets=STARTS * 2)["out"].ravel(), (x * row).ravel())


@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("GJ406", lambda g, x: x + g["dense"]),
        ("GJ406", lambda g, x: x + g["other"]),
        ("GJ406", lambda g, x: g.output(g["y::OUT_0"], ragged_offset=False)),
        ("GJ406", lambda g, x: g.output(g["y::OUT_0"], ragged_offset=g["other_offsets"])),
        ("GJ406", lambda g, x: g.output(g["y::OUT_0"], layout="BHSD")),
        ("GJ407", lambda g, x: x[1:]),
        ("GJ407", lambda g, x: x[..., :8]),
        ("GJ407", lambda g, x: g.unsqueeze(x, 0)),
        ("GJ407", lambda g, x: g.reshape(x, [3, 2, 128])),
        ("GJ407", lambda g, x: g.transpose(x, [0, 2, 1, 3])),
        ("GJ407", lambda g, x: g.reduction(x, "ADD", axes=-1)),
        ("GJ407", lambda g, x: g.concatenate([x, x], 1)),
        ("GJ407", lambda g, x: x @ x),
        ("GJ408", lambda g, x: ragged(g, dim=[3, 4, 8, 16], offsets=x.ragged_offset)),
        ("GJ404", lambda g, x: ragged(g, dim=[4, 2, 8, 16], offsets=x.ragged_offset)),
        ("GJ403", lambda g, x: ragged(g, offsets=g["dense"])),
        ("GJ405", lambda g, x: ragged(g, dim=[3, 8], offsets=x.ragged_offset)),
    ],
)
def test_what_has_no_ragged_meaning_fails_at_once(g, code, mistake):
    x = ragged(g)
    ragged(g, "other")
    g.tensor(x.dim, "dense")
    g.relu(x, name="y")

    with refused(g, code):
        mistake(g, x)


@pytest.mark.parametrize("counts_tokens", [False, True])
@pytest.mark.parametrize("value_width", [8, 16, 32])
def test_attention_results_are_ragged_as_the_queries_are(g, counts_tokens, value_width):
    shapes = {"q": (4, 16), "k": (2, 16), "v": (2, value_width)}
    data = {name: draw(8, *shape) for name, shape in shapes.items()}
    multipliers = {name: heads * width if counts_tokens else 1 for name, (heads, width) in shapes.items()}
    q, k, v = (ragged(g, n, [3, h, 8, d], ragged_offset_multiplier=multipliers[n]) for n, (h, d) in shapes.items())
    lengths = g.tensor([3], "lengths", data_type="INT32")

    o, stats = g.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths, generate_stats=True)

    assert g.output(o, "o").ragged_offset is g.output(stats, "stats").ragged_offset is q.ragged_offset
    offsets = {f"{name}_offsets": STARTS * (h * d // multipliers[name]) for name, (h, d) in shapes.items()}
    results = evaluate(reloaded(g), lengths=LENGTHS, **offsets, **data)
    # The last sequence's last head, worked out apart.
    scores = np.exp(data["q"][5:, 3] @ data["k"][5:, 1].T)
    rows = {name: results[name].reshape(8, g[name].stride[2])[5:] for name in ("o", "stats")}
    expected = scores @ data["v"][5:, 1] / scores.sum(1, keepdims=True)
    np.testing.assert_allclose(rows["o"][:, 3 * value_width : 4 * value_width], expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(rows["stats"][:, 3], np.log(scores.sum(1)), rtol=1e-5)


def test_statistics_of_ragged_attention_are_dense_only_when_asked(g):
    q, lengths = ragged(g), g.tensor([3], data_type="INT32")
    _, stats = g.sdpa(q, q, q, seq_len_q=lengths, seq_len_kv=lengths, generate_stats=True)

    g.output(stats, "stats", ragged_offset=False)

    assert (reloaded(g)["stats"].ragged_offset, stats.stride) == (None, (16, 8, 1, 1))


def test_offsets_may_be_computed_in_the_graph(g):
    offsets = g.tensor([4, 1, 1, 1], "starts", data_type="INT32") * 32
    g.output(-ragged(g, offsets=offsets), "out")

    assert np.array_equal(evaluate(g, starts=STARTS, x=draw(8, 2, 16))["out"].ravel(), -draw(8, 2, 16).ravel())
