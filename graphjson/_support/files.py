"""Writes a file so that a failure never leaves half of one."""

import contextlib
import errno
import os
import re
import shutil
import signal
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

#: A signal is noticed between writes of this size.
_CHUNK = 2**22
_MOST_LINKS = 40
_DESCRIPTOR = re.compile(r"/(?:dev|proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def write_atomically(path: StrPath, data: bytes) -> None:
    """Replaces the file at `path`, keeping its owner, its permissions and every link that leads to it.

    An open descriptor, a pipe or a device is written to instead.
    """
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", os.fspath(path))
    try:
        if is_stream(path):
            with _open_stream(path) as stream:
                stream.write(data)
        else:
            with deferred_signals() as stopped:
                target = Path(os.path.realpath(path))
                if not _replace(target, data, stopped):
                    _overwrite(target, data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def is_stream(path: StrPath) -> bool:
    """Returns whether the path names an open descriptor, a pipe or a device, and so nothing that can be replaced."""
    return bool(_descriptor_path(path)) or (Path(path).exists() and not Path(path).is_file())


def own_descriptor(path: StrPath) -> int | None:
    """Returns the descriptor of this process that a path such as /dev/stdout names."""
    found = _descriptor_path(path)
    return int(found["number"]) if found and found["process"] in (None, str(os.getpid())) else None


def _descriptor_path(path: StrPath) -> re.Match[str] | None:
    # Links are followed one at a time, since the last one leads on to the file that the descriptor has open.
    step = Path(path)
    for _ in range(_MOST_LINKS):
        step = Path(os.path.realpath(step.parent), step.name)
        if (found := _DESCRIPTOR.fullmatch(str(step))) or not step.is_symlink():
            return found
        step = step.parent / step.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))


def _open_stream(path: StrPath) -> BinaryIO:
    # Opening a descriptor's path again would lose its position in the file.
    number = own_descriptor(path)
    if number is not None:
        return open(number, "wb", closefd=False)
    return Path(path).open("ab" if Path(path).is_file() else "wb")


def _replace(target: Path, data: bytes, stopped: list[int]) -> bool:
    """Renames a temporary file over the target. Returns False, with nothing changed, if that would lose something."""
    old = target.stat() if target.exists() else None
    if old and old.st_nlink > 1:
        return False
    temporary = target.with_name(f".graphjson-{os.urandom(8).hex()}.tmp")
    mode = stat.S_IMODE(old.st_mode) & 0o600 if old else 0o666
    stream = open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        with stream:
            if old and not _copy_permissions(target, temporary):
                return False
            for start in range(0, len(data), _CHUNK):
                if stopped:
                    raise InterruptedError(errno.EINTR, os.strerror(errno.EINTR))
                stream.write(data[start : start + _CHUNK])
        temporary.replace(target)
        return True
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, temporary: Path) -> bool:
    """Returns False if the owner or permissions cannot be copied; only root may give a file to another user."""
    old, new = source.stat(), temporary.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        shutil.copystat(source, temporary)  # access control lists too
        os.utime(temporary)
    except OSError:
        return False
    return True


def _overwrite(target: Path, data: bytes) -> None:
    """Writes in place, and truncates only at the end, so that the old bytes can be restored on a full disk."""
    with target.open("rb") as stream:
        old, size = stream.read(len(data)), os.fstat(stream.fileno()).st_size
    try:
        _write_over(target, data, len(data))
    except BaseException:
        with contextlib.suppress(OSError):
            _write_over(target, old, size)
        raise


def _write_over(target: Path, data: bytes, size: int) -> None:
    with target.open("r+b") as stream:
        stream.write(data)
        stream.truncate(size)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Holds back the signals that would end the process at once until the block is left, and lists those that came."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in STOP_SIGNALS if is_main and signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
