"""What the launch code asks of the driver, which only the simulated device can count."""

import gc
import threading
import weakref

import numpy as np
import pytest
from cuda.bindings import driver

import graphjson
from graphjson._backends.cudnn.launch.dlpack import ArrayView, GpuArray, borrow
from graphjson._backends.cudnn.launch.executable import Executable
from graphjson._backends.interface import CUDA
from tests.backends.cudnn.test_streams import SHAPE, plan_of, plan_with_workspace
from tests.simulated import kernels
from tests.simulated.gpu import GLOBAL, GPU, Capture

pytestmark = pytest.mark.gpu


class Foreign:
    """An array of ones in GPU memory, of a library that has no current stream."""

    def __init__(self):
        self.values = GPU.bytes_at(address := GPU.allocate(512), 512, "a test").view(np.float32)
        self.values[:] = 1
        self._view = ArrayView(address, (CUDA, 0), "FLOAT", SHAPE, (64, 16, 1), self.values)

    def __dlpack_device__(self):
        return self._view.device

    def __dlpack__(self, **options):
        return GpuArray(self._view, lambda stream: None).__dlpack__(**options)


def test_a_loop_of_plain_calls_never_waits_and_holds_few_results(torch):
    plan, x = plan_of("pointwise_neg"), torch.ones(SHAPE, device="cuda")
    result = plan({"x": x})["out"]
    before = len(GPU.allocations)
    GPU.calls.clear()
    for _ in range(10):
        result = plan({"x": x})["out"]
    assert [name for name in GPU.calls if "Synchronize" in name or name == "cuMemGetInfo_v2"] == []
    assert (GPU.calls["cuMemFreeAsync"], len(GPU.allocations)) == (10, before)
    assert torch.from_dlpack(result).eq(-1).all()


def test_a_free_that_a_capture_put_off_is_made_up_for(torch):
    plan, x, stream = plan_of("pointwise_neg"), torch.ones(SHAPE, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        result = plan({"x": x})["out"]
    address = result._view.address
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        del result
        assert address in GPU.allocations
    plan.close()
    assert address not in GPU.allocations


def test_a_forgotten_plans_code_is_unloaded_by_the_next_compilation():
    gc.collect()
    plan_of("pointwise_neg").close()
    before = len(kernels.MODULES)
    plan_with_workspace()
    assert len(kernels.MODULES) > before
    plan_of("pointwise_neg")
    assert len(kernels.MODULES) == before


def test_another_threads_capture_survives_our_calls():
    plan, (stream, capture) = plan_with_workspace(), (GPU.stream(GPU.new_stream()), Capture(GLOBAL))
    stream.capture = capture
    thread = threading.Thread(target=lambda: [plan({"x": Foreign()}) for _ in range(3)] and plan.close())
    thread.start()
    thread.join()
    stream.capture = None
    assert (capture.is_spoiled, plan._release.alive) == (False, False)


def test_a_result_that_is_collected_while_a_call_is_recorded_does_not_end_replay(monkeypatch):
    plan, x, out = plan_of("pointwise_neg"), Foreign(), Foreign()
    results, step, enqueue = [plan({"x": x})], plan.bind({"x": x}, {"out": out}), Executable._enqueue
    step()
    monkeypatch.setattr(Executable, "_enqueue", lambda *arguments: (results.clear(), enqueue(*arguments)))
    for _ in range(3):
        step()
    assert (results, plan._session.executable.replay_count, set(out.values)) == ([], 3, {-1})


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_temporary_input_lives_until_its_kernel_has_run_on_the_given_stream(is_bound):
    plan, x, out, stream = plan_of("pointwise_neg"), Foreign(), Foreign(), GPU.new_stream()
    memory = weakref.ref(x.values)
    if is_bound:
        plan.bind({"x": x}, {"out": out}, stream=stream)()
    else:
        plan({"x": x}, {"out": out}, stream=stream)
    del x
    assert memory() is not None
    driver.cuStreamSynchronize(stream)
    plan.close()
    assert memory() is None


def test_a_given_stream_may_be_destroyed_before_the_result_and_the_plan():
    plan, stream = plan_with_workspace(), GPU.new_stream()
    before = len(GPU.allocations)
    result = plan({"x": Foreign()}, stream=stream)
    driver.cuStreamDestroy(stream)
    del result
    plan.close()
    assert len(GPU.allocations) <= before


def test_jax_is_given_a_result_without_gaps():
    graph = graphjson.Graph()
    graph.output(-graph.tensor(SHAPE, "x"), "out").stride = (128, 32, 1)
    x = type("ArrayImpl", (Foreign,), {"__module__": "jaxlib._jax"})()
    view = borrow(graphjson.run(graph, {"x": x})["out"], 0)
    assert (view.strides, set(GPU.bytes_at(view.address, 512, "a test").view(np.float32))) == ((64, 16, 1), {-1})


@pytest.mark.parametrize(("gibibytes", "words"), [(8, r"too full(.|\n)*empty_cache"), (128, "the graph is too large")])
def test_a_full_gpu_is_told_from_a_graph_that_is_too_large(gibibytes, words):
    graph = graphjson.Graph()
    x = graph.tensor(SHAPE, "x")
    graph.output(-x, "out").stride = (gibibytes * 2**28, 16, 1)
    with pytest.raises(graphjson.GraphError, match=f"GJ707.*{words}"):
        graphjson.run(graph, {"x": Foreign()})


def test_a_plan_from_the_cache_does_not_wait_for_other_work():
    plan_of("pointwise_neg").close()
    finished = []
    GPU.stream(GPU.new_stream()).queue.append(lambda: finished.append(True))
    plan = plan_of("pointwise_neg")
    assert finished == []
    assert (plan({"x": np.ones(SHAPE)})["out"] == -1).all()


def test_a_plan_from_the_cache_leaves_no_capture_open_on_a_full_gpu(monkeypatch):
    plan_of("pointwise_neg").close()
    monkeypatch.setattr("tests.simulated.gpu.FREE_BYTES", 1 << 19)
    with plan_of("pointwise_neg") as plan:
        assert GPU.captures() == []
        assert (plan({"x": np.ones(SHAPE)})["out"] == -1).all()
