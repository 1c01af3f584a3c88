"""The public functions that read, write and validate graphs."""

import os
from collections.abc import Mapping

from graphjson._builder.graph import Graph
from graphjson._diagnostics import Diagnostic, GraphError
from graphjson._ir.graph import reachable
from graphjson._ir.links import duplicate_uids, offset_cycles
from graphjson._os.files import StrPath, write_atomically
from graphjson._os.gc import collector_paused
from graphjson._serde.document import FROM_PYGRAPH, Document, OffsetType, is_pygraph, read, read_file, read_value
from graphjson._serde.json_text import render
from graphjson._serde.originals import require_replaceable
from graphjson._serde.writer import serialize
from graphjson._verify import check_graph


def load(path: StrPath, *, offset_type: OffsetType | None = None) -> Graph:
    """Reads a document of any version, or a plan blob. Nothing is inferred.

    Args:
        path: The file.
        offset_type: The type of the ragged offsets that a legacy format did not record.

    Returns:
        The graph. It may still be invalid, which `validate` tells.

    Raises:
        GraphError: The document cannot be linked into a graph.
        OSError: The file cannot be read.
    """
    graph = Graph()
    with collector_paused():  # until the parsed JSON is freed, so that it is never scanned
        read_file(path, graph, offset_type=offset_type).require()
    return graph


def loads(text: str | bytes, *, offset_type: OffsetType | None = None) -> Graph:
    """Does what `load` does, with a document's text or bytes in place of a path."""
    graph = Graph()
    read(text, graph, offset_type=offset_type).require()
    return graph


def dumps(graph: Graph) -> str:
    """Returns the graph as a document of format 2.0. Tensors with no uid get one in the document only.

    Raises:
        GraphError: Two tensors claim one uid, or ragged offsets form a cycle.
    """
    if is_pygraph(graph):
        raise TypeError(f"expected a Graph, not a cudnn.pygraph. {FROM_PYGRAPH}")
    with collector_paused():
        tensors = reachable(graph, peer_stats=True)
        if broken := [*duplicate_uids(tensors), *offset_cycles(tensors)]:
            raise GraphError(Document(graph).diagnostics(broken))
        return render(serialize(graph))


def dump(graph: Graph, path: StrPath) -> None:
    """Writes `dumps(graph)` to a file as UTF-8. After a GraphError or an OSError, the file is as it was.

    Raises:
        FileExistsError: The file is a log or a plan blob.
    """
    require_replaceable(path)
    write_atomically(path, dumps(graph).encode())


def validate(graph: Graph | StrPath | Mapping[str, object]) -> list[Diagnostic]:
    """Checks a graph, the document at a path, or a parsed document. It needs no GPU.

    Returns:
        Every error, warning and note. A bad graph never raises.

    Raises:
        OSError: The path cannot be read.
    """
    return check_graph(document_of(graph)).diagnostics()


def document_of(source: Graph | StrPath | Mapping[str, object]) -> Document:
    if isinstance(source, Graph):
        return Document(source)
    return read_file(source, Graph()) if isinstance(source, str | os.PathLike) else read_value(source, Graph())
