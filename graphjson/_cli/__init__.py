"""The command line. Each command is a module with `add_arguments(parser)` and `main(arguments) -> int`."""

import sys

CLEAN, FINDINGS, UNUSABLE = 0, 1, 2


class UsageError(Exception):
    """Wrong usage or a missing installation: exit status 2."""


def say(*lines: str, is_remark: bool = False) -> None:
    """Prints lines of a result. What a document or a log put into them cannot drive the terminal."""
    from graphjson._diagnostics import printable  # this module is loaded before Ctrl-C is handled

    for line in lines:
        print(printable(line), file=sys.stderr if is_remark else sys.stdout, flush=True)


def remark(*lines: str) -> None:
    """Prints to standard error, so that standard output holds only results."""
    say(*lines, is_remark=True)


def describe_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename is not None else str(error)
