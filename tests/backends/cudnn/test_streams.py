"""Streams, the caller's CUDA graphs, and how long memory lives."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import graphjson
from tests.backends.cudnn.support import recorded_inputs
from tests.support import path_of, resolved

pytestmark = pytest.mark.gpu

SHAPE = (2, 4, 16)
RAGGED = "sdpa_ragged_shared_offset"


def plan_of(name):
    return graphjson.compile(graphjson.load(path_of(name)), backend="cudnn")


def plan_with_workspace():
    """out = x - the sum of x, which two generated kernels compute with the sum in the workspace between them."""
    graph = graphjson.Graph()
    x = graph.tensor(SHAPE, "x")
    graph.output(x - graph.reduction(x, mode="ADD", dim=[1, 1, 1]), "out")
    return graphjson.compile(graph, backend="cudnn")


@contextlib.contextmanager
def own_stream(is_blocking=False):
    """The handle of a stream that belongs to no library, and is destroyed afterwards."""
    from cuda.bindings import driver

    from graphjson._backends.cudnn.launch.device import checked, open_device

    with open_device():
        stream = int(checked(driver.cuStreamCreate(int(not is_blocking))))
    try:
        yield stream
    finally:
        checked(driver.cuStreamDestroy(stream))


@contextlib.contextmanager
def capturing(stream):
    """Captures a stream without telling PyTorch. It yields a function that replays the graph, later, and waits."""
    from cuda.bindings import driver

    from graphjson._backends.cudnn.launch.device import checked, open_device

    def replay():
        with open_device() as device:
            instance = checked(driver.cuGraphInstantiate(graph, 0))
            checked(driver.cuGraphLaunch(instance, stream))
            device.wait_for(stream)

    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        yield replay
    finally:
        captured = driver.cuStreamEndCapture(stream)
    graph = checked(captured)


#: A plan, and its result where x holds 1 everywhere.
PLANS = {"cudnn": (lambda: plan_of("pointwise_neg"), -1), "kernels": (plan_with_workspace, -127)}
each_plan = pytest.mark.parametrize(("make", "factor"), PLANS.values(), ids=PLANS)


@pytest.fixture
def x(torch):
    return torch.ones(SHAPE, device="cuda")


@pytest.fixture
def out(torch):
    return torch.zeros(SHAPE, device="cuda")


@each_plan
@pytest.mark.parametrize("warm_up_calls", [0, 3])
def test_a_bound_call_is_captured_on_pytorchs_own_stream(torch, x, out, make, factor, warm_up_calls):
    step, recording = make().bind({"x": x}, {"out": out}), torch.cuda.CUDAGraph()
    for _ in range(warm_up_calls):
        step()
    out.zero_()
    with torch.cuda.graph(recording):
        step()
    torch.cuda.synchronize()
    assert not out.any()
    for value in (2, 3):
        x.fill_(value)
        recording.replay()
        assert out.eq(factor * value).all()


@each_plan
def test_a_bound_call_follows_the_current_stream(torch, x, out, make, factor):
    step = make().bind({"x": x}, {"out": out})
    torch.cuda.synchronize()
    for value in (2, 3, 4):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            step()
            assert out.eq(factor * value).all()


@each_plan
def test_a_captured_call_outlives_its_plan(torch, x, out, make, factor):
    recording = torch.cuda.CUDAGraph()
    with make() as plan, torch.cuda.graph(recording):
        plan.bind({"x": x}, {"out": out})()
    del plan
    gc.collect()
    plan_of("pointwise_add").close()  # this unloads whatever may be unloaded
    recording.replay()
    assert out.eq(factor).all()


def test_results_and_plans_may_be_dropped_during_a_capture(torch, x, out):
    plan, recording, closed = plan_of("pointwise_neg"), torch.cuda.CUDAGraph(), plan_with_workspace()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        earlier = [plan({"x": x})["out"], torch.from_dlpack(plan({"x": x})["out"]), plan_with_workspace()]
    with torch.cuda.graph(recording, stream=stream):
        plan({"x": x}, {"out": out})
        earlier.clear()
        gc.collect()
        closed.close()
    recording.replay()
    assert out.eq(-1).all()


def test_plain_calls_that_allocate_their_results_can_be_captured(torch, x):
    first, second, recording = plan_of("pointwise_neg"), plan_with_workspace(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        result = torch.from_dlpack(second({"x": first({"x": x})["out"]})["out"])
    gc.collect()
    for value in (2, 3):
        x.fill_(value)
        recording.replay()
        assert result.eq(127 * value).all()


@pytest.mark.parametrize("is_bound", [False, True])
def test_ragged_attention_can_be_captured(torch, is_bound):
    arrays = {tensor.name: np.array(array) for tensor, array in recorded_inputs(resolved(RAGGED), RAGGED).items()}
    inputs = {name: torch.tensor(array.ravel(), device="cuda") for name, array in arrays.items()}
    plan, outputs, recording = plan_of(RAGGED), {"o": torch.zeros_like(inputs["q"])}, torch.cuda.CUDAGraph()
    step = plan.bind(inputs, outputs) if is_bound else lambda: plan(inputs, outputs)
    with torch.cuda.graph(recording):
        step()
        with pytest.raises(graphjson.GraphError, match=r'"o".* cannot be read while a CUDA graph is recorded'):
            plan(inputs)
    recording.replay()
    np.testing.assert_array_equal(outputs["o"].cpu().numpy(), plan(arrays)["o"])


def test_a_host_array_is_refused_during_a_capture_which_goes_on(torch, x, out):
    plan, recording, on_host = plan_of("pointwise_sub"), torch.cuda.CUDAGraph(), np.ones(SHAPE, np.float32)
    y = 3 * x
    with torch.cuda.graph(recording):
        for inputs, outputs in [({"x": x, "y": on_host}, {"out": out}), ({"x": x, "y": y}, {"out": on_host})]:
            with pytest.raises(graphjson.GraphError, match="is on the host"):
                plan(inputs, outputs)
        plan({"x": x, "y": y}, {"out": out})
    recording.replay()
    assert out.eq(-2).all()


def test_a_result_is_not_freed_under_the_stream_that_reads_it(torch, x, out):
    plan, reader = plan_of("pointwise_neg"), torch.cuda.Stream()
    torch.cuda.synchronize()
    result = plan({"x": x})["out"]
    with torch.cuda.stream(reader):
        torch.cuda._sleep(20_000_000)
        plan({"x": torch.from_dlpack(result)}, {"out": out})
    del result
    plan({"x": 5 * x})
    torch.cuda.synchronize()
    assert out.eq(1).all()


def test_calls_on_two_streams_take_turns_with_the_workspace(torch, x, out):
    plan, middle, streams = plan_with_workspace(), torch.zeros_like(x), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(20_000_000)
        plan({"x": x}, {"out": middle})
    with torch.cuda.stream(streams[1]):
        plan({"x": middle}, {"out": out})
        assert out.eq(127**2).all()


@each_plan
@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_stream_that_is_not_pytorchs_current_one_can_be_captured(torch, x, out, make, factor, is_blocking):
    plan = make()
    torch.cuda.synchronize()
    with own_stream(is_blocking) as stream:
        with capturing(stream) as replay:
            plan({"x": x}, {"out": out}, stream=stream)
            middle = plan({"x": x}, stream=stream)["out"]
            plan.bind({"x": middle}, {"out": out}, stream=stream)()
        assert not out.any()
        x.fill_(2)
        torch.cuda.synchronize()
        replay()
    assert out.eq(2 * factor**2).all()


def test_a_given_stream_follows_pytorchs_current_one(torch, x, out):
    first, second, middle = plan_of("pointwise_neg"), plan_with_workspace(), torch.zeros_like(x)
    with own_stream() as stream:
        torch.cuda._sleep(20_000_000)
        first({"x": x}, {"out": middle})
        second({"x": middle}, {"out": out}, stream=stream)
        second.close()
    assert out.eq(127).all()


@pytest.mark.real_gpu
def test_a_given_stream_follows_pytorchs_within_one_capture(torch, x, out):
    plan, recording, side = plan_of("pointwise_neg"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(recording):
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(20_000_000)
        x.fill_(3)
        plan({"x": x}, {"out": out}, stream=side)
        torch.cuda.current_stream().wait_stream(side)
    recording.replay()
    assert out.eq(-3).all()


def test_an_external_stream_of_pytorchs_may_be_destroyed_before_its_results(torch, x, out):
    plan = plan_of("pointwise_neg")
    torch.cuda.synchronize()
    with own_stream() as stream, torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        results = [plan({"x": x})["out"], torch.from_dlpack(plan({"x": x})["out"])]
        plan({"x": results[1]}, {"out": out})
    results.clear()
    plan({"x": 5 * x})
    plan.close()
    assert out.eq(1).all()


def test_a_stream_that_has_a_destroyed_ones_handle_still_waits_its_turn(torch, x, out):
    plan, middle = plan_with_workspace(), torch.zeros_like(x)
    torch.cuda.synchronize()
    with own_stream() as stream:
        plan({"x": x}, {"out": middle}, stream=stream)
    with own_stream() as stream:
        plan({"x": middle}, {"out": out}, stream=stream)
    plan.close()
    assert out.eq(127**2).all()


def test_compiling_leaves_a_threads_current_gpu_alone():
    from cuda.bindings import driver

    def work():
        with graphjson.compile(graphjson.load(path_of("pointwise_neg")), backend="cudnn", device=last, cache=False):
            found.append(driver.cuCtxGetDevice()[0])

    driver.cuInit(0)
    last, found = driver.cuDeviceGetCount()[1] - 1, []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert found == [driver.CUresult.CUDA_ERROR_INVALID_CONTEXT]


def test_pytorchs_pairs_of_4_bit_floats_are_taken_as_their_bytes(torch):
    from graphjson._backends.cudnn.launch.arguments import checked_size
    from graphjson._backends.cudnn.launch.dlpack import borrow

    graph = graphjson.Graph()
    tensor = graph.tensor([1, 4, 32], data_type="FP4_E2M1")
    array = torch.zeros(4, 16, dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2)
    assert checked_size(graph, tensor, borrow(array, 0), 0) == 64
