"""The allowlist of subgraphs that go to cuDNN.

cuDNN compiles some graphs and then returns wrong results. So it gets none with a known bug, and pointwise nodes and
reductions only in forms that a recording from a GPU shows to be right. Generated kernels compute the others.
"""

from collections.abc import Iterator

from graphjson import ops
from graphjson._backends.cudnn.compiler.engine_choice import why_avoided
from graphjson._ir import (
    Dims,
    Graph,
    Node,
    Port,
    Role,
    Tensor,
    Uses,
    connected,
    element_count,
    has,
    tensors_of,
    type_of,
)
from graphjson._ir.dtypes import BITS, BOOLEANS, INDEX_TYPES
from graphjson._ir.graph import with_offsets
from graphjson._ir.strides import axis_order, channels_last, packed, row_major, same_layout, span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import LARGEST_BATCH, Attention, attention_of
from graphjson._ops.attention.ports import BIAS, STATS
from graphjson._ops.common import X
from graphjson._ops.matmul import FIRST_TOKEN_OFFSET, OVERRIDES
from graphjson._ops.reduction import GROUP_OFFSET
from graphjson._ops.rope import Rotation
from graphjson._verify.known_bugs import Stack

#: Kinds that cuDNN takes only, or mostly, together with a matmul, a convolution or a norm.
_COMPANIONS = (ops.GenStats, ops.BatchNormInference, ops.BlockScaleQuantize, ops.BlockScaleDequantize)
_FLOATS = frozenset({"FLOAT", "HALF", "BFLOAT16"})
_QUANTIZED = frozenset({"FP8_E4M3", "FP8_E5M2", "INT8", "INT32"})
_REDUCTIONS = frozenset({"ADD", "MIN", "MAX", "AMAX"})

# The axes that a broadcast operand, or the result of a reduction, spans.
_ROW_MAJOR_SPANS: frozenset[Dims] = frozenset({(1, 2), (0, 2), (0, 1)})
_CHANNELS_LAST_SPANS: frozenset[Dims] = frozenset({(1,), (0, 2, 3)})

#: cuDNN's graph builder takes about three times as long for each parallel branch: a second at 9, and a minute at 15.
#: At 32 it runs out of memory.
MOST_BRANCHES = 8
_ANY_STACK = Stack()


def why_not_allowlisted(graph: Graph, stack: Stack = _ANY_STACK) -> str | None:
    """Says why cuDNN should not get this resolved graph as one plan, or returns None if it may."""
    if reason := why_avoided(graph.nodes, stack):
        return reason
    uses = Uses(graph.nodes)
    if _parallel_branches(graph, uses) > MOST_BRANCHES:
        return f"cuDNN's graph builder takes exponential time on more than {MOST_BRANCHES} parallel branches"
    roots = [node for node in graph.nodes if not _is_epilogue(node)]
    for node in roots:
        if node.op.is_data_movement or isinstance(node.op, Rotation):
            return f"cuDNN's results for {node.tag} are unchecked"
        if node.op.is_attention and node["Q"].dim[0] > LARGEST_BATCH:
            return f"cuDNN's attention fails at launch with a batch above {LARGEST_BATCH}"
    form = next(_unchecked(graph, uses, roots), None)
    return form and f"cuDNN's results are unchecked for {form}"


def _parents(node: Node, uses: Uses) -> list[Node]:
    return list(filter(None, map(uses.producer, node.inputs.values())))


def _parallel_branches(graph: Graph, uses: Uses) -> int:
    """Counts the chains of dependent nodes that cover the graph, which bounds how many nodes are independent."""
    tails: list[Node] = []
    ancestors: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        ancestors[node] = {ancestor for parent in _parents(node, uses) for ancestor in (parent, *ancestors[parent])}
        if tail := next((tail for tail in reversed(tails) if tail in ancestors[node]), None):
            tails.remove(tail)
        tails.append(node)
    return len(tails)


def _is_epilogue(node: Node) -> bool:
    """Returns whether the node is of a kind that cuDNN fuses onto a root op, before or after it."""
    return node.op.converts_operands and GROUP_OFFSET not in node


def _unchecked(graph: Graph, uses: Uses, roots: list[Node]) -> Iterator[str]:
    """Yields each form in the graph that no recording covers."""
    for node in roots:
        yield from _unchecked_root(node)
    if len(graph.nodes) > 1 and any(map(_stands_alone, roots)):
        yield "attention, experts or a matmul with overrides fused with other nodes"
    majors = [node for node in roots if not isinstance(node.op, _COMPANIONS)]
    if len(majors) > 1 and not _share_an_operand(majors):
        yield "several matmuls, convolutions or norms in one plan"
    if not _is_connected(graph, uses):
        yield "unconnected nodes in one plan"

    epilogue = [node for node in graph.nodes if _is_epilogue(node)]
    shapes = {tensor.dim for node in roots for tensor in tensors_of(node)}
    nestings: set[Dims] = set()
    downstream = set(roots)
    for node in epilogue:
        full = node["OUT_0"] if node.op.is_elementwise else node["X"]
        shapes = shapes or {full.dim}
        nestings.update(_nesting(tensor) for tensor in _stored(node) if tensor.dim == full.dim)
        if full.dim not in shapes:
            yield "pointwise nodes of several shapes in one plan"
        if any(isinstance(parent.op, ops.Reduction) for parent in _parents(node, uses)):
            yield "a node that reads a reduction"
        if not downstream.isdisjoint(_parents(node, uses)):
            downstream.add(node)
        elif any(map(is_matmul, roots)) and not _is_one_to_one(node):
            yield "a broadcast or a reduction that does not follow the matmul"
        yield from _unchecked_operands(node, fused=bool(roots))
        if isinstance(node.op, ops.Pointwise):
            yield from _unchecked_pointwise(node.op, node, roots)
        elif isinstance(node.op, ops.Reduction):
            yield from _unchecked_reduction(node.op, node, roots, alone=len(epilogue) == 1)
    if len(nestings) > 1:
        yield "operands whose axes nest differently"


def is_matmul(node: Node) -> bool:
    return isinstance(node.op, ops.Matmul)


def _stored(node: Node) -> list[Tensor]:
    return [tensor for tensor in tensors_of(node) if not tensor.is_virtual]


def _is_one_to_one(node: Node) -> bool:
    (result,) = node.outputs.values()
    return all(tensor.dim == result.dim or element_count(tensor) == 1 for tensor in node.inputs.values())


def _stands_alone(root: Node) -> bool:
    return root.op.is_attention or has(root, FIRST_TOKEN_OFFSET, *OVERRIDES)


def _share_an_operand(nodes: list[Node]) -> bool:
    """Returns whether the nodes are products of one A, as in a gated unit."""
    return all(map(is_matmul, nodes)) and len({(node["A"], node["C"].dim) for node in nodes}) == 1


def _is_connected(graph: Graph, uses: Uses) -> bool:
    """Returns whether results link every node to every other, leaving aside epilogue nodes whose result is unused."""
    used = (n for n in graph.nodes if any(uses.readers(t) or not t.is_virtual for t in n.outputs.values()))
    live = {*used, *(node for node in graph.nodes if not _is_epilogue(node))}
    groups = {node: {node} for node in live}
    for node in live:
        merged = groups[node].union(*(groups[parent] for parent in _parents(node, uses)))
        groups |= dict.fromkeys(merged, merged)
    return all(len(group) == len(groups) for group in groups.values())


def _spans(tensor: Tensor) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(tensor.dim) if extent > 1)


def _unit_axis(tensor: Tensor) -> int | None:
    return next((axis for axis in _spans(tensor) if tensor.stride[axis] == 1), None)


def _nesting(tensor: Tensor) -> Dims:
    """Returns the axes from the innermost on, as far as their order matters: at rank 3 the outer two may swap."""
    axes = tuple(sorted(_spans(tensor), key=tensor.stride.__getitem__))
    return axes[:1] if len(tensor.dim) == 3 else axes


def is_plain_matrix(tensor: Tensor) -> bool:
    """Returns whether a matmul's operand has contiguous rows or columns, and repeats no element."""
    return 1 in tensor.stride[-2:] and all(tensor.stride[axis] for axis in _spans(tensor))


def is_packed(tensor: Tensor) -> bool:
    return span(tensor.dim, tensor.stride) == element_count(tensor) and all(tensor.stride[a] for a in _spans(tensor))


def _has_aligned_rows(tensor: Tensor) -> bool:
    steps = [tensor.stride[axis] for axis in _spans(tensor) if axis != _unit_axis(tensor)]
    return _unit_axis(tensor) is not None and all(step and _is_aligned(tensor, step) for step in steps)


def _is_aligned(tensor: Tensor, elements: int) -> bool:
    return elements * BITS[type_of(tensor)] % (8 * DEFAULT_ALIGNMENT) == 0


def _laid_out(tensor: Tensor, stride: Dims) -> bool:
    return tensor.is_virtual or same_layout(tensor.dim, tensor.stride, stride)


def _unchecked_root(node: Node) -> Iterator[str]:
    """cuDNN's checks pass more layouts than its kernels are known to read."""
    stored = [tensor for tensor in with_offsets(_stored(node)) if element_count(tensor) > 1]
    operands = [tensor for tensor in stored if tensor.reordering_type == "NONE" and tensor.data_type not in INDEX_TYPES]
    if not all(is_packed(tensor) for tensor in stored if tensor.data_type in INDEX_TYPES and len(_spans(tensor)) == 1):
        yield "offsets or lengths with gaps between them"
    if len(set(node.inputs.values())) < len(node.inputs):
        yield "a fused result on several ports of one node"
    if any(tensor.alignment < DEFAULT_ALIGNMENT for tensor in operands):
        yield "an operand that is not aligned to 16 bytes"
    if node.op.is_attention:
        yield from _unchecked_attention(attention_of(node), node)
    elif is_matmul(node):
        if len(node["C"].dim) != 3:
            yield f"a matmul of rank {len(node['C'].dim)}"
        if not all(is_plain_matrix(tensor) for tensor in operands):
            yield "a matrix with neither rows nor columns contiguous"
    elif node.op.is_normalization and X in node:
        order = axis_order(node["X"].stride)
        if not all(len(t.dim) == len(order) and _laid_out(t, packed(t.dim, order)) for t in operands):
            yield "a norm whose operands are not all packed in one order"
    elif any(_unit_axis(tensor) is None for tensor in operands):
        yield "an operand with no axis of stride 1"


def _unchecked_attention(op: Attention, node: Node) -> Iterator[str]:
    if not op.is_fp8 and len({tensor.data_type for _, tensor in connected(node, Role.DATA)}) > 1:
        yield "attention on operands of several types"
    for port, tensor in connected(node):
        if port.role is Role.SCALE and tensor.data_type != "FLOAT":
            yield f"{port} of type {tensor.data_type}"
        if not (tensor.is_virtual or suits_attention(port, tensor)):
            yield f"{port} with stride {list(tensor.stride)}"


def suits_attention(port: Port, tensor: Tensor) -> bool:
    """Returns whether a tensor is laid out as attention's kernels expect on this port."""
    if port.role is Role.DATA or port == BIAS:
        rows = [tensor.stride[axis] for axis in _spans(tensor) if axis != 3 and (axis or not tensor.ragged_offset)]
        return tensor.stride[3] == 1 and all(_is_aligned(tensor, step) for step in rows)
    if tensor.ragged_offset or tensor.reordering_type != "NONE" or port.role is Role.PAGE_TABLE:
        return True
    return is_packed(tensor) if port == STATS else same_layout(tensor.dim, tensor.stride, row_major(tensor.dim))


def _unchecked_operands(node: Node, fused: bool) -> Iterator[str]:
    if node.op.own_compute_type() not in (None, "FLOAT", "BOOLEAN"):
        yield f"computing in {node.op.own_compute_type()}"
    for tensor in tensors_of(node):
        data_type = type_of(tensor)
        is_mask = data_type in BOOLEANS and tensor.is_virtual
        if not (data_type in _FLOATS or is_mask or (fused and data_type in _QUANTIZED)):
            yield f"an operand of type {data_type}"
        if tensor.ragged_offset or tensor.reordering_type != "NONE":
            yield "a ragged or reordered operand"
    for tensor in _stored(node):
        if tensor.alignment < DEFAULT_ALIGNMENT or not (is_packed(tensor) or _has_aligned_rows(tensor)):
            yield "an operand whose rows are not aligned to 16 bytes"


def _fused_spans(full: Tensor, roots: list[Node]) -> set[tuple[int, ...]]:
    """Returns what an operand may span beside a matmul or a convolution: columns, channels or, with no batch, rows."""
    last = len(full.dim) - 1
    if all(map(is_matmul, roots)):
        return {(last,), (last - 1,)} if max(full.dim[:-2], default=1) == 1 else {(last,)}
    return {(1,)} if any(node.op.is_convolution for node in roots) else set()


def _is_checked_alone(full: Tensor, smaller: Tensor) -> bool:
    """Returns whether a broadcast of `smaller`, or a reduction to it, has been seen to be right with no root op."""
    if len(full.dim) == 3 and 1 not in full.dim:
        layout, spans, inner = row_major, _ROW_MAJOR_SPANS, full.dim[2]
    elif len(full.dim) == 4 and 1 not in full.dim:
        layout, spans, inner = channels_last, _CHANNELS_LAST_SPANS, full.dim[1]
    else:
        return False
    as_checked = _laid_out(full, layout(full.dim)) and _laid_out(smaller, layout(smaller.dim))
    return as_checked and inner % 8 == 0 and (_spans(smaller) in spans or element_count(smaller) == 1)


def _unchecked_pointwise(op: ops.Pointwise, node: Node, roots: list[Node]) -> Iterator[str]:
    result, parameters = node["OUT_0"], op.parameters()
    has_scalar = any(element_count(tensor) == 1 for tensor in node.inputs.values())
    if parameters.keys() & {"elu_alpha", "softplus_beta"}:
        yield f"{op.mode} with a parameter"
    if parameters.get("relu_lower_clip_slope") and len(parameters) > 1:
        yield "a RELU with both a slope and a clip"
    if not roots and len(result.dim) != 3 and has_scalar and not _laid_out(result, channels_last(result.dim)):
        yield "a scalar operand beside tensors that are not channels-last"
    if op.mode == "GEN_INDEX" and (roots or len(result.dim) != 3 or op.axis != 1):
        yield "this GEN_INDEX"
    for tensor in node.inputs.values():
        if tensor.dim == result.dim or element_count(tensor) == 1:
            continue
        is_checked = _spans(tensor) in _fused_spans(result, roots) if roots else _is_checked_alone(result, tensor)
        if not (is_checked and is_packed(tensor)):
            yield f"a broadcast of {list(tensor.dim)} to {list(result.dim)}"


def _unchecked_reduction(op: ops.Reduction, node: Node, roots: list[Node], alone: bool) -> Iterator[str]:
    source, result = node["X"], node["Y"]
    if roots:
        after_product = all(is_matmul(root) and root["C"].dim == source.dim for root in roots)
        is_unbatched = max(source.dim[:-2], default=1) == 1
        is_checked = after_product and is_unbatched and len(_spans(result)) < len(_spans(source))
    else:
        is_checked = alone and len(source.dim) == 4 and _is_checked_alone(source, result)
    if not (is_checked and op.mode in _REDUCTIONS and result.data_type == "FLOAT" and is_packed(result)):
        yield f"a reduction of {list(source.dim)} to {list(result.dim)} by {op.mode}"
