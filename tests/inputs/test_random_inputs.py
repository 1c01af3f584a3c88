"""Drawn inputs make sense, and agree with those that are given."""

import itertools

import numpy as np
import pytest

from graphjson._arrays.binding import bind
from graphjson._arrays.errors import RunError
from graphjson._arrays.tensor_files import read_tensors
from graphjson._inputs.index_checks import check_values
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Node, Tensor
from graphjson._ops.attention import Sdpa
from graphjson._ops.matmul import Matmul, MoeGroupedMatmul
from graphjson._ops.pointwise import Pointwise
from graphjson._reference import execute
from tests.reference.graphs import graph_of, tensor, with_length, with_produced_offsets
from tests.support import FIXTURES, fixtures, resolved


def drawn(graph, given=None, seed=0):
    """By name."""
    inputs = random_inputs(graph, bind(graph, given or {}), seed)
    assert check_values(graph, inputs) == []
    return {held.name: array.squeeze() for held, array in inputs.items()}


def recorded_inputs(graph, name):
    return bind(graph, read_tensors(FIXTURES / "graphs" / f"{name}.inputs.safetensors"))


def test_the_seed_decides_and_a_given_input_changes_no_other():
    graph = resolved("pointwise_add")

    first, again, other = drawn(graph), drawn(graph, {"y": np.zeros((2, 4, 16))}), drawn(graph, seed=1)

    assert (first["x"] == again["x"]).all()
    assert (first["x"] != other["x"]).all()
    assert (first["x"] != first["y"]).all()
    assert not again["y"].any()


@pytest.mark.parametrize(
    "name", [path.stem for path in fixtures("graphs") if "ragged" in path.stem or "paged" in path.stem]
)
def test_any_one_or_two_recorded_inputs_can_be_given(name):
    graph = resolved(name)
    recorded = recorded_inputs(graph, name)
    for kept in [*itertools.combinations(recorded, 1), *itertools.combinations(recorded, 2)]:
        given = {held: recorded[held] for held in kept}

        inputs = random_inputs(graph, given, agreeing=False)

        assert [finding.message for finding in check_values(graph, inputs) if finding.is_error] == []
        assert all(inputs[held] is array for held, array in given.items())


def test_offsets_follow_lengths_and_lengths_follow_offsets_or_buffers():
    graph = resolved("sdpa_ragged_shared_offset")

    assert drawn(graph, {"seq_len_q": [1, 2, 3], "seq_len_kv": [2, 1, 3]})["q_offset"].tolist() == [0, 128, 256, 448]
    assert drawn(graph, {"q_offset": [0, 64, 192, 384]})["seq_len_kv"].tolist() == [1, 2, 3]
    assert drawn(graph, {"q": np.zeros((50, 2, 32))})["seq_len_q"].sum() == 50


def test_offsets_that_a_node_produces_are_drawn_at_their_source():
    inputs = drawn(with_produced_offsets(), {"seq_len_q": [1, 2, 3]})

    assert (inputs["tokens"].tolist(), inputs["factor"], inputs["q"].size) == ([0, 1, 3, 6], 64, 384)


def test_where_nothing_drawn_would_do_the_caller_is_asked():
    with pytest.raises(RunError, match="none that suit this graph"):
        drawn(resolved("sdpa_ragged_shared_offset"), {"seq_len_q": [32, 32, 32], "q": np.zeros(64)})


def test_drawn_batches_stay_small_and_within_the_declared_total():
    assert drawn(with_length("sdpa_ragged_int64_offsets", 2**30))["seq_len_q"].max() <= 2048
    assert drawn(with_length("sdpa_backward_ragged", 2**20))["seq_len_q"].sum() == 96


@pytest.mark.parametrize("seed", range(5))
def test_a_bottom_right_band_gets_no_more_queries_than_keys(seed):
    inputs = drawn(resolved("sdpa_padding_bottom_right"), seed=seed)

    assert (inputs["seq_len_q"] <= inputs["seq_len_kv"]).all()


@pytest.mark.parametrize("stride", [(96, 32, 8, 1), (8, 512, 8, 1), (0, 8, 72, 1)], ids=["BHSD", "HTD", "packed QKV"])
def test_sequences_do_not_overlap_in_other_layouts(stride):
    offsets, lengths = tensor((4, 1, 1, 1), "INT32", name="offsets"), tensor((3, 1, 1, 1), "INT32", name="lengths")
    ports = {port: tensor((3, 3, 4, 8), "HALF", stride, ragged_offset=offsets) for port in "QKVO"}
    result = {"O": ports.pop("O")}
    graph = graph_of(Node(Sdpa(padding_mask=True), ports | {"SEQ_LEN_Q": lengths, "SEQ_LEN_KV": lengths}, result))

    inputs = drawn(graph)

    places = [
        inputs["offsets"][n] + np.dot(index, stride[1:])
        for n, length in enumerate(inputs["lengths"])
        for index in np.ndindex(3, length, 8)
    ]
    assert len(set(places)) == len(places)
    assert max(places) < inputs["Q"].size


@pytest.mark.parametrize(
    ("name", "ports"),
    [
        ("sdpa_backward_padding", "O Stats"),
        ("sdpa_backward_ragged", "O Stats"),
        ("layernorm_backward", "MEAN INV_VARIANCE"),
        ("rmsnorm_backward", "INV_VARIANCE"),
        ("batchnorm_backward", "MEAN INV_VARIANCE"),
    ],
)
def test_a_backward_node_gets_what_its_forward_pass_gave(name, ports):
    graph = resolved(name)
    recorded, left_out = recorded_inputs(graph, name), [graph.nodes[0][port] for port in ports.split()]

    inputs = random_inputs(graph, {held: array for held, array in recorded.items() if held not in left_out})

    for held in left_out:
        finite = np.isfinite(inputs[held])
        np.testing.assert_allclose(inputs[held][finite], recorded[held][finite], rtol=2e-3, atol=2e-3)


def test_fp8_factors_come_in_reciprocal_pairs():
    inputs = drawn(resolved("sdpa_fp8_backward"), {"scale_s": 8})

    assert inputs["descale_s"] == 1 / 8
    assert inputs["scale_dP"] * inputs["descale_dP"] == 1


def test_operands_are_positive_where_a_later_node_needs_it():
    product = Tensor(is_virtual=True)
    graph = graph_of(
        Node(Matmul(), {"A": tensor((8, 8)), "B": tensor((8, 8))}, {"C": product}),
        Node(Pointwise(mode="LOG"), {"IN_0": product}, {"OUT_0": Tensor()}),
    )

    (result,) = execute(graph, random_inputs(graph, {})).values()

    assert np.isfinite(result).all()


@pytest.mark.parametrize("given", [{}, {"TokenIndex": [2, 2, 0, 1, 0, 1]}, {"TokenKs": [0, 0, 0, 1, 1, 1]}])
def test_drawn_routing_scatters_to_every_row(given):
    inputs = {"Token": tensor((1, 6, 8)), "Weight": tensor((2, 8, 8)), "FirstTokenOffset": tensor((3, 1, 1), "INT32")}
    inputs |= {port: tensor((1, 6, 1), "INT32") for port in ("TokenIndex", "TokenKs")}
    graph = graph_of(Node(MoeGroupedMatmul(mode="SCATTER", top_k=2), inputs, {"Output": Tensor()}))

    routing = drawn(graph, given)

    assert sorted(2 * routing["TokenIndex"] + routing["TokenKs"]) == list(range(6))
    assert routing["FirstTokenOffset"][[0, -1]].tolist() == [0, 6]


def test_elements_that_share_an_address_are_drawn_equal():
    inputs = {"IN_0": tensor((3, 3), stride=(0, 1)), "IN_1": tensor((3, 3), stride=(1, 1))}

    arrays = drawn(graph_of(Node(Pointwise(mode="ADD"), inputs, {"OUT_0": tensor((3, 3))})))

    assert (arrays["IN_0"] == arrays["IN_0"][0]).all()
    assert (arrays["IN_1"] == arrays["IN_1"].T).all()


@pytest.mark.parametrize("inner", [2**24, 1], ids=["an input", "a virtual tensor"])
def test_a_graph_too_large_for_memory_is_refused(inner):
    product = Tensor(is_virtual=True)
    graph = graph_of(
        Node(Matmul(), {"A": tensor((2**22, inner)), "B": tensor((inner, 2**22))}, {"C": product}),
        Node(Matmul(), {"A": product, "B": tensor((2**22, 1))}, {"C": Tensor()}),
    )

    with pytest.raises(RunError, match="too large") as refusal:
        execute(graph, random_inputs(graph, {}))

    assert [found.code for found in refusal.value.diagnostics] == ["GJ631"]


@pytest.mark.parametrize("depth", [64, 65])
def test_offsets_may_be_nested_64_deep(depth):
    offsets = None
    for entries in range(depth + 2, 2, -1):
        offsets = tensor((entries, 1, 1, 1), "INT32", ragged_offset=offsets)
    source = tensor((2, 1, 4, 1), ragged_offset=offsets)
    graph = graph_of(Node(Pointwise(mode="NEG"), {"IN_0": source}, {"OUT_0": Tensor()}))

    if depth > 64:
        assert [finding.rule.code for finding in check_values(graph, {})] == ["GJ631"]
    else:
        inputs = random_inputs(graph, {})
        assert execute(graph, inputs)[graph.outputs[0]].tolist() == (-inputs[graph.nodes[0]["IN_0"]]).tolist() != []
