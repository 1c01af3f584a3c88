"""Opens the logs within compressed files and archives."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from graphjson._serde.file_kinds import BZIP2, GZIP, HEAD_BYTES, TAR, XZ, ZIP, FileKind, file_kind

#: What reading raises if compressed data is cut short or damaged. gzip and bzip2 also raise an OSError with no errno.
DAMAGED = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)

_DECOMPRESSORS: dict[FileKind | None, Callable[[Any], Any]] = {GZIP: gzip.open, XZ: lzma.open, BZIP2: bz2.open}
_DEEPEST = 4
_LOCKED = FileKind("encrypted, or packed by a method that Python lacks", "Unpack it first.", is_packed=True)


class _Resumed(io.BufferedIOBase):
    """A stream from its start, although its head was read already."""

    def __init__(self, head: bytes, stream: Any, advance: Callable[[int], object]) -> None:
        self._head, self._stream, self._advance = io.BytesIO(head), stream, advance

    def read1(self, size: int = -1, /) -> bytes:
        data = self._head.read(size) or self._stream.read1(size)
        self._advance(len(data))
        return data

    def read(self, size: int | None = -1, /) -> bytes:
        """Returns less than `size` only at the end, as the readers of headers expect."""
        data = b""
        while len(data) != size and (more := self.read1(size - len(data) if size and size > 0 else -1)):
            data += more
        return data


def logs_in(
    name: str, stream: IO[bytes], advance: Callable[[int], object] = bool, depth: int = 0
) -> Iterator[tuple[str, io.BufferedIOBase | FileKind]]:
    """Yields the name and the text of each log, or else what kind of file it is. Read each before taking the next.

    `advance` takes the number of bytes of each read.
    """
    head = stream.read(HEAD_BYTES)
    kind = file_kind(head)
    whole: Any = _Resumed(head, stream, advance)
    if depth > _DEEPEST:
        yield name, kind or whole
    elif decompress := _DECOMPRESSORS.get(kind):
        yield from logs_in(name, decompress(whole), depth=depth + 1)
    elif kind is TAR:
        with tarfile.open(fileobj=whole, mode="r|") as tar:
            for member in tar:
                if member.isfile() and (file := tar.extractfile(member)):
                    yield from logs_in(f"{name}/{member.name}", file, depth=depth + 1)
    elif kind is ZIP and not depth and stream.seekable():
        with zipfile.ZipFile(stream) as archive:
            for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
                try:
                    file = archive.open(entry)
                except RuntimeError:
                    yield f"{name}/{entry.filename}", _LOCKED
                else:
                    advance(entry.compress_size)
                    yield from logs_in(f"{name}/{entry.filename}", file, depth=depth + 1)
    else:
        yield name, kind or whole
