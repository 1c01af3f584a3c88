"""Turns a finished census into numbered results, each with the document to write."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphjson._analysis.backward import disagreements
from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.differences import Difference, differences
from graphjson._diagnostics import abridged
from graphjson._importers.logs.census import Census, Entry
from graphjson._importers.logs.outcome import Outcome, combined
from graphjson._importers.logs.pairing import pair
from graphjson._ir import Graph
from graphjson._serde.document import read
from graphjson._serde.provenance import set_provenance
from graphjson._serde.upgraded import upgraded
from graphjson._verify import check_graph

_MOST_REMEMBERED = 64
_MOST_CHANGES = 4
#: cudnn-frontend ends an error of cuDNN with its status.
_FRONTEND_STATUS = re.compile(r"(?:cudnn_status|and code): (CUDNN_STATUS_\w+)")


@dataclass(eq=False)
class Extracted:
    number: int
    entry: Entry
    outcome: Outcome
    #: cuDNN's reasons for the failure, in one line.
    reasons: str
    varies: str = ""

    @property
    def notes(self) -> list[str]:
        return [*self.entry.notes, *filter(None, [self.outcome.doubt])]


def extracted(census: Census, condense: Callable[[str], str]) -> Iterator[tuple[Extracted, bytes | None]]:
    """Yields each graph and its document, in the order of the logs. `condense` shortens cuDNN's reasons to a line."""
    variants = _Variants()
    attention: dict[str, tuple[Entry, Graph]] = {}
    for number, entry in enumerate(pair(list(census.entries.values())), 1):
        census.report(entry.pending)
        outcome = combined(list(entry.outcomes.values()))
        reasons = condense(outcome.refusal()) if outcome.reasons else ""
        if status := _FRONTEND_STATUS.search(outcome.error):
            reasons, outcome.error = reasons or condense(outcome.error.partition(" at: ")[0]), status[1]
        result = Extracted(number, entry, outcome, reasons)
        if entry.document is None:
            yield result, None
            continue
        checked = check_graph(read(entry.document, graph := Graph()))
        result.varies = variants.add(f"#{number}", checked.analysis.resolved)
        if not entry.errors and any(node.op.is_attention for node in graph.nodes):
            attention[f"#{number}"] = entry, checked.analysis.resolved
        record = _record(result)
        if record.keys() <= {"cudnn_version"} or not checked.document.is_checkable:
            yield result, entry.document  # the document states that version itself
            continue
        set_provenance(graph, record)
        yield result, upgraded(graph)
    for name, finding in disagreements({name: graph for name, (_, graph) in attention.items()}):
        census.say(finding, attention[name][0].log, attention[name][0].line)


def _record(result: Extracted) -> dict[str, object]:
    outcome = result.outcome
    record = {
        "cudnn_version": outcome.cudnn_version,
        "sm_version": outcome.sm_version,
        "outcome": "failed" if outcome.error else outcome.stage,
        "engine": outcome.engine,
        "error": outcome.error,
        "reasons": result.reasons,
        "notes": result.notes,
    }
    return {key: value for key, value in record.items() if value}


class _Variants:
    """Compares each new graph with the nearest of the recent ones that have the same kinds of nodes.

    What varies among them is why a framework builds one plan after another.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[str, Graph, set[str]]] = deque(maxlen=_MOST_REMEMBERED)

    def add(self, name: str, resolved: Graph) -> str:
        """Returns `from NAME: what changed`, or nothing if no graph is similar."""
        labels, tags = set(Skeleton(resolved).labels), {node.tag for node in resolved.nodes}
        similar = [entry for entry in self._recent if {node.tag for node in entry[1].nodes} == tags]
        self._recent.appendleft((name, resolved, labels))
        if not similar:
            return ""
        nearest, graph, _ = min(similar, key=lambda entry: len(entry[2] ^ labels))
        return f"from {nearest}: {_summary(differences(graph, resolved))}"


def _summary(found: list[Difference]) -> str:
    """Names together the ports that changed alike, and mentions strides only where the extents stayed."""
    resized = {(difference.owner, difference.port) for difference in found if difference.name == "dim"}
    ports: dict[str, dict[str, None]] = {}
    for difference in found:
        if difference.name != "stride" or (difference.owner, difference.port) not in resized:
            ports.setdefault(_change(difference), {})[difference.port] = None
    changes = [f"{', '.join(names)} {change}".lstrip() for change, names in ports.items()]
    return "; ".join(abridged(changes, _MOST_CHANGES))


def _change(difference: Difference) -> str:
    if difference.name:
        return difference.change
    verb = "added" if difference.before is None else "removed" if difference.after is None else "relinked"
    return verb if difference.port else f"{difference.before or difference.after} {verb}"
