"""Times reading, checking and writing documents, beside cudnn-frontend in the same run. It needs no GPU."""

import gc
import os
import platform
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Any, NamedTuple

import graphjson
from benchmarks.documents import ATTENTION, chain, real_graphs, recorded_logs

_LEAST_ROUNDS, _LEAST_SECONDS = 7, 5
_LOG_TARGET = 300
_FILES, _LOG_MEGABYTES, _NODES = 1_000, 1_000, 100_000
_Job = Callable[[], object]
_Clock = Callable[[], float]

_IMPORT_FRONTEND = """
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("cudart")
import cudnn
"""
_FRONTEND_SCRIPT = f"""{_IMPORT_FRONTEND}
import sys
for path in sys.argv[1:]:
    graph = cudnn._pybind_module.backend_graph(sm_version=90)
    graph.deserialize(open(path).read())
    graph.validate()
"""
_OURS, _THEIRS = (sys.executable, "-m", "graphjson"), (sys.executable, "-c", _FRONTEND_SCRIPT)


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


def _processor_time() -> float:
    """Returns the seconds that this process and its finished children have run, which other programs barely affect."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return process_time() + children.ru_utime + children.ru_stime


def _milliseconds(job: _Job, clock: _Clock = _processor_time) -> float:
    """Returns the time of one call. Freeing what the job returns is not timed."""
    gc.collect()
    start = clock()
    _result = job()
    return (clock() - start) * 1000


def median_round(one_round: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """Returns the two times of the round whose ratio is the median.

    A shared machine changes speed within seconds, so only times that were taken back to back are compared.
    """
    one_round()  # to warm up
    rounds, deadline = [one_round()], perf_counter() + _LEAST_SECONDS
    while len(rounds) < _LEAST_ROUNDS or perf_counter() < deadline:
        rounds += one_round(), one_round()  # an odd number of rounds has a middle one
    return _median_ratio(rounds)


def _median_ratio(rounds: list[tuple[float, float]]) -> tuple[float, float]:
    return sorted(rounds, key=lambda times: times[0] / times[1])[len(rounds) // 2]


def interleaved(ours: _Job, beside: _Job, clock: _Clock = _processor_time) -> tuple[float, float]:
    """Returns the milliseconds of one call of each job."""
    return median_round(lambda: (_milliseconds(ours, clock), _milliseconds(beside, clock)))


def _ours(text: str) -> graphjson.Graph:
    graph = graphjson.loads(text)
    assert all(finding.severity != "error" for finding in graphjson.validate(graph))
    return graph


def _theirs(text: str) -> Any:
    graph = sys.modules["cudnn"]._pybind_module.backend_graph(sm_version=90)
    graph.deserialize(text)
    graph.validate()
    return graph


def _frontend_accepts(text: str) -> bool:
    try:
        repr(_theirs(text))
    except Exception:  # it raises several unrelated types
        return False
    return True


def _run(folder: Path, *command: str | Path) -> bytes:
    """Runs a command that must succeed. Both sides keep bytecode in `folder`, as an installed package has it."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    return subprocess.run(command, check=True, capture_output=True, env=environment).stdout


def _peak_memory(folder: Path, *command: str | Path) -> float:
    """Returns a command's peak memory in MB."""
    # A child starts from its parent's peak, so a small launcher stands between this process and the measured one.
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    report = "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(_run(folder, sys.executable, "-c", launcher + report, *command).split()[-1]) * 1024 / 1e6


def _in_process(texts: list[str]) -> Iterator[Row]:
    def per_graph(work: str, ours: _Job, theirs: _Job, target: float | None = None) -> Row:
        first, second = (total / len(texts) for total in interleaved(ours, theirs))
        return Row(f"{work}, mean of {len(texts)} real graphs", first, second, "ms", target)

    yield per_graph("`loads` and `validate`", lambda: list(map(_ours, texts)), lambda: list(map(_theirs, texts)), 2.6)
    ours, theirs = list(map(_ours, texts)), list(map(_theirs, texts))
    yield per_graph("`dumps`", lambda: list(map(graphjson.dumps, ours)), lambda: list(map(repr, theirs)))


def _whole_processes(folder: Path, texts: list[str]) -> Iterator[Row]:
    files = [folder / f"{index}.json" for index in range(_FILES)]
    for path, text in zip(files, islice(cycle(texts), _FILES), strict=True):
        path.write_text(text)
    for work, paths, target in (("one file", [ATTENTION], 1.35), (f"{_FILES:,} files", files, None)):
        ours, theirs = partial(_run, folder, *_OURS, "validate", *paths), partial(_run, folder, *_THEIRS, *paths)
        yield Row(f"The whole process, {work}", *interleaved(ours, theirs), "ms", target)


def _cpu_seconds(*command: str | Path) -> float:
    """Returns the CPU time of a command that may have findings."""
    start = _processor_time()
    assert subprocess.run(command, capture_output=True).returncode in (0, 1)
    return _processor_time() - start


def _extract(folder: Path) -> Iterator[str]:
    log = folder / "long.log"
    for name, text in recorded_logs().items():
        with log.open("wb") as stream:
            stream.writelines([text] * (_LOG_MEGABYTES * 10**6 // len(text)))
        command = (*_OURS, "extract", log, "--offset-type", "int32", "-o", folder / "extracted")
        speed = log.stat().st_size / 1e6 / median(_cpu_seconds(*command) for _ in range(3))
        verdict = "met" if speed >= _LOG_TARGET else "**missed**"
        yield f"| `extract`, {name} | {_figure(speed)} MB/s | | | {_LOG_TARGET} MB/s, {verdict} |"
    log.unlink()


def _long_chain(folder: Path) -> Iterator[Row]:
    large, small, path = chain(_NODES), chain(_NODES // 10), folder / "chain.json"
    jobs = partial(_ours, large), partial(_theirs, large), lambda: [_ours(small) for _ in range(10)]
    rounds = [[_milliseconds(job) for job in jobs] for _ in range(3)]
    yield Row(f"`loads` and `validate`, {_NODES:,} nodes", *_median_ratio([(a, b) for a, b, _ in rounds]), "ms", 1.5)
    growth = _median_ratio([(a, c) for a, _, c in rounds])
    yield Row(f"The same, beside ten times {_NODES // 10:,} nodes", *growth, "ms", 1.2)
    path.write_text(large)
    peaks = _peak_memory(folder, *_OURS, "validate", path), _peak_memory(folder, *_THEIRS, path)
    yield Row(f"Peak memory, {_NODES:,} nodes", *peaks, "MB", 1)


def rows() -> Iterator[Row | str]:
    exec(_IMPORT_FRONTEND, {})
    texts = list(filter(_frontend_accepts, real_graphs()))
    yield from _in_process(texts)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _whole_processes(folder, texts)
        yield from _extract(folder)
        yield from _long_chain(folder)


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in described if line.startswith("model name")), platform.machine())


def main() -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("pydantic", "jiter", "nvidia-cudnn-frontend"))
    print(f"{_processor()}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}\n")
    print("| Work | graphjson | Beside | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows():
        print(row, flush=True)


if __name__ == "__main__":
    main()
