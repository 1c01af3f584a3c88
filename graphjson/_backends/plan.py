"""The public way to execute a graph, on either backend."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from graphjson import _interpreter as reference
from graphjson._backends.cudnn.frontend.libraries import InstallationError, missing_gpu
from graphjson._backends.cudnn.launch.arrays import unfit, warn
from graphjson._backends.cudnn.launch.dlpack import gpu_of
from graphjson._backends.host_outputs import check_target, deliver
from graphjson._diagnostics import GraphError
from graphjson._ir import Graph, Tensor
from graphjson._runtime.binding import bind, inputs_of, keys_of, match_keys, require_all
from graphjson._runtime.errors import RunError, refuse
from graphjson._runtime.rounding import Arrays
from graphjson._serde.document import FROM_PYGRAPH, is_pygraph
from graphjson._values.index_checks import check_values
from graphjson._verify import Checked, check, require_runnable

if TYPE_CHECKING:
    from graphjson._backends.cudnn.launch.session import Runner

Backend = Literal["auto", "cudnn", "reference"]
#: Arrays by a tensor's name, its uid, or the tensor itself.
Keyed = Mapping[Any, Any]


class Plan:
    """A graph that is ready to be called many times. `graphjson.compile` makes one.

    Closing it, or leaving its `with` block, frees what it holds on the GPU; so does losing the last reference to it.
    A plan whose call was captured into a CUDA graph keeps its memory until the process ends.
    """

    def __init__(self, checked: Checked, runner: "Runner | None", *, _no_gpu: str | None = None) -> None:
        self._checked, self._graph, self._runner = checked, checked.require(), runner
        self._keys, self._no_gpu = keys_of(self._graph), _no_gpu
        self._release = weakref.finalize(self, runner.retire if runner else lambda: None)
        self._release.atexit = False

    @property
    def backend(self) -> Literal["cudnn", "reference"]:
        return "cudnn" if self._runner else "reference"

    def __call__(self, inputs: Keyed, outputs: Keyed | None = None, *, stream: object = None) -> dict[str, Any]:
        """Run the graph. Returns every output, by its name where that is unique and otherwise by its decimal uid.

        GPU arrays are used where they lie, and results go into `outputs` as far as it has arrays for them. The other
        results are NumPy arrays, or GPU arrays for `from_dlpack` if an input is one. `stream` is a stream of PyTorch,
        CuPy or cuda-python, or a stream's handle; it defaults to the current stream of the arrays' library.
        """
        with self._placing_errors():
            given, targets = self._match(inputs, outputs or {})
            on_host = {tensor: array for tensor, array in targets.items() if gpu_of(array) is None}
            for tensor, array in on_host.items():
                check_target(tensor, array)
            if self._runner:
                from graphjson._backends.cudnn.launch.frameworks import call_once

                results, known = call_once(self._runner, given, targets, stream)
            else:
                results, known = self._run_on_reference(given, targets)
            deliver(self._graph, results, on_host, known)
        return {self._keys[tensor]: targets.get(tensor, result) for tensor, result in results.items()}

    def bind(self, inputs: Keyed, outputs: Keyed, *, stream: object = None) -> Callable[[], None]:
        """A function that runs the graph on whatever these arrays hold at the time, with the least work on the host.

        `outputs` must have every output. GPU arrays are checked once, now: offsets and lengths that are written into
        them later must stay within the buffers. With no `stream`, each call goes to the stream that is current then.
        """
        with self._placing_errors():
            given, targets = self._match(inputs, outputs)
            for tensor in self._graph.outputs:
                if tensor not in targets:
                    raise unfit(tensor, "has no array to be written into", "Give `bind` an array for each output.")
            launch = None
            if self._runner:
                from graphjson._backends.cudnn.launch.frameworks import bind_call

                launch = bind_call(self._runner, given, targets, stream)

        def bound() -> None:
            if launch and self._release.alive:
                launch()
            else:
                self(given, targets, stream=stream)

        return bound

    def close(self) -> None:
        self._release()
        if self._runner:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        """Which nodes run where, and why."""
        if self._runner is None:
            return "the NumPy reference"
        from graphjson._backends.cudnn.compiler.describe import describe

        return "\n".join(describe(self._runner.program, self._runner.identity))

    def _placing_errors(self) -> contextlib.AbstractContextManager[None]:
        if not self._release.alive:
            raise ValueError("the plan is closed")
        return placing_errors(self._checked)

    def _match(self, inputs: Keyed, outputs: Keyed) -> tuple[dict[Tensor, Any], dict[Tensor, Any]]:
        graph = self._graph
        given = {tensor: inputs[key] for key, tensor in match_keys(graph, inputs, inputs_of(graph)).items()}
        require_all(graph, given)
        return given, {
            tensor: outputs[key] for key, tensor in match_keys(graph, outputs, graph.outputs, "output").items()
        }

    def _run_on_reference(self, given: dict[Tensor, Any], targets: dict[Tensor, Any]) -> tuple[Arrays, Arrays]:
        """The results, and the inputs in host form."""
        for tensor, array in (given | targets).items():
            if gpu_of(array) is None:
                continue
            if self._no_gpu:
                help = "Mend that, or copy the array to the host to run on the reference."
                raise unfit(tensor, f"is on the GPU, but cuDNN cannot run here: {self._no_gpu}", help)
            raise unfit(tensor, "is on the GPU, but the backend is the reference", "Copy it to the host.")
        arrays = bind(self._graph, given)
        findings = check_values(self._graph, arrays)
        refuse(findings)
        warn(findings)
        return reference.execute(self._graph, arrays), arrays


def compile(
    graph: Graph,
    *,
    backend: Backend = "auto",
    device: int | None = None,
    split: bool = True,
    tune: bool = False,
    cache: bool = True,
) -> Plan:
    """Prepare a graph to be run. Later changes to the graph do not reach the plan.

    `backend="auto"` is cuDNN where there is a GPU, and otherwise the reference. The other arguments concern cuDNN:
    `device` is the GPU's number, by default the current one; `split=False` hands cuDNN the graph as written, known
    faults included; `tune` times cuDNN's engines and takes the fastest; `cache=False` leaves the plans on disk alone.

    Raises GraphError if the graph is invalid or the backend cannot run it, and RuntimeError if the GPU is missing.
    """
    if is_pygraph(graph):
        raise TypeError(f"expected a Graph, not a cudnn.pygraph. {FROM_PYGRAPH}")
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, as graphjson.load returns, not {type(graph).__name__}")
    checked = check(graph)
    resolved = require_runnable(checked)
    with placing_errors(checked):
        if why := why_reference(backend):
            refuse(reference.refusals(resolved))
            return Plan(checked, None, _no_gpu=why if backend == "auto" else None)
        from graphjson._backends.cudnn.launch.session import start

        return Plan(checked, start(resolved, device, split, cache, (lambda line: None) if tune else None))


def run(graph: Graph, inputs: Keyed, *, backend: Backend = "auto") -> dict[str, Any]:
    """Compile the graph and call it once, on the GPU that holds the inputs if one does. See `compile` and `Plan`."""
    device = next((ordinal for ordinal in map(gpu_of, inputs.values()) if ordinal is not None), None)
    with compile(graph, backend=backend, device=device) as plan:
        return plan(inputs)


def why_reference(backend: str) -> str | None:
    """Why the choice of backend comes out as the reference; None if it is cuDNN."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be auto, cudnn or reference, not {backend!r}")
    if backend == "reference":
        return "as asked"
    missing = missing_gpu()
    if missing and backend == "cudnn":
        raise InstallationError(f"cuDNN cannot run here: {missing}")
    return missing


@contextlib.contextmanager
def placing_errors(checked: Checked) -> Iterator[None]:
    """Points the findings of a RunError at their places in the document."""
    try:
        yield
    except RunError as error:
        raise GraphError(checked.place(error.findings)) from None
