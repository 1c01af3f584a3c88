"""Reading, checking and writing documents, beside cudnn-frontend in the same run. Needs no GPU."""

import gc
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import Any, NamedTuple

import graphjson
from benchmarks.documents import ATTENTION, chain

_LEAST_ROUNDS, _LEAST_SECONDS = 7, 5
#: Small documents are timed in batches of about this many nodes, which the clock can resolve.
_NODES_PER_BATCH = 1_000
_SMALL_FILES = 1_000
_Job = Callable[[], object]

_IMPORT_FRONTEND = """
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("cudart")
import cudnn
"""
_FRONTEND_SCRIPT = f"""{_IMPORT_FRONTEND}
import sys
graph = cudnn._pybind_module.backend_graph(sm_version=90)
graph.deserialize(open(sys.argv[1]).read())
graph.validate()
"""


class Row(NamedTuple):
    work: str
    ours: float
    beside: float
    unit: str
    target: float | None

    def __str__(self) -> str:
        ratio = self.ours / self.beside
        verdict = (
            "none" if self.target is None else f"{self.target:g}, {'met' if ratio <= self.target else '**missed**'}"
        )
        ours, beside = (f"{_figure(value)} {self.unit}" for value in (self.ours, self.beside))
        return f"| {self.work} | {ours} | {beside} | {ratio:.2f} | {verdict} |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _milliseconds(job: _Job, calls: int) -> float:
    """Of one call. Freeing what the job returns is not timed."""
    gc.collect()
    start = perf_counter()
    results = [job() for _ in range(calls)]
    return (perf_counter() - start) * 1000 / len(results)


def median_round(one_round: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """The two times of the round whose ratio is the median.

    A shared machine changes speed within seconds, so only times that were taken back to back are compared.
    """
    one_round()  # to warm up
    rounds, deadline = [one_round()], perf_counter() + _LEAST_SECONDS
    while len(rounds) < _LEAST_ROUNDS or perf_counter() < deadline:
        rounds += one_round(), one_round()  # an odd number of rounds has a middle one
    return sorted(rounds, key=lambda times: times[0] / times[1])[len(rounds) // 2]


def interleaved(ours: _Job, beside: _Job, *, calls: int = 1, repeats: int = 1) -> tuple[float, float]:
    """The milliseconds of one call of each job. A much shorter `beside` is averaged over `repeats`."""
    return median_round(
        lambda: (_milliseconds(ours, calls), mean(_milliseconds(beside, calls) for _ in range(repeats)))
    )


def _ours(text: str) -> graphjson.Graph:
    graph = graphjson.loads(text)
    assert not graphjson.validate(graph)
    return graph


def _theirs(text: str) -> Any:
    graph = sys.modules["cudnn"]._pybind_module.backend_graph(sm_version=90)
    graph.deserialize(text)
    graph.validate()
    return graph


def _read_and_write(name: str, text: str, nodes: int, targets: tuple[float | None, float | None]) -> tuple[Row, Row]:
    calls = max(1, _NODES_PER_BATCH // nodes)
    reading = interleaved(lambda: _ours(text), lambda: _theirs(text), calls=calls)
    ours, theirs = _ours(text), _theirs(text)
    writing = interleaved(lambda: graphjson.dumps(ours), lambda: repr(theirs), calls=calls)
    return (
        Row(f"`loads` and every check, {name}", *reading, "ms", targets[0]),
        Row(f"`dumps`, {name}", *writing, "ms", targets[1]),
    )


def _build(nodes: int) -> graphjson.Graph:
    graph = graphjson.Graph()
    value = graph.tensor([2, 4, 16], "x")
    for _ in range(nodes // 2):
        value = graph.relu(value + graph.tensor([2, 4, 16]))
    graph.output(value)
    return graph


def _growth(work: str, job: Callable[[Any], object], large_and_small: Iterable[object]) -> Row:
    large, small = interleaved(*(partial(job, argument) for argument in large_and_small), repeats=10)
    return Row(f"Growth of {work}: 100,000 nodes beside 10,000", large, small, "ms", 12)


def _peak_memory(*command: str | Path) -> float:
    """Runs a command that must succeed, and gives its peak memory in MB."""
    # A child starts from its parent's peak, so a small launcher stands between this process and the measured one.
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    report = "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", launcher + report, *command], check=True, capture_output=True)
    return int(done.stdout.split()[-1]) * 1024 / 1e6


def _processes(folder: Path, largest: str) -> Iterator[Row]:
    ours, theirs = (sys.executable, "-m", "graphjson", "validate"), (sys.executable, "-c", _FRONTEND_SCRIPT)
    large, many = folder / "large.json", folder / "many"
    large.write_text(largest)
    many.mkdir()
    for index in range(_SMALL_FILES):
        shutil.copy(ATTENTION, many / f"{index}.json")
    yield Row("Peak memory, 100,000 nodes", _peak_memory(*ours, large), _peak_memory(*theirs, large), "MB", 1)

    one, peer, all_files = (
        partial(subprocess.run, command, check=True, capture_output=True)
        for command in [(*ours, ATTENTION), (*theirs, ATTENTION), (*ours, many)]
    )
    yield Row("The whole process, one small file", *interleaved(one, peer), "ms", 3.5)
    yield Row(f"{_SMALL_FILES:,} small files in one call, beside one file", *interleaved(all_files, one), "ms", 4)


def rows() -> Iterator[Row]:
    exec(_IMPORT_FRONTEND, {})
    chains = {nodes: chain(nodes) for nodes in (1_000, 10_000, 100_000)}
    pairs = [_read_and_write("ragged attention", ATTENTION.read_text(), 10, (1, 1))]
    pairs += [_read_and_write(f"{nodes:,} nodes", text, nodes, (0.75, 0.5)) for nodes, text in chains.items()]
    pairs += [
        _read_and_write(f"{nodes:,} nodes left to inference", chain(nodes, inferred=False), nodes, (0.75, 0.5))
        for nodes in chains
    ]
    pairs.append(_read_and_write("10,000 nodes, no two alike", chain(10_000, all_different=True), 10_000, (None, None)))
    for column in zip(*pairs, strict=True):
        yield from column
    sizes = (100_000, 10_000)
    yield _growth("`loads` and every check", _ours, [chains[nodes] for nodes in sizes])
    yield _growth("`dumps`", graphjson.dumps, [_ours(chains[nodes]) for nodes in sizes])
    yield _growth("the builder", _build, sizes)
    with tempfile.TemporaryDirectory() as folder:
        yield from _processes(Path(folder), chains[100_000])


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in described if line.startswith("model name")), platform.machine())


def main() -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("pydantic", "nvidia-cudnn-frontend"))
    print(f"{_processor()}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}\n")
    print("| Work | graphjson | Beside | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows():
        print(row, flush=True)


if __name__ == "__main__":
    main()
