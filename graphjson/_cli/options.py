"""The options that several commands take."""

import argparse
from typing import get_args

from graphjson._cli import UsageError
from graphjson._serde.document import OffsetType


def add_document(parser: argparse.ArgumentParser, kinds: str = "a document") -> None:
    parser.add_argument("document", metavar="DOC", help=f"{kinds}, or - for standard input")


def add_output(parser: argparse.ArgumentParser, metavar: str, help: str) -> None:
    parser.add_argument("-o", "--output", required=True, metavar=metavar, help=help)


def add_offset_type(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--offset-type",
        type=str.lower,
        choices=get_args(OffsetType),
        help="the type of the ragged offsets that the writer left out",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="FILE", help="a safetensors or .npz file; missing inputs are random")


def add_seed(parser: argparse.ArgumentParser) -> None:
    def integer(text: str) -> int:
        if int(text) < 0:
            raise UsageError("--seed must not be negative")
        return int(text)

    parser.add_argument("--seed", type=integer, default=0, metavar="N", help="for the random inputs (default: 0)")


def add_backend(parser: argparse.ArgumentParser, purpose: str = "") -> None:
    from graphjson._backends.plan import Backend  # a command that runs nothing needs no NumPy

    help = f"{purpose}auto takes cuDNN where there is a GPU"
    parser.add_argument("--backend", choices=get_args(Backend), default="auto", help=help)


def add_no_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-split", action="store_true", help="give cuDNN the document as it is written, known bugs included"
    )


def add_engine(parser: argparse.ArgumentParser, *, or_all: bool = False) -> None:
    def checked(text: str) -> str:
        from graphjson._backends.cudnn.frontend.engine_names import EngineName  # the reference needs nothing of cuDNN's

        try:
            return text if or_all and text == "all" else str(EngineName.parse(text))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    help = "build the document as it is written with this engine, such as eng2_k24=7"
    parser.add_argument("--engine", type=checked, metavar="NAME", help=help + "; --check also takes all" * or_all)


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="time cuDNN's engines, and cache the fastest")


def add_judging(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sample",
        action="store_true",
        help="check one row in 64 of attention, matmuls and convolutions, and all for NaN",
    )
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="NAME", help="judge these outputs alone; otherwise all must pass"
    )
    parser.add_argument(
        "--trust-inputs",
        action="store_true",
        help="do not hold a backward node's O, Stats or saved statistics to the forward pass",
    )
