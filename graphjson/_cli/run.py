"""graphjson run"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from graphjson._backends.interface import Options
from graphjson._backends.plan import Backend, select_provider
from graphjson._backends.reference import ReferenceProvider
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark
from graphjson._cli.execution import add_document, add_no_split, add_tune, print_table, runnable
from graphjson._cli.paths import check_output
from graphjson._cli.report import write_text
from graphjson._diagnostics import abridged, listing, printable
from graphjson._interpreter import with_derived
from graphjson._ir import Graph, Tensor, label, type_of
from graphjson._runtime.binding import bind, inputs_of, keys_of
from graphjson._runtime.capacity import elements, host_bytes, require_memory
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import Array, Arrays, numpy_type, widen
from graphjson._runtime.tensor_files import memory_to_write, read_tensors, write_tensors
from graphjson._values.comparison import check_outputs, poisoned, random_outputs, reached_by_padding
from graphjson._values.index_checks import check_values
from graphjson._values.random_inputs import random_inputs

_MOST_NAMED = 12
_SUMMARY_CHUNK = 2**18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument("--inputs", metavar="FILE", help="a safetensors or .npz file; missing inputs are random")
    parser.add_argument("--output", metavar="FILE", help="write the outputs as safetensors, or as .npz")
    parser.add_argument(
        "--backend", choices=get_args(Backend), default="auto", help="auto takes cuDNN where there is a GPU"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the random inputs (default: 0)")
    parser.add_argument("--check", action="store_true", help="compare cuDNN with the reference; exit 1 if they differ")
    add_no_split(parser)
    add_tune(parser)
    parser.add_argument("--plan", metavar="FILE", help="use the plans that `graphjson compile` built")


def main(arguments: argparse.Namespace) -> int:
    backend = _backend(arguments)
    reads = arguments.document, arguments.inputs, arguments.plan
    check_output(arguments.output, "safetensors or .npz", (".safetensors", ".npz"), reads)
    with runnable(arguments.document) as (graph, checked):
        given = bind(graph, read_tensors(arguments.inputs)) if arguments.inputs is not None else {}
        options = _options(graph, arguments)
        provider = select_provider(backend)
        provider.require_support(graph)
        if arguments.check:
            ReferenceProvider().require_support(graph)

        inputs = random_inputs(graph, given, arguments.seed)
        if generated := [tensor for tensor in inputs_of(graph) if tensor not in given]:
            remark(f"random inputs with seed {arguments.seed}: {_named(generated)}")
        findings = check_values(graph, inputs)
        refuse(findings)
        write_text(checked.place(findings), sys.stderr, checked.document.text)
        if arguments.output is not None and graph.outputs:
            _require_memory_to_write(graph, inputs, arguments.output)

        with provider.start(graph, options) as session:
            remark(*session.report())
            outputs = session.run(poisoned(graph, inputs) if arguments.check else inputs, poison=arguments.check)
            _present(graph, outputs, arguments.output)
            return _check(graph, inputs, outputs, partial(session.run, poison=True)) if arguments.check else CLEAN


def _backend(arguments: argparse.Namespace) -> str:
    """Returns the backend's name. A flag that concerns only cuDNN selects it."""
    flags = [name.replace("_", "-") for name in ("check", "no_split", "tune", "plan") if getattr(arguments, name)]
    if flags and arguments.backend == "reference":
        raise UsageError(f"--{flags[0]} needs cuDNN, so it does not go with --backend reference")
    if arguments.plan and (arguments.no_split or arguments.tune):
        raise UsageError("--plan runs the plans as they were compiled, so it does not go with --no-split or --tune")
    if arguments.seed < 0:
        raise UsageError("--seed must not be negative")
    return "cudnn" if flags else str(arguments.backend)


def _named(tensors: list[Tensor]) -> str:
    return listing(abridged(list(map(label, tensors)), _MOST_NAMED))


def _options(graph: Graph, arguments: argparse.Namespace) -> Options:
    if arguments.plan is None:
        return Options(split=not arguments.no_split, tune=arguments.tune, log=remark)
    from graphjson._backends.cudnn.compiler.identity import identify
    from graphjson._backends.cudnn.storage.plan_file import PlanFile

    return Options(plan_file=PlanFile.parse(arguments.plan, Path(arguments.plan).read_bytes(), identify(graph)))


def _require_memory_to_write(graph: Graph, inputs: Arrays, path: str) -> None:
    known = with_derived(graph, inputs)
    held = sum(array.nbytes for array in inputs.values()) + sum(host_bytes(tensor, known) for tensor in graph.outputs)
    sizes = [(elements(tensor, known), numpy_type(type_of(tensor))) for tensor in graph.outputs]
    require_memory(held + memory_to_write(path, sizes), graph.outputs, known, f"with {path} to write, it")


def _present(graph: Graph, outputs: Arrays, path: str | None) -> None:
    """Writes the outputs to `path`, if there is one, and prints a summary of each."""
    keys = keys_of(graph)
    if random := random_outputs(graph):
        remark(f"a random stream, which differs between the backends, decides {_named(random)}")
    if path is not None:
        write_tensors(path, {keys[tensor]: array for tensor, array in outputs.items()})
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


def _check(graph: Graph, inputs: Arrays, outputs: Arrays, run: Callable[[Arrays], Arrays]) -> int:
    keys, comparisons = keys_of(graph), check_outputs(graph, inputs, outputs)
    print()
    for result in comparisons:
        status = "" if result.skipped else "matches: " if result.matches else "MISMATCH: "
        print(printable(f"{keys[result.tensor]}: {status}{result}"))
    reached = reached_by_padding(graph, inputs, outputs, run)
    if reached:
        print(printable(f"NaN in the rows past the lengths reaches {_named(reached)}, so those rows must be finite"))
    elif reached is not None:
        print("NaN in the rows past the lengths reaches no output")
    return CLEAN if all(result.matches for result in comparisons) else FINDINGS
