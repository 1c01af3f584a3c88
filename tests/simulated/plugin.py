"""`pytest -p tests.simulated.plugin` runs the `gpu` tests on the simulated device."""

import contextlib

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
