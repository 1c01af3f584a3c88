"""A port or an attribute that a kind gains later is refused by name until the backend lists it."""

import subprocess
import sys

import pytest

from tests.support import ROOT

# Declaring changes the classes for good, so it happens in a process of its own.
_SCRIPT = """
from pydantic.fields import FieldInfo
from graphjson import ops
from graphjson._ir import Port, Ports, Tensor
from graphjson._ir.op import defaults_of
from graphjson._ir.ports import declared_ports
from graphjson._arrays.errors import RunError
from tests.backends.cudnn.support import compiled, kinds
from tests.support import resolved

for name, kind, steps in [
    ("sdpa", ops.Sdpa, "c"), ("pointwise_broadcast", ops.Pointwise, "k"), ("rope_sdpa", ops.Rope, "kc"),
    ("slice_matmul", ops.Slice, "c"),
]:
    graph = resolved(name)
    node = next(node for node in graph.nodes if type(node.op) is kind)
    kind.model_fields["softcap"] = FieldInfo(annotation=int, default=0)
    kind.inputs = Ports(*kind.inputs.required, optional=(*kind.inputs.optional, Port("Cap", "A cap.")))
    defaults_of.cache_clear(), declared_ports.cache_clear()
    unset = node.op = node.op.model_copy(update={"softcap": 0})
    assert kinds(compiled(graph)) == steps
    for key in ("softcap", "Cap"):
        node.op = unset.model_copy(update={"softcap": 3}) if key == "softcap" else unset
        if key == "Cap":
            rank = len(next(iter(node.outputs.values())).dim)
            node.inputs["Cap"] = Tensor((1,) * rank, (1,) * rank, "FLOAT", uid=99)
        try:
            compiled(graph)
        except RunError as error:
            print(name, key, key in error.findings[0].message)
    del kind.model_fields["softcap"]
    defaults_of.cache_clear()
"""


@pytest.mark.cudnn
def test_plans_kernels_views_and_decompositions_refuse_what_they_do_not_list():
    result = subprocess.run([sys.executable, "-c", _SCRIPT], cwd=ROOT, capture_output=True, text=True, check=False)
    names = ("sdpa", "pointwise_broadcast", "rope_sdpa", "slice_matmul")
    expected = [f"{name} {key} True" for name in names for key in ("softcap", "Cap")]
    assert result.stdout.splitlines() == expected, result.stderr
