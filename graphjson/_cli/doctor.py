"""graphjson doctor"""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from graphjson._cli import CLEAN, UsageError, remark
from graphjson._diagnostics import printable
from graphjson._files import write_atomically
from graphjson._runtime.cudnn.cache import SIZE_VARIABLE, Cache
from graphjson._runtime.cudnn.libraries import (
    InstallationError,
    missing_device,
    missing_gpu,
    missing_installation,
    versions,
)
from graphjson._version import __version__

_PACKAGES = (
    *("pydantic", "jsonschema", "numpy", "ml_dtypes", "safetensors"),
    *("cuda-bindings", "nvidia-cudnn-frontend", "nvidia-cuda-runtime", "nvidia-cuda-nvrtc"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-profile", metavar="FILE", help="describe this machine's GPU, for --target FILE")


def main(arguments: argparse.Namespace) -> int:
    for subject, state in _report():
        print(printable(f"{subject:<24}{state}"), flush=True)
    if arguments.save_profile is not None:
        if missing := missing_gpu():
            raise UsageError(f"there is no profile to save: {missing}")
        from graphjson._runtime.cudnn.device import open_device

        with open_device() as device:
            write_atomically(arguments.save_profile, device.profile().encode())
        remark(f"saved the profile of {device.target.name} as {arguments.save_profile}")
    return CLEAN


def _report() -> Iterator[tuple[str, str]]:
    yield "graphjson", f"{__version__}, on Python {platform.python_version()}"
    for package in _PACKAGES:
        yield package, next((found.version for found in metadata.distributions(name=package)), "not installed")
    no_compiler = missing_installation() or _failed_compilation()
    yield "cuDNN", "not loaded" if missing_installation() else versions()["cuDNN"]
    yield "GPU", f"none: {missing_device()}" if missing_device() else "present" if no_compiler else _gpu()
    cache = Cache.of_user()
    yield "plan cache", f"{cache.folder}, up to {cache.limit >> 20} MB" if cache else f"off; see {SIZE_VARIABLE}"
    yield "--backend reference", "works"
    yield "--target", f"does not work: {no_compiler}" if no_compiler else "works"
    no_launch = missing_device() or no_compiler
    yield "--backend cudnn", f"does not work: {no_launch}" if no_launch else "works"


def _failed_compilation() -> str | None:
    from graphjson._runtime.cudnn.engines import require_health
    from graphjson._runtime.cudnn.profiles import ProfileError, load_target

    try:
        require_health(load_target("h100"))
    except (InstallationError, ProfileError) as error:
        return str(error)
    return None


def _gpu() -> str:
    from graphjson._runtime.cudnn.device import open_device

    try:
        return str(open_device().target)
    except RuntimeError as error:
        return f"present, but it does not open: {error}"
