"""graphjson fmt"""

import argparse
import sys
from pathlib import Path

from graphjson._cli import counted
from graphjson._cli.paths import STANDARD_INPUT, Batch, add_paths
from graphjson._cli.report import write_text
from graphjson._diagnostics import printable
from graphjson._files import write_atomically
from graphjson._wire.text import render, with_sorted_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if a document would change")


def main(arguments: argparse.Namespace) -> int:
    batch, changed, faulty = Batch(arguments), 0, 0
    for path, document in batch:
        if errors := document.errors_in_writing():
            write_text(document.diagnostics(errors), sys.stderr, document.text)
            faulty += 1
            continue
        text = render(with_sorted_keys(document.value))
        try:
            if path == STANDARD_INPUT and not arguments.check:
                sys.stdout.buffer.write(text.encode())
            elif text != document.text or (path != STANDARD_INPUT and Path(path).read_bytes() != text.encode()):
                if not arguments.check:
                    write_atomically(path, text.encode())
                print(f"{'would reformat' if arguments.check else 'reformatted'} {printable(path)}")
                changed += 1
        except BrokenPipeError:
            raise
        except OSError as error:
            batch.report(error)
    outcome = f"{changed} {'to reformat' if arguments.check else 'reformatted'}"
    if faulty:
        outcome += f", {counted(faulty, 'faulty one')} left untouched"
    return batch.finish(outcome, failed=bool(faulty or (arguments.check and changed)))
