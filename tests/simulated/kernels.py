"""Generated kernels on the simulated device. NVRTC really compiles each; its source then runs compiled for the host."""

import ctypes
import re
import struct
from ctypes import c_char_p, c_uint, c_void_p

import numpy as np

from graphjson._backends.cudnn.codegen import nvrtc
from graphjson._backends.cudnn.compiler import pipeline
from graphjson._os.files import write_atomically
from tests import store
from tests.backends.codegen.launching import load_for_host
from tests.simulated.driver import put
from tests.simulated.gpu import GPU, INVALID_IMAGE, Failure, Fault
from tests.simulated.hooks import replaces

_SIGNATURE = re.compile(r"__launch_bounds__\(\d+\) (\w+)\((.*)\) \{")

#: For each loaded module, its library and the parameters of its kernels.
MODULES = {}
_functions = {}


def install():
    compile_kernel = nvrtc.compile_kernel

    def compile_and_keep_source(source, sm_version):
        cubin = compile_kernel(source, sm_version)
        write_atomically(_source_path(ctypes.cast(cubin, c_void_p).value), source.encode())
        return cubin

    nvrtc.compile_kernel = pipeline.compile_kernel = compile_and_keep_source


def _source_path(image):
    """The driver is given only a cubin's address, and so reads its size from the ELF header."""
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", ctypes.string_at(image, 64), 32)
    size = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return store.path_for(ctypes.string_at(image, size), ".cu")


@replaces("cuModuleLoadData", c_void_p, c_void_p)
def _load(result, image):
    GPU.require_context()
    GPU.potentially_unsafe()
    if ctypes.string_at(image, 4) != b"\x7fELF":
        raise Failure(INVALID_IMAGE)
    source = _source_path(image).read_text()
    parameters = {name: listed.split(",") for name, listed in _SIGNATURE.findall(source)}
    counts = {name: len(listed) for name, listed in parameters.items()}
    library = load_for_host(source, counts)
    MODULES[module := next(GPU.handles)] = library, parameters
    put(result, module)


@replaces("cuModuleGetFunction", c_void_p, c_void_p, c_char_p)
def _get_function(result, module, name):
    assert name.decode() in MODULES[module][1]
    _functions[function := next(GPU.handles)] = module, name.decode()
    put(result, function)


@replaces("cuModuleUnload", c_void_p)
def _unload(module):
    GPU.require_context()
    GPU.potentially_unsafe()
    del MODULES[module]


@replaces("cuLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
def _launch(function, across, down, deep, threads, rows, planes, shared, stream, arguments, extra):
    assert 0 < across < 2**31 and 0 < down < 2**16 and 0 < threads <= 1024
    assert (deep, rows, planes, shared, extra) == (1, 1, 1, 0, 0)
    module, name = _functions[function]
    library, kernels = MODULES[module]
    # The driver copies the parameters now. None is wider than eight bytes.
    places = (c_void_p * len(kernels[name])).from_address(arguments)
    values = np.frombuffer(b"".join(ctypes.string_at(place, 8) for place in places), np.uint64)

    def run():
        if module not in MODULES:
            raise Fault("the kernel's module has been unloaded")
        for parameter, value in zip(kernels[name], values.tolist(), strict=True):
            if "*" in parameter:
                GPU.bytes_at(value, 1, f"the kernel's parameter {parameter.strip()}")
        pointers = (c_void_p * len(values))(*range(values.ctypes.data, values.ctypes.data + values.nbytes, 8))
        library.launch(library[f"{name}_thread"], pointers, across, down, threads)

    GPU.enqueue(stream, run)
