"""Undoing what befalls a graph on its way into a document: the edits of a build, and swapped or colliding ports.

This runs before any check, so it trusts nothing about the tensors.
"""

from collections.abc import Iterator

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import attention, structure
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.graph import Graph, producers, reachable
from graphjson._ir.op import Node, fault, has, operand, present, shaped
from graphjson._ir.scalars import Float32
from graphjson._ir.strides import row_major
from graphjson._ir.tensor import Tensor, label
from graphjson._ops.attention import Attention, BackwardAttention, ForwardAttention
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._ops.reduction import Reduction

COLLIDING_KINDS = frozenset({Reduction, MoeGroupedMatmul})
_ADDED = "Attn_scale Dropout_scale Dropout_scale_inv"
_WORKAROUND = "workaround_padding_mask_seq_len"


def restore(graph: Graph) -> list[Finding]:
    """Turn the graph, in place, into the one that its author made."""
    nodes = [node for node in graph.nodes if node.op.is_attention or type(node.op) in COLLIDING_KINDS]
    findings = list(_undo_build([node for node in nodes if node.op.is_attention]))
    findings += _swap_dropout_back([node for node in nodes if isinstance(node.op, ForwardAttention)])
    if colliding := list(filter(may_have_lost_port, nodes)):
        findings += _repair_ports(graph, colliding)
    return findings


def _undo_build(nodes: list[Node]) -> Iterator[Finding]:
    changes = {node: list(_drop_added_ports(node)) if has(node, _ADDED) else [] for node in nodes}
    is_built = any(changes.values())
    for node, undone in changes.items():
        if "dO" in node.inputs:
            undone += _drop_padding_workaround(node)
        swapped = list(_swap_back(node))
        if swapped:
            _repack_scales(node)
        if swapped and not is_built:
            message = f"{listing([operand(node, port) for port in swapped])} looked transposed, as after a build"
            yield fault(attention.TRANSPOSED_KEY, node, swapped[0], f"{message}; now {shaped(node, swapped[0])}")
        elif undone := undone + [f"swapped the last axes of {port} back" for port in swapped]:
            yield fault(attention.BUILT_DOCUMENT, node, "inputs", f"taken after a build; {listing(undone)}")


def _drop_added_ports(node: Node) -> Iterator[str]:
    op = node.op
    assert isinstance(op, Attention)
    for port, tensor in present(node, _ADDED):
        value = tensor.scalar and tensor.scalar.value
        if port == "Attn_scale":
            stated = op.attn_scale_value
            added = isinstance(value, Float32) and stated is not None and value.digits.upper() == stated.digits.upper()
        else:
            added = value is not None and op.dropout_probability is not None and isinstance(op, BackwardAttention)
        if added:
            del node.inputs[port]
            yield f"dropped the {port} that it added"


def _drop_padding_workaround(node: Node) -> Iterator[str]:
    """For cuDNN 9.15 and earlier, the frontend adds a padding mask whose lengths it fills with the full ones."""
    lengths = present(node, "SEQ_LEN_Q SEQ_LEN_KV")
    if [tensor.name for _, tensor in lengths] == [f"{_WORKAROUND}_q", f"{_WORKAROUND}_kv"]:
        del node.inputs["SEQ_LEN_Q"], node.inputs["SEQ_LEN_KV"]
        node.op = node.op.with_attributes(padding_mask=False)
        yield "dropped the padding mask that it added"


def _swap_back(node: Node) -> Iterator[str]:
    """A build transposes an unpaged K, and in backward nodes V too. The port beside each gives its head size."""
    ports = {"K": "Q", "V": "dO"} if "dO" in node.inputs else {"K": "Q"}
    for port, beside in ports.items():
        if port not in node.inputs or beside not in node.inputs or f"Page_table_{port}" in node:
            continue
        tensor, other = node[port], node[beside]
        if not len(tensor.dim) == len(tensor.stride) == len(other.dim) == 4:
            continue
        width = tensor.dim[2] if other is tensor and tensor.stride[3] != 1 else other.dim[3]
        if (tensor.dim[2], tensor.stride[2]) == (width, 1) != (tensor.dim[3], tensor.stride[3]):
            scales = node.inputs.get(f"Descale_{port}") if node.tag.startswith("SDPA_MXFP8") else None
            for swapped in filter(None, (tensor, scales)):
                swapped.dim = swapped.dim[:2] + swapped.dim[:1:-1]
                swapped.stride = swapped.stride[:2] + swapped.stride[:1:-1]
            yield port


def _repack_scales(node: Node) -> None:
    """A build overwrites the strides of these tiled scales, which do not describe their bytes in any case."""
    for _, scales in present(node, "Descale_Q_T Descale_K_T"):
        scales.stride = row_major(scales.dim)


def _swap_dropout_back(nodes: list[Node]) -> Iterator[Finding]:
    for node in nodes:
        mask, scale = node.inputs.get("Dropout_mask"), node.inputs.get("Dropout_scale")
        if mask and scale and set(mask.dim) == {1} and set(scale.dim) - {1}:
            message = f"{shaped(node, 'Dropout_scale')} and {operand(node, 'Dropout_mask')} is one element"
            yield fault(attention.SWAPPED_DROPOUT, node, "Dropout_scale", f"{message}, so the two are swapped")
            node.inputs.update(Dropout_mask=scale, Dropout_scale=mask)


def may_have_lost_port(node: Node) -> bool:
    """cudnn-frontend writes a REDUCTION's group offsets as X, and a mixture's scores as Token."""
    op, inputs = node.op, node.inputs
    if isinstance(op, MoeGroupedMatmul):
        return (
            op.mode == "COMBINE" and "TopKScores" not in inputs and inputs.keys() >= {"Token", "Weight", "TokenIndex"}
        )
    if not isinstance(op, Reduction) or inputs.keys() != {"X"} or "Y" not in node.outputs:
        return False
    kept, groups = inputs["X"], node["Y"].dim[:1]
    if _is_row_list(kept):
        return groups in ((), kept.dim[:1], (kept.dim[0] - 1,))
    return groups > kept.dim[:1] == (1,)


def _repair_ports(graph: Graph, nodes: list[Node]) -> Iterator[Finding]:
    """Of two ports written under one name, the loser's tensor is still in the table, and usually nothing reads it."""
    used = reachable(Graph(graph.nodes))
    read = {tensor for node in graph.nodes for tensor in node.inputs.values()}
    spare = [tensor for tensor in graph._declared if tensor not in used and len(tensor.dim) == 3]
    earlier = producers(Graph(graph.nodes[: graph.nodes.index(nodes[0])]))
    unread = [tensor for tensor in earlier if tensor.is_virtual and tensor not in read and len(tensor.dim) in (0, 3)]
    data = [tensor for tensor in spare if not _is_row_list(tensor)] or unread
    offsets = [tensor for tensor in spare if _is_row_list(tensor)]
    groups = {node["FirstTokenOffset"] for node in graph.nodes if "FirstTokenOffset" in node.inputs}
    for node in nodes:
        if isinstance(node.op, MoeGroupedMatmul):
            first, second, kept = "Token", "TopKScores", node["Token"]
            is_token = kept.dim[1:] == node["TokenIndex"].dim[1:2] + node["Weight"].dim[1:2]
            kept_is_second, pool = kept.dim[2:] == (node.op.top_k,) and not is_token, data
        else:
            first, second, kept = "X", "Group_offset", node["X"]
            kept_is_second = _is_row_list(kept)
            pool = data if kept_is_second else offsets or list(groups)
        # With several candidates, nothing says which one lost its port.
        if len(pool) == 1:
            lost = pool.pop()
            node.inputs[first], node.inputs[second] = (lost, kept) if kept_is_second else (kept, lost)
            message = f"{label(lost)} lost its port; reading {operand(node, first)} and {operand(node, second)}"
            yield fault(structure.COLLIDING_PORTS, node, first, message)
        elif kept in groups and first == "X":
            message = f"{operand(node, first)} holds group offsets, and the document lost which tensor is reduced"
            help = "cudnn-frontend writes both ports as X. Rename this one Group_offset, and add the real X."
            yield fault(structure.MISSING_PORT, node, first, message, help)


def _is_row_list(tensor: Tensor) -> bool:
    return tensor.data_type in INDEX_TYPES and tensor.dim[1:] == (1, 1)
