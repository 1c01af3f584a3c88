"""The deserializer: from a JSON value in format 2.0 to a linked graph."""

import marshal
from typing import Any

from pydantic import ValidationError

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import structure
from graphjson._ir import Context, Graph, Node, Op, Tensor
from graphjson._ir.graph import NEWEST_FRONTEND, NO_BACKEND, Envelope, reachable
from graphjson._ir.tensor import ExtraFields
from graphjson._ops import KINDS, Opaque
from graphjson._serde import errors as faults
from graphjson._serde.entries import Entries, Entry, explained, owner_of
from graphjson._serde.models import ENVELOPE_KEYS, ContextEntry, DocumentEntry, OpaqueEntry, node_model, node_validator
from graphjson._serde.tensor_table import Table

_CONTEXT_KEYS = frozenset(ContextEntry.__annotations__) - {"name"}


class Reader:
    """Reads one document into `graph`, leaving out each faulty entry and the nodes that touch one."""

    def __init__(self, document: Entry, graph: Graph) -> None:
        self.findings: list[Finding] = []
        #: The object made of each entry, or None.
        self.tensors: list[Tensor | None] = []
        self.nodes: list[Node | None] = []
        self._entries = Entries(document, self.findings)
        self._ops: dict[tuple[object, ...], tuple[Op, ExtraFields | None]] = {}

        context = self._context(document.get("context", {}))
        #: False if the context is faulty, so that the types left to it are unknown.
        self.has_context = context is not None
        graph.context = context or graph.context
        envelope = self._entries.validated(DocumentEntry, document, ())
        if not isinstance(document.get("tensors"), list):
            return
        self._table = Table(document["tensors"], graph, self._entries, self.findings)
        self.tensors = self._table.in_order
        if envelope:
            graph._envelope = _envelope(*envelope, uids=list(self._table.by_uid))
        if isinstance(document.get("nodes"), list):
            self.nodes = [self._node(entry, index) for index, entry in enumerate(document["nodes"])]
        graph.nodes += [node for node in self.nodes if node is not None]
        used = reachable(graph)
        if len(used) < len(self._table.by_uid):
            graph._declared = [tensor for tensor in self._table.by_uid.values() if tensor not in used]

    def _context(self, written: object) -> Context | None:
        read = isinstance(written, dict) and self._entries.validated(ContextEntry, written, ("context",))
        if not read:
            return None
        context, unknown = read
        redundant, absent = {"name": ""} if context.get("name") == "" else {}, _CONTEXT_KEYS.difference(context)
        return Context(
            **context, _extra=ExtraFields(redundant, unknown, absent) if redundant or unknown or absent else None
        )

    def _node(self, written: Any, index: int) -> Node | None:
        """Nodes that differ only in their names and uids share one Op, and the model validates only the first."""
        try:
            attributes = dict.copy(written)
            name, inputs, outputs = attributes.pop("name"), attributes.pop("inputs"), attributes.pop("outputs")
            values = marshal.dumps([*attributes.values()], 2)  # unlike ==, this tells 0.0 from -0.0 and 0
            key = (values, *attributes, None, *inputs, None, *outputs)
            if (seen := self._ops.get(key)) and type(name) is str:
                op, kept = seen
                return Node(op, self._linked(inputs), self._linked(outputs), name, (), kept)
        except (KeyError, TypeError):
            key = None
        first_finding = len(self.findings)
        node = self._validated_node(written, index)
        if node and key and len(self.findings) == first_finding and not node.peer_stats:
            self._ops[key] = node.op, node._extra
        return node

    def _linked(self, ports: Any) -> dict[str, Tensor]:
        """Raises KeyError unless each port holds a uid of the table."""
        linked, by_uid = {}, self._table.by_uid
        for port, uid in dict.items(ports):
            if type(uid) is not int:
                raise KeyError(uid)
            linked[port] = by_uid[uid]
        return linked

    def _validated_node(self, written: Any, index: int) -> Node | None:
        try:
            entry, unknown = node_validator(written["tag"])(written), Entry()
        except (ValidationError, KeyError, TypeError) as error:
            read = self._unusual_node(written, index, error)
            if read is None:
                return None
            entry, unknown = read
        peers = []
        for position, peer in enumerate(entry.pop("peer_stats", ())):
            peers.append(self._table.peer(peer, ("nodes", index, "peer_stats", position)))
        try:
            inputs, outputs = self._linked(entry.pop("inputs")), self._linked(entry.pop("outputs"))
        except KeyError:
            self._report_dangling_ports(written, index)
            return None
        name = entry.pop("name")
        op, kept = _op(entry, unknown)
        return Node(op, inputs, outputs, name, tuple(filter(None, peers)), kept)

    def _unusual_node(self, written: Any, index: int, error: Exception) -> tuple[Entry, Entry] | None:
        """A faulty node is reported. One from a newer frontend is read as far as it is known, or else as opaque."""
        path, entries = ("nodes", index), self._entries
        if not isinstance(written, dict) or not isinstance(written.get("tag"), str):
            return entries.validated(OpaqueEntry, written, path)
        read = None
        if isinstance(error, ValidationError):
            model = node_model(KINDS[written["tag"]])
            found = explained(error, model, written, path)
            read = entries.without_novelties(model, written, found, path)
        else:
            found = [faults.unknown_name((*path, "tag"), written["tag"], KINDS)]
        are_novel = entries.are_novel(found)
        entries.report(found, are_novel=are_novel)
        if are_novel and read is None and (links := entries.validated(OpaqueEntry, written, path)):
            op = Opaque(written_tag=written["tag"])
            return links[0] | {"op": op}, {key: value for key, value in written.items() if key not in links[0]}
        return read

    def _report_dangling_ports(self, written: Entry, index: int) -> None:
        for side in ("inputs", "outputs"):
            for port, uid in written[side].items():
                if uid not in self._table.by_uid and self._table.is_unreported(uid):
                    message = f"{owner_of(written, 'nodes')}: {port} is uid {uid}, which is not in the tensor table"
                    self.findings.append(structure.DANGLING_PORT.at(None, ("nodes", index, side, port), message))


def _op(attributes: Entry, unknown: Entry) -> tuple[Op, ExtraFields | None]:
    if "op" in attributes:
        return attributes["op"], ExtraFields({}, unknown)
    kind = KINDS[attributes.pop("tag")]
    absent = kind.optional_keys.difference(attributes, kind.omitted_when_unset)
    op = kind.model_construct(**attributes)
    return op, ExtraFields({}, unknown, absent) if unknown or absent else None


def _envelope(entry: Entry, unknown: Entry, uids: list[int]) -> Envelope:
    kept = None
    if unknown or entry.keys() != ENVELOPE_KEYS:
        redundant = {key: value for key, value in entry.items() if key not in ENVELOPE_KEYS}
        kept = ExtraFields(redundant, unknown, ENVELOPE_KEYS.difference(entry))
    frontend, backend = (
        entry.get("cudnn_frontend_version", NEWEST_FRONTEND),
        entry.get("cudnn_backend_version", NO_BACKEND),
    )
    return Envelope(entry["gid"], frontend, backend, () if uids == sorted(uids) else tuple(uids), kept)
