"""graphjson extract"""

import argparse
from pathlib import Path

from graphjson._cli import UNUSABLE
from graphjson._cli.extraction import explain_absence, write_graphs
from graphjson._cli.log_reader import LogReader
from graphjson._cli.options import add_offset_type, add_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a log of cuDNN or cudnn-frontend, an error message, XLA's HLO, other text with graphs in it, a folder of "
        "those, or - for standard input; it may be compressed or in an archive",
    )
    add_output(parser, "DIR", "the folder for the graphs")
    add_offset_type(parser)


def main(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    reader = LogReader(arguments.logs, arguments.offset_type)
    reader.read_all(folder)
    if reader.census.entries or reader.census.truncated:
        return write_graphs(reader, folder)
    if reader.is_unreadable:
        return UNUSABLE
    return explain_absence(reader)
