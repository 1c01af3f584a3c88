"""Threads change no result, and leave nothing behind."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import threadpoolctl

import graphjson
from graphjson._arrays import loops
from tests.compare import workloads

LARGE = 2**18


def blas_threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def three_cores():
    if not blas_threads():
        pytest.skip("NumPy's BLAS cannot be limited")
    with threadpoolctl.threadpool_limits(3, "blas"):
        yield
        assert blas_threads() == {3}


def run(work, count=20, size=LARGE):
    return list(loops.in_threads(work, range(count), size, "test", "item"))


def test_threads_take_the_place_of_those_of_blas():
    together = threading.Barrier(3, timeout=60)

    def work(item):
        together.wait()
        return item, blas_threads(), np.geterr()["divide"], run(lambda _: threading.get_ident()), threading.get_ident()

    with np.errstate(divide="ignore"):
        found = run(work, 6)

    assert [each[:3] for each in found] == [(item, {1}, "ignore") for item in range(6)]
    assert len({thread for *_, thread in found}) == 3
    assert all(set(nested) == {thread} for *_, nested, thread in found)


@pytest.mark.parametrize(("size", "memory", "cores"), [(100, 2**40, 3), (LARGE, 2**30, 3), (LARGE, 2**40, 1)])
def test_small_work_little_memory_and_one_core_start_no_thread(size, memory, cores, monkeypatch):
    monkeypatch.setattr(loops, "host_memory", lambda: memory)
    with threadpoolctl.threadpool_limits(cores, "blas"):
        assert set(run(lambda _: threading.get_ident(), size=size)) == {threading.get_ident()}


@pytest.mark.parametrize("in_worker", [True, False])
def test_an_interruption_drops_the_rest(in_worker):
    started, before = [], threading.active_count()

    def work(item):
        started.append(item)
        if in_worker:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for _ in loops.in_threads(work, range(1000), LARGE, "test", "item"):
            raise KeyboardInterrupt

    assert len(started) <= 6
    assert threading.active_count() == before


def with_bias_gradient():
    graph = graphjson.Graph(io_data_type="HALF")
    data = [graph.tensor([2, 2, 140, 8], name) for name in ("q", "k", "v", "o", "do")]
    stats = graph.tensor([2, 2, 140, 1], "stats", data_type="FLOAT")
    bias, dbias = (graph.tensor([1, 1, 140, 140], name) for name in ("bias", "dbias"))
    for name, result in zip("qkv", graph.sdpa_backward(*data, stats, bias=bias, dbias=dbias), strict=True):
        graph.output(result, f"d{name}")
    return graph


GRAPHS = {
    "screened": lambda: workloads.attention((1, 2, 1024, 8), kv_heads=1, use_causal_mask=True),
    "grouped backward": lambda: workloads.attention((2, 4, 200, 8), kv_heads=2, backward=True, padded=True),
    "bias gradient": with_bias_gradient,
    "dropout": lambda: workloads.attention((2, 2, 200, 8), rate=0.25),
    "convolution": lambda: workloads.convolution([5, 8, 48, 48], 8),
    "image gradient": lambda: workloads.convolution([5, 8, 48, 48], 8, kind="dgrad", stride=2, groups=2),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_results_and_reports_are_those_of_one_thread(name, monkeypatch):
    graph, found = GRAPHS[name](), []
    inputs = graphjson.random_inputs(graph)
    for elements in (2**62, 1):
        monkeypatch.setattr(loops, "_ELEMENTS_FOR_EACH_THREAD", elements)
        outputs = workloads.reference(graph, inputs)
        got = {key: workloads.changed(array, lambda x: x * np.where(x > 1, 1.1, 1)) for key, array in outputs.items()}
        reports = [str(graphjson.compare(graph, got, inputs=inputs, sample=sample)) for sample in (False, True)]
        found.append([*reports, *(array.tobytes() for array in outputs.values())])

    assert found[0] == found[1]


LOADING_LIBRARIES = """
import _ctypes, shutil, sys, threading
from graphjson._arrays import loops

def load():
    for n in range(200):
        _ctypes.dlopen(shutil.copy(sys.argv[1], f"./{n}.so"))

(loader := threading.Thread(target=load)).start()
while loader.is_alive():
    loops._blas.cache_clear()
    print(loops._blas_threads())
"""


def test_finding_blas_does_not_deadlock_with_a_thread_that_imports(tmp_path):
    command = sys.executable, "-c", LOADING_LIBRARIES, np.random._sfc64.__file__
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(set(done.stdout.split())) == 1
