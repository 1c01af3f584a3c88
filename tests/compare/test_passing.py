"""A pass means that every output was judged, by a test that could have failed."""

import json
from itertools import pairwise

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import write_tensors
from tests.compare import workloads
from tests.compare.workloads import changed, reference
from tests.support import cli, fixture_id, fixtures, path_of

#: The reference refuses these, or no inputs can be drawn for them.
REFUSED = ("batchnorm_peer_stats", "custom_reduction", "scalars_of_every_type")


@pytest.fixture(scope="module")
def pair():
    graph = workloads.attention((1, 2, 32, 16), generate_stats=True)
    inputs = graphjson.random_inputs(graph)
    return graph, inputs, reference(graph, inputs)


def test_a_missing_output_fails_unless_the_others_are_chosen(pair):
    graph, inputs, outputs = pair
    got = {"out": outputs["o"], "stats": outputs["stats"]}

    result = graphjson.compare(graph, got, inputs=inputs)

    assert not result and not result.outputs["o"] and result.status == "not compared"
    with pytest.raises(AssertionError, match='o: NOT COMPARED: got lacks it; is it under "out"'):
        result.assert_matches()
    for only in ("stats", ["stats"], graph.outputs[1:]):
        chosen = graphjson.compare(graph, got, inputs=inputs, only=only)
        assert chosen and list(chosen.outputs) == ["stats"]


@pytest.mark.parametrize(("only", "code"), [(["stat"], "GJ602"), (["q"], "GJ602"), ([], "GJ607")])
def test_choosing_no_output_is_an_error(pair, only, code):
    graph, inputs, outputs = pair
    with pytest.raises(graphjson.GraphError, match=code):
        graphjson.compare(graph, outputs, inputs=inputs, only=only)


def test_the_command_fails_on_a_missing_output_and_on_a_file_with_itself(pair, tmp_path):
    graph, inputs, outputs = pair
    document, dump = tmp_path / "g.json", tmp_path / "dump.npz"
    graphjson.dump(graph, document)
    write_tensors(dump, inputs | {"o": outputs["o"]})
    (tmp_path / "link.npz").symlink_to(dump)

    partial = cli("compare", document, dump, "--format", "json")
    itself = cli("compare", document, dump, tmp_path / "link.npz", "--only", "o")

    verdicts = [(each["status"], each["matches"]) for each in json.loads(partial.out)]
    assert partial.status == 1 and verdicts == [("matches", True), ("not compared", None)]
    assert cli("compare", document, dump, "--only", "o").status == 0
    assert itself.status == 1 and "are the same data" in itself.out
    assert cli("validate", document, "--inputs", dump).status == 0


def test_one_array_on_both_sides_is_not_compared(pair):
    graph, _, outputs = pair
    result = graphjson.compare(graph, outputs, outputs | {"o": outputs["o"].copy()})

    assert [found.status for found in result.outputs.values()] == ["matches", "not compared"]


def test_no_finite_element_is_no_pass(pair):
    graph, inputs, outputs = pair
    nans = [{name: array * np.nan for name, array in outputs.items()} for _ in range(2)]
    empty = workloads.attention((2, 2, 8, 16), padded=True)
    lengths = graphjson.random_inputs(empty, {"lengths": [0, 0]})

    assert graphjson.compare(graph, *nans).status == "not compared"
    assert graphjson.compare(graph, nans[0], inputs=inputs | {"q": inputs["q"] * np.nan}).status == "not compared"
    assert "none of its elements is in use" in str(graphjson.compare(empty, reference(empty, lengths), inputs=lengths))


def softcap(size, cap=30, intermediate="FLOAT"):
    graph = graphjson.Graph(io_data_type="BFLOAT16", intermediate_data_type=intermediate)
    q, k, v = (graph.tensor([1, 64, 64], name) for name in "qkv")
    scores = q @ k * (size / 8)
    weights = graph.exp(graph.tanh(scores / cap) * cap if cap else scores)
    graph.output(weights / graph.reduction(weights, mode="ADD", dim=[1, 64, 1]) @ v, "o")
    return graph


def drawn(graph):
    stream = np.random.default_rng(0)
    return {tensor.name: stream.standard_normal(tensor.dim) for tensor in graph.inputs}


def test_a_float_intermediate_is_not_allowed_16_bit_rounding():
    graph = softcap(9)
    inputs = drawn(graph)
    zeroed = reference(graph, inputs)
    zeroed["o"][0, 5] = 0

    assert graphjson.compare(graph, zeroed, inputs=inputs).outputs["o"].regions == (((0, 1), (5, 6), (0, 64)),)
    uncapped = graphjson.compare(softcap(3), reference(softcap(3, cap=None), inputs), inputs=inputs).outputs["o"]
    assert uncapped.status == "mismatch" and uncapped.error > 0.05


def test_bounds_that_would_pass_a_zeroed_row_are_inconclusive_where_a_row_needs_them():
    graph = softcap(30, cap=60, intermediate="BFLOAT16")
    inputs = drawn(graph)
    outputs = reference(graph, inputs)
    assert graphjson.compare(graph, outputs, inputs=inputs)
    outputs["o"][0, 5] = 0

    found = graphjson.compare(graph, outputs, inputs=inputs).outputs["o"]

    assert (found.status, found.regions, found.error) == ("inconclusive", (), 1)
    assert "a zeroed row would pass in" in found.reason


def test_an_fp8_copy_does_not_widen_the_tolerance_of_its_source():
    graph = workloads.norm(32, 64)
    graph.output(graph.identity(graph.outputs[0]), "y8", data_type="FP8_E4M3")
    inputs = graphjson.random_inputs(graph)
    outputs = reference(graph, inputs)
    outputs["y"][8] = changed(outputs["y"][8], lambda y: 1.07 * y)

    y, y8 = graphjson.compare(graph, outputs, inputs=inputs).outputs.values()

    assert (y.status, y.tolerance, y8.tolerance) == ("mismatch", 1e-2, 8e-2)
    assert y.error == pytest.approx(0.07, abs=0.003)


@pytest.mark.parametrize("name", ["sdpa_fp8", "sdpa_fp8_backward", "sdpa_mxfp8", "sdpa_mxfp8_backward"])
def test_an_amax_is_that_of_its_tensor(name):
    graph = graphjson.load(path_of(name))
    inputs = graphjson.random_inputs(graph)
    outputs = reference(graph, inputs)
    amax = next(tensor for port, tensor in graph.nodes[0].outputs.items() if port in ("Amax_O", "Amax_dQ"))
    key = amax.name if amax.name in outputs else str(amax.uid)

    graphjson.compare(graph, outputs, inputs=inputs).assert_matches()
    assert graphjson.compare(graph, outputs | {key: outputs[key] * 1.2}, inputs=inputs).outputs[key].regions


@pytest.mark.parametrize("path", [path for path in fixtures("graphs") if path.stem not in REFUSED], ids=fixture_id)
def test_no_larger_error_passes_where_a_smaller_one_fails_and_no_garbage_passes(path):
    graph = graphjson.load(path)
    inputs = graphjson.random_inputs(graph)
    right, stale = reference(graph, inputs), reference(graph, graphjson.random_inputs(graph, seed=1))
    exact = {name: array.astype(float) for name, array in right.items() if name != "rng_dump"}

    def passing(change):
        result = graphjson.compare(graph, right | {name: change(name, x) for name, x in exact.items()}, inputs=inputs)
        return {name for name in exact if result.outputs[name].matches}

    def noisy(x, size):
        return x * (1 + size * np.random.default_rng(0).standard_normal(x.shape))

    assert passing(lambda _, x: x) == exact.keys()
    for change in (lambda x, size: x * (1 + size), lambda x, size: x * (1 - size), noisy):
        passes = [passing(lambda _, x: change(x, size)) for size in (0.01, 0.05, 0.1, 0.2, 0.5)]  # noqa: B023
        assert all(larger <= smaller for smaller, larger in pairwise(passes))
    assert not passing(lambda _, x: np.full(x.shape, np.nan))
    assert not {name for name in passing(lambda _, x: np.zeros(x.shape)) if exact[name].any()}
    # Another seed may give the same mask or count, and one number may land near another.
    alike = {name for name, x in exact.items() if x.size == 1 or np.array_equal(x, stale[name])}
    assert passing(lambda name, x: np.resize(stale[name].astype(float), x.shape)) <= alike


def sound_backward(inputs, result_type, round_ds):
    q, k, v, do = (inputs[name].astype(np.float32) for name in ("q", "k", "v", "do"))
    narrow, scale = inputs["q"].dtype, q.shape[-1] ** -0.5
    p = np.tril(np.exp(q @ k.mT * scale))
    p /= p.sum(-1, keepdims=True)
    ds = p * (do @ v.mT - (do * (p @ v).astype(result_type)).sum(-1, keepdims=True))
    ds = round_ds(ds, scale)
    return {name: x.astype(narrow) for name, x in {"dq": ds @ k, "dk": ds.mT @ q, "dv": p.mT @ do}.items()}


def test_two_sound_backward_kernels_agree():
    graph = workloads.attention((1, 2, 64, 64), backward=True, use_causal_mask=True)
    inputs = {name: array for name, array in graphjson.random_inputs(graph).items() if name not in ("o", "stats")}
    inputs["v"] = changed(inputs["v"], lambda v: v + 6)
    first, second = (sound_backward(inputs, each, np.multiply) for each in (inputs["q"].dtype, np.float32))

    graphjson.compare(graph, first, second, inputs=inputs).assert_matches()
    assert graphjson.compare(graph, first, second).status == "inconclusive"
    first["dq"][0, 1, 40] = 0
    assert graphjson.compare(graph, first, second).status == "mismatch"


@pytest.mark.parametrize("gradient", [1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("scales_first", [False, True])
def test_underflow_of_ds_in_half_is_no_mismatch_or_is_named(gradient, scales_first):
    graph = workloads.attention((1, 1, 512, 64), "HALF", backward=True, use_causal_mask=True)
    inputs = graphjson.random_inputs(graph)
    inputs |= {"do": changed(inputs["do"], lambda do: do * gradient), "k": changed(inputs["k"], lambda k: k + 3)}
    del inputs["o"], inputs["stats"]

    def round_ds(ds, scale):
        first, last = (scale, 1) if scales_first else (1, scale)
        return (ds * first).astype(np.float16).astype(np.float32) * last

    result = graphjson.compare(graph, sound_backward(inputs, np.float16, round_ds), inputs=inputs)

    assert result.status != "mismatch" or gradient < 1e-4
    assert result.matches or "underflows in HALF; raise the loss scale" in str(result)


@pytest.mark.gpu
def test_a_pass_on_a_rewritten_graph_does_not_clear_cudnn():
    rewritten = cli("run", path_of("pointwise_broadcast"), "--check", "--seed", "3")

    assert rewritten.status == 0 and "out: matches, though not from cuDNN on the graph as written" in rewritten.out
    assert "this does not clear cuDNN: " in rewritten.out and "--check --no-split --seed 3\n" in rewritten.out
    with pytest.warns(RuntimeWarning, match="does not clear cuDNN.*split=False") as caught:
        for choice in ({}, {"split": True}):
            assert graphjson.check(graphjson.load(path_of("pointwise_broadcast")), **choice).departures
    assert len(caught) == 1
    assert not graphjson.check(graphjson.load(path_of("sdpa")), split=False).departures


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_a_check_judges_dropout(backward):
    graph = workloads.attention((2, 2, 128, 64), backward=backward, rate=0.125)

    result = graphjson.check(graph, only=["dq" if backward else "o"])

    assert result and len(result.outputs) == 1 and "judged without the mask" in str(result)
