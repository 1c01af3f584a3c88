"""The functions of CUDA's driver API that graphjson and its tests call, on the simulated device."""

import ctypes
import json
from ctypes import c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from graphjson._backends.cudnn.frontend import libraries
from tests.backends.cudnn.support import bytes_at, h100
from tests.simulated import gpu, hooks
from tests.simulated.gpu import GPU, Capture, Failure
from tests.simulated.hooks import replaces

_FIRST_CONTEXT = 0x100
_DEVICE_COUNT = 2
#: The compute capability, the multiprocessors and the width of the memory bus, by their attributes' numbers.
_ATTRIBUTES = {75: 9, 76: 0, 16: 132, 37: 5120}
_MEMORY_POOLS_SUPPORTED = 115
#: Time is not simulated. A long time between any two events keeps the timing loops short.
_MILLISECONDS = 60.0


def install():
    hooks.replace_driver()
    real = libraries._driver()
    libraries._driver = lambda: SimpleNamespace(
        cuInit=_init, cuDriverGetVersion=real.cuDriverGetVersion, cuEventElapsedTime=_time_between
    )
    libraries.missing_device.cache_clear()


def put(address, value, c_type=c_uint64):
    c_type.from_address(address).value = value


@replaces("cuInit", c_uint)
def _init(flags):
    assert flags == 0


@replaces("cuDeviceGet", c_void_p, c_int)
def _get_device(result, ordinal):
    put(result, ordinal, c_int)


@replaces("cuDeviceGetCount", c_void_p)
def _count_devices(result):
    put(result, _DEVICE_COUNT, c_int)


@replaces("cuDeviceGetAttribute", c_void_p, c_int, c_int)
def _get_attribute(result, attribute, device):
    put(result, GPU.has_memory_pools if attribute == _MEMORY_POOLS_SUPPORTED else _ATTRIBUTES[attribute], c_int)


@replaces("cuDeviceGetName", c_void_p, c_int, c_int)
def _get_name(result, size, device):
    name = json.loads(h100().provenance)["deviceName"].encode() + b"\0"
    ctypes.memmove(result, name, len(name))


@replaces("cuDevicePrimaryCtxRetain", c_void_p, c_int)
def _retain_context(result, device):
    put(result, _FIRST_CONTEXT + device)


@replaces("cuCtxPushCurrent_v2", c_void_p)
def _push_context(context):
    GPU.thread.contexts.append(context)


@replaces("cuCtxPopCurrent_v2", c_void_p)
def _pop_context(result):
    GPU.require_context()
    put(result, GPU.thread.contexts.pop())


@replaces("cuCtxSetCurrent", c_void_p)
def _set_context(context):
    GPU.thread.contexts[-1:] = [context]


@replaces("cuCtxGetDevice", c_void_p)
def _get_current_device(result):
    GPU.require_context()
    put(result, GPU.thread.contexts[-1] - _FIRST_CONTEXT, c_int)


@replaces("cuCtxSynchronize")
def _synchronize():
    GPU.run_all()


@replaces("cuMemGetInfo_v2", c_void_p, c_void_p)
def _memory_info(free, total):
    GPU.require_context()
    put(free, gpu.FREE_BYTES)
    put(total, gpu.TOTAL_BYTES)


@replaces("cuMemAlloc_v2", c_void_p, c_size_t)
def _allocate(result, size):
    GPU.require_context()
    GPU.potentially_unsafe()
    put(result, GPU.allocate(size))


@replaces("cuMemFree_v2", c_void_p)
def _free(address):
    """It may wait for the GPU, but need not."""
    GPU.require_context()
    GPU.potentially_unsafe()
    del GPU.allocations[address]


def _require_pools():
    GPU.require_context()
    GPU.potentially_unsafe()
    if not GPU.has_memory_pools:
        raise Failure(gpu.NOT_SUPPORTED)


@replaces("cuMemAllocAsync", c_void_p, c_size_t, c_void_p)
def _allocate_from_pool(result, size, stream):
    _require_pools()
    GPU.outside_capture(stream)
    put(result, GPU.allocate(size))


@replaces("cuMemFreeAsync", c_void_p, c_void_p)
def _free_to_pool(address, stream):
    _require_pools()
    GPU.run(GPU.outside_capture(stream))
    del GPU.allocations[address]


@replaces("cuMemcpyHtoDAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
def _upload(target, source, size, stream):
    GPU.outside_capture(stream)
    data = bytes_at(source, size).copy()
    GPU.enqueue(stream, lambda: np.copyto(GPU.bytes_at(target, size, "an upload"), data))


@replaces("cuMemcpyDtoHAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
def _download(target, source, size, stream):
    GPU.outside_capture(stream)
    GPU.enqueue(stream, lambda: np.copyto(bytes_at(target, size), GPU.bytes_at(source, size, "a download")))


@replaces("cuMemcpyDtoDAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
def _copy(target, source, size, stream):
    GPU.enqueue(stream, lambda: np.copyto(GPU.bytes_at(target, size, "a copy"), GPU.bytes_at(source, size, "a copy")))


@replaces("cuMemsetD8Async", c_void_p, c_ubyte, c_size_t, c_void_p)
def _fill(target, byte, size, stream):
    GPU.enqueue(stream, lambda: GPU.bytes_at(target, size, "a memset").fill(byte))


@replaces("cuStreamCreate", c_void_p, c_uint)
def _create_stream(result, flags):
    GPU.require_context()
    put(result, GPU.new_stream(is_blocking=not flags))


@replaces("cuStreamDestroy_v2", c_void_p)
def _destroy_stream(stream):
    GPU.destroyed.append(GPU.outside_capture(stream))
    GPU.spare_handles.append(stream)
    del GPU.streams[stream]


@replaces("cuStreamSynchronize", c_void_p)
def _wait_for_stream(stream):
    GPU.potentially_unsafe()
    GPU.run(GPU.outside_capture(stream))


@replaces("cuEventCreate", c_void_p, c_uint)
def _create_event(result, flags):
    GPU.require_context()
    GPU.events[event := next(GPU.handles)] = ()
    put(result, event)


@replaces("cuEventDestroy_v2", c_void_p)
def _destroy_event(event):
    del GPU.events[event]


@replaces("cuEventRecord", c_void_p, c_void_p)
def _record_event(event, stream):
    GPU.require_context()
    GPU.events[event] = [GPU.mark(GPU.stream(stream))]


@replaces("cuCtxRecordEvent", c_void_p, c_void_p)
def _record_context(context, event):
    """It spoils every capture, whatever the thread and the mode."""
    GPU.spoil(GPU.captures())
    GPU.events[event] = [GPU.mark(stream) for stream in GPU.all_streams() if stream.queue]


@replaces("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
def _hold_back_stream(stream, event, flags):
    for mark in GPU.events[event]:
        GPU.hold_back(stream, mark)


@replaces("cuEventSynchronize", c_void_p)
def _wait_for_event(event):
    GPU.potentially_unsafe()
    for mark in GPU.events[event]:
        GPU.run(mark.stream, until=mark)


@replaces("cuEventQuery", c_void_p)
def _query_event(event):
    GPU.potentially_unsafe()
    if not all(mark.has_passed for mark in GPU.events[event]):
        raise Failure(gpu.NOT_READY)


@replaces("cuEventElapsedTime_v2", c_void_p, c_void_p, c_void_p)
def _time_between(result, start, end):
    if not (GPU.events[start][0].has_passed and GPU.events[end][0].has_passed):
        raise Failure(gpu.NOT_READY)
    put(result, _MILLISECONDS, c_float)


@replaces("cuThreadExchangeStreamCaptureMode", c_void_p)
def _exchange_capture_mode(place):
    mode = c_int.from_address(place)
    mode.value, GPU.thread.capture_mode = GPU.thread.capture_mode, mode.value


@replaces("cuStreamIsCapturing", c_void_p, c_void_p)
def _is_capturing(stream, result):
    if GPU.implicit_captures(GPU.stream(stream)):
        raise Failure(gpu.CAPTURE_IMPLICIT)
    capture = GPU.stream(stream).capture
    put(result, 1 + capture.is_spoiled if capture else 0, c_int)


@replaces("cuStreamBeginCapture_v2", c_void_p, c_int)
def _begin_capture(stream, mode):
    GPU.outside_capture(stream).capture = Capture(mode)


@replaces("cuStreamEndCapture", c_void_p, c_void_p)
def _end_capture(handle, result):
    stream = GPU.stream(handle)
    capture, stream.capture = stream.capture, None
    if capture.is_spoiled:
        raise Failure(gpu.CAPTURE_INVALIDATED)
    _new_graph(result, capture.work)


@replaces("cuGraphInstantiateWithFlags", c_void_p, c_void_p, c_uint64)
def _instantiate(result, graph, flags):
    _new_graph(result, GPU.graphs[graph])


def _new_graph(result, work):
    GPU.graphs[graph := next(GPU.handles)] = work
    put(result, graph)


@replaces("cuGraphDestroy", c_void_p)
def _destroy_graph(graph):
    del GPU.graphs[graph]


@replaces("cuGraphExecDestroy", c_void_p)
def _destroy_instance(instance):
    del GPU.graphs[instance]


@replaces("cuGraphLaunch", c_void_p, c_void_p)
def _launch_graph(instance, stream):
    GPU.outside_capture(stream)
    for work in GPU.graphs[instance]:
        GPU.enqueue(stream, work)
