"""graphjson reduce"""

import argparse
import contextlib
import math
import sys
from pathlib import Path

import numpy as np

from graphjson._arrays.binding import inputs_of
from graphjson._arrays.rounding import Array, is_floating
from graphjson._cli import CLEAN, FINDINGS, UsageError, counted, remark
from graphjson._cli.bug_reports import SavedCall, add_files, read_dump, require_folder, require_nodes
from graphjson._cli.execution import add_document, add_engine, runnable
from graphjson._cli.output_folder import OutputFolder
from graphjson._debug.reduce.axes import name_of
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.criteria import (
    FILE_NAMES,
    Command,
    Criterion,
    Files,
    InWorker,
    Refusals,
    encoded,
    probe_for,
    with_data,
)
from graphjson._debug.reduce.probes import first_error_in
from graphjson._debug.reduce.search import Progress, Search
from graphjson._debug.reduce.sources import Sources
from graphjson._diagnostics import abridged, printable
from graphjson._ir import Graph, element_count, type_of
from graphjson._os.progress import progress

_MOST_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_files(parser, "graph.json and inputs.safetensors")
    test = parser.add_mutually_exclusive_group(required=True)
    test.add_argument(
        "--until",
        choices=["mismatch", "nonfinite", "refused"],
        help="the failure: cuDNN differs from the reference, an output holds NaN or infinity, or cuDNN builds no plan",
    )
    test.add_argument("--test", metavar="COMMAND", help="is given the two files' paths, and exits 0 while they fail")
    parser.add_argument("--target", metavar="GPU", help="for --until refused: a GPU's name or a saved profile")
    parser.add_argument(
        "--backend",
        choices=["auto", "cudnn", "reference"],
        default="auto",
        help="for --until nonfinite; auto takes cuDNN where there is a GPU",
    )
    add_engine(parser)
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for one try (default: 10 times the first, and at least 30)"
    )


def main(arguments: argparse.Namespace) -> int:
    _check_usage(arguments)
    folder = require_folder(arguments, FILE_NAMES)
    with runnable(arguments.document, has_values=arguments.inputs is not None) as (graph, _):
        require_nodes(graph)
        is_needed = arguments.until != "refused" or arguments.inputs is not None
        call = read_dump(graph, arguments) if is_needed else SavedCall({}, {}, Sources())
        with contextlib.closing(_criterion(arguments, graph, folder.nearest)) as criterion:
            return _reduce(Case(graph, call.inputs), call, criterion, folder, arguments.seed)


def _check_usage(arguments: argparse.Namespace) -> None:
    if (arguments.until == "refused") != (arguments.target is not None):
        raise UsageError("--until refused and --target GPU go together")
    if arguments.backend != "auto" and arguments.until != "nonfinite":
        raise UsageError("--backend goes with --until nonfinite")
    if arguments.engine and (arguments.until not in ("mismatch", "nonfinite") or arguments.backend == "reference"):
        raise UsageError("--engine goes with --until mismatch or nonfinite, on cuDNN")
    if arguments.timeout is not None and not 0 < arguments.timeout < math.inf:
        raise UsageError("--timeout must be a positive number of seconds")
    if arguments.test is not None and not arguments.test.strip():
        raise UsageError("--test needs a command")


def _criterion(arguments: argparse.Namespace, graph: Graph, scratch: Path) -> Criterion:
    if arguments.test is not None:
        return Command(scratch, arguments.timeout, arguments.test)
    if arguments.until == "refused":
        return Refusals(arguments.timeout, arguments.target)
    return InWorker(scratch, arguments.timeout, probe_for(graph, arguments.until, arguments.backend, arguments.engine))


def _reduce(start: Case, call: SavedCall, criterion: Criterion, folder: OutputFolder, seed: int) -> int:
    symptom = criterion.start(encoded(start))
    finding = symptom.remark or symptom.kind
    if not symptom.is_failure:
        remark(*f"graphjson: the start does not fail, so there is nothing to reduce: {finding}".splitlines())
        return FINDINGS
    remark(f"the start fails: {finding}", f"start: {_size(start)}")

    with progress(label="reducing", unit=" tries") as bar:

        def save(case: Case, files: Files) -> None:
            files, sources = with_data(case, files, search.sources, seed)
            folder.write(dict(zip(FILE_NAMES, files, strict=True)), sources.model_dump_json())

        def improved(case: Case, files: Files) -> None:
            save(case, files)
            bar.write(f"try {search.tries}: {_size(case)}", file=sys.stderr)

        search = Search(start, criterion, Progress(bar.update, improved, save), call.sources)
        search.run(symptom.location or first_error_in(start, call.outputs))
    if criterion.timeouts:
        remark(f"{criterion.timeouts} of the tries gave no answer in {criterion.seconds:g} seconds; see --timeout")
    print(
        f"reduced {_size(start)} to {_size(search.best)}, in {search.tries} {'try' if search.tries == 1 else 'tries'}"
    )
    print(printable(f"wrote {' and '.join(str(folder.path / name) for name in FILE_NAMES)}"))
    if kept := _kept(search.best):
        print(printable(f"kept: {kept}"))
    for line in search.sources.describe_unread(search.best.graph):
        remark(line)
    print(printable(f"needs: {', '.join(search.needs) or 'nothing more than the smallest graph that could be tried'}"))
    return CLEAN


def _size(case: Case) -> str:
    sizes = (case.inputs[t].size if t in case.inputs else element_count(t) for t in inputs_of(case.graph))
    return f"{counted(len(case.graph.nodes), 'node')} with {counted(sum(sizes), 'input element')}"


def _kept(case: Case) -> str:
    """Says which part of the original each of the first few inputs is, as NumPy would index it."""
    parts = []
    for tensor in case.graph.inputs:
        origins = [case.origins.get((tensor.uid, axis)) for axis in range(len(tensor.dim))]
        if is_floating(type_of(tensor)) and any(own is not None for own in origins):
            parts.append(f"{name_of(tensor)}[{', '.join(map(_indexing, origins))}]")
    return ", ".join(abridged(parts, _MOST_SHOWN))


def _indexing(indices: Array | None) -> str:
    if indices is None:
        return ":"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs]
    return shown[0] if len(runs) == 1 else f"({', '.join(abridged(shown, _MOST_SHOWN))})"
