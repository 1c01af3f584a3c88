"""Values that make no sense are named, with the mistake that would give them."""

import numpy as np
import pytest

import graphjson
from graphjson._inputs.index_checks import check_inputs
from graphjson._verify import resolve
from tests.inputs.test_values import OFFSETS, PAGED, RAGGED
from tests.support import fixture_id, fixtures, path_of, resolved


def findings(graph, arrays):
    graph = resolved(graph) if isinstance(graph, str) else graph
    return [finding for finding in check_inputs(graph, arrays) if finding.rule.code != "GJ608"]


def on_ports(graph, **values):
    """Fills the tensors on ports of the first node by repeating the values."""
    node = graph.nodes[0]
    return {node[port].uid: np.resize(np.asarray(value), node[port].dim) for port, value in values.items()}


@pytest.mark.parametrize(
    ("name", "values", "code", "words"),
    [
        ("sdpa_bias", {"Bias": [True]}, "GJ625", "is boolean"),
        ("sdpa_bias", {"Bias": [0, 1]}, "GJ625", "masks nothing"),
        ("sdpa_bias", {"Bias": [0, 1e4]}, "GJ625", "get all the attention"),
        ("sdpa_fp8", {"Descale_Q": 0.0}, "GJ626", "holds 0"),
        ("sdpa_fp8", {"Descale_S": 256.0, "Scale_S": 256.0}, "GJ626", "does not undo Scale_S"),
        ("batchnorm_inference", {"INV_VARIANCE": [1, -0.5]}, "GJ626", "holds -0.5"),
        ("moe_grouped_matmul", {"FirstTokenOffset": [10, 40, 64]}, "GJ626", "the ends of the groups"),
        ("moe_grouped_matmul", {"FirstTokenOffset": [10, 30, 24]}, "GJ620", "the sizes of the groups"),
        ("sdpa_ragged_shared_offset", {"SEQ_LEN_Q": [5, 37, 54]}, "GJ616", "running totals"),
        ("sdpa_ragged_cumulative_lengths", {"CU_SEQ_LEN_Q": [0, 5, 32, 17]}, "GJ610", "the lengths themselves"),
    ],
)
def test_the_mistake_is_named(name, values, code, words):
    graph = resolved(name)
    (finding,) = findings(graph, on_ports(graph, **values))
    assert (finding.rule.code, words in finding.message) == (code, True), finding.message


@pytest.mark.parametrize("mask", [[True], [True, False], [1, 0]])
def test_no_plain_conversion_of_a_mask_is_advised(mask):
    graph = resolved("sdpa_bias")
    assert [finding.rule.code for finding in check_inputs(graph, on_ports(graph, Bias=mask))] == ["GJ625"]


def test_a_page_table_of_tokens():
    (finding,) = findings("sdpa_paged", PAGED | {"k_table": np.arange(9).reshape(3, 3) * 16})
    assert "look like tokens" in finding.message


@pytest.mark.parametrize(
    ("name", "offsets", "words", "right"),
    [
        ("sdpa_ragged_shared_offset", np.multiply(OFFSETS, 2), "count bytes", OFFSETS),
        ("sdpa_ragged_shared_offset", np.multiply(OFFSETS, 3), "token stride of 192, and so are 3 times", OFFSETS),
        ("sdpa_ragged_shared_offset", np.arange(4) * 32 * 64, "pad each sequence to 32 tokens", OFFSETS),
        ("sdpa_ragged_multiplier", OFFSETS, "already count elements", [0, 5, 37, 54]),
    ],
)
def test_an_overrun_is_given_its_cause(name, offsets, words, right):
    (finding,) = findings(name, RAGGED | {"q_offset": offsets})
    assert (words in finding.message, finding.help) == (True, f"Give {right}."), finding.message
    assert findings(name, RAGGED | {"q_offset": right}) == []


@pytest.mark.parametrize("has_lengths", [True, False])
def test_offsets_scaled_for_the_queries_overrun_the_keys(has_lengths):
    g = graphjson.Graph(io_data_type="HALF")
    q, k = (
        g.tensor([2, heads, 8, 16], name, ragged_offset=g.tensor([3], f"{name}_offsets", data_type="INT32"))
        for name, heads in (("q", 8), ("k", 2))
    )
    lengths = g.tensor([2], "lengths", data_type="INT32")
    g.output(g.sdpa(q, k, k, seq_len_q=lengths, seq_len_kv=lengths)[0])
    arrays = {
        "k": np.zeros(12 * 32),
        "k_offsets": [0, 5 * 128, 12 * 128],
        **({"lengths": [5, 7]} if has_lengths else {}),
    }
    (finding,) = findings(resolve(g), arrays)
    assert 'token stride of "q"' in finding.message and "4 times too large" in finding.message
    assert finding.help == "Give [0, 160, 384]."


def attention_by_hand():
    g = graphjson.Graph(io_data_type="FLOAT")
    scores = g.tensor([1, 4, 8]) @ g.tensor([1, 8, 4]) + g.reshape(g.tensor([4, 4], "bias"), [1, 4, 4])
    g.output(g.exp(scores - g.reduction(scores, "MAX", axes=2)))
    return g, next(tensor for tensor in g.inputs if tensor.name == "bias")


def fused_attention():
    graph = graphjson.load(path_of("sdpa_bias"))
    return graph, graph.nodes[0]["Bias"]


@pytest.mark.parametrize("make", [attention_by_hand, fused_attention])
def test_a_boolean_mask_is_never_converted(make):
    graph, bias = make()
    seen = np.resize([True, False], bias.dim)
    inputs = graphjson.random_inputs(graph, {bias.name: np.where(seen, 0, -np.inf)})
    with pytest.raises(graphjson.GraphError, match=r"(?s)GJ605.*is boolean.*-inf where it is masked"):
        graphjson.run(graph, inputs | {bias.name: seen}, backend="reference")


def test_one_dump_may_hold_the_outputs_too():
    graph = graphjson.load(path_of("matmul_half"))
    inputs = graphjson.random_inputs(graph)
    again = graphjson.random_inputs(graph, inputs | graphjson.run(graph, inputs, backend="reference"), seed=1)
    assert again.keys() == inputs.keys() and all((again[key] == inputs[key]).all() for key in inputs)


@pytest.mark.parametrize(
    "path", [path for path in fixtures("graphs") if not path.stem.startswith("pointwise")][::3], ids=fixture_id
)
def test_usual_values_raise_no_alarm(path):
    graph = graphjson.load(path)
    assert findings(resolve(graph), graphjson.random_inputs(graph)) == []
