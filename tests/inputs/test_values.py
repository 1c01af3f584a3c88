"""Each rule on values, with the whole list of findings that one mistake gives."""

import numpy as np
import pytest

from graphjson._inputs.index_checks import check_inputs
from graphjson._ir import Node, Tensor
from graphjson._ops.matmul import Matmul, MoeGroupedMatmul
from graphjson._ops.pointwise import Pointwise
from tests.reference.graphs import graph_of, tensor, with_length, with_produced_offsets
from tests.support import resolved

LENGTHS = {"seq_len_q": [5, 32, 17], "seq_len_kv": [5, 32, 17]}
OFFSETS = [0, 320, 2368, 3456]
BUFFERS = dict.fromkeys("qkv", np.zeros(3456))
RAGGED = {"q_offset": OFFSETS, **LENGTHS, **BUFFERS}
PAGED = {"seq_len_kv": [40, 9, 48], "k_table": [[0, 1, 2], [3, -1, 99], [6, 7, 8]]}


def found(graph, arrays):
    graph = resolved(graph) if isinstance(graph, str) else graph
    findings = (finding for finding in check_inputs(graph, arrays) if finding.rule.code != "GJ608")  # of the type
    return [(finding.rule.code, finding.subject.name) for finding in findings]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"seq_len_q": [1, 0, 17]}, []),
        ({"q_offset": [-64, 320, 2368, 3456]}, [("GJ610", "q_offset")]),
        ({"q_offset": [0, 2368, 320, 3456]}, [("GJ610", "q_offset")]),
        ({"q_offset": [0, 320, 2368, -1]}, [("GJ610", "q_offset")]),
        ({"q_offset": [0, 5, 37, 54]}, [("GJ612", "q_offset")]),
        ({"q_offset": [0, 8, 40, 64]}, [("GJ612", "q_offset")]),
        ({"q_offset": [0, 256, 2368, 3456]}, [("GJ613", "q_offset")]),
        ({"seq_len_kv": [5, 32, 18]}, [("GJ613", "q_offset")]),
        ({"q_offset": [0, 320, 2368, 3520]}, [("GJ614", "q_offset")]),
        ({"k": np.zeros(3455)}, [("GJ614", "q_offset")]),
        ({"q_offset": [0, 321, 2369, 3456], "seq_len_q": [1, 1, 1], "seq_len_kv": [1, 1, 1]}, [("GJ615", "q_offset")]),
        ({"seq_len_q": [5, 33, 17]}, [("GJ616", "seq_len_q")]),
        ({"seq_len_kv": [-1, 32, 17]}, [("GJ616", "seq_len_kv")]),
        ({"seq_len_kv": [5, 0, 17]}, [("GJ618", "seq_len_kv")]),
        ({"seq_len_q": [5, 0, 17], "seq_len_kv": [5, 0, 17]}, []),
        ({"q_offset": [0, 320, 2368, 2**31]}, [("GJ605", "q_offset")]),
    ],
)
def test_ragged_attention(change, expected):
    assert found("sdpa_ragged_shared_offset", RAGGED | change) == expected


@pytest.mark.parametrize("others", [LENGTHS, BUFFERS, {}], ids=["lengths", "buffers", "alone"])
def test_offsets_in_tokens_are_told_from_whatever_is_given(others):
    graph = resolved("sdpa_ragged_shared_offset")

    (finding,) = (each for each in check_inputs(graph, {"q_offset": [0, 5, 37, 54], **others}) if each.is_error)

    assert "look like tokens" in finding.message
    assert str(OFFSETS) in finding.help
    assert found(graph, {"q_offset": OFFSETS, **others}) == []


def test_a_multiplier_makes_tokens_right_and_elements_wrong():
    assert found("sdpa_ragged_multiplier", RAGGED | {"q_offset": [0, 5, 37, 54]}) == []
    assert found("sdpa_ragged_multiplier", RAGGED) == [("GJ614", "q_offset")]


def test_the_offsets_of_an_output_are_checked_too():
    graph = resolved("sdpa_ragged_separate_offsets")
    node = graph.nodes[0]
    offsets = node["O"].ragged_offset = tensor((4, 1, 1, 1), "INT32", name="written")

    assert found(graph, {offsets.name: [0, 320, 320, 320], "seq_len_q": [1, 1, 1]}) == [("GJ613", "written")]


def test_int32_offsets_that_wrap():
    graph = with_length("sdpa_ragged_shared_offset", 2**24)

    assert found(graph, {"q_offset": [0, 2**30, -(2**31), -(2**30)]}) == [("GJ611", "q_offset")]
    assert found(graph, {"seq_len_q": [2**24, 2**24, 0]}) == [("GJ611", "q_offset")]
    assert found(graph, {"seq_len_q": [2**24, 2**24 - 1, 0]}) == []
    assert found(with_length("sdpa_ragged_int64_offsets", 2**24), {"seq_len_q": [2**24] * 3}) == []


@pytest.mark.parametrize(
    ("totals", "expected"), [([0, 5, 37, 54], []), ([0, 5, 4, 20], ["GJ610"]), ([0, 5, 38, 54], ["GJ616"])]
)
def test_running_totals(totals, expected):
    findings = found("sdpa_ragged_cumulative_lengths", {"cu_q": totals, "q_offset": OFFSETS})

    assert findings == [(code, "cu_q") for code in expected]


def test_lengths_above_the_declared_total():
    graph = with_length("sdpa_backward_ragged", 64)

    assert found(graph, {"seq_len_q": [32, 32, 32], "seq_len_kv": [33, 32, 32]}) == [("GJ617", "seq_len_kv")]


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ([0, 2, 3, 4, 5], [0, -9, 320, 2368, 3456], []),
        ([0, 1, 2, 4, 4], OFFSETS, [("GJ614", "offset_of_offsets")]),
        ([0, 2, 1, 3, 4], OFFSETS, [("GJ610", "offset_of_offsets")]),
        ([0, 1, 2, 2, 4], OFFSETS, [("GJ613", "q_offset")]),
    ],
)
def test_nested_offsets(outer, inner, expected):
    assert found("sdpa_ragged_nested_offsets", RAGGED | {"offset_of_offsets": outer, "q_offset": inner}) == expected


def test_offsets_that_a_node_produces():
    graph = with_produced_offsets()

    assert found(graph, {"tokens": [0, 5, 37, 54], "factor": 64, **LENGTHS}) == []
    assert found(graph, {"tokens": [0, 5, 37, 54], "factor": 32, **LENGTHS}) == [("GJ613", "q_offset")]


def test_an_elementwise_node_alone_with_offsets_in_tokens():
    source = tensor((2, 2, 4, 4), stride=(32, 4, 8, 1), ragged_offset=tensor([3], "INT32", name="offsets"))
    graph = graph_of(Node(Pointwise(mode="NEG"), {"IN_0": source}, {"OUT_0": Tensor()}))

    assert found(graph, {"offsets": [0, 3, 5], "IN_0": np.zeros((8, 2, 4))}) == [("GJ612", "offsets")]
    assert found(graph, {"offsets": [0, 24, 40], "IN_0": np.zeros((8, 2, 4))}) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"seq_len_kv": [40, 17, 48]}, [("GJ619", "k_table")]),
        ({"v_table": [[0, 1, 9], [3, 4, 5], [6, 7, 8]]}, [("GJ619", "v_table")]),
    ],
)
def test_only_the_pages_in_use_must_be_in_the_pool(change, expected):
    assert found("sdpa_paged", PAGED | change) == expected


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([0, 64, 64], []), ([0, 40, 10], ["GJ620"]), ([0, 10, 65], ["GJ620"]), ([-1, 0, 0], ["GJ620"])],
)
@pytest.mark.parametrize("name", ["moe_grouped_matmul", "moe_grouped_matmul_backward"])
def test_group_offsets(name, offsets, expected):
    assert found(name, {"first_token_offset": offsets}) == [(code, "first_token_offset") for code in expected]


@pytest.mark.parametrize(
    ("mode", "index", "ks", "expected"),
    [
        ("SCATTER", [0, 1, 1, 0], [0, 0, 1, 1], []),
        ("SCATTER", [0, 2, 1, 0], [0, 0, 1, 1], [("GJ621", "TokenIndex")]),
        ("SCATTER", [0, 1, 1, 0], [0, 0, 2, 1], [("GJ621", "TokenKs")]),
        ("SCATTER", [0, 1, 1, 0], [0, 1, 1, 1], [("GJ621", "TokenIndex")]),
        ("GATHER", [3, 3, 0, 1], [9, 9, 9, 9], []),
        ("GATHER", [3, 3, -1, 1], [0, 0, 0, 0], [("GJ621", "TokenIndex")]),
    ],
)
def test_routing(mode, index, ks, expected):
    inputs = {"Token": tensor((1, 4, 8)), "Weight": tensor((2, 8, 8)), "FirstTokenOffset": tensor((2, 1, 1), "INT32")}
    inputs |= {port: tensor((1, 4, 1), "INT32") for port in ("TokenIndex", "TokenKs")}
    graph = graph_of(Node(MoeGroupedMatmul(mode=mode, top_k=2), inputs, {"Output": Tensor()}))

    assert found(graph, {"FirstTokenOffset": [0, 2], "TokenIndex": index, "TokenKs": ks}) == expected


def test_an_override_above_its_extent():
    inputs = {"A": tensor((2, 3, 4)), "B": tensor((2, 4, 5)), "M_override": tensor((2, 1, 1), "INT32")}
    graph = graph_of(Node(Matmul(), inputs, {"C": Tensor()}))

    assert found(graph, {"M_override": [0, 3]}) == []
    assert found(graph, {"M_override": [0, 4]}) == [("GJ616", "M_override")]
