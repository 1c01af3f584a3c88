"""Loads NVIDIA's libraries, and says what is missing when that fails."""

import ctypes
import functools
import importlib.util
import os
from importlib import metadata
from pathlib import Path
from typing import Any

from graphjson._backends.cudnn.frontend import private

INSTALL_EXTRA = 'the gpu extra is not installed; run pip install ".[gpu]" in a checkout of graphjson'
REINSTALL = "reinstall the gpu extra"
INSTALL_DRIVER = (
    "NVIDIA's driver library libcuda.so.1 was not found; on a machine with no GPU, "
    "install conda-forge's cuda-compat and put its folder on LD_LIBRARY_PATH"
)
#: The gpu extra is built for CUDA 13, which drivers provide from release 580 on.
_OLDEST_CUDA, _OLDEST_DRIVER = 13, 580
_CUDNN = "libcudnn.so.9"


class InstallationError(RuntimeError):
    """A library or a GPU is missing. This says nothing about the graph."""


class CudaError(RuntimeError):
    """The GPU, its driver or cuDNN failed while running a plan."""


@functools.cache
def frontend() -> Any:
    """Returns cudnn-frontend's compiled bindings.

    They are what `cudnn.pygraph` lowers to. Using them directly needs no device, and leaves out the Python layer's
    own engines, so that every verdict and every result is cuDNN's.
    """
    if not all(importlib.util.find_spec(package) for package in ("cuda", "cudnn")):
        raise InstallationError(INSTALL_EXTRA)
    if _driver() is None:
        # Without the driver's library, cuDNN refuses good graphs in the same words as bad ones.
        raise InstallationError(INSTALL_DRIVER)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        for library in ("cudart", "nvrtc", "cublasLt"):
            load_nvidia_dynamic_lib(library)
        in_use = _complete_loaded_cudnn()
        import cudnn

        bindings = private.compiled_bindings(cudnn)
        if in_use:
            private.use_library(bindings, in_use)
        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InstallationError(f"NVIDIA's libraries do not load ({reason}); {likely_cause()}") from error
    return bindings


def _complete_loaded_cudnn() -> ctypes.CDLL | None:
    """Loads the rest of the cuDNN that PyTorch or JAX has loaded, and returns it, if LD_LIBRARY_PATH leads to another.

    The frontend, and cuDNN itself when it needs a sublibrary, look there first, and two versions do not mix.
    """
    loaded = _mapped_folders(_CUDNN)
    if len(loaded) != 1 or not _cudnns_on_path() - loaded:
        return None
    (folder,) = loaded
    # The other sublibraries link to the first two.
    for pattern in ("libcudnn_graph.so.9", "libcudnn_ops.so.9", "libcudnn_*.so.9"):
        for library in folder.glob(pattern):
            ctypes.CDLL(str(library))
    return ctypes.CDLL(str(folder / _CUDNN))


def mapped_files(*prefixes: str) -> set[Path]:
    """Returns the libraries that this process has loaded, whose names start with one of the prefixes."""
    maps = Path("/proc/self/maps")
    paths = (Path(line.split(maxsplit=5)[-1]) for line in maps.read_text().splitlines()) if maps.exists() else ()
    return {path for path in paths if path.name.startswith(prefixes) and path.exists()}


def _mapped_folders(prefix: str) -> set[Path]:
    return {path.parent for path in mapped_files(prefix)}


def _cudnns_on_path() -> set[Path]:
    libraries = (Path(folder, _CUDNN) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder)
    return {library.resolve().parent for library in libraries if library.exists()}


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def cudnn_folders() -> list[str]:
    """Returns the folders from which this process has loaded cuDNN's sublibraries. There should be one."""
    return sorted(map(str, _mapped_folders("libcudnn_")))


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
    """Says why NVIDIA's libraries fail in this process, as far as can be seen, and what to do about it."""
    if cudnn_folders() and len(folders := sorted({*cudnn_folders(), *map(str, _cudnns_on_path())})) > 1:
        return (
            f"parts of cuDNN come from both {' and '.join(folders)}; "
            "take the one that PyTorch or JAX does not use off LD_LIBRARY_PATH"
        )
    return _old_driver() or clashing_wheels() or REINSTALL


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that a compiled plan depends on."""
    bindings = frontend()
    import cudnn

    return {"cuDNN": bindings.backend_version_string(), "cudnn-frontend": cudnn.__version__}


def missing_installation() -> str | None:
    """Says why cuDNN cannot compile here, or returns None if it can. Compiling needs no GPU."""
    try:
        frontend()
    except InstallationError as error:
        return str(error)
    return None


@functools.cache
def missing_device() -> str | None:
    """Says why the driver offers no usable GPU, or returns None. This needs no package, so it is quick."""
    if (driver := _driver()) is None:
        return "there is no NVIDIA driver"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    return _old_driver()


def missing_gpu() -> str | None:
    """Says why kernels cannot be launched here, or returns None if they can."""
    return missing_device() or missing_installation()
