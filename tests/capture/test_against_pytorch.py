"""Holds the captured graphs to those that an unmodified CUDA PyTorch hands to real cuDNN, with no GPU."""

import os
import subprocess
import sys

import pytest

import graphjson
from tests import absent_gpu
from tests.support import ROOT, TIMEOUT, cli

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch has no CUDA")]

NAMES = ["grouped", "masked", "decoding", "fused", "convolutions", "others"]
HAS_VARLEN = torch.__version__ >= "2.14"


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    """Runs all the programs once under `capture`. Returns the folder and the finished command."""
    folder = tmp_path_factory.mktemp("absent_gpu")
    variables = absent_gpu.environment(folder) | absent_gpu.logging_to(folder)
    program = sys.executable, "-m", "tests.absent_gpu.programs", *NAMES, *["packed"] * HAS_VARLEN
    program += "other_backends", "watching"
    command = "env", *(f"{name}={value}" for name, value in variables.items()), *program
    line = [
        sys.executable,
        "-m",
        "graphjson",
        "capture",
        "-o",
        folder / "cuda",
        "--tensors",
        "nonfinite",
        "--",
        *command,
    ]
    done = subprocess.run(
        line, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=3 * TIMEOUT
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr and "not recorded" not in done.stderr, done.stderr
    return folder, done


def fingerprints(paths):
    return {graphjson.load(path).fingerprint() for path in paths}


def on_cudnn(folder, summary):
    rows = [line.split() for line in summary.splitlines() if line[:1].isdigit() and ".json" in line]
    return [folder / row[1] for row in rows if row[3] == "cuDNN"]


def test_the_graphs_are_those_in_pytorchs_own_logs(on_cuda):
    folder, done = on_cuda
    cli("extract", *folder.glob("*.log"), "-o", folder / "logged", "--offset-type", "int32")
    ours = fingerprints(on_cudnn(folder / "cuda", done.stderr))
    assert ours == fingerprints((folder / "logged").glob("*.json")) and len(ours) >= 17


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_give_the_same_graphs_and_say_which_cudnn_would_not_get(on_cuda, device, tmp_path):
    from tests.absent_gpu import programs

    folder, done = on_cuda
    with graphjson.capture(tmp_path) as paths, torch.device(device):
        programs.run([*NAMES, *["packed"] * (HAS_VARLEN and device == "meta")])
    names = {path.name for path in paths}
    only_on_cuda = {path.name for path in (folder / "cuda").glob("*.json")} - names
    assert all("x200x" in name or "x7x" in name for name in only_on_cuda)
    marked = " ".join(line.split(":")[0] for line in paths.summary.splitlines() if "would not give" in line)
    numbers = {int(word.strip("#,")) for word in marked.split() if word != "and"}
    unmarked = {path.name for number, path in enumerate(paths, 1) if number not in numbers}
    assert unmarked == {path.name for path in on_cudnn(folder, done.stderr)} - only_on_cuda


def test_watching_does_not_wait_for_the_device_and_keeps_what_is_overwritten(on_cuda):
    folder, done = on_cuda
    assert done.stdout.splitlines()[-1] == "waits: 0"
    assert "made NaN or infinity from finite inputs: call 3," in done.stderr
    (tensors,) = (folder / "cuda").glob("*.safetensors")
    from graphjson._arrays.tensor_files import read_tensors

    assert read_tensors(tensors)["X"].ravel().tolist() == [3.0] * 14


def test_flash_and_efficient_attention_give_the_same_graphs(on_cuda):
    rows = [line.split() for line in on_cuda[1].stderr.splitlines() if line[:1].isdigit() and "x7x64" in line]
    flash, efficient = ([row[1] for row in rows if row[3] == backend] for backend in ("flash", "efficient"))
    assert flash == efficient and len(flash) == 4
    assert graphjson.load(on_cuda[0] / "cuda" / flash[0]).nodes[0].op.diagonal_alignment == "BOTTOM_RIGHT"


def test_a_finding_names_the_known_bug_of_the_cudnn_that_ran(on_cuda, tmp_path, monkeypatch):
    from graphjson._arrays.tensor_files import write_tensors
    from graphjson._capture import judge

    monkeypatch.setattr(judge, "_NICENESS", 0)
    path = next(path for path in (on_cuda[0] / "cuda").glob("sdpa_bwd*") if "bias" in graphjson.load(path))
    inputs = graphjson.random_inputs(graphjson.load(path))
    write_tensors(tmp_path / "call.safetensors", inputs | {f"d{name}": inputs[name] for name in "QKV"})
    verdict = judge._judge(path, tmp_path / "call.safetensors")
    assert verdict.status == "mismatch" and verdict.is_cudnn
    assert any("a key length" in bug for bug in verdict.known_bugs)
