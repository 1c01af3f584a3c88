"""What the tests of the cuDNN backend share."""

import ctypes
import functools
import json

import numpy as np

from graphjson import _reference as reference
from graphjson._arrays.binding import bind
from graphjson._arrays.storage import POISON, from_memory, memory_size, to_memory
from graphjson._arrays.tensor_files import read_tensors
from graphjson._backends.cudnn.codegen import Kernel
from graphjson._backends.cudnn.compiler import pipeline
from graphjson._backends.cudnn.compiler.identity import identify
from graphjson._backends.cudnn.compiler.program import CudnnStep
from graphjson._backends.cudnn.frontend.libraries import frontend
from graphjson._backends.cudnn.frontend.targets import load_target
from graphjson._backends.cudnn.launch.arguments import CallLayout
from graphjson._backends.cudnn.launch.operands import Operands
from tests.backends.codegen.launching import HostLibrary
from tests.support import MANIFEST, path_of

RUNS_WHOLE = [name for name, entry in MANIFEST.items() if entry["h100_cudnn_9_19"] == "runs"]
#: These need a later GPU than the H100, or an engine that cuDNN offers only where it has a GPU to ask.
BEYOND_H100 = {
    "block_scale_matmul",
    "block_scale_quantize",
    "moe_grouped_matmul_backward",
    "sdpa_mxfp8",
    "sdpa_mxfp8_backward",
}
#: cuDNN takes these whole, and gets them wrong.
WRONG_WHOLE = ["pointwise_broadcast", "sdpa_ragged_nested_offsets"]
NEEDS_SPLITTING = [
    *(name for name in MANIFEST if name not in RUNS_WHOLE and name not in BEYOND_H100),
    *WRONG_WHOLE,
]


@functools.cache
def h100():
    return load_target("h100")


def cudnn_is_before(minor):
    return frontend().backend_version() < 90000 + 100 * minor


def compiled(graph, may_split=True):
    program = pipeline.compile_program(identify(graph), h100(), may_split)
    return _bindable(program) if may_split else program


def _bindable(program):
    """A launch fails if a plan wants an address that its step lacks, and goes wrong if it drops one."""
    for step in program.steps:
        if isinstance(step, CudnnStep):
            assert step.plan.variant_pack == step.operands.keys()
    return program


def kinds(program):
    """`c` for each cuDNN plan and `k` for each generated kernel."""
    return "".join("c" if isinstance(step, CudnnStep) else "k" for step in program.steps)


def was_loaded(program):
    """The frontend keeps no nodes of a plan that it has restored."""
    plan = next(step.plan for step in program.steps if isinstance(step, CudnnStep))
    return not json.loads(repr(plan.lowered))["nodes"]


def recorded_inputs(graph, name):
    return bind(graph, read_tensors(path_of(name).with_suffix(".inputs.safetensors")))


def recorded_outputs(graph, name):
    arrays = read_tensors(path_of(name).with_suffix(".outputs.safetensors"))
    return {tensor: arrays[str(tensor.uid)] for tensor in graph.outputs}


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def aligned_block(size):
    block = np.full(size + 256, POISON, np.uint8)
    return block[-block.ctypes.data % 256 :][:size]


class HostProgram:
    """A program, compiled for the H100 by default, at work in the host's memory at the GPU's addresses.

    Generated kernels are compiled for the host. The reference computes each subgraph for which cuDNN has built a plan.
    """

    def __init__(self, graph, target=None):
        self.identity = identify(graph)
        compilation = pipeline.Compilation(self.identity, target or h100())
        list(compilation.stages())
        self.program = _bindable(compilation.program)
        self.kernels = [launch for launch in compilation.launches if isinstance(launch, Kernel)]

    def run(self, inputs, library=None):
        graph, program = self.identity.graph, self.program
        library = library or (self.kernels and HostLibrary(self.kernels))
        staging = CallLayout(self.identity, program, inputs, {}, 0, bytes_at)
        block, workspace = aligned_block(staging.total), aligned_block(program.tensors_size)

        def buffer(tensor):
            return bytes_at(staging.address(tensor, block.ctypes.data), staging.sizes[tensor])

        for tensor in inputs.keys() & staging.ours:
            buffer(tensor)[:] = to_memory(graph, tensor, inputs[tensor], poison=True)
        operands = Operands(program, staging.arguments(block.ctypes.data), workspace.ctypes.data)
        kernels = iter(self.kernels)
        for step in program.steps:
            if isinstance(step, CudnnStep):
                _compute(step, operands)
            else:
                kernel, starts = next(kernels), (bytes_at(operands.address(place), 1) for place in step.operands)
                library.launch(kernel, dict(zip(kernel.arguments, starts, strict=True)))
        return {tensor: from_memory(graph, tensor, buffer(tensor).copy()) for tensor in graph.outputs}


def _nesting_depth(tensor):
    return 1 + _nesting_depth(tensor.ragged_offset) if tensor.ragged_offset else 0


def _compute(step, operands):
    subgraph, arrays = step.graph, {}

    def buffer(tensor):
        address = operands.address(step.operands[tensor.uid])
        assert tensor.is_pass_by_value or address % tensor.alignment == 0
        return bytes_at(address, memory_size(subgraph, tensor, arrays))

    for tensor in sorted(subgraph.inputs, key=_nesting_depth):
        arrays[tensor] = from_memory(subgraph, tensor, buffer(tensor)).copy()
    for tensor, array in reference.execute(subgraph, arrays).items():
        buffer(tensor)[:] = to_memory(subgraph, tensor, array, poison=True)
    # Writing a result must not have changed an operand: cuDNN reads and writes at once.
    for tensor in subgraph.inputs:
        assert from_memory(subgraph, tensor, buffer(tensor)).tobytes() == arrays[tensor].tobytes()
