"""graphjson schema"""

import argparse
import sys

from graphjson._cli import CLEAN
from graphjson._serde.schema import schema_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since the command takes no arguments."""


def main(arguments: argparse.Namespace) -> int:
    sys.stdout.write(schema_text())
    return CLEAN
