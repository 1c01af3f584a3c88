import json

import pytest

import graphjson
from graphjson._backends.cudnn.frontend.targets import load_target
from tests.support import document, fixture_id, fixtures, path_of

pytestmark = pytest.mark.cudnn


@pytest.fixture
def h100():
    return load_target("h100").graph_arguments


@pytest.fixture
def cudnn(h100):
    import cudnn

    return cudnn


def attention(cudnn, options, width=32, **arguments):
    half, single = cudnn.data_type.HALF, cudnn.data_type.FLOAT
    pygraph = cudnn.pygraph(io_data_type=half, intermediate_data_type=single, compute_data_type=single, **options)
    q, k, v = (pygraph.tensor([2, 2, 32, width], name=name) for name in "qkv")
    o, _ = pygraph.sdpa(q, k, v, attn_scale=0.2, generate_stats=False, name="attention", **arguments)
    o.set_output(True).set_dim(q.get_dim()).set_stride(q.get_stride())
    return pygraph, o


@pytest.mark.parametrize("path", fixtures("graphs"), ids=fixture_id)
def test_each_recorded_graph_goes_out_and_comes_back(path, h100):
    graph = graphjson.load(path)
    back = graphjson.from_pygraph(graphjson.to_pygraph(graph, **h100))
    assert back.fingerprint() == graph.fingerprint()
    assert {(t.uid, t.name) for t in back.outputs} == {(t.uid, t.name) for t in graph.outputs}


def test_taking_a_graph_needs_no_device_and_leaves_it_open(cudnn):
    pygraph, o = attention(cudnn, {})
    assert graphjson.from_pygraph(pygraph).fingerprint() == graphjson.load(path_of("sdpa")).fingerprint()

    o.set_output(False)
    pygraph.relu(o).set_output(True)
    assert [node.tag for node in graphjson.from_pygraph(pygraph).nodes] == ["SDPA", "POINTWISE"]


def test_a_built_pygraph_gives_the_graph_that_it_came_from(h100):
    graph = graphjson.load(path_of("sdpa_backward"))
    pygraph = graphjson.to_pygraph(graph, **h100)
    pygraph.key()
    assert "Attn_scale" in repr(pygraph)

    back = graphjson.from_pygraph(pygraph)

    assert back.fingerprint() == graph.fingerprint() and graphjson.validate(back) == []


def test_a_graph_that_the_frontend_refuses_still_comes_out(cudnn):
    pygraph, _ = attention(cudnn, {}, width=30)
    assert graphjson.from_pygraph(pygraph).nodes[0]["Q"].dim == (2, 2, 32, 30)


@pytest.mark.parametrize("name, attributes", [("conv_bias_relu", {}), ("pointwise_elu", {"elu_alpha": "40000000"})])
def test_the_frontend_compiles_what_it_is_handed(name, attributes, cudnn, h100):
    doc = document(name)
    doc["nodes"][-1].update(attributes)
    graph = graphjson.loads(json.dumps(doc))

    pygraph = graphjson.to_pygraph(graph, **h100)
    pygraph.build([cudnn.heur_mode.A])

    assert isinstance(pygraph, cudnn.pygraph)
    assert graphjson.loads(bytes(pygraph.serialize())).fingerprint() == graph.fingerprint()


def test_what_the_frontend_cannot_say_is_refused_by_name(h100):
    with pytest.raises(graphjson.GraphError, match=r"GJ811.*RESAMPLE"):
        graphjson.to_pygraph(graphjson.load(path_of("special/resample")), **h100)
    graph = graphjson.load(path_of("sdpa"))
    graph.nodes[0]["Q"].alignment = 8
    with pytest.raises(graphjson.GraphError, match="Q: alignment 8 → 16"):
        graphjson.to_pygraph(graph, **h100)
    with pytest.raises(TypeError, match="pygraph"):
        graphjson.from_pygraph("graph.json")
