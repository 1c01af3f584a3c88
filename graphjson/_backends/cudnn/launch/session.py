"""The cuDNN session: a program on one GPU, called on any mix of host arrays and GPU arrays."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from graphjson._arrays.binding import bind
from graphjson._arrays.rounding import Arrays
from graphjson._backends.cudnn.codegen.views import copying
from graphjson._backends.cudnn.compiler.describe import describe
from graphjson._backends.cudnn.compiler.identity import Identity, identify
from graphjson._backends.cudnn.compiler.program import CudnnStep, Program
from graphjson._backends.cudnn.frontend.engine_names import is_same_plan
from graphjson._backends.cudnn.launch.arguments import CallLayout, HostScalars, is_raw
from graphjson._backends.cudnn.launch.autotune import Trials, tune
from graphjson._backends.cudnn.launch.buffers import Buffers
from graphjson._backends.cudnn.launch.device import Device, is_capturing, open_device
from graphjson._backends.cudnn.launch.dlpack import ArrayView, GpuArray, borrow
from graphjson._backends.cudnn.launch.executable import Executable, unload_retired
from graphjson._backends.cudnn.launch.memory import reclaim
from graphjson._backends.cudnn.launch.streams import Stream, StreamSource, current_stream, library_of, stream_handle
from graphjson._backends.cudnn.storage.cache import Cache
from graphjson._backends.cudnn.storage.programs import from_plan_file, obtain
from graphjson._backends.interface import CallerArrays, Options, Session, array_error, gpu_of, warn
from graphjson._inputs.random_inputs import random_inputs
from graphjson._ir import Graph, Node, Tensor, element_count, type_of
from graphjson._ir.strides import axis_order, packed, span
from graphjson._serde.provenance import recorded_engine


def start(graph: Graph, options: Options) -> "CudnnSession":
    """Loads a resolved graph's program from a plan file or the cache, or compiles it."""
    identity = identify(graph)

    def tuned(program: Program) -> Program:
        inputs = random_inputs(graph, {}, agreeing=False)
        with CudnnSession(identity, program, device) as untuned, untuned.prepare(inputs, {}) as buffers:
            return tune(program, device.target, Trials(untuned, buffers, inputs), options.log)

    with open_device(options.device) as device:
        cache = Cache.of_user() if options.cache else None
        if options.plan_file:
            program = from_plan_file(options.plan_file, identity, device.target, cache)
        else:
            program = obtain(
                identity, device.target, cache, options.split, tuned if options.tune else None, options.engine
            )
        return CudnnSession(identity, program, device)


class CudnnSession(Session):
    backend = "cudnn"

    def __init__(self, identity: Identity, program: Program, device: Device) -> None:
        self.identity, self.graph, self.program, self.device = identity, identity.graph, program, device
        self._is_released = False
        with device:
            unload_retired(device)
            self.executable = Executable(program, device)

    def with_program(self, program: Program) -> "CudnnSession":
        return CudnnSession(self.identity, program, self.device)

    def __str__(self) -> str:
        return "\n".join(describe(self.program, self.identity))

    def report(self) -> list[str]:
        return [f"backend: cudnn on {self.device.target.name}", *describe(self.program, self.identity)]

    def departures(self) -> list[str]:
        why = self.program.why_split
        rewritten = [f"rewrote the graph, because {why}"] if why else []
        departures = [f"graphjson {change}" for change in (*rewritten, *self.program.changes)]
        engines = [step.plan.engine for step in self.program.steps if isinstance(step, CudnnStep)]
        if (recorded := recorded_engine(self.graph)) and not is_same_plan(recorded, engines):
            departures.append(f"the program that the graph came from used the plan {recorded}")
        return departures

    def known_bugs(self) -> list[str]:
        return self.program.known_bugs()

    def prepare(
        self, on_host: Arrays, borrowed: Mapping[Tensor, ArrayView], stream: Stream | None = None, poison: bool = False
    ) -> Buffers:
        """Checks a call's arrays and uploads those on the host. The default stream is the device's own."""
        stream = stream or Stream(self.device.stream, self.device)
        with self.device:
            read_back = None if is_capturing(stream.handle) else partial(self.device.download, stream=stream.handle)
            staging = CallLayout(self.identity, self.program, on_host, borrowed, self.device.ordinal, read_back)
            return Buffers(staging, self.device, stream, self.executable.done, poison)

    def execute(self, buffers: Buffers) -> Arrays:
        """Launches on prepared buffers, and copies the outputs to the host."""
        with self.device:
            self.executable.launch(buffers.arguments, buffers.stream)
            return {tensor: buffers.fetch(tensor) for tensor in self.graph.outputs}

    def run(self, inputs: Arrays, poison: bool = False) -> Arrays:
        with self.device, self.prepare(inputs, {}, poison=poison) as buffers:
            return self.execute(buffers)

    def call(self, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> tuple[CallerArrays, Arrays]:
        caller, device = _Caller(self, inputs, outputs, stream), self.device
        chosen, must_wait = caller.stream()
        with device:
            reclaim(device)
            buffers = caller.prepare(chosen)
            if self.executable.launch(buffers.arguments, buffers.stream):
                buffers.mark_captured()
            elif must_wait:
                device.wait_for(buffers.stream)
            return {tensor: caller.result(tensor, buffers) for tensor in self.graph.outputs}, buffers.staging.known

    def bind(self, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> Callable[[], None] | None:
        caller, device, executable = _Caller(self, inputs, outputs, stream), self.device, self.executable
        copies = not all(tensor in caller.on_gpu or tensor.is_pass_by_value for tensor in self.identity.operands)
        sizes_scratch = any(self.identity.sized[scratch.like].is_virtual for scratch in self.program.ragged)
        orders_two_streams = stream is None and {"torch", "cupy"} <= caller.libraries.keys()
        if copies or sizes_scratch or orders_two_streams:
            return None
        with device:
            buffers = caller.prepare(caller.stream()[0])
            if buffers.staging.total and not is_capturing(buffers.stream):
                device.wait_for(buffers.stream)  # its memory will be used on whichever stream is current at each call
        scalars = HostScalars(self.identity, inputs, buffers.arguments)

        def launch() -> None:
            chosen, must_wait = caller.stream()
            with device:
                if executable.launch(scalars.arguments(), chosen.handle):
                    buffers.mark_captured()
                elif must_wait:
                    device.wait_for(chosen.handle)

        return launch

    def release(self) -> None:
        if not self._is_released:
            self._is_released, self.program = True, replace(self.program, steps=())
            self.executable.retire()

    def close(self) -> None:
        self.release()
        unload_retired(self.device)


class _Caller:
    """A caller's arrays, and the stream that work on them goes to."""

    def __init__(self, session: CudnnSession, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> None:
        self._session, self._inputs = session, inputs
        self.on_gpu = {t: array for t, array in (*inputs.items(), *outputs.items()) if gpu_of(array) is not None}
        # Outputs that have no array stay on the GPU if an input is there.
        stays = any(tensor in self.on_gpu for tensor in inputs)
        self._fetched = [t for t in session.graph.outputs if t not in self.on_gpu and (t in outputs or not stays)]
        self._given_stream = None if stream is None else Stream(stream_handle(stream))
        self.libraries = dict.fromkeys(library_of(a) for a in self.on_gpu.values() if not isinstance(a, GpuArray))
        sources: list[StreamSource | None] = [
            partial(current_stream, library, session.device.ordinal) if library in ("torch", "cupy") else None
            for library in self.libraries
        ]
        sources += [array._stream_source for array in self.on_gpu.values() if isinstance(array, GpuArray)]
        self._sources, self._all_have_streams = [source for source in sources if source], all(sources)

    def stream(self) -> tuple[Stream, bool]:
        """Returns the stream to use now, and whether the call must wait because some library will not follow it."""
        if self._given_stream:
            return self._given_stream, False
        device, streams = self._session.device, [source() for source in self._sources]
        chosen = streams[0] if streams else Stream(device.stream, device)
        return chosen, not self._all_have_streams or any(stream.handle != chosen.handle for stream in streams)

    def prepare(self, stream: Stream) -> Buffers:
        """Borrows the arrays. Call it inside `with device`, since PyTorch exports only those of the current device."""
        if is_capturing(stream.handle):
            for tensor in (*self._inputs, *self._fetched):
                if tensor not in self.on_gpu and not tensor.is_pass_by_value:
                    problem = "is on the host, so the CUDA graph that is being recorded would not copy it when replayed"
                    raise array_error(tensor, problem, "Give it as a GPU array.")
        on_host = bind(self._session.graph, {t: array for t, array in self._inputs.items() if t not in self.on_gpu})
        borrowed = {}
        for tensor, array in self.on_gpu.items():
            try:
                borrowed[tensor] = borrow(array, stream.handle)
            except (BufferError, RuntimeError, TypeError, ValueError) as error:
                raise array_error(tensor, f"is an array that its library does not lend: {error}") from None
        buffers = self._session.prepare(on_host, borrowed, stream)
        warn(buffers.staging.warnings)
        return buffers

    def result(self, tensor: Tensor, buffers: Buffers) -> Any:
        if tensor in self.on_gpu:
            return self.on_gpu[tensor]
        if tensor in self._fetched:
            return buffers.fetch(tensor)
        array = buffers.lend(tensor, next(iter(self._sources), None))
        is_strided = "jax" in self.libraries and not (tensor.ragged_offset or is_raw(tensor))
        if is_strided and span(tensor.dim, tensor.stride) != element_count(tensor):
            return _packed_copy(tensor, array, self._session.device.ordinal)  # JAX takes no array with gaps
        return array


def _packed_copy(tensor: Tensor, array: GpuArray, ordinal: int) -> Any:
    source = Tensor(tensor.dim, tensor.stride, tensor.data_type, uid=1)
    target = replace(source, stride=packed(tensor.dim, axis_order(tensor.stride)), uid=2)
    graph = Graph([Node(copying(type_of(tensor)), {"IN_0": source}, {"OUT_0": target})])
    with start(graph, Options(ordinal)) as session:
        return session.call({source: array}, {}, None)[0][target]
