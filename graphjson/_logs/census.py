"""The distinct graphs in a log, with what the log says of each. Memory grows only with their number."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from graphjson._analysis.canonical import canonical
from graphjson._diagnostics import Diagnostic, Finding, any_error, quote
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ir import DataType, Dims, Graph, Tensor, type_of
from graphjson._ir.dtypes import BITS, INDEX_TYPES
from graphjson._logs.variants import Variants
from graphjson._ops.pointwise import Pointwise
from graphjson._serde.document import OffsetType, read
from graphjson._serde.logs import MAX_DOCUMENT, Banner, Dump, Event, Execution, Logged
from graphjson._serde.upgraded import upgraded
from graphjson._verify import Checked, check

_GID = re.compile(r'"(?:gid|graph_uid)":\s*(\d{1,20})')
_MOST_REMEMBERED = 4096
_MOST_EXECUTIONS = 8
_LONGEST_STEM = 60


class Slot(NamedTuple):
    """An integer input of a written graph, which a dump can fill."""

    key: str
    data_type: DataType
    dim: Dims


Inputs = tuple[tuple[Slot, tuple[int, ...]], ...]


@dataclass(eq=False)
class Entry:
    """One distinct graph. `file` is None if it could not be written."""

    number: int
    line: int
    file: str | None
    errors: list[str]
    varies: str = ""
    times_built: int = 0
    is_validated: bool = False
    #: By canonical position.
    slots: dict[int, Slot] = field(default_factory=dict)
    #: The dumps of its latest distinct executions, the last one last.
    executions: dict[Inputs, None] = field(default_factory=dict)


class _Spelling(NamedTuple):
    """One way in which the log wrote a graph, with its own uids and names for the canonical positions.

    The uid is None where the frontend assigned it only after writing the document.
    """

    entry: Entry
    tensors: dict[int, tuple[int | None, str]]


class Census:
    """`write(stem, data)` stores a graph and gives the file's name; `report` takes findings as they come."""

    def __init__(
        self,
        log: str,
        offset_type: OffsetType | None,
        write: Callable[[str, bytes], str],
        report: Callable[[list[Diagnostic]], None],
    ) -> None:
        self._log, self._offset_type, self._write, self._report = log, offset_type, write, report
        self.entries: dict[str, Entry] = {}
        self.truncated = 0
        self.has_banners = False
        self._has_stray_dumps = False
        self._variants = Variants()
        self._by_text: dict[str, _Spelling] = {}
        self._by_gid: dict[tuple[str | None, int], _Spelling] = {}
        self._unvalidated: deque[tuple[str, Entry | None]] = deque(maxlen=_MOST_REMEMBERED)

    def take(self, event: Event) -> None:
        if isinstance(event, Banner):
            self._take_banner(event)
        elif isinstance(event, Execution):
            self._take_dumps(event)
        elif event.is_whole:
            self._take_document(event)
        else:
            self._take_fragment(event)

    def _say(self, finding: Finding, line: int) -> None:
        self._report([finding.diagnostic(file=self._log, line=line)])

    def _take_banner(self, banner: Banner) -> None:
        self.has_banners = True
        if banner.is_verdict and self._unvalidated:
            # Where no prefix matches, it holds something that changes from line to line.
            own = (pair for pair in self._unvalidated if pair[0] == banner.source)
            self._unvalidated.remove(latest := next(own, self._unvalidated[0]))
            if latest[1]:
                latest[1].is_validated = True

    def _take_fragment(self, logged: Logged) -> None:
        self.truncated += 1
        self._unvalidated.appendleft((logged.source, None))
        if len(logged.text) >= MAX_DOCUMENT:
            message = f"the document is truncated, or longer than a log's limit of {MAX_DOCUMENT >> 20} MiB"
            self._say(structure.PAST_LIMIT.at(None, (), message), logged.line)
        else:
            message = f"the document is truncated, or other output broke into it; it ends {quote(logged.text[-40:])}"
            help = "Give each process a CUDNN_FRONTEND_LOG_FILE of its own, and copy the whole file."
            self._say(structure.SYNTAX.at(None, (), message, help), logged.line)

    def _take_document(self, logged: Logged) -> None:
        digest = hashlib.sha256(_GID.sub("", logged.text).encode(errors="replace")).hexdigest()
        spelling = self._by_text.get(digest) or self._read(logged, digest)
        self._by_text[digest] = spelling
        spelling.entry.times_built += 1
        self._unvalidated.appendleft((logged.source, spelling.entry))
        if gid := _GID.search(logged.text):
            self._by_gid[logged.source, int(gid[1])] = self._by_gid[None, int(gid[1])] = spelling
        _forget_oldest(self._by_text, _MOST_REMEMBERED)
        _forget_oldest(self._by_gid, 16 * _MOST_REMEMBERED)

    def _read(self, logged: Logged, digest: str) -> _Spelling:
        checked = check(read(logged.text, Graph(), self._log, offset_type=self._offset_type))
        if any_error(checked.document.findings):
            return _Spelling(self.entries.get(digest) or self._enter(digest, checked, logged.line), {})
        resolved = checked.analysis.resolved
        form, inputs = canonical(resolved), set(resolved.inputs)
        dumpable = {n: t for n, t in enumerate(form.tensors) if t in inputs and t.data_type in INDEX_TYPES}
        if (entry := self.entries.get(form.fingerprint)) is None:
            entry = self._enter(form.fingerprint, checked, logged.line)
            entry.file = self._write(f"{_stem(resolved)}-{form.fingerprint[:8]}", upgraded(checked.document.graph))
            entry.varies = self._variants.add(f"#{entry.number}", resolved)
            entry.slots = {n: Slot(str(t.uid), type_of(t), t.dim) for n, t in dumpable.items()}
        is_assigned = _assigned_uids(checked.document.value)
        return _Spelling(entry, {n: (t.uid if is_assigned(t) else None, t.name) for n, t in dumpable.items()})

    def _enter(self, key: str, checked: Checked, line: int) -> Entry:
        diagnostics = checked.diagnostics()
        self._report([replace(found, line=line + (found.line or 1) - 1, column=None) for found in diagnostics])
        errors = sorted({found.code for found in diagnostics if found.severity == "error"})
        self.entries[key] = Entry(len(self.entries) + 1, line, None, errors)
        return self.entries[key]

    def _take_dumps(self, execution: Execution) -> None:
        if execution.gid is None:
            spellings = list(self._by_text.values())
        else:
            named = self._by_gid.get((execution.source, execution.gid)) or self._by_gid.get((None, execution.gid))
            spellings = [named] if named else []
        values = {dump: _integers(dump.data) for dump in execution.dumps.values()}
        fits = {spelling.entry: inputs for spelling in spellings if (inputs := _fit(spelling, values))}
        if len(fits) == 1:
            ((entry, inputs),) = fits.items()
            entry.executions.pop(inputs, None)
            entry.executions[inputs] = None
            _forget_oldest(entry.executions, _MOST_EXECUTIONS)
        elif not self._has_stray_dumps and (len(spellings) != 1 or spellings[0].entry.file):
            self._has_stray_dumps = True  # a training run would repeat it at every step
            cause = "fit several graphs" if fits else "are cut short, or fit no graph in the log"
            self._say(
                legacy.DUMP_NOT_PLACED.at(
                    None, (), f"the tensor dumps of this call, and perhaps of later ones, {cause}"
                ),
                execution.line,
            )


def _forget_oldest(remembered: dict[Any, Any], limit: int) -> None:
    while len(remembered) > limit:
        del remembered[next(iter(remembered))]


def _stem(graph: Graph) -> str:
    """The start of a file's name: what the graph does, and to what shape. No name from the log goes into it."""
    kinds = dict.fromkeys(node.op.mode if isinstance(node.op, Pointwise) else node.tag for node in graph.nodes)
    first = [node[port] for node in graph.nodes[:1] for port in node.op.inputs.names[:1] if port in node]
    words = [*list(kinds)[:3], *("x".join(map(str, tensor.dim)) for tensor in first)]
    return re.sub("[^a-z0-9_]+", "-", " ".join(words).lower())[:_LONGEST_STEM].strip("-") or "graph"


def _assigned_uids(value: dict[str, object]) -> Callable[[Tensor], bool]:
    table = value["tensors"]
    if not isinstance(table, dict):
        return lambda tensor: True
    assigned = {entry.get("uid") for entry in table.values() if entry.get("uid_assigned")}
    assigned |= {entry.get("ragged_offset_uid") or None for entry in table.values()}
    return lambda tensor: tensor.uid in assigned


def _integers(data: str) -> tuple[int, ...]:
    try:
        values, _ = json.JSONDecoder().raw_decode(data)
    except (ValueError, RecursionError):
        return ()
    return tuple(values) if isinstance(values, list) and all(type(value) is int for value in values) else ()


def _fit(spelling: _Spelling, dumps: dict[Dump, tuple[int, ...]]) -> Inputs | None:
    """The dumps as inputs of a graph, if each belongs to exactly one of its tensors and has its size and range."""
    inputs = {}
    for dump, values in dumps.items():
        positions = [n for n, (uid, _) in spelling.tensors.items() if uid == dump.uid]
        positions = positions or [n for n, known in spelling.tensors.items() if known == (None, dump.name)]
        if len(positions) != 1:
            return None
        slot = spelling.entry.slots[positions[0]]
        limit = 2 ** (BITS[slot.data_type] - 1)
        if len(values) != prod(slot.dim) or not all(-limit <= value < limit for value in values):
            return None
        inputs[slot] = values
    return tuple(sorted(inputs.items())) if len(inputs) == len(dumps) else None
