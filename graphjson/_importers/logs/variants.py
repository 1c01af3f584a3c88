"""Says what varies among similar graphs, which is why a framework builds one plan after another."""

from collections import deque

from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.differences import Difference, differences
from graphjson._diagnostics import abridged
from graphjson._ir import Graph

_MOST_REMEMBERED = 64
_MOST_CHANGES = 4


class Variants:
    """Compares each new graph with the nearest of the recent ones that have the same kinds of nodes."""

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
