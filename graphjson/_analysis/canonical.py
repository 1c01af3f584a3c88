"""Computes the canonical form of a graph, and its fingerprint."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphjson._analysis import meaning
from graphjson._ir import Graph, Node, Tensor
from graphjson._ir.graph import reachable
from graphjson._os.gc import collector_paused

#: Changes whenever one graph would get another fingerprint, so that no stored one is ever misread.
_SCHEME = "graphjson fingerprint 1"
_REVERSED = {"inputs": "readers", "outputs": "writer", "peer_stats": "peers", "offsets": "ragged"}
#: For each vertex, the kind of each of its links and the vertex at the other end. Both ends list a link.
Links = Sequence[Sequence[tuple[int, int]]]
#: A component written out in some order: each vertex's colour and links.
_Listing = list[tuple[int, list[tuple[int, int]]]]
_SEARCH_BUDGET = 2**15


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


class _Partition:
    """Groups vertices into cells of one colour. The vertices' numbering cannot affect which colour a cell gets."""

    def __init__(self, labels: Sequence[Any], links: Links) -> None:
        ranks = {label: rank for rank, label in enumerate(sorted(set(labels)))}
        self.colours = [ranks[label] for label in labels]
        self.cells: list[set[int]] = [set() for _ in ranks]
        for vertex, colour in enumerate(self.colours):
            self.cells[colour].add(vertex)
        self._links = links
        self._refined = 0
        self._refine()

    def break_ties(self) -> list[int]:
        """Singles out any vertex of the first tied cell until none is left, and returns the vertices by colour."""
        for colour, _ in enumerate(self.cells):  # the list grows meanwhile
            while len(self.cells[colour]) > 1:
                self._add({self.cells[colour].pop()})
                self._refine()
        return [vertex for (vertex,) in self.cells]

    def _add(self, cell: set[int]) -> None:
        for vertex in cell:
            self.colours[vertex] = len(self.cells)
        self.cells.append(cell)

    def _refine(self) -> None:
        """Lets each new cell split the others by how their vertices link to it."""
        cells, colours = self.cells, self.colours
        while self._refined < len(cells):
            kinds: dict[int, list[int]] = defaultdict(list)
            for vertex in cells[self._refined]:
                for kind, other in self._links[vertex]:
                    if len(cells[colours[other]]) > 1:
                        kinds[other].append(kind)
            self._refined += 1
            touched: dict[int, dict[tuple[int, ...], set[int]]] = {}
            for other, found in kinds.items():
                touched.setdefault(colours[other], {}).setdefault(tuple(sorted(found)), set()).add(other)
            for colour, groups in sorted(touched.items()):
                splits = [groups[signature] for signature in sorted(groups)]
                cells[colour].difference_update(*splits)
                # The largest group keeps the colour and need not split the others again, which bounds the work.
                cells[colour], *smaller = sorted([cells[colour], *splits], key=len, reverse=True)
                for split in filter(None, smaller):
                    self._add(split)


def canonical_order(labels: Sequence[Any], links: Links, tries: int | None = None) -> list[int]:
    """Orders a labelled graph's vertices, however they were numbered. A component may compare `tries` orders.

    Colour refinement tells apart all but the symmetric vertices, in O(m log n). Those that stay tied fall into
    connected components, which are ordered one by one and then sorted. Within one, each way to break a tie is tried
    while the budget lasts, and after that the first is taken. So only a large component that looks symmetric to
    refinement, and is not, can come out in an order that depends on the numbering.
    """
    if tries is None:
        tries = _SEARCH_BUDGET // max(len(labels), 1)
    partition = _Partition(labels, links)
    order = [vertex for cell in partition.cells if len(cell) == 1 for vertex in cell]
    components = []
    for component in _components({vertex for cell in partition.cells if len(cell) > 1 for vertex in cell}, links):
        index = {vertex: position for position, vertex in enumerate(component)}
        colours = [partition.colours[vertex] for vertex in component]
        inner = [[(kind, index[other]) for kind, other in links[vertex] if other in index] for vertex in component]
        listing, best = min((_listing(option, colours, inner), option) for option in _options(colours, inner, tries))
        components.append((listing, [component[position] for position in best]))
    return order + [vertex for _, component in sorted(components) for vertex in component]


def _components(tied: set[int], links: Links) -> Iterator[list[int]]:
    """Yields the connected components of the tied vertices."""
    while tied:
        component = [tied.pop()]
        for vertex in component:  # the list grows meanwhile
            reached = tied.intersection([other for _, other in links[vertex]])
            tied -= reached
            component += reached
        yield component


def _options(colours: list[int], links: Links, tries: int) -> Iterator[list[int]]:
    """Yields a component's orders that are worth comparing. Each level divides `tries`, so the search is shallow."""
    cells: dict[int, list[int]] = defaultdict(list)
    for vertex, colour in enumerate(colours):
        cells[colour].append(vertex)
    ties = [cells[colour] for colour in sorted(cells) if len(cells[colour]) > 1]
    if not ties:
        yield sorted(range(len(colours)), key=colours.__getitem__)
    elif len(smallest := min(ties, key=len)) > tries:
        yield _Partition(colours, links).break_ties()
    else:
        for chosen in smallest:
            yield canonical_order([*colours[:chosen], -1, *colours[chosen + 1 :]], links, tries // len(smallest))


def _listing(order: list[int], colours: list[int], links: Links) -> _Listing:
    position = {vertex: index for index, vertex in enumerate(order)}
    return [(colours[vertex], sorted([(kind, position[other]) for kind, other in links[vertex]])) for vertex in order]
