"""The drivers of CUDA 12.0 to 12.4 lack two functions that later ones have."""

import pytest
from cuda.bindings import driver

from graphjson._backends.cudnn.launch.device import open_device
from tests.backends.cudnn.test_streams import plan_of
from tests.simulated.gpu import GPU
from tests.simulated.test_consumers import filled, queue_copy

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _driver_535(monkeypatch):
    monkeypatch.setattr(open_device(), "driver_version", 12020)
    for name in ("cuCtxRecordEvent", "cuEventElapsedTime"):
        monkeypatch.delattr(driver, name)


def test_a_result_is_not_reused_under_a_stream_that_its_consumer_did_not_name():
    plan, computing = plan_of("pointwise_neg"), GPU.new_stream()
    copies = [queue_copy(plan({"x": filled(value)})["out"], None, computing) for value in range(1, 5)]
    GPU.run_all()
    assert [set(copy) for copy in copies] == [{-1}, {-2}, {-3}, {-4}]


def test_launches_are_timed():
    with open_device() as device:
        assert device.median_seconds(lambda: None) > 0
