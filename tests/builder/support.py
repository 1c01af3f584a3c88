"""What the builder's tests share."""

from contextlib import contextmanager

import pytest

import graphjson
from graphjson._analysis.differences import differences
from graphjson._backends.plan import run
from graphjson._verify import resolve
from tests.support import path_of


def load(name):
    return graphjson.load(path_of(name))


def differ(first, second):
    return [str(difference) for difference in differences(resolve(first), resolve(second))]


def evaluate(graph, **inputs):
    return run(graph, inputs, backend="reference")


def tags(graph):
    return [node.tag for node in graph.nodes]


def reloaded(graph):
    """The graph's document, read again; it must be valid."""
    copy = graphjson.loads(graphjson.dumps(graph))
    assert [str(found) for found in graphjson.validate(copy) if found.severity == "error"] == []
    return copy


@contextmanager
def refused(graph, code, match=None):
    """The block raises this one diagnostic, and leaves the graph as it was."""
    before = graphjson.dumps(graph)
    with pytest.raises(graphjson.GraphError, match=match) as raised:
        yield
    assert [found.code for found in raised.value.diagnostics] == [code]
    assert graphjson.dumps(graph) == before


def ragged(graph, name="x", dim=(3, 2, 8, 16), offsets=None, **options):
    offsets = offsets or graph.tensor([dim[0] + 1, 1, 1, 1], f"{name}_offsets", data_type="INT32")
    return graph.tensor(dim, name, ragged_offset=offsets, **options)
