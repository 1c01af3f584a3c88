"""Follows docs/guides/file-a-bug.md on two ranks, with a fault planted in one head of one layer's backward pass."""

import glob
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import graphjson
from graphjson._debug.reduce.criteria import InWorker
from graphjson._os.isolation import Worker
from tests.docs.snippets import _console, blocks
from tests.support import ROOT, cli

PAGE = ROOT / "docs/guides/file-a-bug.md"
TRAINING = ROOT / "tests/capture/training.py"


@pytest.mark.torch
@pytest.mark.parametrize("factor", ["nan", "1.25"])
def test_the_steps_lead_from_a_fault_to_the_folder(tmp_path, monkeypatch, factor):
    torch = pytest.importorskip("torch")
    faulty = f"{sys.executable} {TRAINING.with_name('faulty.py')} {factor}"
    commands = {
        "graphjson": f'{sys.executable} -m graphjson "$@"; status=$?; echo $status >> statuses; exit $status',
        "torchrun": f'{sys.executable} -m torch.distributed.run "$1" "$2" "$3" --no-python {faulty} 2 "$4"',
        "python": f'{faulty} 1 "$@"',
    }
    (tmp_path / "bin").mkdir()
    for name, line in commands.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copy(TRAINING, tmp_path / "train.py")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)

    catching, *others = (block.text for block in blocks(PAGE) if block.language == "console")
    if factor == "nan":
        catching = catching.replace("--check", "--tensors nonfinite")
    else:  # the README shows more of this run
        (longer,) = (block.text for block in blocks(ROOT / "README.md") if block.run_by.endswith(Path(__file__).name))
        assert longer.splitlines()[0] == catching.splitlines()[0]
        catching = longer
    for transcript in (catching, *others):
        _console(transcript)

    assert sorted(path.suffix for path in Path("graphs").iterdir()) == [".json", ".json", ".safetensors"]
    assert Path("statuses").read_text().split() == ["1", "0"]
    report = Path("report/README.md").read_text()
    assert "MISMATCH" in report and "cuDNN did not compute" in report
    assert f"pip install torch=={torch.__version__.partition('+')[0]}\npython repro_torch.py" in report


def plant():
    """Has the simulated kernels give NaN in dQ from query 16 on."""
    from tests.simulated import plans

    def faulty(graph, arrays, execute=plans.reference.execute):
        outputs = execute(graph, arrays)
        if "dQ" in (node := graph.nodes[0]):
            outputs[node["dQ"]][:, :, 16:] = np.nan
        return outputs

    if plans.reference.execute.__name__ != "faulty":
        plans.reference.execute = faulty


@pytest.mark.gpu
def test_a_captured_call_is_reduced_and_keeps_its_script(tmp_path, monkeypatch, request):
    if not request.config.pluginmanager.has_plugin("tests.simulated.plugin"):
        pytest.skip("a bug can be planted only in the simulated device")
    import torch

    def run_planted(self, *paths, run=InWorker._run):
        self._probe = self._probe._replace(launches=False)  # one process for all tries is far quicker
        return run(self, *paths)

    def call_planted(self, function, *arguments, call=Worker.call):
        call(self, plant)
        return call(self, function, *arguments)

    monkeypatch.chdir(tmp_path)
    with graphjson.capture("graphs", tensors="last"):
        torch.manual_seed(0)
        q, k, v, do = torch.randn(4, 1, 2, 18, 8, dtype=torch.bfloat16, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(q, k[:, :, :2], v[:, :, :2]).backward(do)
    monkeypatch.setattr(InWorker, "_run", run_planted)
    monkeypatch.setattr(Worker, "call", call_planted)
    (command,) = (block.text for block in blocks(PAGE) if block.language == "sh")
    reduced = cli(*((glob.glob(word) or [word])[0] for word in shlex.split(command)[1:]))  # noqa: PTH207
    assert re.search(r"`(needs: .*?)`", PAGE.read_text())[1] in reduced.out, reduced
    assert (
        "repro_torch.py" in cli("repro", "small/graph.json", "--inputs", "small/inputs.safetensors", "-o", "report").out
    )
