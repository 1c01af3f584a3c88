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
from graphjson._support.files import write_together

_METADATA, _RECORD = "__metadata__", "graphjson_sha256"
#: safetensors starts with the length of its JSON header, which it limits.
_LENGTH_BYTES, _LONGEST_HEADER = 8, 10**8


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

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes all of the files or none, and removes those that only an earlier run wrote."""
        stale = self._require_own() - files.keys()  # the user may have edited one since the start
        write_together(self.path, {**files, self._tensors: self._with_record(files)}, stale)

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
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            with plain.pop(self._tensors).open("rb") as stream:
                length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
                header = json.loads(stream.read(length if length <= _LONGEST_HEADER else 0))
                record = json.loads(header.pop(_METADATA)[_RECORD])
                digests = {self._tensors: hashlib.file_digest(stream, lambda: _digest_of(header)).hexdigest()}
            for name, path in plain.items():
                with path.open("rb") as stream:
                    digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()
            own = {name for name, digest in digests.items() if record.get(name) == digest}
        # Tensors with none of their other files beside them are a copy that the user made.
        return own if len(own) > 1 else set()

    def _with_record(self, files: Mapping[str, bytes]) -> bytes:
        data = files[self._tensors]
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        header, body = json.loads(data[_LENGTH_BYTES:start]), memoryview(data)[start:]
        digests = {name: hashlib.sha256(content) for name, content in files.items() if name != self._tensors}
        digests[self._tensors] = _digest_of(header)
        digests[self._tensors].update(body)
        record = json.dumps({name: digest.hexdigest() for name, digest in digests.items()})
        text = json.dumps({_METADATA: {_RECORD: record}} | header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)  # the tensors stay aligned
        return b"".join((len(text).to_bytes(_LENGTH_BYTES, "little"), text, body))


def _digest_of(header: object) -> "hashlib._Hash":
    return hashlib.sha256(json.dumps(header).encode())
