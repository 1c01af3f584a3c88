"""Writes a graph as the newest frontend would have written it before a build."""

from dataclasses import replace

from graphjson._ir import Graph, Node, Tensor
from graphjson._ir.tensor import ExtraFields
from graphjson._passes.normalize import normalize
from graphjson._serde.json_text import render
from graphjson._serde.models import LOG_KEY
from graphjson._serde.writer import serialize


def upgraded(graph: Graph) -> bytes:
    """Returns the document of the normalized graph, with every key that the newest frontend needs."""
    graph, copies = graph.clone()
    normalize(graph)
    items: list[Node | Tensor] = [*graph.nodes, *copies.values()]
    for item in items:
        item._extra = _only_unknown(item._extra)
    graph.context = replace(graph.context, _extra=_only_unknown(graph.context._extra))
    if extra := graph._envelope.extra:
        annotations = {key: value for key, value in extra.redundant.items() if key in ("$schema", LOG_KEY)}
        graph._envelope = replace(graph._envelope, extra=replace(extra, redundant=annotations))
    return render(serialize(graph)).encode()


def _only_unknown(extra: ExtraFields | None) -> ExtraFields | None:
    return ExtraFields(unknown=extra.unknown) if extra and extra.unknown else None
