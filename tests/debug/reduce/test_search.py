import numpy as np
import pytest

import graphjson
from graphjson._arrays.sides import sides_of
from graphjson._debug.reduce.bisection import Attempt, narrow
from graphjson._debug.reduce.probes import Location
from graphjson._verify import resolve
from tests.debug.reduce.cases import MARK, block, ragged_backward, searched
from tests.support import path_of


def is_marked(inputs, name):
    return name in inputs and (inputs[name] == MARK).any()


def uid(graph, name):
    return next(tensor.uid for tensor in resolve(graph).tensors if tensor.name == name)


def elements(search):
    return sum(array.size for array in search.best.inputs.values())


@pytest.mark.parametrize(
    ("fails", "least"),
    [
        (lambda kept: 40_000 in kept, 1),
        (lambda kept: 7 in kept and 40_000 in kept, 2),
        (lambda kept: 40_000 in kept and len(kept) > 64, 65),
        (lambda kept: len(kept) > 128 and len(kept) % 128 == 17, 145),
    ],
)
def test_the_tries_grow_with_the_logarithm(fails, least):
    tries = []

    def attempt(kept):
        tries.append(len(kept))
        return Attempt.FAILS if fails(kept) else Attempt.PASSES

    assert len(narrow(list(range(2**16 + 17)), attempt, is_new=True)) == least and len(tries) <= 4 * 16


def test_a_ragged_grouped_backward_graph_reduces_to_its_least_size():
    graph, inputs = ragged_backward([1024, 300, 900, 77], width=16, use_causal_mask=True, attn_scale=0.125)
    inputs["do"][1024 + 300 + 700, 17, 5] = MARK

    def fails(graph, inputs):
        is_long = all(name in inputs and inputs[name].max() > 64 for name in ("len_q", "len_kv"))
        return is_long and is_marked(inputs, "do") and graph.nodes[0].op.right_bound == 0

    search = searched(graph, inputs, fails)
    assert search.tries < 100 and search.best.graph.nodes[0]["Q"].dim == (1, 1, 65, 8)
    assert elements(search) == 65 * (5 * 8 + 1) + 2
    assert list(search.needs) == ["length above 64", "the causal mask", "the padding mask"]
    assert [search.best.origins[uid(graph, "do"), axis].tolist() for axis in (0, 1)] == [[2], [17]]


def test_a_sequence_that_only_has_to_be_there_becomes_short():
    graph, inputs = ragged_backward([200, 150, 180, 77], heads=4, key_heads=2, width=8)

    def fails(graph, inputs):
        (node,) = graph.nodes
        lengths = inputs.get("len_kv", np.zeros(1)).ravel()
        return node["K"].ragged_offset and node["Q"].dim[1] > node["K"].dim[1] and lengths[1:].max(initial=0) > 128

    search = searched(graph, inputs, fails)
    (node,) = search.best.graph.nodes
    assert [side.lengths(search.best.inputs) for side in sides_of(node.op, node)] == [[1, 1], [1, 129]]
    assert search.tries < 200 and {"heads per group above 1", "batch above 1"} <= search.needs.keys()


def test_a_block_reduces_to_the_two_nodes_and_one_weight_that_fail():
    inputs = graphjson.random_inputs(graph := block())
    inputs["gate_weight"][0, 37, 201] = MARK
    search = searched(graph, inputs, lambda g, i: is_marked(i, "gate_weight") and "swish" in [n.name for n in g.nodes])
    assert search.tries < 60 and [node.name for node in search.best.graph.nodes] == ["gate", "swish"]
    assert elements(search) == 2


def test_nodes_between_two_that_fail_together_are_bypassed():
    g = graphjson.Graph()
    g.output(g.exp(g.neg(g.abs(g.tanh(g.tensor([4, 4], "x"))))))

    def fails(graph, _):
        modes = [node.op.mode for node in graph.nodes]
        return modes[0] == "TANH_FWD" and modes[-1] == "EXP" and len(graph.outputs) == 1

    assert len(searched(g, graphjson.random_inputs(g), fails).best.graph.nodes) == 2


def test_a_known_location_saves_tries():
    graph, inputs = ragged_backward([256, 30, 200, 77], width=8)
    inputs["do"][256 + 30 + 150, 17, 5] = MARK
    location = Location(uid(graph, "dq"), ((2, 3), (17, 18), (150, 151), (0, 8)))
    blind, told = (searched(graph, inputs, lambda _, i: is_marked(i, "do"), start) for start in (None, location))
    assert elements(told) == elements(blind) and told.tries < blind.tries / 2


@pytest.mark.parametrize(
    "name", ["sdpa_paged", "sdpa_ragged_nested_offsets", "sdpa_dropout_mask", "sdpa_sink", "sdpa_band"]
)
def test_whatever_does_not_matter_goes(name):
    graph = graphjson.load(path_of(name))
    (node,) = searched(graph, graphjson.random_inputs(graph), lambda *_: True).best.graph.nodes
    assert {*node.inputs, *node.outputs} == {*"QKVO"}
    assert node.op.left_bound is node.op.right_bound is node["Q"].ragged_offset is None and node["K"].dim == (
        1,
        1,
        1,
        8,
    )


def test_a_layout_that_matters_stays_and_is_named():
    graph = graphjson.load(path_of("conv_fprop"))

    def fails(graph, _):
        image = graph.nodes[0]["X"]
        return image.stride[1] == 1 and min(image.dim[1:]) > 1

    search = searched(graph, graphjson.random_inputs(graph), fails)
    assert search.best.graph.nodes[0]["W"].stride[-1] == 1
    assert [need for need in search.needs if "layout" in need] == [f'the layout of "{graph.nodes[0]["X"].name}"']
