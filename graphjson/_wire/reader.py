"""The deserializer: from a JSON value in format 2.0 to a linked graph."""

import marshal
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from graphjson._diagnostics import Finding, JsonPath, quote
from graphjson._graph import NEWEST_FRONTEND, Context, Envelope, Graph, reachable
from graphjson._links import duplicate_uid, offset_cycles
from graphjson._ops import KINDS, Opaque
from graphjson._ops.base import Node, Op
from graphjson._rules import ragged, structure
from graphjson._scalars import SCALAR_TYPES, Constant, Embedded
from graphjson._tensor import DEFAULT_ALIGNMENT, Kept, Tensor, label
from graphjson._wire import faults
from graphjson._wire.models import PLAN_KEYS, ContextEntry, DocumentEntry, OpaqueEntry, TensorEntry, adapter, node_model

Entry = dict[str, Any]

_PLAIN_TENSOR_KEYS = 8
_TENSOR_DEFAULTS = {
    "name": "",
    "ragged_offset_multiplier": 1,
    "alignment": DEFAULT_ALIGNMENT,
    "has_compile_time_constant": False,
}
_CONTEXT_KEYS = frozenset(ContextEntry.__annotations__) - {"name"}
_WRITER_KEYS = ("cudnn_frontend_version", "cudnn_backend_version")
#: What stands in for a tensor's value from a newer frontend.
_STAND_INS = {"data_type": None, "reordering_type": "NONE"}


class Reader:
    """Reads one document into `graph`, leaving out each faulty entry and the nodes that touch one."""

    def __init__(self, document: Entry, graph: Graph) -> None:
        self.graph = graph
        self.findings: list[Finding] = []
        #: The object made of each entry, or None.
        self.tensors: list[Tensor | None] = []
        self.nodes: list[Node | None] = []
        self._table: dict[int, Tensor] = {}
        self._peers: dict[int, tuple[Entry, Tensor]] = {}
        self._faulty_uids: set[object] = set()
        self._ops: dict[bytes, tuple[Op, Kept | None]] = {}
        version = document.get("cudnn_frontend_version")
        self._is_newer = isinstance(version, int) and version > NEWEST_FRONTEND

        self._read_envelope(document)
        if isinstance(document.get("tensors"), list):
            self._read_table(document["tensors"])
            if isinstance(document.get("nodes"), list):
                self.nodes = [self._node(entry, index) for index, entry in enumerate(document["nodes"])]
        graph.nodes = [node for node in self.nodes if node is not None]
        used = reachable(graph)
        graph._declared = [tensor for tensor in self._table.values() if tensor not in used]

    def _validate(self, model: Any, entry: Any, path: JsonPath, owner: str) -> tuple[Entry, Entry] | None:
        """The validated entry and what a newer frontend added to it, or None if it is faulty."""
        try:
            return adapter(model).validate_python(entry), {}
        except ValidationError as error:
            found = list(faults.explain(error, model, entry, path, owner))
        if self._is_newer and all(finding.rule in faults.NOVELTIES for finding in found):
            known, unknown = _set_aside(entry, [finding.path[len(path) :] for finding in found])
            try:
                validated = adapter(model).validate_python(known)
            except ValidationError:
                pass
            else:
                self.findings += map(_as_novelty, found)
                return validated, unknown
        self.findings += found
        return None

    def _read_envelope(self, document: Entry) -> None:
        written = document.get("context", {})
        if isinstance(written, dict) and (read := self._validate(ContextEntry, written, ("context",), "the context")):
            context, unknown = read
            kept = Kept({"name": ""} if context.get("name") == "" else {}, unknown, _CONTEXT_KEYS - written.keys())
            self.graph.context = Context(**context, _kept=kept)
        else:
            self._faulty_uids.add("context")
        if read := self._validate(DocumentEntry, document, (), "the document"):
            envelope, unknown = read
            redundant = {key: document[key] for key in ("$schema", *PLAN_KEYS) if key in document}
            kept = Kept(redundant, unknown, frozenset({"context", *_WRITER_KEYS} - document.keys()))
            writer = {key: envelope[key] for key in _WRITER_KEYS if key in envelope}
            self.graph._envelope = Envelope(envelope["gid"], kept=kept, **writer)

    @property
    def has_context(self) -> bool:
        """False if the context was faulty, so that the types left to it are unknown."""
        return "context" not in self._faulty_uids

    def _read_table(self, entries: list[Any]) -> None:
        validate = adapter(TensorEntry).validator.validate_python
        ragged_entries = []
        for index, written in enumerate(entries):
            try:
                entry, unknown = validate(written), {}
            except ValidationError:
                entry, unknown = self._validate(TensorEntry, written, ("tensors", index), _owner(written)) or ({}, {})
            tensor = self._tensor(entry, unknown, ("tensors", index)) if entry else None
            self.tensors.append(tensor)
            if tensor is None:
                uid = written.get("uid") if isinstance(written, dict) else None
                self._faulty_uids.add(uid if type(uid) is int else None)
            elif (first := self._table.setdefault(entry["uid"], tensor)) is not tensor:
                self.findings.append(duplicate_uid(first, tensor))
                self._faulty_uids.add(tensor.uid)
            elif "ragged_offset_uid" in entry:
                ragged_entries.append((tensor, entry))
        if (order := list(self._table)) != sorted(order):
            self.graph._envelope = replace(self.graph._envelope, table_order=tuple(order))
        self._link_offsets(ragged_entries)

    def _tensor(self, entry: Entry, unknown: Entry, path: JsonPath) -> Tensor | None:
        name, embedded = entry.get("name", ""), entry["pass_by_value"]
        tensor = Tensor(
            entry["dim"], entry["stride"], entry["data_type"], name, entry["uid"],
            entry["is_virtual"], entry["is_pass_by_value"], entry["reordering_type"],
            embedded and Embedded(SCALAR_TYPES[embedded["index"]], embedded["value"]),
        )  # fmt: skip
        tensor._owner = self.graph
        if len(entry) == _PLAIN_TENSOR_KEYS + bool(name) and not unknown:
            return tensor
        constant = entry.get("compile_time_constant_value")
        if entry.get("has_compile_time_constant", False) != bool(constant) or (constant and embedded):
            message = "a constant has has_compile_time_constant true, its value, and a null pass_by_value"
            self.findings.append(structure.WRONG_VALUE.at(None, path, f"{label(tensor)}: {message}"))
            return None
        if constant:
            tensor.scalar = Constant(constant["type"], constant["raw"])
        tensor.ragged_offset_multiplier = entry.get("ragged_offset_multiplier", 1)
        tensor.alignment = entry.get("alignment", DEFAULT_ALIGNMENT)
        redundant = {key: default for key, default in _TENSOR_DEFAULTS.items() if entry.get(key) == default}
        if "uid_assigned" in entry:
            redundant["uid_assigned"] = entry["uid_assigned"]
        if "ragged_offset_name" in entry and "ragged_offset_uid" not in entry:
            redundant["ragged_offset_name"] = entry["ragged_offset_name"]
            message = f"{label(tensor)} has a ragged_offset_name but no ragged_offset_uid, so it is dense"
            self.findings.append(ragged.OFFSETS_NAME.at(None, (*path, "ragged_offset_name"), message))
        if redundant or unknown:
            tensor._kept = Kept(redundant, unknown)
        return tensor

    def _link_offsets(self, entries: list[tuple[Tensor, Entry]]) -> None:
        orphans: dict[int, list[Tensor]] = {}
        for tensor, entry in entries:
            uid, written_name = entry["ragged_offset_uid"], entry.get("ragged_offset_name")
            offsets = tensor.ragged_offset = self._table.get(uid)
            if offsets is None:
                if not self._may_be_faulty(uid) and uid not in orphans:
                    missing = label(Tensor(uid=uid, name=written_name or ""))
                    message = f"{label(tensor)} is ragged over {missing}, which is not in the tensor table"
                    self.findings.append(ragged.OFFSETS_MISSING.at(tensor, ("ragged_offset_uid",), message))
                orphans.setdefault(uid, []).append(tensor)
            elif written_name != (offsets.name or None):
                self._keep_offset_name(tensor, offsets, written_name)
        cycles = list(offset_cycles(tensor for tensor, _ in entries))
        self.findings += cycles
        if cycles or orphans or self._faulty_uids:
            broken = [finding.subject for finding in cycles] + [t for group in orphans.values() for t in group]
            self._drop([t for t in broken if isinstance(t, Tensor)], [tensor for tensor, _ in entries])

    def _keep_offset_name(self, tensor: Tensor, offsets: Tensor, written: str | None) -> None:
        kept = tensor._kept or Kept()
        if written is None:
            tensor._kept = replace(kept, absent=frozenset({"ragged_offset_name"}))
            return
        tensor._kept = replace(kept, redundant={**kept.redundant, "ragged_offset_name": written})
        if written != offsets.name and offsets is not tensor:
            message = f"{label(tensor)} calls its offsets {quote(written)}, but they are {label(offsets)}"
            self.findings.append(ragged.OFFSETS_NAME.at(tensor, ("ragged_offset_name",), message))

    def _drop(self, broken: list[Tensor], ragged_tensors: list[Tensor]) -> None:
        """Take the faulty tensors out of the table, and with them those that are ragged over one."""
        users: dict[object, list[int | None]] = {}
        for tensor in ragged_tensors:
            users.setdefault(tensor.ragged_offset and tensor.ragged_offset.uid, []).append(tensor.uid)
        pending: list[Any] = [*self._faulty_uids, *(tensor.uid for tensor in broken)]
        while pending:
            uid = pending.pop()
            self._faulty_uids.add(uid)
            self._table.pop(uid, None)
            pending += users.pop(uid, [])

    def _may_be_faulty(self, uid: int) -> bool:
        """Whether an entry already reported could have been meant. None stands for one with no readable uid."""
        return uid in self._faulty_uids or None in self._faulty_uids

    def _node(self, written: Any, index: int) -> Node | None:
        path = ("nodes", index)
        tag = written.get("tag") if isinstance(written, dict) else None
        kind = KINDS.get(tag) if isinstance(tag, str) else None
        if kind is None:
            return self._opaque_node(written, path)
        try:
            entry, unknown = adapter(node_model(kind)).validator.validate_python(written), {}
        except ValidationError:
            first_finding = len(self.findings)
            read = self._validate(node_model(kind), written, path, _owner(written))
            if read is None:
                return self._opaque_node(written, path, first_finding)
            entry, unknown = read
            if any(side in unknown for side in ("inputs", "outputs")):
                return self._opaque_node(written, path, len(self.findings))
        op, kept = self._op(kind, written, entry, unknown)
        node = self._linked(op, entry, kept, path)
        if node and entry.get("peer_stats"):
            peers = [self._peer(peer, (*path, "peer_stats", n)) for n, peer in enumerate(entry["peer_stats"])]
            node.peer_stats = tuple(peer for peer in peers if peer is not None)
        return node

    def _op(self, kind: type[Op], written: Entry, entry: Entry, unknown: Entry) -> tuple[Op, Kept | None]:
        """Nodes with the same attributes, bit for bit, share one Op."""
        attributes = written.copy()
        del attributes["name"], attributes["inputs"], attributes["outputs"]
        key = marshal.dumps(attributes, 2)
        if key not in self._ops:
            op = kind.model_construct(**{name: entry[name] for name in kind.model_fields if name in entry})
            absent = kind.optional_keys - kind.omitted_when_unset - entry.keys()
            self._ops[key] = op, Kept({}, unknown, absent) if unknown or absent else None
        return self._ops[key]

    def _opaque_node(self, written: Any, path: JsonPath, first_finding: int | None = None) -> Node | None:
        """A node that is new in more than its keys; `first_finding` is where the findings about it start."""
        if first_finding is None:
            first_finding = len(self.findings)
            if not isinstance(written, dict) or not isinstance(written.get("tag"), str):
                self._validate(OpaqueEntry, written, path, "the node")
                return None
            self.findings.append(faults.unknown_name((*path, "tag"), written["tag"], KINDS))
        found = self.findings[first_finding:]
        if not self._is_newer or not all(finding.rule in faults.NOVELTIES for finding in found):
            return None
        self.findings[first_finding:] = map(_as_novelty, found)
        if read := self._validate(OpaqueEntry, written, path, _owner(written)):
            attributes = {key: value for key, value in written.items() if key not in read[0]}
            return self._linked(Opaque(written_tag=written["tag"]), read[0], Kept({}, attributes), path)
        return None

    def _linked(self, op: Op, entry: Entry, kept: Kept | None, path: JsonPath) -> Node | None:
        inputs, outputs, table = entry["inputs"], entry["outputs"], self._table
        try:
            return Node(
                op,
                {port: table[uid] for port, uid in inputs.items()},
                {port: table[uid] for port, uid in outputs.items()},
                entry["name"],
                (),
                kept,
            )
        except KeyError:
            for side in ("inputs", "outputs"):
                for port, uid in entry[side].items():
                    if uid not in table and not self._may_be_faulty(uid):
                        message = f"{_owner(entry)}: {port} is uid {uid}, which is not in the tensor table"
                        self.findings.append(structure.DANGLING_PORT.at(None, (*path, side, port), message))
                        self._faulty_uids.add(uid)
            return None

    def _peer(self, entry: Entry, path: JsonPath) -> Tensor | None:
        """An exchange buffer. Nodes that share one each hold its whole entry."""
        uid = entry["uid"]
        if uid in self._peers and self._peers[uid][0] == entry:
            return self._peers[uid][1]
        tensor = self._tensor(entry, {}, path)
        if tensor is None:
            return None
        if first := self._peers[uid][1] if uid in self._peers else self._table.get(uid):
            self.findings.append(replace(duplicate_uid(first, tensor), subject=None, path=(*path, "uid")))
        elif "ragged_offset_uid" in entry:
            self.findings.append(ragged.NO_RAGGED_MEANING.at(None, path, f"peer_stats {label(tensor)} is ragged"))
        self._peers[uid] = entry, tensor
        return tensor


def _owner(entry: Any) -> str:
    """How messages name an entry that may be faulty."""
    fields = entry if isinstance(entry, dict) else {}
    name = fields.get("name")
    name = name if isinstance(name, str) else ""
    if isinstance(tag := fields.get("tag"), str):
        return f"{tag if tag in KINDS else quote(tag)} {quote(name) if name else ''}".rstrip()
    uid = fields.get("uid")
    return f"tensor {label(Tensor(name=name, uid=uid))}" if type(uid) is int else "the tensor"


def _set_aside(entry: Entry, paths: list[JsonPath]) -> tuple[Entry, Entry]:
    """The entry without the novelties at `paths`, and the keys that held them."""
    known, unknown = dict(entry), {}
    for key, *inner in paths:
        unknown[str(key)] = entry[str(key)]
        if key in ("inputs", "outputs"):
            known[str(key)] = {port: uid for port, uid in known[str(key)].items() if port != inner[0]}
        elif key in _STAND_INS:
            known[str(key)] = _STAND_INS[str(key)]
        else:
            known.pop(str(key), None)
    return known, unknown


def _as_novelty(finding: Finding) -> Finding:
    return structure.NEWER_FEATURE.at(None, finding.path, finding.message)
