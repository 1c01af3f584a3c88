"""Records the graphs that a program builds with `cudnn.pygraph`, and their calls."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from graphjson._api import dumps
from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.rounding import Arrays
from graphjson._backends.cudnn.compiler.identity import Identity, identify
from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.interception import Execution, intercepting
from graphjson._backends.cudnn.frontend.libraries import not_fetching, versions
from graphjson._backends.cudnn.frontend.pygraph import from_pygraph
from graphjson._builder.graph import Graph
from graphjson._capture.journal import Count
from graphjson._capture.recorder import HostCall, Recorder
from graphjson._inputs.non_finite import Tracer, nonfinite_places
from graphjson._os.files import write_atomically
from graphjson._reference import with_derived
from graphjson._serde.provenance import provenance, set_provenance
from graphjson._serde.writer import serialize
from graphjson._verify import check_graph

_ORIGIN = "cudnn.pygraph"
#: Reading a pygraph validates a copy, which no recorder should see.
_is_reading = ContextVar("is_reading", default=False)


@dataclass
class _Saved:
    """A document on disk, and the keys of its operands in canonical order."""

    row: int
    path: Path
    graph: Graph
    keys: list[str]
    #: Only the process that wrote the document adds the plan to it, until a call's tensors are on disk.
    takes_plan: bool


class _Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._saved: dict[str, _Saved] = {}
        #: Each pygraph that was seen, with its document if it has one, and its identity if it is valid.
        self._seen: WeakKeyDictionary[Any, tuple[_Saved | None, Identity | None]] = WeakKeyDictionary()

    def building(self, pygraph: Any) -> None:
        with self._guarded("a graph"):
            # A graph may still change until it has been validated.
            if not _is_reading.get() and (pygraph not in self._seen or not private.is_validated(pygraph)):
                self._seen[pygraph] = None, None
                self._seen[pygraph] = self._save(pygraph)

    def executing(self, execution: Execution) -> Callable[[], None] | None:
        self.building(execution.pygraph)
        saved, identity = self._seen.get(execution.pygraph, (None, None))
        recorder, examine = self._recorder, None
        with self._guarded("the tensors of a call"):
            row = saved.row if saved else recorder.row_for_missed("a cudnn.pygraph that was not saved", _ORIGIN)
            number = recorder.journal.count(row, Count.STARTED)
            if saved and identity:
                self._note_plan(saved, execution, "built")  # this survives a launch that ends the process
                if recorder.wants_values:
                    examine = self._watch(saved, identity, execution, number)

        def after() -> None:
            with self._guarded("the tensors of a call"):
                if saved:
                    recorder.journal.count(saved.row, Count.RETURNED)
                    self._note_plan(saved, execution, "ran")
                if saved and examine:
                    examine()
                    recorder.journal.count(saved.row, Count.WATCHED)

        return after

    def _note_plan(self, saved: _Saved, execution: Execution, outcome: str) -> None:
        with self._guarded("the name of a plan"):
            known, engine = provenance(saved.graph), execution.plan_name() if saved.takes_plan else None
            if engine and (engine != known.get("engine") or (outcome == "ran" and known["outcome"] != outcome)):
                record = {"cudnn_version": versions()["cuDNN"], "outcome": outcome, "engine": engine}
                set_provenance(saved.graph, record)
                write_atomically(saved.path, dumps(saved.graph).encode())

    def _save(self, pygraph: Any) -> tuple[_Saved | None, Identity | None]:
        with warnings.catch_warnings(record=True, action="always") as losses:
            graph = copy_context().run(_read, pygraph)
        for loss in losses:
            self._recorder.fault(str(loss.message))
        checked = check_graph(graph)
        identity = identify(checked.require()) if checked.is_valid else None
        key = identity.fingerprint if identity else repr(serialize(graph) | {"gid": None})
        if key not in self._saved and graph.nodes:
            if self._recorder.is_full:
                self._recorder.row_past_the_limit(_ORIGIN)
                return None, None
            row, path, is_new = self._recorder.add_graph(graph, "cuDNN", _ORIGIN, None)
            names = keys_of(identity.graph) if identity else {}
            keys = [names[tensor] for tensor in identity.operands] if identity else []
            self._saved[key] = _Saved(row, path, graph, keys, takes_plan=is_new)
        return self._saved.get(key), identity

    def _watch(self, saved: _Saved, identity: Identity, execution: Execution, number: int) -> Callable[[], None] | None:
        from graphjson._capture.variant_packs import PackReader

        graph, recorder = identity.graph, self._recorder
        if execution.overrides_shapes:
            raise ValueError("it overrides the shapes that the document has")
        if (reader := PackReader(graph, execution)).is_capturing():
            return None

        def dump(arrays: Arrays) -> HostCall:
            # A graph with the same meaning may have other names and uids than the one that was saved.
            named = {key: arrays[t] for key, t in zip(saved.keys, identity.operands, strict=True) if t in arrays}
            return HostCall(saved.graph, named, _ORIGIN, number, saved.path)

        if recorder.tensors == "last":
            recorder.keep_last(saved.row, dump(reader.read(inputs_of(graph))))  # these survive a launch that fails
        else:
            reader.read(reader.overwritten())

        def examine() -> None:
            outputs = reader.read(graph.outputs)
            if recorder.tensors == "last":
                recorder.keep_last(saved.row, dump(reader.arrays))
            if recorder.scans and "NaN or infinity" in nonfinite_places(graph, reader.arrays, outputs):
                arrays = reader.read(identity.operands)
                known, tracer = with_derived(graph, arrays), Tracer(graph)
                bad = next((keys_of(graph)[t] for t in inputs_of(graph) if tracer.kinds(t, known)), None)
                if bad:
                    recorder.note_inherited(saved.row, bad, _ORIGIN, number)
                if recorder.wants_nonfinite(key := (saved.row, bool(bad))):
                    saved.takes_plan = False
                    recorder.save_nonfinite(key, saved.row, dump(arrays), "passed on" if bad else "nonfinite")
            elif recorder.check and recorder.is_due(saved.row, None, 0, is_module=False):
                recorder.sample(saved.row, dump(reader.read(identity.operands)))

        return examine

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """Keeps other threads out, and only notes a failure, so that the program goes on as it would have."""
        with self._recorder.lock, not_fetching():
            try:
                yield
            except Exception as error:
                with contextlib.suppress(OSError):
                    self._recorder.fault(f"graphjson.capture did not save {what}: {error}")


def _read(pygraph: Any) -> Graph:
    _is_reading.set(True)
    return from_pygraph(pygraph)


def watching(recorder: Recorder) -> contextlib.AbstractContextManager[object]:
    return intercepting(_Watcher(recorder))
