import io
import pickle

import pytest

import graphjson
from tests.support import CURRENT, FIXTURES, fixture_id

RELEASED = (FIXTURES / "pickles/0.1.0.pickle").read_bytes()


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        public = {"graphjson": graphjson.__all__, "graphjson.ops": graphjson.ops.__all__, "builtins": [name]}
        assert name in public.get(module, ()), f"{module}.{name} is private"
        return super().find_class(module, name)


def test_graphs_that_the_first_release_pickled_load_whole():
    pairs = pickle.loads(RELEASED)

    assert [graphjson.dumps(graph) for graph, _ in pairs] == [document for _, document in pairs]
    unfinished = pairs[-1][0]
    assert unfinished.output("y::OUT_0").data_type == "HALF"


def test_new_pickles_name_only_public_classes_even_with_unknown_keys():
    for graph, document in pickle.loads(RELEASED):
        assert graphjson.dumps(PublicOnly(io.BytesIO(pickle.dumps(graph))).load()) == document


@pytest.mark.parametrize("path", CURRENT[::4], ids=fixture_id)
def test_an_inferred_and_indexed_graph_names_only_public_classes(path):
    graph = graphjson.load(path)
    graph.infer()
    consumers = [len(graph.consumers(tensor)) for tensor in graph.tensors]

    twin = PublicOnly(io.BytesIO(pickle.dumps(graph))).load()

    assert graphjson.dumps(twin) == graphjson.dumps(graph)
    assert [len(twin.consumers(tensor)) for tensor in twin.tensors] == consumers
