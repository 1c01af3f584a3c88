"""Undoing what cudnn-frontend does to a graph on its way into a document: the edits of a build, and colliding ports.

This runs before any check, so it trusts nothing about the tensors.
"""

from collections.abc import Iterator

from graphjson._diagnostics import Finding, listing
from graphjson._dtypes import INDEX_TYPES
from graphjson._graph import Graph, reachable
from graphjson._ops.attention import Attention, BackwardAttention
from graphjson._ops.base import Node, fault, has, operand, present, shaped
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._ops.reduction import Reduction
from graphjson._rules import attention, structure
from graphjson._scalars import Float32
from graphjson._tensor import Tensor, label

_ADDED = "Attn_scale Dropout_scale Dropout_scale_inv"
_WORKAROUND = "workaround_padding_mask_seq_len"


def restore(graph: Graph) -> list[Finding]:
    """Turn the graph, in place, into the one that its author made."""
    findings = list(_undo_build([node for node in graph.nodes if node.op.is_attention]))
    if graph._declared:
        findings += _repair_ports(graph)
    return findings


def _undo_build(nodes: list[Node]) -> Iterator[Finding]:
    changes = {node: list(_drop_added_ports(node)) if has(node, _ADDED) else [] for node in nodes}
    is_built = any(changes.values())
    for node, undone in changes.items():
        if "dO" in node.inputs:
            undone += _drop_padding_workaround(node)
        swapped = list(_swap_back(node))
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


def _repair_ports(graph: Graph) -> Iterator[Finding]:
    """Of two ports written under one name, the loser's tensor stays in the table with nothing that refers to it."""
    used = reachable(Graph(graph.nodes))
    spare = [tensor for tensor in graph._declared if tensor not in used and len(tensor.dim) == 3]
    if not spare:
        return
    pools: dict[object, list[Tensor]] = {}
    for tensor in spare:
        pools.setdefault("offsets" if _is_row_list(tensor) else "data", []).append(tensor)
    for node in graph.nodes:
        op, inputs = node.op, node.inputs
        if isinstance(op, Reduction) and inputs.keys() == {"X"} and "Y" in node.outputs:
            ports, kept_is_extra = ("X", "Group_offset"), _is_row_list(inputs["X"])
            fits = kept_is_extra or node["Y"].dim[:1] > inputs["X"].dim[:1]
            pool = pools.get("data" if kept_is_extra else "offsets")
        elif isinstance(op, MoeGroupedMatmul) and op.mode == "COMBINE" and "TopKScores" not in inputs:
            fits = inputs.keys() >= {"Token", "Weight", "TokenIndex"}
            ports, pool = ("Token", "TopKScores"), pools.get("data")
            kept_is_extra = (
                fits and inputs["Token"].dim[1:] != inputs["TokenIndex"].dim[1:2] + inputs["Weight"].dim[1:2]
            )
        else:
            continue
        # With several candidates, nothing says which one lost its port.
        if fits and pool and len(pool) == 1:
            first, second = ports
            lost = pool.pop()
            inputs[first], inputs[second] = (lost, inputs[first]) if kept_is_extra else (inputs[first], lost)
            message = f"{label(lost)} lost its port; reading {operand(node, first)} and {operand(node, second)}"
            yield fault(structure.COLLIDING_PORTS, node, first, message)


def _is_row_list(tensor: Tensor) -> bool:
    return tensor.data_type in INDEX_TYPES and tensor.dim[1:] == (1, 1)
