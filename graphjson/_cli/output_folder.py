"""The folder that `reduce` or `repro` writes, in which a command replaces only its own files.

The metadata of its safetensors file holds a digest of each file, so no hidden file has to say which those are.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from graphjson._cli import UsageError
from graphjson._diagnostics import listing
from graphjson._os.files import write_together

_METADATA, _RECORD, _OWN_DIGEST, _NOTE = "__metadata__", "graphjson_files", "graphjson_sha256", "graphjson_sources"
#: safetensors starts with the length of its JSON header, which it limits.
_LENGTH_BYTES, _LONGEST_HEADER = 8, 10**8
_NOT_OURS = OSError, ValueError, LookupError, TypeError, AttributeError


class OutputFolder:
    """Raises UsageError if one of the `names` is taken. The `optional` ones are those that this run does not write."""

    def __init__(self, path: Path, names: Collection[str], optional: Collection[str] = ()) -> None:
        self.path, self._names, self._optional = path, names, optional
        self._tensors = next(name for name in names if name.endswith(".safetensors"))
        #: The folder, or the nearest one above it if it is still to be made.
        self.nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
        if not self.nearest.is_dir():
            raise UsageError(f"{self.nearest} is not a folder, but this command writes one")
        if not os.access(self.nearest, os.W_OK | os.X_OK):
            raise UsageError(f"{self.nearest} is a folder that you may not write to")
        self._require_own()

    def write(self, files: Mapping[str, bytes], note: str = "") -> None:
        """Writes all of the files or none, and removes those that only an earlier run wrote."""
        stale = self._require_own() - files.keys()  # the user may have edited one since the start
        write_together(self.path, {**files, self._tensors: self._with_record(files, note)}, stale)

    def _require_own(self) -> set[str]:
        own = self._own_files()
        if taken := [name for name in self._names if name not in own and os.path.lexists(self.path / name)]:
            it, it_is = ("it", "it is") if len(taken) == 1 else ("them", "they are")
            raise UsageError(
                f"{listing([str(self.path / name) for name in taken])} would be replaced, and nothing shows that "
                f"this command wrote {it} as {it_is}; name another folder, or remove {it}"
            )
        return own

    def _own_files(self) -> set[str]:
        """Returns the files that are as this command left them. A link never is."""
        paths = (self.path / name for name in (*self._names, *self._optional))
        plain = {path.name: path for path in paths if path.is_file() and not path.is_symlink()}
        own = set()
        with suppress(*_NOT_OURS):
            record = json.loads(_intact_metadata(plain.pop(self._tensors))[_RECORD])
            own = {name for name, path in plain.items() if record.get(name) == _file_digest(path)}
        # Tensors with none of their other files beside them are a copy that the user made.
        return own and own | {self._tensors}

    def _with_record(self, files: Mapping[str, bytes], note: str) -> bytes:
        data = files[self._tensors]
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        header, body = json.loads(data[_LENGTH_BYTES:start]), memoryview(data)[start:]
        others = {name: hashlib.sha256(files[name]).hexdigest() for name in files if name != self._tensors}
        (digest := _digest_of(header)).update(body)
        metadata = {_RECORD: json.dumps(others), _OWN_DIGEST: digest.hexdigest(), _NOTE: note}
        text = json.dumps({_METADATA: metadata} | header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)  # the tensors stay aligned
        return b"".join((len(text).to_bytes(_LENGTH_BYTES, "little"), text, body))


def read_note(path: Path) -> str:
    """Returns the note in an unchanged safetensors file of such a folder. Any other file has none."""
    with suppress(*_NOT_OURS):
        return _intact_metadata(path)[_NOTE] if path.is_file() else ""
    return ""


def _intact_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        header = json.loads(stream.read(length if length <= _LONGEST_HEADER else 0))
        metadata: dict[str, str] = header.pop(_METADATA)
        is_intact = metadata[_OWN_DIGEST] == hashlib.file_digest(stream, lambda: _digest_of(header)).hexdigest()
    return metadata if is_intact else {}


def _file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _digest_of(header: object) -> "hashlib._Hash":
    return hashlib.sha256(json.dumps(header).encode())
