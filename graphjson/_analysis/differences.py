"""Lists the differences between two graphs, in the terms of their documents."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphjson._analysis import meaning
from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.meaning import Item, Properties
from graphjson._analysis.pairing import Pairing
from graphjson._diagnostics import quote
from graphjson._ir import Graph, Node, Tensor, label
from graphjson._support.gc import collector_paused

_OFFSETS_OF = "the offsets of "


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
        return list(_compare(_Names(first), _Names(second), Pairing(old, new).pairs))


class _Names:
    """Names a graph's nodes and tensors for a reader, even if they have no names of their own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.titles = {node: _title(node, index) for index, node in enumerate(graph.nodes)}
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


def _title(node: Node, index: int) -> str:
    return f"{meaning.kind(node)} {quote(node.name) if node.name else f'(node {index})'}"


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
