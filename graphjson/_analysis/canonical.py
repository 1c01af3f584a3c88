"""The canonical form of a graph, and its hash."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from graphjson._analysis import meaning
from graphjson._analysis.meaning import Part
from graphjson._analysis.ordering import canonical_order
from graphjson._ir import Graph, Node, Tensor
from graphjson._ir.graph import reachable
from graphjson._support.gc import collector_paused

#: Changes whenever one graph would get another fingerprint, so that no stored one is ever misread.
_SCHEME = "graphjson fingerprint 1"
_REVERSED = {"inputs": "readers", "outputs": "writer", "peer_stats": "peers", "offsets": "ragged"}


@dataclass(frozen=True)
class Canonical:
    """`fingerprint` is the hash of the graph written out in the order of `parts`.

    So where two fingerprints are equal, the parts at one position play the same role. It is no order of execution.
    """

    fingerprint: str
    parts: list[Part]

    @cached_property
    def nodes(self) -> list[Node]:
        return [part for part in self.parts if isinstance(part, Node)]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [part for part in self.parts if isinstance(part, Tensor)]


class Skeleton:
    """A graph as numbered vertices, one for each node and each tensor, with labels that hold all of their meaning."""

    def __init__(self, resolved: Graph) -> None:
        self.graph = resolved
        self.parts: list[Part] = [*resolved.nodes, *reachable(resolved, peer_stats=True)]
        self.labels = list(self._labels())
        index = {part: vertex for vertex, part in enumerate(self.parts)}
        #: For each vertex, the side, the port and the other end of the links that leave it, and of all of its links.
        self.leaving = [sorted([(side, port, index[t]) for side, port, t in meaning.links(p)]) for p in self.parts]
        self.links = [list(links) for links in self.leaving]
        for vertex, links in enumerate(self.leaving):
            for side, port, other in links:
                self.links[other].append((_REVERSED[side], port, vertex))

    def _labels(self) -> Iterator[str]:
        context = self.graph.context
        by_attributes: dict[tuple[int, int], str] = {}
        for part in self.parts:
            if isinstance(part, Tensor):
                yield _label(meaning.of_tensor(part, context))
                continue
            if (key := (id(part.op), id(part._extra))) not in by_attributes:
                by_attributes[key] = _label(meaning.of_node(part, context))
            yield by_attributes[key]

    def canonical(self) -> Canonical:
        ports = sorted({(side, port) for links in self.links for side, port, _ in links})
        kinds = {port: kind for kind, port in enumerate(ports)}
        order = canonical_order(self.labels, [[(kinds[s, p], other) for s, p, other in links] for links in self.links])
        position = {vertex: place for place, vertex in enumerate(order)}
        digest = hashlib.sha256(f"{_SCHEME}{_label(meaning.of_graph(self.graph))}".encode())
        for vertex in order:
            links = [(side, port, position[other]) for side, port, other in self.leaving[vertex]]
            digest.update(f"\n{self.labels[vertex]}{links!a}".encode())
        return Canonical(digest.hexdigest(), [self.parts[vertex] for vertex in order])


def canonical(resolved: Graph) -> Canonical:
    with collector_paused():
        return Skeleton(resolved).canonical()


def _label(properties: meaning.Properties) -> str:
    return ascii({name: value for name, value in properties.items() if value is not None})
