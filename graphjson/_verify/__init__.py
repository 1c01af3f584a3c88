"""Checks a graph, and fills in what it leaves to inference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from graphjson._diagnostics import Diagnostic, Finding, GraphError, any_error, listing, quote
from graphjson._diagnostics.rules import structure as rules
from graphjson._ir import Graph, Node, Tensor, report
from graphjson._ir.tensor import ExtraFields
from graphjson._os.gc import collector_paused
from graphjson._serde.document import Document
from graphjson._verify.analysis import Analysis, analyse


@dataclass
class Checked:
    """A document with every finding about it."""

    document: Document
    analysis: Analysis

    @property
    def findings(self) -> list[Finding]:
        return self.document.findings + self.analysis.findings

    @property
    def is_valid(self) -> bool:
        return not any_error(self.findings)

    def require(self) -> Graph:
        """Returns the resolved graph (see `resolve`), or raises GraphError."""
        if not self.is_valid:
            raise GraphError(self.diagnostics())
        return self.analysis.resolved

    def counterpart(self, key: Any) -> Any:
        """Returns the resolved copy of a caller's tensor, which may have no name or uid, and any other key as it is."""
        return self._copies.get(key, key) if isinstance(key, Tensor) else key

    def rekeyed(self, arrays: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {self.counterpart(key): array for key, array in (arrays or {}).items()}

    @cached_property
    def _copies(self) -> dict[object, object]:
        return {original: copy for copy, original in self.analysis.origins().items()}

    def diagnostics(self, more: Iterable[Finding] = ()) -> list[Diagnostic]:
        """Locates every finding in the document, along with `more` findings about the resolved graph."""
        if not (self.document.findings or self.analysis.findings or more):
            return []
        findings = self.document.findings + self._at_origin([*self._blamed(), *more])
        return self.document.diagnostics(findings)

    def _blamed(self) -> list[Finding]:
        findings, graph = self.analysis.findings, self.analysis.resolved
        if not any_error(findings) or any(f.is_error and f.rule.code.startswith("GJ1") for f in self.findings):
            return findings  # a repair cannot be tried on a graph whose structure is broken
        from graphjson._verify.blame import blame  # a valid document does not pay for it

        return blame(findings, graph.nodes, graph.context, self.analysis.origins())

    def place(self, findings: Iterable[Finding]) -> list[Diagnostic]:
        """Locates only these findings, which are about the resolved graph or about a graph derived from it."""
        return self.document.diagnostics(self._at_origin(list(findings)))

    def _at_origin(self, findings: list[Finding]) -> list[Finding]:
        if not findings:
            return []
        origin = self.analysis.origins()
        by_uid = {tensor.uid: tensor for tensor in origin if isinstance(tensor, Tensor)}
        writers = {t.uid: node for node in origin if isinstance(node, Node) for t in node.outputs.values()}

        def traced(finding: Finding) -> Finding:
            subject = finding.subject
            if isinstance(subject, Tensor) and subject not in origin:
                subject = by_uid.get(subject.uid)
            elif isinstance(subject, Node) and subject not in origin:
                subject = next((writers[t.uid] for t in subject.outputs.values() if t.uid in writers), None)
            if subject is None and finding.subject is not None:
                return replace(finding, subject=None, path=())
            return replace(finding, subject=origin.get(subject))

        return [traced(finding) for finding in findings]


def check_graph(source: Graph | Document) -> Checked:
    document = source if isinstance(source, Document) else Document(source)
    graph = document.graph if document.is_checkable else Graph()
    with collector_paused():
        return Checked(document, analyse(graph, is_complete=not any_error(document.findings)))


def unknown_parts(graph: Graph) -> list[Finding]:
    """Reports what a newer frontend wrote and graphjson does not know. Running without it could give a wrong result."""
    holders: list[tuple[object, ExtraFields | None]] = [(None, graph._envelope.extra), (None, graph.context._extra)]
    parts: list[Node | Tensor] = [*graph.nodes, *graph.tensors]
    holders += [(part, part._extra) for part in parts if part._extra]
    findings = []
    for holder, extra in holders:
        if isinstance(holder, Node) and not holder.op.is_known:
            findings.append(report(rules.CANNOT_RUN_UNKNOWN, holder, "tag", "its tag, mode or ports are unknown"))
        elif extra and extra.unknown:
            message = f"{listing([quote(key) for key in extra.unknown])} may change the result in an unknown way"
            findings.append(rules.CANNOT_RUN_UNKNOWN.at(holder, (next(iter(extra.unknown)),), message))
    return findings


def require_runnable(checked: Checked) -> Graph:
    """Returns the resolved graph, or raises GraphError if it is invalid or holds something unknown."""
    graph = checked.require()
    if unknown := unknown_parts(graph):
        raise GraphError(checked.place(unknown))
    return graph


def resolve(graph: Graph) -> Graph:
    """Returns a copy that is ready to run, or raises GraphError if the graph is invalid.

    Its nodes are in dependency order; every uid, type, extent and stride is filled; what a build changed is undone;
    colliding ports are repaired; and the results of elementwise nodes are ragged where their operands are.
    """
    return check_graph(graph).require()
