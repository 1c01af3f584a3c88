"""What follows a resize and a cut alike, since one solver works out both."""

import numpy as np
import pytest

import graphjson
from graphjson import Graph, GraphError
from tests.support import path_of


def statistics(*counts):
    """Returns a graph with a BN_FINALIZE for each count, all of the sums of one [4, 2, 3, 3] input."""
    graph = Graph()
    sums = graph.genstats(graph.tensor([4, 2, 3, 3], "x"))
    scale, bias = (graph.tensor([1, 2, 1, 1], name) for name in ("scale", "bias"))
    for count in counts:
        count = count or graph.tensor([1, 1, 1, 1], "count", data_type="INT64", is_pass_by_value=True)
        graph.output(graph.bn_finalize(*sums, scale, bias, epsilon=1e-5, accum_count=count)[2], "mean")
    return graph


def assert_right_mean(graph, inputs):
    mean = graphjson.run(graph, inputs, backend="reference")["mean"]
    np.testing.assert_allclose(mean.ravel(), inputs["x"].mean((0, 2, 3)), atol=1e-5)


@pytest.mark.parametrize("dim", [[2, 2, 3, 3], [8, 2, 5, 1], [4, 4, 3, 3]])
def test_a_resized_batch_norm_gives_the_mean_of_its_new_input(dim):
    graph = statistics(36)
    graph.resize({"x": dim})
    assert_right_mean(graph, graphjson.random_inputs(graph))


@pytest.mark.parametrize("count", [36, None])
def test_a_cut_batch_norm_gives_the_mean_of_what_is_left(count):
    graph = statistics(count)
    inputs = graphjson.random_inputs(graph, {} if count else {"count": np.full((1, 1, 1, 1), 36)})
    assert_right_mean(*graphjson.cut(graph, inputs, axes={("x", 0): [1]}))


def test_a_count_over_several_gpus_keeps_its_multiple():
    graph = statistics(8 * 36)
    graph.resize({"x": [1, None, None, None]})
    assert graph.nodes[-1]["ACCUM_COUNT"].scalar.value == 8 * 9


def test_a_count_that_cannot_follow_is_refused():
    graph = statistics(37)
    with pytest.raises(GraphError, match="whole number"):
        graph.resize({"x": [1, None, None, None]})
    assert (graph["x"].dim[0], graph.nodes[-1]["ACCUM_COUNT"].scalar.value) == (4, 37)


def test_another_reader_of_the_count_keeps_its_value():
    graph = statistics(36)
    finalize = graph.nodes[-1]
    graph.output(graph.mul(graph["x"], count := finalize["ACCUM_COUNT"]))
    graph.resize({"x": [1, None, None, None]})
    assert (finalize["ACCUM_COUNT"].scalar.value, count.scalar.value) == (9, 36)


@pytest.mark.parametrize(
    ("tensor", "axis", "wanted"), [("a", 1, (1, 5, 5)), ("b", 2, (5, 1, 5)), ("a", 2, (5, 5, 1))], ids="MNK"
)
def test_each_override_counts_what_a_cut_leaves_of_its_own_axis(tensor, axis, wanted):
    graph, names = Graph(), ("m_override", "n_override", "k_override")
    sizes = {name: graph.tensor([1, 1, 1], name, data_type="INT32") for name in names}
    graph.output(graph.matmul(graph.tensor([1, 8, 8], "a"), graph.tensor([1, 8, 8], "b"), **sizes))
    inputs = graphjson.random_inputs(graph, {name: np.full((1, 1, 1), 5) for name in names})

    _, left = graphjson.cut(graph, inputs, axes={(tensor, axis): [4, 5, 6, 7]})

    assert tuple(left[name].item() for name in names) == wanted


@pytest.mark.parametrize(
    ("name", "port", "axis", "extent"),
    [
        ("sdpa_ragged_nested_offsets", "Q", 0, 1),
        ("sdpa_padding", "K", 2, 5),
        ("conv_fprop_strided_dilated", "Y", 2, 2),
        ("block_scale_matmul", "X", 2, 64),
    ],
    ids=["offsets", "lengths", "window", "block scales"],
)
def test_a_cut_to_the_first_entries_gives_the_graph_that_a_resize_gives(name, port, axis, extent):
    graph = graphjson.load(path_of(name))
    graph.infer()
    tensor = graph.nodes[0][port]

    part, _ = graphjson.cut(graph, {}, axes={(tensor.uid, axis): range(extent)})
    graph.resize({tensor: [extent if other == axis else None for other in range(len(tensor.dim))]})

    assert part.fingerprint() == graph.fingerprint() != graphjson.load(path_of(name)).fingerprint()


def test_pages_must_hold_the_last_key():
    graph = graphjson.load(path_of("sdpa_paged"))
    (node,) = graph.nodes
    room = node["Page_table_K"].dim[2] * node["K"].dim[2]
    graph.set_attributes(node, max_seq_len_kv=room)
    with pytest.raises(GraphError, match=f"do not hold {room + 1} keys"):
        graph.set_attributes(node, max_seq_len_kv=room + 1)


def test_an_extent_that_outgrows_64_bits_on_the_way_is_refused():
    graph = Graph()
    graph.output(graph.reshape(graph.tensor([2, 4, 8], "x"), [2, 32])[1])
    with pytest.raises(GraphError, match="GJ204"):
        graph.resize({"x": [None, 2**62, None]})
