"""Lets an unmodified CUDA PyTorch run with no GPU: it chooses its backends, and real cuDNN builds its plans.

No kernel runs, so this shows which graphs PyTorch builds and what it asks of the device. It is never a GPU result.
"""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import graphjson

_PROFILE = Path(graphjson.__file__).parent / "_backends/cudnn/frontend/devices/h100.json"
_SOURCE = Path(__file__).with_name("runtime.c")
#: NVIDIA's wheel of the runtime lacks this header, of which the types need only a few macros.
_HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def environment(folder):
    """Compiles the library against the headers of PyTorch's own CUDA, and returns the variables that load it."""
    roots = map(Path, find_spec("nvidia").submodule_search_locations)
    header = next(path for root in roots for path in sorted(root.glob("*/include/driver_types.h")))
    (folder / "crt").mkdir(exist_ok=True)
    (folder / "crt/host_defines.h").write_text(_HOST_DEFINES)
    library = folder / "absent_gpu.so"
    includes = f"-I{folder}", f"-I{header.parent}"
    subprocess.run(["cc", "-O2", "-w", "-shared", "-fPIC", *includes, _SOURCE, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "ABSENT_GPU_PROFILE": str(_PROFILE)}


def logging_to(folder):
    """Returns the variables with which cudnn-frontend and cuDNN log each graph into a folder."""
    frontend = {"CUDNN_FRONTEND_LOG_INFO": "1", "CUDNN_FRONTEND_LOG_FILE": str(folder / "frontend.log")}
    return frontend | {"CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(folder / "backend.%i.log")}
