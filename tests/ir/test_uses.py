"""The use-def index, through the public methods and through the rewriter."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphjson
from graphjson import Graph, GraphError
from graphjson._ir import Node, Rewriter, Tensor, Uses
from graphjson.ops import Pointwise
from tests.support import path_of


@pytest.fixture
def forked():
    """`a` and `b` both come from `x`, and only `b` is read."""
    graph = Graph(io_data_type="HALF")
    x = graph.tensor([4, 4], "x")
    a, b = graph.relu(x), graph.neg(x)
    graph.output(graph.exp(b))
    return graph, a, b


def test_producers_and_consumers_by_tensor_name_and_uid(forked):
    graph, a, b = forked
    relu, neg, exp = graph.nodes

    assert (graph.producer("x"), graph.producer(a), graph.producer(b)) == (None, relu, neg)
    assert (graph.consumers(1), graph.consumers(a), graph.consumers(b)) == ([relu, neg], [], [exp])


def test_a_node_that_reads_a_tensor_twice_is_listed_once():
    graph = Graph()
    x = graph.tensor([4])
    graph.output(x * x)
    assert graph.consumers(x) == graph.nodes


def test_ragged_offsets_are_used_at_any_depth():
    graph = graphjson.load(path_of("sdpa_ragged_nested_offsets"))
    before = graphjson.dumps(graph)

    assert graph.consumers(graph["q"].ragged_offset) == graph.consumers("offset_of_offsets") == graph.nodes
    assert graphjson.dumps(graph) == before


def test_a_tensor_of_another_graph_is_refused(forked):
    with pytest.raises(KeyError, match="not a tensor of this graph"):
        Graph().consumers(forked[1])


def replace_node(graph, tensor):
    graph.nodes[2] = replace(graph.nodes[2], inputs={"IN_0": tensor})


def replace_list(graph, tensor):
    graph.nodes = [*graph.nodes[:2], replace(graph.nodes[2], inputs={"IN_0": tensor})]


EDITS_BY_HAND = {
    "item": lambda graph, tensor: graph.nodes[2].inputs.__setitem__("IN_0", tensor),
    "update": lambda graph, tensor: graph.nodes[2].inputs.update(IN_0=tensor),
    "dict": lambda graph, tensor: setattr(graph.nodes[2], "inputs", {"IN_0": tensor}),
    "node": replace_node,
    "list": replace_list,
}


@pytest.mark.parametrize("after_a_refusal", [False, True])
@pytest.mark.parametrize("edit", EDITS_BY_HAND)
def test_rewiring_by_hand_reaches_the_index_and_the_builder(forked, edit, after_a_refusal):
    graph, a, b = forked
    assert graph.consumers(a) == []
    if after_a_refusal:
        with pytest.raises(GraphError):
            graph.resize({a: [2, 4], b: [3, 4]})

    EDITS_BY_HAND[edit](graph, a)

    assert (graph.consumers(a), graph.consumers(b)) == ([graph.nodes[2]], [])
    assert graph.output(a).data_type == "FLOAT"  # a tensor that is read is not narrowed
    assert graph.output(b).data_type == "HALF"


@given(st.lists(st.tuples(st.sampled_from(["append", "before", "after", "erase", "port"]), *[st.integers(0, 99)] * 2)))
def test_the_rewriter_keeps_the_index_true(edits):
    rewriter, tensors = Rewriter(Graph()), [Tensor(), Tensor()]
    tensors.append(Tensor(ragged_offset=Tensor(ragged_offset=tensors[0])))
    for edit, first, second in edits:
        nodes, source = rewriter.graph.nodes, tensors[second % len(tensors)]
        tensors.append(Tensor())
        new = Node(Pointwise(mode="NEG"), {"IN_0": source}, {"OUT_0": tensors[-1]})
        if edit == "append" or not nodes:
            rewriter.append(new)
        elif edit == "erase":
            rewriter.erase(nodes[first % len(nodes)])
        elif edit == "port":
            rewriter.set_port(nodes[first % len(nodes)], "IN_0", source)
        else:
            getattr(rewriter, f"insert_{edit}")(nodes[first % len(nodes)], new)

    kept, fresh = rewriter.uses, Uses(rewriter.graph.nodes)
    assert kept is rewriter.graph._uses()
    for tensor in tensors:
        assert kept.producer(tensor) is fresh.producer(tensor)
        assert set(kept.consumers(tensor)) == set(fresh.consumers(tensor))
        assert kept.is_used(tensor) == fresh.is_used(tensor)


def test_an_attribute_is_changed_and_written_as_the_format_wants():
    graph = graphjson.load(path_of("sdpa"))

    graph.set_attributes(graph.nodes[0], right_bound=0, attn_scale_value=0.125)

    op = graphjson.loads(graphjson.dumps(graph)).nodes[0].op
    assert (op.right_bound, op.attn_scale_value.digits) == (0, "3E000000")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rigth_bound": 0}, 'did you mean "right_bound"'),
        ({"diagonal_alignment": "NOPE"}, "diagonal_alignment cannot be 'NOPE'"),
        ({"left_bound": 1.5}, "left_bound cannot be 1.5"),
        ({"attn_scale_value": 1e300}, "within the range of FLOAT"),
        ({"padding_mask": True}, "padding_mask needs SEQ_LEN_Q"),
    ],
)
def test_a_bad_attribute_is_refused_and_changes_nothing(changes, words):
    graph = graphjson.load(path_of("built/sdpa"))
    before = graphjson.dumps(graph)

    with pytest.raises(GraphError, match=words):
        graph.set_attributes(graph.nodes[0], **changes)

    assert graphjson.dumps(graph) == before


def test_with_attributes_checks_its_values(forked):
    with pytest.raises(GraphError, match="mode cannot be 'NOPE'"):
        forked[0].nodes[0].op.with_attributes(mode="NOPE")


def test_offsets_that_are_set_by_hand_reach_the_index():
    graph = Graph()
    x, offsets = graph.tensor([2, 1, 4, 8], layout="BSHD"), graph.tensor([3, 1, 1, 1], data_type="INT32")
    graph.relu(x)
    assert graph.consumers(offsets) == []

    x.ragged_offset = offsets
    assert graph.consumers(offsets) == graph.nodes
    x.ragged_offset = None
    assert graph.consumers(offsets) == []


def test_the_builder_notices_a_tensor_that_was_changed_by_hand(forked):
    graph, a, _ = forked
    graph["x"].dim = (2, 4)
    for _ in range(2):
        with pytest.raises(GraphError, match=r"\[2, 4\]"):
            graph.exp(a)

    graph["x"].dim = (4, 4)
    assert graph.exp(a).dim == (4, 4)


def test_the_builder_does_not_start_again_after_its_own_changes_or_a_new_name(forked):
    graph, a, _ = forked
    editor = graph._editor
    graph.output(graph.softmax(a)[1:], layout="COLUMN_MAJOR").name = "y"
    graph.consumers(a)
    graph.exp(a)
    assert graph._editor is editor


def test_a_backward_slice_takes_the_offsets_of_an_operand_and_their_nodes():
    starts, offsets, result = Tensor(), Tensor(), Tensor()
    scaling = Node(Pointwise(mode="NEG"), {"IN_0": starts}, {"OUT_0": offsets})
    reader = Node(Pointwise(mode="NEG"), {"IN_0": Tensor(ragged_offset=offsets)}, {"OUT_0": result})

    nodes, needed = Uses([scaling, reader]).backward_slice([result])

    assert nodes == {scaling, reader}
    assert starts in needed


def test_a_backward_slice_takes_the_offsets_of_a_result_that_is_not_wanted():
    offsets, wanted = Tensor(), Tensor()
    node = Node(Pointwise(mode="NEG"), {"IN_0": Tensor()}, {"OUT_0": wanted, "other": Tensor(ragged_offset=offsets)})
    assert offsets in Uses([node]).backward_slice([wanted])[1]
