"""Reads a log in chunks of whole lines, as UTF-8 with no colour, in memory that does not grow with it."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

from graphjson._importers.logs.finder import MAX_DOCUMENT
from graphjson._serde.logs import encoding_of

#: A chunk of this size stays in the processor's cache while it is searched.
_CHUNK = 2**18
_LONGEST_PREFIX = 256
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
#: A line of Kubernetes's or Docker's own files. They cut long lines into pieces, of which only the last has an `end`.
_CONTAINER_LINES = (
    re.compile(rb"(?P<head>\S+ (?P<stream>std...) (?:P|(?P<end>F)) )(?P<text>.*)"),
    re.compile(rb'(?P<head>\{"log": ?")(?P<text>.*(?:(?P<end>\\n)|(?<!\\n)))", ?"stream": ?"(?P<stream>std...)".*'),
)
#: Text that was copied from a web page may have no-break spaces. Those in JSON may be part of a name.
_BEFORE_JSON = re.compile(rb"(?m)^[^{\"\n]*\xc2\xa0")
#: A line of CSV with JSON in a cell, whose quotes are doubled.
_CSV_LINE = re.compile(rb'\{""\w+"":.*')


def chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yields a stream's text. If reading fails, it yields the text before the fault, and then raises."""
    whole = _whole_lines(_as_utf8(_pieces(stream)))
    first = next(whole)
    lines, whole = first.split(b"\n", 8)[:8], chain([first], whole)
    for form in _CONTAINER_LINES:
        if any(match and match["end"] for match in map(form.match, lines)):
            whole = _joined(whole, form)
    may_be_csv = bool(re.search(rb'[",;\t]', lines[0]))
    for chunk in whole:
        plain = _COLOUR.sub(b"", chunk) if b"\x1b" in chunk else chunk
        if b"\xc2" in plain:
            plain = _BEFORE_JSON.sub(lambda text: text[0].replace(b"\xc2\xa0", b" "), plain)
        yield _CSV_LINE.sub(lambda line: line[0].replace(b'""', b'"'), plain) if may_be_csv else plain


def _pieces(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yields the bytes in large pieces. Unlike read, read1 loses nothing of a compressed stream that ends early."""
    pieces, size = [], 0
    try:
        while piece := stream.read1(_CHUNK):
            pieces.append(piece)
            if (size := size + len(piece)) >= _CHUNK:
                yield b"".join(pieces)
                pieces, size = [], 0
    except Exception:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)


def _joined(whole: Iterator[bytes], form: re.Pattern[bytes]) -> Iterator[bytes]:
    """Moves the pieces of each line into its last one. Empty lines take their place, so that line numbers hold."""
    held: dict[bytes, bytearray] = {}
    for chunk in whole:
        lines = chunk.split(b"\n")
        for index, line in enumerate(lines):
            if (match := form.match(line)) and (held or not match["end"]):
                text = held.pop(match["stream"], bytearray())
                if match["end"] or len(text) > MAX_DOCUMENT:
                    lines[index] = match["head"] + text + line[match.end("head") :]
                else:
                    text += match["text"]
                    held[match["stream"]], lines[index] = text, b""
        yield b"\n".join(lines)
    yield b"\n".join(held.values())


def _as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    first = next(pieces)
    if (encoding := encoding_of(first)).startswith("utf-8"):
        return chain([first.removeprefix(codecs.BOM_UTF8)], pieces)
    return map(str.encode, codecs.iterdecode(chain([first], pieces), encoding, "replace"))


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A very long line loses what comes before its first brace, and is cut where it exceeds a document's limit."""
    pending = bytearray()
    try:
        for piece in pieces:
            end = piece.rfind(b"\n") + 1 or piece.rfind(b"\r") + 1
            if end:
                yield b"".join((pending, memoryview(piece)[:end]))
                pending.clear()
            pending += memoryview(piece)[end:]
            if len(pending) > _CHUNK and b"{" not in pending:
                del pending[:-_LONGEST_PREFIX]
            elif len(pending) > MAX_DOCUMENT:
                cut = max(pending.rfind(b'{"context":{'), 0) or len(pending)
                yield bytes(pending[:cut])
                del pending[:cut]
    except Exception:
        yield bytes(pending)
        raise
    yield bytes(pending)
