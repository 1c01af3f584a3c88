"""graphjson run"""

import argparse
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from graphjson._arrays.binding import bind, keys_of, without_outputs
from graphjson._arrays.capacity import host_bytes
from graphjson._arrays.errors import refuse
from graphjson._arrays.rounding import Array, Arrays, widen
from graphjson._arrays.tensor_files import read_tensors, require_memory_to_write, write_tensors
from graphjson._backends.interface import Options
from graphjson._backends.plan import Backend
from graphjson._cli import CLEAN, FINDINGS, UsageError, counted, remark
from graphjson._cli.execution import (
    add_document,
    add_engine,
    add_judging,
    add_no_split,
    add_tune,
    fill_inputs,
    print_table,
    runnable,
)
from graphjson._cli.paths import check_output
from graphjson._cli.report import write_text
from graphjson._compare import random_outputs
from graphjson._compare.dumps import named, select_outputs
from graphjson._debug.trial import Judging, engine_trial, offered_engines, require_backend, run_trial
from graphjson._diagnostics import printable
from graphjson._inputs.index_checks import review_inputs
from graphjson._inputs.non_finite import Tracer, trace
from graphjson._ir import Graph, Tensor
from graphjson._reference import with_derived
from graphjson._serde.provenance import recorded_engine

_SUMMARY_CHUNK = 2**18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument("--inputs", metavar="FILE", help="a safetensors or .npz file; missing inputs are random")
    parser.add_argument("--output", metavar="FILE", help="write the outputs as safetensors, or as .npz")
    parser.add_argument("--save-inputs", metavar="FILE", help="write the inputs, the random ones too, in the same way")
    parser.add_argument(
        "--backend", choices=get_args(Backend), default="auto", help="auto takes cuDNN where there is a GPU"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the random inputs (default: 0)")
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare with the reference, and exit 1 if they differ; add --no-split when you suspect cuDNN",
    )
    add_judging(parser)
    add_no_split(parser)
    add_tune(parser)
    parser.add_argument("--plan", metavar="FILE", help="use the plans that `graphjson compile` built")
    add_engine(parser, or_all=True)


def main(arguments: argparse.Namespace) -> int:
    backend = _backend(arguments)
    reads = arguments.document, arguments.inputs, arguments.plan
    for path in (arguments.output, arguments.save_inputs):
        check_output(path, "safetensors or .npz", (".safetensors", ".npz"), reads)
    if (
        arguments.output
        and arguments.save_inputs
        and Path(arguments.output).resolve() == Path(arguments.save_inputs).resolve()
    ):
        raise UsageError("--output and --save-inputs name the same file")
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, checked):
        arrays = without_outputs(graph, read_tensors(arguments.inputs)) if arguments.inputs is not None else {}
        given, tracer, wanted = bind(graph, arrays), Tracer(graph), select_outputs(graph, arguments.only)
        options = _options(graph, arguments)._replace(watch=tracer, log=remark)
        is_reference = require_backend(graph, backend, is_judged=arguments.check) == "reference"

        inputs, _ = fill_inputs(graph, given, arguments.seed)
        refuse(findings := review_inputs(graph, inputs, arrays, is_launched=not is_reference))
        write_text(checked.place(findings), sys.stderr, checked.document.text)
        if arguments.save_inputs is not None:  # first, so that they survive a kernel that fails
            require_memory_to_write(arguments.save_inputs, inputs, inputs)
            _write(graph, inputs, arguments.save_inputs)
        if arguments.output is not None and graph.outputs:
            known = with_derived(graph, inputs)
            held = sum(array.nbytes for array in inputs.values()) + sum(host_bytes(t, known) for t in graph.outputs)
            require_memory_to_write(arguments.output, graph.outputs, known, held)

        untrusted = () if arguments.trust_inputs else given
        judging = Judging(arguments.sample, wanted, untrusted, tries_padding=arguments.engine != "all")
        if arguments.engine == "all":
            return _check_every_engine(graph, inputs, judging)
        present = partial(_present, graph, path=arguments.output)
        trial = run_trial(graph, inputs, options, judging if arguments.check else None, backend=backend, keep=present)
        trial.require()
        if trial.result is not None:
            print(f"\n{replace(trial.result, _as_written=_as_written(graph, arguments))}", flush=True)
        for line in trace(graph, inputs, trial.outputs, tracer if is_reference else None):
            remark(line)
        return CLEAN if trial.result is None or trial.result else FINDINGS


def _check_every_engine(graph: Graph, inputs: Arrays, judging: Judging) -> int:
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
        print(f"{engine}: " + "\n  ".join(map(printable, [*lines, *trial.known_bugs])), flush=True)
    print(f"{sum(verdicts)} of the {counted(len(verdicts), 'engine')} that built gave the right outputs")
    return CLEAN if verdicts and all(verdicts) else FINDINGS


def _backend(arguments: argparse.Namespace) -> str:
    """Returns the backend's name. A flag that concerns only cuDNN selects it."""
    flags = [
        name.replace("_", "-") for name in ("check", "no_split", "tune", "plan", "engine") if getattr(arguments, name)
    ]
    if flags and arguments.backend == "reference":
        raise UsageError(f"--{flags[0]} needs cuDNN, so it does not go with --backend reference")
    if arguments.plan and (arguments.no_split or arguments.tune):
        raise UsageError("--plan runs the plans as they were compiled, so it does not go with --no-split or --tune")
    for name in ("sample", "only", "trust_inputs"):
        if getattr(arguments, name) and not arguments.check:
            raise UsageError(f"--{name.replace('_', '-')} says how to check, so it needs --check")
    if arguments.engine and (arguments.plan or arguments.tune):
        raise UsageError("--engine chooses the engine, so it does not go with --plan or --tune")
    if arguments.engine == "all" and (not arguments.check or arguments.output):
        raise UsageError("--engine all checks every engine, so it needs --check and does not go with --output")
    if arguments.seed < 0:
        raise UsageError("--seed must not be negative")
    return "cudnn" if flags else str(arguments.backend)


def _as_written(graph: Graph, arguments: argparse.Namespace) -> str:
    """Returns the command that makes the same check of cuDNN itself."""
    from graphjson._backends.cudnn.frontend.engine_names import EngineName  # only cuDNN's runs are checked

    words = ["graphjson", "run", arguments.document, "--check", "--no-split"]
    for name in ("inputs", "seed", "sample", "trust_inputs", "only"):
        if value := getattr(arguments, name):
            values = [] if value is True else value if isinstance(value, list) else [str(value)]
            words += [f"--{name.replace('_', '-')}", *values]
    if arguments.no_split or arguments.engine:  # then only the program's own plan is left to try
        with suppress(ValueError):
            words += ["--engine", str(EngineName.parse(recorded_engine(graph) or ""))]
    return shlex.join(words)


def _options(graph: Graph, arguments: argparse.Namespace) -> Options:
    if arguments.plan is None:
        return Options(split=not arguments.no_split, tune=arguments.tune, engine=arguments.engine)
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.storage.plan_file import PlanFile

    return Options(plan_file=PlanFile.parse(arguments.plan, Path(arguments.plan).read_bytes(), identify(graph)))


def _write(graph: Graph, arrays: Arrays, path: str) -> None:
    keys = keys_of(graph)
    write_tensors(path, {keys[tensor]: array for tensor, array in arrays.items()})


def _present(graph: Graph, outputs: Arrays, path: str | None) -> None:
    """Writes the outputs to `path`, if there is one, and prints a summary of each."""
    keys = keys_of(graph)
    if random := random_outputs(graph):
        remark(f"a random stream, which differs between the backends, decides {named(random)}")
    if path is not None:
        _write(graph, outputs, path)
    rows = [(keys[tensor], *_summary(tensor, array)) for tensor, array in outputs.items()]
    print_table([("output", "shape", "type", "min", "max", "NaN"), *rows])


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
