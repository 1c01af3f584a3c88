"""Turns a loaded graph back into the one that its author made.

cudnn-frontend edits attention nodes when it builds them, and writes some pairs of ports under one name. This pass
undoes both. It runs before verification, so it assumes nothing about the tensors.
"""

from collections.abc import Iterator

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import attention, structure
from graphjson._ir import (
    Graph,
    Node,
    Rewriter,
    Role,
    Tensor,
    Uses,
    connected,
    label,
    operand,
    present,
    report,
    shaped,
    tensors_of,
)
from graphjson._ir.dtypes import INDEX_TYPES
from graphjson._ir.node import set_attributes
from graphjson._ir.scalars import Float32
from graphjson._ir.strides import as_column, row_major
from graphjson._ops.attention import attention_of, page_tables, ports
from graphjson._ops.attention.ports import DO, K, Q, V
from graphjson._ops.common import X, Y
from graphjson._ops.matmul import FIRST_TOKEN_OFFSET, TOKEN, TOKEN_INDEX, TOP_K_SCORES, WEIGHT, MoeGroupedMatmul
from graphjson._ops.reduction import GROUP_OFFSET

_WORKAROUND = "workaround_padding_mask_seq_len"
_SCALES_OF_K_AND_V = dict(zip((K, V), ports.block_scales(K, V), strict=True))
_TRANSPOSED_SCALES = ports.block_scales(ports.Q_T, ports.K_T)


def normalize(graph: Graph) -> list[Finding]:
    """Normalizes the graph in place, and reports what it changed."""
    attention = [node for node in graph.nodes if node.op.is_attention]
    findings = [*_undo_build(graph, attention), *_swap_dropout_back(graph, attention)] if attention else []
    if colliding := list(filter(_may_have_lost_port, graph.nodes)):
        findings += _repair_ports(graph, colliding)
    return findings


def widen_index_vectors(graph: Graph, ragged: list[Tensor]) -> None:
    """Makes rank-1 offsets and lengths [n,1,1,1], as cudnn-frontend does, unless another node relies on their rank."""
    indices = [tensor.ragged_offset for tensor in ragged]
    indices += [tensor for node in graph.nodes if node.op.is_attention for _, tensor in connected(node, Role.LENGTHS)]
    vectors = {tensor for tensor in indices if tensor and len(tensor.dim) == len(tensor.stride) == 1}
    for node in graph.nodes if vectors else ():
        if not node.op.is_attention:
            vectors.difference_update(tensors_of(node))
    for tensor in vectors:
        tensor.dim, tensor.stride = as_column(tensor.dim), as_column(tensor.stride)


def _set_inputs(graph: Graph, node: Node, tensors: dict[str, Tensor | None]) -> None:
    rewriter = Rewriter(graph)  # made only here, since most documents need no change and so no index
    for port, tensor in tensors.items():
        rewriter.set_port(node, port, tensor)


def _undo_build(graph: Graph, nodes: list[Node]) -> Iterator[Finding]:
    changes = {node: list(_drop_added_ports(graph, node)) for node in nodes}
    is_built = any(changes.values())
    for node, undone in changes.items():
        if node.op.is_backward:
            undone += _drop_padding_workaround(graph, node)
        swapped = list(_swap_back(node))
        if swapped:
            _repack_scales(node)
        if swapped and not is_built:
            message = f"{listing([operand(node, port) for port in swapped])} looked transposed, as after a build"
            yield report(attention.TRANSPOSED_KEY, node, swapped[0], f"{message}; now {shaped(node, swapped[0])}")
        elif undone := undone + [f"swapped the last axes of {port} back" for port in swapped]:
            yield report(attention.BUILT_DOCUMENT, node, "inputs", f"taken after a build; {listing(undone)}")


def _drop_added_ports(graph: Graph, node: Node) -> Iterator[str]:
    op = attention_of(node)
    for port, tensor in present(node, ports.ATTN_SCALE, ports.DROPOUT_SCALE, ports.DROPOUT_SCALE_INV):
        value = tensor.scalar and tensor.scalar.value
        if port == ports.ATTN_SCALE:
            stated = op.attn_scale_value
            added = isinstance(value, Float32) and stated is not None and value.digits.upper() == stated.digits.upper()
        else:
            added = value is not None and op.dropout_probability is not None and op.is_backward
        if added:
            _set_inputs(graph, node, {port: None})
            yield f"dropped the {port} that it added"


def _drop_padding_workaround(graph: Graph, node: Node) -> Iterator[str]:
    """For cuDNN 9.15 and earlier, the frontend adds a padding mask whose lengths it fills with the full ones."""
    lengths = present(node, ports.SEQ_LEN_Q, ports.SEQ_LEN_KV)
    if [tensor.name for _, tensor in lengths] == [f"{_WORKAROUND}_q", f"{_WORKAROUND}_kv"]:
        _set_inputs(graph, node, {port: None for port, _ in lengths})
        set_attributes(node, padding_mask=False)
        yield "dropped the padding mask that it added"


def _swap_back(node: Node) -> Iterator[str]:
    """A build transposes an unpaged K, and in backward nodes V too. The port beside each gives its head size."""
    for port, beside in ((K, Q), (V, DO)):
        if port not in node.inputs or beside not in node.inputs or port in page_tables(node):
            continue
        tensor, other = node[port], node[beside]
        if not len(tensor.dim) == len(tensor.stride) == len(other.dim) == 4:
            continue
        width = tensor.dim[2] if other is tensor and tensor.stride[3] != 1 else other.dim[3]
        if (tensor.dim[2], tensor.stride[2]) == (width, 1) != (tensor.dim[3], tensor.stride[3]):
            scales = dict(connected(node, Role.BLOCK_SCALE)).get(_SCALES_OF_K_AND_V[port])
            for swapped in filter(None, (tensor, scales)):
                swapped.dim = swapped.dim[:2] + swapped.dim[:1:-1]
                swapped.stride = swapped.stride[:2] + swapped.stride[:1:-1]
            yield port


def _repack_scales(node: Node) -> None:
    """A build overwrites the strides of these tiled scales, which do not describe their bytes in any case."""
    for _, scales in present(node, *_TRANSPOSED_SCALES):
        scales.stride = row_major(scales.dim)


def _swap_dropout_back(graph: Graph, nodes: list[Node]) -> Iterator[Finding]:
    for node in nodes:
        mask, scale = node.inputs.get(ports.DROPOUT_MASK), node.inputs.get(ports.DROPOUT_SCALE)
        if not node.op.is_backward and mask and scale and set(mask.dim) == {1} and set(scale.dim) - {1}:
            message = f"{shaped(node, 'Dropout_scale')} and {operand(node, 'Dropout_mask')} is one element"
            yield report(attention.SWAPPED_DROPOUT, node, "Dropout_scale", f"{message}, so the two are swapped")
            _set_inputs(graph, node, {ports.DROPOUT_MASK: scale, ports.DROPOUT_SCALE: mask})


def _may_have_lost_port(node: Node) -> bool:
    """cudnn-frontend writes a REDUCTION's group offsets as X, and a mixture's scores as Token."""
    op, inputs = node.op, node.inputs
    if inputs.keys() >= {TOKEN, WEIGHT, TOKEN_INDEX}:
        return op.mode_name() == "COMBINE" and TOP_K_SCORES not in inputs
    if inputs.keys() != {X} or GROUP_OFFSET not in op.inputs.names or Y not in node.outputs:
        return False
    rows, groups = inputs[X].dim[:1], node[Y].dim[:1]
    if _is_row_list(inputs[X]):
        return groups in ((), rows, (rows[0] - 1,))
    return rows == (1,) and groups > (1,)


def _repair_ports(graph: Graph, nodes: list[Node]) -> Iterator[Finding]:
    """Of two ports written under one name, the loser's tensor is still in the table, and usually nothing reads it."""
    uses = Uses(graph.nodes)
    spare = [t for t in graph._declared if not (uses.nodes_on(t) or uses.is_used(t)) and len(t.dim) == 3]
    earlier = {t: None for node in graph.nodes[: graph.nodes.index(nodes[0])] for t in node.outputs.values()}
    unread = [
        tensor for tensor in earlier if tensor.is_virtual and not uses.readers(tensor) and len(tensor.dim) in (0, 3)
    ]
    data = [tensor for tensor in spare if not _is_row_list(tensor)] or unread
    offsets = [tensor for tensor in spare if _is_row_list(tensor)]
    groups = {node[FIRST_TOKEN_OFFSET] for node in graph.nodes if FIRST_TOKEN_OFFSET in node.inputs}
    for node in nodes:
        if isinstance(node.op, MoeGroupedMatmul):
            first, second, kept = TOKEN.name, TOP_K_SCORES.name, node[TOKEN]
            is_token = kept.dim[1:] == node["TokenIndex"].dim[1:2] + node["Weight"].dim[1:2]
            kept_is_second, pool = kept.dim[2:] == (node.op.top_k,) and not is_token, data
        else:
            first, second, kept = X.name, GROUP_OFFSET.name, node[X]
            kept_is_second = _is_row_list(kept)
            pool = data if kept_is_second else offsets or list(groups)
        # With several candidates, nothing says which one lost its port.
        if len(pool) == 1:
            lost = pool.pop()
            _set_inputs(graph, node, {first: lost, second: kept} if kept_is_second else {second: lost})
            message = f"{label(lost)} lost its port; reading {operand(node, first)} and {operand(node, second)}"
            yield report(structure.COLLIDING_PORTS, node, first, message)
        elif kept in groups and first == X:
            message = f"{operand(node, first)} holds group offsets, and the document lost which tensor is reduced"
            help = "cudnn-frontend writes both ports as X. Rename this one Group_offset, and add the real X."
            yield report(structure.MISSING_PORT, node, first, message, help)


def _is_row_list(tensor: Tensor) -> bool:
    return tensor.data_type in INDEX_TYPES and tensor.dim[1:] == (1, 1)
