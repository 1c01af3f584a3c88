"""Sums up the verdicts on many documents in one table: a row for each problem, and last what builds."""

import os
import re
from collections.abc import Sequence

from graphjson._debug.support import Verdict
from graphjson._debug.support.matrix import escaped, grouped, markdown_table, notes, where
from graphjson._diagnostics import printable
from graphjson._show.listing import table

_WORST_FIRST = ("refused", "known bug", "unknown", "split", "builds")
_MOST_ROWS, _LONGEST_REASON = 16, 90


def overview_as_text(verdicts: Sequence[Verdict]) -> str:
    heading, *rows = _rows(verdicts)
    problems, fine = ([row for row in rows if (row[0] == "builds") is builds] for builds in (False, True))
    shown = [*problems[:_MOST_ROWS], *fine]
    lines = table([heading, *([*row[:-1], _shortened(row[-1])] for row in shown)])
    if problems:
        hidden = len(problems[_MOST_ROWS:])
        lines.append(f"{hidden} more rows are left out. " * bool(hidden) + "--details gives each document in full.")
    return "".join(f"{printable(line)}\n" for line in (*lines, *notes(verdicts)))


def overview_as_markdown(verdicts: Sequence[Verdict]) -> str:
    return markdown_table(_rows(verdicts)) + "".join(f"\n{escaped(line)}\n" for line in notes(verdicts))


def _shortened(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else reason[: _LONGEST_REASON - 1] + "…"


def _problems(verdict: Verdict) -> list[tuple[str, str]]:
    """A node's own figures are left out, so that the documents which meet one bug share a row."""
    if verdict.verdict == "refused":
        return [("refused", verdict.reason)]
    bugs = [("known bug", re.sub(r" \(here .*", "", bug)) for bug in verdict.known_bugs]
    return bugs if verdict.verdict == "builds" else [(verdict.verdict, verdict.reason), *bugs]


def _rows(verdicts: Sequence[Verdict]) -> list[list[str]]:
    documents = grouped(verdicts, lambda verdict: verdict.file)
    folder = os.path.commonprefix(list(documents)).rpartition(os.sep)[0]  # noqa: RUF071
    alike: dict[tuple[str, str, str], list[str]] = {}
    sound = 0
    for file, own in documents.items():
        problems = dict.fromkeys(problem for verdict in own for problem in _problems(verdict))
        sound += not problems
        for problem in problems:
            cells = where([verdict for verdict in own if problem in _problems(verdict)], own)
            alike.setdefault((*problem, cells), []).append(file.removeprefix(folder + os.sep) if folder else file)
    rank = _WORST_FIRST.index
    rows = [
        [status, cells, files[0] + f" and {len(files) - 1} more" * (len(files) > 1), reason]
        for (status, reason, cells), files in sorted(alike.items(), key=lambda row: (rank(row[0][0]), -len(row[1])))
    ]
    if sound:
        rows.append(["builds", where(verdicts, verdicts), f"the other {sound}" if rows else f"all {sound}", ""])
    return [["Verdict", "Where", "Documents", "Why" * bool(alike)], *rows]
