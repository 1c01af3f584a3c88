"""What a PyTorch user types, held to NumPy."""

import enum

import ml_dtypes
import numpy as np
import pytest

import graphjson
from graphjson import Graph, GraphError

RANDOM = np.random.default_rng(0)


def errors(g):
    return [found for found in graphjson.validate(g) if found.severity == "error"]


def computed(build, **arrays):
    g = Graph()
    types = {name: "INT32" if array.dtype.kind == "i" else "FLOAT" for name, array in arrays.items()}
    g.output(build(g, **{name: g.tensor(a.shape, name, data_type=types[name]) for name, a in arrays.items()}), "out")
    assert errors(g) == []
    return graphjson.run(graphjson.loads(graphjson.dumps(g)), arrays, backend="reference")["out"]


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=False)
    return got.shape == expected.shape


def test_reshape_takes_minus_one_and_shape_is_dim():
    x = normal(2, 3, 4)
    assert close(computed(lambda g, x: g.reshape(x, [x.shape[0], -1]), x=x), x.reshape(2, -1))


def test_a_matrix_on_the_right_of_a_batched_product_keeps_its_layout():
    x, w = normal(2, 3, 5, 4), normal(4, 6)
    assert close(computed(lambda g, x, w: x @ w, x=x, w=w), x @ w)
    g = Graph()
    g.tensor([2, 5, 4]) @ g.tensor([4, 6], layout="COLUMN_MAJOR")
    assert g.nodes[-1]["B"].stride[1:] == (1, 4)


def test_a_norms_weight_is_a_vector_over_the_features_or_the_channels():
    x, w = normal(2, 4, 4), normal(4)
    by_row = computed(lambda g, x, w: g.rmsnorm(x, w, epsilon=0.0)[0], x=x, w=w)
    by_channel = computed(lambda g, x, w: g.instancenorm(x, w, w, epsilon=0.0)[0], x=x, w=w)

    assert close(by_row, x / np.sqrt((x * x).mean(-1, keepdims=True)) * w)
    assert close(by_channel, ((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) + 1) * w[:, None])


def test_silu_softmax_and_split():
    x = normal(3, 7) * 50
    weights = np.exp(x - x.max(0))
    assert close(computed(lambda g, x: g.silu(x), x=x / 50), x / 50 / (1 + np.exp(-x / 50)))
    assert close(computed(lambda g, x: g.softmax(x, 0), x=x), weights / weights.sum(0))
    assert close(computed(lambda g, x: g.split(x, 3, -1)[2], x=x), x[:, 6:])
    assert close(computed(lambda g, x: g.split(x, [1, 2])[1], x=x), x[1:])


def rotated(x, angles):
    low, high = np.split(x, 2, -1)
    return np.concatenate(
        [low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)], -1
    )


@pytest.mark.parametrize(
    ("shape", "positions", "spelt_out"),
    [
        ((3, 2, 8), [5, 0, 9], [[[5]], [[0]], [[9]]]),
        ((2, 3, 2, 8), [[4, 1], [0, 7]], [[[[4], [1]]], [[[0], [7]]]]),
        ((2, 3, 2, 8), [4, 9], [[[[4], [5]]], [[[9], [10]]]]),
        ((2, 3, 1, 8), [4, 9], [[[[4]]], [[[9]]]]),
    ],
    ids=["packed", "each token", "each sequence", "decoding"],
)
def test_rope_takes_positions(shape, positions, spelt_out):
    arrays = {"x": normal(*shape), "f": normal(4), "p": np.array(positions)}
    angles = np.array(spelt_out) * arrays["f"]

    assert close(computed(lambda g, x, f, p: g.rope(x, f, positions=p), **arrays), rotated(arrays["x"], angles))
    backward = computed(lambda g, x, f, p: g.rope_backward(x, f, positions=p), **arrays)
    assert close(backward, rotated(arrays["x"], -angles))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (np.float16, "HALF"),
        (np.dtype("int64"), "INT64"),
        (np.bool_, "BYTE_BOOLEAN"),
        (ml_dtypes.bfloat16, "BFLOAT16"),
        (np.dtype(ml_dtypes.float8_e4m3fn), "FP8_E4M3"),
    ],
)
def test_numpys_type_objects(given, name):
    g = Graph(io_data_type=given)
    x = g.tensor([4], data_type=np.float32)
    results = g.tensor([4]), g.tensor([4], data_type=given), g.neg(x, data_type=given), g.output(-x, data_type=given)
    assert [tensor.data_type for tensor in results] == [name] * 4


@pytest.mark.torch
def test_pytorchs_type_objects():
    torch = pytest.importorskip("torch")
    g = Graph(io_data_type=torch.float16)
    g.output(g.neg(g.tensor([4], "x"), compute_data_type=torch.float32))
    g.retype(torch.bfloat16)
    assert (g["x"].data_type, g.nodes[0].op.compute_data_type) == ("BFLOAT16", "FLOAT")


@pytest.mark.cudnn
def test_cudnns_type_objects():
    from graphjson._backends.cudnn.frontend.libraries import frontend

    assert Graph().tensor([4], data_type=frontend().data_type.BFLOAT16).data_type == "BFLOAT16"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, x: g.reshape(x, [-1, -1]), "no one extent for -1"),
        (lambda g, x: g.reshape(x, [5, -1]), "no one extent for -1"),
        (lambda g, x: x @ g["w"], "cannot contract"),
        (lambda g, x: g.rmsnorm(x, g["p"], epsilon=1e-5), "does not broadcast"),
        (lambda g, x: g.split(x, [1, 2]), "add up to 2"),
        (lambda g, x: g.softmax(x, 3), "from -3 to 2"),
        (lambda g, x: g.rope(x, g["w"], positions=g["p"]), "freqs holds 2 frequencies"),
        (lambda g, x: g.rope(x, g["p"], positions=g["w"]), "its positions have dim"),
        (lambda g, x: g.rope(x, g["p"], positions=g["p"], output_scale="x"), "output_scale"),
        (lambda g, x: g.tensor([1], data_type=float), 'unknown data type "float"'),
        (lambda g, x: g.tensor([1], data_type=enum.Enum("Types", "NOT_SET").NOT_SET), "unknown data type"),
    ],
)
def test_a_refused_call_leaves_no_node_behind(call, words):
    g = Graph()
    x, _, _ = g.tensor([3, 3, 4], "x")[1:], g.tensor([5, 6], "w"), g.tensor([2], "p", data_type="INT32")
    g.output(x[:1])  # folds the first slice away
    before = graphjson.dumps(g)

    with pytest.raises(GraphError, match=words):
        call(g, x)

    assert graphjson.dumps(g) == before
    assert g.output(-x).dim == (2, 3, 4) and errors(g) == []


def two_layers(**types):
    g = Graph(io_data_type="BFLOAT16", **types)
    g.output(g.relu(g.tensor([2, 8, 16], "x") @ g.tensor([16, 32], "up")) @ g.tensor([32, 16], "down"))
    return g


def test_float_intermediates_beside_16_bit_weights_are_a_warning():
    (found,) = graphjson.validate(two_layers())

    assert (found.code, found.severity) == ("GJ320", "warning")
    assert '"down"' in found.message and '"up"' not in found.message and "2,048 bytes" in found.message
    assert 'intermediate_data_type="BFLOAT16"' in found.help
    assert graphjson.validate(two_layers(intermediate_data_type="BFLOAT16")) == []


def test_a_prologue_that_cudnn_fuses_draws_no_such_warning():
    g = Graph(io_data_type="HALF")
    g.output(g.conv_fprop(g.relu(g.tensor([2, 8, 4, 4], layout="NHWC")), g.tensor([8, 8, 1, 1], layout="NHWC")))
    assert graphjson.validate(g) == []


@pytest.mark.gpu
def test_compiling_such_a_graph_for_the_gpu_warns():
    with pytest.warns(RuntimeWarning, match="GJ320"):
        graphjson.compile(two_layers(), backend="cudnn").close()


def test_a_tensor_with_no_name_or_uid_is_a_key():
    g = Graph()
    a, b = g.tensor([2]), g.tensor([2])
    difference, inputs = g.output(a - b), {b: np.ones(2), a: np.full(2, 3.0)}

    graphjson.compile(g, backend="reference")(inputs, {difference: (got := np.zeros(2, np.float32))})

    assert got.tolist() == [2, 2] and graphjson.compare(g, {difference: got}, inputs=inputs).matches
    assert graphjson.random_inputs(g, {a: [5, 6]})["1"].tolist() == [5, 6]
    assert graphjson.cut(g, inputs, axes={(a, 0): 1})[1]["1"].tolist() == [3]
