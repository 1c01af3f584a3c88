"""Writes a graph as the newest frontend would have written it before a build."""

from dataclasses import replace

from graphjson._ir.graph import Graph
from graphjson._ir.tensor import Kept
from graphjson._passes.normalize import restore
from graphjson._serde.writer import table, write


def upgraded(graph: Graph) -> bytes:
    """The graph that its author made, with the keys that the newest frontend needs. Nothing is inferred."""
    graph, copies = graph.clone()
    restore(graph)
    for tensor in copies.values():
        tensor._kept = _only_unknown(tensor._kept)
    for node in graph.nodes:
        node._kept = _only_unknown(node._kept)
    graph.context = replace(graph.context, _kept=_only_unknown(graph.context._kept))
    if kept := graph._envelope.kept:
        schema = {key: value for key, value in kept.redundant.items() if key == "$schema"}
        graph._envelope = replace(graph._envelope, kept=replace(kept, redundant=schema))
    return write(graph, *table(graph)).encode()


def _only_unknown(kept: Kept | None) -> Kept | None:
    return Kept(unknown=kept.unknown) if kept and kept.unknown else None
