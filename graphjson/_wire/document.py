"""A document on its way in: its text, its JSON value, its graph, and what is wrong with it so far."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from graphjson._diagnostics import Diagnostic, Finding, GraphError, JsonPath, any_error
from graphjson._files import StrPath
from graphjson._gc import collector_paused
from graphjson._graph import Graph
from graphjson._rules import structure
from graphjson._wire import text, writer
from graphjson._wire.faults import shown
from graphjson._wire.models import VERSION
from graphjson._wire.positions import Locator, lines_and_columns
from graphjson._wire.reader import Reader

_GRAPH_KEYS = ("json_version", "nodes", "tensors")
_ABOUT_THE_KEY = (structure.UNKNOWN_KEY, structure.UNKNOWN_PORT, structure.DUPLICATE_KEY)


@dataclass
class Document:
    """`graph` is filled with what could be read: all of it, unless `findings` holds an error."""

    graph: Graph
    file: str | None = None
    text: str | None = None
    value: Any = None
    findings: list[Finding] = field(default_factory=list)
    #: Whether the input was JSON at all, and if so whether it had none of a graph's keys.
    is_json: bool = False
    is_foreign: bool = False
    _reader: Reader | None = None
    _syntax_offset: int = 0

    @property
    def is_checkable(self) -> bool:
        """Whether enough was read for checks on the graph to mean something."""
        return self._reader.has_context if self._reader else not self.findings

    def errors_in_writing(self) -> list[Finding]:
        """The errors that leave in doubt what the document says, so that it must not be rewritten."""
        return [finding for finding in self.findings if finding.is_error]

    def require(self) -> Graph:
        """The whole graph, or a GraphError."""
        if any_error(self.findings):
            raise GraphError(self.diagnostics(self.findings))
        return self.graph

    def diagnostics(self, findings: Iterable[Finding]) -> list[Diagnostic]:
        """The findings, placed in the file and in its order. Their subjects belong to `graph`."""
        placed = [(finding, self._path(finding)) for finding in findings]
        if self.text is None or not placed:
            return [finding.diagnostic(path, self.file) for finding, path in placed]
        locator = Locator(self.text)
        offsets = [
            locator.offset(path, of_key=finding.rule in _ABOUT_THE_KEY) if self.is_json else self._syntax_offset
            for finding, path in placed
        ]
        places = lines_and_columns(self.text, offsets)
        in_order = sorted(zip(offsets, placed, strict=True), key=lambda pair: pair[0])
        return [finding.diagnostic(path, self.file, *places[offset]) for offset, (finding, path) in in_order]

    @cached_property
    def _entry_paths(self) -> dict[object, JsonPath]:
        tensors = self._reader.tensors if self._reader else writer.table(self.graph)[0]
        nodes = self._reader.nodes if self._reader else self.graph.nodes
        paths: dict[object, JsonPath] = {}
        for index, node in enumerate(nodes):
            paths[node] = ("nodes", index)
            for position, peer in enumerate(node.peer_stats if node else ()):
                paths[peer] = ("nodes", index, "peer_stats", position)
        return paths | {tensor: ("tensors", index) for index, tensor in enumerate(tensors)} | {None: ()}

    def _path(self, finding: Finding) -> JsonPath:
        """Where the finding lies, cut back to what the document holds: an inferred stride has no place of its own."""
        path = finding.path if finding.subject is None else (*self._entry_paths[finding.subject], *finding.path)
        if not self.is_json:
            return path
        value = self.value
        for length, step in enumerate(path):
            if not (
                step in value if isinstance(value, dict) else isinstance(value, list) and step in range(len(value))
            ):
                return path[:length]
            value = value[step]
        return path


def read_file(path: StrPath, graph: Graph) -> Document:
    """Raises OSError if the path cannot be read."""
    with Path(path).open("rb") as stream:
        try:
            text.check_size(os.fstat(stream.fileno()).st_size)
        except text.UnreadableText as error:
            return Document(graph, os.fspath(path), "", findings=[error.finding])
        return read(text.read_limited(stream), graph, os.fspath(path))


def read_value(value: object, graph: Graph) -> Document:
    """A document that is already a Python value. Its findings have pointers, but no lines."""
    try:
        data = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        return Document(graph, findings=[structure.SYNTAX.at(None, (), f"the value is not JSON: {error}")])
    document = read(data, graph)
    document.text = None
    return document


def read(data: bytes | str, graph: Graph, file: str | None = None) -> Document:
    """Read text, or the bytes of a file, into the empty `graph`."""
    document = Document(graph, file, "")
    with collector_paused():
        try:
            text.check_size(len(data))
            document.text = data.removeprefix("\ufeff") if isinstance(data, str) else text.decode(data)
            document.value, document.findings = text.parse(document.text)
        except text.UnreadableText as error:
            document.findings, document._syntax_offset = [error.finding], error.offset
            return document
        value, document.is_json = document.value, True
        document.is_foreign = not isinstance(value, dict) or not any(key in value for key in _GRAPH_KEYS)
        if document.is_foreign:
            message = "this JSON is not a graph: it has none of the keys json_version, nodes and tensors"
            document.findings = [structure.NOT_A_GRAPH.at(None, (), message)]
        elif misfit := _format_misfit(value):
            document.findings.append(misfit)
        elif not document.findings:
            document._reader = Reader(value, graph)
            document.findings += document._reader.findings
    return document


def _format_misfit(value: dict[str, Any]) -> Finding | None:
    version, tensors = value.get("json_version"), value.get("tensors")
    if version is None and _is_python_repr(value):
        message = "this is what repr(cudnn.pygraph) prints before the graph is lowered, which is not graph JSON"
        help = "Call graph.key() or graph.build_operation_graph() first, and then take repr(graph)."
        return structure.NOT_A_GRAPH.at(None, (), message, help)
    layout = {list: VERSION, dict: "1.0"}.get(type(tensors))
    if "json_version" not in value or version == (layout or VERSION) == VERSION:
        return None
    if version in ("1.0", VERSION) and layout not in (None, version):
        message = f'json_version is "{version}", but the tensor table has the layout of {layout}'
        return structure.WRONG_VERSION.at(None, ("json_version",), message, f'Set json_version to "{layout}".')
    message = f'json_version is {shown(version)}, but graphjson reads "{VERSION}"'
    return structure.WRONG_VERSION.at(None, ("json_version",), message)


def _is_python_repr(value: dict[str, Any]) -> bool:
    nodes, tensors = value.get("nodes"), value.get("tensors")
    if isinstance(tensors, dict):
        tensors = list(tensors.values())
    first_node = nodes[0] if isinstance(nodes, list) and nodes and isinstance(nodes[0], dict) else {}
    first_tensor = tensors[0] if isinstance(tensors, list) and tensors and isinstance(tensors[0], dict) else {}
    return ("type" in first_node and "tag" not in first_node) or "dtype" in first_tensor
