"""A cut of the inputs must give the same cut of the outputs, wherever the mathematics says so."""

import numpy as np
import pytest

import graphjson
from graphjson import GraphError, cut
from graphjson._arrays.binding import bind, keys_of
from graphjson._arrays.ragged import packing
from graphjson._arrays.sides import rows_in_use
from graphjson._reference import with_derived
from graphjson._verify import resolve
from tests.debug.reduce.cases import block, ragged_backward
from tests.support import fixtures, found, path_of

ATTENTION = [p.stem for p in fixtures("graphs") if "sdpa" in p.stem and not {"philox", "alibi"} & {*p.stem.split("_")}]


def loaded(name):
    graph = graphjson.load(path_of(name))
    return graph, graphjson.random_inputs(graph)


def results(graph, inputs):
    """Returns the dense outputs, with zeros past each length."""
    outputs, resolved = graphjson.run(graph, inputs, backend="reference"), resolve(graph)
    known, keys, dense = with_derived(resolved, bind(resolved, inputs)), keys_of(resolved), {}
    for tensor in resolved.outputs:
        array = outputs[keys[tensor]].astype(float)
        sequences = list(packing(tensor, known).sequences(array)) if tensor.ragged_offset else array
        if rows := rows_in_use(resolved, known).get(tensor):
            array = np.zeros(tensor.dim)
            for place, sequence, count in zip(array, sequences, rows, strict=True):
                place[:, :count] = sequence[:, :count]
        dense[keys[tensor]] = array
    return dense


def same(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", ATTENTION)
def test_a_sequence_and_a_head_give_their_part_of_every_output(name):
    graph, inputs = loaded(name)
    node = next(node for node in resolve(graph).nodes if node.op.is_attention)
    heads, groups = node["Q"].dim[1], node["K"].dim[1]
    whole, part = results(graph, inputs), results(*cut(graph, inputs, sequences=-1, heads=-1))
    for key in (key for key, array in whole.items() if array.size > 1):
        same(part[key], whole[key][-1:, -(heads // groups if whole[key].shape[1] == heads else 1) :])


@pytest.mark.parametrize(
    "name", [name for name in ATTENTION if "ragged" in name or "paged" in name or "padding" in name]
)
@pytest.mark.parametrize("keys", [slice(1, None), slice(0, None, 3)])
def test_kept_keys_are_the_ones_that_attention_sees(name, keys):
    from graphjson._arrays.sides import sides_of
    from graphjson._debug.reduce.case import Case
    from graphjson._debug.reduce.pages import unpaged
    from graphjson._reference.calls import operands

    def values(graph, inputs):
        case = Case(resolved := resolve(graph), bind(resolved, inputs))
        case = unpaged(case, resolved.nodes[0]) if "paged" in name else case
        (node,) = case.graph.nodes
        lengths = sides_of(node.op, node)[1].lengths(case.inputs)
        return [own[:, :length] for own, length in zip(operands(node, case.inputs)["V"], lengths, strict=True)]

    graph, inputs = loaded(name)
    for part, whole in zip(values(*cut(graph, inputs, keys=keys)), values(graph, inputs), strict=True):
        np.testing.assert_array_equal(part, whole[:, keys])


def test_pages_leave_the_pool_with_their_keys():
    graph, inputs = loaded("sdpa_paged")
    size = graph.nodes[0]["K"].dim[2]
    part, kept = cut(graph, inputs, sequences=0, pages=[1])
    assert part.nodes[0]["K"].dim[0] == 1 and part.nodes[0]["Page_table_K"].dim == (1, 1, 1, 1)
    same(
        *(
            next(iter(results(*each).values()))
            for each in ((part, kept), cut(graph, inputs, sequences=0, keys=range(size, 2 * size)))
        )
    )
    pool, table = (graph.nodes[0][port].name for port in ("K", "Page_table_K"))
    np.testing.assert_array_equal(kept[pool][0], inputs[pool][inputs[table][0, 0, 1, 0]])


def test_a_ragged_backward_graph_keeps_a_whole_group_and_its_totals_follow():
    graph, inputs = ragged_backward([9, 4, 7], heads=8, key_heads=2, width=8)
    part, kept = cut(graph, inputs, sequences=[2], heads=[5])
    assert (part["q"].dim, part["k"].dim, part.nodes[0].op.max_total_seq_len_q) == ((1, 4, 9, 8), (1, 1, 9, 8), 7)
    assert [kept[name].ravel().tolist() for name in ("len_q", "q_offsets", "k_offsets")] == [[7], [0, 224], [0, 56]]
    same(kept["o"].reshape(7, 4, 8).astype(float), inputs["o"][13:, 4:])
    assert graph["q"].dim == (3, 8, 9, 8) and found(part) == found(graph)


def test_o_and_stats_follow_a_cut_of_the_keys_unless_they_were_wrong():
    graph, inputs = loaded("sdpa_backward")
    o, stats = (graph.nodes[0][port].name for port in ("O", "Stats"))
    part, kept = cut(graph, inputs, keys=range(8))
    fresh = graphjson.random_inputs(part, {key: array for key, array in kept.items() if key not in (o, stats)})
    np.testing.assert_array_equal(kept[stats], fresh[stats])
    inputs[stats][0, 0, 0] = 50
    np.testing.assert_array_equal(cut(graph, inputs, keys=range(8))[1][stats], inputs[stats])


def test_offsets_that_nodes_compute_become_inputs():
    g = graphjson.Graph(io_data_type="HALF")
    starts, lengths = g.tensor([3, 1, 1, 1], "starts", data_type="INT32"), g.tensor([2], "n", data_type="INT32")
    offsets = g.mul(starts, g.tensor_scalar(16, data_type="INT32"), data_type="INT32", compute_data_type="INT32")
    q, k, v = (g.tensor([2, 2, 8, 8], name, ragged_offset=offsets) for name in "qkv")
    g.output(g.sdpa(q, k, v, seq_len_q=lengths, seq_len_kv=lengths)[0], "o")
    inputs = graphjson.random_inputs(g)
    part, kept = cut(g, inputs, sequences=1, heads=1)
    assert [node.tag for node in part.nodes] == ["SDPA"]
    same(results(part, kept)["o"], results(g, inputs)["o"][1:, 1:])


def test_sequences_and_tokens_pass_through_a_block():
    graph = block(tokens=16)
    inputs = graphjson.random_inputs(graph)
    same(results(*cut(graph, inputs, sequences=1, tokens=slice(5)))["y"], results(graph, inputs)["y"][1:, :5])
    part, kept = cut(graph, inputs, heads=[1, 3])
    assert part["out_weight"].dim == (1, 32, 64)
    np.testing.assert_array_equal(kept["q_weight"], inputs["q_weight"][..., [*range(16, 32), *range(48, 64)]])


def test_the_reference_feeds_the_nodes_that_are_kept():
    graph = block(tokens=8)
    inputs = graphjson.random_inputs(graph)
    part, kept = cut(graph, inputs, nodes=graph.nodes[-3:])
    assert len(part.nodes) == 3
    np.testing.assert_array_equal(results(part, kept)["y"], results(graph, inputs)["y"])


def test_a_strided_grouped_convolution_keeps_the_pixels_and_groups_that_its_result_needs():
    g = graphjson.Graph()
    x, w = g.tensor([2, 8, 17, 17], "x"), g.tensor([12, 2, 3, 3], "w")
    g.output(g.conv_fprop(x, w, padding=[0, 0], stride=[2, 2]), "y")
    inputs = graphjson.random_inputs(g)
    part, kept = cut(g, inputs, sequences=1, channels=[2, 3], axes={("y", 2): range(3, 5)})
    assert part["x"].dim == (1, 2, 5, 17)
    same(results(part, kept)["y"], results(g, inputs)["y"][1:, 3:6, 3:5])


@pytest.mark.parametrize(
    ("name", "axis"), [("moe_grouped_matmul", 1), ("block_scale_matmul", 1), ("slice_matmul", 1), ("rope", 2)]
)
def test_rows_keep_their_offsets_scales_and_angles(name, axis):
    graph, inputs = loaded(name)
    ((key, whole),) = results(graph, inputs).items()
    rows = list(range(1, whole.shape[axis], 2))
    same(results(*cut(graph, inputs, axes={(key, axis): rows}))[key], whole.take(rows, axis))


def test_a_graph_is_cut_without_inputs_too():
    part, kept = cut(graphjson.load(path_of("sdpa_paged")), {}, sequences=0, keys=range(3))
    assert kept == {} and part.nodes[0].op.max_seq_len_kv == 3 and graphjson.validate(part) == []


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("sdpa", {"sequences": [99]}, "an index of sequences is 99"),
        ("sdpa", {"tokens": []}, "an index of tokens"),
        ("sdpa", {"tokens": [0], "keys": [1]}, "shares an axis"),
        ("sdpa", {"pages": 0}, "which axis holds the pages"),
        ("sdpa", {"axes": {("nobody", 0): 0}}, "nobody"),
        ("sdpa", {"nodes": []}, "one or more nodes"),
        ("conv_fprop", {"heads": 0}, "which axis holds the heads"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(name, arguments, words):
    with pytest.raises(GraphError, match=words):
        cut(*loaded(name), **arguments)
