"""Reads a document from a file, text or a value, and locates findings in it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

from graphjson._diagnostics import Diagnostic, Finding, GraphError, JsonPath, any_error
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ir import Graph, Tensor
from graphjson._os.gc import collector_paused
from graphjson._serde import json_text, writer
from graphjson._serde.entries import existing_steps, quote_value
from graphjson._serde.file_kinds import HEAD_BYTES, file_kind
from graphjson._serde.logs import first_graph_line
from graphjson._serde.models import VERSION, Entry
from graphjson._serde.reader import GraphReader

OffsetType = Literal["int32", "int64"]
_OFFSET_TYPES = (None, *get_args(OffsetType))
FROM_PYGRAPH = "Convert it with graphjson.from_pygraph(graph)."

#: UBJSON opens an object with the length of a key, or with a count; the other is the frontend's container for code.
BLOB = re.compile(rb"\{([iU][\x01-\x1f]|[#$][A-Za-z])|CUDNN_FE_PYPLAN")
_LEGACY_VERSION = "1.0"
#: These errors are about information that a legacy format lost, not about the text.
_LOSSES = (legacy.OFFSET_TYPE_UNKNOWN, legacy.MERGED_TENSORS, legacy.PORT_LOST)
GRAPH_KEYS = ("json_version", "nodes", "tensors")
_ABOUT_THE_KEY = (structure.UNKNOWN_KEY, structure.UNKNOWN_PORT, structure.DUPLICATE_KEY)
_TOKEN = re.compile(r"[^\s,:]")
_read_value = json.JSONDecoder().raw_decode


@dataclass
class Document:
    """Holds a document's text, JSON value, graph and findings. With an error, the graph has what could be read."""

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
    _reader: GraphReader | None = None
    _syntax_offset: int = 0
    #: Where the entries of the table that was read lie in `value`, if it had to be upgraded.
    _origins: dict[int, JsonPath] = field(default_factory=dict)

    @property
    def is_checkable(self) -> bool:
        """Whether enough was read for checks on the graph to mean something."""
        return self._reader.has_context if self._reader else not self.findings

    def errors_in_writing(self) -> list[Finding]:
        """Returns the errors that make the document's content uncertain, so that it must not be rewritten."""
        if self.is_blob:
            return [legacy.PLAN_IS_NOT_TEXT.at(None, (), "this is a plan blob, not a JSON document")]
        return [finding for finding in self.findings if finding.is_error and finding.rule not in _LOSSES]

    def require(self) -> Graph:
        """Returns the whole graph, or raises GraphError."""
        if any_error(self.findings):
            raise GraphError(self.diagnostics(self.findings))
        return self.graph

    def diagnostics(self, findings: Iterable[Finding]) -> list[Diagnostic]:
        """Locates findings about `graph` in the file, and returns them in the file's order."""
        placed = [(finding, self._path(finding)) for finding in findings]
        if self.text is None or not placed:
            return [finding.diagnostic(path, self.file) for finding, path in placed]
        targets = [(path, finding.rule in _ABOUT_THE_KEY) for finding, path in placed]
        offsets = list(_text_offsets(self.text, targets)) if self.is_json else [self._syntax_offset] * len(placed)
        in_order = sorted(zip(offsets, placed, strict=True), key=lambda pair: pair[0])
        places = _lines_and_columns(self.text, sorted(offsets))
        return [finding.diagnostic(path, self.file, *next(places)) for _, (finding, path) in in_order]

    @cached_property
    def _node_paths(self) -> dict[object, JsonPath]:
        paths: dict[object, JsonPath] = {None: ()}
        for index, node in enumerate(self._reader.nodes if self._reader else self.graph.nodes):
            if node:
                paths[node] = ("nodes", index)
                for position, peer in enumerate(node.peer_stats):
                    paths[peer] = ("nodes", index, "peer_stats", position)
        return paths

    @cached_property
    def _tensor_paths(self) -> dict[object, JsonPath]:
        tensors = self._reader.tensors if self._reader else writer.tensor_table(self.graph)[0]
        return self._node_paths | {tensor: ("tensors", index) for index, tensor in enumerate(tensors) if tensor}

    def _path(self, finding: Finding) -> JsonPath:
        """Returns as much of the finding's path as the document holds: an inferred stride has no place in it."""
        paths = self._tensor_paths if isinstance(finding.subject, Tensor) else self._node_paths
        path = (*paths[finding.subject], *finding.path)
        if not self.is_json:
            return path
        if path[:1] == ("tensors",) and len(path) > 1 and isinstance(path[1], int):
            path = (*self._origins.get(path[1], path[:2]), *path[2:])
        return existing_steps(self.value, path)


def read_file(path: str | os.PathLike[str], graph: Graph, *, offset_type: OffsetType | None = None) -> Document:
    """Reads a file into the empty `graph`. Raises OSError if the path cannot be read."""
    with Path(path).open("rb") as stream:
        try:
            json_text.check_size(os.fstat(stream.fileno()).st_size)
        except json_text.UnreadableText as error:
            finding = _other_file(stream.read(HEAD_BYTES)) or error.finding
            return Document(graph, os.fspath(path), "", findings=[finding])
        return read(json_text.read_limited(stream), graph, os.fspath(path), offset_type=offset_type)


def is_pygraph(value: object) -> bool:
    return hasattr(value, "build_operation_graph")


def read_value(value: object, graph: Graph) -> Document:
    """Reads a document that is already a Python value. Its findings have pointers, but no lines."""
    if is_pygraph(value):
        return Document(graph, findings=[structure.SYNTAX.at(None, (), "this is a live cudnn.pygraph", FROM_PYGRAPH)])
    try:
        data = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        return Document(graph, findings=[structure.SYNTAX.at(None, (), f"the value is not JSON: {error}")])
    return replace(read(data, graph), text=None)


def read(
    data: bytes | str, graph: Graph, file: str | None = None, *, offset_type: OffsetType | None = None
) -> Document:
    """Reads text, or a file's bytes, into the empty `graph`. `offset_type` is that of offsets with no entry."""
    if offset_type not in _OFFSET_TYPES:
        raise ValueError(f'offset_type must be "int32" or "int64", not {offset_type!r}')
    document = Document(graph, file, "", data=data if isinstance(data, bytes) else b"")
    with collector_paused():
        try:
            _parse(document, data)
        except json_text.UnreadableText as error:
            _explain_unreadable(document, data.encode(errors="replace") if isinstance(data, str) else data, error)
            return document
        value, document.is_json = document.value, True
        document.is_foreign = not isinstance(value, dict) or value.keys().isdisjoint(GRAPH_KEYS)
        if document.is_foreign:
            message = "this JSON is not a graph: it has none of the keys json_version, nodes and tensors"
            document.findings = [structure.NOT_A_GRAPH.at(None, (), message)]
        elif wrong_format := _check_format(value):
            document.findings.append(wrong_format)
        elif not document.findings and (value := _upgraded_value(document, offset_type)):
            document._reader = GraphReader(value, graph)
            document.findings += document._reader.findings
            if document._origins:  # an upgraded table has no order of its own to keep
                graph._envelope = replace(graph._envelope, table_order=())
    return document


def _parse(document: Document, data: bytes | str) -> None:
    json_text.check_size(len(data))
    if isinstance(data, str) or not BLOB.match(data):
        document.text = data.removeprefix("\ufeff") if isinstance(data, str) else json_text.decode(data)
        document.value, document.findings = json_text.parse(document.text)
        data = b""
        if isinstance(document.value, list):  # people save the list of bytes that `serialize()` gives as JSON
            with suppress(TypeError, ValueError):
                data = bytes(document.value)
    if data and BLOB.match(data):
        from graphjson._serde.legacy import blobs

        document.text, document.is_blob = None, True
        document.value = blobs.read_blob(data)


def _explain_unreadable(document: Document, data: bytes, error: json_text.UnreadableText) -> None:
    """Reports why there is no JSON value. The parser's error misleads if the file is of another kind."""
    if other := _other_file(data):
        document.findings, document.text = [other], ""
        return
    finding = error.finding
    if finding.rule is structure.SYNTAX and (line := first_graph_line(data)):
        advice = f"`graphjson extract` takes graphs out of a log or other text, and finds one on line {line}."
        is_general = finding.help in (structure.SYNTAX.help, json_text.IF_LOG) or not document.text
        finding = replace(finding, help=advice if is_general else f"{finding.help} {advice}")
    elif finding.rule is structure.SYNTAX and (document.file or "").lower().endswith(".log"):
        finding = replace(finding, help=json_text.IF_LOG)
    document.findings, document._syntax_offset = [finding], error.offset


def _other_file(data: bytes) -> Finding | None:
    kind = file_kind(data)
    return kind and structure.SYNTAX.at(None, (), f"this is {kind.name}, not a graph document", kind.help)


def _upgraded_value(document: Document, offset_type: OffsetType | None) -> Entry | None:
    """Returns the document's value in format 2.0, or None if too much of it is lost."""
    value: Entry = document.value
    is_unversioned = "json_version" not in value and isinstance(value.get("tensors", []), dict | None)
    is_legacy = is_unversioned or value.get("json_version") == _LEGACY_VERSION
    if not (is_legacy or offset_type or document.is_blob):
        return value
    from graphjson._serde.legacy import upgrade

    draft = upgrade(value, offset_type, is_legacy=is_legacy, is_blob=document.is_blob)
    document.findings += draft.findings
    document._origins = draft.origins
    return draft.value if draft.is_readable else None


def _check_format(value: Entry) -> Finding | None:
    version, tensors = value.get("json_version"), value.get("tensors")
    layout = VERSION if isinstance(tensors, list) else _LEGACY_VERSION if isinstance(tensors, dict) else None
    is_known = version in (_LEGACY_VERSION, VERSION)
    if is_known and layout in (None, version):
        return None
    node = _first(value.get("nodes"))
    if version is None and (("type" in node and "tag" not in node) or "dtype" in _first(tensors)):
        message = "this is what repr(cudnn.pygraph) prints before the graph is lowered, which is not graph JSON"
        help = "Use graphjson.from_pygraph(graph), or call graph.key() or graph.build_operation_graph() before repr."
        return structure.NOT_A_GRAPH.at(None, (), message, help)
    if value.keys().isdisjoint({"json_version", "tensors"}) and "tag" in node and isinstance(node.get("inputs"), list):
        message = "this is the form of cudnn-frontend 1.1 to 1.4, which lacks the context and the compute types"
        return structure.WRONG_VERSION.at(None, (), message, "Write the graph with cudnn-frontend 1.5 or later.")
    if "json_version" not in value:
        return None
    if is_known:
        message = f'json_version is "{version}", but the tensor table has the layout of {layout}'
        return structure.WRONG_VERSION.at(None, ("json_version",), message, f'Set json_version to "{layout}".')
    message = f'json_version is {quote_value(version)}, but graphjson reads "{VERSION}" and "{_LEGACY_VERSION}"'
    return structure.WRONG_VERSION.at(None, ("json_version",), message)


def _first(entries: object) -> Entry:
    if isinstance(entries, dict):
        entries = list(entries.values())
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}


def _text_offsets(text: str, targets: Iterable[tuple[JsonPath, bool]]) -> Iterator[int]:
    """Yields where each path's value starts in valid JSON, or with True its key. A repeated key means its last use."""
    members = cache(partial(_members, text))
    for path, of_key in targets:
        key = value = _next_token(text, 0)
        for step in path:
            key, value = members(value)[step]
        yield key if of_key else value


def _next_token(text: str, offset: int) -> int:
    return next(_TOKEN.finditer(text, offset)).start()


def _members(text: str, start: int) -> dict[str | int, tuple[int, int]]:
    """Returns the offsets of the key and the value of each member of the object or array at `start`."""
    members: dict[str | int, tuple[int, int]] = {}
    key = _next_token(text, start + 1)
    while text[key] not in "]}":
        step, end = _read_value(text, key) if text[start] == "{" else (len(members), key)
        members[step] = key, (value := _next_token(text, end))
        key = _next_token(text, _read_value(text, value)[1])
    return members


def _lines_and_columns(text: str, ascending_offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yields each offset's line and column, from 1, in one pass over the text."""
    line, line_start, previous = 1, 0, 0
    for offset in ascending_offsets:
        line += text.count("\n", previous, offset)
        line_start, previous = text.rfind("\n", previous, offset) + 1 or line_start, offset
        yield line, offset - line_start + 1
