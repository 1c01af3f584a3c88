"""Runs graphs through their generated kernels, on the host or on a GPU.

Nodes that would go to cuDNN go to the reference, which reads and writes the same buffers.
"""

import ctypes
import functools
import os
import shutil
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from graphjson import _reference as reference
from graphjson._arrays.ragged import packing
from graphjson._arrays.storage import POISON, from_memory, lay_out, memory_size, to_memory
from graphjson._backends.cudnn import codegen
from graphjson._backends.cudnn.codegen import nvrtc
from graphjson._backends.cudnn.codegen.emit_cuda import PRELUDE
from graphjson._backends.cudnn.codegen.views import place_views
from graphjson._backends.cudnn.compiler.decompose import decompose, working_copy
from graphjson._ir.dtypes import BITS
from graphjson._ir.graph import with_offsets
from graphjson._os.files import write_atomically
from tests import store

_GUARD = 64
_CUDA = """
#include <math.h>
#define __device__
#define __global__
#define __launch_bounds__(threads)
static struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static unsigned atomicOr(unsigned* word, unsigned x) { return __sync_fetch_and_or(word, x); }
static unsigned atomicAnd(unsigned* word, unsigned x) { return __sync_fetch_and_and(word, x); }

struct Argument { void* bytes; template <class T> operator T() const { return *static_cast<T*>(bytes); } };

// Backwards, so that a kernel which relies on the order of its threads fails.
extern "C" void launch(void (*thread)(Argument*), Argument* arguments, unsigned x, unsigned y, unsigned block) {
  gridDim = {x, y}, blockDim = {block, 1};
  for (blockIdx.y = y; blockIdx.y--;)
    for (blockIdx.x = x; blockIdx.x--;)
      for (threadIdx.x = block; threadIdx.x--;) thread(arguments);
}
"""


# The alignment check stops a misaligned 16-byte access, which a GPU faults on and a CPU forgives.
_COMPILER = [
    *(os.environ.get("CXX", "c++"), "-std=c++17", "-ffp-contract=off", "-w", "-fPIC"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]
HOST_COMPILER = [*_COMPILER, "-shared", "-xc++", "-"]


@functools.cache
def _header():
    """The path of what every kernel starts with. Its precompiled form beside it saves most of a small kernel's time."""
    text = (_CUDA + PRELUDE).encode()
    header = store.path_for(text, ".h")
    if not (precompiled := header.with_suffix(".h.gch")).exists():
        write_atomically(header, text)
        store.compile_into(precompiled, [*_COMPILER, "-xc++-header", header])
    return str(header)


def load_for_host(source, parameter_counts):
    """Compiles CUDA source as C++, with a function NAME_thread for each kernel that `launch` can call."""
    assert source.startswith(PRELUDE)
    source = source.removeprefix(PRELUDE)
    for name, count in parameter_counts.items():
        arguments = ", ".join(f"a[{index}]" for index in range(count))
        source += f'extern "C" void {name}_thread(Argument* a) {{ {name}({arguments}); }}\n'
    return ctypes.CDLL(store.shared_library([*HOST_COMPILER, "-include", _header(), "-nodefaultlibs", "-lm"], source))


def one_program(kernels):
    """The distinct kernels in one source, and the name that each has there."""
    names, parts = {}, [PRELUDE]
    for kernel in kernels:
        if kernel.source not in names:
            assert kernel.source.startswith(PRELUDE)
            names[kernel.source] = name = f"kernel_{len(names)}"
            parts.append(kernel.source.removeprefix(PRELUDE).replace(kernel.entry, name))
    return "".join(parts), names


class HostLibrary:
    """The GPU's source, unchanged. The grid's threads run in turn, which is exact since none waits for another."""

    def __init__(self, kernels):
        if shutil.which(HOST_COMPILER[0]) is None:
            pytest.skip("there is no C++ compiler")
        source, self._names = one_program(kernels)
        self._library = load_for_host(source, {self._names[kernel.source]: len(kernel.arguments) for kernel in kernels})

    def launch(self, kernel, buffers):
        addresses = np.array([buffers[tensor].ctypes.data for tensor in kernel.arguments], np.uintp)
        parameters = _parameters(kernel, buffers, addresses)
        assert kernel.grid[2] == kernel.block[1] == kernel.block[2] == 1
        thread = self._library[self._names[kernel.source] + "_thread"]
        self._library.launch(thread, ctypes.c_void_p(parameters.ctypes.data), *kernel.grid[:2], kernel.block[0])


class GpuLibrary:
    """Copies the buffers to the GPU and back around each launch. They are no better aligned there than here."""

    def __init__(self, kernels):
        from graphjson._backends.cudnn.launch import device

        self._cuda, self._gpu = device, device.open_device()
        source, self._names = one_program(kernels)
        with self._gpu:
            cubin = nvrtc.compile_kernel(source, self._gpu.target.sm_version)
            self._module = device.checked(device.driver.cuModuleLoadData(cubin))

    def launch(self, kernel, buffers):
        from graphjson._backends.cudnn.launch.memory import Memory

        gpu, driver, checked = self._gpu, self._cuda.driver, self._cuda.checked
        arrays = [buffers[tensor] for tensor in kernel.arguments]
        blocks = [Memory(gpu, array.size + 256) for array in arrays]
        starts = [block.address + array.ctypes.data % 256 for block, array in zip(blocks, arrays, strict=True)]
        addresses = np.array(starts, np.uintp)
        parameters = _parameters(kernel, buffers, addresses)
        copied = [(start, array) for start, array in zip(starts, arrays, strict=True) if array.size]
        with gpu:
            for start, array in copied:
                gpu.upload(start, array, gpu.stream)
            function = checked(driver.cuModuleGetFunction(self._module, self._names[kernel.source].encode()))
            shape = (*kernel.grid, *kernel.block, 0)
            checked(driver.cuLaunchKernel(function, *shape, gpu.stream, parameters.ctypes.data, 0))
            for start, array in copied:
                array[:] = gpu.download(start, array.size, gpu.stream)


def _parameters(kernel, buffers, addresses):
    """What cuLaunchKernel takes: a pointer to each parameter's bytes. `addresses` must outlive it."""
    pointers = [
        buffers[tensor].ctypes.data if tensor.is_pass_by_value else addresses[index:].ctypes.data
        for index, tensor in enumerate(kernel.arguments)
    ]
    return np.array(pointers, np.uintp)


def rewrite(graph):
    """Runs the stages before partitioning."""
    rewriter = working_copy(graph)
    changes, views = decompose(rewriter), place_views(rewriter)
    return SimpleNamespace(graph=rewriter.graph, origins=rewriter.origins, views=views, axis_changes=changes)


class Program:
    """A rewritten graph as steps: kernels, and the nodes that none is generated for."""

    def __init__(self, graph):
        self.original, self.rewritten = graph, rewrite(graph)
        nodes, self.steps, done = self.rewritten.graph.nodes, [], 0
        for is_generated, group in groupby(nodes, lambda node: codegen.why_no_kernel(node) is None):
            run = list(group)
            done += len(run)
            later = with_offsets(t for node in nodes[done:] for t in (*node.inputs.values(), *node.outputs.values()))
            self.steps += codegen.kernels(run, later, self.rewritten.views) if is_generated else run
        self.kernels = [step for step in self.steps if isinstance(step, codegen.Kernel)]

    def run(self, library, inputs):
        """The original's outputs. No kernel may change a byte that is not an element of one of its results."""
        graph, views = self.rewritten.graph, self.rewritten.views
        arrays = reference.with_derived(graph, by_uid(graph, inputs))
        buffers = _Buffers(graph, arrays)
        for tensor in graph.inputs:
            buffers[tensor][:] = to_memory(graph, tensor, arrays[tensor], poison=True)

        def read(tensor):
            view = views.get(tensor, codegen.View(tensor, 0))
            return from_memory(graph, tensor, buffers[view.base][view.offset * BITS[tensor.data_type] // 8 :])

        for step in self.steps:
            if isinstance(step, codegen.Kernel):
                assert all(t in buffers or t in step.written for t in step.arguments), "an argument was never written"
                kept = {t: buffers[t].copy() for t in step.arguments if t not in step.written}
                library.launch(step, buffers)
                assert all((buffers[t] == before).all() for t, before in kept.items()), "an input was changed"
            else:
                touched = with_offsets([*step.inputs.values(), *step.outputs.values()])
                given = {t: read(t) for t in touched if t not in step.outputs.values() and not t.scalar}
                for tensor, array in reference.evaluate(graph, given, list(step.outputs.values())).items():
                    buffers[tensor][:] = to_memory(graph, tensor, array, poison=True)
        buffers.check_guards()
        return by_uid(self.original, {tensor: buffers.elements(tensor) for tensor in graph.outputs})


class _Buffers(dict):
    """Poisoned memory between guards, aligned as each tensor promises and no better."""

    def __init__(self, graph, arrays):
        self._graph, self._arrays, self._guards = graph, arrays, []

    def __missing__(self, tensor):
        size, alignment = memory_size(self._graph, tensor, self._arrays), tensor.alignment
        block = np.full(size + 2 * _GUARD + 2 * alignment, POISON, np.uint8)
        start = _GUARD + (alignment - block.ctypes.data - _GUARD) % (2 * alignment)
        self._guards += [block[:start], block[start + size :]]
        self[tensor] = block[start : start + size]
        return self[tensor]

    def check_guards(self):
        assert all((guard == POISON).all() for guard in self._guards), "a kernel wrote outside its buffers"

    def elements(self, tensor):
        """An output in host form, with zeros between ragged sequences as the reference has them."""
        array = from_memory(self._graph, tensor, self[tensor])
        if tensor.ragged_offset:
            places = packing(tensor, self._arrays)
            used, array = places.mask(places.size), array[: places.size]
        else:
            used = lay_out(np.ones(tensor.dim, bool), tensor.stride)
        bits = np.unpackbits(self[tensor], bitorder="little")[: used.size * BITS[tensor.data_type]]
        assert bits.reshape(-1, BITS[tensor.data_type])[~used].all(), "a kernel wrote into a gap"
        return np.where(used, array, np.zeros((), array.dtype)) if tensor.ragged_offset else array


def by_uid(graph, arrays):
    """The arrays, keyed by the tensors of another graph that have the same uids."""
    tensors = {tensor.uid: tensor for tensor in graph.tensors}
    return {tensors[tensor.uid]: array for tensor, array in arrays.items()}
