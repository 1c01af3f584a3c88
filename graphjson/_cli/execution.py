"""The arguments and error handling that `run`, `compile` and `bench` share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence

from graphjson._backends.plan import locating_errors
from graphjson._cli import UsageError
from graphjson._cli.paths import open_document
from graphjson._cli.report import write_text
from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph
from graphjson._show.listing import table
from graphjson._verify import Checked, check, require_runnable


def add_document(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("document", metavar="DOC", help="a document, or - for standard input")


def add_no_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-split", action="store_true", help="give cuDNN the document as it is written, known bugs included"
    )


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="time cuDNN's engines, and cache the fastest")


@contextlib.contextmanager
def runnable(path: str) -> Iterator[tuple[Graph, Checked]]:
    """Prints a document's warnings and yields its resolved graph. A backend's failure becomes a user's error."""
    checked = check(open_document(path))
    graph = require_runnable(checked)
    write_text(checked.diagnostics(), sys.stderr, checked.document.text)
    try:
        with locating_errors(checked):
            yield graph, checked
    except RuntimeError as error:
        from graphjson._backends.cudnn.frontend.libraries import CudaError, InstallationError  # only cuDNN raises these

        if isinstance(error, CudaError):
            raise GraphError(checked.place([backends.LAUNCH_FAILED.at(None, (), str(error))])) from None
        if isinstance(error, InstallationError):
            raise UsageError(str(error)) from None
        raise


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(*table(rows), sep="\n")
