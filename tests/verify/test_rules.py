import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphjson
from graphjson._diagnostics.rules import catalogue
from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.strides import overlaps
from graphjson._ops.layout import Reshape, Slice, Transpose
from graphjson._verify import resolve
from tests.support import document, found, on_port
from tests.verify.cases import (
    BSHD,
    CASES,
    CONV,
    LEGAL,
    MATMUL,
    RAGGED,
    connect,
    extent,
    node,
    offsets,
    ragged_over,
    swap,
    tensor,
)


def edited(name, edits):
    doc = document(name)
    for edit in edits:
        edit(doc)
    return doc


@pytest.mark.parametrize(("name", "edits", "expected"), CASES.values(), ids=CASES)
def test_one_slip_gives_one_finding(name, edits, expected):
    assert found(edited(name, edits)) == [tuple(expected.split(" "))]


@pytest.mark.parametrize(("name", "edits"), LEGAL.values(), ids=LEGAL)
def test_an_unusual_but_legal_graph_gives_none(name, edits):
    assert found(edited(name, edits)) == []


def test_every_rule_on_a_documents_content_has_a_case():
    about_text_or_running = {"GJ101", "GJ102", "GJ103", "GJ104", "GJ123"}
    rules = {code for code in catalogue() if code < "GJ600"} - about_text_or_running
    assert {expected.split(" ")[0] for _, _, expected in CASES.values()} == rules


def test_unrelated_slips_in_different_stages_are_all_found():
    edits = [node(3, mode="GELU"), tensor("IN_1", 2, data_type="INT32"), tensor("B", dim=[4, 48, 128])]
    assert sorted(found(edited(MATMUL, edits))) == [
        ("GJ109", "/nodes/3/mode"),
        ("GJ207", "/tensors/5/data_type"),
        ("GJ301", "/nodes/0/inputs/B"),
    ]


def test_a_wrong_intermediate_is_not_blamed_again_by_its_reader():
    assert found(edited(CONV, [tensor("Y", dim=[4, 16, 32, 32])])) == [("GJ302", "/nodes/0/outputs/Y")]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (node(attn_scale_value=0.125), 'Write 0.125 as "3E000000"'),
        (tensor("Q", data_type="bf16"), 'did you mean "BFLOAT16"?'),
        (tensor("Q", strides=[1]), 'did you mean "stride"?'),
        (node(diagonal_alignment="bottom_right"), 'did you mean "BOTTOM_RIGHT"?'),
        (tensor("O", dim=[2, 8, 64, 64]), "has dim [2, 8, 64, 64], but the node gives [2, 8, 128, 64]"),
        (node(padding_mask=False), "score_mod"),
    ],
)
def test_a_finding_says_what_to_do(edit, words):
    (finding,) = graphjson.validate(edited(RAGGED, [edit]))
    assert words in f"{finding.message} {finding.help}"


def test_a_graph_in_memory_is_placed_as_it_would_be_written():
    graph = graphjson.loads(json.dumps(document(MATMUL)))
    graph.nodes[0]["A"].dim = [4, 32.0, 64]
    graph.nodes[1]["IN_1"].data_type = "half"
    del graph.nodes[3].inputs["IN_0"]
    assert found(graph) == [("GJ106", "/tensors/1"), ("GJ109", "/tensors/3/data_type"), ("GJ111", "/nodes/3/inputs")]


def test_offsets_may_be_computed_by_a_later_node():
    doc = edited(RAGGED, [offsets("Q", is_virtual=True, dim=[], stride=[])])
    cast = document("pointwise_identity")["nodes"][0] | {"inputs": {"IN_0": 12}, "outputs": {"OUT_0": 6}}
    doc["nodes"].append(cast)
    assert found(doc) == [("GJ122", "/nodes/0/inputs/Q")]
    assert [node.tag for node in resolve(graphjson.loads(json.dumps(doc))).nodes] == ["POINTWISE", "SDPA"]


@pytest.mark.parametrize(
    ("source", "multiplier", "stride", "inferred_multiplier"),
    [
        ({"dim": [3, 2, 8, 16], "stride": [0, 16, 48, 1]}, 48, (0, 16, 48, 1), 48),
        ({"dim": [3, 2, 8, 1], "stride": [16, 1, 2, 1]}, 1, (256, 16, 32, 1), 16),
        ({"dim": [3, 2, 8, 1], "stride": [24, 1, 3, 1]}, 1, (264, 16, 33, 1), 11),
        ({"dim": [3, 2, 8, 16], "stride": [0, 0, 16, 1]}, 1, (256, 16, 32, 1), 2),
    ],
    ids=["same width", "wider tokens", "wider tokens that must be padded", "heads that share an address"],
)
def test_raggedness_carries_through_elementwise_nodes(source, multiplier, stride, inferred_multiplier):
    edits = [BSHD, ragged_over(50, "IN_0"), tensor("IN_0", **source, ragged_offset_multiplier=multiplier)]
    doc = edited("pointwise_add", [*edits, tensor("IN_1", dim=[1, 1, 1, 16])])
    on_port(doc, "OUT_0").update(dim=[], stride=[])
    (result,) = resolve(graphjson.loads(json.dumps(doc))).outputs
    assert (result.ragged_offset.uid, result.dim) == (50, (3, 2, 8, 16))
    assert (result.stride, result.ragged_offset_multiplier) == (stride, inferred_multiplier)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 30)), min_size=1, max_size=4))
def test_the_overlap_check_agrees_with_listing_every_address(axes):
    dim, stride = zip(*axes, strict=True)
    addresses = [sum(map(int.__mul__, index, stride)) for index in itertools.product(*map(range, dim))]
    assert overlaps(dim, stride) == (len(set(addresses)) < len(addresses))


def test_a_sinks_gradient_needs_stats_ragged_as_the_queries_are():
    g = graphjson.Graph(io_data_type="HALF")
    offsets, lengths = g.tensor([3], data_type="INT32"), g.tensor([2], data_type="INT32")
    data = [g.tensor([2, 2, 8, 16], ragged_offset=offsets) for _ in range(5)]
    stats, sink, dsink = (g.tensor(dim, data_type="FLOAT") for dim in ([2, 2, 8, 1], [1, 2, 1, 1], [1, 2, 1, 1]))
    g.sdpa_backward(*data, stats, seq_len_q=lengths, seq_len_kv=lengths, sink_token=sink, dsink_token=dsink)
    doc = json.loads(graphjson.dumps(g))
    assert found(doc | {"cudnn_backend_version": "9.25.1"}) == [("GJ705", "/nodes/0/inputs/SINK_TOKEN")]
    assert found(doc | {"cudnn_backend_version": "9.29.0"}) == [("GJ509", "/nodes/0/inputs/Stats")]


def test_fp8_backward_takes_a_given_dropout_mask_with_a_bottom_right_bound():
    mask = connect("Dropout_mask", "Stats"), connect("Dropout_scale", "Scale_S")
    doc = edited("sdpa_fp8_backward", [*mask, node(right_bound=0, diagonal_alignment="BOTTOM_RIGHT")])
    assert found(doc) == [("GJ507", "/nodes/0/tag")]


@pytest.mark.parametrize("is_virtual", [True, False])
@pytest.mark.parametrize(
    "op",
    [Reshape(dim=(4, 4), reshape_mode="LOGICAL"), Transpose(permutation=(1, 0)), Slice(slices=((0, 1), (0, 8)))],
    ids=lambda op: op.tag,
)
def test_a_moved_tensor_takes_its_inputs_type_where_the_context_has_none(op, is_virtual):
    source, result = Tensor((2, 8), (8, 1), "BFLOAT16"), Tensor(is_virtual=is_virtual)
    graph = resolve(Graph([Node(op, {"X": source}, {"Y": result})], Context()))
    assert graph.nodes[0]["Y"].data_type == "BFLOAT16"


def test_a_view_takes_the_contexts_type_before_its_inputs():
    nodes = [Node(Reshape(dim=(4, 4)), {"X": Tensor((2, 8), (8, 1), "BFLOAT16")}, {"Y": Tensor()})]
    assert resolve(Graph(nodes, Context(io_data_type="FLOAT"))).nodes[0]["Y"].data_type == "FLOAT"


def test_swapped_dropout_ports_mean_the_graph_that_was_intended():
    swapped = edited("sdpa_dropout_mask", [swap("Dropout_mask", "Dropout_scale")])
    graph, intended = (graphjson.loads(json.dumps(doc)) for doc in (swapped, document("sdpa_dropout_mask")))
    assert graph.fingerprint() == intended.fingerprint()
    assert json.loads(graphjson.dumps(graph)) == swapped


def test_errors_with_one_cause_are_merged_and_name_every_port():
    (finding,) = graphjson.validate(edited("batchnorm_inference", [extent("X Y", 1, 24)]))
    assert finding.code == "GJ301"
    assert all(port in finding.message for port in ("MEAN", "INV_VARIANCE", "SCALE", "BIAS"))
