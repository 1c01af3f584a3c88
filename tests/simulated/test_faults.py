"""What happens when a kernel faults or goes wrong, which the simulated device can make happen at will."""

import functools
import os
import subprocess
import sys

import pytest

from graphjson._backends.cudnn.frontend import libraries
from graphjson._backends.cudnn.launch import autotune, device, executable
from graphjson._debug import self_test
from tests.simulated import plans
from tests.simulated.gpu import GPU, Fault
from tests.support import ROOT, cli, path_of

pytestmark = pytest.mark.gpu


def fault(*_):
    raise Fault("the test asked for it")


@pytest.mark.parametrize("stage", ["seconds", "agrees"])
def test_a_fault_ends_tuning_and_nothing_is_cached_as_tuned(monkeypatch, tmp_path, stage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("graphjson._backends.cudnn.launch.autotune.MOST_CANDIDATES", 2)
    monkeypatch.setattr("graphjson._backends.cudnn.launch.autotune._MARGIN", 2)  # so that every candidate is compared
    trial = getattr(autotune.Trials, stage)

    def faulting(self, program):
        if program is not self._untuned.program:
            monkeypatch.setattr(plans, "_compute", fault)
        return trial(self, program)

    monkeypatch.setattr(autotune.Trials, stage, faulting)
    result = cli("run", path_of("conv_bias_relu"), "--tune")
    GPU.recover()
    assert (result.status, "tuning stopped, because" in result.err) == (1, True)
    assert list(tmp_path.rglob("*.plan")) == []


def test_a_short_call_is_timed_many_to_a_launch(monkeypatch):
    monkeypatch.setattr(executable, "_SHORT_CALL_SECONDS", 1)
    GPU.calls.clear()
    result = cli("bench", path_of("pointwise_neg"))
    # One launch, one recording of a call, and one of twenty. Any launch takes 60 ms here.
    assert (GPU.calls["cudnnBackendExecute"], "3,000.0 µs" in result.out) == (22, True)


def test_bench_says_when_a_call_cannot_be_replayed(monkeypatch):
    enqueue = GPU.enqueue
    monkeypatch.setattr(GPU, "enqueue", lambda stream, work: (GPU.outside_capture(stream), enqueue(stream, work)))
    figures = dict(line.split(maxsplit=1) for line in cli("bench", path_of("pointwise_neg")).out.splitlines())
    assert figures["replay"].startswith("no: cuDNN failed to launch")


def test_a_gpu_that_does_not_open_is_no_internal_error(monkeypatch):
    def fail():
        raise RuntimeError("cudnnHandle Create failed")

    monkeypatch.setattr(device, "_device", functools.cache(device.Device))
    monkeypatch.setattr(libraries.frontend(), "create_handle", fail)
    run, doctor = cli("run", path_of("pointwise_neg")), cli("doctor", "--self-test")
    assert (run.status, "cuDNN does not start on GPU 0 (cudnnHandle Create failed)" in run.err) == (2, True)
    assert (doctor.status, "--backend cudnn         does not work: cuDNN does not start" in doctor.out) == (2, True)


@pytest.mark.parametrize(
    ("kernel", "verdicts"), [(fault, ["FAILED", "not run"]), (lambda *_: None, ["FAILED", "FAILED"])]
)
def test_the_self_test_reports_a_fault_and_a_kernel_that_writes_nothing(monkeypatch, kernel, verdicts):
    monkeypatch.setattr(self_test, "_CASES", dict(list(self_test._CASES.items())[:2]))
    monkeypatch.setattr(plans, "_compute", kernel)
    result = cli("doctor", "--self-test")
    GPU.recover()
    assert (result.status, [line[28:35].strip() for line in result.out.splitlines()[-2:]]) == (1, verdicts)


FAULTING_TESTS = """
import pytest
from tests.simulated.gpu import GPU
from tests.support import cli, path_of

pytestmark = pytest.mark.gpu

def test_faults(monkeypatch):
    GPU.fault, GPU.recover = "an illegal address", lambda: None

def test_comes_after():
    assert cli("run", path_of("pointwise_neg"), "--backend", "cudnn").status == 0
"""


def test_a_fault_does_not_fail_the_tests_after_it(tmp_path):
    (tmp_path / "test_two.py").write_text(FAULTING_TESTS)
    plugins = ["-p", "tests.conftest", "-p", "tests.simulated.plugin", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *plugins, "-n", "1", "-v", tmp_path / "test_two.py"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert any("PASSED" in line and "test_comes_after" in line for line in result.stdout.splitlines()), result.stdout
