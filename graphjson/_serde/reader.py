"""Deserializes a JSON value in format 2.0 into a linked graph."""

from dataclasses import replace
from typing import Any

from graphjson._diagnostics import JsonPath, quote
from graphjson._diagnostics.rules import ragged, structure
from graphjson._ir import Context, Graph, Node, Op, Tensor, label
from graphjson._ir.graph import NEWEST_FRONTEND, NO_BACKEND, Envelope, reachable
from graphjson._ir.links import duplicate_uid, offset_cycles
from graphjson._ir.op import defaults_of
from graphjson._ir.scalars import SCALAR_TYPES, Constant, Embedded
from graphjson._ir.tensor import ExtraFields, TensorDraft
from graphjson._ir.watched import WatchedList
from graphjson._ops import KINDS, Opaque
from graphjson._serde.entries import EntryValidator, owner_of
from graphjson._serde.models import ENVELOPE_KEYS, TENSOR_DEFAULTS, ContextEntry, DocumentEntry, Entry, TensorEntry

_CONTEXT_KEYS = frozenset(ContextEntry.keys) - {"name"}
_REQUIRED_TENSOR_KEYS = sum(key["required"] for key in TensorEntry.keys.values())


class GraphReader:
    """Reads one document into `graph`. It leaves out each invalid entry, and the nodes that refer to one."""

    def __init__(self, document: Entry, graph: Graph) -> None:
        #: The object made of each entry, or None.
        self.tensors: list[Tensor | None] = []
        self.nodes: list[Node | None] = []
        self._validator = EntryValidator(document)
        self.findings = self._validator.findings

        context = self._context(document.get("context", {}))
        #: False if the context is invalid, so that the types left to it are unknown.
        self.has_context = context is not None
        graph.context = context or graph.context
        envelope = self._validator.validate(DocumentEntry, document, ())
        if not isinstance(document.get("tensors"), list):
            return
        self._table = _TensorTable(document["tensors"], graph, self._validator)
        self.tensors = self._table.in_order
        if envelope:
            graph._envelope = _envelope(*envelope, uids=list(self._table.by_uid))
        if isinstance(document.get("nodes"), list):
            self.nodes = [self._node(entry, index) for index, entry in enumerate(document["nodes"])]
        graph.nodes = WatchedList(filter(None, self.nodes))
        used = reachable(graph)
        graph._declared = [tensor for tensor in self._table.by_uid.values() if tensor not in used]

    def _context(self, written: object) -> Context | None:
        if not (valid := isinstance(written, dict) and self._validator.validate(ContextEntry, written, ("context",))):
            return None
        context, unknown = valid
        redundant = {"name": ""} if context.get("name") == "" else {}
        return Context(**context, _extra=_extra(redundant, unknown, _CONTEXT_KEYS.difference(context)))

    def _node(self, written: Any, index: int) -> Node | None:
        if (valid := self._validator.validate_node(written, ("nodes", index))) is None:
            return None
        entry, unknown = valid
        peers = self._table.read_peers(entry.pop("peer_stats"), index) if "peer_stats" in entry else ()
        inputs, outputs, by_uid = entry.pop("inputs"), entry.pop("outputs"), self._table.by_uid
        try:
            for ports in (inputs, outputs):
                for port, uid in ports.items():
                    ports[port] = by_uid[uid]
        except KeyError:
            self._report_dangling_ports(written, index)
            return None
        name, tag = entry.pop("name"), entry.pop("tag")
        if tag is None:
            return Node(Opaque(written_tag=written["tag"]), inputs, outputs, name, peers, ExtraFields({}, unknown))
        kind = KINDS[tag]
        absent = kind.optional_keys.difference(entry, kind.omitted_when_unset)
        return Node(_validated_op(kind, entry), inputs, outputs, name, peers, _extra({}, unknown, absent))

    def _report_dangling_ports(self, written: Entry, index: int) -> None:
        for side in ("inputs", "outputs"):
            for port, uid in written[side].items():
                if uid not in self._table.by_uid and self._table.mark_missing(uid):
                    message = f"{owner_of(written, 'nodes')}: {port} is uid {uid}, which is not in the tensor table"
                    self.findings.append(structure.DANGLING_PORT.at(None, ("nodes", index, side, port), message))


def _validated_op(kind: type[Op], attributes: Entry) -> Op:
    """Makes an op as unpickling does. `model_construct` is slower even than validating the attributes again."""
    op = kind.__new__(kind)
    op.__setstate__({
        "__dict__": defaults_of(kind) | attributes, "__pydantic_fields_set__": set(attributes),
        "__pydantic_extra__": None, "__pydantic_private__": None,
    })  # fmt: skip
    return op


def _extra(redundant: Entry, unknown: Entry, absent: frozenset[str]) -> ExtraFields | None:
    return ExtraFields(redundant, unknown, absent) if redundant or unknown or absent else None


def _envelope(entry: Entry, unknown: Entry, uids: list[int]) -> Envelope:
    extra = None
    if unknown or entry.keys() != ENVELOPE_KEYS:
        redundant = {key: value for key, value in entry.items() if key not in ENVELOPE_KEYS}
        extra = ExtraFields(redundant, unknown, ENVELOPE_KEYS.difference(entry))
    frontend = entry.get("cudnn_frontend_version", NEWEST_FRONTEND)
    backend = entry.get("cudnn_backend_version", NO_BACKEND)
    return Envelope(entry["gid"], frontend, backend, () if uids == sorted(uids) else tuple(uids), extra)


class _TensorTable:
    """Holds a document's tensors by uid, except the invalid ones and those that are ragged over one."""

    def __init__(self, written: list[Any], owner: Graph, validator: EntryValidator) -> None:
        self.by_uid: dict[int, Tensor] = {}
        #: The tensor made of each entry, or None.
        self.in_order: list[Tensor | None] = []
        #: The uids that have a finding already. None stands for an entry with no readable uid.
        self._invalid: set[int | None] = set()
        self._owner, self._findings = owner, validator.findings
        self._peers: dict[int, tuple[Entry, Tensor]] = {}

        ragged_entries = []
        for index, entry in enumerate(written):
            valid = validator.validate(TensorEntry, entry, path := ("tensors", index))
            self.in_order.append(tensor := valid and self._tensor(*valid, path))
            if tensor is None:
                uid = entry.get("uid") if isinstance(entry, dict) else None
                self._invalid.add(uid if type(uid) is int else None)
            elif (first := self.by_uid.setdefault(entry["uid"], tensor)) is not tensor:
                self._findings.append(duplicate_uid(first, tensor))
                self._invalid.add(tensor.uid)
            elif "ragged_offset_uid" in entry:
                ragged_entries.append((tensor, entry))
        if ragged_entries:
            self._link_offsets(ragged_entries)
        if self._invalid:
            self._drop_invalid(ragged_entries)

    def mark_missing(self, uid: int) -> bool:
        """Records a uid that is not in the table, and returns whether no earlier finding accounts for that."""
        is_first = self._invalid.isdisjoint((uid, None))
        self._invalid.add(uid)
        return is_first

    def _tensor(self, entry: Entry, unknown: Entry, path: JsonPath) -> Tensor | None:
        tensor: Tensor = TensorDraft(
            entry["dim"], entry["stride"], entry["data_type"], entry.get("name", ""), entry["uid"],
            entry["is_virtual"], entry["is_pass_by_value"], entry["reordering_type"],
        )  # fmt: skip
        tensor._owner = self._owner
        if embedded := entry["pass_by_value"]:
            tensor.scalar = Embedded(SCALAR_TYPES[embedded["index"]], embedded["value"])
        has_optional_keys = unknown or len(entry) > _REQUIRED_TENSOR_KEYS + bool(tensor.name)
        if has_optional_keys and not self._read_optional_keys(tensor, entry, unknown, path):
            return None
        tensor.__class__ = Tensor
        return tensor

    def _read_optional_keys(self, tensor: Tensor, entry: Entry, unknown: Entry, path: JsonPath) -> bool:
        """Reads the keys that most tensors lack, except their offsets. Returns False if they contradict each other."""
        redundant = {"uid_assigned": entry["uid_assigned"]} if "uid_assigned" in entry else {}
        for key, default in TENSOR_DEFAULTS.items():
            if key in entry:
                setattr(tensor, key, entry[key])
                if entry[key] == default:
                    redundant[key] = default
        constant = entry.get("compile_time_constant_value")
        if entry.get("has_compile_time_constant", False) != bool(constant) or (constant and tensor.scalar):
            message = "a constant has has_compile_time_constant true, its value, and a null pass_by_value"
            self._findings.append(structure.WRONG_VALUE.at(None, path, f"{label(tensor)}: {message}"))
            return False
        if constant:
            tensor.scalar = Constant(constant["type"], constant["raw"])
        elif "has_compile_time_constant" in entry:
            redundant["has_compile_time_constant"] = False
        if "ragged_offset_name" in entry and "ragged_offset_uid" not in entry:
            redundant["ragged_offset_name"] = entry["ragged_offset_name"]
            message = f"{label(tensor)} has a ragged_offset_name but no ragged_offset_uid, so it is dense"
            self._findings.append(ragged.OFFSETS_NAME.at(None, (*path, "ragged_offset_name"), message))
        if redundant or unknown:
            tensor._extra = ExtraFields(redundant, unknown)
        return True

    def _link_offsets(self, entries: list[tuple[Tensor, Entry]]) -> None:
        for tensor, entry in entries:
            uid, written_name = entry["ragged_offset_uid"], entry.get("ragged_offset_name")
            offsets = tensor.ragged_offset = self.by_uid.get(uid)
            if offsets is None:
                if self.mark_missing(uid):
                    missing = label(Tensor(uid=uid, name=written_name or ""))
                    message = f"{label(tensor)} is ragged over {missing}, which is not in the tensor table"
                    self._findings.append(ragged.OFFSETS_MISSING.at(tensor, ("ragged_offset_uid",), message))
            elif written_name != (offsets.name or None):
                self._record_offsets_name(tensor, offsets, written_name)
        for cycle in offset_cycles([tensor for tensor, _ in entries]):
            self._findings.append(cycle)
            self._invalid.add(getattr(cycle.subject, "uid", None))

    def _record_offsets_name(self, tensor: Tensor, offsets: Tensor, written: str | None) -> None:
        extra = tensor._extra or ExtraFields()
        if written is None:
            tensor._extra = replace(extra, absent=frozenset({"ragged_offset_name"}))
            return
        tensor._extra = replace(extra, redundant={**extra.redundant, "ragged_offset_name": written})
        if written != offsets.name and offsets is not tensor:
            message = f"{label(tensor)} calls its offsets {quote(written)}, but they are {label(offsets)}"
            self._findings.append(ragged.OFFSETS_NAME.at(tensor, ("ragged_offset_name",), message))

    def _drop_invalid(self, ragged_entries: list[tuple[Tensor, Entry]]) -> None:
        users: dict[int, list[int]] = {}
        for _, entry in ragged_entries:
            users.setdefault(entry["ragged_offset_uid"], []).append(entry["uid"])
        pending = [uid for uid in self._invalid if uid is not None]
        while pending:
            uid = pending.pop()
            self._invalid.add(uid)
            self.by_uid.pop(uid, None)
            pending += users.pop(uid, [])

    def read_peers(self, entries: list[Entry], node: int) -> tuple[Tensor, ...]:
        """Reads a node's `peer_stats`. They are not in the table: nodes that share one each hold its whole entry."""
        peers = []
        for index, entry in enumerate(entries):
            path = ("nodes", node, "peer_stats", index)
            seen_entry, first = self._peers.get(entry["uid"], (None, self.by_uid.get(entry["uid"])))
            if (tensor := first if entry == seen_entry else self._tensor(entry, {}, path)) is None:
                continue
            if first not in (None, tensor):
                self._findings.append(replace(duplicate_uid(first, tensor), subject=None, path=(*path, "uid")))
            elif "ragged_offset_uid" in entry:
                self._findings.append(ragged.NO_RAGGED_MEANING.at(None, path, f"peer_stats {label(tensor)} is ragged"))
            else:
                self._peers[entry["uid"]] = entry, tensor
                peers.append(tensor)
        return tuple(peers)
