"""The serializer: from a graph to a document in format 2.0.

It fills templates, in the layout of `text.render`: that is three times as fast as making a JSON value and rendering it.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from json.encoder import encode_basestring as quoted
from types import NoneType
from typing import Any

from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.graph import Envelope, reachable, uids
from graphjson._ir.op import defaults_of
from graphjson._ir.scalars import SCALAR_TYPES, Constant, Embedded, Float32
from graphjson._ir.tensor import DEFAULT_ALIGNMENT, ExtraFields
from graphjson._ops import Opaque
from graphjson._serde.json_text import render, with_sorted_keys
from graphjson._serde.models import VERSION

#: A line break and the indentation of each depth.
_LINE = tuple("\n" + "    " * depth for depth in range(6))
_KEY = ",\n            "
_SPELLINGS: dict[type, Callable[[Any], str]] = {
    NoneType: {None: "null"}.__getitem__,
    bool: ("false", "true").__getitem__,
    int: str,
    str: quoted,
    Float32: lambda number: quoted(number.digits),
}
_CONTEXT_DEFAULTS = {field.name: field.default for field in fields(Context) if field.name != "_extra"}
_ENVELOPE_DEFAULTS = {
    "context": {},
    "cudnn_backend_version": Envelope().cudnn_backend_version,
    "cudnn_frontend_version": Envelope().cudnn_frontend_version,
}


def table(graph: Graph) -> tuple[list[Tensor], dict[Tensor, int]]:
    """The tensors in the order in which they are written, and the uid of each, `peer_stats` included."""
    uid_of = uids(reachable(graph, peer_stats=True))
    has_peers = any(node.peer_stats for node in graph.nodes)
    tensors = sorted(reachable(graph) if has_peers else uid_of, key=uid_of.__getitem__)
    if order := graph._envelope.table_order:
        positions = {uid: position for position, uid in enumerate(order)}
        tensors.sort(key=lambda tensor: positions.get(uid_of[tensor], len(positions)))
    return tensors, uid_of


def serialize(graph: Graph) -> dict[str, Any]:
    """The graph's document as a JSON value. Its uids must be distinct."""
    document: dict[str, Any] = json.loads(write(graph, *table(graph)))
    return document


def write(graph: Graph, tensors: list[Tensor], uid_of: Mapping[Tensor, int]) -> str:
    """The graph's document, given its `table`."""
    entries, envelope, context = _Entries(uid_of), graph._envelope, graph.context
    defaults = {key: _value(getattr(context, key), 2) for key in _CONTEXT_DEFAULTS if key != "name" or context.name}
    members = {
        "context": _object(_with_kept(defaults, context._extra, _CONTEXT_DEFAULTS, 2), 1),
        "cudnn_backend_version": quoted(envelope.cudnn_backend_version),
        "cudnn_frontend_version": str(envelope.cudnn_frontend_version),
        "gid": str(envelope.gid),
        "json_version": quoted(VERSION),
        "nodes": _array(list(map(entries.node, graph.nodes)), 1),
        "tensors": _array(list(map(entries.tensor, tensors)), 1),
    }
    return _object(_with_kept(members, envelope.extra, _ENVELOPE_DEFAULTS, 1), 0) + "\n"


def _value(value: Any, depth: int) -> str:
    if (spell := _SPELLINGS.get(type(value))) is not None:
        return spell(value)
    return render(with_sorted_keys(value))[:-1].replace("\n", _LINE[depth])


def _object(members: Mapping[str, str], depth: int) -> str:
    """An object from the text of its values."""
    if not members:
        return "{}"
    line = _LINE[depth + 1]
    return f"{{{','.join([f'{line}{quoted(key)}: {members[key]}' for key in sorted(members)])}{_LINE[depth]}}}"


def _array(members: list[str], depth: int) -> str:
    line = _LINE[depth + 1]
    return f"[{line}{(',' + line).join(members)}{_LINE[depth]}]" if members else "[]"


def _with_kept(
    members: dict[str, str], kept: ExtraFields | None, defaults: Mapping[str, object], depth: int
) -> dict[str, str]:
    if kept is None:
        return members
    unwritten = [key for key in kept.absent if key in defaults and members[key] == _value(defaults[key], depth)]
    return (
        {key: _value(value, depth) for key, value in kept.redundant.items()}
        | {key: text for key, text in members.items() if key not in unwritten}
        | {key: _value(value, depth) for key, value in kept.unknown.items()}
    )


class _Entries:
    """The text of one document's nodes and tensors."""

    def __init__(self, uid_of: Mapping[Tensor, int]) -> None:
        self._uid_of = uid_of
        self._node_templates: dict[tuple[object, ...], tuple[list[str], list[str], list[str]]] = {}
        self._integers: dict[tuple[int, ...], str] = {}

    def node(self, node: Node) -> str:
        inputs, outputs, uid_of = node.inputs, node.outputs, self._uid_of
        key = (id(node.op), id(node._extra), *inputs, None, *outputs, *node.peer_stats)
        if (template := self._node_templates.get(key)) is None:
            template = self._node_templates[key] = self._node_template(node)
        pieces, input_ports, output_ports = template
        at = 1
        for port in input_ports:
            pieces[at] = str(uid_of[inputs[port]])
            at += 2
        pieces[at] = quoted(node.name)
        for port in output_ports:
            at += 2
            pieces[at] = str(uid_of[outputs[port]])
        return "".join(pieces)

    def _node_template(self, node: Node) -> tuple[list[str], list[str], list[str]]:
        """The entry in pieces, every other one a gap: for the uids of the sorted inputs, the name, and the outputs."""
        op, kind, gap = node.op, type(node.op), "\0"  # JSON text never holds a raw NUL
        members = {} if kind is Opaque else {name: _value(value, 3) for name, value in vars(op).items()}
        for name in kind.omitted_when_unset - op.model_fields_set:
            del members[name]
        members["tag"], members["name"] = quoted(op.tag), gap
        members["inputs"] = _object(dict.fromkeys(node.inputs, gap), 3)
        members["outputs"] = _object(dict.fromkeys(node.outputs, gap), 3)
        if kind.has_peer_stats:
            members["peer_stats"] = _array([self.tensor(peer).replace("\n", _LINE[2]) for peer in node.peer_stats], 3)
        if node._extra:
            members = _with_kept(members, node._extra, defaults_of(kind), 3)
        between = _object(members, 2).split(gap)
        pieces = [gap] * (2 * len(between) - 1)
        pieces[::2] = between
        return pieces, sorted(node.inputs), sorted(node.outputs)

    def _inline(self, integers: tuple[int, ...]) -> str:
        text = self._integers[integers] = f"[{','.join(map(str, integers))}]"
        return text

    def tensor(self, tensor: Tensor) -> str:
        scalar, offsets, dim, stride = tensor.scalar, tensor.ragged_offset, tuple(tensor.dim), tuple(tensor.stride)
        embedded, leading, constant_flag, ragged = "null", "", "", ""
        if tensor.alignment != DEFAULT_ALIGNMENT:
            leading = f'"alignment": {tensor.alignment}{_KEY}'
        if scalar is None:
            pass
        elif isinstance(scalar, Embedded):
            index = SCALAR_TYPES.index(scalar.data_type)
            embedded = _object({"index": str(index), "value": _value(scalar.value, 4)}, 3)
        elif isinstance(scalar, Constant):
            constant = _object({"raw": quoted(scalar.raw), "type": quoted(scalar.data_type)}, 3)
            leading += f'"compile_time_constant_value": {constant}{_KEY}'
            constant_flag = f'"has_compile_time_constant": true{_KEY}'
        if tensor.ragged_offset_multiplier != 1:
            ragged = f'"ragged_offset_multiplier": {tensor.ragged_offset_multiplier}{_KEY}'
        if offsets is not None:
            kept = tensor._extra
            if offsets.name and not (kept and "ragged_offset_name" in {*kept.redundant, *kept.absent}):
                ragged += f'"ragged_offset_name": {quoted(offsets.name)}{_KEY}'
            ragged += f'"ragged_offset_uid": {self._uid_of[offsets]}{_KEY}'
        name = f'"name": {quoted(tensor.name)}{_KEY}' if tensor.name else ""
        text = f"""{{
            {leading}"data_type": {quoted(tensor.data_type) if tensor.data_type else "null"},
            "dim": {self._integers.get(dim) or self._inline(dim)},
            {constant_flag}"is_pass_by_value": {"true" if tensor.is_pass_by_value else "false"},
            "is_virtual": {"true" if tensor.is_virtual else "false"},
            {name}"pass_by_value": {embedded},
            {ragged}"reordering_type": {quoted(tensor.reordering_type)},
            "stride": {self._integers.get(stride) or self._inline(stride)},
            "uid": {self._uid_of[tensor]}
        }}"""
        if tensor._extra is None:
            return text
        members = {key: _value(value, 3) for key, value in json.loads(text).items()}
        return _object(_with_kept(members, tensor._extra, {}, 3), 2)
