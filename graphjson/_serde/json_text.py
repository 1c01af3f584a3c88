"""Parses JSON strictly and within stated limits, and renders it in the one layout that graphjson writes."""

import json
import math
import operator
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from jiter import from_json
from pydantic_core import to_json

from graphjson._diagnostics import Finding, JsonPath, Rule, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir.scalars import Float32
from graphjson._serde.models import is_fully_modelled

MAX_BYTES = 512 * 2**20
#: The parser's own limit.
MAX_DEPTH = 200
TOO_LARGE = "the number is too large for a double"
IF_LOG = "If this is a log, `graphjson extract` takes the graphs from it."

_CHUNK = 2**24
#: Common mistakes, by the text at which the parser stops.
_NOT_JSON = (
    (("<<<<<<<", "=======", ">>>>>>>"), "a merge conflict marker", "Resolve the conflict."),
    (("//", "/*", "#"), "a comment", "Remove it; a node's or tensor's name can hold a remark."),
    (("```",), "a Markdown fence", "Remove the first and last lines."),
    (("NaN", "Infinity"), "a number that is not finite", "Write a finite number."),
    (("'", "True", "False", "None"), "a Python literal", "Write the document with json.dump, not print."),
)
_NUMBER_ON_ITS_LINE = r"\n +(?=[-\d])"
_BRACKET_AFTER_NUMBER = r"\n(?<=\d\n) *\]"


class UnreadableText(Exception):
    """The input gives no JSON value. `offset` counts characters into the text."""

    def __init__(self, rule: Rule, message: str, help: str | None = None, offset: int = 0) -> None:
        self.finding = rule.at(None, (), message, help)
        self.offset = offset


def read_limited(stream: BinaryIO) -> bytes:
    """Reads the stream's bytes, or enough of them to show that it is past the limit."""
    chunks, size = [], 0
    while size <= MAX_BYTES and (chunk := stream.read(_CHUNK)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableText(structure.PAST_LIMIT, f"the document is larger than the limit of {MAX_BYTES >> 20} MiB")


def decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        message = f"the file is not {error.encoding.upper()} text: {error.reason} at byte {error.start}"
        raise UnreadableText(structure.SYNTAX, message, "Save the file as UTF-8.") from None


def parse(text: str) -> tuple[Any, list[Finding]]:
    """Returns the JSON value, and findings for what it cannot hold: repeated keys, and numbers beyond a double."""
    try:
        value = from_json(text.encode(), allow_inf_nan=False, cache_mode="keys", catch_duplicate_keys=True)
        # jiter reads 1e999 as inf. The models refuse that, but they do not see every value of every document.
        if is_fully_modelled(value) or b"Infinity" not in to_json(value):
            return value, []
    except ValueError:
        try:
            value = from_json(text.encode(), allow_inf_nan=False)
        except ValueError as error:
            raise _syntax_error(text, str(error)) from None
    return value, list(_find_losses(json.loads(text, object_pairs_hook=tuple), ()))


def _find_losses(value: object, path: JsonPath) -> Iterator[Finding]:
    """Locates every repeated key and infinite number in a value whose objects are tuples of pairs."""
    if isinstance(value, tuple):
        for key, times in Counter(key for key, _ in value).items():
            if times > 1:
                yield structure.DUPLICATE_KEY.at(None, (*path, key), f"the key {quote(key)} appears {times} times")
    if isinstance(value, tuple | list):
        for step, member in dict(value).items() if isinstance(value, tuple) else enumerate(value):
            yield from _find_losses(member, (*path, step))
    elif isinstance(value, float) and not math.isfinite(value):
        yield structure.WRONG_VALUE.at(None, path, TOO_LARGE)


def _syntax_error(text: str, report: str) -> UnreadableText:
    match = re.fullmatch(r"(.*) at line (\d+) column (\d+)", report, re.DOTALL)
    if match is None:
        return UnreadableText(structure.SYNTAX, "the text is not valid Unicode")
    cause, line_number, byte_column = match[1], int(match[2]), int(match[3])
    start = len(text) - len(text.split("\n", line_number - 1)[-1])
    before = text[start : start + byte_column].encode()[: max(byte_column - 1, 0)]
    offset = start + len(before.decode(errors="ignore"))
    if cause.startswith("recursion limit"):
        return UnreadableText(structure.PAST_LIMIT, f"nesting is deeper than the limit of {MAX_DEPTH}", None, offset)
    if not text.strip():
        return UnreadableText(structure.SYNTAX, "the file is empty", "Write the document again.")
    if cause.startswith("EOF"):
        help = "Copy or write the whole document again, up to its closing brace."
        return UnreadableText(structure.SYNTAX, f"the document is truncated ({cause})", help, offset)
    for marks, problem, help in _NOT_JSON:
        if text.startswith(marks, offset):
            return UnreadableText(structure.SYNTAX, f"{problem} is not JSON", help, offset)
    may_be_log = "[cudnn_frontend]" in text or not text.lstrip().startswith("{")
    return UnreadableText(structure.SYNTAX, f"invalid JSON: {cause}", IF_LOG if may_be_log else None, offset)


def with_sorted_keys(value: Any) -> Any:
    """Returns a deep copy as a document holds it: keys are sorted, tuples are lists, and a Float32 is its digits."""
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, (list, tuple)):
        return [with_sorted_keys(member) for member in value]
    return value.digits if isinstance(value, Float32) else value


def render(value: object) -> str:
    """Lays JSON out as cudnn-frontend prints it: indented by four, with arrays of numbers on one line."""
    indented = to_json(value, indent=4, fallback=operator.index).decode()  # a caller may put NumPy's integers in `dim`
    return re.sub(_BRACKET_AFTER_NUMBER, "]", re.sub(_NUMBER_ON_ITS_LINE, "", indented)) + "\n"
