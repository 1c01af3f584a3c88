"""Writes files so that a failure never leaves half of one, or half of a set."""

import contextlib
import errno
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from graphjson._os.stopping import deferred_signals, removed_if_killed

StrPath = str | os.PathLike[str]

#: A signal is noticed between writes of this size.
_CHUNK = 2**22
_MOST_LINKS = 40
_DESCRIPTOR = re.compile(r"/(?:dev|proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")


def write_atomically(path: StrPath, data: bytes) -> None:
    """Replaces the file at `path`, keeping its owner, its permissions and every link that leads to it.

    An open descriptor, a pipe or a device is written to instead.
    """
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", os.fspath(path))
    with _naming(path):
        if is_stream(path):
            with _open_stream(path) as stream:
                stream.write(data)
        else:
            with deferred_signals() as stopped:
                target = Path(os.path.realpath(path))
                if not _replace(target, data, stopped):
                    _overwrite(target, data)


def write_together(folder: Path, files: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
    """Writes the files into a folder, which is made if need be, and removes the `stale` ones.

    Every file is on the disk before the first gets its name, so a failure or a signal leaves the folder as it was.
    """
    with deferred_signals() as stopped, contextlib.ExitStack() as stack:
        for new in reversed([place for place in (folder, *folder.parents) if not place.exists()]):
            new.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, new)
        drafts = {}
        for name, data in files.items():
            with _naming(target := folder / name):
                drafts[target] = stack.enter_context(_draft(target, data, stopped))
                if target.exists():
                    _copy_permissions(target, drafts[target])
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        for target, draft in drafts.items():
            draft.replace(target)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _naming(path: StrPath) -> Iterator[None]:
    """Makes an error name the user's path, and not a temporary file."""
    try:
        yield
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
    if target.exists() and target.stat().st_nlink > 1:
        return False
    with _draft(target, data, stopped) as draft:
        if target.exists() and not _copy_permissions(target, draft):
            return False
        _stop_if(stopped)
        draft.replace(target)
        return True


@contextlib.contextmanager
def _draft(target: Path, data: bytes, stopped: list[int]) -> Iterator[Path]:
    """Yields a temporary file with the data beside the target. If there is a target, only the owner may read it."""
    draft = target.with_name(f".graphjson-{os.urandom(8).hex()}.tmp")
    mode = stat.S_IMODE(target.stat().st_mode) & 0o600 if target.exists() else 0o666
    with removed_if_killed(draft) if len(data) > _CHUNK else contextlib.nullcontext():
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                for start in range(0, len(data), _CHUNK):
                    _stop_if(stopped)
                    stream.write(data[start : start + _CHUNK])
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _stop_if(stopped: list[int]) -> None:
    if stopped:
        raise InterruptedError(errno.EINTR, os.strerror(errno.EINTR))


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
