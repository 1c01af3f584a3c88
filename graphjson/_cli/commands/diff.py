"""graphjson diff"""

import argparse
import sys

from graphjson._analysis.differences import differences
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark, say
from graphjson._cli.paths import STANDARD_INPUT, open_document
from graphjson._cli.report import write_text
from graphjson._diagnostics import counted
from graphjson._serde.document import Document
from graphjson._verify import Checked, check_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="a document or a plan blob, or - for standard input")
    parser.add_argument("second", metavar="B", help="the one to compare it with")


def main(arguments: argparse.Namespace) -> int:
    if arguments.first == arguments.second == STANDARD_INPUT:
        raise UsageError("only one of the two can be standard input")
    documents = open_document(arguments.first), open_document(arguments.second)
    found = differences(*(inspected(document).analysis.resolved for document in documents))
    say(*map(str, found))
    remark(counted(len(found), "difference") if found else "the same graph")
    return FINDINGS if found else CLEAN


def inspected(document: Document) -> Checked:
    """Infers what it can, and prints the errors and warnings. The document has to load, but need not be valid."""
    document.require()
    checked = check_graph(document)
    write_text([found for found in checked.diagnostics() if found.severity != "note"], sys.stderr, document.text)
    return checked
