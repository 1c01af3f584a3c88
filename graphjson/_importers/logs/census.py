"""The distinct graphs in a set of logs. Memory grows only with their number."""

import json
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from graphjson._analysis.canonical import Canonical, canonical
from graphjson._diagnostics import Diagnostic, Finding, any_error, quote
from graphjson._diagnostics.rules import structure
from graphjson._importers.logs.dumps import DumpIndex, Inputs, Slot, SlotNames, dumpable_inputs
from graphjson._importers.logs.finder import MAX_DOCUMENT, Logged
from graphjson._importers.logs.outcome import Outcome
from graphjson._importers.opgraph import Translation, translate
from graphjson._importers.opgraph.summary import AttentionSummary, summary_of_document
from graphjson._ir import Graph
from graphjson._serde.document import OffsetType, read
from graphjson._serde.upgraded import upgraded
from graphjson._verify import check_graph
from graphjson._verify.known_bugs.record import version_text

MOST_REMEMBERED = 4096
_MOST_PROCESSES = 64
_LONGEST_STEM = 60
_VERSION = re.compile(r"[1-9][0-9]?\.[0-9]{1,3}\.[0-9]{1,3}")


@dataclass(eq=False)
class Entry:
    """One distinct graph. `document` is None if it cannot be written."""

    log: str
    line: int
    #: Whether a frontend wrote it, as opposed to cuDNN's own log or an error message.
    is_from_frontend: bool
    document: bytes | None = None
    stem: str = ""
    errors: list[str] = field(default_factory=list)
    #: Findings that are reported only at the end, since a frontend's document may yet take this entry's place.
    pending: list[Diagnostic] = field(default_factory=list)
    #: Describes a graph that has no document.
    outline: str = ""
    notes: list[str] = field(default_factory=list)
    attention: AttentionSummary | None = None
    #: How often each kind of log holds it, by whether that is a frontend's.
    counts: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})
    #: In attention with no pointwise node of its own, these builds had a callback.
    builds_with_unnamed_nodes: int = 0
    #: The frontend's verdict, if the log has it.
    is_validated: bool | None = None
    outcomes: dict[Hashable, Outcome] = field(default_factory=dict)
    #: The inputs that dumps can fill, by canonical position.
    slots: dict[int, Slot] = field(default_factory=dict)
    #: The dumps of its latest distinct calls, the last one last.
    calls: dict[Inputs, None] = field(default_factory=dict)

    def outcome_in(self, process: Hashable) -> Outcome:
        if (outcome := self.outcomes.get(process)) is None:
            if len(self.outcomes) >= _MOST_PROCESSES:
                del self.outcomes[min(self.outcomes, key=lambda key: bool(self.outcomes[key].failure))]
            outcome = self.outcomes[process] = Outcome()
        return outcome

    def set_graph(self, graph: Graph) -> str:
        """Gives the entry a graph that graphjson made, with the findings about it, and returns its fingerprint."""
        checked = check_graph(graph)
        form, findings = canonical(checked.analysis.resolved), checked.diagnostics()
        self.document, self.stem, self.errors = upgraded(graph), _stem(checked.analysis.resolved, form), []
        self.pending = [replace(found, file=self.log, line=self.line) for found in findings]
        self.add_findings(findings)
        return form.fingerprint

    def refuse(self, finding: Finding, outline: str) -> None:
        """Leaves the entry with no document, for this reason."""
        self.document, self.outline, self.errors = None, outline, [finding.rule.code]
        self.pending = [finding.diagnostic(file=self.log, line=self.line)]

    def add_findings(self, diagnostics: list[Diagnostic]) -> None:
        self.errors = sorted({*self.errors, *(found.code for found in diagnostics if found.severity == "error")})


class Sighting(NamedTuple):
    """One text of a frontend's document, with its own uids and names for the inputs that dumps can fill."""

    entry: Entry
    ports: SlotNames
    cudnn_version: str


class BackendSighting(NamedTuple):
    """One text of a graph in cuDNN's own log. A lone subgraph has no entry."""

    entry: Entry | None
    cudnn_version: str
    #: The names of its operations and the shapes of its buffers, as the dump of a plan spells them.
    traits: frozenset[str]


class Census:
    """Collects entries. `report` takes findings as they come."""

    def __init__(self, offset_type: OffsetType | None, report: Callable[[list[Diagnostic]], None]) -> None:
        self._offset_type, self.report = offset_type, report
        self.entries: dict[str, Entry] = {}
        self.dumps = DumpIndex[Entry]()
        self.truncated = 0
        #: The place and the text of the last error that belongs to no graph.
        self.stray_error: tuple[str, str] | None = None
        self._documents: dict[bytes, Sighting] = {}
        self._backend_graphs: dict[bytes, BackendSighting] = {}

    def say(self, finding: Finding, log: str, line: int) -> None:
        self.report([finding.diagnostic(file=log, line=line)])

    def add_fragment(self, logged: Logged, log: str) -> None:
        self.truncated += 1
        end = quote(logged.json.text.rstrip()[-40:])
        if len(logged.json.text) >= MAX_DOCUMENT:
            message = f"the document is truncated, or longer than a log's limit of {MAX_DOCUMENT >> 20} MiB"
            finding = structure.PAST_LIMIT.at(None, (), message)
        elif logged.is_wrapped:
            message = f"the document was wrapped over several lines, as a terminal does; it breaks off at {end}"
            finding = structure.SYNTAX.at(None, (), message, "Use the log's file, or join the lines again.")
        else:
            message = f"the document is truncated, or other output broke into it; it ends {end}"
            variable = "CUDNN_LOGDEST_DBG" if '"cudnnVersion"' in logged.json.text else "CUDNN_FRONTEND_LOG_FILE"
            help = f"Give each process a {variable} of its own, and copy the whole file."
            finding = structure.SYNTAX.at(None, (), message, help)
        self.say(finding, log, logged.line)

    def add_document(self, logged: Logged, log: str) -> Sighting:
        digest = logged.json.digest
        if (sighting := self._documents.get(digest)) is None:
            sighting = self._documents[digest] = self._read(logged, log, digest)
            forget_oldest(self._documents, MOST_REMEMBERED)
        sighting.entry.counts[True] += 1
        return sighting

    def _read(self, logged: Logged, log: str, digest: bytes) -> Sighting:
        checked = check_graph(read(logged.json.text, Graph(), log, offset_type=self._offset_type))
        resolved, value = checked.analysis.resolved, checked.document.value
        form = None if any_error(checked.document.findings) else canonical(resolved)
        key = form.fingerprint if form else digest.hex()
        entry = self.entries.get(key)
        if entry is None or not entry.is_from_frontend:
            # The frontend's document has the names and the values that cuDNN's own log lacks.
            entry = self.entries.setdefault(key, Entry(log, logged.line, True))
            entry.log, entry.line = log, logged.line
            entry.is_from_frontend, entry.pending, entry.errors, entry.notes = True, [], [], []
            diagnostics = checked.diagnostics()
            self.report([replace(d, line=logged.line + (d.line or 1) - 1, column=None) for d in diagnostics])
            entry.add_findings(diagnostics)
            if form:
                entry.document, entry.stem = upgraded(checked.document.graph), _stem(resolved, form)
                entry.attention = summary_of_document(resolved)
        ports: SlotNames = ()
        if form:
            slots, ports = dumpable_inputs(form, resolved, value)
            entry.slots = entry.slots or slots
            self.dumps.add(entry, entry.slots, ports)
        version = str(value.get("cudnn_backend_version")) if isinstance(value, dict) else ""
        return Sighting(entry, ports, version if _VERSION.fullmatch(version) else "")

    def add_backend_graph(self, logged: Logged, log: str) -> BackendSighting:
        """Adds a graph of cuDNN's own log, which repeats it for each engine that it considers."""
        digest = logged.json.digest
        if (sighting := self._backend_graphs.get(digest)) is None:
            sighting = self._backend_graphs[digest] = self._translate(logged, log, digest)
            forget_oldest(self._backend_graphs, MOST_REMEMBERED)
        return sighting

    def _translate(self, logged: Logged, log: str, digest: bytes) -> BackendSighting:
        value = json.loads(logged.json.text)
        number = value["cudnnVersion"]
        version = version_text(number) if type(number) is int and 0 < number < 10**6 else ""
        translation = translate(value["operationGraph"])
        if translation.is_subgraph:
            return BackendSighting(None, version, frozenset())
        if translation.graph and version:
            translation.graph._envelope = replace(translation.graph._envelope, cudnn_backend_version=version)
        entry = self.add_translation(translation, log, logged.line, digest.hex())
        return BackendSighting(entry, version, translation.traits)

    def add_translation(self, translation: Translation, log: str, line: int, key: str) -> Entry:
        """Adds a graph that graphjson made from a log. `key` identifies it if there is no graph."""
        entry = Entry(log, line, False, outline=translation.outline, notes=translation.notes)
        entry.attention = translation.attention
        if translation.graph:
            key = entry.set_graph(translation.graph)
        elif translation.refusal:
            entry.refuse(translation.refusal, translation.outline)
        return self.entries.setdefault(key, entry)


def forget_oldest(remembered: dict[Any, Any], limit: int) -> None:
    while len(remembered) > limit:
        del remembered[next(iter(remembered))]


def _stem(graph: Graph, form: Canonical) -> str:
    """Names a file after what the graph does, and to what shape. No name from the log goes into it."""
    kinds = dict.fromkeys((node.op.is_elementwise and node.op.mode_name()) or node.tag for node in graph.nodes)
    first = [node[port] for node in graph.nodes[:1] for port in node.op.inputs.names[:1] if port in node]
    words = [*list(kinds)[:3], *("x".join(map(str, tensor.dim)) for tensor in first)]
    stem = re.sub("[^a-z0-9_]+", "-", " ".join(words).lower())[:_LONGEST_STEM].strip("-")
    return f"{stem or 'graph'}-{form.fingerprint[:8]}"
