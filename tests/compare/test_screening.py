"""Screening rows in float32 gives the report that float64 alone gives."""

import numpy as np
import pytest

import graphjson
from graphjson._compare import screening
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
