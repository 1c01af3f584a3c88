"""Files that the simulated device keeps between processes, each named by the digest of what it is about."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

from graphjson._os.files import write_atomically
from tests.support import ROOT

_FOLDER = ROOT / ".cache" / "simulated-gpu"


def path_for(key, suffix):
    _FOLDER.mkdir(parents=True, exist_ok=True)
    return _FOLDER / f"{hashlib.sha256(key).hexdigest()}{suffix}"


def shared_library(command, source):
    """The path of the library that a compiler's command makes of the source, which it reads from standard input."""
    path = path_for(repr((command, source)).encode(), ".so")
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*command, "-o", Path(folder, "out.so")], input=source.encode(), check=True)
            write_atomically(path, Path(folder, "out.so").read_bytes())
    return str(path)
