"""Plans on the GPU arrays of PyTorch, CuPy and JAX. The simulated device has PyTorch's only."""

import functools
import gc

import numpy as np
import pytest

import graphjson
from graphjson._backends.plan import compile, run
from tests.backends.cudnn.support import recorded_inputs
from tests.backends.cudnn.test_streams import capturing, own_stream
from tests.support import path_of, resolved

pytestmark = pytest.mark.gpu

X = np.arange(128, dtype=np.float32).reshape(2, 4, 16)


def graph_of(name):
    return graphjson.load(path_of(name))


def plan_of(name):
    return compile(graph_of(name), backend="cudnn")


def test_numpy_in_gives_numpy_out():
    assert (run(graph_of("scalar_by_value"), {"x": X, "alpha": 2}, backend="cudnn")["out"] == 2 * X).all()


def test_pytorch_results_outlive_their_plan(torch):
    a = torch.randn(2, 16, 64, device="cuda", dtype=torch.half)
    b = torch.randn(2, 32, 64, device="cuda", dtype=torch.half).transpose(1, 2)
    c = torch.from_dlpack(run(graph_of("matmul_half"), {"A": a, "B": b})["C"])
    gc.collect()
    torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2e-3, atol=2e-2)


def test_bfloat16_goes_in_and_out_of_a_split_graph(torch):
    graph = resolved("rope_sdpa")
    arrays = {tensor.name: np.random.default_rng(tensor.uid).standard_normal(tensor.dim) for tensor in graph.inputs}
    tensors = {
        n: torch.tensor(a, device="cuda").to(torch.float if n == "freqs" else torch.bfloat16) for n, a in arrays.items()
    }
    got = torch.from_dlpack(run(graph_of("rope_sdpa"), tensors)["o"])
    on_host = {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}
    expected = run(graph_of("rope_sdpa"), on_host, backend="reference")["o"].astype(np.float32)
    assert got.dtype == torch.bfloat16
    assert np.linalg.norm(got.float().cpu().numpy() - expected) < 1e-2 * np.linalg.norm(expected)


def test_ragged_tokens_with_offsets_on_the_gpu(torch):
    name = "sdpa_ragged_shared_offset"
    arrays = {tensor.name: np.array(array) for tensor, array in recorded_inputs(resolved(name), name).items()}
    inputs = {
        key: torch.tensor(a.reshape(-1, 2, 32) if key in "qkv" else a.ravel(), device="cuda")
        for key, a in arrays.items()
    }
    out = torch.empty_like(inputs["q"])
    with plan_of(name) as plan:
        assert plan(inputs, {"o": out})["o"] is out
        np.testing.assert_array_equal(out.cpu().numpy().ravel(), plan(arrays)["o"])
        with pytest.raises(graphjson.GraphError, match="GJ614"):
            plan(inputs, {"o": out[:50]})


@pytest.mark.parametrize("name", ["pointwise_add", "pointwise_broadcast"])
def test_work_is_ordered_on_pytorchs_current_stream(torch, name):
    dims = {tensor.name: tensor.dim for tensor in resolved(name).tensors}
    x, y, out = (torch.zeros(dims[key], device="cuda") for key in ("x", "y", "out"))
    torch.cuda.synchronize()
    with plan_of(name) as plan, torch.cuda.stream(torch.cuda.Stream()):
        for value in (3.0, 4.0, 5.0):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            y.fill_(value)
            plan({"x": x, "y": y}, {"out": out})
            assert out.eq(2 * value if name == "pointwise_add" else value**2).all()


def test_a_changed_pointer_or_scalar_never_replays_the_old_one(torch):
    xs, outs = [torch.full(X.shape, float(n), device="cuda") for n in (1, 2)], torch.zeros(2, *X.shape, device="cuda")
    with plan_of("scalar_by_value") as plan:
        for source, target, alpha in 3 * [(0, 0, 2.0), (0, 0, 3.0), (1, 0, 3.0), (1, 1, 3.0)]:
            outs.zero_()
            plan({"x": xs[source], "alpha": alpha}, {"out": outs[target]})
            assert outs[target].eq(alpha * (source + 1)).all()
            assert not outs[1 - target].any()


def test_a_bound_call_follows_its_arrays_and_its_scalars(torch):
    x, out, alpha = torch.ones(X.shape, device="cuda"), torch.zeros(X.shape, device="cuda"), np.array(1.0)
    with plan_of("scalar_by_value") as plan:
        call = plan.bind({"x": x, "alpha": alpha}, {"out": out})
        for step in range(1, 9):
            x.fill_(step)
            alpha[...] = 1 + step // 4
            call()
            assert out.eq(step * float(alpha)).all()


def test_a_bound_call_can_be_part_of_pytorchs_cuda_graph(torch):
    x, out, stream = torch.ones(X.shape, device="cuda"), torch.zeros(X.shape, device="cuda"), torch.cuda.Stream()
    recording = torch.cuda.CUDAGraph()
    with plan_of("pointwise_neg") as plan:
        call = plan.bind({"x": x}, {"out": out}, stream=stream)
        call()
        with torch.cuda.graph(recording, stream=stream):
            call()
        x.fill_(5)
        recording.replay()
        assert out.eq(-5).all()


def test_unfit_arrays_are_refused_before_the_launch(torch):
    x, out = torch.ones(X.shape, device="cuda"), torch.zeros(X.shape, device="cuda")
    unfit = {
        "its array is HALF": x.half(),
        "strides": x.transpose(1, 2).contiguous().transpose(1, 2),
        "multiple of 16 bytes": torch.ones(129, device="cuda")[1:].view(X.shape),
        "shape": x[:1],
        "written over": out,
        "does not lend": x.clone().requires_grad_(),
    }
    with plan_of("pointwise_neg") as plan:
        for words, array in unfit.items():
            with pytest.raises(graphjson.GraphError, match=words):
                plan({"x": array}, {"out": out})
    assert not out.any()


@pytest.mark.real_gpu
def test_cupy_arrays_on_their_own_stream(cupy):
    with plan_of("pointwise_sub") as plan, cupy.cuda.Stream(non_blocking=True):
        x, out = cupy.asarray(X), cupy.empty(X.shape, cupy.float32)
        assert plan({"x": x, "y": 3 * x}, {"out": out})["out"] is out
        mixed = cupy.from_dlpack(plan({"x": x, "y": X + 1})["out"])
        assert (out.get() == -2 * X).all()
        assert (mixed.get() == -1).all()


@pytest.mark.real_gpu
def test_jax_arrays(jnp):
    out = jnp.from_dlpack(run(graph_of("pointwise_neg"), {"x": jnp.asarray(X) + 1})["out"])
    assert (np.asarray(out) == -1 - X).all()


@pytest.mark.real_gpu
def test_jax_takes_an_output_that_has_gaps(jnp):
    graph = graphjson.Graph()
    graph.output(-graph.tensor(X.shape, "x"), "out").stride = (128, 32, 1)
    assert (np.asarray(jnp.from_dlpack(run(graph, {"x": jnp.asarray(X)})["out"])) == -X).all()


@pytest.mark.real_gpu
def test_a_result_is_not_reused_while_jax_still_reads_it(jnp):
    import jax

    @jax.jit
    def read_late(result, square):
        """It reads the result only after many large products."""
        for _ in range(50):
            square = jnp.tanh(square @ square)
        return result + square[0, 0]

    xs, square = jax.block_until_ready(([jnp.asarray(X + step) for step in range(20)], jnp.zeros((4096, 4096))))
    with plan_of("pointwise_neg") as plan:
        read = [read_late(jnp.from_dlpack(plan({"x": x})["out"]), square) for x in xs]
    for step, array in enumerate(read):
        np.testing.assert_array_equal(array, -X - step)


@pytest.mark.real_gpu
def test_arrays_of_jax_and_cupy_can_be_captured_on_a_stream_of_neither(jnp, cupy):
    x, y, out = jnp.asarray(X) + 1, cupy.asarray(X), cupy.zeros(X.shape, cupy.float32)
    cupy.cuda.get_current_stream().synchronize()
    with plan_of("pointwise_sub") as plan, own_stream() as stream:
        with capturing(stream) as replay:
            plan({"x": x, "y": y}, {"out": out}, stream=stream)
        replay()
    assert (out.get() == 1).all()


def test_the_allocator_for_gpus_without_pools_works_on_this_one(torch, monkeypatch):
    from graphjson._backends.cudnn.launch import device

    monkeypatch.setattr(device, "_device", functools.cache(device.Device))
    device.open_device().has_memory_pools = False
    with plan_of("pointwise_neg") as plan:
        copies, xs = [], [torch.full(X.shape, float(value), device="cuda") for value in range(8)]
        torch.cuda.synchronize()
        for x in xs:
            with torch.cuda.stream(torch.cuda.Stream()):
                result = torch.from_dlpack(plan({"x": x})["out"])
                torch.cuda._sleep(20_000_000)
                copies.append(result.clone())
                del result
        torch.cuda.synchronize()
    assert [copy.unique().tolist() for copy in copies] == [[-value] for value in range(8)]


def test_closed_and_forgotten_plans_hold_no_memory():
    """The GPU's free memory would count other processes too, so this counts the allocations that are alive."""
    from graphjson._backends.cudnn.launch.memory import Memory

    def alive():
        gc.collect()
        return sum(type(item) is Memory and item.free.alive for item in gc.get_objects())

    before, name = alive(), "sdpa_ragged_shared_offset"
    inputs = {tensor.name: array for tensor, array in recorded_inputs(resolved(name), name).items()}
    kept = plan_of(name)
    assert alive() == before + 1
    with kept:
        for _ in range(3):
            kept(inputs)
            plan_of(name)(inputs)
    assert alive() == before
