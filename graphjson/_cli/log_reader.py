"""Reads the logs that `extract` is given."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

from graphjson._cli import describe_error, remark
from graphjson._cli.paths import STANDARD_INPUT
from graphjson._cli.report import write_text
from graphjson._debug.diagnosis.clues import Clues, Line, find_clues
from graphjson._diagnostics import Diagnostic, abridged
from graphjson._importers.logs.census import Census
from graphjson._importers.logs.files import DAMAGED, logs_in
from graphjson._importers.logs.hints import Signs
from graphjson._importers.logs.scanner import Scanner
from graphjson._importers.logs.text import chunks
from graphjson._os.folders import files_below
from graphjson._os.progress import progress
from graphjson._serde.document import OffsetType
from graphjson._serde.file_kinds import FileKind

_MOST_NAMED = 8
_LOG_NAME = re.compile(r"(?:log|out|err)(?:\.\w+)?$")


def first_few(names: list[str]) -> str:
    return ", ".join(abridged(names, _MOST_NAMED))


def _name_of(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


class LogReader:
    """Reads logs into a census. One that cannot be read is reported, and does not stop the rest."""

    def __init__(self, given: list[str], offset_type: OffsetType | None) -> None:
        self._given, self.names = given, [*map(_name_of, given)]
        self.census = Census(offset_type, self._show)
        #: For each log that was read, what it is instead if it has no graph.
        self.signs: dict[str, Signs | None] = {}
        #: The most telling error in the logs, beside those that belong to a graph's outcome.
        self.clues = Clues()
        self._clear_progress: Callable[[], object] = lambda: None
        self.is_unreadable = False
        self.cut_short = 0

    def read_all(self, output: Path) -> None:
        paths: list[str] = []
        for path in self._given:
            if path != STANDARD_INPUT and Path(path).is_dir():
                left_out = {os.path.realpath(output)} - {os.path.realpath(path)}
                paths += files_below(path, left_out, lambda error: self._report(describe_error(error)))
            else:
                paths.append(path)
        paths = list({path if path == STANDARD_INPUT else os.path.realpath(path): path for path in paths}.values())
        is_sized = all(path != STANDARD_INPUT and Path(path).is_file() for path in paths)
        with progress("reading", sum(Path(path).stat().st_size for path in paths) if is_sized else None, "B") as bar:
            self._clear_progress = bar.clear
            for path in paths:
                try:
                    self._read(path, bar.update, is_named=path in self._given)
                except (*DAMAGED, OSError) as error:
                    if isinstance(error, OSError) and error.errno:
                        self._report(describe_error(error))
                    else:
                        remark(f"{_name_of(path)}: the compressed data is cut short or damaged; what precedes was read")
                        self.cut_short += 1

    def most_telling(self) -> Signs:
        """Chooses among logs that all have no graph."""
        found = [signs for signs in self.signs.values() if signs]
        return max(found, key=lambda signs: (signs.is_log, signs.is_hlo, signs.has_text), default=Signs())

    def without_graphs(self) -> Iterator[str]:
        """Names the files that added nothing. A folder's or an archive's other files are listed in one line."""
        others = []
        for log, signs in self.signs.items():
            is_error = self.clues.line and self.clues.line.place.rpartition(":")[0] == log
            if signs and (signs.is_log or (log in self.names and not is_error)):
                yield f"found no graph in {log}. {signs.explain()[0]}"
            elif signs:
                others.append(log)
        if others:
            yield f"found no graph in {first_few(others)}"

    def _read(self, path: str, advance: Callable[[int], object], *, is_named: bool) -> None:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as stream:
            for name, log in logs_in(_name_of(path), stream, advance):
                if not isinstance(log, FileKind):
                    self.signs[name] = None  # a log that is cut short is named for that
                    self._scan(name, log, is_named=is_named)
                elif not log.is_packed and (not is_named or name != _name_of(path)):
                    self.signs[name] = Signs()
                else:
                    self._report(f"{name} is {log.name}{'' if log.is_packed else ', not a log'}. {log.help}")

    def _scan(self, name: str, log: io.BufferedIOBase, *, is_named: bool) -> None:
        scanner = Scanner(self.census, name)
        signs = self.signs[name] = scanner.scan(chunks(log))
        # A folder may also hold code and notes that only speak of errors.
        if is_named or not signs or signs.is_log or _LOG_NAME.search(name):
            lines = scanner.excerpt.lines(has_graph=not signs)
            self.clues = self.clues.completed_by(find_clues(Line(f"{name}:{at}", text) for at, text in lines))

    def _show(self, diagnostics: list[Diagnostic]) -> None:
        if diagnostics:
            self._clear_progress()
            write_text(diagnostics, sys.stderr)

    def _report(self, problem: str) -> None:
        remark(f"graphjson: {problem}")
        self.is_unreadable = True
