"""XLA's HLO becomes documents. Real JAX checks their meaning, and a recorded log the graphs that XLA builds."""

from unittest import mock

import numpy as np
import pytest

import graphjson
from tests.importers.logs.support import PASTED, extract, extract_paths
from tests.support import FIXTURES

HEADING = "W0101 conv_algorithm_picker.cc:1] Failed to determine best cudnn convolution algorithm for:\n"
#: One convolution, with the axes in JAX's usual order and the layouts that XLA then chooses.
X, W, Y = "f16[2,9,10,8]{3,2,1,0}", "f16[3,2,4,16]{2,1,0,3}", "f16[2,5,8,16]{3,2,1,0}"
WINDOW = "window={size=3x2 stride=2x1 pad=1_1x0_0 rhs_dilate=1x2}, dim_labels=b01f_01io->b01f, feature_group_count=2"


def call(target, result, *operands, config="{}"):
    named = ", ".join(f"{shape} %a.{index}" for index, shape in enumerate(operands))
    attributes = f'{WINDOW}, custom_call_target="__cudnn${target}", backend_config={config}'
    return f"%cudnn-conv.1 = ({result}, u8[0]{{0}}) custom-call({named}), {attributes}\n"


@pytest.mark.parametrize(
    "text, tag",
    [
        (call("convForward", Y, X, W), "CONV_FPROP"),
        (call("convBackwardInput", X, Y, W), "CONV_DGRAD"),
        (call("convBackwardFilter", W, X, Y), "CONV_WGRAD"),
    ],
    ids=["forward", "input", "filter"],
)
def test_a_convolution_in_an_error(text, tag, tmp_path):
    extracted = extract(tmp_path, HEADING + text)
    (node,) = extracted.graph().nodes

    assert (extracted.status, node.tag, extracted.record()["outcome"]) == (0, tag, "failed")
    assert (node.op.stride, node.op.pre_padding, node.op.dilation) == ((2, 1), (1, 0), (1, 2))
    assert [(node[port].dim, node[port].stride) for port in node.op.operands] == [
        ((2, 8, 9, 10), (720, 1, 80, 8)),
        ((16, 4, 3, 2), (24, 1, 8, 4)),
        ((2, 16, 5, 8), (640, 1, 128, 16)),
    ]


def test_one_spatial_axis_becomes_two(tmp_path):
    text = (
        "(f32[3,2,5]{2,1,0}, u8[0]{0}) custom-call(f32[8,2,24]{2,1,0}, f32[8,3,20]{2,1,0}), window={size=5}, "
        'dim_labels=bf0_oi0->bf0, custom_call_target="__cudnn$convBackwardFilter"'
    )
    extracted = extract(tmp_path, text)
    assert (extracted.status, extracted.graph().outputs[0].dim, extracted.record()) == (0, (3, 2, 5, 1), None)


@pytest.mark.parametrize(
    "config",
    [
        '{"cudnn_conv_backend_config":{"conv_result_scale":2,"activation_mode":"kRelu","side_input_scale":0.5}}',
        r'"{\"conv_result_scale\":2,\"activation_mode\":\"2\",\"side_input_scale\":0.5}"',
    ],
    ids=["new", "old"],
)
def test_a_fused_convolution_computes_its_epilogue(config, tmp_path):
    fused = call("convBiasActivationForward", Y, X, W, "f16[16]{0}", Y, config=config)
    extracted = extract(tmp_path, fused + call("convForward", Y, X, W))
    inputs = graphjson.random_inputs(extracted.graph(0))
    plain = reference(extracted.graph(1), {port: inputs[port] for port in "XW"})["Y"].astype(float)
    expected = np.maximum(2 * plain + 0.5 * inputs["side_input"] + inputs["bias"], 0)
    np.testing.assert_allclose(reference(extracted.graph(0), inputs)["Y"], expected, rtol=4e-3, atol=1e-2)


def test_a_factor_of_a_double_convolution_keeps_its_digits(tmp_path):
    fused = call("convBiasActivationForward", Y, X, W, "f16[16]{0}", config='{"conv_result_scale":0.1}')
    graph = extract(tmp_path, fused.replace("f16", "f64")).graph()
    assert [tensor.scalar.value for tensor in graph.tensors if tensor.scalar] == [0.1]


@pytest.mark.parametrize(
    "text, cause",
    [
        (call("convForward", Y, "", ""), "shapes of its operands"),
        (call("convForward", Y, X), "do not fit"),
        (call("convForwardGraph", Y, X, W), "this kind of call"),
        (call("convBiasActivationForward", Y, X, W, "f16[16]{0}", config='{"conv_res'), "cut short"),
        (call("fmhaSoftmax", X, X, X, X).replace("window", "called_computations={%f}, window"), "score_mod"),
    ],
    ids=["no shapes", "one operand", "other call", "cut", "score_mod"],
)
def test_a_call_that_is_not_fully_known_is_listed_and_not_written(text, cause, tmp_path):
    status, (row,), err, folder = extract(tmp_path, text)
    assert (status, row["graph"], folder.exists()) == (1, "(not written)", False) and "GJ815" in err and cause in err


def test_a_module_gives_the_shapes_of_operands_where_it_defines_them(tmp_path):
    (node,) = extract_paths(tmp_path, PASTED / "xla-attention-custom-call.log").graph().nodes
    assert (node["Q"].dim, node["Q"].stride, node.op.right_bound) == ((1, 2, 128, 64), (16384, 64, 128, 1), 0)


def reference(graph, inputs):
    return graphjson.compile(graph, backend="reference")(inputs)


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def graphs_of(jax, tmp_path, function, *arguments):
    from jax._src.cudnn import fused_attention_stablehlo as fused

    with mock.patch.multiple(fused, check_cudnn_version=lambda: 92400, check_compute_capability=lambda _: True):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text("hlo")
    extracted = extract(tmp_path, text)
    assert extracted.status == 0 and "GJ816" not in extracted.err, extracted.err
    return {(graph := extracted.graph(row)).nodes[0].tag: graph for row in range(len(extracted.rows))}


@pytest.mark.jax
def test_attention_is_the_graph_that_xla_built_on_a_gpu(jax, tmp_path):
    def loss(q, k, v, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "is_causal": True}
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options).sum()

    q, lengths = jax.ShapeDtypeStruct((2, 64, 4, 64), "bfloat16"), jax.ShapeDtypeStruct((2,), "int32")
    graphs = graphs_of(jax, tmp_path, jax.grad(loss, (0, 1, 2)), q, q, q, lengths)

    logged = extract_paths(tmp_path / "logged", FIXTURES / "logs/jax-0.11.log")
    assert [graph.fingerprint() for graph in graphs.values()] == [logged.graph(row).fingerprint() for row in (0, 1)]


@pytest.mark.jax
def test_attention_computes_what_jax_does(jax, tmp_path):
    def attend(implementation):
        def function(q, k, v, bias, do):
            options = {"is_causal": True, "local_window_size": (3, 0), "implementation": implementation}
            o, pull = jax.vjp(lambda *x: jax.nn.dot_product_attention(*x, **options), q, k, v, bias)
            return o, *pull(do)

        return function

    shapes = [(2, 8, 4, 16), (2, 8, 2, 16), (2, 8, 2, 16), (1, 4, 8, 8), (2, 8, 4, 16)]
    arrays = [np.random.default_rng(seed).normal(size=shape).astype("float16") for seed, shape in enumerate(shapes)]
    graphs = graphs_of(jax, tmp_path, attend("cudnn"), *arrays)

    inputs = {port: x.swapaxes(1, 2) for port, x in zip("QKV", arrays, strict=False)} | {"Bias": arrays[3]}
    found = reference(graphs["SDPA"], inputs)
    found = {**found, **reference(graphs["SDPA_BWD"], {**inputs, **found, "dO": arrays[4].swapaxes(1, 2)})}
    expected = jax.jit(attend("xla"))(*(x.astype("float32") for x in arrays))
    for port, value in zip(("O", "dQ", "dK", "dV", "dBias"), expected, strict=True):
        np.testing.assert_allclose(found[port], value if port == "dBias" else value.swapaxes(1, 2), atol=1e-2)


@pytest.mark.jax
@pytest.mark.parametrize("form", ["packed", "paged", "dropout"])
def test_other_forms_of_attention(form, jax, tmp_path):
    from jax._src.cudnn import fused_attention_stablehlo as fused

    def function(q):
        lengths, offsets, table = np.ones((2, 3), "int32"), np.ones((2, 4), "int32"), np.ones((2, 1, 1, 1), "int32")
        if form == "paged":
            return fused.paged_attention(q, q, q, lengths[:, 0], lengths[:, 0], table, table)
        options = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        options = {"dropout_rate": 0.25, "qkv_layout": "BNTH"} if form == "dropout" else options
        return jax.grad(lambda x: fused.dot_product_attention(x, x, x, **options).sum())(q)

    graphs = graphs_of(jax, tmp_path, function, jax.ShapeDtypeStruct((2, 16, 4, 64), "bfloat16"))

    assert len(graphs) == (1 if form == "paged" else 2)
    for (node,) in (graph.nodes for graph in graphs.values()):
        assert node["Q"].dim == {"packed": (6, 4, 16, 64), "paged": (2, 4, 16, 64), "dropout": (2, 16, 4, 64)}[form]
        features = [node["K"].ragged_offset is not None, "Page_table_K" in node, node.op.dropout_probability == 0.25]
        assert features == [form == name for name in ("packed", "paged", "dropout")]


@pytest.mark.jax
@pytest.mark.parametrize(
    "stride, padding, dilation, groups",
    [((1, 1), "SAME", (1, 1), 1), ((2, 3), "SAME", (1, 1), 2), ((3, 2), "VALID", (1, 2), 1), ((2,), [(2, 0)], (2,), 4)],
)
def test_a_convolution_and_its_gradients_compute_what_jax_does(stride, padding, dilation, groups, jax, tmp_path):
    def function(x, w):
        y, pull = jax.vjp(
            lambda *both: jax.lax.conv_general_dilated(*both, stride, padding, None, dilation, None, groups), x, w
        )
        return y, *pull(y)

    rng, rank = np.random.default_rng(0), len(stride) + 2
    x, w = (rng.normal(size=shape[:rank]).astype("float32") for shape in [(2, 4, 10, 9), (8, 4 // groups, 3, 2)])
    graphs = graphs_of(jax, tmp_path, function, x, w)

    values = dict(zip(("X", "W", "Y", "DX", "DW"), np.atleast_1d(x, w, *jax.jit(function)(x, w)), strict=True))
    values = {port: value if rank == 4 else value[..., None] for port, value in (values | {"DY": values["Y"]}).items()}
    for tag, port in (("CONV_FPROP", "Y"), ("CONV_DGRAD", "DX"), ("CONV_WGRAD", "DW")):
        found = reference(graphs[tag], {tensor.name: values[tensor.name] for tensor in graphs[tag].inputs})
        np.testing.assert_allclose(found[port], values[port], atol=1e-3)
