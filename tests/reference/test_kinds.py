"""The kinds and forms that have no recording, against values worked out another way."""

import math

import numpy as np
import pytest

from graphjson._arrays.errors import RunError
from graphjson._ir import Node, Tensor
from graphjson._ops import batchnorm, norm
from graphjson._ops.block_scale import BlockScaleDequantize, BlockScaleQuantize
from graphjson._ops.convolution import ConvDgrad, ConvFprop, ConvWgrad, Resample
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.matmul import Matmul, MatmulFp8, MoeGroupedMatmul, MoeGroupedMatmulBackward
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction
from graphjson._ops.rng import Rng
from graphjson._ops.rope import Rope, RopeBackward
from tests.reference.graphs import assert_gradient, graph_of, hexed, ints, normal, run, run_graph, tensor

close = np.testing.assert_allclose
EPSILON = np.full((1, 1, 1), 1e-3)

FOLDS = {
    "ADD": sum,
    "MUL": math.prod,
    "MIN": min,
    "MAX": max,
    "AMAX": lambda values: max(map(abs, values)),
    "AVG": lambda values: sum(values) / len(values),
    "NORM1": lambda values: sum(map(abs, values)),
    "NORM2": lambda values: math.hypot(*values),
    "MUL_NO_ZEROS": lambda values: math.prod(filter(None, values)),
}


@pytest.mark.parametrize("mode", FOLDS)
def test_reduction(mode):
    x = normal(2, 3, 4)
    x[0, 1, 2] = 0

    result = run(Reduction(mode=mode), {"X": x}, {"Y": tensor((1, 3, 1))})["Y"]

    close(result.ravel(), [FOLDS[mode](x[:, channel].ravel().tolist()) for channel in range(3)])


@pytest.mark.parametrize("offsets", [[0, 2, 2], [0, 2, 2, 5]], ids=["starts", "bounds"])
def test_grouped_reduction(offsets):
    x = np.array([[[1.0, -7], [2, 3], [-4, 0], [1, 1], [0, 6]]])

    result = run(Reduction(mode="AMAX"), {"X": x, "Group_offset": ints(offsets, 3)}, {"Y": tensor((3, 1, 2))})["Y"]

    assert result.tolist() == [[[2, 7]], [[0, 0]], [[4, 6]]]


def test_a_virtual_tensor_is_rounded_to_its_type():
    half = Tensor(data_type="HALF", is_virtual=True)
    graph = graph_of(
        Node(Pointwise(mode="IDENTITY"), {"IN_0": tensor([1], name="x")}, {"OUT_0": half}),
        Node(Pointwise(mode="NEG"), {"IN_0": half}, {"OUT_0": Tensor(name="y")}),
    )

    assert run_graph(graph, {"x": [2049.0]})["y"].tolist() == [-2048]


def test_slice_transpose_and_concatenate():
    x = np.arange(6.0).reshape(2, 3)

    assert run(Transpose(permutation=(1, 0)), {"X": x})["Y"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert run(Slice(slices=((1, 2), (0, 3)), slice_strides=(1, 2)), {"X": x})["Y"].tolist() == [[3, 5]]
    parts = {str(index): np.full((1, 1), float(index)) for index in sorted(range(12), key=str)}
    assert run(Concatenate(axis=1), parts)["Y"].tolist() == [list(range(12))]


@pytest.mark.parametrize(
    ("mode", "source_stride", "result_stride", "expected"),
    [
        ("LOGICAL", (1, 2), (1, 3), [[0, 1], [2, 3], [4, 5]]),
        ("VIEW_ONLY", (3, 1), (2, 1), [[0, 1], [2, 3], [4, 5]]),
        ("VIEW_ONLY", (3, 1), (1, 3), [[0, 3], [1, 4], [2, 5]]),
        ("VIEW_ONLY", (1, 2), (2, 1), [[0, 3], [1, 4], [2, 5]]),
        ("VIEW_ONLY", (4, 1), (1, 4), [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_reshape(mode, source_stride, result_stride, expected):
    source = tensor((2, 3), stride=source_stride), np.arange(6.0).reshape(2, 3)

    result = run(Reshape(reshape_mode=mode), {"X": source}, {"Y": tensor((3, 2), stride=result_stride)})["Y"]

    assert result.tolist() == expected


def test_a_view_of_a_gap_is_refused():
    with pytest.raises(RunError, match="reads the gaps"):
        run(Reshape(), {"X": (tensor((2, 3), stride=(4, 1)), normal(2, 3))}, {"Y": tensor((3, 2))})


def test_rope_turns_each_pair_as_a_complex_number():
    x, angles, upstream = normal(2, 2, 3, 6), normal(4, 1, 1, 4), normal(2, 2, 3, 6, seed=1)
    attributes = {"rope_dim": 4, "output_scale": hexed(0.5)}

    def rope(x):
        return run(Rope(**attributes), {"INPUT": x, "FREQS": angles})["OUTPUT"]

    turned = (x[..., 2:4] + 1j * x[..., 4:]) * np.exp(1j * angles[:3, 0, 0, :2])
    close(rope(x), np.concatenate([x[..., :2], turned.real, turned.imag], -1) / 2)
    gradient = run(RopeBackward(**attributes), {"DY": upstream, "FREQS": angles})["DX"]
    assert_gradient(lambda x: (rope(x) * upstream).sum(), x, gradient)


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"), [("BERNOULLI", 0.25, 0.1875), ("UNIFORM", 0.5, 1 / 12), ("NORMAL", 0, 1)]
)
def test_rng(distribution, mean, variance):
    def draw(seed):
        return run(Rng(distribution=distribution, dim=(200, 200), seed=seed, bernoulli_probability=0.25), {})["Y"]

    close([draw(-1).mean(), draw(-1).var()], [mean, variance], atol=0.02)
    assert (draw(1) == draw(1)).all()
    assert (draw(1) != draw(2)).any()


def test_matmul_overrides():
    a, b = normal(2, 3, 4), normal(1, 4, 5)
    a[0, :, 2:] = np.nan
    sizes = {"M_override": ints([3, 1], 3), "N_override": ints([2], 3), "K_override": ints([2, 4], 3)}

    result = run(Matmul(padding_value=7.0), {"A": a, "B": b, **sizes})["C"]

    expected = np.full((2, 3, 5), 7.0)
    expected[0, :, :2], expected[1, :1, :2] = a[0, :, :2] @ b[0, :2, :2], a[1, :1] @ b[0, :, :2]
    close(result, expected)


def test_matmul_of_large_integers_is_exact():
    a, b = np.array([[2**40 + 1, 1]]), np.array([[2**20 + 1], [1]])

    assert run(Matmul(), {"A": a, "B": b}, data_type="INT64")["C"].item() == (2**40 + 1) * (2**20 + 1) + 1


def test_matmul_fp8_takes_its_amax_before_the_scale_and_saturates():
    a, b = (tensor((1, 2), "FP8_E4M3"), [[3.0, -4]]), (tensor((2, 2), "FP8_E4M3"), [[1.0, 0], [0, 16]])
    factors = {
        port: np.full((1, 1), value) for port, value in (("Descale_A", 2.0), ("Descale_B", 0.25), ("Scale_C", 16.0))
    }

    outputs = run(MatmulFp8(), {"A": a, "B": b, **factors}, {"C": Tensor(data_type="FP8_E4M3"), "Amax_C": Tensor()})

    assert (outputs["C"].astype(float).tolist(), outputs["Amax_C"].item()) == ([[24, -448]], 32)


@pytest.mark.parametrize("mode", ["NONE", "GATHER", "SCATTER", "COMBINE"])
@pytest.mark.parametrize("offsets", [[0, 1, 3, 3], [0, 1, 3, 3, 6]], ids=["starts", "bounds"])
def test_grouped_matmul(mode, offsets):
    tokens, weights, scores = normal(1, 6, 4), normal(2, 4, 5), normal(1, 3, 2)
    index, ks, experts = [2, 0, 1, 0, 2, 1], [1, 0, 0, 1, 0, 1], [0, 1, 1, 1, 1, 1]
    routing = {"TokenIndex": ints(index, 3).reshape(1, 6, 1), "TokenKs": ints(ks, 3).reshape(1, 6, 1)}
    ports = {"NONE": {}, "COMBINE": routing | {"TopKScores": scores}}.get(mode, routing)
    inputs = {"Token": tokens, "Weight": weights, "FirstTokenOffset": ints(offsets, 3), **ports}

    result = run(MoeGroupedMatmul(mode=mode, top_k=2), inputs)["Output"][0]

    expected = np.zeros((3 if mode == "COMBINE" else 6, 5))
    for row, (token, k, expert) in enumerate(zip(index, ks, experts, strict=True)):
        place = {"SCATTER": 2 * token + k, "COMBINE": token}.get(mode, row)
        factor = scores[0, token, k] if mode == "COMBINE" else 1
        expected[place] += factor * tokens[0, token if mode == "GATHER" else row] @ weights[expert]
    close(result, expected)


def test_grouped_matmul_backward():
    shared, upstream = {"Token": normal(1, 6, 4), "FirstTokenOffset": ints([0, 2, 2], 3)}, normal(1, 6, 5)

    gradient = run(MoeGroupedMatmulBackward(), shared | {"DOutput": upstream})["DWeight"]

    def loss(weights):
        return (run(MoeGroupedMatmul(), shared | {"Weight": weights})["Output"] * upstream).sum()

    assert_gradient(loss, normal(3, 4, 5), gradient)


@pytest.mark.parametrize("math_mode", ["CROSS_CORRELATION", "CONVOLUTION"])
def test_a_grouped_strided_dilated_convolution_and_its_gradients(math_mode):
    shape = {"pre_padding": (5, 0), "post_padding": (1, 2), "stride": (2, 3), "dilation": (2, 1)}
    attributes, x, w = shape | {"math_mode": math_mode}, normal(2, 4, 5, 7), normal(6, 2, 3, 2)

    def convolve(x, w):
        return run(ConvFprop(**attributes), {"X": x, "W": w})["Y"]

    result, padded = convolve(x, w), np.pad(x, [(0, 0), (0, 0), (5, 1), (0, 2)])
    taps = w[:, :, ::-1, ::-1] if math_mode == "CONVOLUTION" else w
    for n, k, i, j in np.ndindex(result.shape):
        met = padded[n, k // 3 * 2 :, 2 * i :: 2, 3 * j :][:2, :3, :2]
        assert result[n, k, i, j] == pytest.approx((met * taps[k]).sum())
    dy = normal(*result.shape)
    dx = run(ConvDgrad(**attributes), {"DY": dy, "W": w}, {"DX": tensor(x.shape)})["DX"]
    dw = run(ConvWgrad(**attributes), {"DY": dy, "X": x}, {"DW": tensor(w.shape)})["DW"]
    assert_gradient(lambda x: (convolve(x, w) * dy).sum(), x, dx)
    assert_gradient(lambda w: (convolve(x, w) * dy).sum(), w, dw)


@pytest.mark.parametrize("image", [(3, 4, 40, 50), (70, 4, 5, 6), (2, 4, 1100), (2, 4, 6, 20, 18)])
def test_an_infinite_weight_spoils_only_the_pixels_where_it_meets_the_image(image):
    """The images take several blocks, and finite weights take a faster way."""
    ones = (1,) * len(image[2:])
    op = ConvFprop(pre_padding=ones, post_padding=ones, stride=ones, dilation=ones)
    x, w = normal(*image), normal(6, 2, *[3] * len(ones))
    w.flat[0] = 0
    finite = run(op, {"X": x, "W": w})["Y"]
    w.flat[0] = np.inf

    spoilt = run(op, {"X": x, "W": w})["Y"]

    met = np.zeros(finite.shape, bool)
    met[:, 0, *[slice(1, None)] * len(ones)] = True
    assert np.array_equal(np.isinf(spoilt), met)
    close(spoilt[~met], finite[~met], atol=1e-12)


def pooling(mode, padding_mode=None, **attributes):
    shape = {"window": (2,), "stride": (2,), "pre_padding": (1,), "post_padding": (1,)}
    return Resample(resample_mode=mode, padding_mode=padding_mode, **shape, **attributes)


@pytest.mark.parametrize(
    ("mode", "padding_mode", "expected"),
    [
        ("MAXPOOL", "NEG_INF_PAD", [-2, 6, -8]),
        ("MAXPOOL", None, [-2, 6, -8]),
        ("MAXPOOL", "ZERO_PAD", [0, 6, 0]),
        ("AVGPOOL_INCLUDE_PADDING", "ZERO_PAD", [-1, 5, -4]),
        ("AVGPOOL_INCLUDE_PADDING", "EDGE_VAL_PAD", [-2, 5, -8]),
        ("AVGPOOL_EXCLUDE_PADDING", "ZERO_PAD", [-2, 5, -8]),
    ],
)
def test_pooling(mode, padding_mode, expected):
    assert run(pooling(mode, padding_mode), {"X": np.array([[[-2.0, 4, 6, -8]]])})["Y"].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "reason"),
    [
        (pooling("BILINEAR"), "X", "Y", "denominators"),
        (pooling("MAXPOOL", generate_index=True), "X", "Y Index", "encoding"),
        (norm.InstanceNormBackward(), "DY X SCALE", None, "no epsilon"),
    ],
)
def test_what_the_document_does_not_say_is_refused(op, inputs, outputs, reason):
    with pytest.raises(RunError, match=reason):
        run(op, {port: normal(1, 1, 1 if port == "SCALE" else 4) for port in inputs.split()}, outputs)


def test_a_vector_type_is_refused():
    with pytest.raises(RunError, match="which axis of an INT8x4 tensor"):
        run(Pointwise(mode="NEG"), {"IN_0": normal(4)}, {"OUT_0": Tensor(data_type="INT8x4")})


@pytest.mark.parametrize(
    ("forward", "backward", "scale_dim", "axes"),
    [
        (norm.LayerNorm, norm.LayerNormBackward, (1, 3, 4), (1, 2)),
        (norm.LayerNorm, norm.LayerNormBackward, (1, 3, 1), (1,)),
        (norm.AdaLayerNorm, norm.AdaLayerNormBackward, (2, 1, 4), (2,)),
        (norm.RmsNorm, norm.RmsNormBackward, (1, 1, 4), (2,)),
        (norm.InstanceNorm, norm.InstanceNormBackward, (1, 3, 1), (2,)),
        (batchnorm.BatchNorm, batchnorm.BatchNormBackward, (1, 3, 1), (0, 2)),
    ],
)
def test_a_norm_and_its_gradients(forward, backward, scale_dim, axes):
    op = forward() if forward is batchnorm.BatchNorm else forward(forward_phase="TRAINING")
    ports = " ".join(port for port in op.outputs.names if "RUNNING" not in port)
    inputs = {"X": normal(2, 3, 4), "SCALE": normal(*scale_dim), "BIAS": normal(*scale_dim, seed=1), "EPSILON": EPSILON}
    dy = normal(2, 3, 4, seed=1)

    statistics = run(op, inputs, ports)
    result = statistics.pop("Y")
    gradients = run(backward(), {"DY": dy, "X": inputs["X"], "SCALE": inputs["SCALE"], **statistics}, "DX DSCALE DBIAS")

    centred = inputs["X"] - (0 if forward is norm.RmsNorm else inputs["X"].mean(axes, keepdims=True))
    close(result, centred * ((centred**2).mean(axes, keepdims=True) + 1e-3) ** -0.5 * inputs["SCALE"] + inputs["BIAS"])
    for port in ("X", "SCALE", "BIAS"):

        def loss(moved, port=port):
            return (run(op, inputs | {port: moved}, ports)["Y"] * dy).sum()

        assert_gradient(loss, inputs[port], gradients[f"D{port}"])


def test_the_pieces_of_batch_norm_add_up_to_it():
    x, dy, scale = normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(1, 3, 1)
    affine = {"SCALE": scale, "BIAS": normal(1, 3, 1, seed=1)}
    running = {"PREV_RUNNING_MEAN": scale + 1, "PREV_RUNNING_VAR": scale**2, "MOMENTUM": 100 * EPSILON}
    shared = affine | running | {"EPSILON": EPSILON}
    whole = run(batchnorm.BatchNorm(), {"X": x, **shared}, " ".join(batchnorm.BatchNorm.outputs.names))
    statistics = {port: whole[port] for port in ("MEAN", "INV_VARIANCE")}

    sums = run(batchnorm.GenStats(), {"X": x}) | {"ACCUM_COUNT": np.full((1, 1, 1), 8)}
    final = run(batchnorm.BatchNormFinalize(), sums | shared, " ".join(batchnorm.BatchNormFinalize.outputs.names))
    given = {"DY": dy, "X": x, "SCALE": scale, **statistics}
    weight, gradients = run(batchnorm.BatchNormWeightBackward(), given), run(batchnorm.BatchNormBackward(), given)

    close(whole["NEXT_RUNNING_VAR"], 0.9 * scale**2 + 0.1 * x.var((0, 2), ddof=1, keepdims=True))
    close(run(batchnorm.BatchNormInference(), {"X": x, **affine, **statistics})["Y"], whole["Y"])
    close(final["EQ_SCALE"] * x + final["EQ_BIAS"], whole["Y"])
    for port in whole.keys() - {"Y"}:
        close(final[port], whole[port])
    close(weight["EQ_SCALE_DY"] * dy + weight["EQ_SCALE_X"] * x + weight["EQ_BIAS"], gradients["DX"])
    close([weight["DSCALE"], weight["DBIAS"]], [gradients["DSCALE"], gradients["DBIAS"]])


@pytest.mark.parametrize(
    ("data_type", "scale_type", "x", "scales", "quantized"),
    [
        ("FP8_E4M3", "FP8_E8M0", [448, 1, -449, 3, 0], [1, 2, 2.0**-127], [448, 1, -224, 1.5, 0]),
        ("FP4_E2M1", "FP8_E4M3", [6.1, 2.5, 0, 0, -3], [1.125, 0, 0.5], [6, 2, 0, 0, -6]),
    ],
)
def test_quantizing_rounds_the_scale_up(data_type, scale_type, x, scales, quantized):
    outputs = {"Y": Tensor(data_type=data_type), "scale": Tensor(data_type=scale_type)}

    results = run(BlockScaleQuantize(block_size=2, axis=0), {"X": np.array(x, float)[:, None]}, outputs)

    assert results["scale"].astype(float).ravel().tolist() == scales
    assert results["Y"].astype(float).ravel().tolist() == quantized


@pytest.mark.parametrize("block", [(1, 2), (2, 1), (2, 2)])
def test_dequantizing(block):
    x, scales = normal(1, 4, 6), normal(1, 4 // block[0], 6 // block[1])
    inputs, result = {"X": tensor(x.shape), "scale": tensor(scales.shape)}, Tensor(is_virtual=True)
    graph = graph_of(
        Node(BlockScaleDequantize(block_size=block), inputs, {"Y": result}),
        Node(Pointwise(mode="IDENTITY"), {"IN_0": result}, {"OUT_0": Tensor()}),
    )

    close(run_graph(graph, {"X": x, "scale": scales})["OUT_0"], x * np.kron(scales, np.ones(block)))
