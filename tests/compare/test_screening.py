"""Screening rows in float32 gives the verdict that float64 alone gives."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.binding import bind
from graphjson._compare import screening
from graphjson._verify import resolve
from tests.compare import workloads

DIM = (2, 2, 96, 32)
SIGNS = np.where(np.arange(96) % 2, -1, 1)[:, None]
LENGTHS = {"lengths": np.int32([70, 0]), "key_lengths": np.int32([41, 9])}
#: The options of the graph, and changes to its inputs.
CASES = {
    "plain": ({}, {}),
    "causal, grouped": ({"use_causal_mask": True, "kv_heads": 1}, {}),
    "padded": ({"padded": True}, {}),
    "ragged": ({"ragged": True}, {}),
    "large scores": ({"scale": 12}, {}),
    "scores overflow": ({"scale": 1e4}, {}),
    "scores underflow": ({}, {"q": lambda q: q + 4, "k": lambda k: k - 4}),
    "scores cancel": (
        {},
        {"q": lambda q: q + 300 * (np.arange(32) < 2), "k": lambda k: k + 300 * np.eye(32)[0] - 300 * np.eye(32)[1]},
    ),
    "values cancel": ({"scale": 1e-9}, {"v": lambda v: np.where(np.arange(96)[:, None] < 2, 1e9 * SIGNS, v)}),
    "tiny values": ({}, {"v": lambda v: v * 1e-38}),
    "huge values": ({}, {"v": lambda v: v * 3e37}),
    "NaN": ({"use_causal_mask": True}, {"v": lambda v: np.where(np.arange(96)[:, None] == 90, np.nan, v)}),
}


def in_one_row(function):
    return lambda o: np.where(np.arange(o.size).reshape(o.shape) // 32 == 7, function(o), o)


FAULTS = [
    lambda o: o,
    lambda o: o * 1.0085,  # around the tolerance
    lambda o: o * 1.04,
    np.zeros_like,
    in_one_row(np.zeros_like),
    in_one_row(lambda o: o * 1.02),
    in_one_row(lambda o: o * np.nan),
]


def report(graph, got, inputs, monkeypatch, fewest):
    monkeypatch.setattr(screening, "_FEWEST_SCORES", fewest)
    found = graphjson.compare(graph, {"o": got}, inputs=inputs).outputs["o"]
    return found.status, found.regions, found.error, str(found)


def noisy(graph, inputs):
    exact = workloads.reference(graph, inputs)["o"]
    return workloads.changed(exact, lambda o: o * np.random.default_rng(0).normal(1, 2e-3, o.shape))


@pytest.mark.parametrize("case", CASES)
def test_the_report_is_the_same(case, monkeypatch):
    options, changes = CASES[case]
    graph = workloads.attention(DIM, **options)
    inputs = graphjson.random_inputs(graph, LENGTHS if case in ("padded", "ragged") else {})
    inputs |= {name: workloads.changed(inputs[name], change) for name, change in changes.items()}
    sound = noisy(graph, inputs)

    for got in (workloads.reference(graph, inputs)["o"], *(workloads.changed(sound, fault) for fault in FAULTS)):
        assert report(graph, got, inputs, monkeypatch, 0) == report(graph, got, inputs, monkeypatch, np.inf)


def test_few_rows_of_a_sound_result_need_float64(monkeypatch):
    graph, masks, evaluate_rows = workloads.attention(DIM), [], screening.evaluate_rows
    inputs = graphjson.random_inputs(graph)
    monkeypatch.setattr(
        screening, "evaluate_rows", lambda *given: masks.extend(given[2].values()) or evaluate_rows(*given)
    )

    assert report(graph, noisy(graph, inputs), inputs, monkeypatch, 0)[0] == "matches"
    assert 0 < masks[0].mean() < 0.05


PRODUCTS = {
    "matmul": lambda data_type: workloads.matmul(40, 96, 130, data_type),
    "convolution": lambda data_type: workloads.convolution([3, 8, 12, 32], 4, data_type, groups=2),
    "image gradient": lambda data_type: workloads.convolution([3, 4, 12, 32], 8, data_type, kind="dgrad", stride=2),
}


def cancelling(first, second):
    """Two terms of the first rows are so large that float32 loses the small ones between them."""
    axis = 2 if first.ndim == 3 else 1
    lines, weights = np.moveaxis(first, axis, 0), np.moveaxis(second, 0 if len(second) == first.shape[1] else 1, 0)
    lines[0, 0, :5], lines[3, 0, :5], weights[3] = 3e7, -3e7, weights[0]


OPERANDS = {
    "plain": lambda first, second: None,
    "cancelling": cancelling,
    "whole": lambda first, second: [np.rint(each * 3, out=each) for each in (first, second)],
    "tiny": lambda first, second: [np.multiply(each, 1e-20, out=each) for each in (first, second)],
    "huge": lambda first, second: np.multiply(first, 3e37, out=first),
    "NaN": lambda first, second: first.put(5, np.nan),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("data_type", "case"), [("HALF", "plain"), *(("BFLOAT16", case) for case in OPERANDS)])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_the_verdict_on_a_product_is_the_same(kind, data_type, case, monkeypatch):
    graph = PRODUCTS[kind](data_type)
    drawn = graphjson.random_inputs(graph)
    inputs = {name: array.astype(float) for name, array in drawn.items()}
    OPERANDS[case](*inputs.values())
    inputs = {name: array.astype(drawn[name].dtype) for name, array in inputs.items()}
    ((name, exact),) = workloads.reference(graph, inputs).items()
    resolved, noise = resolve(graph), np.random.default_rng(0).normal(1, 1e-5, exact.shape)
    wanted = dict.fromkeys(resolved.outputs)
    (single,) = screening.evaluate_rows(resolved, bind(resolved, inputs), wanted, dtype=np.float32).values.values()

    def verdict(got, fewest):
        monkeypatch.setattr(screening, "_FEWEST_OPERATIONS", fewest)
        return graphjson.compare(graph, {name: got}, inputs=inputs).outputs[name]

    for got in (single, exact.astype(float) * noise, *(workloads.changed(exact, fault) for fault in FAULTS)):
        screened, plain = verdict(got, 0), verdict(got, np.inf)
        assert (screened.status, screened.regions) == (plain.status, plain.regions)
        assert screened.error == pytest.approx(plain.error, abs=0 if got is not single else plain.tolerance / 4)


@pytest.mark.parametrize("kind", PRODUCTS)
def test_few_rows_of_a_sound_product_need_float64(kind, monkeypatch):
    graph, masks, evaluate_rows = PRODUCTS[kind]("BFLOAT16"), [], screening.evaluate_rows
    got = workloads.reference(graph, inputs := graphjson.random_inputs(graph))
    next(iter(got.values())).view(np.uint16).flat[0] += 1

    def watched(graph, known, wanted, dtype=None):
        masks.extend(() if dtype else wanted.values())
        return evaluate_rows(graph, known, wanted, dtype=dtype)

    monkeypatch.setattr(screening, "evaluate_rows", watched)
    monkeypatch.setattr(screening, "_FEWEST_OPERATIONS", 0)

    assert graphjson.compare(graph, got, inputs=inputs)
    assert 0 < sum(mask.mean() for mask in masks) < 0.2


@pytest.mark.parametrize(
    ("data_type", "terms", "value", "wrong"),
    [("BFLOAT16", [1, 2**-8, 2**-24, 2**-24], 1 - 2**-7, 128), ("HALF", [65504, 16, -(2**-14), 0], np.inf, 1)],
)
def test_a_sum_that_float32_rounds_the_other_way_hides_no_error(data_type, terms, value, wrong, monkeypatch):
    monkeypatch.setattr(screening, "_FEWEST_OPERATIONS", 0)
    a, b = np.tile(terms, (40, 1)), np.tile(np.where(np.arange(128) < wrong, 1, 0.75), (4, 1))
    got = np.where(np.arange(128) < wrong, value, a @ b)

    result = graphjson.compare(workloads.matmul(40, 4, 128, data_type), {"c": got}, inputs={"a": a, "b": b})

    assert result.outputs["c"].regions == (((0, 1), (0, 40), (0, wrong)),)
