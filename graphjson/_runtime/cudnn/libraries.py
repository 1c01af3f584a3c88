"""Loads NVIDIA's libraries, and says what is missing when that fails."""

import ctypes
import functools
import importlib.util
from typing import Any

INSTALL_EXTRA = 'the gpu extra is not installed; run pip install ".[gpu]" in a checkout of graphjson'
INSTALL_DRIVER = (
    "NVIDIA's driver library libcuda.so.1 was not found; on a machine with no GPU, "
    "install conda-forge's cuda-compat and put its folder on LD_LIBRARY_PATH"
)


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
    try:
        # Without the driver's library, cuDNN refuses good graphs in the same words as bad ones.
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise InstallationError(INSTALL_DRIVER) from error
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        for library in ("cudart", "nvrtc", "cublasLt"):
            load_nvidia_dynamic_lib(library)
        import cudnn

        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InstallationError(f"NVIDIA's libraries do not load ({reason}); reinstall the gpu extra") from error
    return cudnn._pybind_module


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
    """Why the driver shows no GPU, or None if it shows one. This needs no package, so it is quick on a laptop."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    return None


def missing_gpu() -> str | None:
    """Why kernels cannot be launched here, or None if they can."""
    return missing_device() or missing_installation()
