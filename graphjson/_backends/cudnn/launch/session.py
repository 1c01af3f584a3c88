"""A graph on one GPU: compiled or loaded, and ready to be called."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Self

from graphjson._backends.cudnn.compiler.identity import Identity, identify
from graphjson._backends.cudnn.compiler.program import Program
from graphjson._backends.cudnn.launch.arguments import Staging
from graphjson._backends.cudnn.launch.autotune import tune
from graphjson._backends.cudnn.launch.buffers import Call
from graphjson._backends.cudnn.launch.device import Device, is_capturing, open_device
from graphjson._backends.cudnn.launch.dlpack import View
from graphjson._backends.cudnn.launch.executable import Executable, unload_retired
from graphjson._backends.cudnn.launch.streams import Stream
from graphjson._backends.cudnn.storage.cache import Cache
from graphjson._backends.cudnn.storage.plan_file import PlanFile
from graphjson._backends.cudnn.storage.programs import obtain
from graphjson._ir import Graph, Tensor
from graphjson._runtime.rounding import Arrays
from graphjson._values.comparison import compare
from graphjson._values.random_inputs import random_inputs

_SECONDS_PER_ROUND = 0.02
_MOST_CALLS_PER_ROUND = 1000
_ROUNDS = 5
#: Launching a CUDA graph takes several microseconds, so calls shorter than this are timed many to a graph.
_SHORT_CALL_SECONDS, _CALLS_PER_GRAPH = 200e-6, 20


class Runner:
    """A context manager, which frees what the program holds on the GPU."""

    def __init__(self, identity: Identity, program: Program, device: Device) -> None:
        self.identity, self.program, self.device = identity, program, device
        self._is_retired = False
        with device:
            unload_retired(device)
            self.executable = Executable(program, device)

    def prepare(
        self, on_host: Arrays, borrowed: Mapping[Tensor, View], stream: Stream | None = None, poison: bool = False
    ) -> Call:
        """Checks a call's arrays and uploads those on the host. The default stream is the device's own."""
        stream = stream or Stream(self.device.stream, self.device)
        with self.device:
            read_back = None if is_capturing(stream.handle) else partial(self.device.download, stream=stream.handle)
            staging = Staging(self.identity, self.program, on_host, borrowed, self.device.ordinal, read_back)
            return Call(staging, self.device, stream, self.executable.done, poison)

    def run(self, inputs: Arrays, poison: bool = False) -> Arrays:
        """From host arrays to host arrays."""
        with self.device, self.prepare(inputs, {}, poison=poison) as call:
            return self.results(call)

    def results(self, call: Call) -> Arrays:
        with self.device:
            self.executable.launch(call.arguments, call.stream)
            return {tensor: call.fetch(tensor) for tensor in self.identity.graph.outputs}

    def seconds(self, call: Call) -> float:
        """The median time that the GPU takes for a call on the device's own stream."""
        with self.device:
            launch = partial(self.executable.launch, call.arguments, call.stream)
            if warm_up(self.device, launch) < _SHORT_CALL_SECONDS:
                with self.executable.repeated(call.arguments, _CALLS_PER_GRAPH) as launch_many:
                    if launch_many:
                        return steady_seconds(self.device, launch_many) / _CALLS_PER_GRAPH
            return steady_seconds(self.device, launch)

    def retire(self) -> None:
        """The part of closing that never waits, for a finalizer."""
        if not self._is_retired:
            self._is_retired, self.program = True, replace(self.program, steps=())
            self.executable.retire()

    def close(self) -> None:
        self.retire()
        unload_retired(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def warm_up(device: Device, launch: Callable[[], object]) -> float:
    """Launches a few times, so that code is loaded and recorded, and returns a rough time for a launch."""
    device.seconds_per_call(launch, 3)
    return device.seconds_per_call(launch, 3)


def steady_seconds(device: Device, launch: Callable[[], object]) -> float:
    estimate = max(warm_up(device, launch), _SECONDS_PER_ROUND / _MOST_CALLS_PER_ROUND)
    calls = max(1, round(_SECONDS_PER_ROUND / estimate))
    return median(device.seconds_per_call(launch, calls) for _ in range(_ROUNDS))


def start(
    graph: Graph,
    ordinal: int | None = None,
    may_split: bool = True,
    use_cache: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Runner:
    """Compiles a resolved graph for a GPU. Giving `progress`, which is told how that goes, has it tuned."""
    identity = identify(graph)

    def tuned(program: Program) -> Program:
        assert progress is not None
        inputs = random_inputs(graph, {}, agreeing=False)
        with Runner(identity, program, device) as first, first.prepare(inputs, {}) as call:
            return tune(program, device.target, _Judge(first, call, inputs), progress)

    with open_device(ordinal) as device:
        cache = Cache.of_user() if use_cache else None
        return Runner(identity, obtain(identity, device.target, cache, may_split, tuned if progress else None), device)


def load(graph: Graph, file: PlanFile) -> Runner:
    identity = identify(graph)
    with open_device() as device:
        return Runner(identity, file.load(identity, device.target), device)


class _Judge:
    """Runs candidates on the buffers of one call."""

    def __init__(self, first: Runner, call: Call, inputs: Arrays) -> None:
        self._first, self._call, self._inputs = first, call, inputs
        self._expected = first.results(call)

    def seconds(self, program: Program) -> float:
        with Runner(self._first.identity, program, self._first.device) as candidate:
            return candidate.seconds(self._call)

    def has_faulted(self) -> bool:
        return self._first.device.has_faulted()

    def agrees(self, program: Program) -> bool:
        self._call.poison_outputs()
        with Runner(self._first.identity, program, self._first.device) as candidate:
            got = candidate.results(self._call)
        return all(result.matches for result in compare(self._first.identity.graph, self._inputs, got, self._expected))
