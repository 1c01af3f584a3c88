"""Launches a program on a GPU, and replays it as a CUDA graph when a call repeats."""

import contextlib
import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cuda.bindings import driver

from graphjson._backends.cudnn.compiler.program import CudnnStep, KernelStep, Program
from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.launch.allocators import allocator_of
from graphjson._backends.cudnn.launch.device import Device, Event, checked, is_capturing
from graphjson._backends.cudnn.launch.memory import Memory, reclaim, reclaim_from_any_stream
from graphjson._backends.cudnn.launch.operands import Arguments, Operands
from graphjson._backends.errors import CudaError

#: How many distinct calls of a program are remembered for replay.
REPLAY_CAPACITY = 32
#: Launching a CUDA graph takes several microseconds, so calls shorter than this are timed many to a graph.
_SHORT_CALL_SECONDS, _CALLS_PER_GRAPH = 200e-6, 20

#: An instance of a CUDA graph, and the host memory that it may read.
_Recording = tuple[Any, Operands]

#: Executables whose launches are in a caller's CUDA graph. Nothing says when that graph is destroyed, so they stay.
_captured: list["Executable"] = []
#: Closed executables whose code is still loaded.
_retired: list["Executable"] = []


class ReplayCache:
    """Records a call as a CUDA graph when its arguments come a second time, and evicts the least recently used.

    The first launch is never recorded: that would not pay for one call, and cuDNN loads its kernels then.
    """

    def __init__(self, record: Callable[[Arguments], _Recording | None], destroy: Callable[[_Recording], None]) -> None:
        self._record, self._destroy, self._can_record = record, destroy, True
        self._calls: dict[Arguments, _Recording | None] = {}

    def find(self, arguments: Arguments) -> _Recording | None:
        """Returns the recording to replay, or None if the call is to be launched step by step."""
        was_seen = arguments in self._calls
        recording = self._calls.pop(arguments, None)
        if was_seen and recording is None and self._can_record:
            recording = self._record(arguments)
            self._can_record = recording is not None
        self._calls[arguments] = recording
        self.shrink(REPLAY_CAPACITY)
        return recording

    def shrink(self, size: int) -> None:
        while len(self._calls) > size:
            if recording := self._calls.pop(next(iter(self._calls))):
                self._destroy(recording)


class Executable:
    """A program that is loaded onto a GPU. Call its methods, other than `retire`, inside `with device`."""

    def __init__(self, program: Program, device: Device) -> None:
        self._program, self.device = program, device
        #: Follows the latest launch. Launches share the workspace, so each waits for the one before.
        self.done = Event()
        self._workspace = Memory(device, program.workspace_size, purpose="its workspace takes")
        self._workspace.used_until(self.done)
        self._modules: dict[bytes, Any] = {}
        self._functions: dict[bytes, Any] = {}
        for step in program.steps:
            if isinstance(step, KernelStep) and step.cubin not in self._modules:
                module = self._modules[step.cubin] = checked(driver.cuModuleLoadData(step.cubin))
                self._functions[step.cubin] = checked(driver.cuModuleGetFunction(module, step.entry.encode()))
        self._replays = ReplayCache(self._record, _destroy)
        self._captured_calls: dict[Arguments, Operands] = {}
        #: How many launches were of a CUDA graph, and why the program could not be recorded as one, if it could not.
        self.replay_count = 0
        self.replay_failure: str | None = None

    def launch(self, arguments: Arguments, stream: int) -> bool:
        """Returns whether the work went into a CUDA graph that the caller is recording, and so has not been started."""
        if is_capturing(stream):
            if not self._captured_calls:
                _captured.append(self)
            # The caller's graph cannot hold the launch of another, so it gets the steps.
            self._enqueue(self._captured_calls.setdefault(arguments, self._operands(arguments)), stream)
            return True
        replay = self._replays.find(arguments)
        # The last launch's handle proves nothing: that stream may have been destroyed, and its handle given out again.
        self.done.hold_back(stream)
        try:
            if replay:
                checked(driver.cuGraphLaunch(replay[0], stream))
                self.replay_count += 1
            else:
                self._enqueue(self._operands(arguments), stream)
        finally:
            with contextlib.suppress(CudaError):  # it fails only after a launch failure, which has a better message
                self.done.record(stream)
        return False

    def seconds(self, arguments: Arguments) -> float:
        """Returns the median time that the GPU takes for a call on the device's own stream."""
        device, launch = self.device, partial(self.launch, arguments, self.device.stream)
        if device.warm_up(launch) >= _SHORT_CALL_SECONDS or not (many := self._record(arguments, _CALLS_PER_GRAPH)):
            return device.median_seconds(launch)
        try:
            seconds = device.median_seconds(lambda: checked(driver.cuGraphLaunch(many[0], device.stream)))
            return seconds / _CALLS_PER_GRAPH
        finally:
            _destroy(many)

    def retire(self) -> None:
        """Frees the workspace without waiting, which a finalizer may do. `unload_retired` does the rest."""
        if not self._captured_calls:
            self._workspace.free()
            _retired.append(self)

    def unload(self) -> None:
        with contextlib.suppress(CudaError):
            self.done.wait()
        self._replays.shrink(0)
        self._program = replace(self._program, steps=())
        while self._modules:
            driver.cuModuleUnload(self._modules.popitem()[1])

    def _operands(self, arguments: Arguments) -> Operands:
        return Operands(self._program, arguments, self._workspace.address)

    def _enqueue(self, operands: Operands, stream: int) -> None:
        self.device.send_cudnn_to(stream)
        try:
            for step in self._program.steps:
                if isinstance(step, CudnnStep):
                    self._execute(step, operands)
                else:
                    function, parameters = self._functions[step.cubin], operands.parameters(step)
                    shape = (*step.grid, *step.block)
                    checked(driver.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(parameters), 0))
        finally:
            self.device.send_cudnn_to(self.device.stream)

    def _execute(self, step: CudnnStep, operands: Operands) -> None:
        addresses = {uid: operands.address(place) for uid, place in step.operands.items()}
        try:
            private.launch_plan(step.plan.lowered, addresses, operands.scratch, self.device.handle)
        except Exception as error:
            raise CudaError(f"cuDNN failed to launch engine {step.plan.engine}: {error}") from error

    def _record(self, arguments: Arguments, count: int = 1) -> _Recording | None:
        """Returns the CUDA graph of `count` calls, or None if cuDNN cannot be recorded."""
        operands, stream = self._operands(arguments), self.device.stream
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        with contextlib.ExitStack() as cleanup:
            try:
                try:
                    for _ in range(count):
                        self._enqueue(operands, stream)
                finally:
                    status, graph = driver.cuStreamEndCapture(stream)
                    if not status:
                        cleanup.callback(driver.cuGraphDestroy, graph)
                return checked(driver.cuGraphInstantiate(checked((status, graph)), 0)), operands
            except CudaError as error:
                self.replay_failure = str(error)
                return None


def _destroy(recording: _Recording) -> None:
    # The driver lets a launch that is still running finish first.
    driver.cuGraphExecDestroy(recording[0])


def unload_retired(device: Device) -> None:
    """Unloads the code of closed programs, unless the caller is recording a CUDA graph.

    Unloading code waits for the whole GPU, so it is done only when a plan is compiled or closed.
    """
    with device, contextlib.suppress(CudaError):
        if device.sees_capture():
            return
        for executable in [executable for executable in _retired if executable.device is device]:
            _retired.remove(executable)
            executable.unload()
        reclaim(device)
        reclaim_from_any_stream(device)
        allocator_of(device).trim()
