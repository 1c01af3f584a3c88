"""Describes the properties of a tensor, a node and a context that affect results, as exact and readable text.

Whatever is left out here is invisible to `fingerprint` and to `diff`. None stands for a property that is not set.
"""

import json
import math
import struct
from collections.abc import Iterator
from contextlib import suppress

from graphjson._ir import Context, Graph, Node, Tensor
from graphjson._ir.scalars import Constant, Float32, Scalar
from graphjson._ir.tensor import ExtraFields
from graphjson._ops.layout import Concatenate

Item = Node | Tensor
Properties = dict[str, str | None]

_SHORT_NAMES = {"attn_scale_value": "attn_scale"}


def text(value: object) -> str | None:
    """Formats an attribute's value. Floats that differ in any bit differ in their text."""
    if isinstance(value, Float32):
        return _shortest(value)
    if isinstance(value, tuple):
        return f"[{', '.join(str(text(member)) for member in value)}]"
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _shortest(value: Float32) -> str:
    if math.isnan(value):
        return f"nan({value.digits.upper()})"
    for precision in range(1, 9):
        rounded = float(f"{value:.{precision}g}")
        with suppress(OverflowError):
            if struct.pack(">f", rounded) == bytes.fromhex(value.digits):
                return repr(rounded)
    return repr(float(f"{value:.9g}"))


def scalar_text(scalar: Scalar) -> str:
    """Formats a scalar, as in `FLOAT 0.125` or `constant INT32 -2`."""
    value: object = scalar.value
    if isinstance(scalar, Constant):
        if math.isnan(scalar.value):
            value = f"nan({scalar.raw.upper()})"
        elif scalar.data_type == "FLOAT":
            value = Float32(scalar.raw)
    elif scalar.data_type == "DOUBLE":
        value = "inf, -inf or nan" if scalar.value is None else float(scalar.value)
    return f"{'constant ' * isinstance(scalar, Constant)}{scalar.data_type} {text(value)}"


def unknown(extra: ExtraFields | None) -> Properties:
    """Returns the keys from a newer frontend. They may mean anything, so they all count."""
    return {key: json.dumps(extra.unknown[key], sort_keys=True) for key in sorted(extra.unknown)} if extra else {}


def of_tensor(tensor: Tensor, context: Context) -> Properties:
    dim, stride = list(tensor.dim), list(tensor.stride)
    if tensor.scalar is not None and {*dim, *stride} <= {1}:
        dim = stride = [1]  # inference gives a scalar the rank of whichever of its readers comes first
    default_type = context.intermediate_data_type if tensor.is_virtual else context.io_data_type
    return {
        "data_type": tensor.data_type or default_type,
        "dim": str(dim),
        "stride": str(stride),
        "is_virtual": "true" if tensor.is_virtual else "false",
        "is_pass_by_value": "true" if tensor.is_pass_by_value else "false",
        "value": None if tensor.scalar is None else scalar_text(tensor.scalar),
        "reordering_type": tensor.reordering_type,
        "ragged_offset_multiplier": str(tensor.ragged_offset_multiplier),
        "alignment": str(tensor.alignment),
        **unknown(tensor._extra),
    }


def of_node(node: Node, context: Context) -> Properties:
    op, attributes = node.op, node.op.effective_attributes()
    if not isinstance(op, Concatenate):
        attributes["compute_data_type"] = attributes.get("compute_data_type") or context.compute_data_type
    if op.is_attention or not op.is_known:
        attributes["intermediate_data_type"] = context.intermediate_data_type  # of the tensors within the node
    stated = {_SHORT_NAMES.get(name, name): text(value) for name, value in attributes.items()}
    return {"tag": node.tag, **stated, **unknown(node._extra)}


def of_item(item: Item, context: Context) -> Properties:
    return of_node(item, context) if isinstance(item, Node) else of_tensor(item, context)


def of_graph(graph: Graph) -> Properties:
    """Returns the graph-wide settings. The context's types count only through what takes them."""
    names = ("sm_count", "is_dynamic_shape_enabled", "is_override_shape_enabled")
    settings = {name: text(getattr(graph.context, name)) for name in names}
    envelope = {f"/{key}": value for key, value in unknown(graph._envelope.extra).items()}
    return settings | unknown(graph.context._extra) | envelope


def links(item: Item) -> Iterator[tuple[str, str, Tensor]]:
    """Yields the side, the port and the tensor of each link that leaves a node or a ragged tensor."""
    if isinstance(item, Node):
        for side, ports in (("inputs", item.inputs), ("outputs", item.outputs)):
            for port, tensor in ports.items():
                yield side, port, tensor
        for index, peer in enumerate(item.peer_stats):
            yield "peer_stats", f"peer_stats[{index}]", peer
    elif item.ragged_offset is not None:
        yield "offsets", "ragged_offset", item.ragged_offset


def in_port_order(node: Node) -> list[tuple[str, str, Tensor]]:
    """Returns the node's links as its kind declares them: inputs first, and numbered ports by number."""
    rank = {port: index for index, port in enumerate(node.op.inputs.names + node.op.outputs.names)}
    return sorted(links(node), key=lambda link: (link[0] == "outputs", rank.get(link[1], 0), len(link[1]), link[1]))


def kind(node: Node) -> str:
    """Names the node's kind and mode, as in `MATMUL` or `POINTWISE ADD`."""
    return " ".join(filter(None, (node.tag, node.op.mode_name())))
