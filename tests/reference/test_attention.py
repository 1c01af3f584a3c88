"""Attention against a form that works out one score at a time, and against finite differences."""

import math
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Node, Tensor
from graphjson._ops.attention import Sdpa, SdpaBackward
from graphjson._reference import execute, tiles
from tests.reference.graphs import assert_gradient, graph_of, hexed, ints, normal, run, tensor, with_length
from tests.support import resolved

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 6, 4, 8, 8
SCALE = 0.25
SLOPES = [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


def floats(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float32)


def scalar(value, dtype=np.float32):
    return np.full((1, 1, 1, 1), value, dtype)


QKV = {
    "Q": floats(BATCH, HEADS, QUERIES, WIDTH),
    "K": floats(BATCH, 2, KEYS, WIDTH),
    "V": floats(BATCH, 3, KEYS, 2 * WIDTH),
}
LENGTHS = {"SEQ_LEN_Q": ints([3, 4]), "SEQ_LEN_KV": ints([7, 2])}
SEEDS = {"Seed": scalar(-5, np.int64), "Offset": scalar(1, np.int64)}
MASK = (floats(BATCH, HEADS, QUERIES, KEYS) > -0.5).astype(np.float32)
CASES = {
    "plain": ({}, {}),
    "alibi": ({"alibi_mask": True, "right_bound": 0}, {}),
    "band": ({"left_bound": 2, "right_bound": 1}, {}),
    "bottom right": ({"padding_mask": True, "right_bound": 0, "diagonal_alignment": "BOTTOM_RIGHT"}, LENGTHS),
    "bias": ({"padding_mask": True}, {"Bias": floats(1, HEADS, 1, KEYS), **LENGTHS}),
    "sink": ({"padding_mask": True}, {"SINK_TOKEN": floats(1, HEADS, 1, 1), **LENGTHS}),
    "mask": ({}, {"Dropout_mask": MASK, "Dropout_scale": scalar(2)}),
}


def forward(attributes, inputs, outputs="O Stats"):
    op = Sdpa(attn_scale_value=hexed(SCALE), generate_stats="Stats" in outputs, **attributes)
    return run(op, inputs, outputs, data_type="FLOAT")


def by_definition(attributes, x):
    x = {port: array if array.dtype.kind == "i" else array.astype(float) for port, array in x.items()}
    batch, heads, queries, _ = x["Q"].shape
    result, stats = np.zeros((batch, heads, queries, x["V"].shape[3])), np.full((batch, heads, queries, 1), -np.inf)
    for n, h, i in np.ndindex(batch, heads, queries):
        rows, keys = (x[port].flat[n] for port in LENGTHS) if "SEQ_LEN_Q" in x else (queries, x["K"].shape[2])
        diagonal = i + (keys - rows if "diagonal_alignment" in attributes else 0)
        weights = {}
        for j in range(keys if i < rows else 0):
            if -attributes.get("left_bound", math.inf) < j - diagonal <= attributes.get("right_bound", math.inf):
                score = x["Q"][n, h, i] @ x["K"][n, h * x["K"].shape[1] // heads, j] * SCALE
                score += x["Bias"][0, h, 0, j] if "Bias" in x else 0
                weights[j] = math.exp(score + (SLOPES[h] * (j - i) if "alibi_mask" in attributes else 0))
        total = sum(weights.values()) + (math.exp(x["SINK_TOKEN"].flat[h]) if "SINK_TOKEN" in x else 0)
        for j, weight in weights.items():
            kept = x["Dropout_mask"][n, h, i, j] * x["Dropout_scale"].item() if "Dropout_mask" in x else 1
            result[n, h, i] += kept * weight / total * x["V"][n, h * x["V"].shape[1] // heads, j]
            stats[n, h, i] = math.log(total)
    return result, stats


@pytest.fixture(params=[2**21, 16], ids=["whole heads", "tiles"])
def tiling(request, monkeypatch):
    monkeypatch.setattr(tiles, "_SCORES_AT_ONCE", request.param)


@pytest.mark.parametrize("case", CASES)
def test_forward_follows_the_definition(case, tiling):
    attributes, more = CASES[case]

    outputs = forward(attributes, QKV | more)

    result, stats = by_definition(attributes, QKV | more)
    np.testing.assert_allclose(outputs["O"], result, atol=1e-6)
    np.testing.assert_allclose(outputs["Stats"], stats, atol=1e-6)


@pytest.mark.parametrize("case", [*CASES, "dropout"])
def test_backward_is_the_gradient(case, tiling):
    attributes, more = CASES.get(case) or ({"dropout_probability": hexed(0.25)}, SEEDS)
    inputs, upstream = QKV | more, floats(BATCH, HEADS, QUERIES, 2 * WIDTH, seed=1)
    gradients = {"Q": "dQ", "K": "dK", "V": "dV", "Bias": "dBias", "SINK_TOKEN": "DSINK_TOKEN"}
    gradients = {port: gradient for port, gradient in gradients.items() if port in inputs}
    op = SdpaBackward(attn_scale_value=hexed(SCALE), **attributes)

    given = inputs | forward(attributes, inputs) | {"dO": upstream}
    outputs = run(op, given, " ".join(gradients.values()), data_type="FLOAT")

    for port, gradient in gradients.items():

        def loss(moved, port=port):
            return (forward(attributes, inputs | {port: moved.astype(np.float32)})["O"].astype(float) * upstream).sum()

        assert_gradient(loss, inputs[port], outputs[gradient], step=2e-3, tolerance=1e-3)


def test_dbias_without_bias_is_the_gradient_at_a_bias_of_zero():
    given = QKV | forward({}, QKV) | {"dO": floats(BATCH, HEADS, QUERIES, 2 * WIDTH, seed=1)}
    op, zeros = SdpaBackward(attn_scale_value=hexed(SCALE)), np.zeros((1, HEADS, QUERIES, KEYS), np.float32)

    def gradient(inputs):
        outputs = {"dQ": Tensor(), "dK": Tensor(), "dV": Tensor(), "dBias": tensor(zeros.shape, "FLOAT")}
        return run(op, inputs, outputs, data_type="FLOAT")["dBias"]

    np.testing.assert_array_equal(gradient(given), gradient(given | {"Bias": zeros}))


def test_stats_in_base_two_leave_max_and_sum_exp_alone():
    outputs = forward({"stats_use_log2": True}, QKV, "O Stats Max Sum_exp")

    np.testing.assert_allclose(outputs["Stats"], by_definition({}, QKV)[1] / math.log(2), atol=1e-6)
    np.testing.assert_allclose(outputs["Max"] + np.log(outputs["Sum_exp"]), outputs["Stats"] * math.log(2), atol=1e-5)


def test_rng_dump_holds_the_mask_that_was_used():
    outputs = forward({"dropout_probability": hexed(0.25)}, QKV | SEEDS, "O RNG_DUMP")

    explicit = {"Dropout_mask": outputs["RNG_DUMP"], "Dropout_scale": scalar(1 / 0.75)}
    np.testing.assert_allclose(outputs["O"], by_definition({}, QKV | explicit)[0], atol=1e-6)
    assert outputs["RNG_DUMP"].mean() == pytest.approx(0.75, abs=0.1)


def test_a_block_mask_keeps_the_tiles_whose_bit_is_set():
    inputs = {port: floats(1, 1, 256 if port == "Q" else 384, WIDTH, seed=ord(port)) for port in "QKV"}
    bits = np.array([0b001, 0b110], np.uint8).reshape(1, 1, 2, 1)

    result = forward({}, inputs | {"Block_mask": bits})["O"]

    for rows, keys in ((slice(0, 128), slice(0, 128)), (slice(128, 256), slice(128, 384))):
        part = {port: array[:, :, rows if port == "Q" else keys] for port, array in inputs.items()}
        np.testing.assert_allclose(result[:, :, rows], forward({}, part)["O"], atol=1e-6)


def test_ragged_queries_with_gaps_and_a_ragged_page_table():
    pool, padded = floats(5, 1, 4, WIDTH), floats(BATCH, HEADS, QUERIES, WIDTH)
    token, starts = HEADS * WIDTH, [1, 6, 10]
    packed = np.full((10, HEADS, WIDTH), np.nan, np.float32)
    packed[1:4], packed[6:] = padded[0, :, :3].swapaxes(0, 1), padded[1].swapaxes(0, 1)
    rows, pages = (tensor((3, 1, 1, 1), "INT32", name=name) for name in ("rows", "pages"))
    layout = {"stride": (token * QUERIES, WIDTH, token, 1), "ragged_offset": rows, "ragged_offset_multiplier": token}
    table = (tensor((BATCH, 1, 2, 1), "INT32", ragged_offset=pages), np.array([4, 0, 2], np.int32))
    inputs = {"Q": (tensor(padded.shape, "FLOAT", **layout), packed), "K": pool, "V": pool, **LENGTHS}

    result = run(
        Sdpa(attn_scale_value=hexed(SCALE), padding_mask=True),
        inputs | {"Page_table_K": table, "Page_table_V": table},
        {"O": tensor(padded.shape, "FLOAT", **layout)},
        more={"rows": starts, "pages": [0, 2, 3]},
    )["O"].reshape(packed.shape)

    keys = np.stack([np.concatenate([pool[4], pool[0]], 1), np.concatenate([pool[2], pool[2]], 1)])
    expected, _ = by_definition({}, {"Q": padded, "K": keys, "V": keys, **LENGTHS})
    np.testing.assert_allclose(result[1:4], expected[0, :, :3].swapaxes(0, 1), atol=1e-6)
    np.testing.assert_allclose(result[6:], expected[1].swapaxes(0, 1), atol=1e-6)
    assert not result[[0, 4, 5]].any()


def peak_bytes(graph, given):
    execute(graph, random_inputs(graph, given))  # so that no import is counted
    tracemalloc.start()
    try:
        execute(graph, random_inputs(graph, given))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["sdpa_ragged_int64_offsets", "sdpa_backward_ragged"])
def test_a_huge_declared_length_takes_no_memory(name):
    graph = with_length(name, 2**24)
    lengths = {graph.nodes[0][port]: ints([5, 32, 17]) for port in LENGTHS}

    assert peak_bytes(graph, lengths) < 2**21


def test_memory_does_not_grow_with_the_scores():
    inputs = {port: tensor((1, 2, 4096, 8), "HALF") for port in "QKV"}
    graph = graph_of(Node(Sdpa(), inputs, {"O": Tensor()}), data_type="HALF")

    with threadpool_limits(1, "blas"):  # each thread holds a tile
        assert peak_bytes(graph, {}) < 4096 * 4096 * 8


def dequantized(node, inputs, port):
    scales = inputs[node[f"Descale_{port}"]].astype(np.float32)
    return inputs[node[port]].astype(np.float32) * np.repeat(scales, 32, 2 if scales.shape[2] == 4 else 3)


def test_mxfp8_forward_is_attention_on_the_dequantized_values():
    graph = resolved("sdpa_mxfp8")
    (node,), inputs = graph.nodes, random_inputs(graph, {})

    outputs = execute(graph, inputs)

    plain = {port: dequantized(node, inputs, port) for port in "QKV"}
    expected = run(Sdpa(attn_scale_value=node.op.attn_scale_value), plain, data_type="FLOAT")["O"]
    np.testing.assert_allclose(outputs[node["O"]].astype(float), expected, rtol=2**-8)
    assert outputs[node["Amax_O"]].item() == np.abs(expected).max()


def test_mxfp8_backward_is_the_gradient_at_the_dequantized_values():
    graph = resolved("sdpa_mxfp8_backward")
    (node,), inputs = graph.nodes, random_inputs(graph, {})

    outputs = execute(graph, inputs)

    plain, scale = {port: dequantized(node, inputs, port) for port in "QKV"}, node.op.attn_scale_value
    plain |= run(Sdpa(attn_scale_value=scale, generate_stats=True), plain, "O Stats", data_type="FLOAT")
    plain["dO"] = dequantized(node, inputs, "dO")
    for port, expected in run(SdpaBackward(attn_scale_value=scale), plain, data_type="FLOAT").items():
        assert np.linalg.norm(outputs[node[port]].astype(float) - expected) < 1e-2 * np.linalg.norm(expected)
        assert outputs[node[f"Amax_{port}"]].item() == pytest.approx(np.abs(expected).max(), rel=1e-2)
