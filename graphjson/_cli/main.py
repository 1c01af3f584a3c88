"""Choosing a command, and turning whatever goes wrong into a message and an exit status."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from graphjson._cli import FINDINGS, UNUSABLE, UsageError, describe, remark
from graphjson._cli.report import write_text
from graphjson._diagnostics import GraphError
from graphjson._version import __version__

COMMANDS = {
    "validate": "Report every fault in documents; needs no GPU.",
    "fmt": "Lay documents out for review, keeping their JSON value.",
    "run": "Execute a document on cuDNN or on the NumPy reference.",
    "compile": "Build a document's plans ahead of time.",
    "bench": "Time a document on the GPU.",
    "upgrade": "Write an older document, a built one or a plan blob as format 2.0.",
    "extract": "Take every distinct graph out of a log.",
    "show": "List or draw a graph.",
    "diff": "Compare the meaning of two graphs.",
    "schema": "Print the JSON Schema of format 2.0.",
    "explain": "Print a rule's page.",
    "doctor": "Say what is installed and what is missing.",
}
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="graphjson",
        description="Round-trip, validate and execute the graph JSON that cudnn-frontend writes.",
        epilog="Exit status: 0 clean; 1 findings, differences or a graph that cannot run; "
        "2 wrong usage, an unreadable path or a missing installation.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"graphjson {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"graphjson._cli.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        status: int = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except GraphError as error:
        write_text(error.diagnostics, sys.stderr)
        return FINDINGS
    except MemoryError:
        remark("graphjson: out of memory")
        return FINDINGS
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        remark(f"graphjson: {describe(error)}")
    except UsageError as error:
        remark(f"graphjson: {error}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        remark(f"graphjson: internal error: {error!r}. Please report it; PYTHONDEVMODE=1 shows where it happened.")
    return UNUSABLE
