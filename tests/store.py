"""Files that tests share between processes, each named by the digest of what it is about."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

from graphjson._os.files import write_atomically
from tests.support import ROOT

_FOLDER = ROOT / ".cache" / "test-store"


def path_for(key, suffix):
    _FOLDER.mkdir(parents=True, exist_ok=True)
    return _FOLDER / f"{hashlib.sha256(key).hexdigest()}{suffix}"


def compile_into(path, command, source=""):
    """Runs a compiler, so that no other process sees half of its output."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "-o", Path(folder, "out")], input=source.encode(), check=True)
        write_atomically(path, Path(folder, "out").read_bytes())


def shared_library(command, source):
    """The path of the library that a compiler's command makes of the source, which it reads from standard input."""
    if not (path := path_for(repr((command, source)).encode(), ".so")).exists():
        compile_into(path, command, source)
    return str(path)
