"""Which part of one graph stands for which part of another that differs from it.

Any pairing gives a true list of differences; a good one gives a short list. Nodes whose surroundings are alike and
unique pair first, and pairs then spread along the links, to parts that are alike before those that are only of a kind.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator

from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.meaning import Part
from graphjson._ir import Node

_RADIUS = 4
#: Gives a vertex its key; the first argument is 0 or 1, for its graph.
_Key = Callable[[int, int], Hashable]


def pair_parts(first: Skeleton, second: Skeleton) -> dict[Part, Part]:
    pairs = _Pairing(first, second).pairs
    return {first.parts[vertex]: second.parts[other] for vertex, other in pairs.items()}


def _surroundings(skeleton: Skeleton) -> list[list[int]]:
    """For each distance, from the largest down to 0, a hash of all that lies so near to each vertex."""
    levels = [list(map(hash, skeleton.labels))]
    for _ in range(_RADIUS):
        near = levels[0]
        around = ([hash((side, port, near[other])) for side, port, other in links] for links in skeleton.links)
        levels.insert(0, [hash((own, sum(others))) for own, others in zip(near, around, strict=True)])
    return levels


class _Pairing:
    def __init__(self, first: Skeleton, second: Skeleton) -> None:
        self._graphs = first, second
        self._taken: tuple[set[int], set[int]] = set(), set()
        self.pairs: dict[int, int] = {}
        #: Pairs that have yet to spread to the neighbours that are alike, and to those that are of a kind.
        self._fresh: deque[tuple[int, int]] = deque()
        self._stale: deque[tuple[int, int]] = deque()

        levels = zip(_surroundings(first), _surroundings(second), strict=True)
        self._alike: list[_Key] = [_looked_up(level) for level in levels]
        nodes = range(len(first.graph.nodes)), range(len(second.graph.nodes))
        for key in self._alike:
            for left, right in self._groups(nodes, key):
                if len(left) == len(right) == 1:
                    self._pair(*left, *right)
            self._spread(loosely=False)
        for key in (*self._alike, self._kind):
            self._spread(loosely=True)
            for left, right in self._groups(nodes, key):
                for vertex, other in zip(self._free(0, left), self._free(1, right), strict=False):
                    self._pair(vertex, other)
                    self._spread(loosely=False)
        self._spread(loosely=True)

    def _kind(self, graph: int, vertex: int) -> str | None:
        part = self._graphs[graph].parts[vertex]
        return part.tag if isinstance(part, Node) else None

    def _free(self, graph: int, vertices: Iterable[int]) -> Iterator[int]:
        return (vertex for vertex in vertices if vertex not in self._taken[graph])

    def _groups(self, vertices: Iterable[Iterable[int]], key: _Key) -> Iterable[tuple[list[int], list[int]]]:
        """The free vertices of both graphs, by key."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for graph, members in enumerate(vertices):
            for vertex in self._free(graph, members):
                groups.setdefault(key(graph, vertex), ([], []))[graph].append(vertex)
        return groups.values()

    def _pair(self, vertex: int, other: int) -> None:
        self.pairs[vertex] = other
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
                for key in self._alike if is_fresh else (self._kind,):
                    for left, right in self._groups(neighbours, key):
                        for vertex, other in zip(left, right, strict=False):
                            self._pair(vertex, other)


def _looked_up(keys: tuple[list[int], list[int]]) -> _Key:
    return lambda graph, vertex: keys[graph][vertex]
