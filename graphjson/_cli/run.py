"""graphjson run"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from graphjson import _interpreter as reference
from graphjson._backends.cudnn.compiler.describe import describe
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.storage.plan_file import PlanFile
from graphjson._backends.plan import Backend, why_reference
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark
from graphjson._cli.execution import add_document, add_no_split, add_tune, print_table, protect, runnable, show_warnings
from graphjson._cli.outputs import check_suffix
from graphjson._diagnostics import abridged, listing, printable
from graphjson._ir import Graph, Tensor, label, type_of
from graphjson._runtime.binding import bind, inputs_of, keys_of
from graphjson._runtime.capacity import elements, host_bytes, require_memory
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import Array, Arrays, numpy_type, widen
from graphjson._runtime.tensor_files import memory_to_write, read_tensors, write_tensors
from graphjson._values.comparison import check_outputs, poisoned, random_outputs, reached_by_padding
from graphjson._values.index_checks import check_values
from graphjson._values.random_inputs import random_inputs
from graphjson._verify import Checked

_MOST_NAMED = 12
_SUMMARY_CHUNK = 2**18
_Run = Callable[[Arrays], Arrays]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument("--inputs", metavar="FILE", help="a safetensors or .npz file; inputs that it lacks are drawn")
    parser.add_argument("--output", metavar="FILE", help="write the outputs as safetensors, or as .npz")
    parser.add_argument(
        "--backend", choices=get_args(Backend), default="auto", help="auto takes cuDNN where there is a GPU"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for the drawn inputs (default: 0)")
    parser.add_argument("--check", action="store_true", help="compare cuDNN with the reference; exit 1 if they differ")
    add_no_split(parser)
    add_tune(parser)
    parser.add_argument("--plan", metavar="FILE", help="use the plans that `graphjson compile` built")


def main(arguments: argparse.Namespace) -> int:
    backend = _backend(arguments)
    protect(arguments.output, arguments.document, arguments.inputs, arguments.plan)
    check_suffix(arguments.output, "safetensors or .npz", allowed=(".safetensors", ".npz"))
    with runnable(arguments.document) as (graph, checked), contextlib.ExitStack() as stack:
        given = bind(graph, read_tensors(arguments.inputs)) if arguments.inputs is not None else {}
        plan = None
        if arguments.plan is not None:
            plan = PlanFile.parse(arguments.plan, Path(arguments.plan).read_bytes(), identify(graph))
        why = why_reference(backend)
        if why or arguments.check:
            refuse(reference.refusals(graph))
        inputs = _complete(graph, checked, given, arguments.seed)
        if arguments.output is not None:
            _require_room_to_write(graph, inputs, arguments.output)
        if why:
            remark(f"backend: reference ({why})")
        run = partial(reference.execute, graph) if why else stack.enter_context(_on_cudnn(graph, plan, arguments))
        outputs = run(poisoned(graph, inputs) if arguments.check else inputs)
        keys = keys_of(graph)
        if chance := random_outputs(graph):
            remark(f"a random stream, which differs between the backends, decides {_named(chance)}")
        if arguments.output is not None:
            write_tensors(arguments.output, {keys[tensor]: array for tensor, array in outputs.items()})
        rows = [(keys[tensor], *_summary(tensor, array)) for tensor, array in outputs.items()]
        print_table([("output", "shape", "type", "min", "max", "NaN"), *rows])
        return _check(graph, inputs, outputs, run) if arguments.check else CLEAN


def _backend(arguments: argparse.Namespace) -> str:
    """The flags that concern only cuDNN ask for it."""
    flags = [
        f"--{name}".replace("_", "-") for name in ("check", "no_split", "tune", "plan") if getattr(arguments, name)
    ]
    if flags and arguments.backend == "reference":
        raise UsageError(f"{flags[0]} needs cuDNN, so it does not go with --backend reference")
    if arguments.plan and (arguments.no_split or arguments.tune):
        raise UsageError("--plan runs the plans as they were compiled, so it does not go with --no-split or --tune")
    if arguments.seed < 0:
        raise UsageError("--seed must not be negative")
    return "cudnn" if flags else str(arguments.backend)


def _named(tensors: list[Tensor]) -> str:
    return listing(abridged(list(map(label, tensors)), _MOST_NAMED))


def _complete(graph: Graph, checked: Checked, given: Arrays, seed: int) -> Arrays:
    inputs = random_inputs(graph, given, seed)
    if drawn := [tensor for tensor in inputs_of(graph) if tensor not in given]:
        remark(f"drew {_named(drawn)} with seed {seed}")
    findings = check_values(graph, inputs)
    refuse(findings)
    show_warnings(checked, findings)
    return inputs


def _require_room_to_write(graph: Graph, inputs: Arrays, path: str) -> None:
    known = reference.with_derived(graph, inputs)
    held = sum(array.nbytes for array in inputs.values()) + sum(host_bytes(tensor, known) for tensor in graph.outputs)
    sizes = [(elements(tensor, known), numpy_type(type_of(tensor))) for tensor in graph.outputs]
    if sizes:
        require_memory(held + memory_to_write(path, sizes), graph.outputs, known, f"with {path} to write, it")


@contextlib.contextmanager
def _on_cudnn(graph: Graph, plan: PlanFile | None, arguments: argparse.Namespace) -> Iterator[_Run]:
    from graphjson._backends.cudnn.launch.session import load, start

    progress = remark if arguments.tune else None
    with load(graph, plan) if plan else start(graph, may_split=not arguments.no_split, progress=progress) as runner:
        remark(f"backend: cudnn on {runner.device.target.name}")
        for line in describe(runner.program, runner.identity):
            remark(line)
        yield partial(runner.run, poison=arguments.check)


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


def _check(graph: Graph, inputs: Arrays, outputs: Arrays, run: _Run) -> int:
    keys, comparisons = keys_of(graph), check_outputs(graph, inputs, outputs)
    print()
    for result in comparisons:
        verdict = "" if result.skipped else "matches: " if result.matches else "MISMATCH: "
        print(printable(f"{keys[result.tensor]}: {verdict}{result}"))
    reached = reached_by_padding(graph, inputs, outputs, run)
    if reached:
        print(printable(f"NaN in the rows past the lengths reaches {_named(reached)}, so those rows must be finite"))
    elif reached is not None:
        print("NaN in the rows past the lengths reaches no output")
    return CLEAN if all(result.matches for result in comparisons) else FINDINGS
