"""Computes the canonical form of a graph, and its fingerprint."""

import hashlib
from typing import NamedTuple

from graphjson._analysis import meaning
from graphjson._analysis.ordering import canonical_order
from graphjson._ir import Graph, Node, Tensor
from graphjson._ir.graph import reachable
from graphjson._support.gc import collector_paused

#: Changes whenever one graph would get another fingerprint, so that no stored one is ever misread.
_SCHEME = "graphjson fingerprint 1"
_REVERSED = {"inputs": "readers", "outputs": "writer", "peer_stats": "peers", "offsets": "ragged"}


class Canonical(NamedTuple):
    """Where two fingerprints are equal, the nodes or tensors at one position correspond. It is no execution order."""

    fingerprint: str
    nodes: list[Node]
    tensors: list[Tensor]


class Skeleton:
    """Numbers a graph's nodes and tensors as vertices, each with a label that holds all of its meaning."""

    def __init__(self, resolved: Graph) -> None:
        self.graph = resolved
        self.items: list[meaning.Item] = [*resolved.nodes, *reachable(resolved, peer_stats=True)]
        self.labels = [_label(meaning.of_item(item, resolved.context)) for item in self.items]
        index = {item: vertex for vertex, item in enumerate(self.items)}
        #: For each vertex, the side, the port and the other end of the links that leave it, and of all of its links.
        self.leaving = [sorted([(side, port, index[t]) for side, port, t in meaning.links(i)]) for i in self.items]
        self.links = [list(links) for links in self.leaving]
        for vertex, links in enumerate(self.leaving):
            for side, port, other in links:
                self.links[other].append((_REVERSED[side], port, vertex))

    def canonical(self) -> Canonical:
        """Puts the vertices in canonical order, and hashes the graph written out in that order."""
        ports = sorted({(side, port) for links in self.links for side, port, _ in links})
        kinds = {port: kind for kind, port in enumerate(ports)}
        order = canonical_order(self.labels, [[(kinds[s, p], other) for s, p, other in links] for links in self.links])
        position = {vertex: place for place, vertex in enumerate(order)}
        digest = hashlib.sha256(f"{_SCHEME}{_label(meaning.of_graph(self.graph))}".encode())
        for vertex in order:
            links = [(side, port, position[other]) for side, port, other in self.leaving[vertex]]
            digest.update(f"\n{self.labels[vertex]}{links!a}".encode())
        items = [self.items[vertex] for vertex in order]
        nodes = [item for item in items if isinstance(item, Node)]
        return Canonical(digest.hexdigest(), nodes, [item for item in items if isinstance(item, Tensor)])


def canonical(resolved: Graph) -> Canonical:
    with collector_paused():
        return Skeleton(resolved).canonical()


def _label(properties: meaning.Properties) -> str:
    return ascii({name: value for name, value in properties.items() if value is not None})
