"""Keeps what one process sees of its graphs and their calls, within fixed limits."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

from graphjson._api import dumps
from graphjson._arrays.rounding import Array
from graphjson._arrays.tensor_files import encode_tensors
from graphjson._builder.graph import Graph
from graphjson._capture.folder import save_document, save_tensors
from graphjson._capture.journal import Journal, Settings

#: The limits of one process. docs/guides/get-graphs.md states them.
MOST_GRAPHS, MOST_SAVED_CALLS, MOST_FAULTS, MOST_PLACES = 1000, 8, 16, 2**16
MOST_KEPT_BYTES = 4 * 2**30
#: All processes share this limit, for the calls that wait to be judged.
MOST_WAITING_BYTES = 4 * 2**30
#: Each call of a place that is judged comes this many times later than the one before.
_RARER = 4
#: Layers that are no modules share one place, so this many of its first calls are judged.
_FIRST_WITHOUT_MODULE = 8
_SECONDS_BETWEEN_LOOKS = 0.2


class HostCall(NamedTuple):
    """One call: its graph, its tensors on the host, and where it came from."""

    graph: Graph
    arrays: Mapping[str, Array]
    origin: str
    #: Which call of its graph this was, in its process.
    number: int
    #: The graph's file, if that is known.
    document: Path | None = None


class Recorder:
    """Its callers hold `lock`."""

    def __init__(self, settings: Settings, on_saved: Callable[[Path], None]) -> None:
        self.tensors, self.check, self.wants_values = settings.tensors, settings.check, settings.wants_values
        self.scans = settings.check or settings.tensors == "nonfinite"
        self.lock, self.journal = threading.RLock(), Journal(Path(settings.scratch))
        self._folder, self._scratch = Path(settings.folder), Path(settings.scratch)
        self._since, self._on_saved = settings.since, on_saved
        self._graphs, self._samples, self._kept_bytes = 0, 0, 0
        self._missed: dict[str, int] = {}
        #: What has been told or saved once, and need not be again.
        self._faults, self._saved, self._inherited = set[str](), set[Hashable](), False
        #: For each place, its calls so far and the next one to judge.
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._sampled_rows: set[int] = set()
        self._waiting_bytes, self._looked = 0, -math.inf
        self._last: dict[int, tuple[HostCall, int]] = {}
        #: What is left to do when the capture ends. A forked process does none of its parent's.
        self.endings: list[Callable[[], None]] = [self._save_last_calls]

    @property
    def is_full(self) -> bool:
        return self._graphs >= MOST_GRAPHS

    def add_graph(self, graph: Graph, backend: str, origin: str, obstacle: str | None) -> tuple[int, Path, bool]:
        """Saves a graph. Returns its row of counts, its file, and whether this process wrote that."""
        path, is_new = save_document(self._folder, graph, self._since)
        self._on_saved(path)
        return self.add_backend(path, backend, origin, obstacle), path, is_new

    def add_backend(self, path: Path, backend: str, origin: str, obstacle: str | None) -> int:
        """Returns a new row of counts for a graph that is saved."""
        self._graphs += 1
        return self.journal.add_row("graph", document=path.name, backend=backend, origin=origin, obstacle=obstacle)

    def row_past_the_limit(self, origin: str) -> int:
        return self.row_for_missed(f"graphs after the first {MOST_GRAPHS:,} of a process", origin)

    def row_for_missed(self, what: str, origin: str) -> int:
        if what not in self._missed and len(self._missed) >= MOST_GRAPHS:
            what = "other calls"
        if what not in self._missed:
            self._missed[what] = self.journal.add_row("missed", what=what, origin=origin)
        return self._missed[what]

    def fault(self, message: str) -> None:
        if message not in self._faults and len(self._faults) < MOST_FAULTS:
            self._faults.add(message)
            self.journal.tell("fault", message=message)

    def note_inherited(self, row: int, name: str, origin: str, number: int) -> None:
        """Tells of the first call whose input was bad already."""
        if not self._inherited:
            self._inherited = True
            self.journal.tell("inherited", row=row, name=name, origin=origin, number=number)

    def wants_nonfinite(self, key: Hashable) -> bool:
        return key not in self._saved and len(self._saved) < MOST_SAVED_CALLS

    def save_nonfinite(self, key: Hashable, row: int, dump: HostCall, kind: str = "nonfinite") -> None:
        self._saved.add(key)
        self._save(kind, row, dump)

    def _save(self, kind: str, row: int, dump: HostCall) -> None:
        document = dump.document or save_document(self._folder, dump.graph, self._since)[0]
        tensors = save_tensors(document, encode_tensors(dump.arrays))
        self._tell(kind, row, dump, document, tensors)

    def _tell(self, kind: str, row: int, dump: HostCall, document: Path, tensors: Path) -> None:
        files = {"document": str(document), "tensors": str(tensors)}
        self.journal.tell(kind, row=row, origin=dump.origin, number=dump.number, **files)

    def is_due(self, row: int, place: Hashable, size: int, *, is_module: bool) -> bool:
        """Counts a call, and returns whether to judge it. If there is no room, the next call gets its turn."""
        key = (row, place) if (row, place) in self._places or len(self._places) < MOST_PLACES else row
        calls, due = self._places.get(key, (0, 1))
        calls += 1
        # Half of the room is kept for the first call of each graph.
        is_due = calls >= due and self._has_room(size, MOST_WAITING_BYTES // (2 if row in self._sampled_rows else 1))
        if is_due:
            # The added term keeps the turn from falling on the same one of several layers each time.
            is_early = not is_module and calls < _FIRST_WITHOUT_MODULE
            due = calls + 1 if is_early else calls * _RARER + calls.bit_length() - 1
        self._places[key] = calls, due
        return is_due

    def _has_room(self, size: int, limit: int) -> bool:
        if time.monotonic() > self._looked + _SECONDS_BETWEEN_LOOKS:
            self._waiting_bytes, self._looked = 0, time.monotonic()
            for entry in os.scandir(self._scratch):
                with contextlib.suppress(FileNotFoundError):  # it has just been judged
                    self._waiting_bytes += entry.stat().st_size if entry.name.endswith(".safetensors") else 0
        return not self._waiting_bytes or self._waiting_bytes + size <= limit

    def sample(self, row: int, dump: HostCall) -> None:
        """Leaves a call for another process to judge."""
        self._samples += 1
        tensors = self._scratch / f"{self.journal.name}-{self._samples}.safetensors"
        document = dump.document or tensors.with_suffix(".json")
        try:
            if not dump.document:
                document.write_text(dumps(dump.graph), encoding="utf-8")
            self._waiting_bytes += tensors.write_bytes(encode_tensors(dump.arrays))
        except OSError:
            tensors.unlink(missing_ok=True)
            raise
        self._sampled_rows.add(row)
        self._tell("sample", row, dump, document, tensors)

    def keep_last(self, row: int, dump: HostCall) -> None:
        """Holds the latest call of a graph until the end. Past the limit, the stalest graphs lose theirs."""
        size = sum(array.nbytes for array in dump.arrays.values())
        self._kept_bytes += size - self._last.pop(row, (dump, 0))[1]
        self._last[row] = dump, size
        while self._kept_bytes > MOST_KEPT_BYTES and len(self._last) > 1:
            self._kept_bytes -= self._last.pop(next(iter(self._last)))[1]
            self.fault(f"the last calls of some graphs were dropped, to stay within {MOST_KEPT_BYTES >> 30} GiB")

    def _save_last_calls(self) -> None:
        while self._last:
            row, (dump, _) = self._last.popitem()
            self._save("last", row, dump)
