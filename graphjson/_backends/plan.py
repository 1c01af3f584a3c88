"""The public way to execute a graph, on either backend."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self, get_args, overload

from graphjson._arrays.binding import inputs_of, keys_of, match_keys, names_any, require_all
from graphjson._arrays.errors import RunError
from graphjson._arrays.rounding import Array
from graphjson._backends.host_outputs import host_output, write_host_outputs
from graphjson._backends.interface import CallerArrays, Options, Provider, Session, array_error, gpu_of, warn
from graphjson._backends.reference import ReferenceProvider
from graphjson._diagnostics import GraphError
from graphjson._diagnostics.rules.shapes import WIDENED_WEIGHTS
from graphjson._ir import Graph, Tensor
from graphjson._serde.document import FROM_PYGRAPH, is_pygraph
from graphjson._verify import Checked, check_graph, require_runnable

Backend = Literal["auto", "cudnn", "reference"]
#: Values by a tensor's name, its uid, or the tensor itself. A narrower key type would reject a dict that mixes them.
Keyed = Mapping[Any, object]
KeyedOnHost = Mapping[Any, Array | float]


class Plan:
    """A graph that is ready to be called many times. `graphjson.compile` makes one.

    Closing it, or leaving its `with` block, frees what it holds on the GPU; so does losing the last reference to it.
    A plan whose call was captured into a CUDA graph keeps its memory until the process ends.
    """

    __module__ = "graphjson"

    def __init__(self, checked: Checked, session: Session) -> None:
        self._checked, self._graph, self._session = checked, checked.require(), session
        self._keys = keys_of(self._graph)
        self._release = weakref.finalize(self, session.release)
        self._release.atexit = False

    @property
    def backend(self) -> Literal["cudnn", "reference"]:
        return self._session.backend

    @overload
    def __call__(self, inputs: KeyedOnHost, *, stream: object = None) -> dict[str, Array]: ...
    @overload
    def __call__(self, inputs: Keyed, outputs: Keyed | None = None, *, stream: object = None) -> dict[str, Any]: ...
    def __call__(self, inputs: Keyed, outputs: Keyed | None = None, *, stream: object = None) -> dict[str, Any]:
        """Runs the graph.

        Args:
            inputs: A value for every input, by name, uid or tensor. GPU arrays are used in place, through DLPack.
                It may be a variant pack of cudnn-frontend's, whose outputs are written only if it is `outputs` too.
            outputs: Arrays to write some or all of the results into.
            stream: A stream of PyTorch, CuPy or cuda-python, or its handle; by default, the arrays' current stream.

        Returns:
            Every output, by its name where that is unique and otherwise by its decimal uid. One that is not in
            `outputs` is a NumPy array, or a `GpuArray` if an input is on the GPU.

        Raises:
            GraphError: A key or an array does not fit the graph. Nothing was launched.
            RuntimeError: CUDA or cuDNN failed.
            ValueError: The plan is closed.
        """
        with self._matched(inputs, outputs or {}) as (given, targets):
            on_host = {tensor: host_output(tensor, array) for tensor, array in targets.items() if gpu_of(array) is None}
            results, index_inputs = self._session.call(given, targets, stream)
            write_host_outputs(self._graph, results, on_host, index_inputs)
        return {self._keys[tensor]: targets.get(tensor, result) for tensor, result in results.items()}

    def bind(self, inputs: Keyed, outputs: Keyed, *, stream: object = None) -> Callable[[], None]:
        """Ties the plan to arrays, so that repeated calls take the least work on the host.

        GPU arrays are checked once, now. Offsets and lengths that you write later must stay within the buffers.

        Args:
            inputs: A value for every input, as for a call.
            outputs: An array for every output.
            stream: As for a call. By default, each call goes to the stream that is current then.

        Returns:
            A function that runs the graph on whatever the arrays hold at the time.

        Raises:
            GraphError: An output has no array, or a key or an array does not fit the graph.
            ValueError: The plan is closed.
        """
        with self._matched(inputs, outputs) as (given, targets):
            if missing := next((tensor for tensor in self._graph.outputs if tensor not in targets), None):
                raise array_error(missing, "has no array to be written into", "Give `bind` an array for each output.")
            launch = self._session.bind(given, targets, stream)

        def bound() -> None:
            if launch and self._release.alive:
                launch()
            else:
                self(given, targets, stream=stream)

        return bound

    def close(self) -> None:
        """Waits for the last call, and frees what the plan holds on the GPU. Closing it again is harmless."""
        self._release()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        """Says which nodes run where, and why."""
        return str(self._session)

    @contextlib.contextmanager
    def _matched(self, inputs: Keyed, outputs: Keyed) -> Iterator[tuple[CallerArrays, CallerArrays]]:
        """Yields the inputs and outputs by tensor, and locates the block's errors in the document."""
        if not self._release.alive:
            raise ValueError("the plan is closed")
        graph = self._graph
        sources, results = inputs_of(graph), graph.outputs
        inputs = _from_variant_pack(self._checked.rekeyed(inputs), results, sources)
        outputs = _from_variant_pack(self._checked.rekeyed(outputs), sources, results)
        with locating_errors(self._checked):
            given = {t: inputs[key] for key, t in match_keys(graph, inputs, sources).items()}
            require_all(graph, given)
            yield given, {t: outputs[key] for key, t in match_keys(graph, outputs, results, "output").items()}


def _from_variant_pack(arrays: Keyed, others: list[Tensor], own: list[Tensor]) -> Keyed:
    """Keys cudnn-frontend's tensors by uid. Of a variant pack, which holds both sides, only this side is returned."""
    keyed = {key.get_uid() if hasattr(key, "get_uid") else key: a for key, a in arrays.items() if key is not None}
    # An ordinary call has too few keys, and so does not pay for the search.
    is_long_enough = 0 < len(others) <= len(keyed) - len(own)
    foreign = (names_any(key, others) and not names_any(key, own) for key in keyed)
    is_whole_pack = is_long_enough and sum(foreign) >= len(others)
    if is_whole_pack or any(hasattr(key, "get_uid") for key in arrays):
        return {key: array for key, array in keyed.items() if names_any(key, own)}
    return keyed


def compile(
    graph: Graph,
    *,
    backend: Backend = "auto",
    device: int | None = None,
    split: bool = True,
    tune: bool = False,
    cache: bool = True,
) -> Plan:
    """Prepares a graph to be run.

    Args:
        graph: The graph. Later changes to it do not reach the plan.
        backend: `"auto"` is cuDNN where there is a GPU, and otherwise the reference, which ignores the rest.
        device: The GPU's number; by default, the current GPU.
        split: False gives cuDNN the graph as it is written, known bugs included.
        tune: Whether to time cuDNN's engines and take the fastest.
        cache: False neither reads nor writes the plan cache on disk.

    Returns:
        A plan to call with the inputs.

    Raises:
        GraphError: The graph is invalid, or the backend cannot run it.
        RuntimeError: cuDNN was asked for, but it or the GPU is missing.
    """
    checked = checked_graph(graph)
    with locating_errors(checked):
        plan = Plan(checked, select_provider(backend).start(checked.require(), Options(device, split, tune, cache)))
    if plan.backend == "cudnn":
        warn(finding for finding in checked.findings if finding.rule is WIDENED_WEIGHTS)
    return plan


def checked_graph(graph: Graph) -> Checked:
    """Verifies a caller's graph, and raises unless it can be run."""
    if is_pygraph(graph):
        raise TypeError(f"expected a Graph, not a cudnn.pygraph. {FROM_PYGRAPH}")
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, as graphjson.load returns, not {type(graph).__name__}")
    checked = check_graph(graph)
    require_runnable(checked)
    return checked


@overload
def run(graph: Graph, inputs: KeyedOnHost, *, backend: Backend = "auto") -> dict[str, Array]: ...
@overload
def run(graph: Graph, inputs: Keyed, *, backend: Backend = "auto") -> dict[str, Any]: ...
def run(graph: Graph, inputs: Keyed, *, backend: Backend = "auto") -> dict[str, Any]:
    """Compiles a graph and calls it once, on the GPU that holds the inputs if one does.

    Args:
        graph: The graph to run.
        inputs: A value for every input, by name, uid or tensor.
        backend: As for `compile`.

    Returns:
        Every output, as a call of a `Plan` returns them.

    Raises:
        GraphError: The graph is invalid, the backend cannot run it, or an input does not fit.
        RuntimeError: cuDNN or the GPU is missing, or failed.
    """
    device = next((ordinal for ordinal in map(gpu_of, inputs.values()) if ordinal is not None), None)
    with compile(graph, backend=backend, device=device) as plan:
        return plan(inputs, {})


def select_provider(backend: str) -> Provider:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be auto, cudnn or reference, not {backend!r}")
    if backend == "reference":
        return ReferenceProvider()
    from graphjson._backends.cudnn.frontend.libraries import missing_gpu
    from graphjson._backends.cudnn.provider import CudnnProvider

    return ReferenceProvider(missing) if backend == "auto" and (missing := missing_gpu()) else CudnnProvider()


@contextlib.contextmanager
def locating_errors(checked: Checked) -> Iterator[None]:
    """Points the findings of a RunError at their places in the document."""
    try:
        yield
    except RunError as error:
        raise GraphError(checked.place(error.findings)) from None
