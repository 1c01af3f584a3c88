import copy
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphjson
from graphjson import Graph, GraphError, Node, Tensor
from graphjson._ops import KINDS
from graphjson._ops.pointwise import Pointwise
from tests.support import CURRENT, by_uid, document, fixture_id, fixtures, found, on_port, path_of


def round_trip(doc):
    return json.loads(graphjson.dumps(graphjson.loads(json.dumps(doc))))


def negation(source, result):
    return Node(Pointwise(mode="NEG"), {"IN_0": source}, {"OUT_0": result})


def graph_of(*nodes):
    graph = Graph()
    graph.nodes += nodes
    return graph


def matmul_fp8():
    """No public call of the frontend writes this tag, so the corpus has none."""
    doc = document("matmul_half")
    node, one = doc["nodes"][0], {"dim": [1, 1, 1], "stride": [1, 1, 1], "data_type": "FLOAT"}
    del node["padding_value"]
    node["tag"] = "MATMUL_FP8"
    node["inputs"] |= {"Descale_A": 11, "Descale_B": 12, "Scale_C": 13}
    node["outputs"]["Amax_C"] = 14
    doc["tensors"] += [doc["tensors"][0] | one | {"uid": uid} for uid in (11, 12, 13, 14)]
    return doc


@pytest.mark.parametrize("path", CURRENT, ids=fixture_id)
def test_a_recorded_document_keeps_its_value(path):
    assert json.loads(graphjson.dumps(graphjson.load(path))) == json.loads(path.read_text())


def test_the_layout_is_the_frontends_own():
    for path in fixtures("graphs", "built"):
        assert graphjson.dumps(graphjson.load(path)) == path.read_text()


def test_all_forty_tags_are_rebuilt_as_their_own_kinds():
    written = {kind for kind in KINDS.values() if not kind.has_score_mod}  # by cudnn-frontend
    graphs = [*map(graphjson.load, CURRENT), graphjson.loads(json.dumps(matmul_fp8()))]
    assert {type(node.op) for graph in graphs for node in graph.nodes} == written
    assert len(written) == 40
    assert round_trip(matmul_fp8()) == matmul_fp8()
    assert found(matmul_fp8()) == []


def test_a_loaded_op_is_the_one_that_its_constructor_makes():
    for op in (node.op for path in CURRENT for node in graphjson.load(path).nodes):
        made = type(op)(**{name: value for name, value in op if name in op.model_fields_set})
        assert (op, hash(op), repr(op), op.model_fields_set) == (made, hash(made), repr(made), made.model_fields_set)


def test_tensors_that_share_offsets_share_one_object_to_any_depth():
    (node,) = graphjson.load(path_of("sdpa_ragged_nested_offsets")).nodes
    offsets = node["Q"].ragged_offset
    assert all(node[port].ragged_offset is offsets for port in "KVO")
    assert (offsets.data_type, offsets.dim) == ("INT32", (4, 1, 1, 1))
    assert (offsets.ragged_offset.name, offsets.ragged_offset.dim) == ("offset_of_offsets", (5, 1, 1, 1))


SPELLINGS = {
    "schema key": lambda doc: doc.update({"$schema": "graph-2.0.schema.json"}),
    "plan metadata": lambda doc: doc.update(variant_pack_uids=[1, 2], pass_by_values={}, behavior_notes=[["X"]]),
    "no context": lambda doc: doc.pop("context"),
    "empty context": lambda doc: doc["context"].clear(),
    "context without a key": lambda doc: doc["context"].pop("sm_count"),
    "empty context name": lambda doc: doc["context"].update(name=""),
    "no writer": lambda doc: (doc.pop("cudnn_frontend_version"), doc.pop("cudnn_backend_version")),
    "unsorted table": lambda doc: doc["tensors"].reverse(),
    "unreferenced tensor": lambda doc: doc["tensors"].append(doc["tensors"][0] | {"uid": 99}),
    "negative and zero uids": lambda doc: doc["tensors"].extend(doc["tensors"][1] | {"uid": uid} for uid in (0, -5)),
    "empty name": lambda doc: on_port(doc, "Q").update(name=""),
    "defaults written out": lambda doc: on_port(doc, "Q").update(
        alignment=16, ragged_offset_multiplier=1, has_compile_time_constant=False
    ),
    "uid_assigned": lambda doc: on_port(doc, "SEQ_LEN_Q").update(uid_assigned=True),
    "no offsets name": lambda doc: on_port(doc, "Q").pop("ragged_offset_name"),
    "stale offsets name": lambda doc: on_port(doc, "Q").update(ragged_offset_name="renamed"),
    "offsets name alone": lambda doc: on_port(doc, "Q").pop("ragged_offset_uid"),
    "unfilled shape": lambda doc: on_port(doc, "O").update(dim=[], stride=[], data_type=None),
    "lower-case hex": lambda doc: doc["nodes"][0].update(attn_scale_value="3e4ccccd"),
    "signalling NaN": lambda doc: doc["nodes"][0].update(attn_scale_value="7FA00001"),
    "negative zero": lambda doc: doc["nodes"][0].update(attn_scale_value="80000000"),
    "older writer's keys": lambda doc: [doc["nodes"][0].pop(key) for key in ("stats_use_log2", "compute_data_type")],
    "threshold": lambda doc: doc["nodes"][0].update(rescale_threshold="41000000"),
    "null threshold": lambda doc: doc["nodes"][0].update(rescale_threshold=None),
    "awkward name": lambda doc: doc["nodes"][0].update(name='é😀": [\n    1,\n  2\n ]\x00\u2028 Infinity'),
}


@pytest.mark.parametrize("edit", SPELLINGS.values(), ids=SPELLINGS)
def test_every_legal_spelling_is_kept(edit):
    doc = document("sdpa_ragged_shared_offset")
    edit(doc)
    assert round_trip(doc) == doc


def test_nodes_that_differ_only_in_the_sign_of_zero_stay_apart():
    doc = document("matmul_swiglu")
    products = [node for node in doc["nodes"] if node["tag"] == "MATMUL"]
    products[1]["padding_value"] = -0.0
    signs = [math.copysign(1, node["padding_value"]) for node in round_trip(doc)["nodes"] if node["tag"] == "MATMUL"]
    assert signs == [1, -1]


NOVELTIES = {
    "/future": lambda doc: doc.update(future={"b": 1, "a": [2]}),
    "/context/future": lambda doc: doc["context"].update(future=True),
    "/nodes/0/future": lambda doc: doc["nodes"][0].update(future=None),
    "/nodes/0/inputs/Future": lambda doc: doc["nodes"][0]["inputs"].update(Future=1),
    "/nodes/0/tag": lambda doc: doc["nodes"][0].update(tag="FUTURE"),
    "/nodes/2/mode": lambda doc: doc["nodes"][2].update(mode="FUTURE_FWD"),
    "/tensors/0/future": lambda doc: doc["tensors"][0].update(future=3),
    "/tensors/0/data_type": lambda doc: doc["tensors"][0].update(data_type="FP6_E3M2"),
}


@pytest.mark.parametrize("pointer", NOVELTIES)
def test_what_a_newer_frontend_adds_is_a_warning_is_kept_and_blocks_execution(pointer):
    doc = document("conv_bias_relu")
    NOVELTIES[pointer](doc)
    assert [(d.severity, d.pointer) for d in graphjson.validate(doc)] == [("error", pointer)]

    doc["cudnn_frontend_version"] = 13600
    assert found(doc) == [("GJ117", pointer)]
    assert round_trip(doc) == doc
    with pytest.raises(GraphError) as refusal:
        graphjson.compile(graphjson.loads(json.dumps(doc)), backend="reference")
    assert [d.code for d in refusal.value.diagnostics] == ["GJ123"]


def test_a_newer_frontend_does_not_excuse_other_faults():
    doc = document("conv_fprop") | {"cudnn_frontend_version": 13600}
    doc["nodes"][0].update(future=1, stride=[0, 1])
    assert found(doc) == [("GJ117", "/nodes/0/future"), ("GJ304", "/nodes/0/stride")]


def test_missing_offsets_name_both_tensors():
    with pytest.raises(GraphError, match=r'"Q" \(uid 5\) is ragged over "Q_offset" \(uid 6\)'):
        graphjson.load(path_of("mistakes/ragged-offset-missing-from-table"))


def test_peer_stats_are_whole_tensors_outside_the_table():
    graph = graphjson.load(path_of("special/batchnorm_peer_stats"))
    assert [peer.dim for peer in graph.nodes[0].peer_stats] == [(2, 16, 1, 1)] * 2
    assert not set(graph.nodes[0].peer_stats) & set(graph.tensors)


@st.composite
def ragged_graphs(draw):
    """Tensors that are ragged over any earlier one, so that offsets are shared and nested; some have a uid."""
    uids = draw(st.lists(st.integers(-3, 12), unique=True, max_size=12))
    tensors = []
    for index in range(draw(st.integers(2, 12))):
        offsets = draw(st.none() | st.sampled_from(tensors)) if tensors else None
        tensors.append(
            Tensor(
                dim=(index + 1, 1, 1, 1),
                stride=(1, 1, 1, 1),
                data_type=draw(st.sampled_from([None, "INT32", "INT64"])),
                name=draw(st.text(max_size=3)),
                uid=uids.pop() if uids and draw(st.booleans()) else None,
                ragged_offset=offsets,
                ragged_offset_multiplier=draw(st.integers(1, 3)) if offsets else 1,
            )
        )
    pairs = draw(st.lists(st.tuples(st.sampled_from(tensors), st.sampled_from(tensors)), min_size=1, max_size=5))
    return graph_of(*(negation(*pair) for pair in pairs))


@given(ragged_graphs())
def test_random_graphs_keep_their_links_and_write_each_descriptor_once(graph):
    text = graphjson.dumps(graph)
    loaded = graphjson.loads(text)

    twin_of = {}
    for node, twin_node in zip(graph.nodes, loaded.nodes, strict=True):
        for port in ("IN_0", "OUT_0"):
            tensor, twin = node[port], twin_node[port]
            while tensor is not None:
                assert twin_of.setdefault(tensor, twin) is twin
                assert (twin.dim, twin.name, twin.data_type) == (tensor.dim, tensor.name, tensor.data_type)
                assert twin.ragged_offset_multiplier == tensor.ragged_offset_multiplier
                assert tensor.uid in (None, twin.uid)
                tensor, twin = tensor.ragged_offset, twin.ragged_offset
            assert twin is None
    written = sorted(entry["dim"][0] for entry in json.loads(text)["tensors"])
    assert written == sorted(tensor.dim[0] for tensor in twin_of)
    assert graphjson.dumps(graph) == graphjson.dumps(loaded) == text


def test_missing_uids_are_the_smallest_free_ones_and_are_not_written_back():
    first, second, third = Tensor(name="a"), Tensor(name="b", uid=1), Tensor(name="c")
    doc = json.loads(graphjson.dumps(graph_of(negation(first, second), negation(second, third))))
    assert [by_uid(doc, uid)["name"] for uid in (1, 2, 3)] == ["b", "a", "c"]
    assert first.uid is None


def test_a_chain_of_ten_thousand_offsets():
    link = None
    for extent in range(10_001, 0, -1):
        link = Tensor((extent, 1, 1, 1), (1, 1, 1, 1), "INT32", ragged_offset=link)
    result = copy.copy(link)
    graph = graph_of(Node(Pointwise(mode="NEG", compute_data_type="INT32"), {"IN_0": link}, {"OUT_0": result}))

    text = graphjson.dumps(graph)

    assert len(json.loads(text)["tensors"]) == 10_002
    assert graphjson.dumps(graphjson.loads(text)) == text
    assert [d for d in graphjson.validate(graphjson.loads(text)) if d.severity == "error"] == []


def test_two_tensors_with_one_uid_are_refused_and_the_file_is_untouched(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text("before")
    with pytest.raises(GraphError, match=r'"a" \(uid 7\) and "b" \(uid 7\)'):
        graphjson.dump(graph_of(negation(Tensor(name="a", uid=7), Tensor(name="b", uid=7))), path)
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("graph.json", "before")]


def test_a_cycle_of_offsets_is_refused():
    first = Tensor(name="a")
    first.ragged_offset = Tensor(name="b", ragged_offset=first)
    graph = graph_of(negation(first, Tensor()))
    with pytest.raises(GraphError, match="GJ402"):
        graphjson.dumps(graph)
    assert [code for code, _ in found(graph)] == ["GJ402"]


@pytest.mark.parametrize("name", ["new/", "absent/graph.json", "."])
def test_dump_to_a_folder_or_into_a_missing_one_writes_nothing(name, tmp_path):
    with pytest.raises(OSError, match=str(tmp_path)):
        graphjson.dump(Graph(), f"{tmp_path}/{name}")
    assert list(tmp_path.iterdir()) == []


def test_dump_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "real.json", tmp_path / "link.json"
    target.touch(0o600)
    link.symlink_to(target)
    graphjson.dump(graphjson.load(path_of("sdpa")), link)
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == (path_of("sdpa").read_text(), 0o600)


@pytest.mark.parametrize("path", CURRENT, ids=fixture_id)
def test_validating_a_graph_does_not_change_it(path):
    graph = graphjson.load(path)
    before = graphjson.dumps(graph)
    graphjson.validate(graph)
    assert graphjson.dumps(graph) == before
