"""Loads NVIDIA's libraries, and says what is missing when that fails."""

import ctypes
import functools
import importlib.util
import os
from importlib import metadata
from pathlib import Path
from typing import Any

INSTALL_EXTRA = 'the gpu extra is not installed; run pip install ".[gpu]" in a checkout of graphjson'
INSTALL_DRIVER = (
    "NVIDIA's driver library libcuda.so.1 was not found; on a machine with no GPU, "
    "install conda-forge's cuda-compat and put its folder on LD_LIBRARY_PATH"
)
#: The gpu extra is built for CUDA 13, which drivers provide from release 580 on.
_OLDEST_CUDA, _OLDEST_DRIVER = 13, 580


class InstallationError(RuntimeError):
    """A library or a GPU is missing. This says nothing about the graph."""


class CudaError(RuntimeError):
    """The GPU, its driver or cuDNN failed while running a plan."""


@functools.cache
def frontend() -> Any:
    """cudnn-frontend's compiled bindings.

    They are what `cudnn.pygraph` lowers to. Using them directly needs no device, and leaves out the Python layer's
    own engines, so that every verdict and every result is cuDNN's.
    """
    if not all(importlib.util.find_spec(package) for package in ("cuda", "cudnn")):
        raise InstallationError(INSTALL_EXTRA)
    if _driver() is None:
        # Without the driver's library, cuDNN refuses good graphs in the same words as bad ones.
        raise InstallationError(INSTALL_DRIVER)
    in_use = _loaded("libcudnn.so.9")
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        for library in ("cudart", "nvrtc", "cublasLt"):
            load_nvidia_dynamic_lib(library)
        import cudnn

        if in_use:
            # The frontend prefers LD_LIBRARY_PATH to the cuDNN that PyTorch has loaded, and the two do not mix.
            cudnn._pybind_module._set_dlhandle_cudnn(in_use._handle)
        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InstallationError(f"NVIDIA's libraries do not load ({reason}); {likely_cause()}") from error
    return cudnn._pybind_module


def _loaded(library: str) -> ctypes.CDLL | None:
    """The library, if this process has loaded it already."""
    try:
        return ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return None


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def cudnn_folders() -> list[str]:
    """The folders from which this process has loaded the parts of cuDNN that do its work. There should be one."""
    paths = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return sorted({str(path.parent) for path in paths if path.name.startswith("libcudnn_")})


def clashing_wheels() -> str | None:
    """Says so if the wheels of cuDNN for CUDA 12 and 13, which install the same files, are in one environment."""
    places = [{found.locate_file("") for found in metadata.distributions(name=f"nvidia-cudnn-cu{n}")} for n in (12, 13)]
    if not set.intersection(*places):
        return None
    return (
        "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 are both installed, and one has overwritten the other; "
        "use a PyTorch or JAX built for CUDA 13, or give graphjson an environment of its own"
    )


def _old_driver() -> str | None:
    version = ctypes.c_int()
    if not (driver := _driver()) or driver.cuDriverGetVersion(ctypes.pointer(version)):
        return None
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major >= _OLDEST_CUDA:
        return None
    return (
        f"the NVIDIA driver supports CUDA {major}.{minor}, and graphjson needs CUDA {_OLDEST_CUDA}; "
        f"update the driver to {_OLDEST_DRIVER} or later"
    )


def likely_cause() -> str:
    """Why NVIDIA's libraries fail in this process, as far as can be seen, and what to do about it."""
    if len(folders := cudnn_folders()) > 1:
        return (
            f"parts of cuDNN are loaded from both {' and '.join(folders)}; "
            "take the one that PyTorch or JAX does not use off LD_LIBRARY_PATH"
        )
    return _old_driver() or clashing_wheels() or "reinstall the gpu extra"


def versions() -> dict[str, str]:
    """The versions of the libraries that a compiled plan depends on."""
    bindings = frontend()
    import cudnn

    return {"cuDNN": bindings.backend_version_string(), "cudnn-frontend": cudnn.__version__}


def missing_installation() -> str | None:
    """Why cuDNN cannot compile here, or None if it can. Compiling needs no GPU."""
    try:
        frontend()
    except InstallationError as error:
        return str(error)
    return None


@functools.cache
def missing_device() -> str | None:
    """Why the driver offers no GPU that we can use, or None. This needs no package, so it is quick on a laptop."""
    if (driver := _driver()) is None:
        return "there is no NVIDIA driver"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    return _old_driver()


def missing_gpu() -> str | None:
    """Why kernels cannot be launched here, or None if they can."""
    return missing_device() or missing_installation()
