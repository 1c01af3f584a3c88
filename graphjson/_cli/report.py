"""Renders findings as text, JSON, GitHub annotations or SARIF."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

from graphjson._diagnostics import Diagnostic, printable
from graphjson._diagnostics.rules import catalogue
from graphjson._version import __version__

_WINDOW = 100
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_WORKFLOW_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_WORKFLOW_PROPERTY = _WORKFLOW_DATA | str.maketrans({":": "%3A", ",": "%2C"})


def write_text(diagnostics: Sequence[Diagnostic], stream: TextIO, source: str | None = None) -> None:
    """Writes each finding, with its line of `source`, the text of the file that it is about."""
    lines = source.split("\n") if source and diagnostics else []
    is_coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    for found in diagnostics:
        on, off = (f"\x1b[{_COLOURS[found.severity]}m", "\x1b[0m") if is_coloured else ("", "")
        heading = f"{found.severity}[{found.code}]"
        stream.write(str(found).replace(heading, f"{on}{heading}{off}", 1) + "\n")
        where = f" at {printable(found.pointer[:_WINDOW])}" if found.pointer else ""
        if lines and found.line and found.column:
            before, after = _window(lines[found.line - 1], found.column - 1)
            gutter = " " * len(str(found.line))
            stream.write(f" {found.line} | {before}{after}\n {gutter} | {' ' * len(before)}{on}^{off}{where}\n")
        stream.write(f"  help: {printable(found.help)}\n\n")


def _window(line: str, at: int) -> tuple[str, str]:
    """Splits the line at `at`, and trims it to what a terminal shows: logs hold a whole document on one line."""
    start = max(0, at - _WINDOW // 2) if len(line) > _WINDOW else 0
    end = start + _WINDOW
    before = "…" * (start > 0) + line[start:at]
    after = line[at:end].rstrip() + "…" * (end < len(line))
    return printable(before.replace("\t", " ")), printable(after.replace("\t", " "))


def as_json(diagnostics: Iterable[Diagnostic]) -> str:
    return json.dumps([asdict(found) for found in diagnostics], indent=2) + "\n"


def as_github(diagnostics: Iterable[Diagnostic]) -> str:
    commands = []
    for found in diagnostics:
        properties = {"file": found.file, "line": found.line, "col": found.column, "title": found.code}
        listed = ",".join(
            f"{key}={printable(str(value).translate(_WORKFLOW_PROPERTY))}" for key, value in properties.items() if value
        )
        text = printable(f"{found.message}\n{found.help}".translate(_WORKFLOW_DATA))
        commands.append(f"::{'notice' if found.severity == 'note' else found.severity} {listed}::{text}\n")
    return "".join(commands)


def _sarif_text(text: str) -> dict[str, str]:
    """Escapes a SARIF message, in which braces make placeholders and `[text](target)` makes a link."""
    text = printable(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}


def _sarif_result(found: Diagnostic) -> dict[str, object]:
    path = Path(found.file or "")
    place: dict[str, object] = {
        "artifactLocation": {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}
    }
    if found.line:
        place["region"] = {"startLine": found.line, "startColumn": found.column}
    return {
        "ruleId": found.code,
        "level": found.severity,
        "message": _sarif_text(f"{found.message.rstrip('.')}. {found.help}".replace("?. ", "? ", 1)),
        "locations": [{"physicalLocation": place, "logicalLocations": [{"fullyQualifiedName": found.pointer}]}],
    }


def as_sarif(diagnostics: Iterable[Diagnostic]) -> str:
    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "fullDescription": _sarif_text(rule.reason),
            "help": _sarif_text(rule.help),
            "defaultConfiguration": {"level": rule.severity},
        }
        for rule in catalogue().values()
    ]
    run = {
        "tool": {"driver": {"name": "graphjson", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(found) for found in diagnostics],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


FORMATS = {"json": as_json, "github": as_github, "sarif": as_sarif}
