"""Pairs the nodes and tensors of two graphs that differ.

Any pairing gives a true list of differences; a good one gives a short list. Nodes whose surroundings are alike and
unique pair first. Pairs then spread along the links, to neighbours that are alike before those that only share a tag.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence

from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.meaning import Item
from graphjson._ir import Node

_RADIUS = 4
#: For each of the two graphs, the key of each vertex. Only vertices with equal keys may pair.
_Keys = Sequence[Sequence[Hashable]]


def _surroundings(skeleton: Skeleton) -> list[list[int]]:
    """Hashes each vertex's neighbourhood, for each radius from the largest down to 0."""
    levels = [list(map(hash, skeleton.labels))]
    for _ in range(_RADIUS):
        near = levels[0]
        around = ([hash((side, port, near[other])) for side, port, other in links] for links in skeleton.links)
        levels.insert(0, [hash((own, sum(others))) for own, others in zip(near, around, strict=True)])
    return levels


class Pairing:
    def __init__(self, first: Skeleton, second: Skeleton) -> None:
        self._graphs = first, second
        self._taken: tuple[set[int], set[int]] = set(), set()
        self.pairs: dict[Item, Item] = {}
        #: Pairs that have yet to spread to the neighbours that are alike, and to those that share a tag.
        self._fresh: deque[tuple[int, int]] = deque()
        self._stale: deque[tuple[int, int]] = deque()

        self._alike: list[_Keys] = list(zip(_surroundings(first), _surroundings(second), strict=True))
        self._tags = [[item.tag if isinstance(item, Node) else None for item in graph.items] for graph in self._graphs]
        nodes = range(len(first.graph.nodes)), range(len(second.graph.nodes))
        for key in self._alike:
            for left, right in self._groups(nodes, key):
                if len(left) == len(right) == 1:
                    self._pair(*left, *right)
            self._spread(loosely=False)
        for key in (*self._alike, self._tags):
            self._spread(loosely=True)
            for left, right in self._groups(nodes, key):
                for vertex, other in zip(self._free(0, left), self._free(1, right), strict=False):
                    self._pair(vertex, other)
                    self._spread(loosely=False)
        self._spread(loosely=True)

    def _free(self, graph: int, vertices: Iterable[int]) -> Iterator[int]:
        return (vertex for vertex in vertices if vertex not in self._taken[graph])

    def _groups(self, vertices: Iterable[Iterable[int]], key: _Keys) -> Iterable[tuple[list[int], list[int]]]:
        """Groups the unpaired vertices of both graphs by key."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for graph, members in enumerate(vertices):
            for vertex in self._free(graph, members):
                groups.setdefault(key[graph][vertex], ([], []))[graph].append(vertex)
        return groups.values()

    def _pair(self, vertex: int, other: int) -> None:
        self.pairs[self._graphs[0].items[vertex]] = self._graphs[1].items[other]
        self._taken[0].add(vertex)
        self._taken[1].add(other)
        self._fresh.append((vertex, other))

    def _spread(self, *, loosely: bool) -> None:
        while self._fresh or (loosely and self._stale):
            is_fresh = bool(self._fresh)
            pair = (self._fresh or self._stale).popleft()
            if is_fresh:
                self._stale.append(pair)
            by_port: dict[tuple[str, str], tuple[list[int], list[int]]] = {}
            for graph, vertex in enumerate(pair):
                for side, port, other in self._graphs[graph].links[vertex]:
                    if other not in self._taken[graph]:
                        by_port.setdefault((side, port), ([], []))[graph].append(other)
            # A producer, or the tensor on a port, is surer than one reader among many.
            for neighbours in sorted(by_port.values(), key=lambda sides: len(sides[0])):
                for key in self._alike if is_fresh else (self._tags,):
                    for left, right in self._groups(neighbours, key):
                        for vertex, other in zip(left, right, strict=False):
                            self._pair(vertex, other)
