"""Attention with dropout is judged whether or not the mask is among the outputs."""

from functools import cache

import numpy as np
import pytest

import graphjson
from graphjson._arrays.tensor_files import read_tensors
from tests.compare import workloads
from tests.compare.workloads import changed, reference
from tests.support import FIXTURES, path_of

DIM = (2, 4, 256, 32)
BOTH_WAYS = pytest.mark.parametrize("backward", [False, True])


@cache
def prepared(backward, rate=0.1, seed=0):
    graph = workloads.attention(DIM, backward=backward, rate=rate, use_causal_mask=True)
    inputs = graphjson.random_inputs(graph, seed=seed)
    return graph, inputs, reference(graph, inputs)


def kernel(inputs, keep, factor):
    """Forward and backward attention in FLOAT with a mask of the test's choice, as a dump."""
    q, k, v, do = (inputs[name].astype(np.float32) for name in ("q", "k", "v", "do"))
    scale = q.shape[-1] ** -0.5
    p = np.exp(q @ k.mT * scale)
    p /= p.sum(-1, keepdims=True)
    o = (p * keep * factor) @ v
    ds = p * (do @ v.mT * keep * factor - (do * o).sum(-1, keepdims=True)) * scale
    results = {"o": o, "dq": ds @ k, "dk": ds.mT @ q, "dv": (p * keep * factor).mT @ do}
    return inputs | {name: array.astype(inputs["q"].dtype) for name, array in results.items()}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"ragged": True, "use_causal_mask": True}, {"padded": True, "kv_heads": 2}, {"scale": 8}, {"rate": 0.5}],
    ids=str,
)
def test_any_mask_matches(backward, options):
    graph = workloads.attention((2, 4, 160, 32), backward=backward, **{"rate": 0.1} | options)
    inputs = graphjson.random_inputs(graph)

    graphjson.compare(graph, reference(graph, inputs), inputs=inputs).assert_matches()


@BOTH_WAYS
def test_a_sample_answers_for_heads(backward):
    graph = workloads.attention((2, 4, 512, 64), backward=backward, rate=0.25, right_bound=0, left_bound=128)
    inputs = graphjson.random_inputs(graph)
    outputs = reference(graph, inputs)
    graphjson.compare(graph, outputs, inputs=inputs, sample=True).assert_matches()
    for array in outputs.values():
        array[1, 2] = 0

    for found in graphjson.compare(graph, outputs, inputs=inputs, sample=True).outputs.values():
        assert not found.matches and {box[:2] for box in found.regions} <= {((1, 2), (2, 3))}


def test_what_an_h100_computed_matches_without_its_mask():
    inputs, outputs = (
        read_tensors(FIXTURES / f"graphs/sdpa_dropout_philox.{n}.safetensors") for n in ("inputs", "outputs")
    )
    mask = outputs.pop("8")

    assert (mask[:, :, 2] == mask[:, :, 4]).all() and (mask[:, :, 2] == mask[:, :, 6]).all()  # it repeats its draws
    graphjson.compare(
        graphjson.load(path_of("sdpa_dropout_philox")), outputs, inputs=inputs, only=["o"]
    ).assert_matches()


@pytest.mark.parametrize("seed", range(3))
def test_draws_that_four_rows_share_raise_no_alarm_where_they_count_most(seed):
    """Uniform attention and a common mean in dO make the four rows' noise the same."""
    graph = workloads.attention(DIM, backward=True, rate=0.1)
    inputs = graphjson.random_inputs(graph, seed=seed)
    inputs |= {"q": changed(inputs["q"], lambda q: q / 8), "do": changed(inputs["do"], lambda do: do + 3)}
    keep = np.random.default_rng(seed).random((2, 4, 64, 256)).repeat(4, 2) >= 0.1
    del inputs["stats"]

    assert graphjson.compare(graph, kernel(inputs, keep, 1 / 0.9)).status != "mismatch"


@BOTH_WAYS
@pytest.mark.parametrize("fault", ["NaN", "zero", "stale"])
def test_a_wrong_tile_is_found_where_it_is(backward, fault):
    graph, inputs, outputs = prepared(backward)
    wrong = {name: array.copy() for name, array in outputs.items()}
    for name, stale in prepared(backward, seed=1)[2].items():
        wrong[name][1, 2, 128:192] = {"NaN": np.nan, "zero": 0, "stale": stale[1, 2, 128:192]}[fault]

    for found in graphjson.compare(graph, wrong, inputs=inputs).outputs.values():
        assert {box[:2] for box in found.regions} == {((1, 2), (2, 3))}
        assert all(128 <= start < stop <= 256 for _, _, (start, stop), _ in found.regions)


@pytest.mark.parametrize(
    ("rate", "factor", "words"),
    [
        (0.1, 1, "not multiplied by 1/(1-p) = 1.111"),
        (0, 1, "it would match with no dropout"),
        (0.3, 1 / 0.7, "a dropout probability of 0.29, not 0.1, would fit"),
        (2 / 16, 16 / 14, "2/16 would fit: some of cuDNN's kernels round 0.1 to sixteenths"),
        (1 / 16, 1 / 0.9, "1/16 would fit"),
    ],
)
def test_a_wrong_rate_or_factor_is_named(rate, factor, words):
    dim = (4, 8, 256, 32) if "/16" in words else (1, 8, 256, 32)
    forward, backward = (workloads.attention(dim, "HALF", backward=each, rate=0.1) for each in (False, True))
    inputs = graphjson.random_inputs(backward)
    dump = kernel(inputs, np.random.default_rng(0).random((*dim[:3], 256), np.float32) >= rate, factor)

    result = graphjson.compare(forward, dump)

    assert not result and words in str(result)
    assert "/16" in words or not graphjson.compare(backward, dump, trust_inputs=True, only=["dq"])


def test_the_gradients_of_a_bias_and_a_sink():
    graph = graphjson.Graph(io_data_type="HALF")
    operands = [graph.tensor([2, 2, 64, 32], name) for name in ("q", "k", "v", "o", "do")]
    more = {name: graph.tensor([1, 1, 1, 1], name, data_type="INT64") for name in ("seed", "offset")}
    more |= {"bias": graph.tensor([1, 2, 64, 64], "bias"), "dbias": graph.tensor([1, 2, 64, 64], "dbias")}
    more |= {name: graph.tensor([1, 2, 1, 1], name, data_type="FLOAT") for name in ("sink_token", "dsink_token")}
    stats = graph.tensor([2, 2, 64, 1], "stats", data_type="FLOAT")
    results = graph.sdpa_backward(*operands, stats, attn_scale=0.2, dropout_probability=0.1, **more)
    for result, name in zip(results, ("dq", "dk", "dv"), strict=False):
        graph.output(result, name)
    inputs = graphjson.random_inputs(graph)
    outputs = reference(graph, inputs)

    graphjson.compare(graph, outputs, inputs=inputs).assert_matches()
    for name in ("dbias", "dsink_token"):
        assert graphjson.compare(graph, outputs | {name: 0 * outputs[name]}, inputs=inputs).outputs[name].regions


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (lambda draws: 0 * draws, "0.0% of"),
        (lambda draws: draws + np.nan, "holds NaN"),
        (lambda draws: draws >= 0.5, "where 75.0% are expected"),
    ],
)
def test_a_given_mask_is_checked(mask, words):
    graph = graphjson.load(path_of("sdpa_dropout_philox"))
    inputs = graphjson.random_inputs(graph)
    got = reference(graph, inputs) | {"rng_dump": mask(np.random.default_rng(0).random((2, 2, 32, 32)))}

    result = graphjson.compare(graph, got, inputs=inputs)

    assert result.outputs["rng_dump"].status == "mismatch" and words in str(result)
    assert result.outputs["stats"].matches and not graphjson.compare(graph, got, inputs=inputs, only=["o"])


@pytest.mark.parametrize("distribution", ["BERNOULLI", "UNIFORM", "NORMAL"])
def test_the_draws_of_an_rng_node_are_checked(distribution):
    graph = graphjson.Graph(io_data_type="HALF")
    graph.output(graph.rng(dim=[1, 1, 64, 64], distribution=distribution, seed=1, bernoulli_probability=0.3), "y")
    y = reference(graph, {})["y"]

    assert graphjson.compare(graph, {"y": y})
    assert graphjson.compare(graph, {"y": 0 * y}).status == "mismatch"


def test_an_output_that_cannot_be_judged_is_no_pass_and_is_scanned_for_nan():
    graph = graphjson.Graph(io_data_type="HALF")
    graph.output(graph.tensor([1, 1, 8, 8], "x") * graph.rng(dim=[1, 1, 8, 8], distribution="UNIFORM", seed=1), "y")
    x = np.ones((8, 8), np.float16)

    assert graphjson.compare(graph, {"x": x, "y": x}).status == "not compared"
    assert graphjson.compare(graph, {"x": x, "y": x * np.nan}).status == "mismatch"


@pytest.mark.parametrize("sample", [False, True])
def test_nan_from_an_input_is_no_mismatch(sample):
    graph, inputs, _ = prepared(False)
    inputs = inputs | {"v": inputs["v"].copy()}
    inputs["v"][0, 0, 200] = np.nan

    assert not graphjson.compare(graph, reference(graph, inputs), inputs=inputs, sample=sample).outputs["o"].regions
