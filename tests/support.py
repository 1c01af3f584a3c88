"""What the tests share: the fixtures' places, and short ways to edit a document and to call the command line."""

import io
import json
import os
import subprocess
import sysconfig
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import graphjson
from graphjson._cli.main import main
from graphjson._verify import resolve

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
COMMAND = Path(sysconfig.get_path("scripts"), "graphjson")
#: Only a command that hangs takes this many seconds.
TIMEOUT = 300
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())


def fixtures(*folders):
    return [path for folder in folders for path in sorted((FIXTURES / folder).glob("*.json"))]


def fixture_id(path):
    return path.relative_to(FIXTURES).with_suffix("").as_posix()


#: Every document in format 2.0 that a frontend wrote.
CURRENT = fixtures("graphs", "built", "special", "older/1.27.0", "older/1.32.0", "mistakes/base")


def path_of(name):
    """`sdpa` is in graphs/; `built/sdpa` names its folder."""
    return FIXTURES / f"{name if '/' in name else 'graphs/' + name}.json"


def document(name):
    return json.loads(path_of(name).read_text())


def resolved(name):
    return resolve(graphjson.load(path_of(name)))


def on_port(doc, port, node=0):
    """The table entry of the tensor on a node's port."""
    entry = doc["nodes"][node]
    return by_uid(doc, (entry["inputs"] | entry["outputs"])[port])


def by_uid(doc, uid):
    return next(tensor for tensor in doc["tensors"] if tensor["uid"] == uid)


def found(source):
    """The whole list of findings, as (code, pointer)."""
    return [(diagnostic.code, diagnostic.pointer) for diagnostic in graphjson.validate(source)]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments, before="", after="", **options):
    """Run the installed command as a process. `before` and `after` are shell text, such as limits and redirections."""
    line = ["bash", "-c", f'{before}\nexec "$@" {after}', "bash", COMMAND, *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "errors": "replace"} | options
    done = subprocess.run(line, capture_output=True, timeout=TIMEOUT, **options)
    assert "internal error" not in done.stderr and "Traceback" not in done.stderr, done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr)


def with_start_up_code(folder, code):
    """An environment in which Python runs this code first, so that a test can act at an exact moment of a command."""
    (folder / "start-up").mkdir()
    (folder / "start-up/sitecustomize.py").write_text(code)
    paths = [str(folder / "start-up"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def cli(*arguments):
    """Run a command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
        except SystemExit as stop:
            status = stop.code
    assert "internal error" not in err.getvalue(), err.getvalue()
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())
