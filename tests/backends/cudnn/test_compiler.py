"""Programs compile for the H100, and at their own addresses compute what the reference does."""

import json

import pytest

import graphjson
from graphjson._arrays.errors import RunError
from graphjson._backends.cudnn.compiler.describe import describe
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.pipeline import Compilation, compile_program
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._compare import check_outputs, compare_outputs
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir.scalars import Float32
from graphjson._ops.matmul import Matmul
from graphjson._verify import resolve
from tests.backends.codegen.graphs import Sketch, one_node, real, tensor
from tests.backends.codegen.launching import HostLibrary
from tests.backends.codegen.random_graphs import random_graph
from tests.backends.cudnn.graphs import (
    SPLIT_GRAPHS,
    half,
    layers,
    paged_attention_on_scaled_queries,
    product,
    with_epilogue,
)
from tests.backends.cudnn.support import (
    BEYOND_H100,
    NEEDS_SPLITTING,
    RUNS_WHOLE,
    WRONG_WHOLE,
    HostProgram,
    compiled,
    cudnn_is_before,
    h100,
    kinds,
    recorded_inputs,
    recorded_outputs,
)
from tests.support import document, fixture_id, fixtures, on_port, resolved

pytestmark = pytest.mark.cudnn


def assert_matches_reference(host, library=None):
    graph = host.identity.graph
    inputs = random_inputs(graph, {}, seed=1)
    assert [str(found) for found in check_outputs(graph, inputs, host.run(inputs, library)) if not found.matches] == []


def assert_all_match_reference(graphs):
    hosts = [HostProgram(graph) for graph in graphs]
    library = HostLibrary([kernel for host in hosts for kernel in host.kernels])
    for host in hosts:
        assert_matches_reference(host, library)
    return [kinds(host.program) for host in hosts]


@pytest.mark.parametrize("name", [name for name in RUNS_WHOLE if name not in WRONG_WHOLE])
def test_what_the_h100_ran_correctly_stays_one_plan(name):
    program = compiled(resolved(name))
    assert (kinds(program), program.why_split, program.tensors_size) == ("c", "", 0)


def test_what_cudnn_refuses_or_gets_wrong_in_the_corpus_compiles_and_is_right():
    shapes = dict(zip(NEEDS_SPLITTING, assert_all_match_reference(map(resolved, NEEDS_SPLITTING)), strict=True))
    expected = {"feed_forward_block": "ccc", "slice_matmul": "c", "rope_sdpa": "kc", "pointwise_broadcast": "k"}
    assert {name: shapes[name] for name in expected} == expected


def test_every_case_of_the_sweep_compiles_and_is_right():
    names = [fixture_id(path) for path in fixtures("sweep")]
    shapes = dict(zip(names, assert_all_match_reference(map(resolved, names)), strict=True))
    assert (shapes["sweep/mul_r3_011"], shapes["sweep/mul_r3_001"], shapes["sweep/copy_step_two"]) == ("c", "k", "k")


@pytest.mark.parametrize("name", SPLIT_GRAPHS)
def test_split_graphs_have_the_expected_steps_and_are_right(name):
    steps, make = SPLIT_GRAPHS[name]
    host = HostProgram(make())
    assert kinds(host.program) == steps
    assert_matches_reference(host)


def test_random_graphs_compile_and_are_right():
    shapes = assert_all_match_reference(random_graph(seed) for seed in range(40))
    assert any("kck" in shape for shape in shapes)


@pytest.mark.parametrize("name", ["sdpa_ragged_multiplier", "sdpa_ragged_cumulative_lengths"])
def test_offsets_and_lengths_are_converted_for_a_cudnn_that_needs_it(name):
    graph = resolved(name)
    host, inputs = HostProgram(graph), recorded_inputs(graph, name)
    assert kinds(host.program) == ("kc" if cudnn_is_before(24) else "c")
    assert all(
        found.matches for found in compare_outputs(graph, inputs, host.run(inputs), recorded_outputs(graph, name))
    )


def test_what_has_no_effect_is_left_out_where_the_frontend_cannot_set_it():
    norm, attention = resolved("layernorm_backward"), resolved("sdpa")
    norm.nodes[0].inputs["EPSILON"] = tensor((1, 1, 1, 1), is_pass_by_value=True, uid=99)
    attention.nodes[0].op = attention.nodes[0].op.model_copy(update={"dropout_probability": Float32.of(0)})
    assert [kinds(compiled(resolve(graph))) for graph in (norm, attention)] == ["c", "c"]


def test_a_pool_of_pages_is_not_copied_to_suit_wider_queries():
    *_, attention = compiled(paged_attention_on_scaled_queries()).steps
    assert [attention.graph.nodes[0][port].data_type for port in "QKVO"] == ["HALF"] * 4


def test_a_padding_value_that_the_document_lost_is_not_guessed():
    operands = [half(2, 8, 8), half(2, 8, 8), tensor((2, 1, 1), "INT32")]
    with pytest.raises(RunError, match="padding_value"):
        compiled(one_node(Matmul(padding_value=None), operands, real("HALF")))


def test_the_workspace_does_not_grow_with_the_layers_and_like_layers_share_their_plans():
    few, many = compiled(layers(3)), compiled(layers(12))
    assert many.tensors_size == few.tensors_size
    assert len({step.plan for step in many.steps}) == 2


def test_support_queries_grow_no_faster_than_the_graph():
    def questions(count):
        sketch, x = Sketch(), half(2, 8, 8)
        for layer in range(count):
            # Each layer has another shape, and a broadcast that stops its epilogue.
            width = 8 * (layer + 2)
            x = sketch.add(Matmul(), [x, half(2, x.dim[2], width)])
            x = sketch.apply("ADD", sketch.apply("TANH_FWD", x), half(2, 1, 1), into=real("HALF", (2, 8, width)))
        compilation = Compilation(identify(sketch.graph()), h100())
        stages = compilation.stages()
        assert "decompose" in stages  # stops after the query about the whole graph
        before = compilation.query.count
        assert "partition" in stages
        return compilation.query.count - before

    assert questions(6) == 3 * questions(2)


def test_a_long_chain_of_pointwise_nodes_is_a_few_kernels():
    sketch, x = Sketch(), tensor((2, 4, 16))
    for index in range(300):
        x = sketch.apply("NEG", x, into=real() if index == 299 else None)
    assert kinds(compiled(sketch.graph())) == "kkk"


def test_no_split_hands_over_a_known_bug():
    program = compiled(resolved("pointwise_broadcast"), may_split=False)
    assert (kinds(program), program.steps[0].why) == ("c", "as written")


def test_no_split_reports_the_refusal_at_its_node():
    graph = resolved("feed_forward_block")
    with pytest.raises(RunError) as error:
        compiled(graph, may_split=False)
    assert [(found.rule.code, found.subject) for found in error.value.findings] == [("GJ701", graph.nodes[1])]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "cuDNN refuses it") for name in sorted(BEYOND_H100)),
        ("special/custom_reduction", "callback"),
        ("special/batchnorm_peer_stats", "other GPUs"),
        ("special/rng", "cannot build"),
    ],
)
def test_what_cannot_run_is_refused_with_its_node_and_the_reason(name, words):
    graph = resolved(name)
    with pytest.raises(RunError) as error:
        compiled(graph)
    (found,) = error.value.findings
    assert (found.rule.code, found.subject) == ("GJ704", graph.nodes[-1])
    assert words in found.message


def test_attention_with_a_batch_that_fails_at_launch_is_refused():
    doc = document("sdpa")
    for port in "QKVO":
        on_port(doc, port)["dim"][0] = 65536
    with pytest.raises(RunError, match="batch above 65535"):
        compiled(resolve(graphjson.loads(json.dumps(doc))))


def test_the_report_says_where_each_node_went_and_why():
    identity = identify(with_epilogue(half(2, 8, 8), half(2, 8, 8), half(2, 1, 1)))
    summary, first, second = describe(compile_program(identity, h100()), identity)
    assert summary.startswith("2 steps, 512 bytes of workspace; not one plan as written, because")
    assert first.startswith("  1. cuDNN engine eng")
    assert first.endswith("MATMUL (on its own)")
    assert second == (
        "  2. generated kernel: node 1 POINTWISE, node 2 POINTWISE "
        "(cuDNN's results are unchecked for a broadcast of [2, 1, 1] to [2, 8, 8])"
    )


@pytest.mark.parametrize(("batch", "note"), [((), "axis 0 added"), ((2, 3), "axes 0 and 1 folded into one")])
def test_changed_axes_are_reported(batch, note):
    (step,) = compiled(product(half(*batch, 8, 8), half(*batch, 8, 8))).steps
    assert step.why == f"on its own; {note}"


def test_the_h200_is_a_target_too():
    target = load_target("H200")
    assert target.name == "NVIDIA H200"
    assert kinds(compile_program(identify(resolved("sdpa_ragged_shared_offset")), target)) == "c"
