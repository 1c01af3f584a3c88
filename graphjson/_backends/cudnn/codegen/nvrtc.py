"""Compiles a generated kernel with NVRTC, which needs no GPU."""

import ctypes

from graphjson._backends.cudnn.frontend.libraries import nvrtc, nvrtc_version
from graphjson._backends.errors import InstallationError, UnfitForGpu
from graphjson._verify.known_bugs.toolchain import why_nvrtc_unfit

#: Contraction would skip the rounding between two nodes.
_OPTIONS = ("--std=c++17", "--fmad=false")


def compile_kernel(source: str, sm_version: int) -> bytes:
    """Returns machine code rather than PTX, since a driver older than NVRTC loads only the former.

    It calls cuDNN's NVRTC directly, because cuda-bindings may be built for the other CUDA.
    """
    if reason := why_nvrtc_unfit(sm_version, nvrtc_version()):
        raise UnfitForGpu(reason)
    library, program = nvrtc(), ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := library[name](*arguments):
            raise InstallationError(f"{name} failed with status {status}")

    def read(name: str) -> bytes:
        call(f"{name}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        call(name, program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"graphjson.cu", 0, None, None)
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture=sm_{sm_version}")]
        if library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = read("nvrtcGetProgramLog").rstrip(b"\0").decode()
            raise InstallationError(f"NVRTC cannot compile a generated kernel for sm_{sm_version}: {log.strip()}")
        return read("nvrtcGetCUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
