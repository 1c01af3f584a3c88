"""Packed tokens follow the sequences that a cut keeps."""

import numpy as np
import pytest

import graphjson
from examples import packed_llama_block as block
from graphjson import GraphError, cut
from tests.builder.test_packed import CU_SEQLENS, offsets_in_elements
from tests.debug.reduce.cases import MARK, searched

LENGTHS = [5, 20, 0, 9]


def packed_block(first=0):
    graph = block.build(tokens=48, longest=24, hidden=64, inner=32)
    inputs = block.random_weights(graph) | block.random_batch(graph, LENGTHS)
    return graph, inputs | {"cu_seqlens": inputs["cu_seqlens"] + first}


def result(graph, inputs):
    return graphjson.run(graph, inputs, backend="reference")["y"]


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        ({"sequences": [1, 3]}, [*range(5, 34)]),
        ({"sequences": 3, "tokens": slice(4)}, [*range(25, 29)]),
        ({"tokens": slice(6)}, [*range(11), *range(25, 31)]),
    ],
)
def test_a_cut_of_the_block_gives_its_rows_of_the_result(first, arguments, rows):
    graph, inputs = packed_block(first)
    part, kept = cut(graph, inputs, **arguments)
    np.testing.assert_array_equal(result(part, kept), result(graph, inputs)[np.add(rows, first)])
    assert len(part.nodes) == len(graph.nodes) and kept.keys() == inputs.keys()


def test_with_no_inputs_the_capacity_falls_to_what_the_sequences_can_hold():
    part, _ = cut(packed_block()[0], {}, sequences=[0, 1], tokens=slice(8))
    assert (part["x"].dim, part["positions"].dim, part["cu_seqlens"].dim[0]) == ((16, 64), (16,), 3)


def test_tokens_that_two_batches_view_are_not_cut():
    g = graphjson.Graph()
    x = g.tensor([8, 1, 8], "x")
    q, k = (g.as_ragged(x, g.tensor([3], name, data_type="INT32"), 8) for name in ("a", "b"))
    for ragged in (q, k):
        g.output(ragged * 2)
    with pytest.raises(GraphError, match="cannot be cut"):
        cut(g, {}, axes={(q, 0): 0})


def test_a_failure_that_needs_the_views_reduces_to_its_token():
    graph, inputs = packed_block()
    inputs["x"][17, 40] = MARK

    def fails(graph, inputs):
        return "x" in inputs and (inputs["x"] == MARK).any() and "SDPA" in [node.tag for node in graph.nodes]

    search = searched(graph, inputs, fails)
    (x,) = (tensor for tensor in search.best.graph.inputs if tensor.name == "x")
    assert x.dim == (1, 1) and search.tries < 200


def test_offsets_of_rank_1_outlive_the_node_that_computes_them():
    graph = offsets_in_elements()
    inputs = graphjson.random_inputs(graph, {"cu": CU_SEQLENS})
    part, kept = cut(graph, inputs, axes={("r", 0): [2]})
    np.testing.assert_array_equal(result(part, kept)[:10], result(graph, inputs)[4:14])
