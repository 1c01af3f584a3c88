"""Edited entries of cuDNN's own log: what the corpus does not use, and what must be refused by name."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphjson
from graphjson._importers.opgraph import translate
from graphjson._verify import check_graph
from tests.importers.logs.support import corpus, extract, graph_entry, logged


def edited(name, /, version="9.29", node=0, tensor=None, **changes):
    value = logged(name, version)
    graph = value["operationGraph"]
    (graph["nodes"][node] if tensor is None else graph["tensors"][tensor]).update(changes)
    return value


def run(graph, arrays):
    (result,) = graphjson.run(graph, arrays, backend="reference").values()
    return result.astype(float)


def random_arrays(graph):
    random = np.random.default_rng(0)
    return {tensor.name: random.standard_normal(tensor.dim).astype(np.float32) for tensor in graph.inputs}


@pytest.mark.parametrize("alpha, beta", [(2.0, 0.0), (1.0, 1.0), (-0.5, 3.0)])
def test_alpha_and_beta_blend_a_convolution_into_its_output(alpha, beta, tmp_path):
    name = "conv_fprop_nchw_float"
    extracted = extract(tmp_path, graph_entry(logged(name)), graph_entry(edited(name, alpha=alpha, beta=beta)))
    plain, blended = extracted.graph(0), extracted.graph(1)
    arrays = random_arrays(blended)

    expected = alpha * run(plain, {key: arrays[key] for key in "XW"}) + beta * arrays.get("Y_before", 0)

    assert [tensor.uid for tensor in blended.outputs] == [tensor.uid for tensor in plain.outputs]
    np.testing.assert_allclose(run(blended, arrays), expected, atol=1e-5)


def test_alphas_scale_the_operands_of_an_add(tmp_path):
    graph = extract(tmp_path, graph_entry(edited("pointwise_add", alpha1=2.0, alpha2=-3.0))).graph()
    entry, arrays = logged("pointwise_add")["operationGraph"]["nodes"][0], random_arrays(graph)
    first, second = (arrays[next(t.name for t in graph.inputs if str(t.uid) == entry[key])] for key in "XB")
    np.testing.assert_allclose(run(graph, arrays), 2 * first - 3 * second, atol=1e-5)


@pytest.mark.parametrize(
    "name, changes, attributes",
    [
        ("pointwise_elu", {"alpha": 2.0}, {"elu_alpha": 2}),
        ("pointwise_softplus_backward", {"beta": 2.0}, {"softplus_beta": 2}),
        ("pointwise_relu", {"upperClip": 1.7976931348623157e308}, {"relu_upper_clip": None}),
        ("layout_reshape", {"mode": "CUDNN_RESHAPE_LOGICAL"}, {"reshape_mode": "LOGICAL"}),
        ("matmul_half", {"paddingDataType": "CUDNN_TYPE_DOUBLE", "paddingValue": 2.5}, {"padding_value": 2.5}),
        ("rope", {"output_scale": 2.0, "rope_dim": 16}, {"output_scale": 2, "rope_dim": 16}),
        ("sdpa", {"unfuseFma": True}, {"unfuse_fma": True}),
    ],
)
def test_attributes_that_the_corpus_leaves_at_their_defaults(name, changes, attributes, tmp_path):
    op = extract(tmp_path, graph_entry(edited(name, **changes))).graph().nodes[0].op
    assert {key: getattr(op, key) for key in attributes} == attributes


@pytest.mark.parametrize(
    "value, named",
    [
        (edited("matmul_half", operation="CUDNN_BACKEND_OPERATION_SIGNAL_DESCRIPTOR"), "OPERATION_SIGNAL"),
        (edited("matmul_half", sparsity=2), '"sparsity"'),
        (edited("matmul_half", tensor=0, swizzle=True), '"swizzle"'),
        (edited("matmul_half", tensor=0, dataType="CUDNN_DATA_FP6"), "CUDNN_DATA_FP6"),
        (edited("matmul_half", tensor=0, name="2"), "two different tensors"),
        (edited("conv_fprop", tensor=0, vectCount=4, vectDim=1), "vectCount 4"),
        (edited("matmul_half", paddingValue=float("-inf")), "padding_value"),
        (edited("conv_fprop", groupCount=2), "2 groups"),
        (edited("conv_fprop_3d", pad=[1, 1]), "2 spatial axes"),
        (edited("conv_bias_relu", beta=1.0), "virtual"),
        (edited("pointwise_exp", alpha1=2.0), "alpha1"),
        (edited("pointwise_exp", pointwiseMode="CUDNN_POINTWISE_ATAN2"), "ATAN2"),
        (edited("layernorm_inference", mode="CUDNN_GROUP_NORM"), "GROUP_NORM"),
        (edited("batchnorm_inference", epsilonDesc="1"), "EPSILON"),
        (edited("sdpa", windowSize=4), '"windowSize"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_refused_by_name(value, named, tmp_path):
    status, rows, err, folder = extract(tmp_path, graph_entry(value) + corpus("9.29")["pointwise_abs"])
    assert status == 1 and rows[0]["graph"] == "(not written)" and named in rows[0]["what varies"]
    assert "0.log:2: error[GJ812]" in err and [path.name for path in folder.iterdir()] == [rows[1]["graph"]]


def swaps(value):
    """Yields copies in which one operation has another mode, axis or operand order, or one virtual tensor is real."""
    for index, node in enumerate(value["nodes"]):
        changes = []
        if mode := node.get("pointwiseMode", "").removeprefix("CUDNN_POINTWISE_"):
            other = {"EXP": "TANH_FWD", "LOG": "EXP", "IDENTITY": "NEG", "CMP_GE": "CMP_GT"}.get(mode, "MIN")
            changes += [{"axis": 1} if mode == "GEN_INDEX" else {"pointwiseMode": f"CUDNN_POINTWISE_{other}"}]
            changes += [{"X": node["B"], "B": node["X"]}] if mode in ("SUB", "DIV", "CMP_GE", "CMP_LT") else []
        changes += [{"reductionOp": "CUDNN_REDUCE_TENSOR_MIN"}] if "reductionOp" in node else []
        changes += [{"mOverride": node["nOverride"]}] if "nOverride" in node else []
        changes += [{"comparisonMode": "CUDNN_POINTWISE_CMP_LE"}] if "comparisonMode" in node else []
        changes += [{"mode": "CUDNN_RESHAPE_LOGICAL"}] if "RESHAPE" in node["operation"] else []
        for change in changes:
            twin = copy.deepcopy(value)
            twin["nodes"][index].update(change)
            yield twin


@pytest.mark.parametrize("version", ["9.19", "9.29"])
@pytest.mark.parametrize("name", ["sdpa_sink", "sdpa_padding_bottom_right", "sdpa_fp8", "sdpa_backward_ragged"])
def test_attention_with_one_operation_changed_is_never_written_as_the_original(name, version):
    value = logged(name, version)["operationGraph"]
    (original,) = translate(value).graph.nodes
    for twin in swaps(value):
        graph = translate(twin).graph
        assert graph is None or [node.tag for node in graph.nodes] != [original.tag], twin["nodes"]


def test_an_intermediate_result_of_attention_is_not_dropped():
    value = logged("sdpa_composite")["operationGraph"]
    for tensor in [tensor for tensor in value["tensors"] if tensor["isVirtual"]]:
        tensor["isVirtual"] = False
        assert f"no port for its result uid {tensor['name']}" in translate(value).refusal.message
        tensor["isVirtual"] = True


ODD_VALUES = [None, True, 0, -1, 2**70, 1e300, "", "1", "3", "9", "x", [], [0], [-1, 2], [1] * 9, ["1"], {}, [{}]]
FUZZED = ["conv_fprop_grouped", "block_scale_quantize", "layout_slice", "rope", "sdpa_paged", "sdpa_causal_stats"]
FUZZED += ["sdpa_dropout_philox", "sdpa_backward", "layout_concatenate", "scalar_compile_time_const", "reduction_add"]


@settings(max_examples=150)
@given(st.sampled_from(FUZZED), st.data())
def test_a_damaged_entry_gives_a_graph_or_a_refusal(name, data):
    value = logged(name, "9.19" if name == "sdpa_dropout_philox" else "9.29")["operationGraph"]
    part = data.draw(st.sampled_from([*value["tensors"], *value["nodes"]]))
    key = data.draw(st.sampled_from(sorted(part)))
    part[key] = data.draw(st.sampled_from(ODD_VALUES))
    if data.draw(st.integers(0, 9)) == 0:
        del part[key]

    translation = translate(value)

    assert translation.refusal or translation.is_subgraph or check_graph(translation.graph).analysis.resolved.nodes
