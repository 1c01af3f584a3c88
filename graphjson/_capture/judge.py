"""Judges saved calls in a process of its own while the program runs on."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from graphjson._capture.journal import Event, JournalReader, Settings
from graphjson._os.host import host_memory
from graphjson._os.isolation import Crash, Worker

#: The wrong calls that are saved, in all.
MOST_MISMATCHES = 8
#: The status of a call that the reference could not run.
NO_VERDICT = "not run"
_POLL_SECONDS = 0.1
_NICENESS = 10


class Judgement(NamedTuple):
    status: str
    report: str
    known_bugs: tuple[str, ...] = ()
    #: The outputs that the call has, if it lacks some.
    only: tuple[str, ...] = ()
    is_cudnn: bool = False


def _judge(document: str, tensors: str) -> Judgement:
    from graphjson._api import load
    from graphjson._arrays.binding import keys_of
    from graphjson._arrays.tensor_files import read_tensors
    from graphjson._checking import compare
    from graphjson._diagnostics import GraphError
    from graphjson._serde.provenance import provenance, recorded_gpu
    from graphjson._verify import check_graph
    from graphjson._verify.known_bugs import parse_version

    os.nice(max(0, _NICENESS - os.nice(0)))
    try:
        graph, arrays = load(document), read_tensors(tensors)
        checked, record = check_graph(graph), provenance(graph)
        outputs = [key for tensor, key in keys_of(checked.require()).items() if tensor in checked.require().outputs]
        only = [key for key in outputs if key in arrays]
        result = compare(graph, arrays, sample=True, only=only)
    except GraphError as error:
        return Judgement(NO_VERDICT, error.diagnostics[0].message)
    cudnn = parse_version(str(record.get("cudnn_version")))
    findings = checked.analysis.known_bugs(cudnn, recorded_gpu(graph)) if cudnn and not result else []
    bugs = tuple(f"{each.rule.code}: {each.message}. {each.help}" for each in findings if each.rule.severity != "note")
    reasons = (f"{name}: {each.reason}" for name, each in result.outputs.items() if each.reason)
    report = str(result) if result.status in ("matches", "mismatch") else next(reasons, "")
    return Judgement(result.status, report, bugs, tuple(only) if only != outputs else (), bool(cudnn))


def _keep(settings: Settings, document: str, tensors: str) -> tuple[str, str]:
    from graphjson._api import load
    from graphjson._capture.folder import save_document, save_tensors

    path, folder = Path(document), Path(settings.folder)
    if path.parent != folder:
        path = save_document(folder, load(path), settings.since)[0]
    return str(path), str(save_tensors(path, Path(tensors)))


class Judge:
    """Reads the journals into `events`, and gives a "verdict" to each event that is a saved call."""

    def __init__(self, settings: Settings, on_finding: Callable[[Event], None]) -> None:
        self.reader, self.events = JournalReader(Path(settings.scratch)), list[Event]()
        self.settings, self._on_finding = settings, on_finding
        self._queue, self._kept = deque[Event](), set[tuple[str, int]]()
        self._worker = Worker(math.inf, host_memory() / 2, {"GRAPHJSON_CAPTURE": ""})
        self._is_ending, self._is_abandoned = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="graphjson judge", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def finish(self) -> None:
        """Waits for the verdicts on all calls so far."""
        self._is_ending.set()
        self.start()
        try:
            self._thread.join()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Leaves the remaining calls unjudged. The worker would not see a new time limit, so it gets one of memory."""
        self._is_abandoned, self._worker.memory = True, -1

    def _work(self) -> None:
        try:
            while True:
                is_last_look = self._is_ending.is_set()
                for event in self.reader.new_events():
                    self.events.append(event)
                    if event["kind"] in ("sample", "nonfinite"):
                        (self._queue.append if event["kind"] == "sample" else self._queue.appendleft)(event)
                if self._queue and not self._is_abandoned:
                    self._settle(self._queue.popleft())
                elif is_last_look:
                    return
                else:
                    self._is_ending.wait(_POLL_SECONDS)
        except Exception as error:
            self.events.append({"kind": "fault", "time": math.inf, "message": f"the judging stopped: {error!r}"})
        finally:
            self._worker.stop()

    def _settle(self, event: Event) -> None:
        files, key = (event["document"], event["tensors"]), (event["process"], event["row"])
        try:
            event["verdict"] = verdict = self._worker.call(_judge, *files)
            is_new = key not in self._kept and len(self._kept) < MOST_MISMATCHES
            if event["kind"] == "sample" and verdict.status == "mismatch" and is_new:
                kept = self._worker.call(_keep, self.settings, *files)
                self._kept.add(key)
                event.update(kind="mismatch", document=kept[0], tensors=kept[1])
        except Exception as error:
            reason = f"the reference {error}" if isinstance(error, Crash) else repr(error)
            if not self._is_abandoned:
                event.setdefault("verdict", Judgement(NO_VERDICT, reason))
        for path in (path for path in map(Path, files) if path.parent == Path(self.settings.scratch)):
            with contextlib.suppress(OSError):
                path.unlink()
        if event["kind"] != "sample":
            self._on_finding(event)
