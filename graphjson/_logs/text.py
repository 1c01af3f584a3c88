"""Reads a log in chunks of whole lines, as UTF-8 with no colour, in memory that does not grow with it."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from graphjson._serde.logs import MAX_DOCUMENT, encoding_of

#: A chunk of this size stays in the processor's cache while it is searched.
_CHUNK = 2**18
_LONGEST_PREFIX = 256
_GZIP = b"\x1f\x8b"
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


class _Counted(io.RawIOBase):
    def __init__(self, stream: BinaryIO, head: bytes, advance: Callable[[int], object]) -> None:
        self._stream, self._head, self._advance = stream, io.BytesIO(head), advance

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data = self._head.read(size) or self._stream.read(size)
        self._advance(len(data))
        return data


def chunks(stream: BinaryIO, head: bytes, advance: Callable[[int], object]) -> Iterator[bytes]:
    """Yields the text of a stream whose `head` was read already. `advance` takes the number of bytes of each read.

    Raises:
        EOFError, OSError, zlib.error: A compressed stream is cut short or damaged. The text before that was yielded.
    """
    raw = _Counted(stream, head, advance)
    # Unlike read, read1 loses nothing of a stream that ends early.
    read = gzip.GzipFile(fileobj=raw).read1 if head.startswith(_GZIP) else raw.read
    for chunk in _whole_lines(_as_utf8(iter(lambda: read(_CHUNK), b""))):
        yield _COLOUR.sub(b"", chunk) if b"\x1b" in chunk else chunk


def _as_utf8(pieces: Iterator[bytes]) -> Iterator[bytes]:
    first = next(pieces, b"")
    encoding = encoding_of(first)
    if encoding.startswith("utf-8"):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    yield decoder.decode(first).encode()
    yield from (decoder.decode(piece).encode() for piece in pieces)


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
