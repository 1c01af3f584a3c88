"""The serializer: from a graph to a JSON value in format 2.0, with its keys sorted as cudnn-frontend sorts them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from graphjson._graph import Context, Envelope, Graph, reachable, uids
from graphjson._ops import Opaque
from graphjson._ops.base import Node, Op
from graphjson._scalars import SCALAR_TYPES, Constant, Embedded, Float32
from graphjson._tensor import DEFAULT_ALIGNMENT, Kept, Tensor
from graphjson._wire.models import VERSION
from graphjson._wire.text import with_sorted_keys

Entry = dict[str, Any]


def table(graph: Graph) -> tuple[list[Tensor], dict[Tensor, int]]:
    """The tensors in the order in which they are written, and the uid of each, `peer_stats` included."""
    uid_of = uids(reachable(graph, peer_stats=True))
    has_peers = any(node.peer_stats for node in graph.nodes)
    tensors = sorted(reachable(graph) if has_peers else uid_of, key=uid_of.__getitem__)
    if order := {uid: position for position, uid in enumerate(graph._envelope.table_order)}:
        tensors.sort(key=lambda tensor: order.get(uid_of[tensor], len(order)))
    return tensors, uid_of


def serialize(graph: Graph) -> Entry:
    """The graph's document. Its uids must be distinct."""
    tensors, uid_of = table(graph)
    templates: dict[tuple[int, int], Entry] = {}
    nodes = []
    for node in graph.nodes:
        key = id(node.op), id(node._kept)
        if key not in templates:
            templates[key] = _node_template(node.op, node._kept)
        nodes.append(_node_entry(node, templates[key], uid_of))
    envelope = graph._envelope
    document = {
        "context": _context_entry(graph.context),
        "cudnn_backend_version": envelope.cudnn_backend_version,
        "cudnn_frontend_version": envelope.cudnn_frontend_version,
        "gid": envelope.gid,
        "json_version": VERSION,
        "nodes": nodes,
        "tensors": [_tensor_entry(tensor, uid_of) for tensor in tensors],
    }
    defaults = {
        "context": {},
        "cudnn_backend_version": Envelope().cudnn_backend_version,
        "cudnn_frontend_version": Envelope().cudnn_frontend_version,
    }
    return _with_kept(document, envelope.kept, defaults)


def _with_kept(entry: Entry, kept: Kept | None, defaults: Mapping[str, object]) -> Entry:
    if kept is None:
        return entry
    for key in kept.absent:
        if entry.get(key) == defaults.get(key):
            entry.pop(key, None)
    merged = with_sorted_keys(dict(kept.redundant)) | entry | with_sorted_keys(dict(kept.unknown))
    return dict(sorted(merged.items()))


def _context_entry(context: Context) -> Entry:
    defaults = {field.name: field.default for field in fields(Context) if field.name != "_kept"}
    entry = {key: getattr(context, key) for key in sorted(defaults) if key != "name" or context.name}
    return _with_kept(entry, context._kept, defaults)


def _written(value: object) -> object:
    if isinstance(value, tuple):
        return [_written(member) for member in value]
    return value.digits if isinstance(value, Float32) else value


def _node_template(op: Op, kept: Kept | None) -> Entry:
    """A node's entry with its name and ports blank."""
    kind = type(op)
    entry = dict.fromkeys(("inputs", "name", "outputs", *("peer_stats",) * kind.has_peer_stats)) | {"tag": op.tag}
    if kind is not Opaque:
        unset = kind.omitted_when_unset - op.model_fields_set
        entry |= {name: _written(value) for name, value in op if name not in unset}
    defaults = {name: kind.model_fields[name].default for name in kind.optional_keys}
    return dict(sorted(_with_kept(entry, kept, defaults).items()))


def _node_entry(node: Node, template: Entry, uid_of: Mapping[Tensor, int]) -> Entry:
    entry = template.copy()
    inputs, outputs = node.inputs, node.outputs
    entry["inputs"] = {port: uid_of[inputs[port]] for port in sorted(inputs)}
    entry["outputs"] = {port: uid_of[outputs[port]] for port in sorted(outputs)}
    entry["name"] = node.name
    if node.op.has_peer_stats:
        entry["peer_stats"] = [_tensor_entry(peer, uid_of) for peer in node.peer_stats]
    return entry


def _tensor_entry(tensor: Tensor, uid_of: Mapping[Tensor, int]) -> Entry:
    entry: Entry = {
        "data_type": tensor.data_type,
        "dim": list(tensor.dim),
        "is_pass_by_value": tensor.is_pass_by_value,
        "is_virtual": tensor.is_virtual,
        "name": tensor.name,
        "pass_by_value": None,
        "reordering_type": tensor.reordering_type,
        "stride": list(tensor.stride),
        "uid": uid_of[tensor],
    }
    if not tensor.name:
        del entry["name"]
    plain_keys, scalar, offsets, kept = len(entry), tensor.scalar, tensor.ragged_offset, tensor._kept
    if isinstance(scalar, Embedded):
        entry["pass_by_value"] = {"index": SCALAR_TYPES.index(scalar.data_type), "value": _written(scalar.value)}
    elif isinstance(scalar, Constant):
        entry["has_compile_time_constant"] = True
        entry["compile_time_constant_value"] = {"raw": scalar.raw, "type": scalar.data_type}
    if offsets is not None:
        entry["ragged_offset_uid"] = uid_of[offsets]
        if offsets.name and not (kept and "ragged_offset_name" in {*kept.redundant, *kept.absent}):
            entry["ragged_offset_name"] = offsets.name
    if tensor.ragged_offset_multiplier != 1:
        entry["ragged_offset_multiplier"] = tensor.ragged_offset_multiplier
    if tensor.alignment != DEFAULT_ALIGNMENT:
        entry["alignment"] = tensor.alignment
    return _with_kept(entry if len(entry) == plain_keys else dict(sorted(entry.items())), kept, {})
