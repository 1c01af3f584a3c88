"""cuDNN itself judges every lowering. `lower` prints the frontend's graph and compares it with the document."""

import importlib
import json
from dataclasses import replace

import pytest

import graphjson
from graphjson import _reference as reference
from graphjson._backends.cudnn.compiler.subgraphs import extract
from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.calls import Callback, Enumerator, GraphCall, SetterCalls, tensors_in
from graphjson._backends.cudnn.frontend.engines import build, list_engines
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.lowering import Lowering, by_methods, lower
from graphjson._backends.cudnn.frontend.op_table import METHODS, UNREACHABLE, Method
from graphjson._backends.cudnn.frontend.reasons import Inexpressible, Refusal
from graphjson._debug.repro.script import build_lines
from graphjson._debug.repro.source import source_of
from graphjson._ir import Tensor
from graphjson._ir.scalars import Constant, Embedded, Float32
from graphjson._ops import KINDS
from graphjson._ops.layout import Concatenate
from graphjson._ops.matmul import Matmul
from graphjson._ops.pointwise import ARITY
from graphjson._verify import resolve
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor
from tests.backends.cudnn.support import cudnn_is_before, h100
from tests.support import MANIFEST, document, fixture_id, fixtures, resolved
from tools import backend_table

#: 9.19 lists engines for this one, and then fails to compile them.
FAILS_LATE = "scalar_runtime_param"
#: The H100 refused these with 9.19, and 9.29 has engines for them.
SUPPORTED_LATER = {
    "reduction_mul",
    "layout_concatenate",
    "rope_backward",
    "sdpa_ragged_cumulative_lengths",
    "sdpa_ragged_multiplier",
    "slice_matmul",
    "layout_transpose",
    "layout_slice",
    "reduction_per_sample",
    "scalar_compile_time_const",
    "rope",
}


def as_written(graph):
    return extract(graph.nodes, graph.context, as_written=True).graph


def printed(graph):
    return json.loads(repr(lower(as_written(graph), h100())))


def outline(doc):
    """Each node with its tensors in place of their uids, and no names."""
    labels = ("name", "ragged_offset_name", "uid", "ragged_offset_uid")
    table = {entry["uid"]: entry for entry in doc["tensors"]}

    def described(uid):
        entry = table[uid]
        offsets = described(entry["ragged_offset_uid"]) if "ragged_offset_uid" in entry else None
        return {key: value for key, value in entry.items() if key not in labels} | {"offsets": offsets}

    return [
        node | {"name": "", **{side: {port: described(uid) for port, uid in node[side].items()} for side in SIDES}}
        for node in doc["nodes"]
    ]


SIDES = ("inputs", "outputs")


def test_each_kind_is_implemented_or_refused_in_each_backend():
    assert sorted(kind.tag for kind in (*METHODS, *UNREACHABLE)) == sorted(KINDS)
    assert {tag for tag in KINDS if not reference.support_by_tag()[tag][0]} == {"CUSTOM_REDUCTION"}


def test_a_misspelt_name_in_the_table_is_an_error():
    with pytest.raises(NameError, match="MATMUL has no port or attribute M_overide"):
        Method(Matmul, "matmul", "A B M_overide", "C")


def test_the_table_of_kinds_is_current():
    assert backend_table.PAGE.read_text(encoding="utf-8") == backend_table.page(), "run python -m tools.backend_table"


@pytest.mark.cudnn
@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - {"scalar_runtime_param"}))
def test_the_frontend_prints_the_document_that_it_was_given(name):
    graph = resolved(name)
    expected = json.loads(graphjson.dumps(graph))
    for node, echo in zip(outline(expected), outline(printed(graph)), strict=True):
        if node["tag"] == "RESHAPE":
            del node["compute_data_type"], echo["compute_data_type"]
        assert echo == node


@pytest.mark.cudnn
@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - {FAILS_LATE}))
def test_the_verdict_is_that_of_the_real_h100(name):
    if MANIFEST[name]["h100_cudnn_9_19"] == "runs" or (name in SUPPORTED_LATER and not cudnn_is_before(20)):
        assert list_engines(as_written(resolved(name)), h100()).get_execution_plan_count() > 0
    else:
        with pytest.raises(Refusal, match=r"\w") as refusal:
            list_engines(as_written(resolved(name)), h100())
        assert not isinstance(refusal.value, Inexpressible)


@pytest.mark.cudnn
def test_a_kernel_that_does_not_compile_is_a_refusal():
    with pytest.raises(Refusal, match="its generated kernel does not compile"):
        build(list_engines(as_written(resolved(FAILS_LATE)), h100()))


@pytest.mark.cudnn
@pytest.mark.parametrize("path", fixtures("built", "older/1.27.0", "older/1.32.0"), ids=fixture_id)
def test_built_and_older_documents_lower(path):
    graph = resolve(graphjson.load(path))
    assert [node["tag"] for node in printed(graph)["nodes"]] == [node.tag for node in graph.nodes]


@pytest.mark.cudnn
@pytest.mark.parametrize("mode", ARITY)
def test_every_pointwise_mode_keeps_its_operands_in_order(mode):
    sketch = Sketch()
    operands = [tensor((2, 4, 16), data_type) for data_type in ("FLOAT", "HALF", "BFLOAT16")[: ARITY[mode]]]
    sketch.apply(mode, *operands, into=real(), axis=1)
    (node,) = outline(printed(sketch.graph()))
    assert node["mode"] == mode
    assert [entry["data_type"] for entry in node["inputs"].values()] == [operand.data_type for operand in operands]


@pytest.mark.cudnn
def test_twelve_inputs_are_concatenated_in_order():
    graph = one_node(Concatenate(axis=1), [tensor((2, extent, 8)) for extent in range(1, 13)], real())
    (node,) = outline(printed(graph))
    assert [node["inputs"][str(index)]["dim"][1] for index in range(12)] == list(range(1, 13))


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("pointwise_elu", "elu_alpha", "3F000000"),
        ("pointwise_softplus", "softplus_beta", "3F000000"),
        ("reduction_add", "is_deterministic", True),
    ],
)
def test_what_the_builder_cannot_set_goes_through_the_reader(name, key, value):
    doc = document(name)
    doc["nodes"][0][key] = value
    assert printed(resolve(graphjson.loads(json.dumps(doc))))["nodes"][0][key] == value


@pytest.mark.cudnn
def test_matmul_overrides_and_narrow_constants_are_carried():
    sketch = Sketch()
    product = sketch.add(Matmul(), [tensor((2, 8, 8)), tensor((2, 8, 8)), tensor((2, 1, 1), "INT32")])
    factor = tensor((1, 1, 1), "HALF", is_pass_by_value=True, scalar=Constant("HALF", "3E00"))
    sketch.apply("MUL", product, factor, into=real())
    matmul, multiply = outline(printed(sketch.graph()))
    assert matmul["inputs"]["M_override"]["data_type"] == "INT32"
    assert multiply["inputs"]["IN_1"]["compile_time_constant_value"] == {"raw": "3E00", "type": "HALF"}


def test_a_subgraph_holds_no_text_and_leaves_scalars_to_the_launch():
    sketch = Sketch()
    factor = tensor((1, 1, 1), is_pass_by_value=True, scalar=Embedded("FLOAT", Float32.of(2)), name="secret")
    sketch.apply("MUL", tensor((2, 4, 8), name="secret"), factor, into=real())
    sketch.nodes[0].name = "secret"
    graph = sketch.graph()
    subgraph = extract(graph.nodes, replace(graph.context, name="secret"))
    assert "secret" not in graphjson.dumps(subgraph.graph)
    assert subgraph.graph.nodes[0]["IN_1"].scalar is None
    assert subgraph.sources[2].scalar.value == 2


_SCALAR, _SCORES = (1, 1, 1, 1), (1, 2, 64, 64)
_ATTENTION_EXTRAS = {
    "Bias": {"inputs": {"Bias": _SCORES}},
    "Block_mask": {"inputs": {"Block_mask": _SCALAR}},
    "SINK_TOKEN": {"inputs": {"SINK_TOKEN": _SCALAR}},
    "Max": {"outputs": {"Max": _SCORES}},
    "Sum_exp": {"outputs": {"Sum_exp": _SCORES}},
    "dBias": {"inputs": {"Bias": _SCORES}, "outputs": {"dBias": _SCORES}},
    "DSINK_TOKEN": {"inputs": {"SINK_TOKEN": _SCALAR}, "outputs": {"DSINK_TOKEN": _SCALAR}},
    "Seed": {"inputs": {"Seed": _SCALAR, "Offset": _SCALAR}, "dropout_probability": Float32.of(0.25)},
    "Dropout_mask": {"inputs": dict.fromkeys(("Dropout_mask", "Dropout_scale", "Dropout_scale_inv"), _SCALAR)},
    "Page_table_K": {"inputs": {"Page_table_K": _SCALAR, "Page_table_V": _SCALAR}, "max_seq_len_kv": 64},
    "padding_mask": {"inputs": {"SEQ_LEN_Q": _SCALAR, "SEQ_LEN_KV": _SCALAR}, "padding_mask": True},
    "left_bound": {"left_bound": 5},
    "right_bound": {"right_bound": 3, "diagonal_alignment": "BOTTOM_RIGHT"},
    "alibi_mask": {"alibi_mask": True},
    "stats_use_log2": {"stats_use_log2": True},
    "unfuse_fma": {"unfuse_fma": True},
    "max_total_seq_len_q": {"max_total_seq_len_q": 7, "max_total_seq_len_kv": 9},
    "is_deterministic_algorithm": {"is_deterministic_algorithm": True},
}


#: What the signatures of the frontend's methods lack.
_NOT_IN_THE_BUILDER = {
    "sdpa_fp8": {"Block_mask"},
    "sdpa_fp8_backward": {"Bias"},
    "sdpa_mxfp8_backward": {"Bias"},
    "sdpa_mxfp8": {"Bias", "Block_mask", "Max", "Sum_exp", "Seed", "Dropout_mask", "alibi_mask", "stats_use_log2"},
}


def _attention_variants():
    for name in ("sdpa", "sdpa_backward", "sdpa_fp8", "sdpa_fp8_backward", "sdpa_mxfp8", "sdpa_mxfp8_backward"):
        kind = KINDS[document(name)["nodes"][0]["tag"]]
        known = {*kind.inputs.names, *kind.outputs.names, *kind.model_fields}
        yield from ((name, key) for key in _ATTENTION_EXTRAS if key in known)


@pytest.mark.cudnn
@pytest.mark.parametrize(("name", "key"), list(_attention_variants()))
def test_each_option_of_attention_is_carried_or_refused_by_name(name, key):
    graph, extras = resolved(name), dict(_ATTENTION_EXTRAS[key])
    (node,) = graph.nodes
    for side in SIDES:
        ports = extras.pop(side, {}).items()
        getattr(node, side).update({port: tensor(dim) for port, dim in ports if port in getattr(node.op, side).names})
    node.op = node.op.model_copy(update=extras)
    if key in _NOT_IN_THE_BUILDER.get(name, ()):
        with pytest.raises(Inexpressible, match=f"cannot set {key} "):
            printed(graph)
    else:
        (echo,) = printed(graph)["nodes"]
        assert key in echo["inputs"] | echo["outputs"] or echo[key] == extras[key]


def with_threshold(name):
    graph = resolved(name)
    graph.nodes[0].op = graph.nodes[0].op.with_attributes(rescale_threshold=Float32.of(4))
    return as_written(graph)


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["sdpa", "sdpa_fp8", "sdpa_fp8_backward"])
def test_a_rescale_threshold_does_not_stop_an_h100(name, monkeypatch):
    monkeypatch.delenv("CUDNN_RESCALE_THRESHOLD", raising=False)
    assert list_engines(with_threshold(name), h100()).get_execution_plan_count() > 0


@pytest.mark.cudnn
def test_a_later_gpu_needs_the_rescale_threshold_in_the_environment(monkeypatch):
    graph, blackwell = with_threshold("sdpa_fp8"), replace(h100(), sm_version=100)
    monkeypatch.setenv("CUDNN_RESCALE_THRESHOLD", "2")
    with pytest.raises(Inexpressible, match=r"set CUDNN_RESCALE_THRESHOLD=4$"):
        lower(graph, blackwell)
    monkeypatch.setenv("CUDNN_RESCALE_THRESHOLD", "4")
    assert json.loads(repr(lower(graph, blackwell)))["nodes"][0]["rescale_threshold"] == "40800000"


@pytest.mark.cudnn
@pytest.mark.parametrize("name", ["bn_finalize", "custom_reduction", "dbn_weight", "resample", "rng"])
def test_kinds_that_python_cannot_build_are_refused(name):
    graph = resolved(f"special/{name}")
    with pytest.raises(Inexpressible, match=UNREACHABLE[type(graph.nodes[0].op)]):
        printed(graph)


def with_callback():
    """Attention whose scores get a tensor from outside added to them, in a callback."""
    context, calls, _ = by_methods(as_written(resolved("sdpa")), ("UNIFIED", "COMPOSITE"))
    scores, shifted, shift = Tensor(), Tensor(name='"; x'), Tensor(name="graph")
    in_float = {"compute_data_type": Enumerator("data_type", "FLOAT")}
    body = [
        GraphCall("add", (scores, shift), in_float, {"OUT_0": shifted}),
        SetterCalls(shifted, {"set_name": shifted.name}),
    ]
    callback = Callback({"scores": scores}, body, shifted)
    assert list(tensors_in(callback)) == [shift]
    fields = {"dim": [1] * 4, "stride": [1] * 4, "data_type": Enumerator("data_type", "FLOAT"), "uid": 77}
    (attention,) = (call for call in calls if getattr(call, "method", "") == "sdpa")
    attention.keywords["score_mod"] = callback
    return Lowering(context, [GraphCall("tensor", (), fields, {"shift": shift}), *calls])


@pytest.mark.cudnn
@pytest.mark.parametrize("is_printed", [False, True])
def test_the_body_of_a_callback_reaches_cudnn(is_printed):
    target = h100()
    if is_printed:
        namespace = {"cudnn": importlib.import_module("cudnn"), "options": target.graph_arguments}
        exec("\n".join(source_of(with_callback())), namespace)
        private.lower_now(namespace["graph"])
        lowered = private.compiled_graph_of(namespace["graph"])
    else:
        lowered, _ = with_callback().build(target.new_graph)
        lowered.validate()
    lowered.build_operation_graph()
    lowered.create_execution_plans([frontend().heur_mode.A])
    assert 77 in build(lowered).variant_pack


@pytest.mark.cudnn
def test_what_the_methods_lose_is_named_when_the_reader_fails_too():
    graph = resolved("special/scalars_of_every_type")
    for build_with in (build_lines, lambda graph: graphjson.to_pygraph(graph, **h100().graph_arguments)):
        with pytest.raises(graphjson.GraphError, match="IN_1: data_type HALF → FLOAT"):
            build_with(graph)
