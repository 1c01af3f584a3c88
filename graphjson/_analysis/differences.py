"""What differs between two graphs, in the words of their documents."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphjson._analysis import meaning
from graphjson._analysis.canonical import Skeleton
from graphjson._analysis.meaning import Part, Properties
from graphjson._analysis.pairing import pair_parts
from graphjson._diagnostics import quote
from graphjson._ir import Graph, Node, Tensor, label
from graphjson._support.gc import collector_paused

_OFFSETS_OF = "the offsets of "


@dataclass(frozen=True)
class Difference:
    """`port` is where the tensor lies, if it is about one. `name` is empty if a link, or a whole node, has changed."""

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
    """From one resolved graph to another; none if they mean the same."""
    with collector_paused():
        skeletons = Skeleton(first), Skeleton(second)
        if len({skeleton.canonical().fingerprint for skeleton in skeletons}) == 1:
            return []
        return list(_compare(_Places(first), _Places(second), pair_parts(*skeletons)))


class _Places:
    """How to point a reader at the parts of a graph, which need have no names."""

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
        """A tensor as seen from a port: its shape if it is new there, and else where it comes from."""
        if tensor is None:
            return None
        home, home_port = self.homes[tensor]
        if (home, home_port) == (node, port):
            return f"{label(tensor)}, {tensor.data_type} {list(tensor.dim)}"
        return f"{label(tensor)}, which is {home_port}" + ("" if home is node else f" of {self.titles[home]}")


def _title(node: Node, index: int) -> str:
    return f"{meaning.kind(node)} {quote(node.name) if node.name else f'(node {index})'}"


def _offsets_of(port: str, tensor: Tensor) -> str:
    return _OFFSETS_OF + (label(tensor) if port.startswith(_OFFSETS_OF) else port)


def _compare(old: _Places, new: _Places, pairs: dict[Part, Part]) -> Iterator[Difference]:
    yield from _changes("context", "", meaning.of_graph(old.graph), meaning.of_graph(new.graph))
    tensors_at: dict[Node, list[tuple[str, Tensor]]] = {node: [] for node in old.graph.nodes}
    for tensor, (node, port) in old.homes.items():
        tensors_at[node].append((port, tensor))
    old_context, new_context = old.graph.context, new.graph.context

    for node, owner in old.titles.items():
        if isinstance(twin := pairs.get(node), Node):
            yield from _changes(owner, "", meaning.of_node(node, old_context), meaning.of_node(twin, new_context))
            before, after = ({link[:2]: link[2] for link in meaning.links(part)} for part in (node, twin))
            for key in before | after:
                if key not in before or key not in after or pairs.get(before[key]) is not after[key]:
                    port = key[1]
                    yield Difference(
                        owner, port, "", old.tensor(before.get(key), node, port), new.tensor(after.get(key), twin, port)
                    )
        else:
            yield Difference(owner, "", "", meaning.kind(node), None)
        for port, tensor in tensors_at[node]:
            if not isinstance(other := pairs.get(tensor), Tensor):
                continue
            yield from _changes(
                owner, port, meaning.of_tensor(tensor, old_context), meaning.of_tensor(other, new_context)
            )
            offsets, other_offsets = tensor.ragged_offset, other.ragged_offset
            if (offsets and pairs.get(offsets, offsets)) is not other_offsets:
                home, home_port = new.homes[other]
                yield Difference(
                    owner, port, "ragged_offset",
                    old.tensor(offsets, node, _offsets_of(port, tensor)),
                    new.tensor(other_offsets, home, _offsets_of(home_port, other)),
                )  # fmt: skip
    paired = set(pairs.values())
    for node, owner in new.titles.items():
        if node not in paired:
            yield Difference(owner, "", "", None, meaning.kind(node))


def _changes(owner: str, port: str, before: Properties, after: Properties) -> Iterator[Difference]:
    for name in before | after:
        if before.get(name) != after.get(name):
            yield Difference(owner, port, name, before.get(name), after.get(name))
