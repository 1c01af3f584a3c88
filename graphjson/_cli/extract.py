"""graphjson extract"""

import argparse
import io
import os
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path

from graphjson._cli import CLEAN, FINDINGS, UsageError, counted, remark
from graphjson._cli.paths import STANDARD_INPUT
from graphjson._cli.report import write_text
from graphjson._cli.upgrade import add_offset_type
from graphjson._diagnostics.rules import legacy
from graphjson._logs.census import Census, Entry, Inputs
from graphjson._serde.file_kinds import HEAD_BYTES, file_kind
from graphjson._serde.logs import scan
from graphjson._show.listing import table
from graphjson._support.files import write_atomically

_HEADINGS = ("#", "graph", "line", "built", "validated", "what varies")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="any text with documents in it, or - for standard input")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder for the graphs")
    add_offset_type(parser)


def main(arguments: argparse.Namespace) -> int:
    folder, is_piped = Path(arguments.output), arguments.log == STANDARD_INPUT
    log = "<stdin>" if is_piped else arguments.log
    census = Census(
        log,
        arguments.offset_type,
        write=lambda stem, data: _keep(folder, stem, ".json", data),
        report=lambda diagnostics: write_text(diagnostics, sys.stderr),
    )
    with nullcontext(sys.stdin.buffer) if is_piped else Path(log).open("rb") as stream:
        kind = file_kind(stream.peek(HEAD_BYTES)) if isinstance(stream, io.BufferedReader) else None
        for event in scan(stream):
            census.take(event)
    entries = list(census.entries.values())
    if not entries and not census.truncated:
        if kind:
            raise UsageError(f"{log} is {kind.name}, not a log. {kind.help}")
        hint = "cudnn-frontend logs them if CUDNN_FRONTEND_LOG_INFO=1 and CUDNN_FRONTEND_LOG_FILE are both set"
        raise UsageError(f"found no graph in {log}; {hint}")

    if entries:
        print(*table([_HEADINGS, *(_row(entry, census.has_banners) for entry in entries)]), sep="\n", flush=True)
    for entry in entries:
        for age, inputs in enumerate(reversed(entry.executions)):
            name = _keep(folder, f"{str(entry.file).removesuffix('.json')}.inputs", ".safetensors", _saved(inputs))
            remark(
                f"{folder / name}: the tensors dumped by {'an earlier' if age else 'the last'} call of #{entry.number}"
            )
    written = {entry.file for entry in entries if entry.file}
    if others := [path for path in folder.glob("*.json") if path.name not in written]:
        remark(f"{folder} also holds {counted(len(others), 'other .json file')}, left untouched")
    outcomes = {
        "not written": len(entries) - len(written),
        "invalid": sum(bool(entry.file and entry.errors) for entry in entries),
        "truncated": census.truncated,
    }
    faults = [f"; {number} {outcome}" for outcome, number in outcomes.items() if number]
    remark(f"{counted(len(written), 'graph')} in {folder}{''.join(faults)}")
    return FINDINGS if faults else CLEAN


def _keep(folder: Path, stem: str, suffix: str, data: bytes) -> str:
    """Store the data under the first name that is free or holds it already, so that no file is ever replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    path = next(path for path in paths if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == data))
    if not path.exists():
        write_atomically(path, data)
    return path.name


def _saved(inputs: Inputs) -> bytes:
    import numpy as np

    from graphjson._runtime.tensor_files import encode_tensors

    arrays = {slot.key: np.array(values, slot.data_type.lower()).reshape(slot.dim) for slot, values in inputs}
    return encode_tensors(arrays)


def _row(entry: Entry, has_banners: bool) -> tuple[str, ...]:
    needs_flag = entry.errors == [legacy.OFFSET_TYPE_UNKNOWN.code]
    faults = "needs --offset-type" if needs_flag else f"invalid: {', '.join(entry.errors)}" if entry.errors else ""
    return (
        str(entry.number),
        entry.file or "(not written)",
        str(entry.line),
        str(entry.times_built),
        "yes" if entry.is_validated else "no" if has_banners else "not logged",
        "; ".join(filter(None, (faults, entry.varies))),
    )
