"""Attention with a `score_mod` callback: in documents, in the builder, in the passes, on the reference and on cuDNN."""

import json
import math
import pickle
import tracemalloc

import jsonschema
import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.compiler.form import Form
from graphjson._backends.cudnn.compiler.score_mod_forms import fold_into_score_mod
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.features import features
from graphjson._serde.schema import schema
from graphjson._verify import resolve
from tests.support import FIXTURES, cli

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 3, 24, 40, 16


def index(g, scores, axis):
    return g.gen_index(scores, axis, compute_data_type="INT32", data_type="INT32")


def alibi(g):
    slopes = g.tensor([1, HEADS, 1, 1], "slopes", data_type="FLOAT")
    return {"score_mod": lambda g, s: s + (index(g, s, 3) - index(g, s, 2)) * (slopes * 0.125)}


def prefix(g):
    length = g.tensor([BATCH, 1, 1, 1], "prefix", data_type="INT32")

    def score_mod(g, s):
        keep = g.logical_or(g.cmp_lt(index(g, s, 3), length), g.cmp_ge(index(g, s, 2), index(g, s, 3)))
        return g.binary_select(s, -math.inf, keep)

    return {"score_mod": score_mod}


def documents(g):
    a, b = (
        g.tensor([BATCH, 1, QUERIES, 1], "a", data_type="INT32"),
        g.tensor([BATCH, 1, 1, KEYS], "b", data_type="INT32"),
    )
    return {"score_mod": lambda g, s: g.binary_select(s, -math.inf, g.cmp_eq(a, b))}


def boolean(g):
    keep = g.tensor([BATCH, 1, QUERIES, KEYS], "keep", data_type="BOOLEAN")
    return {"score_mod": lambda g, s: g.binary_select(1.0 - s, -math.inf, keep)}


def softcap(_):
    return {"softcap": 2.0}


MODS = [softcap, alibi, prefix, documents]


def attention(mod, *, backward=False, padded=False, **options):
    g = graphjson.Graph(io_data_type="HALF", intermediate_data_type="FLOAT")
    q, k, v = (g.tensor([BATCH, HEADS, n, WIDTH], name) for name, n in zip("qkv", (QUERIES, KEYS, KEYS), strict=True))
    lengths = {
        name: g.tensor([BATCH, 1, 1, 1], name, data_type="INT32") for name in ["seq_len_q", "seq_len_kv"] * padded
    }
    options |= {"attn_scale": 0.5} | lengths | mod(g)
    if backward:
        saved = g.tensor(q.dim, "o"), g.tensor(q.dim, "do"), g.tensor([*q.dim[:3], 1], "stats", data_type="FLOAT")
        for name, gradient in zip(("dq", "dk", "dv"), g.sdpa_backward(q, k, v, *saved, **options), strict=True):
            g.output(gradient, name)
    else:
        g.output(g.sdpa(q, k, v, **options)[0], "o")
    return g


def on_reference(graph, inputs):
    return graphjson.run(graph, inputs, backend="reference")


def recording():
    return [read_tensors(FIXTURES / f"graphs/sdpa_score_mod.{side}.safetensors") for side in ("inputs", "outputs")]


def test_the_recording_is_reproduced_from_a_saved_document(tmp_path):
    inputs, outputs = recording()
    document = json.loads((FIXTURES / "graphs/sdpa_score_mod.json").read_text())
    lossy = graphjson.compare(graphjson.loads(json.dumps(document)), outputs, inputs=inputs)
    assert lossy.status == "mismatch" and "score_mod callback" in lossy.notes[-1]

    step = {"mode": "TANH_FWD", "operands": ["scores"], "data_type": "FLOAT", "compute_data_type": "FLOAT"}
    document["nodes"][0] |= {"tag": "SDPA_SCORE_MOD", "score_mod": [step]}
    (tmp_path / "saved.json").write_text(json.dumps(document))
    graphjson.compare(graphjson.load(tmp_path / "saved.json"), outputs, inputs=inputs).assert_matches()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mod", MODS)
def test_it_round_trips(mod, backward):
    g = attention(mod, backward=backward)
    text = graphjson.dumps(g)
    assert [node.tag for node in g.nodes] == ["SDPA_SCORE_MOD" + "_BWD" * backward]
    assert graphjson.dumps(graphjson.loads(text)) == text == graphjson.dumps(pickle.loads(pickle.dumps(g)))
    assert b"graphjson._" not in pickle.dumps(g)


def test_the_schema_knows_the_steps():
    document, validator = json.loads(graphjson.dumps(attention(prefix))), jsonschema.Draft202012Validator(schema())
    assert validator.is_valid(document)
    document["nodes"][0]["score_mod"][0]["mode"] = "SOFTMAX"
    assert not validator.is_valid(document)


def test_diff_and_fingerprints_see_the_steps(tmp_path):
    for name, method in (("a", "tanh"), ("b", "sigmoid")):
        g = attention(lambda _, method=method: {"score_mod": getattr(graphjson.Graph, method)})
        graphjson.dump(g, tmp_path / f"{name}.json")
    status, out, _ = cli("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert status == 1 and "TANH_FWD(scores)" in out and "SIGMOID_FWD(scores)" in out
    assert attention(softcap).fingerprint() != attention(lambda _: {"softcap": 3.0}).fingerprint()


@pytest.mark.parametrize(
    "change, code, words",
    [
        ({"operands": ["step_2", "Capture_0"]}, "GJ520", "no argument, Capture port or earlier step"),
        ({"operands": ["gradient", "Capture_0"]}, "GJ520", '"gradient"'),
        ({"operands": ["scores"]}, "GJ520", "DIV takes 2"),
        ({"operands": ["Capture_0", "Capture_0"]}, "GJ520", "gives dim [1, 1, 1, 1]"),
        ({"mode": "GEN_INDEX", "operands": ["scores"]}, "GJ520", "needs an axis"),
        ({"axes": 1}, "GJ107", '"axis"'),
        ({"swish_beta": 1.5}, "GJ106", "hex digits"),
    ],
)
def test_a_wrong_step_is_named(change, code, words, tmp_path):
    document = json.loads(graphjson.dumps(attention(softcap)))
    document["nodes"][0]["score_mod"][0] |= change
    (tmp_path / "wrong.json").write_text(json.dumps(document))
    (finding,) = graphjson.validate(tmp_path / "wrong.json")
    assert finding.code == code and words in finding.message


def test_a_lost_callback_never_runs():
    document = json.loads(graphjson.dumps(attention(lambda _: {})))
    document["nodes"][0] |= {"tag": "SDPA_SCORE_MOD", "score_mod": None}
    graph = graphjson.loads(json.dumps(document))
    assert json.loads(graphjson.dumps(graph)) == document
    with pytest.raises(graphjson.GraphError, match="callback that the document does not hold"):
        on_reference(graph, graphjson.random_inputs(graph))


@pytest.mark.parametrize("score_mod", [lambda g, s: g.softmax(s), lambda g, s: None, lambda g, s: 1 / 0])
def test_a_callback_that_fails_changes_nothing(score_mod):
    g = attention(softcap)
    before = graphjson.dumps(g)
    with pytest.raises((graphjson.GraphError, ZeroDivisionError)):
        g.sdpa(g["q"], g["k"], g["v"], score_mod=score_mod)
    assert graphjson.dumps(g) == before
    g.output(g["q"] * 2.0)


def test_a_view_of_a_table_stays_outside_the_callback():
    def mod(g):
        slopes = g.tensor([HEADS], "slopes")
        return {"score_mod": lambda g, s: g.reshape(slopes * 2.0, [1, HEADS, 1, 1]) * s}

    assert [node.tag for node in attention(mod).nodes] == ["POINTWISE", "RESHAPE", "SDPA_SCORE_MOD"]


def test_resize_cut_and_reduce_follow_the_captures():
    g = attention(documents)
    inputs = graphjson.random_inputs(g)
    part, given = graphjson.cut(g, inputs, sequences=[1])
    assert np.array_equal(on_reference(part, given)["o"], on_reference(g, inputs)["o"][1:])

    resolved = resolve(g)
    case = Case(resolved, {tensor: inputs[tensor.name] for tensor in resolved.inputs if tensor.name})
    plain = next(feature for feature in features(case) if feature.name == "the score_mod").remove().graph
    assert [(node.tag, *node.inputs) for node in plain.nodes] == [("SDPA", "Q", "K", "V")]

    g.shrink(batch=1, length=8)
    assert (g["a"].dim, g["b"].dim) == ((1, 1, 8, 1), (1, 1, 1, 8))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"right_bound": 0, "alibi_mask": True},
        {"left_bound": 5, "right_bound": 2, "diagonal_alignment": "BOTTOM_RIGHT"},
        {"left_bound": 5, "right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT", "padded": True},
        {"left_bound": 2**40, "padded": True},
    ],
)
def test_folding_the_masks_changes_no_result(options, backward):
    g = attention(lambda g: softcap(g) | prefix(g), backward=backward, **options)
    inputs = graphjson.random_inputs(g)
    wanted, form = on_reference(g, inputs), Form(g.nodes[0], {})
    fold_into_score_mod(form)
    g.nodes = [form.node]
    assert not [found for found in graphjson.validate(g) if "score_mod beside" in found.message]
    graphjson.compare(g, wanted, inputs=inputs).assert_matches()


def test_an_approximate_tanh_passes_and_a_wrong_cap_does_not():
    """A GPU's tanh has 11 bits, which shows where large scores are multiplied by a large cap."""

    def capped(cap, tanh_type):
        return attention(lambda _: {"score_mod": lambda g, s: g.tanh(s / cap, data_type=tanh_type) * cap})

    inputs = graphjson.random_inputs(g := capped(50.0, "FLOAT"))
    inputs["q"] *= 16
    graphjson.compare(g, on_reference(capped(50.0, "HALF"), inputs), inputs=inputs).assert_matches()
    assert graphjson.compare(g, on_reference(capped(45.0, "FLOAT"), inputs), inputs=inputs).status == "mismatch"


def test_the_steps_take_no_more_memory_than_plain_attention():
    def peak(mod):
        g = attention(mod)
        g.resize({"q": [1, 1, 512, None], "k": [1, 1, 4096, None]})
        inputs = graphjson.random_inputs(g)
        tracemalloc.start()
        on_reference(g, inputs)
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    assert peak(lambda g: softcap(g) | prefix(g)) < 1.2 * peak(lambda _: {})


def test_saved_inputs_are_held_to_the_forward_pass_with_its_callback():
    g = attention(softcap, backward=True)
    inputs = graphjson.random_inputs(g)
    graphjson.compare(g, on_reference(g, inputs), inputs=inputs).assert_matches()
    inputs["stats"] = graphjson.random_inputs(attention(lambda _: {}, backward=True), {n: inputs[n] for n in "qkv"})[
        "stats"
    ]
    assert graphjson.compare(g, on_reference(g, inputs), inputs=inputs).status == "inconclusive"


def test_the_scatter_of_dropout_passes_through_the_gradient_of_the_cap():
    def dropping(seed):
        return attention(softcap, backward=True, dropout_probability=0.25, seed=seed, offset=0)

    inputs = graphjson.random_inputs(other := dropping(1))
    result = graphjson.compare(dropping(2), on_reference(other, inputs), inputs=inputs, trust_inputs=True)
    assert result.status != "mismatch", result


@pytest.mark.cudnn
class TestOnCudnn:
    @pytest.fixture
    def h100(self):
        from graphjson._backends.cudnn.frontend.targets import load_target

        return load_target("h100").graph_arguments

    @pytest.mark.parametrize("backward", [False, True])
    @pytest.mark.parametrize("mod", MODS)
    def test_a_pygraph_gives_back_its_callbacks(self, mod, backward, h100):
        g = attention(mod, backward=backward)
        again = graphjson.from_pygraph(graphjson.to_pygraph(g, **h100))
        assert again.fingerprint() == g.fingerprint()
        assert {t.uid: t.name for t in again.inputs if not t.scalar} == {
            t.uid: t.name for t in resolve(g).inputs if not t.scalar
        }

    def test_a_plan_blob_gives_back_its_callbacks(self, h100, tmp_path):
        import cudnn

        pygraph = graphjson.to_pygraph(g := attention(softcap, backward=True), **h100)
        pygraph.build([cudnn.heur_mode.A])
        (tmp_path / "plan.bin").write_bytes(bytes(pygraph.serialize()))
        assert graphjson.load(tmp_path / "plan.bin").fingerprint() == g.fingerprint()

    def test_the_frontend_refuses_the_document(self):
        from graphjson._backends.cudnn.frontend.libraries import frontend

        with pytest.raises(frontend().cudnnGraphNotSupportedError, match="SDPA_SCORE_MOD"):
            frontend().backend_graph(sm_version=90).deserialize(graphjson.dumps(attention(softcap)))

    def test_capture_tells_callbacks_apart_and_marks_what_it_cannot_record(self, h100, tmp_path):
        import cudnn

        def build(**options):
            types = {"intermediate_data_type": cudnn.data_type.FLOAT, "compute_data_type": cudnn.data_type.FLOAT}
            g = cudnn.pygraph(io_data_type=cudnn.data_type.HALF, **types, **h100)
            dim, stride = [1, 2, 16, 32], [1024, 512, 32, 1]
            o, _ = g.sdpa(*(g.tensor(dim, stride, name=name) for name in "qkv"), generate_stats=False, **options)
            o.set_output(True).set_dim(dim).set_stride(stride)
            g.validate()

        with pytest.warns(RuntimeWarning, match="MATMUL.* is not pointwise"), graphjson.capture(tmp_path) as paths:
            build(score_mod=lambda graph, scores: graph.tanh(input=scores))
            build(score_mod=lambda graph, scores: graph.matmul(scores, scores))
            build()
        ops = [graphjson.load(path).nodes[0].op for path in paths]
        assert [getattr(op, "score_mod", "plain") for op in ops] == [
            (graphjson.ops.ScoreStep("TANH_FWD", ("scores",)),), None, "plain",
        ]  # fmt: skip

    def test_fp8_attention_takes_a_callback(self, h100):
        g = graphjson.Graph(io_data_type="FP8_E4M3")
        factors = {f"descale_{name}": g.tensor([1, 1, 1, 1], data_type="FLOAT") for name in "qkvs"}
        factors |= {f"scale_{name}": g.tensor([1, 1, 1, 1], data_type="FLOAT") for name in "so"}
        g.output(g.sdpa_fp8(*(g.tensor([1, 2, 128, 64], name) for name in "qkv"), softcap=2.0, **factors)[0], "o")
        assert graphjson.from_pygraph(graphjson.to_pygraph(g, **h100)).nodes[0].op.score_mod == g.nodes[0].op.score_mod

    @pytest.mark.parametrize("target", ["h100", "b200"])
    @pytest.mark.parametrize("backward", [False, True])
    @pytest.mark.parametrize("mod", MODS)
    def test_it_compiles(self, mod, backward, target, tmp_path):
        graphjson.dump(attention(mod, backward=backward), tmp_path / "g.json")
        status, _, err = cli("compile", tmp_path / "g.json", "--target", target, "-o", tmp_path / "g.plan")
        assert status == 0, err

    def test_the_script_of_repro_shares_tensors_between_the_callbacks(self, h100):
        from graphjson._debug.repro.script import build_lines, script

        graph, namespace = resolve(g := attention(softcap, backward=True)), {"__name__": "repro"}
        exec(script(graph, build_lines(graph), [], None), namespace)
        assert graphjson.from_pygraph(namespace["build"](**h100)).fingerprint() == g.fingerprint()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the outputs match")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "mod, options", [(softcap, {"padded": True, "right_bound": 0, "left_bound": 9}), (boolean, {})]
)
def test_what_cudnn_refuses_or_crashes_on_runs_in_another_form(mod, options, backward):
    result = graphjson.check(attention(mod, backward=backward, **options))
    assert result.matches and result.departures, result
