"""Compiles a generated kernel with NVRTC, which needs no GPU."""

from typing import Any

from graphjson._backends.cudnn.frontend.libraries import InstallationError

#: Contraction would skip the rounding between two nodes.
_OPTIONS = ("--std=c++17", "--fmad=false")


def compile_kernel(source: str, sm_version: int) -> bytes:
    """Returns machine code rather than PTX, since a driver older than NVRTC loads only the former."""
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise InstallationError(f"NVRTC failed with {result[0].name}")
        return result[-1]

    def read(size_of: Any, copy: Any) -> bytes:
        data = bytearray(checked(size_of(program)))
        checked(copy(program, data))
        return bytes(data)

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"graphjson.cu", 0, [], []))
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture=sm_{sm_version}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
            raise InstallationError(f"NVRTC cannot compile a generated kernel for sm_{sm_version}: {log.strip()}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
