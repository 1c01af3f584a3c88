"""The compiler takes no engine that is known to be wrong, and what it takes instead computes the same."""

import functools
import json

import numpy as np
import pytest

import graphjson
from graphjson import _reference as reference
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.engine_choice import ban_on
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.pinning import candidates
from graphjson._backends.cudnn.compiler.pipeline import compile_program
from graphjson._backends.cudnn.compiler.program import CudnnStep
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._backends.cudnn.launch.autotune import tune
from graphjson._backends.cudnn.storage.plan_file import PlanFile, encode
from graphjson._backends.cudnn.storage.programs import from_plan_file
from graphjson._compare import check_outputs
from graphjson._inputs.random_inputs import random_inputs
from graphjson._serde.writer import serialize
from tests.backends.cudnn.support import HostProgram, cudnn_is_before, h100, kinds
from tests.backends.cudnn.test_storage import edited
from tests.support import FIXTURES, cli, resolved
from tests.verify.attention_graphs import KEY_SIDE, PACKED, QUERY_SIDE, attention

pytestmark = pytest.mark.cudnn
target = functools.cache(load_target)

DECODE = {"queries": 1, "kv_heads": 2, "keys": 272, "widths": (128, 128)}
CAUSAL = {"diagonal_alignment": "BOTTOM_RIGHT", "right_bound": 0}
SINK = DECODE | {"extra": "SINK_TOKEN", "widths": (64, 64)}
PAGED_RAGGED = DECODE | {"paged": True, "ragged": QUERY_SIDE, "implementation": "UNIFIED"}

#: Each meets a bug or a limit on some cuDNN that PyTorch pins, or on the newest.
AT_RISK = {
    "paged ragged decode": ("b200", PAGED_RAGGED),
    "paged decode in groups of 32": ("b200", DECODE | {"paged": True, "heads": 32, "kv_heads": 1}),
    "dense queries over ragged keys": ("b300", DECODE | {"ragged": KEY_SIDE}),
    "FLOAT bias": ("b200", {"extra": "Bias", "changes": {"Bias": {"data_type": "FLOAT"}}, "widths": (128, 128)}),
    "wide V": ("b200", {"widths": (128, 256)}),
    "plain decode": ("b200", DECODE | {"extra": "Stats"}),
    "decode in a window": ("b200", DECODE | CAUSAL | {"left_bound": 16, "extra": "Stats"}),
    "causal decode": ("h100", DECODE | CAUSAL),
    "decode of the first key": ("h100", DECODE | {"right_bound": 0}),
    "ragged Stats": ("h100", DECODE | {"ragged": f"{PACKED} Stats", "extra": "Stats"}),
    "FP8 decode": ("b200", DECODE | {"kind": "fp8", "result": "BFLOAT16", "extra": "Amax_O"}),
    "FP8 paged decode": ("b200", DECODE | {"kind": "fp8", "result": "BFLOAT16", "paged": True}),
    "FP8 prefill": ("b200", {"kind": "fp8", "result": "HALF", "batch": 1, "keys": 4096, "widths": (128, 128)}),
    "sink": ("h100", SINK),
    "sink over pages in a window": ("b200", SINK | CAUSAL | {"paged": True, "left_bound": 128}),
    "sink with Stats": ("a100", SINK | {"extra": "SINK_TOKEN Stats"}),
    "sink with ragged queries": ("rtx5090", SINK | {"paged": True, "ragged": QUERY_SIDE}),
    "token-major Stats": ("a100", {"kind": "backward", "changes": {"Stats": {"stride": (512, 1, 4, 1)}}}),
    "keys that are not contiguous": ("h100", {"changes": {"K": {"stride": (65536, 16384, 128, 2)}}}),
}


def plans(program):
    return [step for step in program.steps if isinstance(step, CudnnStep)]


def banned(program, gpu):
    return [str(ban) for step in plans(program) if (ban := ban_on(step.plan.engine, step.graph.nodes, gpu.stack))]


def assert_computes_rightly(compiled, graph, given=None):
    inputs = random_inputs(graph, given or {}, 3)
    assert [str(found) for found in check_outputs(graph, inputs, compiled.run(inputs)) if not found.matches] == []


@pytest.mark.parametrize("name", AT_RISK)
def test_a_graph_at_risk_gets_sound_engines_and_keeps_its_meaning(name):
    gpu, graph = target(AT_RISK[name][0]), attention(**AT_RISK[name][1])
    compiled = HostProgram(graph, gpu)
    assert plans(compiled.program) and banned(compiled.program, gpu) == []
    assert_computes_rightly(compiled, graph)


def test_a_sink_is_taken_out_of_decoding_and_may_be_turned_off():

    graph = attention(**SINK, padded=True)
    compiled, node = HostProgram(graph), graph.nodes[0]
    assert kinds(compiled.program) == "ck" and plans(compiled.program)[0].graph.nodes[0]["Q"].dim[2] == 1
    sinks = np.array([-np.inf, 0, 3, 50], np.float32).reshape(1, 4, 1, 1)
    given = {node["SINK_TOKEN"]: sinks, node["SEQ_LEN_KV"]: np.array([0, 9], np.int32).reshape(2, 1, 1, 1)}
    inputs = random_inputs(graph, given, 0)
    got, expected = compiled.run(inputs)[node["O"]], reference.execute(graph, inputs)[node["O"]]
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-4)


@pytest.fixture(scope="module")
def at_risk():
    """A graph and a GPU for which this cuDNN's first choice is banned, and a later one is not."""
    if cudnn_is_before(25):
        return attention(padded=True), h100()
    return attention(**AT_RISK["dense queries over ragged keys"][1]), target("b200")


def test_the_next_engine_is_taken_and_the_reason_is_given(at_risk):
    graph, gpu = at_risk
    first = candidates(graph, gpu)[0]
    program = compile_program(identify(graph), gpu)
    assert (kinds(program), program.why_split, banned(program, gpu)) == ("c", "", [])
    assert [
        change.startswith(f"passed over the engine {first}, because cuDNN on SM") for change in program.changes
    ] == [True]


@pytest.mark.parametrize("flag", ["--no-split", "--engine"])
def test_cudnn_can_still_be_had_as_it_is_and_the_bug_is_named(at_risk, flag, tmp_path):
    graph, gpu = at_risk
    first, name = candidates(graph, gpu)[0], "h100" if gpu is h100() else "b200"
    (tmp_path / "doc.json").write_text(json.dumps(serialize(graph)))
    flags = [flag, first] if flag == "--engine" else [flag]
    status, out, _ = cli("compile", tmp_path / "doc.json", "--target", name, *flags, "-o", tmp_path / "a.plan")
    assert (
        status == 0 and f"cuDNN engine {first}" in out and f"known bug: {ban_on(first, graph.nodes, gpu.stack)}" in out
    )

    file = PlanFile.parse("a.plan", (tmp_path / "a.plan").read_bytes(), identify(graph))
    assert plans(program := from_plan_file(file, identify(graph), gpu, None))[0].plan.engine == first
    assert program.known_bugs()


def test_tuning_never_runs_a_banned_engine(at_risk):
    graph, gpu = at_risk
    timed, lines = [], []

    class Trials:
        def seconds(self, program):
            timed.append(program)
            return 1.0

    tune(compile_program(identify(graph), gpu), gpu, Trials(), lines.append)
    assert len(timed) > 1 and [ban for program in timed for ban in banned(program, gpu)] == []
    assert "candidate 1 of" in lines[1] and "is passed over, because cuDNN" in lines[1]


@pytest.mark.parametrize("holds_subgraph", [True, False])
def test_a_plan_file_with_an_engine_that_was_banned_later_is_compiled_again(at_risk, holds_subgraph):
    graph, gpu = at_risk
    identity = identify(graph)
    data = encode(compile_program(identity, gpu, may_split=False), identity, gpu)
    (step,) = PlanFile.read("old", data).content["steps"]
    step = {key: value for key, value in step.items() if holds_subgraph or key != "graph"} | {"why": "whole"}
    program = from_plan_file(PlanFile.parse("old", edited(data, steps=[step]), identity), identity, gpu, None)
    assert banned(program, gpu) == [] and f"old holds the engine {step['engine']}" in program.changes[0]


def test_a_plan_file_of_the_last_release_is_protected_too():
    if versions()["cuDNN"] != "9.19.0":
        pytest.skip("the file is for cuDNN 9.19.0")
    identity = identify(resolved("sdpa_padding"))
    file = PlanFile.parse("old", (FIXTURES / "plans/sdpa_padding.graphjson-plan").read_bytes(), identity)
    program = from_plan_file(file, identity, h100(), None)
    assert banned(program, h100()) == [] and "leaves its O and Stats unwritten" in program.changes[0]


def test_a_graph_with_no_sound_engine_is_refused_by_name():
    changes = {"dO": {"stride": (65536, 64, 512, 1)}}
    with pytest.raises(RunError, match=r"(?s)GJ704.*with engine 7 when a ragged dO has other strides.*--no-split"):
        compile_program(identify(attention("backward", ragged=PACKED, changes=changes)), target("a100"))


def test_a_build_that_is_known_to_crash_never_reaches_cudnn(tmp_path):
    if not cudnn_is_before(29):
        pytest.skip("this cuDNN has the fix")
    graph = attention("mxfp8", queries=1, widths=(128, 128))
    (path := tmp_path / "doc.json").write_text(json.dumps(serialize(graph)))
    for flags in ([], ["--no-split"], ["--engine", "eng3"]):
        status, _, err = cli("compile", path, "--target", "b200", *flags, "-o", tmp_path / "a.plan")
        assert status == 1 and "crashes the process while it builds the plan" in err.partition("error[")[2]
    with pytest.raises(RunError, match="GJ702"):
        candidates(graph, target("b200"))


def test_support_names_a_python_engine_that_would_take_what_cudnn_refuses(tmp_path):
    graph = attention("backward", widths=(256, 256), data_type="BFLOAT16", right_bound=0)
    (path := tmp_path / "doc.json").write_text(json.dumps(serialize(graph)))
    t4, a100, hopper = graphjson.support(path, targets=["t4", "a100", "h100"])
    assert [(each.verdict, each.python_engine) for each in (t4, hopper)] == [("refused", None), ("builds", None)]
    assert a100.verdict == "refused" and a100.python_engine.startswith("sdpa_bwd_sm80")
    assert a100.python_engine in a100.reason


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, (_, options) in AT_RISK.items() if "fp8" not in options.values()])
def test_a_graph_at_risk_runs_rightly(name, tmp_path):
    (path := tmp_path / "doc.json").write_text(json.dumps(serialize(attention(**AT_RISK[name][1]))))
    graphjson.check(graphjson.load(path), split=True).assert_matches()
