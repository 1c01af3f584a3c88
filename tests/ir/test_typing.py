import os
import subprocess
import sys

import graphjson
from graphjson._ops import KINDS
from tests.support import ROOT

PROGRAM = """
import graphjson
from graphjson import ops


def masks(graph: graphjson.Graph, wanted: graphjson.DataType, layout: graphjson.Layout) -> list[int | None]:
    graph.tensor([4], data_type=wanted, layout=layout)
    found: list[int | None] = []
    for node in graph.nodes:
        producer: graphjson.Node | None = graph.producer(node["Q"])
        scalar: graphjson.Scalar | None = node["Q"].scalar
        if isinstance(node.op, ops.Attention) and node["Q"].data_type == wanted:
            found.append(node.op.right_bound)
        elif isinstance(node.op, graphjson.ops.Pointwise) and node.op.mode == "ADD" and (producer or scalar):
            found.append(node.op.moed)
    return found
"""


def test_every_kind_has_a_public_class():
    assert {kind.__name__ for kind in KINDS.values()} < set(graphjson.ops.__all__)


def test_mypy_follows_code_that_inspects_a_graph_and_finds_only_its_typo(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"]
    checked = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True
    )

    (error,) = [line for line in checked.stdout.splitlines() if ": error:" in line]
    assert '"Pointwise" has no attribute "moed"' in error
