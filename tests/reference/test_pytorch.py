"""PyTorch's own 16-bit kernels raise no alarm, and its tensors serve as inputs and outputs."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.rounding import numpy_type
from tests.compare import workloads

pytestmark = pytest.mark.torch
TYPES = {"BFLOAT16": "bfloat16", "HALF": "float16"}
SIXTEEN_BITS = pytest.mark.parametrize("data_type", TYPES)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def normal(torch, data_type, *shape, mean=0, size=1):
    return (torch.randn(*shape) * size + mean).to(getattr(torch, TYPES[data_type]))


ATTENTION = {
    "plain": {},
    "full": {"causal": False},
    "large logits": {"size": 4},
    "huge logits": {"size": 12},
    "keys and values with a common mean": {"mean": 4},
    "long": {"dim": (1, 1, 2048, 64)},
    "grouped": {"kv_heads": 1},
    "tiny gradients": {"gradient": 1e-4},
}


@SIXTEEN_BITS
@pytest.mark.parametrize("case", ATTENTION)
def test_attention(torch, data_type, case):
    usual = {"dim": (1, 4, 300, 64), "causal": True, "size": 1, "mean": 0, "kv_heads": None, "gradient": 1}
    dim, causal, size, mean, kv_heads, gradient = (usual | ATTENTION[case]).values()
    shared = (dim[0], kv_heads or dim[1], *dim[2:])
    q, do = normal(torch, data_type, *dim, size=size), normal(torch, data_type, *dim, size=gradient)
    k, v = normal(torch, data_type, *shared, size=size, mean=mean), normal(torch, data_type, *shared, mean=mean)
    inputs = {"q": q.requires_grad_(), "k": k.requires_grad_(), "v": v.requires_grad_()}
    o, stats = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal)
    o.backward(do)
    options = {"kv_heads": kv_heads, "use_causal_mask": causal}
    forward = workloads.attention(dim, data_type, generate_stats=True, **options)
    backward = workloads.attention(dim, data_type, backward=True, **options)
    gradients = {"dq": q.grad, "dk": k.grad, "dv": v.grad, "do": do}

    graphjson.compare(forward, {"o": o, "stats": stats}, inputs=inputs).assert_matches()
    graphjson.compare(backward, gradients | {"o": o, "stats": stats}, inputs=inputs).assert_matches()
    # Without the kernel's own O, its rounding is unknown, and may be all that there is to a row of dQ.
    is_fragile = data_type == "BFLOAT16" and case in ("huge logits", "keys and values with a common mean")
    status = graphjson.compare(backward, gradients, inputs=inputs, sample=True).status
    assert status == ("inconclusive" if is_fragile else "matches")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("data_type", "rate", "causal"), [("BFLOAT16", 0.1, True), ("HALF", 0.5, False)])
def test_attention_with_dropout(torch, data_type, rate, causal, seed):
    torch.manual_seed(seed)
    dim = (2, 2, 128, 64)
    q, k, v, do = (normal(torch, data_type, *dim).requires_grad_() for _ in range(4))
    o = torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=causal)
    o.backward(do)
    dump = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": q.grad, "dk": k.grad, "dv": v.grad, "seed": 0, "offset": 0}

    for backward in (False, True):
        graph = workloads.attention(dim, data_type, backward=backward, rate=rate, use_causal_mask=causal)
        graphjson.compare(graph, dump).assert_matches()


@SIXTEEN_BITS
@pytest.mark.parametrize(("m", "k", "n"), [(128, 256, 192), (4, 65536, 8), (256, 512, 1)])
@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("gelu", [False, True])
def test_matmul(torch, data_type, m, k, n, cancels, gelu):
    a, b = normal(torch, data_type, m, k, mean=64 * cancels), normal(torch, data_type, k, n, size=k**-0.5)
    if cancels:
        b[k // 2 :] = -b[: k // 2]
    bias = normal(torch, data_type, n, size=4)
    dump = {"a": a, "b": b, "bias": bias, "c": torch.nn.functional.gelu(a @ b + bias) if gelu else a @ b}

    graphjson.compare(workloads.matmul(m, k, n, data_type, gelu=gelu), dump).assert_matches()


@SIXTEEN_BITS
@pytest.mark.parametrize("mean", [0, 8])
def test_convolutions(torch, data_type, mean):
    x = normal(torch, data_type, 16, 16, 14, 14, mean=mean).requires_grad_()
    w, dy = normal(torch, data_type, 24, 16, 3, 3, size=0.1).requires_grad_(), normal(torch, data_type, 16, 24, 14, 14)
    y = torch.nn.functional.conv2d(x, w, padding=1)
    y.backward(dy)

    for kind, result in (("fprop", y), ("dgrad", x.grad), ("wgrad", w.grad)):
        graph = workloads.convolution(list(x.shape), 24, data_type, kind=kind)
        graphjson.compare(graph, {"x": x, "w": w, "dy": dy, "y": result}).assert_matches()


@SIXTEEN_BITS
@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize(("kind", "function"), [("rmsnorm", "rms_norm"), ("layernorm", "layer_norm")])
def test_norms(torch, data_type, mean, kind, function):
    x, scale = normal(torch, data_type, 64, 1024, mean=mean), normal(torch, data_type, 1024)
    y = getattr(torch.nn.functional, function)(x, [1024], scale, eps=1e-5)

    graphjson.compare(workloads.norm(64, 1024, data_type, kind=kind), {"x": x, "scale": scale, "y": y}).assert_matches()


@SIXTEEN_BITS
def test_layer_norm_backward(torch, data_type):
    graph = graphjson.Graph(io_data_type=data_type)
    operands = (graph.tensor([rows, 256], name) for name, rows in (("dy", 512), ("x", 512), ("scale", 1)))
    statistics = {name: graph.tensor([512, 1], name, data_type="FLOAT") for name in ("mean", "inv_variance")}
    for result, name in zip(graph.layernorm_backward(*operands, **statistics), ("dx", "dscale", "dbias"), strict=True):
        graph.output(result, name, data_type=data_type)
    x, scale, bias = (normal(torch, data_type, *shape).requires_grad_() for shape in ((512, 256), (256,), (256,)))
    dy = normal(torch, data_type, 512, 256)
    torch.nn.functional.layer_norm(x, [256], scale, bias).backward(dy)
    variance, mean = torch.var_mean(x.float(), 1, correction=0)
    inputs = {"dy": dy, "x": x, "scale": scale, "mean": mean, "inv_variance": (variance + 1e-5).rsqrt()}

    graphjson.compare(graph, {"dx": x.grad, "dscale": scale.grad, "dbias": bias.grad}, inputs=inputs).assert_matches()


@pytest.mark.parametrize(
    "data_type", ["BFLOAT16", "HALF", "FLOAT", "DOUBLE", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "INT8", "INT32", "BOOLEAN"]
)
def test_tensors_are_inputs_and_outputs(torch, data_type):
    graph, dtype = graphjson.Graph(io_data_type=data_type), getattr(torch, numpy_type(data_type).name)
    graph.output(graph.identity(graph.tensor([2, 3], "x")), "y")
    x, y = torch.tensor([[1.0, 2], [4, 8], [16, 32]]).to(dtype).T, torch.ones(3, 2).to(dtype).T

    with graphjson.compile(graph, backend="reference") as plan:
        assert plan({"x": x}, {"y": y})["y"] is y

    assert torch.equal(y.double(), x.double())
    assert np.array_equal(workloads.reference(graph, {"x": x})["y"].astype(float), x.double().numpy())
    assert graphjson.compare(graph, {"x": x, "y": y}).notes == ()


def test_packed_four_bit_values_are_inputs(torch):
    graph = graphjson.Graph(io_data_type="FP4_E2M1")
    graph.output(graph.identity(graph.tensor([1, 4], "x")), "y", data_type="FLOAT")
    x = torch.tensor([[0x21, 0xF4]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    assert workloads.reference(graph, {"x": x})["y"].tolist() == [[0.5, 1, 2, -6]]
