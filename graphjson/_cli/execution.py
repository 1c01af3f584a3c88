"""What `run`, `compile` and `bench` share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphjson._backends.cudnn.frontend.libraries import CudaError, InstallationError
from graphjson._backends.cudnn.frontend.targets import ProfileError
from graphjson._backends.plan import placing_errors
from graphjson._cli import UsageError
from graphjson._cli.paths import open_document
from graphjson._cli.report import write_text
from graphjson._diagnostics import Finding, GraphError
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph
from graphjson._show.listing import table
from graphjson._verify import Checked, check, require_runnable


def add_document(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("document", metavar="DOC", help="a document, or - for standard input")


def add_no_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-split", action="store_true", help="hand cuDNN the document as it is written, known faults included"
    )


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="time cuDNN's engines, and cache the fastest")


def protect(output: str | None, *sources: str | None) -> None:
    """Refuses to write a result over a file that the command reads."""
    existing = [Path(path) for path in sources if path and Path(path).is_file()]
    if output and Path(output).is_file() and any(map(Path(output).samefile, existing)):
        raise UsageError(f"{output} is read by this command, so it cannot be the output too")


@contextlib.contextmanager
def runnable(path: str) -> Iterator[tuple[Graph, Checked]]:
    """The resolved graph, after its warnings. What goes wrong in the block becomes a message and an exit status."""
    checked = check(open_document(path))
    graph = require_runnable(checked)
    write_text(checked.diagnostics(), sys.stderr, checked.document.text)
    try:
        with placing_errors(checked):
            yield graph, checked
    except (InstallationError, ProfileError) as error:
        raise UsageError(str(error)) from None
    except CudaError as error:
        raise GraphError(checked.place([backends.LAUNCH_FAILED.at(None, (), str(error))])) from None


def show_warnings(checked: Checked, findings: list[Finding]) -> None:
    write_text(checked.place(findings), sys.stderr, checked.document.text)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(*table(rows), sep="\n")
