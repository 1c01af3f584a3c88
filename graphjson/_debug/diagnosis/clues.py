"""Reads from a text which error of the catalogue it holds, and the facts around that error."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from graphjson._verify.known_bugs.record import Version, parse_number

_MOST_REASONS = 3
_LONGEST_LEAD = 160
_NUMBER = re.compile(r"\d+")
_NUMBERED_STATUS = re.compile(r"<unknown cudnn status: (\d+)>")
_REASON = re.compile(r"CUDNN_STATUS_(?!SUCCESS)\w+; Reason: .*")
#: What libraries add to every message.
_PADDING = re.compile(
    r"\.* *(?:For more information, enable|\(Could this error|\(Triggered internally|CUDA kernel errors might).*"
    r"| ; GPU=-?\d+| ; (?:hostname|file|line)=\S*"
)
_LEAD = re.compile(r".*?(?:\w(?:Error|Exception|Warning): (?!$)|\.cc?:\d+(?: [^\]]*)?\] |\be! +(?:Error: )?)")
_KERNEL = re.compile(r"\bcudnn_generated_\w+|\bsm\d+_xmma_\w+_cudnn\w*|\bcudnn::\w+::\w*kernel\w*")
#: A list of architectures says what a build supports, so each of these counts only if it finds just one.
_ARCHITECTURES = (
    r'smVersion\\?": ?(\d{2,3})\d\b',
    r"(?i:capability)(?: of)?[ :=(]+(?:sm_)?(\d{1,2})(?:\.|, ?)?(\d)\b",
    r"cudnn_generated_\w*?sm(\d{2,3})_",
    r"\b(?i:sm)[_ ]?(\d{1,2})\.?(\d)[af]?\b",
)
_CUDNN = (
    r"Loaded runtime CuDNN library: (\d+\.\d+\.\d+)",
    r"found runtime version \((\d+, \d+, \d+)\)",
    r"CuDNN \(v(\d{4,6})",
    r"(?i:cudnn)(?:[-_]cu1\d|[ _]backend)?(?i:[ _]version)?[ :=v]+"
    r"([789]\.\d+(?:\.\d+)?|[89]\d{3,4}\b)(?!\.?[*x+]| or )",
)
_NVRTC = (r"(?i:nvrtc)(?:[-_]cu1\d|-builtins\.so\.)?[ :=v]*(1\d\.\d)", r"\d\+cu(1\d)(\d)\b")
_FREE_MEMORY = re.compile(r"Memory usage: (\d{1,20}) bytes free")


class Line(NamedTuple):
    #: Its file and number, as `FILE:LINE`.
    place: str
    text: str


@cache
def known_errors() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text(encoding="utf-8"))


@dataclass
class Clues:
    #: The index of the error in the catalogue, and the line that has it.
    error: int | None = None
    line: Line | None = None
    #: The innermost status and reason of each of cuDNN's call stacks.
    reasons: list[str] = field(default_factory=list)
    library: str = ""
    operation: str = ""
    kernel: str = ""
    sm_version: int | None = None
    cudnn: Version | None = None
    nvrtc: Version | None = None
    free_bytes: int | None = None

    @property
    def entry(self) -> dict[str, Any]:
        return {} if self.error is None else dict(known_errors()["errors"][self.error])

    @property
    def rank(self) -> tuple[bool, int]:
        """Puts the clues with the most telling error first."""
        position = len(known_errors()["errors"]) if self.error is None else self.error
        return self.entry.get("fault", "none") == "none", position

    def completed_by(self, other: "Clues") -> "Clues":
        first, second = sorted((self, other), key=lambda clues: clues.rank)
        values = ((getattr(first, each.name), getattr(second, each.name)) for each in fields(Clues))
        return Clues(*(more if value in (None, "", []) else value for value, more in values))


def find_clues(lines: Iterable[Line]) -> Clues:
    lines = [Line(place, _NUMBERED_STATUS.sub(_status, text)) for place, text in lines]
    text = "\n".join(line.text for line in lines)
    operation = _first_of("operations", text)
    distinct = dict[str, Line]()
    for line in lines:
        distinct.setdefault(_NUMBER.sub("", line.text), line)  # ranks and steps repeat their lines
    found = min(
        (_error_in(line, operation) for line in distinct.values()), key=lambda clues: clues.rank, default=Clues()
    )
    found.library, found.operation = _first_of("libraries", text), operation
    found.reasons = _innermost_reasons(lines, found.entry.get("pattern", ""))
    found.kernel = match[0] if (match := _KERNEL.search(text)) else ""
    sm_version = _only(_ARCHITECTURES[:1], text) or _first_of("cards", text) or _only(_ARCHITECTURES[1:], text)
    found.sm_version = int(sm_version.replace(" ", "")) if sm_version else None
    cudnn = _only(_CUDNN, text)
    found.cudnn = parse_number(int(cudnn)) if cudnn.isdecimal() else _version(cudnn)
    found.nvrtc = _version(_only(_NVRTC, text))
    found.free_bytes = min(map(int, _FREE_MEMORY.findall(text)), default=None)
    return found


def _error_in(line: Line, operation: str) -> Clues:
    is_refusal = "; Reason: " in line.text and "Error: CUDNN_STATUS" not in line.text
    for index, entry in enumerate(known_errors()["errors"]):
        may_apply = entry.get("only", "") in operation and (entry.get("of_any_engine") or not is_refusal)
        if may_apply and (match := re.search(entry["pattern"], line.text)):
            start = lead.end() if (lead := _LEAD.match(line.text, 0, match.start() + 1)) else 0
            if match.start() - start > _LONGEST_LEAD and "] CUDNN" in line.text:  # ONNX Runtime's C++ signatures
                start = line.text.rindex("] CUDNN") + 2
            return Clues(index, Line(line.place, _PADDING.sub("", line.text[start:]).strip()))
    return Clues()


def _innermost_reasons(lines: list[Line], pattern: str) -> list[str]:
    """Prefers the call stacks that have the error itself, and then those that say the most in words."""
    found = [_REASON.search(line.text) for line in lines]
    firsts = dict.fromkeys(
        now[0].strip() for before, now in zip([None, *found], found, strict=False) if now and not before
    )
    own = [reason for reason in firsts if re.search(pattern, reason)]
    return sorted(own or firsts, key=lambda reason: " at: " not in reason)[:_MOST_REASONS]


def _status(number: re.Match[str]) -> str:
    name = known_errors()["statuses"].get(number[1]) or known_errors()["statuses"].get(number[1][0], "")
    return f"CUDNN_STATUS_{name} ({number[1]})" if name else number[0]


def _first_of(table: str, text: str) -> str:
    return next((name for name, pattern in known_errors()[table].items() if re.search(pattern, text)), "")


def _only(patterns: Iterable[str], text: str) -> str:
    """Returns the groups of the first pattern that has just one value in the text."""
    for pattern in patterns:
        if len(values := {" ".join(match.groups()) for match in re.finditer(pattern, text)}) == 1:
            return values.pop()
    return ""


def _version(text: str) -> Version | None:
    return tuple(map(int, re.findall(r"\d+", text))) or None
