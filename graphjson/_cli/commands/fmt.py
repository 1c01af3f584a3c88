"""graphjson fmt"""

import argparse
import errno
import sys

from graphjson._cli import say
from graphjson._cli.paths import STANDARD_INPUT, Batch, add_paths
from graphjson._cli.report import write_text
from graphjson._diagnostics import counted
from graphjson._os.files import is_stream, write_atomically
from graphjson._serde.json_text import render, with_sorted_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a document would change")


def main(arguments: argparse.Namespace) -> int:
    batch, changed, invalid = Batch(arguments), 0, 0
    for path, document in batch:
        if errors := document.errors_in_writing():
            write_text(document.diagnostics(errors), sys.stderr, document.text)
            invalid += 1
            continue
        data = render(with_sorted_keys(document.value)).encode()
        if path == STANDARD_INPUT and not arguments.check:
            sys.stdout.buffer.write(data)
        elif data != document.data:
            try:
                if not arguments.check:
                    _rewrite(path, data)
            except OSError as error:
                batch.report(error)
                continue
            say(f"{'would reformat' if arguments.check else 'reformatted'} {path}")
            changed += 1
    outcome = f"{changed} {'to reformat' if arguments.check else 'reformatted'}"
    if invalid:
        outcome += f", {counted(invalid, 'invalid one')} left untouched"
    return batch.finish(outcome, failed=bool(invalid or (arguments.check and changed)))


def _rewrite(path: str, data: bytes) -> None:
    if is_stream(path):
        raise OSError(errno.ESPIPE, "A stream cannot be rewritten; `graphjson fmt -` formats standard input", path)
    write_atomically(path, data)
