"""Defines rules, their findings and the error that carries them, and formats text for their messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
JsonPath = tuple[str | int, ...]

_LONGEST_QUOTE = 120
_MOST_IN_AN_ERROR = 20


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One finding, with its place in the document.

    Attributes:
        file: The document's path. Like `line` and `column`, which count from 1, it is None where there was no text.
        pointer: The place as a JSON Pointer.
        code: The rule's code, such as "GJ301".
        help: The next step to take.
    """

    __module__ = "graphjson"

    file: str | None
    line: int | None
    column: int | None
    pointer: str
    code: str
    severity: Severity
    message: str
    help: str

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None) or self.pointer
        return printable(f"{place}{': ' if place else ''}{self.severity}[{self.code}] {self.message}")


class GraphError(ValueError):
    """A graph that cannot be read, written or run. `diagnostics` says where and why."""

    __module__ = "graphjson"

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        lines = [f"{found}\n  help: {printable(found.help)}" for found in self.diagnostics[:_MOST_IN_AN_ERROR]]
        if more := len(self.diagnostics) - len(lines):
            lines.append(f"and {more} more")
        return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class Rule:
    """An entry of the catalogue. A code is never reused or given another meaning."""

    code: str
    name: str
    severity: Severity
    reason: str
    help: str

    def at(self, subject: object, path: JsonPath, message: str, help: str | None = None) -> "Finding":
        return Finding(self, subject, path, message, help or self.help)


@dataclass(frozen=True, slots=True)
class Finding:
    """A violation of a rule that has not yet been located in a file.

    `subject` is a Node or a Tensor and `path` leads on from its entry; with no subject, `path` starts at the root.
    """

    rule: Rule
    subject: object
    path: JsonPath
    message: str
    help: str

    @property
    def is_error(self) -> bool:
        return self.rule.severity == "error"

    def diagnostic(
        self, path: JsonPath = (), file: str | None = None, line: int | None = None, column: int | None = None
    ) -> Diagnostic:
        rule = self.rule
        return Diagnostic(file, line, column, pointer(path), rule.code, rule.severity, self.message, self.help)


def any_error(findings: Iterable[Finding]) -> bool:
    return bool(findings) and any(finding.is_error for finding in findings)  # most lists are empty


def pointer(path: JsonPath) -> str:
    """Returns the JSON Pointer (RFC 6901) of a path."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def printable(text: str) -> str:
    """Escapes control and direction characters, so that a terminal shows them and does not obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def quote(text: str) -> str:
    """Quotes a user's text for a message, and cuts it if it is long."""
    return f'"{text[:_LONGEST_QUOTE]}…"' if len(text) > _LONGEST_QUOTE else f'"{text}"'


def listing(items: Sequence[object], conjunction: str = "and") -> str:
    """Joins items as in `a, b and c`."""
    *most, last = map(str, items)
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: Sequence[object], most: int) -> list[str]:
    """Returns the first few items, followed by a count such as `3 more`."""
    return [*map(str, items[:most]), *([f"{len(items) - most} more"] if len(items) > most else [])]


def did_you_mean(meant: str | None) -> str:
    return f"; did you mean {quote(meant)}?" if meant else ""


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that `word` is most likely a misspelling of."""
    import difflib  # only an invalid document pays for it

    by_folded = {candidate.casefold(): candidate for candidate in known}
    folded = word[:_LONGEST_QUOTE].casefold()
    extended = [name for name in by_folded if name.startswith(folded + "_")]
    matches = difflib.get_close_matches(folded, extended or by_folded, n=1, cutoff=0 if extended else 0.6)
    return by_folded[folded] if folded in by_folded else by_folded[matches[0]] if matches else None
