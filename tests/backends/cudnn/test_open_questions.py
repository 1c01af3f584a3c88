"""What graphjson assumes of cuDNN's kernels, and no recording shows. Only a pass on a real GPU settles these."""

import numpy as np
import pytest

import graphjson
from graphjson._arrays.rounding import numpy_type

pytestmark = pytest.mark.gpu


def test_cudnn_packs_boolean_in_bits(torch):
    """The buffers have a byte for each element, so that cuDNN stays within them whichever way it stores BOOLEAN."""
    graph, dim, count = graphjson.Graph(), [4, 8, 16], 512
    is_greater = graph.cmp_gt(graph.tensor(dim, "x"), graph.tensor(dim, "y"))
    graph.output(
        graph.logical_and(is_greater, graph.tensor(dim, "mask", data_type="BOOLEAN")), "out", data_type="BOOLEAN"
    )
    x, y, z = np.random.default_rng(0).standard_normal((3, *dim)).astype(np.float32)
    mask = np.concatenate([np.packbits(z > 0, bitorder="little"), np.zeros(count - count // 8, np.uint8)])
    inputs = {name: torch.tensor(array, device="cuda") for name, array in {"x": x, "y": y, "mask": mask}.items()}
    out = torch.full([count], 0xAA, dtype=torch.uint8, device="cuda")
    with graphjson.compile(graph, backend="cudnn", split=False) as plan:
        plan(inputs, {"out": out})
    written = out.cpu().numpy()
    assert (written[count // 8 :] == 0xAA).all(), "cuDNN writes a byte for each BOOLEAN"
    assert written[: count // 8].tolist() == np.packbits((x > y) & (z > 0), bitorder="little").tolist()


@pytest.mark.parametrize("keys", [1024, 4096])
def test_fp8_attention_stays_accurate_with_long_keys_and_no_scaling(keys):
    """Rounding the normalized probabilities, which underflow, would give an error of 0.3 or more."""
    graph, rng = graphjson.Graph(io_data_type="FP8_E4M3"), np.random.default_rng(0)
    shapes = {"q": (1, 2, 128, 64), "k": (1, 2, keys, 64), "v": (1, 2, keys, 64)}
    factors = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
    scales = {name: graph.tensor([1, 1, 1, 1], name, data_type="FLOAT") for name in factors}
    o, *_ = graph.sdpa_fp8(*(graph.tensor(dim, name) for name, dim in shapes.items()), attn_scale=0.125, **scales)
    graph.output(o, "o", data_type="FP8_E4M3")
    inputs = {name: rng.standard_normal(dim).astype(numpy_type("FP8_E4M3")) for name, dim in shapes.items()}
    q, k, v = (array.astype(float) for array in inputs.values())
    weights = np.exp(q @ k.swapaxes(2, 3) * 0.125)
    exact = weights / weights.sum(axis=3, keepdims=True) @ v
    inputs |= dict.fromkeys(factors, 1.0) | {"scale_o": 64.0}
    for backend in ("cudnn", "reference"):
        got = graphjson.run(graph, inputs, backend=backend)["o"].astype(float) / 64
        assert np.linalg.norm(got - exact) < 0.08 * np.linalg.norm(exact), backend
