"""The rows that count in a comparison, and the rows that a sampled one reads."""

import numpy as np

import graphjson
from tests.compare import workloads


def test_a_sampled_gradient_of_a_key_takes_the_last_query_of_its_window(monkeypatch):
    monkeypatch.setattr("graphjson._reference.tiles._MOST_CHOSEN", 1)  # otherwise it takes over 4,096 keys to show
    graph = workloads.attention((1, 1, 200, 16), backward=True, left_bound=3, right_bound=0)
    inputs = graphjson.random_inputs(graph)

    assert graphjson.compare(graph, workloads.reference(graph, inputs), inputs=inputs, sample=True).matches


def test_a_sum_is_defined_only_where_both_terms_are():
    graph, terms = graphjson.Graph(io_data_type="BFLOAT16"), []
    q, k, v = (graph.tensor([1, 1, 8, 16], name) for name in "qkv")
    for name in ("short", "long"):
        lengths = graph.tensor([1], name, data_type="INT32")
        terms.append(graph.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths)[0])
    graph.output(terms[0] + terms[1], "sum")
    inputs = graphjson.random_inputs(graph, {"short": np.int32([3]), "long": np.int32([6])})
    got = workloads.reference(graph, inputs)

    got["sum"][:, :, 3:] = np.nan
    assert graphjson.compare(graph, got, inputs=inputs).matches
    got["sum"][:, :, 2] = np.nan
    assert graphjson.compare(graph, got, inputs=inputs).status == "mismatch"
