"""graphjson compile"""

import argparse
import contextlib

from graphjson._backends.cudnn.compiler.describe import describe
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.frontend.libraries import missing_gpu
from graphjson._backends.cudnn.frontend.targets import Target, load_target
from graphjson._backends.cudnn.storage.cache import Cache
from graphjson._backends.cudnn.storage.plan_file import encode
from graphjson._backends.cudnn.storage.programs import obtain
from graphjson._cli import CLEAN, UsageError
from graphjson._cli.execution import add_document, add_no_split, protect, runnable
from graphjson._cli.outputs import check_suffix
from graphjson._diagnostics import printable
from graphjson._support.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument("--target", metavar="GPU", help="h100, h200 or a saved profile (default: this machine's GPU)")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the plan file, for `run --plan`")
    add_no_split(parser)


def main(arguments: argparse.Namespace) -> int:
    protect(arguments.output, arguments.document, arguments.target)
    check_suffix(arguments.output, "a plan file", allowed=(".plan", ".gz"))
    with runnable(arguments.document) as (graph, _), contextlib.ExitStack() as stack:
        target = _local_target(stack) if arguments.target is None else load_target(arguments.target)
        identity = identify(graph)
        program = obtain(identity, target, Cache.of_user(), may_split=not arguments.no_split)
        write_atomically(arguments.output, encode(program, identity, target))
        for line in (f"compiled for {target}", *describe(program, identity)):
            print(printable(line))
    return CLEAN


def _local_target(stack: contextlib.ExitStack) -> Target:
    if missing := missing_gpu():
        raise UsageError(f"{missing}; to compile with no GPU, name one with --target")
    from graphjson._backends.cudnn.launch.device import open_device

    return stack.enter_context(open_device()).target
