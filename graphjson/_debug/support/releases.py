"""Finds the cuDNN that a user names: the installed one, PyTorch's, one in a folder, or a version that pip fetches."""

import ctypes.util
import importlib.util
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from graphjson._backends.cudnn.frontend.libraries import CUDNN, OLDEST_CUDNN, usual_cuda
from graphjson._backends.cudnn.frontend.wheels import Wheel, library_in
from graphjson._backends.errors import InstallationError
from graphjson._verify.known_bugs import Version, dotted, parse_version
from graphjson._verify.known_bugs.record import spelled_out

CudnnName = str | int | os.PathLike[str]

#: The first cuDNN with a wheel for CUDA 13.
FIRST_FOR_CUDA_13 = (9, 12, 0)


class CudnnRelease(NamedTuple):
    """With no field set, this is the cuDNN that graphjson loads by itself."""

    folder: Path | None = None
    #: The version, if it is too old to be asked.
    too_old: Version | None = None
    #: The CUDA that was chosen, as in `12`, or with the version of NVRTC, as in `12.8`.
    cuda: str = ""


def find_release(name: CudnnName | None, cuda: str = "") -> CudnnRelease:
    """Raises InstallationError if `name` is neither a version that pip can fetch nor a place that holds a cuDNN."""
    if not re.fullmatch(r"(1[23](\.\d\d?)?)?", cuda, re.ASCII):
        raise InstallationError(f"{cuda} is not a CUDA that can be asked; give 12, 13, or NVRTC's version, as in 12.8")
    if name is None:
        return CudnnRelease(cuda=cuda)
    if name == "torch":
        return _of_torch()._replace(cuda=cuda)
    name = name if isinstance(name, os.PathLike) else spelled_out(str(name))
    if not isinstance(name, str) or not (version := parse_version(name)):
        return CudnnRelease(_library_folder(Path(name)), cuda=cuda)
    if version < OLDEST_CUDNN:
        return CudnnRelease(too_old=version, cuda=cuda)
    major = int(cuda[:2] or (12 if version < FIRST_FOR_CUDA_13 else usual_cuda()))
    if version < FIRST_FOR_CUDA_13 and major == 13:
        first = dotted(FIRST_FOR_CUDA_13[:2])
        raise InstallationError(f"cuDNN {name} exists only for CUDA 12, as all before {first} do")
    wheel = Wheel.of("cudnn", major, name)
    return CudnnRelease(_library_folder(wheel.find() or wheel.fetch()), cuda=cuda)


def _library_folder(folder: Path) -> Path:
    if library := library_in(folder, CUDNN):
        return library.parent.resolve()
    raise InstallationError(
        f"{folder} is neither a version, such as 9.15 or 91002, nor torch, nor a folder that holds {CUDNN}"
    )


def _of_torch() -> CudnnRelease:
    """Looks where PyTorch's own libraries look, without the seconds that importing it takes."""
    if not (spec := importlib.util.find_spec("torch")) or not spec.origin:
        raise InstallationError("PyTorch is not installed here; give the number from torch.backends.cudnn.version()")
    package = Path(spec.origin).parent
    if not (package / "lib/libtorch_cuda.so").exists():
        raise InstallationError(f"the PyTorch in {package} was built without CUDA, so it has no cuDNN; name a version")
    for folder in (package.parent, package, Path(sys.prefix)):
        if library_in(folder, CUDNN):
            return CudnnRelease(_library_folder(folder))
    for wheel in metadata.distributions(path=[str(package.parent)]):
        if re.fullmatch(r"nvidia[-_]cudnn[-_]cu\d+", wheel.name) and wheel.version.startswith("8."):
            return CudnnRelease(too_old=parse_version(wheel.version))
    if not ctypes.util.find_library("cudnn"):  # as in NVIDIA's containers
        raise InstallationError("PyTorch's cuDNN was not found; give the number from torch.backends.cudnn.version()")
    return CudnnRelease()
