"""Launches a program on a GPU, and replays it as a CUDA graph when a call repeats."""

import ctypes
from dataclasses import replace
from typing import Any

from cuda.bindings import driver

from graphjson._runtime.cudnn.device import Device, Memory, checked
from graphjson._runtime.cudnn.libraries import CudaError
from graphjson._runtime.cudnn.operands import Arguments, Operands
from graphjson._runtime.cudnn.program import CudnnStep, KernelStep, Program
from graphjson._runtime.cudnn.replays import Replays


class Executable:
    """A program, loaded. The methods expect to be inside the device."""

    def __init__(self, program: Program, device: Device, workspace: Memory) -> None:
        self._program, self._device, self._workspace = program, device, workspace
        self._modules: dict[bytes, Any] = {}
        self._functions: dict[bytes, Any] = {}
        for step in program.steps:
            if isinstance(step, KernelStep) and step.cubin not in self._modules:
                module = self._modules[step.cubin] = checked(driver.cuModuleLoadData(step.cubin))
                self._functions[step.cubin] = checked(driver.cuModuleGetFunction(module, step.entry.encode()))
        self._replays: Replays[tuple[Any, Operands]] = Replays(self._record, _destroy)
        self._last_stream: int | None = None

    def launch(self, arguments: Arguments, stream: int) -> None:
        if checked(driver.cuStreamIsCapturing(stream)):
            # The caller is recording a CUDA graph of their own, which cannot hold the launch of another.
            self._enqueue(self._operands(arguments), stream)
            return
        if stream != self._last_stream:
            if self._last_stream is not None:
                # Launches share the workspace. The last stream may be gone by now, so wait for them all.
                self._device.wait_for_all()
            self._last_stream = stream
        if replay := self._replays.find(arguments):
            checked(driver.cuGraphLaunch(replay[0], stream))
        else:
            self._enqueue(self._operands(arguments), stream)

    def close(self) -> None:
        self._workspace.free()
        self._replays.clear()
        self._program = replace(self._program, steps=())
        while self._modules:
            driver.cuModuleUnload(self._modules.popitem()[1])

    def _operands(self, arguments: Arguments) -> Operands:
        return Operands(self._program, arguments, self._workspace.address)

    def _enqueue(self, operands: Operands, stream: int) -> None:
        self._device.send_cudnn_to(stream)
        try:
            for step in self._program.steps:
                if isinstance(step, CudnnStep):
                    self._execute(step, operands)
                else:
                    function, parameters = self._functions[step.cubin], operands.parameters(step)
                    shape = (*step.grid, *step.block)
                    checked(driver.cuLaunchKernel(function, *shape, 0, stream, ctypes.addressof(parameters), 0))
        finally:
            self._device.send_cudnn_to(self._device.stream)

    def _execute(self, step: CudnnStep, operands: Operands) -> None:
        addresses = {uid: operands.address(place) for uid, place in step.operands.items()}
        try:
            step.plan.lowered._execute(addresses, operands.scratch, self._device.handle)
        except Exception as error:
            raise CudaError(f"cuDNN failed to launch engine {step.plan.engine}: {error}") from error

    def _record(self, arguments: Arguments) -> tuple[Any, Operands] | None:
        """The CUDA graph of a call, with the host memory that it may read; None if cuDNN cannot be recorded."""
        operands, stream = self._operands(arguments), self._device.stream
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            self._enqueue(operands, stream)
            is_whole = True
        except CudaError:
            is_whole = False
        finally:
            failure, graph = driver.cuStreamEndCapture(stream)
        if failure:
            return None
        failure, instance = driver.cuGraphInstantiate(graph, 0) if is_whole else (True, None)
        driver.cuGraphDestroy(graph)
        return None if failure else (instance, operands)


def _destroy(replay: tuple[Any, Operands]) -> None:
    # The driver lets a launch that is still running finish first.
    driver.cuGraphExecDestroy(replay[0])
