"""Calls a program on whatever mix of host arrays and GPU arrays a caller has."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graphjson._backends.cudnn.codegen.views import copying
from graphjson._backends.cudnn.launch.arguments import HostScalars
from graphjson._backends.cudnn.launch.arrays import is_raw, unfit, warn
from graphjson._backends.cudnn.launch.buffers import Call
from graphjson._backends.cudnn.launch.device import is_capturing
from graphjson._backends.cudnn.launch.dlpack import GpuArray, View, borrow, gpu_of
from graphjson._backends.cudnn.launch.memory import hold, reclaim
from graphjson._backends.cudnn.launch.session import Runner, start
from graphjson._backends.cudnn.launch.streams import Stream, StreamSource, library_of, source_of, stream_handle
from graphjson._ir import Graph, Node, Tensor, element_count, type_of
from graphjson._ir.strides import axis_order, packed, span
from graphjson._runtime.binding import bind
from graphjson._runtime.rounding import Arrays

Given = Mapping[Tensor, Any]


class _Caller:
    """A caller's GPU arrays, and the stream that work on them goes to."""

    def __init__(self, runner: Runner, inputs: Given, outputs: Given, stream: object) -> None:
        self._runner, self._inputs, self._outputs = runner, inputs, outputs
        self.arrays = {
            t: array for given in (inputs, outputs) for t, array in given.items() if gpu_of(array) is not None
        }
        self._given_stream = None if stream is None else Stream(stream_handle(stream))
        self.libraries = dict.fromkeys(library_of(a) for a in self.arrays.values() if not isinstance(a, GpuArray))
        sources = [source_of(library, runner.device.ordinal) for library in self.libraries]
        sources += [array._stream_source for array in self.arrays.values() if isinstance(array, GpuArray)]
        self.sources = [source for source in sources if source]
        self._names_its_streams = all(sources)

    @property
    def stream_source(self) -> StreamSource | None:
        return next(iter(self.sources), None)

    def stream(self) -> tuple[Stream, bool]:
        """The stream to use now, and whether the call must wait for it because some library will not follow it."""
        if self._given_stream:
            return self._given_stream, False
        device, streams = self._runner.device, [source() for source in self.sources]
        chosen = streams[0] if streams else Stream(device.stream, device)
        return chosen, not self._names_its_streams or any(stream.handle != chosen.handle for stream in streams)

    def prepare(self, stream: Stream) -> Call:
        """Call it inside `with device`, since PyTorch lends only the arrays of the current device."""
        runner = self._runner
        if is_capturing(stream.handle):
            self._refuse_host_arrays()
        on_host = bind(runner.identity.graph, {t: array for t, array in self._inputs.items() if t not in self.arrays})
        borrowed = {tensor: _borrow(tensor, array, stream.handle) for tensor, array in self.arrays.items()}
        call = runner.prepare(on_host, borrowed, stream)
        warn(call.staging.warnings)
        return call

    def fetched(self) -> list[Tensor]:
        """The outputs that go to the host: those given there, and those not given if no input is on the GPU."""
        stays_on_gpu = any(tensor in self.arrays for tensor in self._inputs)
        ours = (tensor for tensor in self._runner.identity.graph.outputs if tensor not in self.arrays)
        return [tensor for tensor in ours if tensor in self._outputs or not stays_on_gpu]

    def _refuse_host_arrays(self) -> None:
        for tensor in (*self._inputs, *self.fetched()):
            if tensor not in self.arrays and not tensor.is_pass_by_value:
                problem = "is on the host, so the CUDA graph that is being recorded would not copy it when replayed"
                raise unfit(tensor, problem, "Give it as a GPU array.")


def _borrow(tensor: Tensor, array: Any, stream: int) -> View:
    try:
        return borrow(array, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise unfit(tensor, f"is an array that its library does not lend: {error}") from None


def call_once(runner: Runner, inputs: Given, outputs: Given, stream: object) -> tuple[dict[Tensor, Any], Arrays]:
    """The results, and the values of the offsets and lengths. Outputs that are given on the host are only fetched."""
    caller, device = _Caller(runner, inputs, outputs, stream), runner.device
    chosen, must_wait = caller.stream()
    with device:
        reclaim(device)
        call = caller.prepare(chosen)
        if runner.executable.launch(call.arguments, call.stream):
            call.mark_captured()
        elif must_wait:
            device.wait_for(call.stream)
        elif stream is not None:
            hold(device, call.staging.borrowed, call.stream)
        results: dict[Tensor, Any] = {}
        fetched = caller.fetched()
        for tensor in call.staging.graph.outputs:
            if tensor in caller.arrays:
                results[tensor] = outputs[tensor]
            elif tensor in fetched:
                results[tensor] = call.fetch(tensor)
            else:
                results[tensor] = call.lend(tensor, caller.stream_source)
                if "jax" in caller.libraries and _has_gaps(tensor):
                    results[tensor] = _without_gaps(tensor, results[tensor], device.ordinal)
    return results, call.staging.known


def _has_gaps(tensor: Tensor) -> bool:
    return not (tensor.ragged_offset or is_raw(tensor)) and span(tensor.dim, tensor.stride) != element_count(tensor)


def _without_gaps(tensor: Tensor, array: GpuArray, ordinal: int) -> object:
    """A packed copy, since JAX takes no other array."""
    source = Tensor(tensor.dim, tensor.stride, tensor.data_type, uid=1)
    target = replace(source, stride=packed(tensor.dim, axis_order(tensor.stride)), uid=2)
    with start(Graph([Node(copying(type_of(tensor)), {"IN_0": source}, {"OUT_0": target})]), ordinal) as runner:
        return call_once(runner, {source: array}, {}, None)[0][target]


def bind_call(runner: Runner, inputs: Given, outputs: Given, stream: object) -> Callable[[], None] | None:
    """The launch with every check done beforehand.

    It is None if each call must copy host arrays, size a buffer, or order the streams of two libraries.
    """
    caller, device, executable = _Caller(runner, inputs, outputs, stream), runner.device, runner.executable
    if not all(tensor in caller.arrays or tensor.is_pass_by_value for tensor in runner.identity.operands):
        return None
    if any(runner.identity.sized[scratch.like].is_virtual for scratch in runner.program.ragged):
        return None
    if stream is None and {"torch", "cupy"} <= caller.libraries.keys():
        return None
    with device:
        call = caller.prepare(caller.stream()[0])
        if call.staging.total and not is_capturing(call.stream):
            device.wait_for(call.stream)  # its memory will be used on whichever stream is current at each call
    scalars = HostScalars(runner.identity, inputs, call.arguments)

    def launch() -> None:
        chosen, must_wait = caller.stream()
        with device:
            if executable.launch(scalars.arguments(), chosen.handle):
                call.mark_captured()
            elif must_wait:
                device.wait_for(chosen.handle)

    return launch
