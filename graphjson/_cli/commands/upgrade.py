"""graphjson upgrade"""

import argparse
import sys

from graphjson._cli import CLEAN, FINDINGS, remark
from graphjson._cli.options import add_document, add_offset_type, add_output
from graphjson._cli.paths import STANDARD_INPUT, check_output, open_document
from graphjson._cli.report import write_text
from graphjson._os.files import write_atomically
from graphjson._serde.upgraded import upgraded
from graphjson._verify import check_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_document(parser, "a document or a plan blob")
    add_output(parser, "FILE", "where to write; - is standard output")
    add_offset_type(parser)


def main(arguments: argparse.Namespace) -> int:
    source, output = arguments.document, arguments.output
    check_output(None if output == STANDARD_INPUT else output, "JSON", (".json", ".txt", ".log", ".yaml", ".yml"))
    document = open_document(source, arguments.offset_type)
    checked = check_graph(document)
    write_text(checked.diagnostics(), sys.stderr, document.text)
    if not checked.is_valid:
        remark("nothing was written")
        return FINDINGS
    if output == STANDARD_INPUT:
        sys.stdout.buffer.write(upgraded(document.graph))
    else:
        write_atomically(output, upgraded(document.graph))
    return CLEAN
