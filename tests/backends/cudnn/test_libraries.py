"""Installations that cannot work, or that hold two cuDNNs, get a message with the true cause."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphjson._backends.cudnn.frontend import libraries
from tests.backends.codegen.launching import HOST_COMPILER
from tests.support import ROOT, path_of

OLD_DRIVER = """
#include <stdlib.h>
extern "C" int cuInit(unsigned flags) { return 0; }
extern "C" int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER")); return 0; }
"""
TOO_OLD = "the NVIDIA driver supports CUDA 11.8, and graphjson needs CUDA 12; update the driver to 525 or later"


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    """The variables under which a driver that sees a GPU answers as release 520 does."""
    if not (sys.platform == "linux" and shutil.which(HOST_COMPILER[0])):
        pytest.skip("this needs Linux and a C++ compiler")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run([*HOST_COMPILER, "-o", folder / "libcuda.so.1"], input=OLD_DRIVER.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(folder), "DRIVER": "11080"}


@pytest.mark.parametrize(("backend", "status"), [("auto", 0), ("cudnn", 2)])
def test_an_old_driver_is_named_and_auto_takes_the_reference(old_driver, backend, status):
    result = python("-m", "graphjson", "run", path_of("pointwise_neg"), "--backend", backend, **old_driver)
    assert (result.returncode, TOO_OLD in result.stderr) == (status, True)


@pytest.mark.cudnn
def test_a_driver_for_cuda_12_does_not_launch_a_cudnn_for_13(old_driver):
    result = python("-m", "graphjson", "run", path_of("pointwise_neg"), **old_driver | {"DRIVER": "12080"})
    assert "supports CUDA 12.8, and this cuDNN needs CUDA 13; update the driver to 580" in result.stderr


@pytest.mark.cudnn
def test_a_frontend_that_has_dropped_a_private_name_is_named():
    script = """
from graphjson._backends.cudnn.frontend.libraries import frontend, missing_installation
del frontend()._raw_set_stream
print(missing_installation())
"""
    assert "no longer has _raw_set_stream; run pip install nvidia-cudnn-frontend==" in python("-c", script).stdout


def test_a_gpu_array_is_told_why_the_backend_is_the_reference(old_driver):
    script = f"""
import graphjson, types
graphjson.run(graphjson.load({str(path_of("pointwise_neg"))!r}), {{"x": types.SimpleNamespace(__dlpack_device__=lambda: (2, 0))}})
"""  # noqa: E501
    assert f"is on the GPU, but cuDNN cannot run here: {TOO_OLD}" in python("-c", script, **old_driver).stderr


def test_wheels_of_cudnn_that_overwrite_each_other_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for cuda in (13, 12):
        assert libraries.clashing_wheels() is None
        (folder := tmp_path / f"nvidia_cudnn_cu{cuda}-9.19.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu{cuda}\nVersion: 9.19.0\n")
        os.utime(tmp_path, (cuda, cuda))  # the listing is cached by the folder's time
    assert "one has overwritten the other" in libraries.clashing_wheels()


@pytest.fixture
def other_cudnn():
    """The folder of the installed cuDNN, where LD_LIBRARY_PATH leads to another, as it does for the oldest one."""
    import nvidia.cudnn

    installed = Path(next(iter(nvidia.cudnn.__path__)), "lib").resolve()
    if libraries.cudnn_folders() == [str(installed)]:
        pytest.skip("this needs a second cuDNN on LD_LIBRARY_PATH")
    return installed


def doctor_after_loading(folder, *names):
    script = f"""
import ctypes
from graphjson._cli.main import main
for name in {names!r}:
    ctypes.CDLL({str(folder)!r} + "/" + name)
main(["doctor"])
"""
    return {line[:24].strip(): line[24:] for line in python("-c", script).stdout.splitlines()}


@pytest.mark.cudnn
def test_the_cudnn_that_a_framework_has_loaded_is_the_one_used(other_cudnn):
    states = doctor_after_loading(other_cudnn, "libcudnn.so.9", "libcudnn_graph.so.9")
    assert (states["compile --target"], states["cuDNN"].partition(", from ")[2]) == ("works", str(other_cudnn))


@pytest.mark.cudnn
def test_parts_of_two_cudnns_in_one_process_are_named(other_cudnn):
    cause = doctor_after_loading(other_cudnn, "libcudnn_graph.so.9")["compile --target"]
    assert "parts of cuDNN come from both" in cause
    assert str(other_cudnn) in cause


@pytest.mark.cudnn
@pytest.mark.torch
def test_pytorchs_nvrtc_compiles_in_a_process_that_has_not_imported_pytorch(tmp_path):
    """Importing PyTorch loads NVRTC's builtins, which NVRTC 13.0 does not find by itself."""
    for name in ("layout_slice", "matmul_bias_gelu"):
        done = python("-m", "graphjson", "compile", path_of(name), "--target", "h100", "-o", tmp_path / f"{name}.plan")
        assert done.returncode == 0, done.stderr
