"""Writes a graph as the newest frontend would have written it before a build."""

from dataclasses import replace

from graphjson._ir import Graph
from graphjson._ir.tensor import ExtraFields
from graphjson._passes.normalize import normalize
from graphjson._serde.writer import table, write


def upgraded(graph: Graph) -> bytes:
    """The graph that its author made, with the keys that the newest frontend needs. Nothing is inferred."""
    graph, copies = graph.clone()
    normalize(graph)
    for tensor in copies.values():
        tensor._extra = _only_unknown(tensor._extra)
    for node in graph.nodes:
        node._extra = _only_unknown(node._extra)
    graph.context = replace(graph.context, _extra=_only_unknown(graph.context._extra))
    if kept := graph._envelope.extra:
        schema = {key: value for key, value in kept.redundant.items() if key == "$schema"}
        graph._envelope = replace(graph._envelope, extra=replace(kept, redundant=schema))
    return write(graph, *table(graph)).encode()


def _only_unknown(kept: ExtraFields | None) -> ExtraFields | None:
    return ExtraFields(unknown=kept.unknown) if kept and kept.unknown else None
