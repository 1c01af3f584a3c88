"""A mismatch names the convention under which it would have matched, and saved inputs are held to the forward pass."""

import numpy as np
import pytest

import graphjson
from tests.compare import workloads
from tests.compare.workloads import changed, reference
from tests.support import path_of

DIM, CAUSAL = (2, 4, 48, 16), {"right_bound": 0}
LENGTHS = {"lengths": [20, 31], "key_lengths": [48, 40]}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ({"scale": 4}, {}, "with a scale of 1/sqrt(16), not 1"),
        ({}, {"scale": 4}, "with a scale of 1, not 0.25"),
        (CAUSAL, CAUSAL | {"diagonal_alignment": "BOTTOM_RIGHT"}, "with diagonal_alignment BOTTOM_RIGHT"),
        (CAUSAL | {"left_bound": 8}, CAUSAL | {"left_bound": 9}, "with left_bound 9, which is one key more"),
        (CAUSAL, {}, "with no causal mask"),
        (
            CAUSAL | {"scale": 4},
            CAUSAL | {"diagonal_alignment": "BOTTOM_RIGHT"},
            "with a scale of 1/sqrt(16), not 1, and with diagonal_alignment BOTTOM_RIGHT",
        ),
        ({}, {"scale": 1.5}, None),
    ],
)
def test_a_convention_of_attention(backward, ours, theirs, words):
    graph, other = (workloads.attention(DIM, backward=backward, padded=True, **each) for each in (ours, theirs))
    inputs = graphjson.random_inputs(other, LENGTHS)
    got = reference(other, inputs)

    result = graphjson.compare(graph, got, inputs={n: x for n, x in inputs.items() if n not in ("o", "stats")})

    found = result.outputs["dq" if backward else "o"]
    assert found.regions and found.hint == (words and f"it would match {words}")


def test_another_grouping_of_heads():
    graph = workloads.attention(DIM, kv_heads=2)
    inputs = graphjson.random_inputs(graph)
    got = reference(workloads.attention(DIM), inputs | {name: np.tile(inputs[name], (1, 2, 1, 1)) for name in "kv"})

    assert "head h % 2, not h // 2" in graphjson.compare(graph, got, inputs=inputs).outputs["o"].hint


def test_a_boolean_mask_that_was_added():
    graph = graphjson.load(path_of("sdpa_bias"))
    bias = graph.nodes[0]["Bias"]
    seen = (np.random.default_rng(0).random(bias.dim) < 0.7).astype(np.float32)
    added, masking = (graphjson.random_inputs(graph, {bias.name: x}) for x in (seen, np.where(seen, 0, -np.inf)))

    assert "added as a boolean one: 1 where a key is seen" in str(
        graphjson.compare(graph, reference(graph, added), inputs=masking)
    )
    result = graphjson.compare(graph, reference(graph, masking), inputs=added | {bias.name: seen})
    assert "if Bias were a mask, with 0 for -inf" in str(result)
    assert [note[: note.index("]")][-5:] for note in result.notes] == ["GJ625"]


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
def test_a_flipped_filter(kind):
    graph = workloads.convolution([2, 8, 10, 10], 8, kind=kind)
    inputs = graphjson.random_inputs(graph)
    y = reference(graph, inputs if kind == "wgrad" else inputs | {"w": inputs["w"][..., ::-1, ::-1]})["y"]

    result = graphjson.compare(graph, {"y": y[..., ::-1, ::-1] if kind == "wgrad" else y}, inputs=inputs)

    assert "with the filter flipped" in result.outputs["y"].hint


@pytest.mark.parametrize(
    ("ragged", "change", "words"),
    [
        (False, lambda stats: stats / np.log(2), "in base 2"),
        (False, lambda stats: stats.swapaxes(1, 2).reshape(stats.shape), "read token-major"),
        (True, lambda stats: stats.reshape(-1, 4).T.ravel(), "read head-major"),
    ],
)
def test_stats_in_another_form(ragged, change, words):
    graph = workloads.attention(DIM, backward=True, ragged=ragged)
    inputs = graphjson.random_inputs(graph)
    inputs["stats"] = change(inputs["stats"]).astype(np.float32)
    outputs = reference(graph, inputs)

    result = graphjson.compare(graph, outputs, inputs=inputs)

    assert {found.status for found in result.outputs.values()} == {"inconclusive"}
    assert 'wrong input: Stats "stats"' in result.outputs["dq"].reason and words in result.outputs["dq"].reason
    assert graphjson.compare(graph, outputs, inputs=inputs, trust_inputs=True)


@pytest.mark.parametrize(
    ("name", "port"),
    [
        *((f"sdpa_{kind}backward", port) for kind in ("", "fp8_") for port in ("O", "Stats")),
        ("sdpa_mxfp8_backward", "Stats"),
        *(
            (f"{kind}norm_backward", port)
            for kind in ("layer", "batch", "instance")
            for port in ("MEAN", "INV_VARIANCE")
        ),
        ("rmsnorm_backward", "INV_VARIANCE"),
    ],
)
def test_a_saved_input_of_another_step_is_no_pass(name, port):
    graph = graphjson.load(path_of(name))
    inputs, key = graphjson.random_inputs(graph), graph.nodes[0][port].name
    assert graphjson.compare(graph, reference(graph, inputs), inputs=inputs)
    inputs[key] = graphjson.random_inputs(graph, seed=1)[key]

    result = graphjson.compare(graph, reference(graph, inputs), inputs=inputs)

    assert result.status == "inconclusive" and f'wrong input: {port} "{key}"' in str(result)


@pytest.mark.parametrize(("epsilon", "power", "words"), [(1e-3, -0.5, None), (0, 1, "it holds the variance")])
def test_a_norms_statistics_may_have_any_usual_epsilon(epsilon, power, words):
    graph = graphjson.load(path_of("layernorm_backward"))
    x, key = (graph.nodes[0][port].name for port in ("X", "INV_VARIANCE"))
    sizes = np.geomspace(1e-2, 10, 16).reshape(-1, 1, 1, 1)
    inputs = graphjson.random_inputs(graph, {x: changed(graphjson.random_inputs(graph)[x], lambda x: x * sizes)})
    inputs[key] = (inputs[x].astype(np.float32).var(1, keepdims=True) + epsilon) ** power

    result = graphjson.compare(graph, reference(graph, inputs), inputs=inputs)

    assert words in str(result) if words else result.matches


def packed_attention(**options):
    graph = graphjson.Graph(io_data_type="HALF", intermediate_data_type="HALF")
    cu, lengths = graph.tensor([3], "cu", data_type="INT32"), graph.tensor([2], "lengths", data_type="INT32")
    q, k, v = (graph.as_ragged(graph.tensor([200, 2, 32], name), cu, 128) for name in "qkv")
    if options.get("dropout_probability"):
        options |= {name: graph.tensor([1, 1, 1, 1], name, data_type="INT64") for name in ("seed", "offset")}
    o = graph.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths, **options)[0]
    graph.output(graph.as_packed(o, 200), "o")
    return graph


@pytest.mark.parametrize("rate", [None, 0.1])
def test_packed_rows_are_located_by_sequence_head_and_token(rate):
    graph = packed_attention(attn_scale=0.1, dropout_probability=rate)
    inputs = graphjson.random_inputs(graph, {"cu": [0, 120, 190], "lengths": [120, 70]})
    outputs = reference(graph, inputs)
    assert graphjson.compare(graph, outputs, inputs=inputs)
    outputs["o"][136:168, 1] = 0

    found = graphjson.compare(graph, outputs, inputs=inputs).outputs["o"]

    assert found.regions == (((136, 168), (1, 2), (0, 32)),)
    assert found.descriptions == ("sequence 1, head 1, tokens 16 to 47, all columns: zero",)


def test_a_packed_output_gets_a_hint():
    inputs = graphjson.random_inputs(graph := packed_attention(), {"cu": [0, 120, 190], "lengths": [120, 70]})

    result = graphjson.compare(graph, reference(packed_attention(attn_scale=32**-0.5), inputs), inputs=inputs)

    assert result.outputs["o"].hint == "it would match with a scale of 1/sqrt(32), not 1"


@pytest.mark.parametrize("backward", [False, True])
def test_one_query_with_a_sink(backward):
    graph = graphjson.Graph(io_data_type="BFLOAT16")
    q, k, v = (graph.tensor([2, 4, length, 16], name) for name, length in zip("qkv", (1, 40, 40), strict=True))
    options = {"attn_scale": 0.25, "sink_token": graph.tensor([1, 4, 1, 1], "sink", data_type="FLOAT")}
    if backward:
        saved = (graph.tensor([2, 4, 1, 16], name) for name in ("o", "do"))
        results = graph.sdpa_backward(
            q, k, v, *saved, graph.tensor([2, 4, 1, 1], "stats", data_type="FLOAT"), **options
        )
    else:
        results = graph.sdpa(q, k, v, **options)[:1]
    for result, name in zip(results, ("dq", "dk", "dv") if backward else "o", strict=False):
        graph.output(result, name)
    inputs = graphjson.random_inputs(graph, {"sink": [4.0] * 4})
    weights = np.exp(inputs["q"].astype(float) @ inputs["k"].astype(float).mT / 4)
    p, plain = (weights / (weights.sum(-1, keepdims=True) + sink) for sink in (np.exp(4), 0))

    for each, matches in ((p, True), (plain, False)):
        got = {"dv": each.mT @ inputs["do"].astype(float)} if backward else {"o": each @ inputs["v"].astype(float)}
        assert graphjson.compare(graph, got, inputs=inputs, only=list(got)).matches is matches


def test_a_saved_input_is_drawn_and_checked_through_views():
    graph = graphjson.Graph(io_data_type="HALF", intermediate_data_type="HALF")
    cu, lengths = graph.tensor([3], "cu", data_type="INT32"), graph.tensor([2], "lengths", data_type="INT32")
    fused, stats = graph.tensor([40, 10, 32], "fused"), graph.tensor([2, 2, 24, 1], "stats", data_type="FLOAT")
    operands = (graph.as_ragged(fused[:, head : head + 2], cu, 24) for head in range(0, 10, 2))
    results = graph.sdpa_backward(*operands, stats, attn_scale=0.2, seq_len_q=lengths, seq_len_kv=lengths)
    for result, name in zip(results, ("dq", "dk", "dv"), strict=False):
        graph.output(graph.as_packed(result, 40), name)
    inputs = graphjson.random_inputs(graph, {"cu": [0, 20, 37], "lengths": [20, 17]})
    graphjson.compare(graph, reference(graph, inputs), inputs=inputs).assert_matches()
    inputs["fused"][25, 7] = 0

    assert "sequence 1, head 1, token 5, all columns: zero" in str(
        graphjson.compare(graph, reference(graph, inputs), inputs=inputs)
    )
