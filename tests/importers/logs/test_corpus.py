"""The corpus as three versions of cuDNN log it, against the frontend's documents and the H100's outputs."""

import json

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._arrays.tensor_files import read_tensors
from graphjson._compare import check_outputs
from graphjson._importers.opgraph.restoring import restore_callbacks
from graphjson._ir.scalars import Embedded
from graphjson._ops.attention import ports
from graphjson._verify import resolve
from tests.importers.logs.support import VERSIONS, corpus, extract
from tests.support import FIXTURES, document, resolved

#: The attention that the log does not determine, and what it lacks.
UNDETERMINED = {
    "sdpa_alibi": "ALiBi slopes",
    "sdpa_band": "left bound",
    "sdpa_sliding_window": "left bound",
    "sdpa_causal_bottom_right": "shift the diagonal",
    "sdpa_fp8_backward": "FP8 backward",
    "sdpa_mxfp8_backward": "FP8 backward",
}
LOGGED = [(version, name) for version in VERSIONS for name in corpus(version)]
DETERMINED = [(version, name) for version, name in LOGGED if name not in UNDETERMINED]


def added_inputs(graph, original, recorded):
    """Returns the values that are inputs here and were part of the frontend's document, or of its workaround."""
    values = {str(t.uid): t.scalar.value for t in original.tensors if isinstance(t.scalar, Embedded)}
    for node, before in zip(graph.nodes, original.nodes, strict=True):
        if node.op.is_attention:
            if before.op.attn_scale_value is not None:
                values[str(node[ports.ATTN_SCALE].uid)] = before.op.attn_scale_value
            if node.op.padding_mask and not before.op.padding_mask:
                values[str(node[ports.SEQ_LEN_Q].uid)] = node[ports.Q].dim[2]
                values[str(node[ports.SEQ_LEN_KV].uid)] = node[ports.K].dim[2]
    inputs = {str(tensor.uid): tensor for tensor in graph.inputs}
    assert inputs.keys() == {*recorded, *values}
    return {
        uid: np.full(inputs[uid].dim, value, inputs[uid].data_type.lower() + "32" * (inputs[uid].data_type == "FLOAT"))
        for uid, value in values.items()
    }


@pytest.mark.parametrize("version, name", DETERMINED)
def test_a_logged_graph_is_the_recorded_one(version, name, tmp_path):
    extracted, original = extract(tmp_path, corpus(version)[name]), resolved(name)

    assert (extracted.status, len(extracted.rows)) == (0, 1), extracted.err
    graph = resolve(extracted.graph())
    assert {t.uid: (t.dim, t.stride, t.data_type) for t in graph.outputs} == {
        t.uid: (t.dim, t.stride, t.data_type) for t in original.outputs
    }
    if not any(node.op.is_attention for node in graph.nodes) and name != "scalar_runtime_param":
        assert extracted.graph().fingerprint() == graphjson.load(FIXTURES / f"graphs/{name}.json").fingerprint()
    # cuDNN's recording of pointwise_broadcast is wrong.
    if (FIXTURES / f"graphs/{name}.outputs.safetensors").exists() and name != "pointwise_broadcast":
        inputs, outputs = (
            read_tensors(FIXTURES / f"graphs/{name}.{side}.safetensors") for side in ("inputs", "outputs")
        )
        bound = bind(graph, inputs | added_inputs(graph, original, inputs))
        recorded = {tensor: outputs[str(tensor.uid)] for tensor in graph.outputs}
        assert all(comparison.matches for comparison in check_outputs(graph, bound, recorded))


@pytest.mark.parametrize("version, name", [case for case in LOGGED if case[1] in UNDETERMINED])
def test_attention_that_the_log_does_not_determine_is_listed_with_its_shapes(version, name, tmp_path):
    status, (row,), err, folder = extract(tmp_path, corpus(version)[name])

    node = resolved(name).nodes[0]
    assert status == 1 and not folder.exists() and row["graph"] == "(not written)"
    assert f"{list(node['Q'].dim)}, K {list(node['K'].dim)}" in row["what varies"]
    assert "GJ813" in err and UNDETERMINED[name] in err and "frontend's log is needed too" in err


@pytest.mark.parametrize("version", VERSIONS)
def test_with_both_logs_each_graph_is_the_frontends_and_gets_back_its_callback(version, tmp_path):
    names = [name for name in corpus(version) if name != "sdpa_score_mod"]
    written_by = {"cudnn_backend_version": f"{version}.0"}
    frontend = "\n".join(json.dumps(document(name) | written_by) for name in names)

    extracted = extract(tmp_path, "".join(corpus(version)[name] for name in names), frontend)

    assert extracted.status == 0, extracted.err
    assert all(row["line"].rpartition(":")[0].endswith("1.log") for row in extracted.rows)

    (tmp_path / "more").mkdir()
    extracted = extract(tmp_path / "more", json.dumps(document("sdpa_score_mod")), corpus(version)["sdpa_score_mod"])
    assert (extracted.status, len(extracted.rows)) == (0, 1)
    inputs, outputs = (
        read_tensors(FIXTURES / f"graphs/sdpa_score_mod.{side}puts.safetensors") for side in ("in", "out")
    )
    graphjson.compare(extracted.graph(), outputs, inputs=inputs).assert_matches()  # with the H100's recording


@pytest.mark.parametrize("version, name", [case for case in LOGGED if case[1].startswith("sdpa")])
def test_only_the_graph_with_a_callback_gets_one_back(version, name):
    text = corpus(version)[name]
    operations, _ = json.JSONDecoder().raw_decode(text.rpartition('"operationGraph":')[2])
    restored = restore_callbacks(resolved(name).clone()[0], operations, has_same_uids=False)
    assert (restored is not None) == (name == "sdpa_score_mod")
