"""Describes all of an installation that can change what cuDNN compiles, so that caches tell installations apart."""

import contextlib
import functools
import os
from pathlib import Path

from graphjson._backends.cudnn.frontend.libraries import load_cudnn, mapped_files, nvrtc_version, versions
from graphjson._verify.known_bugs import dotted

#: These change only what is logged, and how a library is found.
_WITHOUT_EFFECT = ("CUDNN_LOG", "CUDNN_FRONTEND_LOG", "CUDNN_FRONTEND_CUDART_LIB_NAME")
_ERRATA = "CUDNN_ERRATA_JSON_FILE"


def installation() -> dict[str, object]:
    """Returns the libraries and the settings of the environment, as they are in this process."""
    names = (name for name in os.environ if name.startswith(("CUDNN_", "CUBLAS", "NVIDIA_TF32_")))
    settings = {name: os.environ[name] for name in sorted(names) if not name.startswith(_WITHOUT_EFFECT)}
    if _ERRATA in settings:
        with contextlib.suppress(OSError):
            settings[_ERRATA] = Path(settings[_ERRATA]).read_bytes().hex()
    return {**versions(), **cuda_versions(), "libraries": _libraries(), "settings": settings}


def cuda_versions() -> dict[str, str]:
    return {"CUDA": str(load_cudnn().cuda), "NVRTC": dotted(nvrtc_version())}


@functools.cache
def _libraries() -> list[tuple[str, int]]:
    """Returns the path and size of cuDNN, of the driver, and of the NVRTC and cuBLASLt that this cuDNN uses."""
    needed = (f"lib{name}.so.{load_cudnn().cuda}" for name in ("nvrtc", "cublasLt"))
    return sorted((str(path), path.stat().st_size) for path in mapped_files("libcudnn.so", "libcuda.so", *needed))
