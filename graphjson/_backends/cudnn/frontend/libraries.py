"""Loads the cuDNN that is there, with NVIDIA's other libraries for its CUDA, and says what is missing."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.wheels import NotFetched, Wheel, library_in
from graphjson._backends.errors import CudaError, InstallationError
from graphjson._verify.known_bugs import Version, dotted
from graphjson._verify.known_bugs.record import NEWEST_CUDNN, parse_number

INSTALL_EXTRA = 'the gpu extra is not installed; run pip install ".[gpu]" in a checkout of graphjson'
INSTALL_DRIVER = (
    "NVIDIA's driver library libcuda.so.1 was not found; on a machine with no GPU, "
    "install conda-forge's cuda-compat and put its folder on LD_LIBRARY_PATH"
)
#: Earlier versions have no device profiles, or crash with one.
OLDEST_CUDNN = (9, 10, 0)
#: Set in a process that only asks cuDNN for verdicts, to the CUDA that was chosen: nothing, `12`, or NVRTC's `12.8`.
#: Such a process fetches nothing itself, and may have a cudnn-frontend of its own.
ASKING = "GRAPHJSON_ASKING_WITH_CUDA"
CUDNN = "libcudnn.so.9"
#: The first release of the driver for each CUDA.
FIRST_DRIVERS = {12: 525, 13: 580}
_TESTED_FRONTENDS = (1, 34), (1, 35)
_OWN_FRONTEND = Wheel("nvidia-cudnn-frontend", "1.35.1", "cudnn-frontend 1.35.1", 150)


class Cudnn(NamedTuple):
    library: ctypes.CDLL
    version: Version
    #: The major version of the CUDA that it was built for.
    cuda: int


@functools.cache
def frontend() -> Any:
    """Returns the compiled bindings of cudnn-frontend, of any version.

    They are what `cudnn.pygraph` lowers to. Using them directly needs no device, and leaves out the Python layer's
    own engines, so that every verdict and every result is cuDNN's.
    """
    _require_extra_and_driver()
    if ASKING in os.environ and not is_tested(_installed_frontend()):
        sys.path.insert(0, str(_obtain(_OWN_FRONTEND)))
    loaded = load_cudnn()
    with _loading():
        nvrtc()
        for library in ("cudart", "cublasLt"):
            _load_for_cudnn(library)
        import cudnn

        bindings = private.compiled_bindings(cudnn)
        if len(_mapped_folders(CUDNN)) > 1:
            private.use_library(bindings, loaded.library)
        cudnn.backend_version()
    return bindings


def require_compiler() -> Any:
    """Returns `frontend()`, unless it or cuDNN is of a version that graphjson cannot compile with."""
    _require_extra_and_driver()
    if (version := load_cudnn().version) < OLDEST_CUDNN:
        raise InstallationError(
            f"cuDNN {dotted(version)} is too old to compile with, which needs {dotted(OLDEST_CUDNN[:2])}; "
            "update the framework that brought it, or give graphjson an environment of its own"
        )
    bindings = frontend()
    if _minor(name := versions()["cudnn-frontend"]) < _TESTED_FRONTENDS[0]:
        raise InstallationError(f"cudnn-frontend {name} is too old to compile with; {other_frontend()}")
    if lacking := private.lacking_name(bindings):
        raise InstallationError(f"cudnn-frontend {name} no longer has {lacking}; {other_frontend()}")
    return bindings


def other_frontend() -> str:
    install = f"pip install {_OWN_FRONTEND.package}=={_OWN_FRONTEND.version}"
    return f"run {install}, or use `graphjson support`, which has a frontend of its own"


def _minor(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_tested(frontend_version: str) -> bool:
    return _minor(frontend_version) in _TESTED_FRONTENDS


def _installed_frontend() -> str:
    return next((found.version for found in metadata.distributions(name=_OWN_FRONTEND.package)), "")


def _require_extra_and_driver() -> None:
    if ASKING not in os.environ and not importlib.util.find_spec("cudnn"):
        raise InstallationError(INSTALL_EXTRA)
    require_driver()


def require_driver() -> None:
    """Without the driver's library, cuDNN refuses good graphs in the same words as bad ones."""
    if _driver() is None:
        raise InstallationError(INSTALL_DRIVER)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except InstallationError:
        raise
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        cause = likely_cause(f"; {other_frontend()}" if isinstance(error, ImportError) else "")
        raise InstallationError(f"NVIDIA's libraries do not load ({reason}){cause}") from error


_may_fetch = True


@contextlib.contextmanager
def not_fetching() -> Iterator[None]:
    global _may_fetch
    _may_fetch = False
    try:
        yield
    finally:
        _may_fetch = True


def _obtain(wheel: Wheel) -> Path:
    if found := wheel.find():
        return found
    if ASKING in os.environ or not _may_fetch:
        raise NotFetched(wheel)
    return wheel.fetch()


def _load(name: str, folders: Iterable[Path], wheel: Wheel) -> ctypes.CDLL:
    """Takes the library that is loaded, or else one from these folders, the environment, the system, or the wheel."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    packages = (Path(entry, inner) for entry in sys.path if entry for inner in ("", "torch"))
    if path := next(filter(None, (library_in(folder, name) for folder in (*folders, *packages))), None):
        return ctypes.CDLL(str(path))
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name)
    toolkits = filter(None, (sys.prefix, *map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"))))
    path = next(filter(None, (library_in(Path(folder), name) for folder in toolkits)), None)
    return ctypes.CDLL(str(path or library_in(_obtain(wheel), name) or name))


@functools.cache
def load_cudnn() -> Cudnn:
    """Loads cuDNN alone, which needs neither a driver nor an extra. LD_LIBRARY_PATH comes before the wheels."""
    with _loading():
        cuda = int(os.environ.get(ASKING, "").partition(".")[0] or usual_cuda())
        newest = Wheel.of("cudnn", cuda, dotted(NEWEST_CUDNN[:2]))
        library = _complete_loaded_cudnn() or _load(CUDNN, _cudnns_on_path(), newest)
        return Cudnn(library, parse_number(library.cudnnGetVersion()), library.cudnnGetCudartVersion() // 1000)


def _load_for_cudnn(library: str) -> ctypes.CDLL:
    """cuDNN opens these by name, and so gets the ones that are loaded. Its own wheels' neighbours come first."""
    cuda = load_cudnn().cuda
    beside = [near for folder in _mapped_folders(CUDNN) for near in (folder, folder.parent.parent.parent)]
    return _load(f"lib{library}.so.{cuda}", beside, Wheel.of(library, cuda))


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """Returns the NVRTC for generated kernels, which cuDNN uses too unless it has one built in."""
    cuda = load_cudnn().cuda
    if "." in (chosen := os.environ.get(ASKING, "")):
        library = ctypes.CDLL(str(library_in(_obtain(Wheel.of("nvrtc", cuda, chosen)), f"libnvrtc.so.{cuda}")))
    else:
        library = _load_for_cudnn("nvrtc")
    # NVRTC opens this one by name when it compiles, and some releases do not look in their own folder.
    for folder in _mapped_folders("libnvrtc.so"):
        for builtins in folder.glob(f"libnvrtc-builtins.so.{cuda}.*"):
            ctypes.CDLL(str(builtins))
    return library


def nvrtc_version() -> Version:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def usual_cuda() -> int:
    """Returns the CUDA of the installed wheel of cuDNN, or else the newest that the driver allows."""
    installed = (cuda for cuda in FIRST_DRIVERS if any(metadata.distributions(name=f"nvidia-cudnn-cu{cuda}")))
    return next(installed, 12 if 0 < driver_version() < 13000 else 13)


def _complete_loaded_cudnn() -> ctypes.CDLL | None:
    """Loads the rest of the cuDNN that PyTorch or JAX has loaded, and returns it, if LD_LIBRARY_PATH leads to another.

    The frontend, and cuDNN itself when it needs a sublibrary, look there first, and two versions do not mix.
    """
    loaded = _mapped_folders(CUDNN)
    if len(loaded) != 1 or loaded.issuperset(_cudnns_on_path()):
        return None
    (folder,) = loaded
    # The other sublibraries link to the first two.
    for pattern in ("libcudnn_graph.so.9", "libcudnn_ops.so.9", "libcudnn_*.so.9"):
        for library in folder.glob(pattern):
            ctypes.CDLL(str(library))
    return ctypes.CDLL(str(folder / CUDNN))


def mapped_files(*prefixes: str) -> set[Path]:
    """Returns the libraries that this process has loaded, whose names start with one of the prefixes."""
    maps = Path("/proc/self/maps")
    paths = (Path(line.split(maxsplit=5)[-1]) for line in maps.read_text().splitlines()) if maps.exists() else ()
    return {path for path in paths if path.name.startswith(prefixes) and path.exists()}


def _mapped_folders(prefix: str) -> set[Path]:
    return {path.parent for path in mapped_files(prefix)}


def _cudnns_on_path() -> list[Path]:
    libraries = (Path(folder, CUDNN) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder)
    return [library.resolve().parent for library in libraries if library.exists()]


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
        "uninstall both, and install the version that PyTorch or JAX requires"
    )


def driver_version() -> int:
    """Returns the newest CUDA that the driver supports, as in 12080, or 0 if there is no driver."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.pointer(version))
    return version.value


def milliseconds_between(start: int, end: int) -> float:
    """Calls the first version of cuEventElapsedTime, which every driver has."""
    driver, result = _driver(), ctypes.c_float()
    assert driver
    if status := driver.cuEventElapsedTime(ctypes.byref(result), ctypes.c_void_p(start), ctypes.c_void_p(end)):
        raise CudaError(f"cuEventElapsedTime failed with CUDA error {status}")
    return result.value


def _old_driver(cuda: int, user: str) -> str | None:
    major, minor = divmod(driver_version() // 10, 100)
    if not 0 < major < cuda:
        return None
    return (
        f"the NVIDIA driver supports CUDA {major}.{minor}, and {user} needs CUDA {cuda}; "
        f"update the driver to {FIRST_DRIVERS.get(cuda, 'a newer release')} or later"
        + ", or install the extra cu12 in a new environment"
        * (major == 12)
    )


def likely_cause(otherwise: str = "") -> str:
    """Returns a clause, from its semicolon on, that says why NVIDIA's libraries fail here, if that can be seen."""
    if cudnn_folders() and len(folders := sorted({*cudnn_folders(), *map(str, _cudnns_on_path())})) > 1:
        return (
            f"; parts of cuDNN come from both {' and '.join(folders)}; "
            "take the one that PyTorch or JAX does not use off LD_LIBRARY_PATH"
        )
    cause = _old_driver(min(FIRST_DRIVERS), "graphjson") or clashing_wheels()
    return f"; {cause}" if cause else otherwise


def versions() -> dict[str, str]:
    """Returns the versions of the libraries that a compiled plan depends on."""
    bindings = frontend()
    import cudnn

    return {"cuDNN": bindings.backend_version_string(), "cudnn-frontend": cudnn.__version__}


def missing_installation() -> str | None:
    """Says why cuDNN cannot compile here, or returns None if it can. Compiling needs no GPU."""
    try:
        require_compiler()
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
    return _old_driver(min(FIRST_DRIVERS), "graphjson")


def missing_gpu() -> str | None:
    """Says why kernels cannot be launched here, or returns None if they can."""
    if missing := missing_device() or missing_installation():
        return missing
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return INSTALL_EXTRA
    return _old_driver(load_cudnn().cuda, "this cuDNN")
