"""Comparing outputs."""

import math

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._compare import check_outputs, compare_outputs, poisoned, reached_by_padding
from graphjson._inputs.non_finite import trace
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Node, Tensor
from graphjson._ops.pointwise import Pointwise
from graphjson._reference import execute
from graphjson._verify import resolve
from tests.reference.graphs import graph_of, tensor
from tests.support import path_of, resolved

WITH_GAPS = {"q_offset": [0, 128, 256, 384], "seq_len_q": [1, 2, 1], "seq_len_kv": [1, 2, 1]}


def compared(got, expected, data_type="FLOAT"):
    source = tensor([len(got)], data_type)
    graph = graph_of(Node(Pointwise(mode="IDENTITY"), {"IN_0": source}, {"OUT_0": Tensor()}), data_type=data_type)
    return compare_outputs(graph, {}, *({graph.outputs[0]: np.array(side)} for side in (got, expected)))[0]


def test_the_worst_element_is_named():
    comparison = compared([3.0, 4.5], [3.0, 4])

    assert not comparison.matches
    assert str(comparison).endswith("worst at [1]: 4.5 against 4\n  column 1: 4.5 where 4 is expected")
    assert comparison.regions == (((1, 2),),)


@pytest.mark.parametrize(
    ("got", "expected", "matches"),
    [
        ([1.00001, -math.inf], [1.0, -math.inf], True),
        ([0.0], [-0.0], True),
        ([1.0, math.nan], [1.0, 0], False),
        ([1.0, 0], [1.0, math.nan], False),
        ([1.0, math.inf], [1.0, -math.inf], False),
        ([1.0, -3e38], [1.0, -math.inf], False),
        ([1e-9], [0.0], False),
    ],
)
def test_what_matches(got, expected, matches):
    assert compared(got, expected).matches is matches


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_doubles_are_compared_across_their_range(size):
    assert compared([1.00001 * size], [size], "DOUBLE").matches
    assert not compared([2 * size], [size], "DOUBLE").matches


def test_nan_in_both_is_pointed_out():
    assert str(compared([1.0, math.nan], [1.0, math.nan])).endswith("1 NaN in both")


def test_integers_are_exact():
    assert compared([2**62], [2**62], "INT64").matches
    assert not compared([2**62 + 1], [2**62], "INT64").matches


def test_gaps_are_poisoned_and_neither_read_nor_compared():
    graph = resolved("sdpa_ragged_shared_offset")
    inputs, (result,) = random_inputs(graph, bind(graph, WITH_GAPS)), graph.outputs
    spoiled, is_gap = poisoned(graph, inputs), np.repeat([False, True, False, False, False, True], 64)

    outputs = execute(graph, spoiled)

    assert (np.isnan(spoiled[graph.nodes[0]["K"]]) == is_gap).all()
    outputs[result][is_gap] = np.nan
    assert check_outputs(graph, inputs, outputs)[0].error == 0
    outputs[result][63] = np.nan
    assert "sequence 0, head 1, token 0, column 31: nan" in str(check_outputs(graph, inputs, outputs)[0])


@pytest.mark.parametrize("name", ["sdpa_padding", "sdpa_backward_padding", "sdpa_paged"])
def test_nan_in_padded_rows_shows_a_backend_that_reads_them(name):
    graph = resolved(name)
    inputs, query = random_inputs(graph, {}), graph.nodes[0]["Q"]
    outputs = execute(graph, inputs)

    def masking_by_multiplication(arrays):
        return {tensor: array + 0 * arrays[query].sum() for tensor, array in execute(graph, arrays).items()}

    assert reached_by_padding(graph, inputs, outputs, lambda arrays: execute(graph, arrays)) == []
    assert reached_by_padding(graph, inputs, outputs, masking_by_multiplication) == graph.outputs


def test_a_graph_without_padded_rows_is_not_run_again():
    graph = resolved("sdpa")
    assert reached_by_padding(graph, random_inputs(graph, {}), {}, None) is None


def test_padded_rows_stay_undefined_through_an_elementwise_node():
    graph = graphjson.load(path_of("sdpa_padding"))
    graph.nodes.append(Node(Pointwise(mode="EXP"), {"IN_0": graph.nodes[0]["O"]}, {"OUT_0": Tensor()}))
    graph = resolve(graph)
    inputs = random_inputs(graph, bind(graph, {"seq_len_q": [24, 3, 24]}))
    outputs = execute(graph, inputs)

    for first, matches in ((3, True), (2, False)):
        for array in outputs.values():
            array[1, :, first:] = np.nan
        assert [comparison.matches for comparison in check_outputs(graph, inputs, outputs)] == [matches] * 3


def test_rows_that_no_expert_takes_are_undefined():
    graph = resolved("moe_grouped_matmul")
    inputs = random_inputs(graph, bind(graph, {"first_token_offset": [4, 10, 40]}))
    outputs = execute(graph, inputs)

    for last, matches in ((4, True), (5, False)):
        outputs[graph.outputs[0]][0, :last] = np.nan
        assert check_outputs(graph, inputs, outputs)[0].matches is matches


@pytest.mark.parametrize(("x", "words"), [(-4, '"root" is the first node to make NaN'), (4, "the GPU's kernels did")])
def test_a_nan_from_a_gpu_is_traced_on_the_reference(x, words):
    graph = graphjson.Graph()
    graph.output(graph.exp(graph.sqrt(graph.tensor([1], "x"), name="root")), "y")
    graph = resolve(graph)

    (note,) = trace(graph, bind(graph, {"x": [x]}), {graph.outputs[0]: np.float32([np.nan])})

    assert words in note
