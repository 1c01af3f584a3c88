"""Where FP8 attention rounds, against the H100's recordings and against exact attention."""

import numpy as np
import pytest

from graphjson._arrays.rounding import store
from graphjson._ops.attention import Sdpa, SdpaFp8
from graphjson._reference import execute
from tests.reference.graphs import hexed, normal, run, tensor
from tests.reference.test_recordings import recording
from tests.support import resolved

QUERIES, WIDTH = 16, 64
FACTORS = ("Descale_Q", "Descale_K", "Descale_V", "Descale_S", "Scale_S", "Scale_O")


def number(value):
    return np.full((1, 1, 1, 1), value, np.float32)


def error_against_exact(keys, more=None):
    """The relative error of O with every scale factor 1, on operands that FP8 holds exactly."""
    lengths, more, scale = {"Q": QUERIES, "K": keys, "V": keys}, more or {}, hexed(WIDTH**-0.5)
    data = {port: store(normal(1, 2, length, WIDTH, seed=ord(port)), "FP8_E4M3") for port, length in lengths.items()}
    narrow = {port: (tensor(array.shape, "FP8_E4M3"), array) for port, array in data.items()}
    wide = {port: array.astype(np.float32) for port, array in data.items()}
    factors = dict.fromkeys(FACTORS, number(1))
    got = run(SdpaFp8(attn_scale_value=scale), narrow | factors | more, data_type="FLOAT")["O"]
    exact = run(Sdpa(attn_scale_value=scale), wide | more, data_type="FLOAT")["O"]
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


def equal_fractions(name, ports):
    graph = resolved(name)
    (node,), (inputs, recorded) = graph.nodes, recording(graph, name)
    outputs = execute(graph, inputs)
    return [np.mean(outputs[node[port]] == recorded[node[port]]) for port in ports.split()]


def test_forward_equals_the_recording_in_every_element():
    assert equal_fractions("sdpa_fp8", "O") == [1]


def test_backward_equals_the_recording_in_nearly_every_element():
    of_queries, of_keys, of_values = equal_fractions("sdpa_fp8_backward", "dQ dK dV")
    assert of_queries > 0.97
    assert min(of_keys, of_values) > 0.99


@pytest.mark.parametrize("keys", [64, 1024, 4096])
def test_the_error_is_one_rounding_however_many_keys_there_are(keys):
    assert 0.015 < error_against_exact(keys) < 0.03


def test_the_error_is_one_rounding_with_dropout_and_a_sink():
    mask = (normal(1, 2, QUERIES, 2048) > -1).astype(np.float32)
    more = {"Dropout_mask": mask, "Dropout_scale": number(1.2), "SINK_TOKEN": np.ones((1, 2, 1, 1), np.float32)}
    assert 0.015 < error_against_exact(2048, more) < 0.03


def test_cudnn_applies_dropout_before_it_rounds_and_divides_afterwards():
    """No FP8 recording has dropout, so the order is taken from one in HALF."""
    graph = resolved("sdpa_dropout_mask")
    (node,), (inputs, recorded) = graph.nodes, recording(graph, "sdpa_dropout_mask")
    x = {port: inputs[held].astype(float) for port, held in node.inputs.items()}

    scores = x["Q"] @ x["K"].swapaxes(2, 3) * node.op.attn_scale_value
    weights = np.exp(scores - scores.max(3, keepdims=True))
    rounded = store(weights * x["Dropout_mask"] * x["Dropout_scale"], "HALF").astype(float)
    result = store(rounded @ x["V"] / weights.sum(3, keepdims=True), "HALF")

    assert np.mean(result == recorded[node["O"]]) > 0.999
