"""PyTorch's CPU tensors, posing as CUDA ones on the simulated device.

PyTorch's own operations run at once, after the work queued on the current stream.
A capture does not record them.
"""

import contextlib

import pytest
import torch
from cuda.bindings import driver
from torch.overrides import TorchFunctionMode

from graphjson._backends.cudnn.launch.device import checked, open_device
from graphjson._backends.cudnn.launch.dlpack import _header
from graphjson._backends.interface import CPU, CUDA
from tests.simulated.gpu import GPU, Failure


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = GPU.new_stream() if handle is None else handle
        self.stream_id = 1 if handle is None else handle  # PyTorch's own ids are odd, and others are the handles

    def synchronize(self):
        GPU.run(GPU.stream(self.cuda_stream))


_current = [Stream(0)]


@contextlib.contextmanager
def _on_stream(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


class CUDAGraph:
    def replay(self):
        with open_device():
            checked(driver.cuGraphLaunch(self.instance, _current[-1].cuda_stream))


@contextlib.contextmanager
def _capturing(graph, stream=None):
    """As `torch.cuda.graph` does, it waits for the GPU and then captures a side stream in the global mode."""
    GPU.run_all()
    stream = stream or Stream()
    with _on_stream(stream):
        checked(driver.cuStreamBeginCapture(stream.cuda_stream, driver.CUstreamCaptureMode(0)))
        try:
            yield
        finally:
            captured = driver.cuStreamEndCapture(stream.cuda_stream)
    graph.instance = checked(driver.cuGraphInstantiate(checked(captured), 0))


def _export(tensor, stream=None):
    """As in PyTorch, the consumer's stream is made to wait for the current one."""
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient")
    current = GPU.stream(_current[-1].cuda_stream)
    if stream != -1 and GPU.stream(stream or 0) is not current:
        try:
            GPU.hold_back(stream or 0, GPU.mark(current))
        except Failure as failure:
            raise RuntimeError(f"CUDA error {failure.status}") from None
    capsule, storage = torch._C._to_dlpack(tensor), tensor.untyped_storage()
    _header(capsule).device_type = CUDA
    if not GPU.room(storage.data_ptr()):
        GPU.allocations[storage.data_ptr()] = storage.nbytes(), storage
    return capsule


def _to_the_device(tensor):
    copy = tensor.clone()
    _export(copy, -1)
    return copy


def _import(array):
    capsule = array.__dlpack__(stream=_current[-1].cuda_stream or 1, max_version=(1, 0))
    _header(capsule).device_type = CPU
    return torch._C._from_dlpack(capsule)


class OnTheSimulatedDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") not in ("__get__", "untyped_storage", "_to_dlpack"):
            _current[-1].synchronize()
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "device"})


@contextlib.contextmanager
def posing_as_cuda():
    """Ends with the test, since other tests need PyTorch's tensors to be on the CPU."""
    cuda = {
        "Stream": Stream,
        "ExternalStream": Stream,
        "stream": _on_stream,
        "CUDAGraph": CUDAGraph,
        "graph": _capturing,
        "current_stream": lambda device=None: _current[-1],
        "get_device_name": lambda device=None: "simulated H100",
        "is_initialized": lambda: True,
        "synchronize": GPU.run_all,
        "_sleep": lambda cycles: None,
    }
    tensor = {"__dlpack__": _export, "__dlpack_device__": lambda tensor: (CUDA, 0), "cuda": _to_the_device}
    with pytest.MonkeyPatch.context() as patch, OnTheSimulatedDevice():
        for owner, members in ((torch.cuda, cuda), (torch.Tensor, tensor), (torch, {"from_dlpack": _import})):
            for name, member in members.items():
                patch.setattr(owner, name, member)
        yield
