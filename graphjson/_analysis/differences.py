"""Lists the differences between two graphs, in the terms of their documents."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphjson._analysis import meaning
from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.meaning import Item, Properties
from graphjson._diagnostics import quote
from graphjson._ir import Graph, Node, Tensor, label
from graphjson._os.gc import collector_paused

_OFFSETS_OF = "the offsets of "
_RADIUS = 4
#: For each of the two graphs, the key of each vertex. Only vertices with equal keys may pair.
_Keys = Sequence[Sequence[Hashable]]


@dataclass(frozen=True)
class Difference:
    """Holds one change. `port` locates its tensor, if any; `name` is empty if a link or a whole node changed."""

    owner: str
    port: str
    name: str
    before: str | None
    after: str | None

    @property
    def change(self) -> str:
        return f"{self.name} {self.before or 'none'} → {self.after or 'none'}".lstrip()

    def __str__(self) -> str:
        if not self.port and not self.name:
            return f"{self.owner}: {'added' if self.before is None else 'removed'}"
        return ": ".join(filter(None, (self.owner, self.port, self.change)))


def differences(first: Graph, second: Graph) -> list[Difference]:
    """Returns the changes from one resolved graph to another. There are none if the two mean the same."""
    with collector_paused():
        old, new = Skeleton(first), Skeleton(second)
        if old.canonical().fingerprint == new.canonical().fingerprint:
            return []
        return list(_compare(_Names(first), _Names(second), _Pairing(old, new).pairs))


class _Names:
    """Names a graph's nodes and tensors for a reader, even if they have no names of their own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        names = (quote(node.name) if node.name else f"(node {index})" for index, node in enumerate(graph.nodes))
        self.titles = {node: f"{meaning.kind(node)} {name}" for node, name in zip(graph.nodes, names, strict=True)}
        #: The node and port at which each tensor first appears; offsets go with the tensor that they belong to.
        self.homes: dict[Tensor, tuple[Node, str]] = {}
        for node in graph.nodes:
            for _, port, tensor in meaning.in_port_order(node):
                self.homes.setdefault(tensor, (node, port))
        for tensor, (node, port) in list(self.homes.items()):
            while (offsets := tensor.ragged_offset) is not None and offsets not in self.homes:
                tensor, port = offsets, _offsets_of(port, tensor)
                self.homes[offsets] = node, port

    def tensor(self, tensor: Tensor | None, node: Node, port: str) -> str | None:
        """Describes the tensor on a port: by its shape if it first appears there, and else by where it does."""
        if tensor is None:
            return None
        home, home_port = self.homes[tensor]
        if (home, home_port) == (node, port):
            return f"{label(tensor)}, {tensor.data_type} {list(tensor.dim)}"
        return f"{label(tensor)}, which is {home_port}" + ("" if home is node else f" of {self.titles[home]}")

    def offsets(self, tensor: Tensor) -> str | None:
        node, port = self.homes[tensor]
        return self.tensor(tensor.ragged_offset, node, _offsets_of(port, tensor))


def _offsets_of(port: str, tensor: Tensor) -> str:
    return _OFFSETS_OF + (label(tensor) if port.startswith(_OFFSETS_OF) else port)


def _compare(old: _Names, new: _Names, pairs: dict[Item, Item]) -> Iterator[Difference]:
    yield from _changes("context", "", meaning.of_graph(old.graph), meaning.of_graph(new.graph))
    tensors_at: dict[Node, list[tuple[str, Tensor]]] = {node: [] for node in old.graph.nodes}
    for tensor, (node, port) in old.homes.items():
        tensors_at[node].append((port, tensor))

    def changed(owner: str, port: str, item: Item) -> Iterator[Difference]:
        before, after = meaning.of_item(item, old.graph.context), meaning.of_item(pairs[item], new.graph.context)
        return _changes(owner, port, before, after)

    for node, owner in old.titles.items():
        if isinstance(twin := pairs.get(node), Node):
            yield from changed(owner, "", node)
            before, after = ({link[:2]: link[2] for link in meaning.links(item)} for item in (node, twin))
            for side, port in before | after:
                was, now = before.get((side, port)), after.get((side, port))
                if was is None or now is None or pairs.get(was) is not now:
                    yield Difference(owner, port, "", old.tensor(was, node, port), new.tensor(now, twin, port))
        else:
            yield Difference(owner, "", "", meaning.kind(node), None)
        for port, tensor in tensors_at[node]:
            if not isinstance(other := pairs.get(tensor), Tensor):
                continue
            yield from changed(owner, port, tensor)
            if ((offsets := tensor.ragged_offset) and pairs.get(offsets, offsets)) is not other.ragged_offset:
                yield Difference(owner, port, "ragged_offset", old.offsets(tensor), new.offsets(other))
    paired = set(pairs.values())
    for node, owner in new.titles.items():
        if node not in paired:
            yield Difference(owner, "", "", None, meaning.kind(node))


def _changes(owner: str, port: str, before: Properties, after: Properties) -> Iterator[Difference]:
    for name in before | after:
        if before.get(name) != after.get(name):
            yield Difference(owner, port, name, before.get(name), after.get(name))


def _surroundings(skeleton: Skeleton) -> list[list[int]]:
    """Hashes each vertex's neighbourhood, for each radius from the largest down to 0."""
    levels = [list(map(hash, skeleton.labels))]
    for _ in range(_RADIUS):
        near = levels[0]
        around = ([hash((side, port, near[other])) for side, port, other in links] for links in skeleton.links)
        levels.insert(0, [hash((own, sum(others))) for own, others in zip(near, around, strict=True)])
    return levels


class _Pairing:
    """Pairs the nodes and tensors of two graphs. Any pairing gives true differences; a good one gives few.

    Nodes whose surroundings are alike and unique pair first. Pairs then spread along the links, to neighbours that
    are alike before those that only share a tag.
    """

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
