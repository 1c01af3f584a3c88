"""Advice fits the case, and asks for nothing that the document already has."""

import json

import numpy as np
from safetensors.numpy import save_file

import graphjson
from tests.support import cli, on_port
from tests.verify.cases import RAGGED, envelope, extent, nchw, node, tensor
from tests.verify.test_rules import edited


def only_finding(name, *edits):
    (finding,) = graphjson.validate(edited(name, edits))
    return finding


def test_an_overlapping_filter_is_given_its_packed_strides():
    finding = only_finding("conv_fprop", lambda doc: on_port(doc, "W")["stride"].__setitem__(2, 17))
    assert finding.help.endswith(
        f"(channels-last), the strides would be {on_port(edited('conv_fprop', []), 'W')['stride']}."
    )


def test_an_output_inferred_in_another_layout_is_noted_through_an_epilogue():
    inferred = (tensor(port, index, stride=[]) for index, port in enumerate(("Y", "OUT_0", "OUT_0")))
    finding = only_finding("conv_bias_relu", nchw, *inferred)
    assert finding.code == "GJ214"
    assert "inferred as NHWC" in finding.message and finding.message.endswith("is NCHW")


def test_a_window_with_no_later_keys_is_not_open():
    edits = [extent("Q O Stats", 2, 1), node(left_bound=8, right_bound=None, diagonal_alignment="BOTTOM_RIGHT")]
    assert graphjson.validate(edited("sdpa_composite", [*edits, envelope(cudnn_backend_version="9.29.0")])) == []


def huge(doc):
    for port in ("Q", "O", "Stats"):
        on_port(doc, port)["dim"][2] = 2**23


def test_real_offsets_settle_the_warning_that_they_may_wrap(tmp_path):
    doc = edited(RAGGED, [huge])
    finding, *_ = graphjson.validate(doc)
    assert (finding.code, "max_total_seq_len_kv" in finding.help) == ("GJ410", False)
    (tmp_path / "doc.json").write_text(json.dumps(doc))
    query = on_port(doc, "Q")
    starts = np.arange(query["dim"][0] + 1, dtype=np.int32).reshape(-1, 1, 1, 1) * query["stride"][2]
    save_file({str(on_port(doc, port)["ragged_offset_uid"]): starts for port in "QO"}, tmp_path / "in.safetensors")
    result = cli("validate", tmp_path / "doc.json", "--inputs", tmp_path / "in.safetensors")
    assert "GJ410" not in result.out
