"""Writing a file so that a failure never leaves half of one."""

import errno
import os
import shutil
from pathlib import Path

StrPath = str | os.PathLike[str]


def write_atomically(path: StrPath, data: bytes) -> None:
    """Replace the file at `path`, keeping its permissions and any symbolic link that leads to it."""
    target = Path(path)
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Is a folder, not a file", os.fspath(path))
    if target.exists() and not target.is_file():
        target.write_bytes(data)  # a pipe or device must not be replaced by a file
        return
    target = Path(os.path.realpath(target))
    draft = target.with_name(f".graphjson-{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()
