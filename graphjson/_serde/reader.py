"""Deserializes a JSON value in format 2.0 into a linked graph."""

from functools import cache
from typing import Any

from graphjson._diagnostics.rules import structure
from graphjson._ir import Context, Graph, Node, Op, Tensor
from graphjson._ir.graph import Envelope, reachable
from graphjson._ir.op import defaults_of
from graphjson._ir.tensor import ExtraFields
from graphjson._ops import KINDS, Opaque
from graphjson._serde.entries import EntryValidator, owner_of
from graphjson._serde.models import ENVELOPE_KEYS, ContextEntry, DocumentEntry, Entry
from graphjson._serde.tensor_table import TensorTable

_CONTEXT_KEYS = frozenset(ContextEntry.__annotations__) - {"name"}


class Reader:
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
        self._table = TensorTable(document["tensors"], graph, self._validator)
        self.tensors = self._table.in_order
        if envelope:
            graph._envelope = _envelope(*envelope, uids=list(self._table.by_uid))
        if isinstance(document.get("nodes"), list):
            self.nodes = [self._node(entry, index) for index, entry in enumerate(document["nodes"])]
        graph.nodes += filter(None, self.nodes)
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
        op = _default_op(kind).model_copy(update=entry)
        absent = kind.optional_keys.difference(entry, kind.omitted_when_unset)
        return Node(op, inputs, outputs, name, peers, _extra({}, unknown, absent))

    def _report_dangling_ports(self, written: Entry, index: int) -> None:
        for side in ("inputs", "outputs"):
            for port, uid in written[side].items():
                if uid not in self._table.by_uid and self._table.mark_missing(uid):
                    message = f"{owner_of(written, 'nodes')}: {port} is uid {uid}, which is not in the tensor table"
                    self.findings.append(structure.DANGLING_PORT.at(None, ("nodes", index, side, port), message))


@cache
def _default_op(kind: type[Op]) -> Op:
    """Returns an op with no attribute set. Copying it is several times faster than `model_construct`."""
    return kind.model_construct(set(), **defaults_of(kind))


def _extra(redundant: Entry, unknown: Entry, absent: frozenset[str]) -> ExtraFields | None:
    return ExtraFields(redundant, unknown, absent) if redundant or unknown or absent else None


def _envelope(entry: Entry, unknown: Entry, uids: list[int]) -> Envelope:
    redundant = {key: value for key, value in entry.items() if key not in ENVELOPE_KEYS}
    return Envelope(
        **{key: entry[key] for key in ("gid", "cudnn_frontend_version", "cudnn_backend_version") if key in entry},
        table_order=() if uids == sorted(uids) else tuple(uids),
        extra=_extra(redundant, unknown, ENVELOPE_KEYS.difference(entry)),
    )
