"""Calls a program on whatever mix of host arrays and GPU arrays a caller has."""

from collections.abc import Callable, Mapping
from typing import Any

from graphjson._runtime.binding import bind
from graphjson._runtime.cudnn.arrays import unfit, warn
from graphjson._runtime.cudnn.calls import Call
from graphjson._runtime.cudnn.dlpack import View, borrow, current_stream, gpu_of, stream_handle
from graphjson._runtime.cudnn.runner import Runner
from graphjson._runtime.cudnn.staging import HostScalars
from graphjson._tensor import Tensor

Given = Mapping[Tensor, Any]


def _on_gpu(*given: Given) -> dict[Tensor, Any]:
    return {tensor: array for arrays in given for tensor, array in arrays.items() if gpu_of(array) is not None}


def _borrow(tensor: Tensor, array: Any, stream: int) -> View:
    try:
        return borrow(array, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise unfit(tensor, f"is an array that its library does not lend: {error}") from None


def _prepare(runner: Runner, inputs: Given, outputs: Given, stream: object) -> tuple[Call, bool]:
    """The call, and whether to wait for it: a library that names no stream would not know when its arrays are free."""
    on_gpu = _on_gpu(inputs, outputs)
    streams = [current_stream(array) for array in on_gpu.values()] if stream is None else [stream_handle(stream)]
    chosen = next((handle for handle in streams if handle is not None), runner.device.stream)
    on_host = bind(runner.identity.graph, {tensor: array for tensor, array in inputs.items() if tensor not in on_gpu})
    with runner.device:  # PyTorch lends only the arrays of the current device
        borrowed = {tensor: _borrow(tensor, array, chosen) for tensor, array in on_gpu.items()}
        call = runner.prepare(on_host, borrowed, chosen)
    warn(call.staging.warnings)
    return call, set(streams) != {chosen}


def call_once(runner: Runner, inputs: Given, outputs: Given, stream: object) -> dict[Tensor, Any]:
    """Outputs that are not given lie on the GPU if any input does. Those given on the host are only fetched."""
    call, must_wait = _prepare(runner, inputs, outputs, stream)
    stays_on_gpu = any(tensor in call.staging.borrowed for tensor in inputs)
    results = {}
    with runner.device:
        runner.launch(call.arguments, call.stream)
        if must_wait:
            runner.device.wait_for(call.stream)
        for tensor in call.staging.graph.outputs:
            if tensor in call.staging.borrowed:
                results[tensor] = outputs[tensor]
            else:
                results[tensor] = call.lend(tensor) if stays_on_gpu and tensor not in outputs else call.fetch(tensor)
    return results


def bind_call(runner: Runner, inputs: Given, outputs: Given, stream: object) -> Callable[[], None] | None:
    """The launch with every check done beforehand; None if each call must copy host arrays, or size a buffer."""
    on_gpu = _on_gpu(inputs, outputs)
    if not all(tensor in on_gpu or tensor.is_pass_by_value for tensor in runner.identity.operands):
        return None
    if any(runner.identity.sized[scratch.like].is_virtual for scratch in runner.program.ragged):
        return None
    call, must_wait = _prepare(runner, inputs, outputs, stream)
    scalars = HostScalars(runner.identity, inputs, call.arguments)

    def launch() -> None:
        runner.launch(scalars.arguments(), call.stream)
        if must_wait:
            with runner.device:
                runner.device.wait_for(call.stream)

    return launch
