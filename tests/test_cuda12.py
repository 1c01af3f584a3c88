"""graphjson's wheel beside PyTorch 2.8, which has CUDA 12.8 and cuDNN 9.10.2. `make test-cuda12` sets that up."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

import graphjson
from tests.support import ROOT, path_of

#: What `pip freeze` printed before graphjson was installed.
BEFORE = Path(sys.prefix, "before-graphjson.txt")
pytestmark = [pytest.mark.cuda12, pytest.mark.skipif(not BEFORE.exists(), reason="this needs `make test-cuda12`")]

PROGRAM = """
import torch
q = torch.randn(1, 2, 64, 64, dtype=torch.bfloat16)
torch.nn.functional.scaled_dot_product_attention(q, q + 1, q + 2, is_causal=True)
"""


@pytest.fixture
def python(tmp_path):
    """Runs outside the checkout, so that the wheel is what is imported."""

    def call(*arguments, status=0, path=""):
        variables = os.environ | {"PYTHONPATH": str(path), "XDG_CACHE_HOME": str(Path(sys.prefix, "cache"))}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(status)

    return call


def doctor(python, **options):
    return {line[:24].strip(): line[24:] for line in python("-m", "graphjson", "doctor", **options).splitlines()}


def support(python, *arguments, **options):
    return json.loads(python("-m", "graphjson", "support", *arguments, "--format", "json", **options))


def test_pip_changed_none_of_pytorchs_packages(python):
    before = set(BEFORE.read_text().splitlines())
    assert {"torch==2.8.0", "nvidia-cudnn-cu12==9.10.2.21"} <= before <= set(python("-m", "pip", "freeze").splitlines())
    python("-m", "pip", "check")
    libraries = (file for found in metadata.distributions() for file in found.files or () if ".so" in file.name)
    assert [
        file for file, owners in Counter(libraries).items() if owners > 1 and file.parts[0] != "nvidia_cutlass_dsl"
    ] == []
    assert python("-c", "import graphjson; print(graphjson.__file__)").startswith(sys.prefix)


def test_doctor_finds_pytorchs_libraries(python):
    states = doctor(python)
    assert states["cuDNN"].startswith(f"9.10.2 for CUDA 12, from {sys.prefix}")
    assert (states["NVRTC"].partition(",")[0], states["compile --target"]) == ("12.8", "works")


def test_a_programs_graph_is_captured_and_pytorchs_cudnn_builds_it(python, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    python("-m", "graphjson", "capture", "-o", "graphs", "--", sys.executable, "train.py")
    (verdict,) = support(python, "graphs", "--target", "h100", "--cudnn", "torch")
    assert [verdict[key] for key in ("verdict", "cudnn", "cuda", "nvrtc")] == ["builds", "9.10.2", "12", "12.8"]


def test_the_self_test_passes_on_the_simulated_device(python, tmp_path):
    from graphjson._debug.self_test import NAMES  # it needs cuda-bindings

    for name in ("tests", "fixtures"):
        (tmp_path / name).symlink_to(ROOT / name)
    table = python("-m", "tests.simulated", "doctor", "--self-test")
    assert table.count(" passed ") == len(NAMES), table


def test_a_b300_needs_nvrtc_12_9(python, tmp_path):
    g = graphjson.Graph(io_data_type="BFLOAT16")
    g.output(g.sdpa(*(g.tensor([1, 8, 512, 128], name) for name in "qkv"), attn_scale=0.125)[0])
    graphjson.dump(g, tmp_path / "sdpa.json")
    arguments = "sdpa.json", "--target", "b300", "--cudnn", "91900"
    (as_installed,), (updated,) = support(python, *arguments), support(python, *arguments, "--cuda", "12.9")
    assert as_installed["reason"].startswith("NVRTC 12.8 is too old for SM103, which needs NVRTC 12.9 or later")
    assert [(each["verdict"], each["nvrtc"]) for each in (as_installed, updated)] == [
        ("refused", "12.8"),
        ("builds", "12.9"),
    ]


def test_the_last_cudnn_for_volta_builds_a_convolution_and_its_crash_on_blackwell_is_explained(python):
    volta, blackwell = support(python, path_of("conv_fprop"), "--target", "v100", "b200")
    assert (volta["verdict"], blackwell["verdict"]) == ("builds", "unknown")
    assert blackwell["reason"].startswith("cuDNN before 9.19 crashes when it plans a convolution")


def test_for_an_older_cudnn_the_table_and_the_oldest_both_answer(python):
    (verdict,) = support(python, path_of("sdpa_paged"), "--target", "a100", "--cudnn", "90100")
    assert (verdict["cudnn"], verdict["verdict"], verdict["needs_cudnn"]) == ("9.1.0", "refused", "9.5")
    assert verdict["reason"].endswith("; cuDNN 9.10.2 builds it")


def test_beside_an_old_frontend_support_works_and_the_rest_says_what_to_do(python, tmp_path):
    old = tmp_path / "old"
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", old, "nvidia-cudnn-frontend==1.18.0")
    (verdict,) = support(python, path_of("reduction_avg"), "--target", "h100", path=old)
    assert (verdict["verdict"], verdict["engine"]) == ("split", "generated kernels")
    states = doctor(python, path=old)
    assert states["--target"] == "works"
    assert "cudnn-frontend 1.18.0 is too old to compile with; run pip install" in states["compile --target"]
