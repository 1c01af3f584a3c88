import copy
import pickle
import sys
from dataclasses import fields

import pytest

import graphjson
from graphjson import Graph, Tensor
from graphjson._ir.graph import reachable
from tests.builder.support import load, reloaded

COPIERS = {
    "clone": lambda graph: graph.clone()[0],
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}
DEEPER_THAN_THE_STACK = sys.getrecursionlimit() + 100


@pytest.fixture(params=COPIERS)
def copier(request):
    return COPIERS[request.param]


@pytest.mark.parametrize(
    "name",
    [
        "sdpa_ragged_shared_offset",
        "sdpa_ragged_nested_offsets",
        "built/sdpa_backward_ragged",
        "special/batchnorm_peer_stats",
        "special/scalars_of_every_type",
    ],
)
def test_a_copy_has_the_same_document_and_nothing_of_the_original(copier, name):
    graph = load(name)

    twin = copier(graph)

    assert graphjson.dumps(twin) == graphjson.dumps(graph)
    theirs, ours = reachable(twin, peer_stats=True), reachable(graph, peer_stats=True)
    assert len(theirs) == len(ours) and not theirs.keys() & ours.keys() and not {*twin.nodes} & {*graph.nodes}
    assert all(tensor._owner is twin for tensor in theirs)


def test_a_shallow_copy_of_a_tensor_has_every_field():
    values = {field.name: (field.name,) for field in fields(Tensor)}

    twin = copy.copy(Tensor(**values))

    assert {name: getattr(twin, name) for name in values} == values


def test_the_map_keeps_shared_offsets_shared_and_nested_ones_nested():
    graph = load("sdpa_ragged_nested_offsets")

    twin, copies = graph.clone()

    assert copies == {tensor: twin[tensor.uid] for tensor in graph.tensors}
    assert twin["q"].ragged_offset is twin["k"].ragged_offset is copies[graph["q"].ragged_offset]
    assert twin["q"].ragged_offset.ragged_offset is copies[graph["offset_of_offsets"]]


def test_building_goes_on_in_a_copy_as_in_the_original(copier):
    graph = Graph(io_data_type="HALF")
    graph.relu(graph.tensor([4, 4], "x")[1:], name="y")
    twin, before = copier(graph), graphjson.dumps(graph)

    twin.output(twin["x"] + twin.output("y::OUT_0")[:1])

    assert graphjson.dumps(graph) == before
    graph.output(graph["x"] + graph.output("y::OUT_0")[:1])
    assert graphjson.dumps(graph) == graphjson.dumps(twin)


@pytest.fixture(scope="module")
def deep():
    """A long chain of nodes on a tensor whose offsets are a long chain too."""
    graph, offsets = Graph(), None
    for batch in range(DEEPER_THAN_THE_STACK, 0, -1):
        offsets = graph.tensor([batch, 1, 1, 1], data_type="INT32", ragged_offset=offsets)
    graph.output(offsets, "top")
    tensor = graph.tensor([2])
    for _ in range(DEEPER_THAN_THE_STACK):
        tensor = -tensor
    graph.output(tensor)
    return reloaded(graph)


def test_copies_do_not_recurse(copier, deep):
    assert graphjson.dumps(copier(deep)) == graphjson.dumps(deep)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_lone_tensor_or_node_takes_its_graph_along(how, deep):
    tensor, node = COPIERS[how](deep["top"]), COPIERS[how](deep.nodes[0])

    assert tensor is tensor._owner["top"] is not deep["top"]
    assert node is node["OUT_0"]._owner.nodes[0] is not deep.nodes[0]
