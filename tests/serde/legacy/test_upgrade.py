import copy
import json
import random
import subprocess
import sys

import pytest

import graphjson
from graphjson._ir.scalars import Embedded
from tests.analysis.edits import changes
from tests.support import by_uid, cli, document, fixture_id, fixtures, found, on_port, path_of

FORMAT_1 = fixtures("older/1.12.0", "older/1.18.0", "older/1.26.0")
RAGGED = "older/1.26.0/sdpa_ragged_shared_offset"


def upgrade(doc, tmp_path, *flags):
    (tmp_path / "old.json").write_text(json.dumps(doc))
    status, out, err = cli("upgrade", tmp_path / "old.json", "-o", "-", *flags)
    assert status == 0, err
    return json.loads(out)


def by_name(name, version, **node_keys):
    """A document of the corpus as an older frontend would key it. An attribute of ... is left out."""
    doc = document(name)
    names = {tensor["uid"]: tensor["name"] for tensor in doc["tensors"]}
    assert len(set(names.values())) == len(names)
    for node in doc["nodes"]:
        node.update({side: {port: names[uid] for port, uid in node[side].items()} for side in ("inputs", "outputs")})
    node = doc["nodes"][0] | node_keys
    doc["nodes"][0] = {key: value for key, value in node.items() if value is not ...}
    doc["tensors"] = {tensor["name"]: tensor | {"uid": 0, "uid_assigned": False} for tensor in doc["tensors"]}
    del doc["gid"]
    return doc | {"json_version": "1.0", "cudnn_frontend_version": version}


@pytest.mark.parametrize("path", FORMAT_1 + fixtures("built", "older/1.27.0"), ids=fixture_id)
def test_each_recorded_document_upgrades_to_a_clean_one(path, tmp_path):
    assert cli("upgrade", path, "-o", tmp_path / "new.json", "--offset-type", "int32").status == 0
    upgraded = json.loads((tmp_path / "new.json").read_text())

    assert upgraded["json_version"] == "2.0"
    assert set(found(upgraded)) <= set(found(document(path.stem))) & {("GJ507", "/nodes/0/tag")}  # a limit of some GPUs
    twin = document(path.stem)
    assert [node.keys() for node in upgraded["nodes"]] == [node.keys() for node in twin["nodes"]]
    if path.stem not in ("names_duplicate_and_missing", "scalar_runtime_param"):
        assert changes(upgraded, twin) == []


def test_a_current_document_stays_as_it_is(tmp_path):
    assert upgrade(document("sdpa_ragged_nested_offsets"), tmp_path) == document("sdpa_ragged_nested_offsets")


def test_colliding_ports_are_repaired(tmp_path):
    upgraded = upgrade(document("special/reduction_group_offset_collides"), tmp_path)
    assert on_port(upgraded, "Group_offset")["data_type"] == "INT32"
    assert "GJ121" not in dict(found(upgraded))


def test_the_unversioned_form_is_read_and_nothing_is_inferred(tmp_path):
    doc = document("older/1.12.0/conv_bias_relu")
    for key in ("json_version", "cudnn_frontend_version", "cudnn_backend_version"):
        del doc[key]
    del doc["context"]["sm_count"], doc["nodes"][0]["math_mode"]
    doc["tensors"]["0::Y"].update(dim=[], stride=[], data_type=None)

    upgraded = upgrade(doc, tmp_path)

    assert on_port(upgraded, "Y")["dim"] == []
    assert changes(upgraded, document("conv_bias_relu")) == []


def test_the_form_with_no_context_is_refused_by_name():
    (finding,) = graphjson.validate({"nodes": [{"tag": "MATMUL", "inputs": [["A", {}]], "outputs": []}]})
    assert finding.code == "GJ105" and "1.1 to 1.4" in finding.message


def test_an_empty_graph_has_null_containers(tmp_path):
    upgraded = upgrade({"json_version": "1.0", "graph_uid": 7, "nodes": None, "tensors": None}, tmp_path)
    assert (upgraded["gid"], upgraded["nodes"], upgraded["tensors"]) == (7, [], [])


def test_assigned_uids_stay_and_fresh_ones_avoid_them(tmp_path):
    doc = document(RAGGED)
    doc["tensors"]["1"] = doc["tensors"].pop("q") | {"uid": 1, "uid_assigned": True, "ragged_offset_uid": 2}
    doc["tensors"]["0"] = doc["tensors"].pop("k") | {"uid": 0, "uid_assigned": True}
    doc["nodes"][0]["inputs"].update(Q=1, K=0)

    upgraded = upgrade(doc, tmp_path, "--offset-type", "int32")

    assert [(t["uid"], t["name"]) for t in upgraded["tensors"][:3]] == [(0, "k"), (1, "q"), (2, "q_offset")]
    assert on_port(upgraded, "K")["ragged_offset_uid"] not in (0, 2)


def test_findings_point_into_the_original_file(tmp_path):
    doc = document("older/1.18.0/matmul_bias_gelu")
    key = doc["nodes"][0]["inputs"]["A"]
    doc["tensors"][key]["dim"][1] = -4321
    (tmp_path / "old.json").write_text(text := json.dumps(doc, indent=2))

    (finding,) = graphjson.validate(tmp_path / "old.json")

    assert finding.pointer == f"/tensors/{key}/dim/1"
    assert text.splitlines()[finding.line - 1][finding.column - 1 :] == "-4321,"


def test_a_misspelt_name_is_one_finding():
    doc = document("older/1.12.0/layernorm_training")
    doc["nodes"][0]["inputs"]["BIAS"] = "bais"
    (finding,) = graphjson.validate(doc)
    assert (finding.code, finding.pointer) == ("GJ113", "/nodes/0/inputs/BIAS")
    assert finding.message.endswith('did you mean "bias"?')


@pytest.mark.parametrize("name", ["older/1.12.0/conv_bias_relu", RAGGED])
def test_fmt_keeps_the_version(name, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(document(name)))
    assert cli("fmt", tmp_path / "old.json").status == 0
    assert (tmp_path / "old.json").read_text().count("\n") > 50
    assert json.loads((tmp_path / "old.json").read_text()) == document(name)


@pytest.mark.parametrize(
    "version, index, value, data_type",
    [
        (10700, 0, 3, "INT32"),
        (10700, 1, "3FC00000", "HALF"),
        (10700, 2, "3FC00000", "FLOAT"),
        (10700, 3, "3FC00000", "BFLOAT16"),
        (10800, 0, 3, "INT64"),
        (12200, 3, "3FC00000", "FLOAT"),
        (12200, 4, "3FC00000", "BFLOAT16"),
        (12300, 4, 1.5, "DOUBLE"),
        (12300, 5, "3FC00000", "BFLOAT16"),
    ],
)
def test_scalar_indices_follow_the_writer(version, index, value, data_type):
    doc = document("older/1.26.0/scalar_runtime_param") | {"cudnn_frontend_version": version}
    doc["tensors"]["0::IN_1"].update(pass_by_value={"index": index, "value": value}, data_type=data_type)
    scalar = graphjson.loads(json.dumps(doc)).nodes[0]["IN_1"].scalar
    assert scalar == Embedded(data_type, 3 if "INT" in data_type else 1.5)


BEFORE_BOUNDS = dict.fromkeys(
    ("left_bound", "right_bound", "diagonal_alignment", "generate_stats", "implementation", "mma_core_mode"), ...
) | dict.fromkeys(("unfuse_fma", "is_mxfp8", "stats_use_log2", "max_seq_len_kv", "compute_data_type"), ...)


@pytest.mark.parametrize(
    "name, keys",
    [
        ("sdpa", {"is_inference": True, "causal_mask": False, "sliding_window_length": None}),
        ("sdpa_causal_stats", {"is_inference": False, "causal_mask": True, "causal_mask_bottom_right": False}),
        ("sdpa_causal_bottom_right", {"is_inference": True, "causal_mask": False, "causal_mask_bottom_right": True}),
        ("sdpa_sliding_window", {"is_inference": True, "causal_mask": True, "sliding_window_length": 7}),
        ("sdpa_fp8", {"is_inference": False, "causal_mask": False, "alibi_mask": ...}),
    ],
)
def test_old_attention_attributes(name, keys, tmp_path):
    doc = by_name(name, 10900, tag="SDPA_FWD", **BEFORE_BOUNDS | keys)
    assert changes(upgrade(doc, tmp_path), document(name)) == []


def test_a_bound_outranks_the_flag_beside_it(tmp_path):
    doc = by_name("sdpa", 11800, tag="SDPA_FWD", causal_mask=True, right_bound=5)
    assert upgrade(doc, tmp_path)["nodes"][0]["right_bound"] == 5


def test_the_misspelt_amax_port(tmp_path):
    doc = by_name("sdpa_fp8_backward", 12000)
    doc["nodes"][0]["outputs"]["Amax_d"] = doc["nodes"][0]["outputs"].pop("Amax_dP")
    assert changes(upgrade(doc, tmp_path), document("sdpa_fp8_backward")) == []


@pytest.mark.parametrize("survivor", ["Q", "SINK_TOKEN"])
def test_a_sink_written_as_q(survivor, tmp_path):
    doc = by_name("sdpa_sink", 11800)
    ports = doc["nodes"][0]["inputs"]
    ports["Q"] = ports[survivor]
    del ports["SINK_TOKEN"]
    assert found(doc) == [("GJ121", "/nodes/0")]
    assert changes(upgrade(doc, tmp_path), document("sdpa_sink")) == []


@pytest.mark.parametrize("name, port", [("logit_max", "Max"), ("softmax_sum_exp", "Sum_exp"), ("rows", None)])
def test_only_its_name_says_which_row_statistic_was_written_as_o(name, port, tmp_path):
    doc = by_name("sdpa_causal_stats", 11800)
    doc["tensors"][name] = doc["tensors"]["stats"] | {"name": name}
    doc["nodes"][0]["outputs"]["O"] = name
    if port is None:
        assert found(doc) == [("GJ806", "/nodes/0")]
    else:
        assert [on_port(upgrade(doc, tmp_path), key)["name"] for key in (port, "O")] == [name, "o"]


def test_a_name_on_two_ports_is_a_warning_unless_it_has_a_uid():
    doc = document("older/1.18.0/names_duplicate_and_missing")
    assert [(d.code, d.severity, d.pointer) for d in graphjson.validate(doc)] == [("GJ803", "warning", "/tensors/t")]
    doc["tensors"]["t"].update(uid=9, uid_assigned=True)
    assert [(d.code, d.severity) for d in graphjson.validate(doc)] == [("GJ804", "note")]
    doc["tensors"]["9"] = doc["tensors"].pop("t")
    doc["nodes"][0]["inputs"] = {"IN_0": 9, "IN_1": 9}
    assert found(doc) == []


@pytest.mark.parametrize("side, port", [("outputs", "OUT_0"), ("inputs", "IN_1")])
def test_tensors_that_surely_merged_are_one_precise_error(side, port, tmp_path):
    doc = document("older/1.12.0/conv_bias_relu")
    doc["nodes"][1][side][port] = doc["nodes"][2]["outputs"]["OUT_0"]
    if side == "outputs":
        doc["nodes"][2]["inputs"]["IN_0"] = "y"
    (tmp_path / "old.json").write_text(json.dumps(doc))

    assert found(doc) == [("GJ802", "/nodes/2/outputs/OUT_0")]
    status, _, err = cli("upgrade", tmp_path / "old.json", "-o", tmp_path / "new.json")
    assert status == 1 and 'the name "y"' in err and not (tmp_path / "new.json").exists()


def test_the_type_of_lost_offsets_is_never_guessed(tmp_path):
    status, _, err = cli("upgrade", path_of(RAGGED), "-o", tmp_path / "new.json")
    assert status == 1 and '"q_offset"' in err and "--offset-type" in err and not (tmp_path / "new.json").exists()
    with pytest.raises(graphjson.GraphError, match="GJ801"):
        graphjson.load(path_of(RAGGED))
    with pytest.raises(ValueError, match="int32"):
        graphjson.load(path_of(RAGGED), offset_type="float")

    offsets = graphjson.load(path_of(RAGGED), offset_type="int64").nodes[0]["Q"].ragged_offset
    assert (offsets.name, offsets.data_type, offsets.dim) == ("q_offset", "INT64", (4, 1, 1, 1))


def test_offsets_with_neither_name_nor_uid_are_not_shared(tmp_path):
    doc = document(RAGGED)
    for name in "qkvo":
        doc["tensors"][name]["ragged_offset_name"] = ""
    upgraded = upgrade(doc, tmp_path, "--offset-type", "int32")
    assert len({on_port(upgraded, port)["ragged_offset_uid"] for port in "QKVO"}) == 4


def test_the_flag_also_repairs_format_2(tmp_path):
    doc = document("sdpa_ragged_shared_offset")
    doc["tensors"].remove(by_uid(doc, on_port(doc, "Q")["ragged_offset_uid"]))
    assert changes(upgrade(doc, tmp_path, "--offset-type", "int32"), document("sdpa_ragged_shared_offset")) == []

    for port in "QKVO":
        tensor = on_port(doc, port)
        del tensor["ragged_offset_uid"], tensor["ragged_offset_name"]
        tensor["stride"][0] = 2**31 - 1
    assert {code for code, _ in found(doc)} == {"GJ412"}
    assert found(upgrade(doc, tmp_path, "--offset-type", "int64")) == []


def test_packed_looking_attention_from_a_writer_that_hid_offsets_is_a_warning():
    doc = document(RAGGED)
    for name in "qkvo":
        del doc["tensors"][name]["ragged_offset_uid"], doc["tensors"][name]["ragged_offset_name"]
    assert found(doc) == []
    assert found(doc | {"cudnn_frontend_version": 11900}) == [("GJ805", "/nodes/0/padding_mask")]
    doc["nodes"][0]["max_total_seq_len_q"] = 64
    warning, *_ = sorted(graphjson.validate(doc | {"cudnn_frontend_version": 11900}), key=lambda d: d.code != "GJ805")
    assert "max_total_seq_len shows" in warning.message


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("path", FORMAT_1, ids=fixture_id)
def test_a_damaged_document_is_refused_with_a_finding_or_upgraded_to_one_that_loads(path):
    rng, original = random.Random(path.stem), document(fixture_id(path))
    for _ in range(40):
        doc = copy.deepcopy(original) | {"cudnn_frontend_version": rng.choice([10700, 11800, 12600])}
        for container, key in rng.sample(list(places(doc)), 2):
            container[key] = rng.choice([None, True, -1, 0, 1.5, 2**70, "", "q", [], [[]], {}, {"a": 1}])
        doc["tensors"] = doc["tensors"] if rng.random() < 0.98 else 5
        reported = {(finding.code, finding.pointer) for finding in graphjson.validate(doc)}
        try:
            upgraded = graphjson.dumps(graphjson.loads(json.dumps(doc), offset_type="int32"))
        except graphjson.GraphError:
            with pytest.raises(graphjson.GraphError) as refusal:
                graphjson.loads(json.dumps(doc))
            assert set() < {(finding.code, finding.pointer) for finding in refusal.value.diagnostics} <= reported
        else:
            assert json.loads(upgraded)["json_version"] == "2.0"
            assert graphjson.dumps(graphjson.loads(upgraded)) == upgraded


def test_a_current_document_does_not_load_the_legacy_readers():
    script = "import sys, graphjson; graphjson.validate(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, path_of("sdpa")], capture_output=True, text=True).stdout
    assert "graphjson._verify" in loaded and "_serde.legacy" not in loaded
