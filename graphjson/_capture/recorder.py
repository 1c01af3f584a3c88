"""Saves the graphs that a program builds with `cudnn.pygraph`, and the tensors of their calls."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from graphjson._api import dumps
from graphjson._arrays.binding import inputs_of, keys_of
from graphjson._arrays.rounding import Array, Arrays
from graphjson._arrays.tensor_files import write_tensors
from graphjson._backends.cudnn.compiler.identity import Identity, identify
from graphjson._backends.cudnn.frontend import private
from graphjson._backends.cudnn.frontend.interception import Execution, intercepting
from graphjson._backends.cudnn.frontend.libraries import versions
from graphjson._backends.cudnn.frontend.pygraph import from_pygraph
from graphjson._builder.graph import Graph
from graphjson._inputs.non_finite import nonfinite_places
from graphjson._os.files import StrPath, write_atomically
from graphjson._serde.provenance import provenance, set_provenance
from graphjson._serde.writer import serialize
from graphjson._verify import check

Tensors = Literal["nonfinite", "last"] | None


@contextlib.contextmanager
def capture(folder: StrPath, *, tensors: Tensors = None) -> Iterator[list[Path]]:
    """Saves each distinct graph that Python code builds or executes with `cudnn.pygraph` inside the block.

    A graph is saved before cuDNN sees it, as NAME.json, and the plan that it runs with is added under `graphjson_log`.
    Results do not change, and whatever cannot be saved gives a RuntimeWarning. Graphs that are built in C++, as
    PyTorch's own are, are not seen: extract those from a log.

    Args:
        folder: The folder to write into. It is made if it is missing, and no file in it is replaced.
        tensors: Also saves the inputs and outputs of one call of each graph as NAME.safetensors, which `compare`,
            `reduce` and `repro` read. `"nonfinite"` takes the first call with NaN or +inf in an output, and `"last"`
            the last call. Either waits for the GPU at every call, except for calls that go into a CUDA graph.

    Returns:
        A context manager. It yields the list of the documents' paths, which grows as they are saved.

    Raises:
        RuntimeError: cudnn-frontend is missing.
        OSError: The folder cannot be made.
        ValueError: `tensors` is none of the above.
    """
    if tensors not in (None, "nonfinite", "last"):
        raise ValueError(f'tensors must be "nonfinite", "last" or None, not {tensors!r}')
    recorder = _Recorder(Path(folder).absolute(), tensors)
    with intercepting(recorder):
        recorder.folder.mkdir(parents=True, exist_ok=True)
        try:
            yield recorder.paths
        finally:
            recorder.finish()


@dataclass
class _Saved:
    """A document on disk, and the keys of its operands in canonical order."""

    path: Path
    graph: Graph
    keys: list[str]
    #: The tensors of the latest call, until they are written.
    pending: dict[str, Array] | None = None
    has_tensors: bool = False


class _Recorder:
    def __init__(self, folder: Path, tensors: Tensors) -> None:
        self.folder, self._tensors, self.paths = folder, tensors, list[Path]()
        self._saved: dict[str, _Saved] = {}
        #: Each pygraph that was seen, with its identity if it is valid.
        self._seen: WeakKeyDictionary[Any, Identity | None] = WeakKeyDictionary()
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def building(self, pygraph: Any) -> None:
        with self._guarded("a graph"):
            # A graph may still change until it has been validated.
            if not _is_reading.active and (pygraph not in self._seen or not private.is_validated(pygraph)):
                self._save(pygraph)

    def executing(self, execution: Execution) -> Callable[[], None] | None:
        self.building(execution.pygraph)
        if not (identity := self._seen.get(execution.pygraph)) or identity.fingerprint not in self._saved:
            return None
        saved, save_tensors = self._saved[identity.fingerprint], None
        self._note_plan(saved, execution, "built")  # this survives a launch that ends the process
        if self._tensors:
            with self._guarded("the tensors of a call"):
                save_tensors = self._watch(identity, execution)

        def after() -> None:
            self._note_plan(saved, execution, "ran")
            if save_tensors:
                save_tensors()

        return after

    def _note_plan(self, saved: _Saved, execution: Execution, outcome: str) -> None:
        """Records the latest plan or, once a call's tensors are on disk, leaves the plan of that call."""
        with self._guarded("the name of a plan"):
            known, engine = provenance(saved.graph), None if saved.has_tensors else execution.plan_name()
            if engine and (engine != known.get("engine") or (outcome == "ran" and known["outcome"] != outcome)):
                set_provenance(
                    saved.graph, {"cudnn_version": versions()["cuDNN"], "outcome": outcome, "engine": engine}
                )
                write_atomically(saved.path, dumps(saved.graph).encode())

    def finish(self) -> None:
        for saved in self._saved.values():
            with self._guarded("the tensors of a call"):
                self._write(saved)

    def _save(self, pygraph: Any) -> None:
        self._seen[pygraph] = None
        with _is_reading:
            graph = from_pygraph(pygraph)
        checked = check(graph)
        identity = self._seen[pygraph] = identify(checked.require()) if checked.is_valid else None
        key = identity.fingerprint if identity else repr(serialize(graph) | {"gid": None})
        if key in self._saved or not graph.nodes:
            return
        root = next((node for node in graph.nodes if node.op.is_contraction), graph.nodes[0])
        stem = f"{root.tag.lower()}-{key[:8] if identity else 'invalid'}"
        paths = (self.folder / f"{stem}{f'-{n}' * (n > 1)}.json" for n in count(1))
        data, path = dumps(graph).encode(), next(path for path in paths if _reserve(path))
        try:
            write_atomically(path, data)
        except BaseException:
            path.unlink()
            raise
        names = keys_of(identity.graph) if identity else {}
        self._saved[key] = _Saved(path, graph, [names[tensor] for tensor in identity.operands] if identity else [])
        self.paths.append(path)

    def _watch(self, identity: Identity, execution: Execution) -> Callable[[], None] | None:
        from graphjson._capture.variant_packs import PackReader

        graph, saved = identity.graph, self._saved[identity.fingerprint]
        if saved.has_tensors:
            return None
        if execution.overrides_shapes:
            raise ValueError("it overrides the shapes that the document has")
        if (reader := PackReader(graph, execution)).is_capturing():
            return None

        def keep(arrays: Arrays) -> None:
            # A graph with the same meaning may have other names and uids than the one that was saved.
            saved.pending = {
                key: arrays[t] for key, t in zip(saved.keys, identity.operands, strict=True) if t in arrays
            }

        if self._tensors == "last":
            keep(reader.read(inputs_of(graph)))  # these survive a launch that fails
        else:
            reader.read(reader.overwritten())

        def after() -> None:
            with self._guarded("the tensors of a call"):
                outputs = reader.read(graph.outputs)
                if self._tensors == "last":
                    keep(reader.arrays)
                elif not saved.has_tensors and "NaN or infinity" in nonfinite_places(graph, reader.arrays, outputs):
                    keep(reader.read(identity.operands))
                    self._write(saved)

        return after

    @staticmethod
    def _write(saved: _Saved) -> None:
        if (arrays := saved.pending) is not None:
            saved.pending, saved.has_tensors = None, True
            if os.path.lexists(path := saved.path.with_suffix(".safetensors")):
                raise FileExistsError(f"{path} has appeared since, and is not replaced")
            write_tensors(path, arrays)

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        """Keeps other threads out, and turns a failure into a warning, so that the program goes on as it would have."""
        with self._lock:
            try:
                yield
            except Exception as error:
                if (message := f"graphjson.capture did not save {what}: {error}") not in self._warned:
                    self._warned.add(message)
                    warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Reading(threading.local):
    """Marks the thread while it reads a pygraph, which validates a copy that no recorder should see."""

    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False


_is_reading = _Reading()


def _reserve(path: Path) -> bool:
    """Creates a file if its name is free. Several processes may be writing into one folder."""
    if os.path.lexists(path.with_suffix(".safetensors")):
        return False
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
