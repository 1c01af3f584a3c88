"""graphjson doctor"""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata

from graphjson._backends.cudnn.frontend.libraries import (
    InstallationError,
    clashing_wheels,
    cudnn_folders,
    missing_device,
    missing_gpu,
    missing_installation,
    versions,
)
from graphjson._backends.cudnn.storage.cache import SIZE_VARIABLE, Cache
from graphjson._cli import CLEAN, FINDINGS, UsageError, remark
from graphjson._cli.paths import check_output
from graphjson._diagnostics import listing, printable
from graphjson._os.files import write_atomically
from graphjson._version import __version__

_PACKAGES = (
    *("pydantic", "jsonschema", "numpy", "ml_dtypes", "safetensors"),
    *("cuda-bindings", "nvidia-cudnn-frontend", "nvidia-cuda-runtime", "nvidia-cuda-nvrtc"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save-profile", metavar="FILE", help="describe this machine's GPU, for --target FILE")
    parser.add_argument("--self-test", action="store_true", help="check a few graphs on the GPU against the reference")


def main(arguments: argparse.Namespace) -> int:
    check_output(arguments.save_profile, "JSON", (".json", ".txt"))
    for subject, state in _report():
        print(printable(f"{subject:<24}{state}"), flush=True)
    if arguments.save_profile is not None:
        _require_gpu("there is no profile to save")
        from graphjson._backends.cudnn.launch.device import open_device

        with open_device() as device:
            write_atomically(arguments.save_profile, device.profile().encode())
        remark(f"saved the profile of {device.target.name} as {arguments.save_profile}")
    if arguments.self_test:
        _require_gpu("the self-test cannot run")
        return _self_test()
    return CLEAN


def _require_gpu(consequence: str) -> None:
    if missing := missing_gpu() or _open_gpu()[1]:
        raise UsageError(f"{consequence}: {missing}")


def _self_test() -> int:
    from graphjson._debug.self_test import NAMES, self_test

    def print_row(name: str, status: str, seconds: str, detail: str) -> None:
        print(printable(f"{name:<{max(map(len, NAMES))}}  {status:<7}  {seconds:>7}  {detail}"), flush=True)

    print()
    print_row("graph", "result", "seconds", "largest error, or cause")
    statuses = set()
    for name, status, seconds, detail in self_test():
        print_row(name, status, f"{seconds:.1f}", detail)
        statuses.add(status)
    return CLEAN if "passed" in statuses and "FAILED" not in statuses else FINDINGS


def _report() -> Iterator[tuple[str, str]]:
    yield "graphjson", f"{__version__}, on Python {platform.python_version()}"
    for package in _PACKAGES:
        yield package, next((found.version for found in metadata.distributions(name=package)), "not installed")
    no_compiler = missing_installation() or _failed_compilation()
    if missing_installation():
        yield "cuDNN", "not loaded"
    else:
        yield "cuDNN", f"{versions()['cuDNN']}, from {listing(cudnn_folders() or ['an unknown folder'])}"
    if clash := clashing_wheels():
        yield "warning", clash
    if no_launch := missing_device():
        gpu = f"none that can be used: {no_launch}"
    else:
        gpu, no_launch = ("present", no_compiler) if no_compiler else _open_gpu()
    yield "GPU", gpu
    cache = Cache.of_user()
    yield "plan cache", f"{cache.folder}, up to {cache.limit >> 20} MB" if cache else f"off; see {SIZE_VARIABLE}"
    yield "--backend reference", "works"
    yield "--target", f"does not work: {no_compiler}" if no_compiler else "works"
    opens = "the GPU opens; `graphjson doctor --self-test` launches kernels on it"
    yield "--backend cudnn", f"does not work: {no_launch}" if no_launch else opens


def _failed_compilation() -> str | None:
    from graphjson._backends.cudnn.frontend.engines import require_health
    from graphjson._backends.cudnn.frontend.targets import ProfileError, load_target

    try:
        require_health(load_target("h100"))
    except (InstallationError, ProfileError) as error:
        return str(error)
    return None


def _open_gpu() -> tuple[str, str | None]:
    """Returns a description of the GPU, and the error if it does not open."""
    from graphjson._backends.cudnn.launch.device import open_device

    try:
        return str(open_device().target), None
    except RuntimeError as error:
        return "present, but it does not open", str(error)
