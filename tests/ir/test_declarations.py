"""A declaration reaches everything that derives from it, and whatever has not caught up fails loudly."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from graphjson._ops import KINDS
from graphjson._ops.traits import Rank
from tests.support import ROOT

NEW_PORT = 'SOFT_CAP = Port("Soft_cap", "Caps the scores.", role=Role.PARAMETER, scalar=True)\n'
NEW_ATTRIBUTE = '    logit_softcap: HexFloat | None = attribute("Caps the scores too.", None)\n'
BUILD = """
import graphjson
def build(**new):
    g = graphjson.Graph(io_data_type="HALF")
    g.output(g.sdpa(*(g.tensor([1, 2, 16, 64], name) for name in "qkv"), **new)[0])
    return g
for name, new in {"plain": {}, "Soft_cap": {"soft_cap": 30.0}, "logit_softcap": {"logit_softcap": 30.0}}.items():
    graphjson.dump(build(**new), f"{name}.json")
print(graphjson.Graph.sdpa.__doc__)
"""
RUN_EACH = """
import contextlib, io, json, shutil, sys
from graphjson._cli.main import main
for name in ("plain", "Soft_cap", "logit_softcap"):
    shutil.copy(f"{name}.json", "new.json")  # so that no message gets the name from the path
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        status = main([*sys.argv[1:], "new.json"])
    print(json.dumps([status, said.getvalue()]))
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def insert(path, before, text):
    source = path.read_text()
    assert before in source
    path.write_text(source.replace(before, text + before, 1))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the project in which SDPA declares one more optional port and one more attribute."""
    folder = tmp_path_factory.mktemp("extended")
    for name in ("graphjson", "tools"):
        shutil.copytree(ROOT / name, folder / name)
    attention = folder / "graphjson/_ops/attention"
    insert(attention / "ports.py", "_SHARED_INPUTS = (", NEW_PORT)
    insert(attention / "ports.py", ")\nFORWARD_OUTPUTS", ", SOFT_CAP")
    insert(attention / "__init__.py", "    unfuse_fma: bool", NEW_ATTRIBUTE)
    python(folder, "-m", "tools.generate_builder").check_returncode()
    built = python(folder, "-c", BUILD)
    assert built.returncode == 0, built.stderr
    (folder / "sdpa.txt").write_text(built.stdout)
    return folder


def test_a_new_port_and_attribute_reach_the_schema_and_the_builder(extended):
    schema = python(extended, "-m", "graphjson", "schema").stdout
    docstring = (extended / "sdpa.txt").read_text()

    assert "Soft_cap" in json.loads(schema)["$defs"]["SDPA_inputs"]["properties"]
    assert "logit_softcap" in json.loads(schema)["$defs"]["SDPA"]["properties"]
    assert "soft_cap: Caps the scores." in docstring and "logit_softcap: Caps the scores too." in docstring
    assert python(extended, "-m", "graphjson", "validate", "Soft_cap.json", "logit_softcap.json").returncode == 0


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--backend", "reference"],
        pytest.param(["compile", "--target", "h100", "-o", "out.plan"], marks=pytest.mark.cudnn),
    ],
    ids=["reference", "cudnn"],
)
def test_each_backend_refuses_them_by_name(extended, command):
    (status, said), *refusals = map(json.loads, python(extended, "-c", RUN_EACH, *command).stdout.splitlines())
    assert status == 0, said
    for name, (status, said) in zip(("Soft_cap", "logit_softcap"), refusals, strict=True):
        (error,) = [line for line in said.splitlines() if "error[" in line]
        assert status == 1 and name in error


def test_a_trait_takes_declared_ports_only():
    with pytest.raises(AssertionError, match="declared ports"):
        Rank("Block_mask")


def port_literals(tree):
    """The strings that source code looks up in a node, where a misspelt one would read as an absent port."""

    def is_ports(expression):
        return ast.unparse(expression).split(".")[-1] in ("node", "inputs", "outputs")

    for found in ast.walk(tree):
        if isinstance(found, ast.Compare) and isinstance(found.ops[0], ast.In | ast.NotIn):
            if is_ports(found.comparators[0]):
                yield found.left
        elif isinstance(found, ast.Call) and getattr(found.func, "attr", "") == "get" and is_ports(found.func.value):
            yield found.args[0]


def test_the_source_looks_up_no_port_that_is_not_declared():
    declared = {port for kind in KINDS.values() for port in (*kind.inputs, *kind.outputs)}
    # These folders work on JSON values, whose nodes are dicts.
    sources = [path for path in (ROOT / "graphjson").rglob("*.py") if not {"_serde", "_importers"} & set(path.parts)]

    looked_up = [(path.name, key) for path in sources for key in port_literals(ast.parse(path.read_text()))]

    assert len(looked_up) > 20
    assert [
        (name, key.value) for name, key in looked_up if isinstance(key, ast.Constant) and key.value not in declared
    ] == []
