"""Results in the hands of libraries whose streams graphjson does not know."""

import numpy as np
import pytest
from cuda.bindings import driver

from graphjson._backends.cudnn.launch.device import checked, open_device
from graphjson._backends.cudnn.launch.dlpack import _header
from tests.backends.cudnn.test_streams import SHAPE, capturing, own_stream, plan_of
from tests.simulated.gpu import GPU
from tests.simulated.test_memory import Foreign

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("either_allocator")]


def queue_copy(result, named, computing):
    """Reads a result as XLA does: it names one stream, computes on another, and lets go once the work is queued."""
    copy, capsule = Foreign(), result.__dlpack__(stream=named)
    with open_device():
        if named == -1:
            GPU.drain()
        else:
            GPU.hold_back(computing, GPU.mark(GPU.stream(named or 0)))
        checked(driver.cuMemcpyDtoDAsync(copy.values.ctypes.data, _header(capsule).data, 512, computing))
    return copy.values


def filled(value):
    array = Foreign()
    array.values[:] = value
    return array


@pytest.mark.parametrize("named", ["another stream", None, -1])
def test_a_result_is_not_reused_under_a_stream_that_its_consumer_did_not_name(named):
    plan, computing = plan_of("pointwise_neg"), GPU.new_stream()
    named = GPU.new_stream() if named == "another stream" else named
    copies = [queue_copy(plan({"x": filled(value)})["out"], named, computing) for value in range(1, 5)]
    GPU.run_all()
    assert [set(copy) for copy in copies] == [{-1}, {-2}, {-3}, {-4}]


def test_such_a_loop_never_waits_and_holds_few_results():
    plan, x, ours, theirs = plan_of("pointwise_neg"), Foreign(), GPU.new_stream(), GPU.new_stream()
    before = len(GPU.allocations)
    GPU.calls.clear()
    for _ in range(10):
        plan({"x": x}, stream=ours)["out"].__dlpack__(stream=theirs)
    assert [name for name in GPU.calls if "Synchronize" in name or name == "cuMemFree_v2"] == []
    assert len(GPU.allocations) == before + 1
    plan.close()
    assert len(GPU.allocations) == before - 1  # the workspace has gone too


def test_a_consumers_stream_may_be_destroyed_with_its_work_still_queued():
    plan = plan_of("pointwise_neg")
    result = plan({"x": Foreign()})["out"]
    with own_stream() as stream:
        copy = queue_copy(result, stream, stream)
    address = result._view.address
    del result
    plan.close()
    GPU.run_all()
    assert (set(copy), address in GPU.allocations) == ({-1}, False)


def test_a_result_may_outlive_the_stream_on_which_another_plan_read_it():
    first, second, out = plan_of("pointwise_neg"), plan_of("pointwise_neg"), Foreign()
    result = first({"x": Foreign()})["out"]
    with own_stream() as stream:
        second.bind({"x": result}, {"out": out}, stream=stream)()
    del result
    GPU.calls.clear()
    first({"x": filled(5)})
    GPU.run_all()
    assert (set(out.values), GPU.calls["cuCtxRecordEvent"]) == ({1}, 0)


def test_a_result_is_not_reused_under_a_bound_call_that_follows_the_current_stream(torch):
    first, second = plan_of("pointwise_neg"), plan_of("pointwise_neg")
    x, out = torch.ones(SHAPE, device="cuda"), torch.zeros(SHAPE, device="cuda")
    step = second.bind({"x": first({"x": x})["out"]}, {"out": out})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    del step
    first({"x": 5 * x})
    first.close()
    torch.cuda.synchronize()
    assert out.eq(1).all()


@pytest.mark.parametrize("kind", ["given", "blocking", "current"])
def test_a_capture_survives_such_a_result_being_dropped(torch, kind):
    plan, other, x, out = plan_of("pointwise_neg"), plan_of("pointwise_neg"), Foreign(), Foreign()
    result = plan({"x": x})["out"]
    address, capsule = result._view.address, result.__dlpack__(stream=GPU.new_stream())
    with own_stream(is_blocking=kind == "blocking") as stream:
        current = torch.cuda.ExternalStream(stream) if kind == "current" else torch.cuda.Stream()
        with torch.cuda.stream(current), capturing(stream) as replay:
            del result, capsule
            plan({"x": x}, {"out": out}, stream=stream)
            if kind != "given":
                other.close()
        replay()
    other.close()
    assert (np.all(out.values == -1), address in GPU.allocations) == (True, False)


def test_jax_is_asked_for_no_ordering_that_a_capture_forbids():
    class ArrayImpl(Foreign):
        __module__ = "jaxlib._jax"

        def __dlpack__(self, stream):
            """JAX takes any number for a handle, and makes that stream wait."""
            if stream is not None:
                GPU.hold_back(stream, GPU.mark(GPU.stream(GPU.new_stream())))
            return super().__dlpack__()

    plan, out = plan_of("pointwise_neg"), Foreign()
    with own_stream() as stream:
        with capturing(stream) as replay:
            plan({"x": ArrayImpl()}, {"out": out}, stream=stream)
        replay()
    assert set(out.values) == {-1}
