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
from graphjson._cli import CLEAN, UsageError, say
from graphjson._cli.execution import runnable
from graphjson._cli.options import add_document, add_engine, add_no_split, add_output
from graphjson._cli.paths import check_output
from graphjson._os.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser)
    parser.add_argument(
        "--target",
        metavar="GPU",
        help="a card (a100), an architecture (sm90) or a saved profile (default: this machine's GPU)",
    )
    add_output(parser, "FILE", "the plan file, for `run --plan`")
    add_no_split(parser)
    add_engine(parser)


def main(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, "a plan file", (".plan", ".gz"), reads=(arguments.document, arguments.target))
    with runnable(arguments.document) as (graph, _), contextlib.ExitStack() as stack:
        target = _target(arguments.target, stack)
        identity = identify(graph)
        program = obtain(identity, target, Cache.of_user(), may_split=not arguments.no_split, engine=arguments.engine)
        write_atomically(arguments.output, encode(program, identity, target))
        say(f"compiled for {target}", *describe(program, identity))
    return CLEAN


def _target(name: str | None, stack: contextlib.ExitStack) -> Target:
    if name is not None:
        return load_target(name)
    if missing := missing_gpu():
        raise UsageError(f"{missing}; to compile with no GPU, name one with --target")
    from graphjson._backends.cudnn.launch.device import open_device

    return stack.enter_context(open_device()).target
