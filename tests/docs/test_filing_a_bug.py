"""Follows docs/guides/file-a-bug.md on the simulated device, with a NaN planted in its kernels."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pytest

import graphjson
from graphjson._debug.reduce.criteria import InWorker
from graphjson._os.isolation import Worker
from tests.support import FIXTURES, ROOT, cli

PAGE = (ROOT / "docs/guides/file-a-bug.md").read_text(encoding="utf-8")


def faulty(execute):
    """Wraps the simulated kernels, so that causal attention gives NaN from query 32 on."""

    def wrapper(graph, arrays):
        outputs, (node,) = execute(graph, arrays), graph.nodes
        if node.op.right_bound == 0:
            outputs[node["O"]][:, :, 32:] = np.nan
        return outputs

    return wrapper


def plant():
    from tests.simulated import plans

    if not hasattr(plans.reference, "is_faulty"):
        plans.reference.execute, plans.reference.is_faulty = faulty(plans.reference.execute), True


@pytest.mark.gpu
def test_the_steps_lead_from_a_nan_to_the_folder(tmp_path, monkeypatch, torch, request, capsys):
    if not request.config.pluginmanager.has_plugin("tests.simulated.plugin"):
        pytest.skip("a bug can be planted only in the simulated device")
    from tests.simulated import plans

    def run_planted(self, *paths, run=InWorker._run):
        self._probe = self._probe._replace(launches=False)  # one process for all tries is far quicker
        return run(self, *paths)

    def call_planted(self, function, *arguments, call=Worker.call):
        call(self, plant)
        return call(self, function, *arguments)

    def with_nan(*arguments, attend=torch.nn.functional.scaled_dot_product_attention, **options):
        return attend(*arguments, **options).index_fill(2, torch.arange(32, 64), torch.nan)

    monkeypatch.setattr(InWorker, "_run", run_planted)
    monkeypatch.setattr(Worker, "call", call_planted)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", with_nan)
    shutil.copy(FIXTURES / "logs/pytorch-2.11.log", tmp_path / "train.log")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], namespace := {})
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match=r"NaN for \[2, 4, 64, 64\]"):
        namespace["attention"](*torch.randn(3, 2, 4, 64, 64, dtype=torch.bfloat16))

    outcomes = {}
    for command in re.findall(r"^graphjson (.*)", PAGE, re.MULTILINE):
        words = shlex.split(command)
        outcomes[words[0]] = cli(*words)
    assert {name: each.status for name, each in outcomes.items()} == {
        "extract": 0,
        "compare": 1,
        "reduce": 0,
        "repro": 0,
    }
    assert re.search(r"`(needs: .*?)`", PAGE)[1] in outcomes["reduce"].out
    assert graphjson.load("small/graph.json")["Q"].dim == (1, 1, 33, 8)
    assert "MISMATCH" in (tmp_path / "report/README.md").read_text()

    main = runpy.run_path("report/repro.py")["main"]
    assert main() == 0
    monkeypatch.setattr(plans.reference, "execute", faulty(plans.reference.execute))
    assert main() == 1 and "it is nan" in capsys.readouterr().out
