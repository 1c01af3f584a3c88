"""`pytest -p tests.simulated.plugin` runs the `gpu` tests on the simulated device."""

import contextlib
import functools
import gc

import pytest

from tests.simulated import install
from tests.simulated.gpu import GPU, Failure


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("These tests ran on a simulated device. They are not GPU results.")


def pytest_collection(session):
    """Only the processes that run tests pay for this."""
    if not session.config.pluginmanager.has_plugin("dsession"):
        install()


@pytest.fixture(autouse=True)
def _sound_device():
    """Work that a test left queued must be sound too."""
    yield
    with contextlib.suppress(Failure):
        GPU.run_all()
    problems = [*GPU.misuses, *filter(None, [GPU.fault])]
    GPU.recover()
    assert problems == []


@pytest.fixture
def no_memory_pools(monkeypatch):
    """The test gets a GPU without pools, which is opened anew."""
    from graphjson._backends.cudnn.launch import device, executable

    monkeypatch.setattr(GPU, "has_memory_pools", False)
    monkeypatch.setattr(device, "_device", functools.cache(device.Device))
    yield
    gc.collect()  # what it freed later would count against another test
    executable.unload_retired(device.open_device())


@pytest.fixture(params=["pools", "no pools"])
def either_allocator(request):
    from graphjson._backends.cudnn.launch import device, executable

    if request.param == "no pools":
        request.getfixturevalue("no_memory_pools")
    gc.collect()
    executable.unload_retired(device.open_device())
