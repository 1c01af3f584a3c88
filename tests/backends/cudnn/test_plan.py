"""`graphjson.run`, `compile` and `Plan` on the reference, which needs nothing installed."""

import subprocess
import sys

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.frontend.libraries import missing_gpu
from graphjson._backends.plan import compile, run
from tests.support import path_of

X = np.arange(128, dtype=np.float32).reshape(2, 4, 16)
without_gpu = pytest.mark.skipif(not missing_gpu(), reason="this is about machines with no GPU")


def plan_of(name):
    return compile(graphjson.load(path_of(name)), backend="reference")


def recorded(name, side):
    return read_tensors(path_of(name).with_suffix(f".{side}.safetensors"))


def test_ragged_attention_gives_the_h100s_outputs():
    name = "sdpa_ragged_shared_offset"
    outputs = run(graphjson.load(path_of(name)), recorded(name, "inputs"), backend="reference")
    (expected,) = recorded(name, "outputs").values()
    assert outputs.keys() == {"o"}
    assert np.linalg.norm(outputs["o"].astype(float) - expected) < 2e-3 * np.linalg.norm(expected.astype(float))


def test_keys_are_names_uids_or_tensors_and_a_plan_ignores_later_edits():
    graph = graphjson.load(path_of("pointwise_sub"))
    plan, x, y = compile(graph, backend="reference"), graph.nodes[0]["IN_0"], graph.nodes[0]["IN_1"]
    graph.nodes.clear()
    for inputs in ({"x": X, "y": 2 * X}, {x.uid: X, str(y.uid): 2 * X}, {x: X, y: 2 * X}):
        assert (plan(inputs)["out"] == -X).all()


def test_results_go_into_the_callers_outputs():
    out = np.zeros((16, 4, 2), np.float32).T
    assert plan_of("scalar_by_value")({"x": X, "alpha": 2}, {"out": out})["out"] is out
    assert (out == 2 * X).all()


def test_a_ragged_output_may_have_rows_to_spare_but_not_too_few():
    name = "sdpa_ragged_shared_offset"
    plan, inputs, out = plan_of(name), recorded(name, "inputs"), np.full((60, 2, 32), 7, np.float16)
    plan(inputs, {"o": out})
    assert (out[:54].ravel() == plan(inputs)["o"]).all()
    assert (out[54:] == 7).all()
    with pytest.raises(graphjson.GraphError, match="has 3456 elements at these offsets, but its array has 3392"):
        plan(inputs, {"o": out[:53]})


@pytest.mark.parametrize(
    "out", [np.zeros((2, 4, 16)), np.zeros((2, 16, 4), np.float32), np.broadcast_to(X, X.shape), []]
)
def test_an_unfit_output_is_refused(out):
    with pytest.raises(graphjson.GraphError, match="GJ708"):
        plan_of("pointwise_neg")({"x": X}, {"out": out})


def test_a_bound_call_sees_what_the_arrays_hold_now():
    x, alpha, out = X.copy(), np.array(2.0), np.zeros_like(X)
    call = plan_of("scalar_by_value").bind({"x": x, "alpha": alpha}, {"out": out})
    x += 1
    alpha[...] = 3
    call()
    assert (out == 3 * (X + 1)).all()


def test_binding_needs_every_output():
    with pytest.raises(graphjson.GraphError, match="has no array"):
        plan_of("pointwise_neg").bind({"x": X}, {})


def test_a_closed_plan_refuses_calls():
    with plan_of("pointwise_neg") as plan:
        call = plan.bind({"x": X}, {"out": np.zeros_like(X)})
    plan.close()
    for attempt in (call, lambda: plan({"x": X})):
        with pytest.raises(ValueError, match="closed"):
            attempt()


@pytest.mark.parametrize(("inputs", "code"), [({}, "GJ606"), ({"x": X, "z": X}, "GJ602"), ({"x": X.T}, "GJ604")])
def test_bad_inputs_are_errors(inputs, code):
    with pytest.raises(graphjson.GraphError) as error:
        plan_of("pointwise_neg")(inputs)
    assert [found.code for found in error.value.diagnostics] == [code]


def test_suspect_values_are_warned_of():
    name = "sdpa_padding"
    plan = plan_of(name)
    uid = str(graphjson.load(path_of(name)).nodes[0]["SEQ_LEN_KV"].uid)
    with pytest.warns(RuntimeWarning, match="GJ618"):
        plan(recorded(name, "inputs") | {uid: [40, 0, 48]})


def test_what_the_backend_cannot_run_is_refused_when_it_is_compiled():
    with pytest.raises(graphjson.GraphError) as error:
        plan_of("special/custom_reduction")
    assert [found.code for found in error.value.diagnostics] == ["GJ630"]


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="auto, cudnn or reference"):
        compile(graphjson.Graph(), backend="gpu")
    with pytest.raises(TypeError, match=r"graphjson\.load"):
        compile("graph.json")


@without_gpu
def test_auto_takes_the_reference_and_cudnn_never_falls_back():
    graph = graphjson.load(path_of("pointwise_neg"))
    assert compile(graph).backend == "reference"
    with pytest.raises(RuntimeError, match="cuDNN cannot run here"):
        compile(graph, backend="cudnn")


def test_the_reference_imports_nothing_that_half_attention_does_not_need():
    script = f"""
import sys
from graphjson import Plan
from graphjson._cli.main import main
assert main(["run", {str(path_of("sdpa"))!r}, "--backend", "reference"]) == 0
assert not {{"cuda", "cudnn", "graphjson._backends.cudnn", "ml_dtypes"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("kind", [graphjson.Plan, graphjson.GpuArray])
def test_public_classes_name_the_public_module(kind):
    assert repr(kind) == f"<class 'graphjson.{kind.__name__}'>"
