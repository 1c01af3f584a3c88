"""Records the calls of PyTorch's attention and convolutions."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from graphjson._arrays.host_arrays import as_numpy
from graphjson._builder.graph import Graph
from graphjson._capture.journal import Count
from graphjson._capture.recorder import MOST_GRAPHS, HostCall, Recorder
from graphjson._diagnostics import GraphError
from graphjson._importers.torch import values
from graphjson._importers.torch.calls import CUDNN, Call, Values, describe_run
from graphjson._importers.torch.graphs import ConvolutionForm
from graphjson._importers.torch.hooks import After, observing
from graphjson._importers.torch.origins import Origin
from graphjson._serde.provenance import set_provenance

#: The copies that may wait on the GPU for their calls to finish. Past either limit, the host waits for the oldest.
MOST_PENDING_BYTES, _MOST_PENDING_CALLS = 2**29, 1024


class _Seen(NamedTuple):
    """A call, without any of the program's tensors."""

    call: Call
    origin: Origin
    row: int
    number: int
    has_bias: bool

    def dump(self, tensors: Values) -> HostCall:
        graph = _graph(self.call, self.origin, has_bias=self.has_bias)
        arrays = {name: as_numpy(tensor) for name, tensor in tensors.items()}
        shaped = {name: a if graph[name].ragged_offset else a.reshape(graph[name].dim) for name, a in arrays.items()}
        return HostCall(graph, shaped, str(self.origin), self.number)


def _form(call: Call) -> Any:
    return call.form.for_cudnn() if isinstance(call.form, ConvolutionForm) else call.form


def _graph(call: Call, origin: Origin, *, has_bias: bool = False) -> Graph:
    graph: Graph = (_form(call)._replace(has_bias=True) if has_bias else _form(call)).graph()
    set_provenance(graph, record := describe_run(call) | {"origin": str(origin)})
    if "cudnn_version" in record:
        graph._envelope = replace(graph._envelope, cudnn_backend_version=record["cudnn_version"])
    return graph


class _Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.wants_values = recorder, recorder.wants_values
        #: The row of each form of call, and whether that has a graph. Several forms may have one graph.
        self._rows: dict[Hashable, tuple[int, bool]] = {}
        self._by_fingerprint: dict[Hashable, int] = {}
        self._paths: dict[str, Path] = {}
        self._pending: deque[tuple[_Seen, values.Snapshot, int]] = deque()
        self._pending_bytes = 0

    def calling(self, call: Call, origin: Origin) -> After:
        recorder = self._recorder
        with recorder.lock:
            row, has_graph = self._rows.get((call.form, call.backend)) or self._add(call, origin)
            number = recorder.journal.count(row, Count.STARTED)
            is_watched = self.wants_values and has_graph and call.has_values and not values.is_being_recorded(call)
            if is_watched:
                seen = _Seen(call._replace(inputs={}, outputs=dict), origin, row, number, call.adds_bias())
            if is_watched and recorder.tensors == "last":
                self._keep(seen, call.inputs)  # these survive a kernel that fails

        def after(outputs: Values) -> None:
            with recorder.lock:
                recorder.journal.count(row, Count.RETURNED)
                if is_watched and recorder.tensors == "last":
                    self._keep(seen, call.inputs | outputs)
                if is_watched and recorder.scans:
                    self._scan(seen, call, outputs)
                elif is_watched:
                    recorder.journal.count(row, Count.WATCHED)

        return after

    def missing(self, what: str, origin: Origin) -> None:
        with self._recorder.lock:
            self._recorder.journal.count(self._recorder.row_for_missed(what, str(origin)), Count.STARTED)

    def failing(self, error: Exception) -> None:
        with self._recorder.lock, contextlib.suppress(OSError):
            self._recorder.fault(f"a call of PyTorch's was not recorded: {error!r}")

    def _add(self, call: Call, origin: Origin) -> tuple[int, bool]:
        recorder = self._recorder
        if recorder.is_full or len(self._rows) >= 8 * MOST_GRAPHS:
            return recorder.row_past_the_limit(str(origin)), True  # the graph is made only for a call that is saved
        try:
            graph = _graph(call, origin)
            key = graph.fingerprint(), call.backend
            if key not in self._by_fingerprint:
                obstacle = None if call.backend == CUDNN else call.obstacle or _form(call).obstacle()
                about = call.backend, str(origin), obstacle
                if key[0] in self._paths:
                    self._by_fingerprint[key] = recorder.add_backend(self._paths[key[0]], *about)
                else:
                    self._by_fingerprint[key], self._paths[key[0]], _ = recorder.add_graph(graph, *about)
            found = self._by_fingerprint[key], True
        except Exception as error:  # it would fail again at every call, so this is remembered too
            reason = error.diagnostics[0].message if isinstance(error, GraphError) else repr(error)
            found = recorder.row_for_missed(f"the graph could not be saved ({reason})", str(origin)), False
        self._rows[call.form, call.backend] = found
        return found

    def _keep(self, seen: _Seen, tensors: Values) -> None:
        on_host = values.for_the_graph(seen.call.form, seen.call.backend, values.copied(tensors, "cpu"))
        self._recorder.keep_last(seen.row, seen.dump(on_host))

    def _scan(self, seen: _Seen, call: Call, outputs: Values) -> None:
        size = values.size_of(call.inputs) + values.size_of(outputs)
        is_late = call.device.type == "cuda" and size <= MOST_PENDING_BYTES
        room = MOST_PENDING_BYTES - size if is_late else -1
        self._settle(lambda: self._pending_bytes > room or len(self._pending) >= _MOST_PENDING_CALLS)
        snapshot = values.Snapshot(call, outputs, late=is_late)
        if is_late:
            self._pending.append((seen, snapshot, size))
            self._pending_bytes += size
        else:
            self._examine(seen, snapshot, size)

    def finish(self) -> None:
        """Waits for the device, and examines the calls that are left."""
        with self._recorder.lock, values.unnoticed():
            self._settle(lambda: True)

    def _settle(self, must_wait: Callable[[], bool]) -> None:
        """Examines the calls that the device has finished, in their order."""
        while self._pending and (must_wait() or self._pending[0][1].is_ready()):
            seen, snapshot, size = self._pending.popleft()
            self._pending_bytes -= size
            self._examine(seen, snapshot, size)

    def _examine(self, seen: _Seen, snapshot: values.Snapshot, size: int) -> None:
        recorder = self._recorder
        if not (output := snapshot.bad_output()):
            if recorder.check and recorder.is_due(seen.row, seen.origin, size, is_module=bool(seen.origin.module)):
                recorder.sample(seen.row, seen.dump(snapshot.on_host()))
        elif name := snapshot.bad_input():
            recorder.note_inherited(seen.row, name, str(seen.origin), seen.number)
        # Loss scaling overflows by design, and that must not use up the turn of a NaN.
        elif recorder.wants_nonfinite(key := (seen.row, snapshot.has_nan(output))):
            recorder.save_nonfinite(key, seen.row, seen.dump(snapshot.on_host()))
        recorder.journal.count(seen.row, Count.WATCHED)


def watching(recorder: Recorder) -> contextlib.AbstractContextManager[object]:
    watcher = _Watcher(recorder)
    recorder.endings.insert(0, watcher.finish)
    return observing(watcher)
