"""A document on its way in: its text, its JSON value, its graph, and what is wrong with it so far."""

import io
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from graphjson._diagnostics import Diagnostic, Finding, GraphError, JsonPath, any_error
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ir import Graph
from graphjson._serde import json_text, writer
from graphjson._serde.entries import shown
from graphjson._serde.file_kinds import HEAD_BYTES, file_kind
from graphjson._serde.models import VERSION
from graphjson._serde.reader import Reader
from graphjson._serde.source_map import Locator, lines_and_columns
from graphjson._support.files import StrPath
from graphjson._support.gc import collector_paused

OffsetType = Literal["int32", "int64"]
FROM_PYGRAPH = "Convert it with graphjson.from_pygraph(graph)."

#: UBJSON opens an object with the length of a key, or with a count; the other is the frontend's container for code.
_BLOB = re.compile(rb"\{([iU][\x01-\x1f]|[#$][A-Za-z])|CUDNN_FE_PYPLAN")
_OLDER_VERSION = "1.0"
#: What the document does not say, as opposed to what it says wrongly.
_LOSSES = (legacy.OFFSET_TYPE_UNKNOWN, legacy.MERGED_TENSORS, legacy.PORT_LOST)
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
    #: A plan blob has a value, but no text.
    is_blob: bool = False
    #: The bytes that were read, since a pipe gives them only once.
    data: bytes = field(default=b"", repr=False)
    _reader: Reader | None = None
    _syntax_offset: int = 0
    #: Where the entries of the table that was read lie in `value`, if it had to be upgraded.
    _origins: dict[int, JsonPath] = field(default_factory=dict)

    @property
    def is_checkable(self) -> bool:
        """Whether enough was read for checks on the graph to mean something."""
        return self._reader.has_context if self._reader else not self.findings

    def errors_in_writing(self) -> list[Finding]:
        """The errors that leave in doubt what the document says, so that it must not be rewritten."""
        if self.is_blob:
            return [legacy.PLAN_IS_NOT_TEXT.at(None, (), "this is a plan blob, not a JSON document")]
        return [finding for finding in self.findings if finding.is_error and finding.rule not in _LOSSES]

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
        if path[:1] == ("tensors",) and len(path) > 1 and isinstance(path[1], int):
            path = (*self._origins.get(path[1], path[:2]), *path[2:])
        value = self.value
        for length, step in enumerate(path):
            if not (
                step in value if isinstance(value, dict) else isinstance(value, list) and step in range(len(value))
            ):
                return path[:length]
            value = value[step]
        return path


def read_file(path: StrPath, graph: Graph, *, offset_type: OffsetType | None = None) -> Document:
    """Raises OSError if the path cannot be read."""
    with Path(path).open("rb") as stream:
        try:
            json_text.check_size(os.fstat(stream.fileno()).st_size)
        except json_text.UnreadableText as error:
            return Document(
                graph, os.fspath(path), "", findings=[_other_file(stream.read(HEAD_BYTES)) or error.finding]
            )
        return read(json_text.read_limited(stream), graph, os.fspath(path), offset_type=offset_type)


def is_pygraph(value: object) -> bool:
    return hasattr(value, "build_operation_graph")


def read_value(value: object, graph: Graph) -> Document:
    """A document that is already a Python value. Its findings have pointers, but no lines."""
    if is_pygraph(value):
        return Document(graph, findings=[structure.SYNTAX.at(None, (), "this is a live cudnn.pygraph", FROM_PYGRAPH)])
    try:
        data = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        return Document(graph, findings=[structure.SYNTAX.at(None, (), f"the value is not JSON: {error}")])
    document = read(data, graph)
    document.text = None
    return document


def read(
    data: bytes | str, graph: Graph, file: str | None = None, *, offset_type: OffsetType | None = None
) -> Document:
    """Read text, or the bytes of a file, into the empty `graph`. `offset_type` is that of offsets with no entry."""
    if offset_type not in (None, *get_args(OffsetType)):
        raise ValueError(f'offset_type must be "int32" or "int64", not {offset_type!r}')
    document = Document(graph, file, "", data=data if isinstance(data, bytes) else b"")
    with collector_paused():
        try:
            _parse(document, data)
        except json_text.UnreadableText as error:
            _explain_unreadable(document, data.encode(errors="replace") if isinstance(data, str) else data, error)
            return document
        value, document.is_json = document.value, True
        document.is_foreign = not isinstance(value, dict) or not any(key in value for key in _GRAPH_KEYS)
        if document.is_foreign:
            message = "this JSON is not a graph: it has none of the keys json_version, nodes and tensors"
            document.findings = [structure.NOT_A_GRAPH.at(None, (), message)]
        elif misfit := _format_misfit(value):
            document.findings.append(misfit)
        elif not document.findings and (value := _current(document, offset_type)):
            document._reader = Reader(value, graph)
            document.findings += document._reader.findings
            if document._origins:  # an upgraded table has no order of its own to keep
                graph._envelope = replace(graph._envelope, table_order=())
    return document


def _parse(document: Document, data: bytes | str) -> None:
    json_text.check_size(len(data))
    if isinstance(data, str) or not _BLOB.match(data):
        document.text = data.removeprefix("\ufeff") if isinstance(data, str) else json_text.decode(data)
        document.value, document.findings = json_text.parse(document.text)
        data = _listed_bytes(document.value)
    if _BLOB.match(data):
        from graphjson._serde.legacy import blobs

        document.text, document.is_blob = None, True
        document.value = blobs.decode(data)


def _explain_unreadable(document: Document, data: bytes, error: json_text.UnreadableText) -> None:
    """A parser's complaint misleads where the file was never meant to be a document."""
    if other := _other_file(data):
        document.findings, document.text = [other], ""
        return
    finding = error.finding
    if finding.rule is structure.SYNTAX and (line := _logged_graph(data)):
        advice = f"`graphjson extract` takes graphs out of a log or other text, and finds one on line {line}."
        is_general = finding.help in (structure.SYNTAX.help, json_text.IF_LOG) or not document.text
        finding = replace(finding, help=advice if is_general else f"{finding.help} {advice}")
    elif finding.rule is structure.SYNTAX and (document.file or "").lower().endswith(".log"):
        finding = replace(finding, help=json_text.IF_LOG)
    document.findings, document._syntax_offset = [finding], error.offset


def _other_file(data: bytes) -> Finding | None:
    kind = file_kind(data)
    return kind and structure.SYNTAX.at(None, (), f"this is {kind.name}, not a graph document", kind.help)


def _logged_graph(data: bytes) -> int | None:
    """The line of the first whole graph that `extract` would find."""
    from graphjson._serde.logs import Logged, scan

    return next((found.line for found in scan(io.BytesIO(data)) if isinstance(found, Logged) and found.is_whole), None)


def _listed_bytes(value: object) -> bytes:
    """In Python, the frontend's `serialize()` gives a blob as a list of numbers, which people save as JSON."""
    try:
        return bytes(value) if isinstance(value, list) else b""
    except (TypeError, ValueError):
        return b""


def _current(document: Document, offset_type: OffsetType | None) -> dict[str, Any] | None:
    """The document's value in format 2.0, or None if too much of it is lost."""
    value: dict[str, Any] = document.value
    is_unversioned = "json_version" not in value and isinstance(value.get("tensors", []), dict | None)
    is_older = is_unversioned or value.get("json_version") == _OLDER_VERSION
    if not (is_older or offset_type or document.is_blob):
        return value
    from graphjson._serde.legacy import blobs, upgrade

    draft = upgrade.upgrade(value, offset_type, is_older=is_older)
    if document.is_blob and draft.is_readable:
        blobs.drop_plan(draft)
    document.findings += draft.findings
    document._origins = draft.origins
    return draft.value if draft.is_readable else None


def _format_misfit(value: dict[str, Any]) -> Finding | None:
    version, tensors = value.get("json_version"), value.get("tensors")
    if version is None and _is_python_repr(value):
        message = "this is what repr(cudnn.pygraph) prints before the graph is lowered, which is not graph JSON"
        help = "Use graphjson.from_pygraph(graph), or call graph.key() or graph.build_operation_graph() before repr."
        return structure.NOT_A_GRAPH.at(None, (), message, help)
    if "json_version" not in value and "tensors" not in value and _has_tensors_in_nodes(value):
        message = "this is the form of cudnn-frontend 1.1 to 1.4, which lacks the context and the compute types"
        return structure.WRONG_VERSION.at(None, (), message, "Write the graph with cudnn-frontend 1.5 or later.")
    layout = VERSION if isinstance(tensors, list) else _OLDER_VERSION if isinstance(tensors, dict) else None
    is_known = version in (_OLDER_VERSION, VERSION)
    if "json_version" not in value or (is_known and layout in (None, version)):
        return None
    if is_known:
        message = f'json_version is "{version}", but the tensor table has the layout of {layout}'
        return structure.WRONG_VERSION.at(None, ("json_version",), message, f'Set json_version to "{layout}".')
    message = f'json_version is {shown(version)}, but graphjson reads "{VERSION}" and "{_OLDER_VERSION}"'
    return structure.WRONG_VERSION.at(None, ("json_version",), message)


def _first(entries: object) -> dict[str, Any]:
    if isinstance(entries, dict):
        entries = list(entries.values())
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}


def _has_tensors_in_nodes(value: dict[str, Any]) -> bool:
    node = _first(value.get("nodes"))
    return "tag" in node and isinstance(node.get("inputs"), list)


def _is_python_repr(value: dict[str, Any]) -> bool:
    node = _first(value.get("nodes"))
    return ("type" in node and "tag" not in node) or "dtype" in _first(value.get("tensors"))
