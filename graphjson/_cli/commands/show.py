"""graphjson show"""

import argparse
import sys

from graphjson._cli import CLEAN, FINDINGS, UsageError, remark, say
from graphjson._cli.commands.diff import inspected
from graphjson._cli.options import add_document
from graphjson._cli.paths import open_document
from graphjson._serde.file_kinds import PLAN_FILE, file_kind
from graphjson._show.layers import MAX_PLACES, TooLarge
from graphjson._show.listing import as_text
from graphjson._show.picture import Picture, as_dot, as_mermaid
from graphjson._show.svg import as_svg

_PICTURES = {"dot": as_dot, "mermaid": as_mermaid, "svg": as_svg}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser, "a document, a plan blob or a plan file")
    parser.add_argument("--format", choices=["text", *_PICTURES], default="text")


def main(arguments: argparse.Namespace) -> int:
    document = open_document(arguments.document)
    if file_kind(document.data) is PLAN_FILE:
        return _show_plan(str(document.file), document.data, arguments.format)
    checked = inspected(document)
    graph = checked.analysis.resolved
    if arguments.format == "text":
        sys.stdout.write(as_text(graph, is_valid=checked.is_valid))
    else:
        try:
            sys.stdout.buffer.write(_PICTURES[arguments.format](Picture(graph)).encode())
        except TooLarge:
            remark(f"graphjson: the picture is past the limit of {MAX_PLACES:,} boxes and bends; use --format dot")
            return FINDINGS
    return CLEAN if checked.is_valid else FINDINGS


def _show_plan(name: str, data: bytes, format: str) -> int:
    from graphjson._backends.cudnn.storage.plan_file import PlanFile

    if format != "text":
        raise UsageError(f"{name} is a plan file, which holds no graph to draw; leave out --format")
    say(*PlanFile.read(name, data).describe())
    return CLEAN
