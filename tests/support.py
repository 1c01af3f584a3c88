"""What the tests share: the fixtures' places, and short ways to edit a document and to call the command line."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import graphjson
from graphjson._cli.main import main
from graphjson._verify import resolve

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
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
