"""The spare rows of packed tokens may hold anything, so a node that combines tokens gets a warning."""

import pytest

import graphjson
from graphjson import Graph


def warnings(before=None, after=None):
    g = Graph()
    x, starts = g.tensor([32, 16], "x"), g.tensor([3], "starts", data_type="INT32")
    x = before(g, x) if before else x
    tokens = g.as_packed(g.relu(g.as_ragged(g.reshape(x, [32, 2, 8]), starts, max_length=16)), tokens=32)
    y = g.reshape(tokens, [32, 16])
    g.output(after(g, y) if after else y)
    return [each for each in graphjson.validate(g) if each.code == "GJ413"]


MIXING = {
    "mean": lambda g, x: x - g.reduction(x, "AVG", axes=0),
    "weight gradient": lambda g, x: x @ (g.transpose(x, [1, 0]) @ x),
    "norm over tokens": lambda g, x: g.rmsnorm(x, g.tensor([32, 1]), epsilon=1e-5)[0],
}
APART = {
    "product": lambda g, x: x @ g.tensor([16, 16]),
    "softmax": lambda g, x: g.softmax(x),
    "norm": lambda g, x: g.rmsnorm(x, g.tensor([16]), epsilon=1e-5)[0],
    "halves": lambda g, x: g.concatenate([x[:, 8:], x[:, :8]], axis=1),
}


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("name", MIXING)
def test_a_node_that_combines_tokens_is_named(name, place):
    assert [each.severity for each in warnings(**{place: MIXING[name]})] == ["warning"]


@pytest.mark.parametrize("name", APART)
def test_nodes_that_keep_tokens_apart_pass(name):
    assert warnings(APART[name], APART[name]) == []
