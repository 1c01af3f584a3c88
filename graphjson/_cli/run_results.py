"""Writes the tensors of `run`, and prints its outputs and its verdicts on engines."""

from dataclasses import replace

import numpy as np

from graphjson._arrays.binding import keys_of
from graphjson._arrays.capacity import host_bytes
from graphjson._arrays.rounding import Array, Arrays, widen
from graphjson._arrays.tensor_files import require_memory_to_write, write_tensors
from graphjson._cli import CLEAN, FINDINGS, remark, say
from graphjson._compare import random_outputs
from graphjson._compare.dumps import named
from graphjson._debug.trial import Judging, engine_trial, offered_engines
from graphjson._diagnostics import counted
from graphjson._ir import Graph, Tensor
from graphjson._reference import with_derived
from graphjson._show.listing import table

_SUMMARY_CHUNK = 2**18


def save_inputs(graph: Graph, inputs: Arrays, path: str) -> None:
    require_memory_to_write(path, inputs, inputs)
    _write(graph, inputs, path)


def require_memory_for_outputs(graph: Graph, inputs: Arrays, path: str) -> None:
    """Raises before the run if its outputs could not be written after it."""
    if graph.outputs:
        known = with_derived(graph, inputs)
        held = sum(array.nbytes for array in inputs.values()) + sum(host_bytes(t, known) for t in graph.outputs)
        require_memory_to_write(path, graph.outputs, known, held)


def _write(graph: Graph, arrays: Arrays, path: str) -> None:
    keys = keys_of(graph)
    write_tensors(path, {keys[tensor]: array for tensor, array in arrays.items()})


def present_outputs(graph: Graph, outputs: Arrays, path: str | None) -> None:
    """Writes the outputs to `path`, if there is one, and prints a summary of each."""
    keys = keys_of(graph)
    if random := random_outputs(graph):
        remark(f"a random stream, which differs between the backends, decides {named(random)}")
    if path is not None:
        _write(graph, outputs, path)
    rows = [(keys[tensor], *_summary(tensor, array)) for tensor, array in outputs.items()]
    say(*table([("output", "shape", "type", "min", "max", "NaN"), *rows]))


def _summary(tensor: Tensor, array: Array) -> tuple[str, ...]:
    flat, bounds, nans = array.reshape(-1), [], 0
    for start in range(0, flat.size, _SUMMARY_CHUNK):  # widening all of it would take more memory than the run
        values = widen(flat[start : start + _SUMMARY_CHUNK])
        numbers = values[~np.isnan(values)]
        nans += values.size - numbers.size
        bounds += [numbers.min(), numbers.max()] if numbers.size else []
    extremes = [f"{extreme(bounds):.6g}" if bounds else "-" for extreme in (min, max)]
    shape = f"{list(array.shape)} ragged" if tensor.ragged_offset else str(list(array.shape))
    return shape, str(tensor.data_type), *extremes, str(nans)


def check_every_engine(graph: Graph, inputs: Arrays, judging: Judging) -> int:
    """Prints a verdict for each engine that cuDNN offers. One that does not build is no failure, unless none does."""
    gpu, engines = offered_engines(graph)
    remark(f"backend: cudnn on {gpu}, which offers {counted(len(engines), 'engine')}")
    verdicts = []
    for engine in engines:
        trial = engine_trial(graph, inputs, engine, judging)
        if trial.refusal:
            lines = [f"does not build: {trial.refusal.findings[0].message}"]
        elif trial.failure:
            lines = [f"FAILED to launch: {trial.failure}"]
        else:
            result = replace(trial.verdict(), departures=())
            lines = ["matches"] if result else [result.status.upper(), *str(result).split("\n")]
        verdicts += [] if trial.refusal else [bool(trial.result)]
        say(f"{engine}: {lines[0]}", *(f"  {line}" for line in (*lines[1:], *trial.known_bugs)))
    say(f"{sum(verdicts)} of the {counted(len(verdicts), 'engine')} that built gave the right outputs")
    return CLEAN if verdicts and all(verdicts) else FINDINGS
