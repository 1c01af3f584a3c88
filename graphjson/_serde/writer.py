"""Serializes a graph as a document in format 2.0."""

from collections.abc import Mapping
from dataclasses import fields

from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.graph import NEWEST_FRONTEND, NO_BACKEND, reachable, uids
from graphjson._ir.op import defaults_of
from graphjson._ir.scalars import SCALAR_TYPES, Constant, Embedded
from graphjson._ir.tensor import ExtraFields
from graphjson._serde.json_text import with_sorted_keys
from graphjson._serde.models import TENSOR_DEFAULTS, VERSION, Entry

_CONTEXT_DEFAULTS = {field.name: field.default for field in fields(Context) if field.name != "_extra"}
_ENVELOPE_DEFAULTS = {"context": {}, "cudnn_backend_version": NO_BACKEND, "cudnn_frontend_version": NEWEST_FRONTEND}


def tensor_table(graph: Graph) -> tuple[list[Tensor], dict[Tensor, int]]:
    """Returns the tensor table in its written order, and the uid of every tensor, `peer_stats` included."""
    uid_of = uids(reachable(graph, peer_stats=True))
    positions = {uid: position for position, uid in enumerate(graph._envelope.table_order)}
    return sorted(reachable(graph), key=lambda t: (positions.get(uid_of[t], len(positions)), uid_of[t])), uid_of


def serialize(graph: Graph) -> Entry:
    """Returns the graph's document as a JSON value with sorted keys. The graph's uids must be distinct."""
    (tensors, uid_of), envelope = tensor_table(graph), graph._envelope
    context = {key: getattr(graph.context, key) for key in _CONTEXT_DEFAULTS if key != "name" or graph.context.name}
    entry = {
        "context": _with_extra(context, graph.context._extra, _CONTEXT_DEFAULTS),
        "cudnn_backend_version": envelope.cudnn_backend_version,
        "cudnn_frontend_version": envelope.cudnn_frontend_version,
        "gid": envelope.gid,
        "json_version": VERSION,
        "nodes": [_node(node, uid_of) for node in graph.nodes],
        "tensors": [_tensor(tensor, uid_of) for tensor in tensors],
    }
    return _with_extra(entry, envelope.extra, _ENVELOPE_DEFAULTS)


def _with_extra(entry: Entry, extra: ExtraFields | None, defaults: Mapping[str, object]) -> Entry:
    """Restores what the reader set aside, and sorts the keys."""
    if extra:
        for key in extra.absent & defaults.keys():
            if entry[key] == with_sorted_keys(defaults[key]):
                del entry[key]
        entry = with_sorted_keys(extra.redundant) | entry | with_sorted_keys(extra.unknown)
    return {key: entry[key] for key in sorted(entry)}


def _node(node: Node, uid_of: Mapping[Tensor, int]) -> Entry:
    op = node.op
    entry = with_sorted_keys(op.written_attributes()) if op.is_known else {}
    for name in op.omitted_when_unset - op.model_fields_set:
        del entry[name]
    entry["tag"], entry["name"] = op.tag, node.name
    for side, ports in (("inputs", node.inputs), ("outputs", node.outputs)):
        entry[side] = {str(port): uid_of[ports[port]] for port in sorted(ports)}
    if op.has_peer_stats:
        entry["peer_stats"] = [_tensor(peer, uid_of) for peer in node.peer_stats]
    return _with_extra(entry, node._extra, defaults_of(type(op)))


def _tensor(tensor: Tensor, uid_of: Mapping[Tensor, int]) -> Entry:
    scalar, offsets, extra = tensor.scalar, tensor.ragged_offset, tensor._extra
    entry: Entry = {
        "data_type": tensor.data_type or None,
        "dim": list(tensor.dim),
        "is_pass_by_value": bool(tensor.is_pass_by_value),
        "is_virtual": bool(tensor.is_virtual),
        "pass_by_value": None,
        "reordering_type": tensor.reordering_type,
        "stride": list(tensor.stride),
        "uid": uid_of[tensor],
    }
    for key, default in TENSOR_DEFAULTS.items():
        if (value := getattr(tensor, key)) not in (default, None):
            entry[key] = value
    if isinstance(scalar, Embedded):
        index = SCALAR_TYPES.index(scalar.data_type)
        entry["pass_by_value"] = {"index": index, "value": with_sorted_keys(scalar.value)}
    elif isinstance(scalar, Constant):
        entry["has_compile_time_constant"] = True
        entry["compile_time_constant_value"] = {"raw": scalar.raw, "type": scalar.data_type}
    if offsets is not None:
        entry["ragged_offset_uid"] = uid_of[offsets]
        if offsets.name and not (extra and "ragged_offset_name" in {*extra.redundant, *extra.absent}):
            entry["ragged_offset_name"] = offsets.name
    return _with_extra(entry, extra, {})
