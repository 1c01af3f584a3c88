import json
import random
import struct

import pytest

import graphjson
from graphjson._serde.legacy.blobs import UbjsonReader
from tests.analysis.edits import changes
from tests.support import FIXTURES, cli, document, path_of

PLAN = FIXTURES / "plans/conv_bias_relu.plan"


def encoded(value):
    def text(string):
        return b"U" + bytes([len(string)]) + string.encode()

    if isinstance(value, dict):
        return b"{" + b"".join(text(key) + encoded(value[key]) for key in sorted(value)) + b"}"
    if isinstance(value, list):
        return b"[" + b"".join(map(encoded, value)) + b"]"
    if isinstance(value, str):
        return b"S" + text(value)
    if isinstance(value, bool | None):
        return {True: b"T", False: b"F", None: b"Z"}[value]
    return b"D" + struct.pack(">d", value) if isinstance(value, float) else b"L" + struct.pack(">q", value)


def findings(data, tmp_path):
    (tmp_path / "blob").write_bytes(data)
    return graphjson.validate(tmp_path / "blob")


def test_a_recorded_blob_gives_up_its_graph_and_nothing_else():
    status, out, err = cli("upgrade", PLAN, "-o", "-")
    assert (status, err) == (0, "")
    assert json.loads(out).keys() == document("conv_bias_relu").keys()
    assert changes(json.loads(out), document("conv_bias_relu")) == []


def test_so_does_the_list_of_numbers_that_python_gives():
    as_list = graphjson.loads(json.dumps(list(PLAN.read_bytes())))
    assert graphjson.dumps(as_list) == graphjson.dumps(graphjson.load(PLAN))


@pytest.mark.parametrize("name", ["built/sdpa_backward", "older/1.26.0/sdpa_paged"])
def test_blobs_of_built_attention_and_of_format_1(name, tmp_path):
    (tmp_path / "blob").write_bytes(encoded(document(name) | {"cudnn_backend_data": "{}"}))
    assert cli("diff", tmp_path / "blob", path_of(name.rpartition("/")[2])).status == 0


def test_no_command_writes_over_a_blob(tmp_path):
    (blob := tmp_path / "plan.json").write_bytes(PLAN.read_bytes())
    assert cli("fmt", blob).status == 1
    assert cli("upgrade", blob, "-o", blob).status == 2
    assert blob.read_bytes() == PLAN.read_bytes()


def test_a_bound_uid_that_nothing_explains_betrays_a_callback(tmp_path):
    plan = {"variant_pack_uids": [1, 90, 91], "pass_by_values": {"90": {}}, "workspace_modifications": {"91": []}}
    assert findings(encoded(document("sdpa") | plan), tmp_path) == []
    plan["variant_pack_uids"].append(92)
    messages = {finding.code: finding.message for finding in findings(encoded(document("sdpa") | plan), tmp_path)}
    assert "uid 92" in messages["GJ808"] and "so it cannot run" in messages["GJ307"]


def test_a_slice_that_the_build_made_real_is_virtual_again():
    doc = document("slice_matmul")
    node = doc["nodes"][0]
    next(tensor for tensor in doc["tensors"] if tensor["uid"] == node["outputs"]["Y"])["is_virtual"] = False
    doc["variant_pack_replacements"] = [[node["inputs"]["X"], [node["outputs"]["Y"], 0]]]
    assert graphjson.loads(encoded(doc)).fingerprint() == graphjson.load(path_of("slice_matmul")).fingerprint()


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"CUDNN_FE_PYPLAN\0\x7fELF", "CUDNN_FE_PYPLAN"),
        (encoded({"json_version": "2.0", "cudnn_backend_data": ""}), "without its graph"),
        (PLAN.read_bytes()[:1000], "truncated"),
        (PLAN.read_bytes() + b"more", "after its end"),
        (b"{i\x01a" + b"[" * 100_000, "nesting"),
        (b"{i\x01a[$Z#L\x7f\xff\xff\xff\xff\xff\xff\xff}", "take no bytes"),
        (b"{i\x01a[#L\x7f\xff\xff\xff\xff\xff\xff\xffZ", "truncated"),
        (b"{i\x01aSi\xff}", "invalid length"),
        (b"{i\x01aZi\x01aZ}", "repeated key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_blob_with_no_graph_is_refused_with_the_cause(data, cause, tmp_path):
    (finding,) = findings(data, tmp_path)
    assert finding.code == "GJ807" and cause in finding.message


def test_counted_and_typed_containers():
    data = b"{#i\x02i\x01a[$I#i\x02\x01\x00\xff\xfei\x01b[NCxd\x7f\x80\x00\x00Hi\x0242]"
    reader = UbjsonReader(data)
    assert reader.value(reader.marker(), 0) == {"a": [256, -2], "b": ["x", None, 42]}
    assert reader.offset == len(data)


def test_a_damaged_blob_is_refused_with_a_finding_or_read_as_a_graph(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(PLAN.read_bytes())
        data[rng.randrange(len(data))] = rng.choice(b"\0\xffiUSZT[]{}#$H")
        reported = {(finding.code, finding.pointer) for finding in findings(data, tmp_path)}
        try:
            graph = graphjson.loads(bytes(data))
        except graphjson.GraphError as error:
            refused += 1
            assert set() < {(finding.code, finding.pointer) for finding in error.diagnostics} <= reported
        else:
            assert [node.tag for node in graph.nodes] == ["CONV_FPROP", "POINTWISE", "POINTWISE"]
    assert 0 < refused < 200
