"""graphjson extract"""

import argparse
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count
from pathlib import Path

from graphjson._backends.cudnn.frontend.reasons import condense
from graphjson._cli import CLEAN, FINDINGS, UNUSABLE, UsageError, counted, describe, remark
from graphjson._cli.commands.upgrade import add_offset_type
from graphjson._cli.paths import STANDARD_INPUT
from graphjson._cli.report import write_text
from graphjson._diagnostics import Diagnostic, abridged
from graphjson._diagnostics.rules import legacy
from graphjson._importers.logs.archives import DAMAGED, logs_in
from graphjson._importers.logs.census import Census
from graphjson._importers.logs.dumps import Inputs
from graphjson._importers.logs.hints import Signs
from graphjson._importers.logs.results import Result, results
from graphjson._importers.logs.scanner import Scanner
from graphjson._importers.logs.text import chunks
from graphjson._os.files import write_together
from graphjson._os.progress import progress
from graphjson._serde.document import OffsetType
from graphjson._serde.file_kinds import FileKind
from graphjson._show.listing import table

_MOST_NAMED = 8
_HOPPER = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a log of cuDNN or cudnn-frontend, other text with graphs in it, a folder of those, or - for standard "
        "input; it may be compressed or in an archive",
    )
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder for the graphs")
    add_offset_type(parser)


def main(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    reader = _Reader(arguments.offset_type)
    census = reader.census
    reader.read_all(arguments.logs, folder)
    if not census.entries and not census.truncated:
        if reader.is_unreadable:
            return UNUSABLE
        names = ", ".join(abridged(list(map(_name, arguments.logs)), _MOST_NAMED))
        raise UsageError(f"found no graph in {names}. {reader.explanation()}")

    output = _Output(folder)
    files = {
        result: output.add(result.entry.stem, ".json", document) if document else None
        for result, document in results(census, condense)
    }
    dumps = list(_add_dumps(files, output))
    if output.new:
        write_together(folder, output.new)
    if files:
        print(*_table(files, has_several_logs=len(reader.signs) > 1), sep="\n", flush=True)
    for line in (*dumps, *reader.without_graphs(arguments.logs)):
        remark(line)
    _remark_on(files, census.stray_error)
    written = set(filter(None, files.values()))
    if others := [path for path in folder.glob("*.json") if path.name not in written]:
        remark(f"{folder} also holds {counted(len(others), 'other .json file')}, left untouched")
    counts = {
        "not written": sum(not file for file in files.values()),
        "invalid": sum(bool(file and result.entry.errors) for result, file in files.items()),
        "truncated": census.truncated + reader.cut_short,
    }
    problems = [f"; {number} {problem}" for problem, number in counts.items() if number]
    remark(f"{counted(len(written), 'graph')} in {folder}{''.join(problems)}")
    if written:
        remark(f"next: {_next_command(files, folder)}")
    return UNUSABLE if reader.is_unreadable else FINDINGS if problems else CLEAN


def _name(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


class _Reader:
    """Reads logs into a census. One that cannot be read is reported, and does not stop the rest."""

    def __init__(self, offset_type: OffsetType | None) -> None:
        self.census = Census(offset_type, self._show)
        #: For each log that was read, what it is instead if it has no graph.
        self.signs: dict[str, Signs | None] = {}
        self._clear_progress: Callable[[], object] = lambda: None
        self.is_unreadable = False
        self.cut_short = 0

    def read_all(self, given: list[str], output: Path) -> None:
        by_target = {
            path if path == STANDARD_INPUT else os.path.realpath(path): path for path in self._files(given, output)
        }
        paths = list(by_target.values())
        is_sized = all(path != STANDARD_INPUT and Path(path).is_file() for path in paths)
        with progress("reading", sum(Path(path).stat().st_size for path in paths) if is_sized else None, "B") as bar:
            self._clear_progress = bar.clear
            for path in paths:
                try:
                    self._read(path, bar.update, is_named=path in given)
                except (*DAMAGED, OSError) as error:
                    if isinstance(error, OSError) and error.errno:
                        self._report(describe(error))
                    else:
                        remark(f"{_name(path)}: the compressed data is cut short or damaged; what precedes was read")
                        self.cut_short += 1

    def explanation(self) -> str:
        """Explains the most telling of logs that all have no graph."""
        found = [signs for signs in self.signs.values() if signs]
        signs = max(found, key=lambda signs: (signs.is_log, signs.is_hlo, signs.has_text), default=Signs())
        return " ".join(signs.explain(self.census.stray_error))

    def without_graphs(self, given: list[str]) -> Iterator[str]:
        """Names the files that added nothing. A folder's or an archive's other files are listed in one line."""
        others = []
        for log, signs in self.signs.items():
            if signs and (signs.is_log or log in map(_name, given)):
                yield f"found no graph in {log}. {signs.explain('')[0]}"
            elif signs:
                others.append(log)
        if others:
            yield f"found no graph in {', '.join(abridged(others, _MOST_NAMED))}"

    def _files(self, given: list[str], output: Path) -> Iterator[str]:
        for path in given:
            if path == STANDARD_INPUT or not Path(path).is_dir():
                yield path
                continue
            walked = {os.path.realpath(output)} - {os.path.realpath(path)}
            for parent, folders, names in os.walk(path, onerror=lambda e: self._report(describe(e)), followlinks=True):
                if (real := os.path.realpath(parent)) in walked:
                    folders.clear()
                    continue
                walked.add(real)
                folders.sort()
                files = (Path(parent, name) for name in sorted(names))
                yield from (str(file) for file in files if file.is_file() or not file.exists())

    def _read(self, path: str, advance: Callable[[int], object], *, is_named: bool) -> None:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as stream:
            for name, log in logs_in(_name(path), stream, advance):
                if not isinstance(log, FileKind):
                    self.signs[name] = None  # a log that is cut short is named for that
                    self.signs[name] = Scanner(self.census, name).scan(chunks(log))
                elif not log.is_packed and (not is_named or name != _name(path)):
                    self.signs[name] = Signs()
                else:
                    self._report(f"{name} is {log.name}{'' if log.is_packed else ', not a log'}. {log.help}")

    def _show(self, diagnostics: list[Diagnostic]) -> None:
        if diagnostics:
            self._clear_progress()
            write_text(diagnostics, sys.stderr)

    def _report(self, problem: str) -> None:
        remark(f"graphjson: {problem}")
        self.is_unreadable = True


class _Output:
    """Chooses the names of files, so that none is ever replaced and all can be written together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.new: dict[str, bytes] = {}

    def add(self, stem: str, suffix: str, data: bytes) -> str:
        """Returns the first name that is free or holds the data already."""
        for number in count(1):
            path = self.folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
            if os.path.lexists(path):
                if path.is_file() and path.read_bytes() == data:
                    break
            elif self.new.setdefault(path.name, data) == data:
                break
        return path.name


def _add_dumps(files: dict[Result, str | None], output: _Output) -> Iterator[str]:
    for result, file in files.items():
        for age, inputs in enumerate(reversed(result.entry.calls) if file else ()):
            name = output.add(f"{str(file).removesuffix('.json')}.inputs", ".safetensors", _encoded(inputs))
            call = "an earlier" if age else "the last"
            yield f"{output.folder / name}: the tensors dumped by {call} call of #{result.number}"


def _encoded(inputs: Inputs) -> bytes:
    import numpy as np

    from graphjson._arrays.tensor_files import encode_tensors

    arrays = {slot.key: np.array(values, slot.data_type.lower()).reshape(slot.dim) for slot, values in inputs}
    return encode_tensors(arrays)


def _failed_first(files: dict[Result, str | None]) -> list[Result]:
    return sorted(files, key=lambda result: not result.outcome.error)


def _table(files: dict[Result, str | None], *, has_several_logs: bool) -> list[str]:
    rows = [("#", "graph", "line", "built", "validated", "outcome", "what varies")]
    for result in _failed_first(files):
        entry = result.entry
        needs_flag = entry.errors == [legacy.OFFSET_TYPE_UNKNOWN.code]
        problem = f"invalid: {', '.join(entry.errors)}" if entry.errors else ""
        if needs_flag or (entry.outline and not files[result]):
            problem = "needs --offset-type" if needs_flag else f"{', '.join(entry.errors)}: {entry.outline}"
        rows.append((
            str(result.number),
            files[result] or "(not written)",
            f"{entry.log}:{entry.line}" if has_several_logs else str(entry.line),
            str(max(entry.counts.values())),
            {True: "yes", False: "no", None: "not logged"}[entry.is_validated],
            _outcome(result),
            "; ".join(filter(None, (problem, result.varies))),
        ))  # fmt: skip
    # A frontend's log in which all went well has nothing to say here that is worth the width.
    has_outcomes = any(r.outcome.error or r.outcome.sm_version or not r.entry.is_from_frontend for r in files)
    return table(rows if has_outcomes else [(*row[:5], row[6]) for row in rows])


def _outcome(result: Result) -> str:
    outcome = result.outcome
    what = "FAILED" if outcome.error else " ".join(filter(None, (outcome.stage, re.split("[ _]", outcome.engine)[0])))
    where = [f"cuDNN {outcome.cudnn_version}"] * bool(outcome.cudnn_version)
    where += [f"SM{outcome.sm_version}"] * bool(outcome.sm_version)
    return ", ".join(filter(None, (what, *where))) or "not logged"


def _remark_on(files: dict[Result, str | None], stray_error: str) -> None:
    """States each failure and each note once, with the graphs that it is true of."""
    numbers: defaultdict[str, list[str]] = defaultdict(list)
    for result in _failed_first(files):
        if result.outcome.error:
            numbers[": ".join(filter(None, ("failed", result.outcome.error, result.reasons)))].append(
                f"#{result.number}"
            )
    if stray_error and not numbers:
        remark(f"an error that belongs to none of these graphs: {stray_error}")
    for result, file in files.items():
        for note in result.notes if file else ():
            numbers[f"note: {note}"].append(f"#{result.number}")
    for text, graphs in numbers.items():
        remark(f"{', '.join(abridged(graphs, _MOST_NAMED))} {text}")


def _next_command(files: dict[Result, str | None], folder: Path) -> str:
    """Suggests how to reproduce the first failure, or else how to check the first graph."""
    written = [result for result in _failed_first(files) if files[result]]
    result = min(written, key=lambda result: 0 if result.outcome.error else 1 if result.entry.errors else 2)
    path, outcome = shlex.quote(str(folder / str(files[result]))), result.outcome
    if result.entry.errors:
        return f"graphjson validate {path}"
    if outcome.error and not outcome.stage and outcome.sm_version == _HOPPER:
        return f"graphjson compile {path} --target h100 --no-split -o {shlex.quote(str(folder / 'graph.plan'))}"
    return f"graphjson run {path} --check{' --no-split' * bool(outcome.error)}"
