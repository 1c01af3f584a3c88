"""Reads the graph in a plan blob. Of the plan beside it, only the operations are read, and no code is loaded."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any

from graphjson._diagnostics import any_error, listing
from graphjson._diagnostics.rules import legacy
from graphjson._importers.opgraph.restoring import restore_callbacks
from graphjson._ir import Graph
from graphjson._ops.attention.score_mod import WITH_SCORE_MOD, may_hide_callback
from graphjson._serde.json_text import MAX_DEPTH, UnreadableText
from graphjson._serde.legacy.draft import Draft, linked, ports, string_at
from graphjson._serde.models import PLAN_KEYS, Entry
from graphjson._serde.reader import GraphReader
from graphjson._serde.writer import serialize

_MOST_LISTED = 8
_NUMBERS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_CONSTANTS = {"Z": None, "T": True, "F": False}


def read_blob(data: bytes) -> Entry:
    """Returns the blob's JSON value, or raises UnreadableText."""
    if not data.startswith(b"{"):
        message = "this is a CUDNN_FE_PYPLAN container, which holds native code and no graph; it is not opened"
        raise UnreadableText(legacy.UNREADABLE_PLAN, message)
    reader = UbjsonReader(data)
    value: Entry = reader.value(reader.marker(), 0)
    if reader.offset < len(data):
        raise _damaged(f"it goes on after its end, at byte {reader.offset}")
    if not value.get("nodes"):
        raise UnreadableText(legacy.UNREADABLE_PLAN, "the plan blob was saved without its graph: it has no nodes")
    return value


def _damaged(cause: str) -> UnreadableText:
    message = f"the plan blob is damaged: {cause}"
    return UnreadableText(legacy.UNREADABLE_PLAN, message, "Save it again, in binary mode.")


def drop_plan(draft: Draft) -> None:
    """Removes the plan's keys, after learning from them what the graph's own keys do not say."""
    plan = {key: draft.value.pop(key) for key in list(draft.value) if key in PLAN_KEYS or key.endswith("_by_values")}
    graph = _with_callbacks(draft, plan)
    table, nodes = draft.table(), [node for _, node in draft.entries("nodes")]

    # On backends before 9.22 a slice is an alias of its input, which the build makes a real tensor.
    aliases = _uids([target for _, target in _pairs(plan.get("variant_pack_replacements"))])
    read = {uid for node in nodes for port, uid in linked(node).items() if port in ports(node, "inputs")}
    for node in nodes:
        if node.get("tag") == "SLICE" and (uid := linked(node).get("Y")) in read and uid in aliases and uid in table:
            table[uid]["is_virtual"] = True

    known = table.keys() | aliases | _uids([peer.get("uid") for peer in draft.peers()])
    for key in plan:
        if key == "workspace_modifications" or key.endswith("_by_values"):
            known |= _uids(plan[key])
    if unknown := sorted(_uids(plan.get("variant_pack_uids")) - known):
        cause = "a score callback" + " or ragged offsets" * draft.written_before(12000)
        message = f"the plan binds uid {listing(unknown[:_MOST_LISTED])}, which the graph lacks: it had {cause}"
        draft.findings.append(legacy.BINDS_MORE.at(None, ("variant_pack_uids",), message))
        if graph and not draft.written_before(12000):
            for read_node, entry in zip(graph.nodes, nodes, strict=True):
                if may_hide_callback(read_node):
                    entry |= {"tag": WITH_SCORE_MOD[read_node.tag].tag, "score_mod": None}
                    entry |= {"score_mod_bprop": []} if read_node.op.is_backward else {}


def _with_callbacks(draft: Draft, plan: Entry) -> Graph | None:
    """Adds the callbacks that cuDNN's part of the plan shows. Returns the graph, if it has attention."""
    if not any(string_at(node, "tag") in WITH_SCORE_MOD for _, node in draft.entries("nodes")):
        return None
    if any_error(GraphReader(draft.value, graph := Graph()).findings):
        return None
    try:
        operations = json.loads(plan["cudnn_backend_data"].rstrip("\0"))["operationGraph"]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return graph
    known, values = draft.table(), plan.get("pass_by_values")
    if restore_callbacks(graph, operations, has_same_uids=True):
        written = serialize(graph)
        for entry in (entry for entry in written["tensors"] if entry["uid"] not in known):
            if entry["is_pass_by_value"] and isinstance(values, dict) and "has_compile_time_constant" not in entry:
                entry["pass_by_value"] = values.get(str(entry["uid"]))
            draft.value["tensors"].append(entry)
        draft.value["nodes"] = written["nodes"]
    return graph


def _pairs(array: object) -> list[list[Any]]:
    return [pair for pair in array if isinstance(pair, list) and len(pair) == 2] if isinstance(array, list) else []


def _uids(members: object) -> set[int]:
    """Returns the uids in an array, or the keys of a map, which is written as an object or as an array of pairs."""
    if isinstance(members, dict):
        return {int(key) for key in members if key.removeprefix("-").isdecimal() and len(key) <= 20}
    keys = [*members, *(key for key, _ in _pairs(members))] if isinstance(members, list) else []
    return {key for key in keys if type(key) is int}


class UbjsonReader:
    """Reads Universal Binary JSON, in time and memory that the input's size bounds."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def _take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._data):
            raise _damaged(f"it is truncated after {len(self._data)} bytes")
        return self._data[start : self.offset]

    def _skips(self, marker: bytes) -> bool:
        found = self._data.startswith(marker, self.offset)
        self.offset += found
        return found

    def _error(self, what: str) -> UnreadableText:
        return _damaged(f"it has {what} before byte {self.offset}")

    def marker(self) -> str:
        while self._skips(b"N"):  # padding
            pass
        return chr(self._take(1)[0])

    def _length(self) -> int:
        marker = self.marker()
        length: int = self.value(marker, 0) if marker in "iUIlL" else -1
        if length < 0:
            raise self._error("an invalid length")
        return length

    def _text(self) -> str:
        return self._take(self._length()).decode(errors="replace")

    def value(self, marker: str, depth: int) -> Any:
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker in _NUMBERS:
            (number,) = struct.unpack(_NUMBERS[marker], self._take(struct.calcsize(_NUMBERS[marker])))
            return number if math.isfinite(number) else None  # as the frontend writes it in JSON
        if marker in "SC":
            return self._text() if marker == "S" else chr(self._take(1)[0])
        if marker == "H":  # digits; the frontend needs it only for a gid past 2^63
            if not (digits := self._text()).isdecimal() or len(digits) > 20:
                raise self._error("an invalid number")
            return int(digits)
        if marker not in "[{":
            raise self._error(f"the unknown marker {marker!a}")
        if depth >= MAX_DEPTH:
            raise self._error(f"nesting deeper than the limit of {MAX_DEPTH}")
        if marker == "[":
            return [self.value(typed or self.marker(), depth + 1) for typed in self._members(b"]")]
        members = {}
        for typed in self._members(b"}"):
            if (key := self._text()) in members:
                raise self._error("a repeated key")
            members[key] = self.value(typed or self.marker(), depth + 1)
        return members

    def _members(self, end: bytes) -> Iterator[str | None]:
        """Yields for each member of a container the marker that they all share, if there is one."""
        typed = self.marker() if self._skips(b"$") else None
        if typed in _CONSTANTS:
            raise self._error("a container of values that take no bytes")
        if self._skips(b"#"):
            yield from (typed for _ in range(self._length()))
        else:
            while not self._skips(end):
                yield typed
