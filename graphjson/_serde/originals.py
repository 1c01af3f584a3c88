"""Recognises the files that no output may replace, even by name: logs and plan blobs."""

import errno
import io
import json
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from graphjson._serde.document import BLOB, GRAPH_KEYS
from graphjson._serde.file_kinds import GZIP, HEAD_BYTES, file_kind
from graphjson._serde.json_text import MAX_BYTES
from graphjson._serde.logs import encoding_of

_BLOB, _LOG = "a plan blob", "a log"
_LOG_NAME = r"(?i)\.log(?:[.-]\d[\d-]*)?(?:\.\w{2,3})?$"
#: These mark the frontend's log and cuDNN's own.
_SIGNS = ("[cudnn_frontend]", "! CuDNN (v", "! cuDNN (v", '"cudnnVersion"')
_PRINTED_GRAPH = '"compute_data_type'
_CHUNK, _OVERLAP = 2**20, 32


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Raises FileExistsError if the path names a log or a plan blob."""
    from graphjson._os.files import is_stream  # commands that only read do not pay for this

    if not is_stream(path) and Path(path).is_file() and (kind := _original_kind(Path(path))):
        message = f"Is {kind}, which graphjson never replaces; name another file"
        raise FileExistsError(errno.EEXIST, message, os.fspath(path))


def _original_kind(path: Path) -> str | None:
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    if BLOB.match(head):
        return _BLOB
    if not head or (kind := file_kind(head)) not in (None, GZIP):
        return None
    opening = head.decode(encoding_of(head), "replace").lstrip()[:1]
    if opening in ("{", "[") and path.stat().st_size <= MAX_BYTES:
        with suppress(TypeError, ValueError, RecursionError):
            value = json.loads(path.read_bytes())
            if isinstance(value, dict) and any(key in value for key in GRAPH_KEYS):
                return None
            if isinstance(value, list) and BLOB.match(bytes(value[:HEAD_BYTES])):
                return _BLOB
    signs = _SIGNS if opening == "{" else (*_SIGNS, _PRINTED_GRAPH)  # a damaged document may be replaced
    return _LOG if re.search(_LOG_NAME, path.resolve().name) or _holds_any(path, signs, kind is GZIP) else None


def _holds_any(path: Path, signs: tuple[str, ...], is_compressed: bool) -> bool:
    import gzip

    opened = gzip.open(path) if is_compressed else path.open("rb")  # noqa: SIM115
    with opened as stream, suppress(EOFError, zlib.error, gzip.BadGzipFile):
        text, last = io.TextIOWrapper(stream, encoding_of(stream.peek(HEAD_BYTES)), "replace"), ""
        while chunk := text.read(_CHUNK):
            last = last[-_OVERLAP:] + chunk
            if any(sign in last for sign in signs):
                return True
    return False
