"""Finds out, for `doctor`, what is installed and which commands therefore work."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import TypeVar

from graphjson._backends.cudnn.frontend import libraries
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._backends.cudnn.frontend.wheels import NotFetched
from graphjson._backends.cudnn.storage.cache import SIZE_VARIABLE, Cache
from graphjson._backends.errors import InstallationError, ProfileError
from graphjson._cli import UsageError
from graphjson._diagnostics import listing
from graphjson._os.isolation import Crash
from graphjson._verify.known_bugs import dotted
from graphjson._verify.known_bugs.toolchain import why_cudnn_unfit, why_nvrtc_unfit
from graphjson._version import __version__

_PACKAGES = "pydantic", "jsonschema", "numpy", "ml_dtypes", "safetensors", "cuda-bindings", "nvidia-cudnn-frontend"
_Result = TypeVar("_Result")


def require_gpu(consequence: str) -> None:
    if missing := libraries.missing_gpu() or _tried(_open_gpu)[1]:
        raise UsageError(f"{consequence}: {missing}")


def states() -> Iterator[tuple[str, str]]:
    """Yields each subject with its state, as soon as that is known."""
    yield "graphjson", f"{__version__}, on Python {platform.python_version()}"
    for package in _PACKAGES:
        yield package, next((found.version for found in metadata.distributions(name=package)), "not installed")
    yield "cuDNN", _described(_cudnn)
    yield "NVRTC", _described(_nvrtc)
    if clash := libraries.clashing_wheels():
        yield "warning", clash
    driver = libraries.driver_version()
    yield "driver", f"supports CUDA {dotted(divmod(driver // 10, 100))}" if driver else "not found"
    no_compiler = _tried(_compile)[1]
    no_launch: Exception | str | None
    if no_launch := libraries.missing_device():
        gpu = f"none that can be used: {no_launch}"
    elif no_launch := no_compiler:
        gpu = "present"
    else:
        opened, no_launch = _tried(_open_gpu)
        gpu = opened or "present, but it does not open"
    yield "GPU", gpu
    cache = Cache.of_user()
    yield "plan cache", f"{cache.folder}, up to {cache.limit >> 20} MB" if cache else f"off; see {SIZE_VARIABLE}"
    yield "--backend reference", "works"
    yield "--target", _state(no_compiler and _tried(_ask)[1], "works")
    yield "compile --target", _state(no_compiler, "works")
    yield "--backend cudnn", _state(no_launch, "the GPU opens; `graphjson doctor --self-test` launches kernels on it")


def _tried(attempt: Callable[[], _Result]) -> tuple[_Result | None, Exception | None]:
    """Returns the result or the error. This command describes broken installations, so it survives any."""
    try:
        return attempt(), None
    except (RuntimeError, ProfileError, Crash) as error:
        return None, error
    except Exception as error:
        return None, InstallationError(f"{error!r}; {libraries.other_frontend()}")


def _described(describe: Callable[[], str]) -> str:
    description, error = _tried(describe)
    return description or (str(error) if isinstance(error, NotFetched) else f"not loaded: {error}")


def _state(obstacle: Exception | str | None, otherwise: str) -> str:
    if isinstance(obstacle, NotFetched):
        return f"not tried: {obstacle}"
    return f"does not work: {obstacle}" if obstacle else otherwise


def _cudnn() -> str:
    _, version, cuda = libraries.load_cudnn()
    return f"{dotted(version)} for CUDA {cuda}, from {listing(libraries.cudnn_folders() or ['an unknown folder'])}"


def _nvrtc() -> str:
    version, files = libraries.nvrtc_version(), libraries.mapped_files("libnvrtc.")
    return f"{dotted(version)}, from {listing(sorted(str(path.parent) for path in files))}"


def _compile() -> None:
    from graphjson._backends.cudnn.frontend.engines import require_health

    require_health(load_target("h100"))


def _ask() -> None:
    """Asking may work where this process cannot compile, since its workers can have a frontend of their own."""
    from graphjson._debug.ask import new_worker

    with new_worker() as worker:
        worker.call(_compile)


def _open_gpu() -> str:
    from graphjson._backends.cudnn.launch.device import open_device

    if missing := libraries.missing_gpu():
        raise InstallationError(missing)
    target = open_device().target
    sm = target.sm_version
    unfit = why_cudnn_unfit(sm, libraries.load_cudnn().version) or why_nvrtc_unfit(sm, libraries.nvrtc_version())
    return f"{target}, but {unfit}" if unfit else str(target)
