"""The tests of whether a candidate still fails. Each runs it in another process, under a time limit."""

import math
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.tensor_files import encode_tensors
from graphjson._debug.ask import ask, new_worker
from graphjson._debug.reduce.bisection import Attempt
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.probes import Symptom, mismatch, nonfinite, refusal_in
from graphjson._debug.reduce.sources import Sources
from graphjson._debug.trial import require_backend
from graphjson._diagnostics import GraphError
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Graph, element_count
from graphjson._os.isolation import Crash, Worker
from graphjson._os.stopping import run_command, scratch_folder
from graphjson._serde.json_text import render
from graphjson._serde.writer import serialize

FILE_NAMES = "graph.json", "inputs.safetensors"
#: The contents of those files.
Files = tuple[bytes, bytes]

_FIRST_SECONDS, _LEAST_SECONDS, _SLOWDOWN = 1800, 30, 10
_SHOWN_OUTPUT = 2000
#: A refusal needs no inputs, so random ones are written only for a graph with at most this many elements.
_MOST_UNNEEDED = 2**24


def encoded(case: Case) -> Files:
    keys = keys_of(case.graph)
    return render(serialize(case.graph)).encode(), encode_tensors({keys[t]: a for t, a in case.inputs.items()})


def with_data(case: Case, files: Files, sources: Sources, seed: int) -> tuple[Files, Sources]:
    """Returns a case's files and whose data they hold. A small case with no inputs gets random ones."""
    if not case.inputs and sum(map(element_count, case.graph.inputs)) <= _MOST_UNNEEDED:
        with suppress(GraphError):
            inputs = random_inputs(case.graph, {}, seed)
            return encoded(Case(case.graph, inputs)), Sources(random=[tensor.uid for tensor in inputs_of(case.graph)])
    return files, sources


class Criterion(ABC):
    """Tests candidates. With no `seconds`, the first run sets the limit."""

    #: Whether a candidate must draw no new warning, since a known bug would be another failure.
    avoids_warnings = False
    #: Whether the reference must not feed a candidate NaN or infinity, which would fail trivially.
    avoids_new_nan = False
    #: Whether an intermediate may become an output only once the failure has proved to need its node.
    keeps_outputs = False
    #: Whether nodes and features go at full size. A tiny graph may be refused in the same words for its size alone.
    shrinks_last = False

    def __init__(self, seconds: float | None) -> None:
        self._given_seconds = seconds
        self.seconds = seconds or _FIRST_SECONDS
        #: It starts its process only when it is called.
        self._worker = Worker(self.seconds)
        self.first = Symptom()
        self.timeouts = 0

    def start(self, files: Files) -> Symptom:
        """Runs the user's own case, whose symptom the candidates must then show."""
        began = time.monotonic()
        self.first = self._observe(files)
        self.seconds = self._given_seconds or max(_LEAST_SECONDS, math.ceil(_SLOWDOWN * (time.monotonic() - began)))
        return self.first

    def test(self, files: Files) -> Attempt:
        symptom = self._observe(files)
        if symptom.repeats(self.first):
            return Attempt.FAILS
        return Attempt.UNRESOLVED if symptom.kind else Attempt.PASSES

    def close(self) -> None:
        self._worker.stop()

    def _crashed(self, cause: str, words: str) -> Symptom:
        """If the start crashes, the same crash counts as the failure. Running out of time or memory never does."""
        has_died = cause.startswith("died")
        self.timeouts += not has_died
        return Symptom(f"the process {cause}", has_died, words, report=(words,))

    @abstractmethod
    def _observe(self, files: Files) -> Symptom: ...


class Refusals(Criterion):
    """Asks cuDNN whether it builds the graph for a device profile."""

    keeps_outputs = shrinks_last = True

    def __init__(self, seconds: float | None, target: str) -> None:
        super().__init__(seconds)
        self._target, self._worker = target, new_worker()

    def _observe(self, files: Files) -> Symptom:
        self._worker.patience = self.seconds
        answer = ask(self._worker, files[0].decode(), self._target)
        return self._crashed(answer.crash, answer.reason) if answer.crash else refusal_in(answer)


class _OnFiles(Criterion):
    """Tests candidates as two files, which lie below `folder` meanwhile."""

    def __init__(self, folder: Path, seconds: float | None) -> None:
        super().__init__(seconds)
        self._folder = folder

    def _observe(self, files: Files) -> Symptom:
        # The candidate lies on the disk of the results, since the system's temporary folder is often too small.
        with scratch_folder(self._folder, ".candidate-") as scratch:
            for name, data in zip(FILE_NAMES, files, strict=True):
                (scratch / name).write_bytes(data)
            return self._run(*(str(scratch / name) for name in FILE_NAMES))

    @abstractmethod
    def _run(self, document: str, inputs: str) -> Symptom: ...


class Probe(NamedTuple):
    """A function of `probes`, and the arguments that follow the two paths."""

    function: Callable[..., Symptom]
    arguments: tuple[object, ...]
    #: Whether it launches kernels. A faulty one may spoil its process, so no process is used twice.
    launches: bool


def probe_for(graph: Graph, until: str, backend: str, engine: str | None) -> Probe:
    """Returns the probe for a "mismatch" or for "nonfinite" outputs. Raises if it cannot run on this machine."""
    if until == "mismatch":
        require_backend(graph, "cudnn", is_judged=True)
        return Probe(mismatch, (engine,), launches=True)
    backend = require_backend(graph, "cudnn" if engine else backend, is_judged=False)
    return Probe(nonfinite, (engine, backend, len(graph.nodes) > 1), launches=backend == "cudnn")


class InWorker(_OnFiles):
    """Runs a trial of each candidate, and looks at its values."""

    avoids_warnings = avoids_new_nan = keeps_outputs = True

    def __init__(self, folder: Path, seconds: float | None, probe: Probe) -> None:
        super().__init__(folder, seconds)
        self._probe = probe

    def _run(self, document: str, inputs: str) -> Symptom:
        self._worker.patience = self.seconds
        try:
            return self._worker.call(self._probe.function, document, inputs, *self._probe.arguments)
        except Crash as crash:
            return self._crashed(crash.cause, f"the process {crash}")
        finally:
            if self._probe.launches:
                self._worker.stop()


class Command(_OnFiles):
    """The user's shell command, which is given the two paths and exits 0 while the bug is there."""

    def __init__(self, folder: Path, seconds: float | None, command: str) -> None:
        super().__init__(folder, seconds)
        self._command = command

    def _run(self, document: str, inputs: str) -> Symptom:
        line = ["/bin/sh", "-c", f'{self._command.strip()} "$@"', "sh", document, inputs]
        try:
            status, output = run_command(line, self.seconds)
        except subprocess.TimeoutExpired:
            self.timeouts += 1
            return Symptom(f"the command gave no answer in {self.seconds:g} seconds")
        printed = output[-_SHOWN_OUTPUT:].decode(errors="replace").rstrip()
        if status == 0:
            return Symptom("the command exits 0", is_failure=True)
        return Symptom(remark=f"the command exits {status}, not 0" + (f", and prints:\n{printed}" if printed else ""))
