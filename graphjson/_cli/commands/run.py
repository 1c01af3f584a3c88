"""graphjson run"""

import argparse
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from graphjson._arrays.binding import bind, without_outputs
from graphjson._arrays.errors import refuse
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.interface import Options
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark
from graphjson._cli.execution import fill_inputs, runnable
from graphjson._cli.options import (
    add_backend,
    add_document,
    add_engine,
    add_inputs,
    add_judging,
    add_no_split,
    add_seed,
    add_tune,
)
from graphjson._cli.paths import check_output
from graphjson._cli.report import write_text
from graphjson._cli.run_results import check_every_engine, present_outputs, require_memory_for_outputs, save_inputs
from graphjson._compare.dumps import select_outputs
from graphjson._debug.trial import Judging, require_backend, run_trial
from graphjson._inputs.index_checks import review_inputs
from graphjson._inputs.non_finite import Tracer, trace
from graphjson._ir import Graph
from graphjson._serde.provenance import recorded_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_inputs(parser)
    parser.add_argument("--output", metavar="FILE", help="write the outputs as safetensors, or as .npz")
    parser.add_argument("--save-inputs", metavar="FILE", help="write the inputs, the random ones too, in the same way")
    add_backend(parser)
    add_seed(parser)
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
    _check_outputs(arguments)
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, checked):
        arrays = without_outputs(graph, read_tensors(arguments.inputs)) if arguments.inputs is not None else {}
        given, tracer, wanted = bind(graph, arrays), Tracer(graph), select_outputs(graph, arguments.only)
        options = _options(graph, arguments)._replace(watch=tracer, log=remark)
        is_reference = require_backend(graph, backend, is_judged=arguments.check) == "reference"

        inputs, _ = fill_inputs(graph, given, arguments.seed)
        refuse(findings := review_inputs(graph, inputs, arrays, is_launched=not is_reference))
        write_text(checked.place(findings), sys.stderr, checked.document.text)
        if arguments.save_inputs is not None:  # first, so that they survive a kernel that fails
            save_inputs(graph, inputs, arguments.save_inputs)
        if arguments.output is not None:
            require_memory_for_outputs(graph, inputs, arguments.output)

        untrusted = () if arguments.trust_inputs else given
        judging = Judging(arguments.sample, wanted, untrusted, tries_padding=arguments.engine != "all")
        if arguments.engine == "all":
            return check_every_engine(graph, inputs, judging)
        keep = partial(present_outputs, graph, path=arguments.output)
        trial = run_trial(graph, inputs, options, judging if arguments.check else None, backend=backend, keep=keep)
        trial.require()
        if trial.result is not None:
            print(f"\n{replace(trial.result, _as_written=_as_written(graph, arguments))}", flush=True)
        remark(*trace(graph, inputs, trial.outputs, tracer if is_reference else None))
        return CLEAN if trial.result is None or trial.result else FINDINGS


def _check_outputs(arguments: argparse.Namespace) -> None:
    reads, paths = (arguments.document, arguments.inputs, arguments.plan), (arguments.output, arguments.save_inputs)
    for path in paths:
        check_output(path, "safetensors or .npz", (".safetensors", ".npz"), reads)
    if all(paths) and Path(arguments.output).resolve() == Path(arguments.save_inputs).resolve():
        raise UsageError("--output and --save-inputs name the same file")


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
