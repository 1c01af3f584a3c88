"""The interface that both backends implement, and the helpers that both need.

A `Provider` is a backend that is available on this machine. It prepares a graph as a `Session`, which executes it.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Arrays
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import backends
from graphjson._ir import Graph, Tensor, label
from graphjson._reference.executor import Watcher

if TYPE_CHECKING:
    from graphjson._backends.cudnn.storage.plan_file import PlanFile

#: DLPack's device types.
CPU, CUDA, CUDA_MANAGED = 1, 2, 13
#: A caller's arrays as they were given: unchecked, of any library, on the host or on a GPU.
CallerArrays = Mapping[Tensor, Any]


class Options(NamedTuple):
    """The arguments of `graphjson.compile`, and a few for the command line."""

    device: int | None = None
    split: bool = True
    tune: bool = False
    cache: bool = True
    #: Plans to load instead of compiling.
    plan_file: "PlanFile | None" = None
    #: Receives a line for each engine that tuning tries, and in a trial the steps of the plan.
    log: Callable[[str], None] = lambda line: None
    #: The reference calls it after each node. It ignores all the other options, and cuDNN ignores this one.
    watch: Watcher | None = None
    #: The name of the engine that must build the graph as it is written.
    engine: str | None = None


class Session(ABC):
    """A graph that is ready to execute. As a context manager, it closes itself."""

    backend: Literal["cudnn", "reference"]

    @abstractmethod
    def report(self) -> list[str]:
        """Returns a line that names the backend, and then the steps of the plan, if it has steps."""

    def departures(self) -> list[str]:
        """Returns a phrase for each way in which the run differs from cuDNN on the graph as it is written."""
        return []

    def known_bugs(self) -> list[str]:
        """Returns the known bugs that the plans meet, on this GPU and with their engines."""
        return []

    @abstractmethod
    def run(self, inputs: Arrays, poison: bool = False) -> Arrays:
        """Returns the outputs for checked host inputs. With `poison`, memory that no input fills starts as NaN."""

    @abstractmethod
    def call(self, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> tuple[CallerArrays, Arrays]:
        """Checks a caller's arrays and runs on them. Returns the results, and the index inputs as host arrays.

        Outputs on the GPU are written in place. Filling those on the host from the results is left to the caller.
        """

    def bind(self, inputs: CallerArrays, outputs: CallerArrays, stream: object) -> Callable[[], None] | None:
        """Returns a function that runs on these arrays with no more checks, or None if each run needs `call`."""
        return None

    def release(self) -> None:  # noqa: B027
        """Frees what can be freed without waiting. A finalizer may call it, on any thread."""

    def close(self) -> None:
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Provider(ABC):
    def require_support(self, graph: Graph) -> None:  # noqa: B027
        """Raises RunError for what the backend can reject without compiling."""

    @abstractmethod
    def start(self, graph: Graph, options: Options) -> Session:
        """Prepares a resolved graph. Raises RunError if the backend cannot run it."""


def gpu_of(array: object) -> int | None:
    """Returns the number of the GPU that holds an array, or None for anything on the host."""
    locate = getattr(array, "__dlpack_device__", None)
    device_type, ordinal = locate() if locate else (CPU, 0)
    return int(ordinal) if device_type in (CUDA, CUDA_MANAGED) else None


def array_error(tensor: Tensor, problem: str, help: str | None = None) -> RunError:
    return RunError([backends.UNFIT_ARRAY.at(tensor, (), f"{label(tensor)} {problem}", help)])


def warn(findings: Iterable[Finding]) -> None:
    for finding in findings:
        warnings.warn(str(finding.diagnostic()), RuntimeWarning, stacklevel=2)
