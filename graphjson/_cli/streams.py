"""Standard streams that never lose bytes silently, and whose errors say which stream failed."""

import contextlib
import errno
import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any, TextIO


class _Stream(io.RawIOBase):
    """A raw stream that waits even if the program at the other end of a pipe has made it non-blocking."""

    def __init__(self, name: str, original: Any) -> None:
        self.name = name
        self._original = original  # it would close the raw stream if it were collected
        self._raw = getattr(original.buffer, "raw", original.buffer)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def readinto(self, buffer: Any) -> int:
        return self._transfer(lambda: self._raw.readinto(buffer), [self._raw], [])

    def write(self, data: Any) -> int:
        return self._transfer(lambda: self._raw.write(data), [], [self._raw])

    def _transfer(self, attempt: Callable[[], int | None], readers: list[Any], writers: list[Any]) -> int:
        try:
            while (count := attempt()) is None:
                select.select(readers, writers, [])
            return count
        except OSError as error:
            cause = "It is closed" if error.errno == errno.EBADF else error.strerror
            raise OSError(error.errno, cause, self.name) from None


def replace_standard_streams() -> None:
    """Replaces Python's streams, which ignore a short write under PYTHONUNBUFFERED and are None when closed."""
    # The null device takes the place of a closed descriptor, so that no other file gets its number. It is opened the
    # wrong way round for input and results, so that using them fails; remarks are dropped.
    stdin = sys.stdin or _null(os.O_WRONLY, "r")
    stdout = sys.stdout or _null(os.O_RDONLY, "w")
    stderr = sys.stderr or _null(os.O_WRONLY, "w")
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Stream("standard input", stdin)), stdin.encoding)
    sys.stdout, sys.stderr = (
        # Whole lines go out at once, since a signal ends the process with no flush.
        io.TextIOWrapper(io.BufferedWriter(_Stream(name, old)), old.encoding, "backslashreplace", line_buffering=True)
        for name, old in (("standard output", stdout), ("standard error", stderr))
    )


def _null(flags: int, mode: str) -> Any:
    descriptor = os.open(os.devnull, flags)
    os.set_inheritable(descriptor, True)
    return open(descriptor, mode, encoding="utf-8", closefd=False)


def drop_unwritten(stream: TextIO) -> None:
    """Closes a stream that cannot be flushed. Python would try again at exit, and then exit with status 120."""
    try:
        stream.flush()
    except OSError:
        with contextlib.suppress(OSError):
            stream.close()
