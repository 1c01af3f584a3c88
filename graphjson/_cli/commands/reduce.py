"""graphjson reduce"""

import argparse
import contextlib
import math
from pathlib import Path

from graphjson._cli import UsageError
from graphjson._cli.bug_reports import SavedCall, read_dump, require_folder, require_nodes
from graphjson._cli.execution import runnable
from graphjson._cli.options import add_backend, add_document, add_engine, add_inputs, add_output, add_seed
from graphjson._cli.reduction import reduce_into
from graphjson._debug.reduce.criteria import FILE_NAMES, Command, Criterion, InWorker, Refusals, probe_for
from graphjson._debug.reduce.sources import Sources
from graphjson._ir import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    add_inputs(parser)
    add_seed(parser)
    add_output(parser, "DIR", "the folder for graph.json and inputs.safetensors")
    test = parser.add_mutually_exclusive_group(required=True)
    test.add_argument(
        "--until",
        choices=["mismatch", "nonfinite", "refused"],
        help="the failure: cuDNN differs from the reference, an output holds NaN or infinity, or cuDNN builds no plan",
    )
    test.add_argument("--test", metavar="COMMAND", help="is given the two files' paths, and exits 0 while they fail")
    parser.add_argument("--target", metavar="GPU", help="for --until refused: a GPU's name or a saved profile")
    add_backend(parser, "for --until nonfinite; ")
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
        call = read_dump(graph, arguments.inputs, arguments.seed) if is_needed else SavedCall({}, {}, Sources())
        with contextlib.closing(_criterion(arguments, graph, folder.nearest)) as criterion:
            return reduce_into(folder, graph, call, criterion, arguments.seed)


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
