"""Keeps compiled programs and verdicts on disk. Entries are written whole, so processes may share the folder."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import graphjson
from graphjson._backends.cudnn.frontend.wheels import cache_home
from graphjson._os.files import write_atomically

SIZE_VARIABLE = "GRAPHJSON_CACHE_MB"
_DEFAULT_MEGABYTES = 512


@functools.cache
def own_source() -> str:
    """Returns a digest of the whole package, since two checkouts with one version may generate other kernels."""
    sources = sorted(path for path in Path(graphjson.__file__).parent.rglob("*") if path.suffix in (".py", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Cache:
    """A folder that cannot be read or written only makes it miss."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        #: In bytes.
        self.limit = limit

    @classmethod
    def of_user(cls, name: str = "plans") -> "Cache | None":
        """Returns the user's cache, or None if it is turned off or there is no home to put it in."""
        megabytes = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_MEGABYTES)
        is_on, home = megabytes.isdecimal() and int(megabytes), cache_home()
        return cls(home / name, int(megabytes) * 2**20) if is_on and home else None

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.plan"

    def read(self, key: str) -> bytes | None:
        data = None
        with contextlib.suppress(OSError):
            data = self._path(key).read_bytes()
            os.utime(self._path(key))
        return data

    def write(self, key: str, data: bytes, *, trim: bool = True) -> None:
        """Stores an entry. A caller who stores many may trim once, after the last."""
        if len(data) > self.limit:
            return
        with contextlib.suppress(OSError):
            # The entries are GPU code, so they are the user's alone.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path(key), data)
            if trim:
                self.trim()

    def trim(self) -> None:
        """Removes the entries that were used longest ago."""
        entries = []
        for path in self.folder.glob("*.plan"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                path.unlink(missing_ok=True)
