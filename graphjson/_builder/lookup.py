"""Finds a graph's tensors by name or uid."""

from graphjson._diagnostics import closest, did_you_mean, listing, quote
from graphjson._ir import Graph, Tensor
from graphjson._ir.graph import reachable, uids

_MOST_LISTED = 8


def matches(graph: Graph, key: str | int) -> dict[Tensor, int]:
    """Returns the tensors with this name or uid, and the uid that each has in the graph's document."""
    table = uids(reachable(graph, peer_stats=True))
    return {tensor: uid for tensor, uid in table.items() if key == (tensor.name or None) or key == uid}


def find(graph: Graph, key: str | int) -> Tensor:
    found = matches(graph, key)
    if len(found) == 1:
        return next(iter(found))
    if not isinstance(key, str):
        raise KeyError(f"{len(found) or 'no'} tensors have the uid {key!r}")
    if found:
        choices = listing(sorted(found.values())[:_MOST_LISTED], "or")
        raise KeyError(f"{len(found)} tensors are named {quote(key)}; use a uid, such as {choices}")
    names = (tensor.name for tensor in graph.tensors)
    raise KeyError(f"no tensor is named {quote(key)}{did_you_mean(closest(key, names))}")


def offsets_first(graph: Graph) -> list[Tensor]:
    """Returns the tensors, each after its ragged offsets."""
    ordered: dict[Tensor, None] = {}
    for tensor in reachable(graph, peer_stats=True):
        chain: dict[Tensor, None] = {}
        link: Tensor | None = tensor
        while link and link not in ordered and link not in chain:
            chain[link] = None
            link = link.ragged_offset
        ordered.update(dict.fromkeys(reversed(chain)))
    return list(ordered)
