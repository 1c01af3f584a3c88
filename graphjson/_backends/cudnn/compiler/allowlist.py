"""Which graphs cuDNN may be given. That it compiles one does not show that it computes it.

Besides the known faults, their neighbours stay out: pointwise nodes and reductions go to cuDNN only in the forms
whose results have been checked on a GPU.
"""

from collections.abc import Iterator

from graphjson._ir import Dims, Graph, Node, Role, Tensor, connected, element_count, type_of
from graphjson._ir.dtypes import BITS, BOOLEANS, INDEX_TYPES
from graphjson._ir.graph import with_offsets
from graphjson._ir.strides import axis_order, channels_last, packed, row_major, same_layout, span
from graphjson._ir.tensor import DEFAULT_ALIGNMENT
from graphjson._ops.attention import LARGEST_BATCH, Attention
from graphjson._ops.convolution import Convolution
from graphjson._ops.pointwise import Pointwise
from graphjson._ops.reduction import Reduction
from graphjson._verify.known_bugs import bugs_in

#: Kinds that cuDNN has taken up lately, in an engine whose results have not been checked.
_REWRITTEN = frozenset({"SLICE", "TRANSPOSE", "RESHAPE", "CONCATENATE", "ROPE", "ROPE_BWD"})
#: Kinds that cuDNN takes only, or mostly, together with a matmul, a convolution or a norm.
_COMPANIONS = frozenset({"GENSTATS", "BATCHNORM_INFERENCE", "BLOCK_SCALE_QUANTIZE", "BLOCK_SCALE_DEQUANTIZE"})
_FLOATS = frozenset({"FLOAT", "HALF", "BFLOAT16"})
_QUANTIZED = frozenset({"FP8_E4M3", "FP8_E5M2", "INT8", "INT32"})
_REDUCTIONS = frozenset({"ADD", "MIN", "MAX", "AMAX"})

# The axes that a broadcast operand, or the result of a reduction, spans.
_ROW_MAJOR_SPANS: frozenset[Dims] = frozenset({(1, 2), (0, 2), (0, 1)})
_CHANNELS_LAST_SPANS: frozenset[Dims] = frozenset({(1,), (0, 2, 3)})

#: cuDNN's graph builder takes about three times as long for each parallel branch: a second at 9, and a minute at 15.
MOST_BRANCHES = 8


def distrust(graph: Graph) -> str | None:
    """Why cuDNN should not be given this resolved graph as one plan, or None if it may."""
    for _, _, known in bugs_in(graph):
        return f"cuDNN {known.effect}"
    if parallel_branches(graph) > MOST_BRANCHES:
        return f"cuDNN's graph builder takes exponential time on more than {MOST_BRANCHES} parallel branches"
    anchors = [node for node in graph.nodes if not _is_glue(node)]
    for node in anchors:
        if node.tag in _REWRITTEN:
            return f"cuDNN's results for {node.tag} are unchecked"
        if isinstance(node.op, Attention) and node["Q"].dim[0] > LARGEST_BATCH:
            return f"cuDNN's attention fails at launch with a batch above {LARGEST_BATCH}"
    doubt = next(_doubts(graph, anchors), None)
    return doubt and f"cuDNN's results are unchecked for {doubt}"


def parallel_branches(graph: Graph) -> int:
    """The number of chains of dependent nodes that cover the graph, which bounds how many nodes are independent."""
    written, tails = {t: n for n in graph.nodes for t in n.outputs.values()}, list[Node]()
    ancestors: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        parents = [written[tensor] for tensor in node.inputs.values() if tensor in written]
        ancestors[node] = set(parents).union(*(ancestors[parent] for parent in parents))
        if tail := next((tail for tail in reversed(tails) if tail in ancestors[node]), None):
            tails.remove(tail)
        tails.append(node)
    return len(tails)


def _is_glue(node: Node) -> bool:
    return isinstance(node.op, Pointwise | Reduction) and "Group_offset" not in node


def _doubts(graph: Graph, anchors: list[Node]) -> Iterator[str]:
    for node in anchors:
        yield from _doubts_of_anchor(node)
    if len(graph.nodes) > 1 and not all(map(_fuses, anchors)):
        yield "attention, experts or a matmul with overrides fused with other nodes"
    if len(majors := [node for node in anchors if node.tag not in _COMPANIONS]) > 1 and not _share_an_operand(majors):
        yield "several matmuls, convolutions or norms in one plan"
    if not _is_connected(graph):
        yield "unconnected nodes in one plan"

    glue = [node for node in graph.nodes if _is_glue(node)]
    shapes = {tensor.dim for node in anchors for tensor in (*node.inputs.values(), *node.outputs.values())}
    written = {t: n for n in graph.nodes for t in n.outputs.values()}
    nestings: set[Dims] = set()
    results_of_anchors = {tensor for node in anchors for tensor in node.outputs.values()}
    for node in glue:
        full = node["X"] if isinstance(node.op, Reduction) else node["OUT_0"]
        shapes = shapes or {full.dim}
        nestings.update(_nesting(tensor) for tensor in _stored(node) if tensor.dim == full.dim)
        if full.dim not in shapes:
            yield "pointwise nodes of several shapes in one plan"
        if any(tensor in written and isinstance(written[tensor].op, Reduction) for tensor in node.inputs.values()):
            yield "a node that reads a reduction"
        if not results_of_anchors.isdisjoint(node.inputs.values()):
            results_of_anchors.update(node.outputs.values())
        elif any(anchor.tag == "MATMUL" for anchor in anchors) and not _is_one_to_one(node):
            yield "a broadcast or a reduction that does not follow the matmul"
        yield from _doubts_of_operands(node, fused=bool(anchors))
        if isinstance(node.op, Reduction):
            yield from _doubts_of_reduction(node, anchors, alone=len(glue) == 1)
        else:
            yield from _doubts_of_pointwise(node, anchors)
    if len(nestings) > 1:
        yield "operands whose axes nest differently"


def _stored(node: Node) -> list[Tensor]:
    return [tensor for tensor in (*node.inputs.values(), *node.outputs.values()) if not tensor.is_virtual]


def _is_one_to_one(node: Node) -> bool:
    (result,) = node.outputs.values()
    return all(tensor.dim == result.dim or element_count(tensor) == 1 for tensor in node.inputs.values())


def _fuses(anchor: Node) -> bool:
    overridden = any(port.endswith("_override") for port in anchor.inputs)
    return not (isinstance(anchor.op, Attention) or anchor.tag.startswith("MOE") or overridden)


def _share_an_operand(nodes: list[Node]) -> bool:
    """Whether the nodes are products of one A, as in a gated unit."""
    return all(node.tag == "MATMUL" for node in nodes) and len({(node["A"], node["C"].dim) for node in nodes}) == 1


def _is_connected(graph: Graph) -> bool:
    """Whether results link every node to every other, leaving aside glue whose result goes nowhere."""
    written = {t: n for n in graph.nodes for t in n.outputs.values()}
    read = {tensor for node in graph.nodes for tensor in node.inputs.values()}
    live = [n for n in graph.nodes if not _is_glue(n) or any(t in read or not t.is_virtual for t in n.outputs.values())]
    groups = {node: {node} for node in live}
    for node in live:
        merged = groups[node].union(*(groups[written[tensor]] for tensor in node.inputs.values() if tensor in written))
        groups |= dict.fromkeys(merged, merged)
    return all(len(group) == len(groups) for group in groups.values())


def _spans(tensor: Tensor) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(tensor.dim) if extent > 1)


def _unit_axis(tensor: Tensor) -> int | None:
    return next((axis for axis in _spans(tensor) if tensor.stride[axis] == 1), None)


def _nesting(tensor: Tensor) -> Dims:
    """The axes from the innermost on, as far as their order matters: at rank 3 the outer two may swap."""
    axes = tuple(sorted(_spans(tensor), key=tensor.stride.__getitem__))
    return axes[:1] if len(tensor.dim) == 3 else axes


def is_plain_matrix(tensor: Tensor) -> bool:
    """Whether a matmul's operand has contiguous rows or columns, and repeats no element."""
    return 1 in tensor.stride[-2:] and all(tensor.stride[axis] for axis in _spans(tensor))


def is_packed(tensor: Tensor) -> bool:
    return span(tensor.dim, tensor.stride) == element_count(tensor) and all(tensor.stride[a] for a in _spans(tensor))


def _has_aligned_rows(tensor: Tensor) -> bool:
    steps = [tensor.stride[axis] for axis in _spans(tensor) if axis != _unit_axis(tensor)]
    return _unit_axis(tensor) is not None and all(step and _is_aligned(tensor, step) for step in steps)


def _is_aligned(tensor: Tensor, elements: int) -> bool:
    return elements * BITS[type_of(tensor)] % (8 * DEFAULT_ALIGNMENT) == 0


def is_index(tensor: Tensor) -> bool:
    return tensor.data_type in INDEX_TYPES


def _laid_out(tensor: Tensor, stride: Dims) -> bool:
    return tensor.is_virtual or same_layout(tensor.dim, tensor.stride, stride)


def _doubts_of_anchor(node: Node) -> Iterator[str]:
    """cuDNN's checks pass more layouts than its kernels are known to read."""
    stored = [tensor for tensor in with_offsets(_stored(node)) if element_count(tensor) > 1]
    operands = [tensor for tensor in stored if tensor.reordering_type == "NONE" and not is_index(tensor)]
    if not all(is_packed(tensor) for tensor in stored if is_index(tensor) and len(_spans(tensor)) == 1):
        yield "offsets or lengths with gaps between them"
    if len(set(node.inputs.values())) < len(node.inputs):
        yield "a fused result on several ports of one node"
    if any(tensor.alignment < DEFAULT_ALIGNMENT for tensor in operands):
        yield "an operand that is not aligned to 16 bytes"
    if isinstance(node.op, Attention):
        yield from _doubts_of_attention(node)
    elif node.tag == "MATMUL":
        if len(node["C"].dim) != 3:
            yield f"a matmul of rank {len(node['C'].dim)}"
        if not all(is_plain_matrix(tensor) for tensor in operands):
            yield "a matrix with neither rows nor columns contiguous"
    elif "X" in node and ("SCALE" in node or "EPSILON" in node or "INV_VARIANCE" in node):
        order = axis_order(node["X"].stride)
        if not all(len(t.dim) == len(order) and _laid_out(t, packed(t.dim, order)) for t in operands):
            yield "a norm whose operands are not all packed in one order"
    elif any(_unit_axis(tensor) is None for tensor in operands):
        yield "an operand with no axis of stride 1"


def _doubts_of_attention(node: Node) -> Iterator[str]:
    if "Descale_Q" not in node and len({tensor.data_type for _, tensor in connected(node, Role.DATA)}) > 1:
        yield "attention on operands of several types"
    for port, tensor in (node.inputs | node.outputs).items():
        if is_factor(port, tensor) and tensor.data_type != "FLOAT":
            yield f"{port} of type {tensor.data_type}"
        if not (tensor.is_virtual or suits_attention(node, port, tensor)):
            yield f"{port} with stride {list(tensor.stride)}"


def is_factor(port: str, tensor: Tensor) -> bool:
    """Whether a tensor is one of the single numbers that go with FP8 attention."""
    return port.startswith(("Descale", "Scale", "Amax")) and element_count(tensor) == 1


def suits_attention(node: Node, port: str, tensor: Tensor) -> bool:
    """Whether a tensor is laid out as attention's kernels expect on this port."""
    if port in dict(connected(node, Role.DATA)) or port == "Bias":
        rows = [tensor.stride[axis] for axis in _spans(tensor) if axis != 3 and (axis or not tensor.ragged_offset)]
        return tensor.stride[3] == 1 and all(_is_aligned(tensor, step) for step in rows)
    if tensor.ragged_offset or tensor.reordering_type != "NONE" or port.startswith("Page_table"):
        return True
    return is_packed(tensor) if port == "Stats" else same_layout(tensor.dim, tensor.stride, row_major(tensor.dim))


def _doubts_of_operands(node: Node, fused: bool) -> Iterator[str]:
    compute_type = dict(node.op)["compute_data_type"]
    if compute_type not in (None, "FLOAT", "BOOLEAN"):
        yield f"computing in {compute_type}"
    for tensor in (*node.inputs.values(), *node.outputs.values()):
        data_type = type_of(tensor)
        if not (
            data_type in _FLOATS or (data_type in BOOLEANS and tensor.is_virtual) or (fused and data_type in _QUANTIZED)
        ):
            yield f"an operand of type {data_type}"
        if tensor.ragged_offset or tensor.reordering_type != "NONE":
            yield "a ragged or reordered operand"
    for tensor in _stored(node):
        if tensor.alignment < DEFAULT_ALIGNMENT or not (is_packed(tensor) or _has_aligned_rows(tensor)):
            yield "an operand whose rows are not aligned to 16 bytes"


def _fused_spans(full: Tensor, anchors: list[Node]) -> set[tuple[int, ...]]:
    """What an operand may span beside a matmul or a convolution: columns, channels or, with no batch, rows."""
    last = len(full.dim) - 1
    if all(node.tag == "MATMUL" for node in anchors):
        return {(last,), (last - 1,)} if max(full.dim[:-2], default=1) == 1 else {(last,)}
    return {(1,)} if any(isinstance(node.op, Convolution) for node in anchors) else set()


def _is_checked_alone(full: Tensor, part: Tensor) -> bool:
    """Whether a broadcast of `part`, or a reduction to it, is one of those seen to be right with no anchor."""
    if len(full.dim) == 3 and 1 not in full.dim:
        layout, spans, inner = row_major, _ROW_MAJOR_SPANS, full.dim[2]
    elif len(full.dim) == 4 and 1 not in full.dim:
        layout, spans, inner = channels_last, _CHANNELS_LAST_SPANS, full.dim[1]
    else:
        return False
    as_checked = _laid_out(full, layout(full.dim)) and _laid_out(part, layout(part.dim))
    return as_checked and inner % 8 == 0 and (_spans(part) in spans or element_count(part) == 1)


def _has_scalar(node: Node) -> bool:
    return any(element_count(tensor) == 1 for tensor in node.inputs.values())


def _doubts_of_pointwise(node: Node, anchors: list[Node]) -> Iterator[str]:
    op, result = node.op, node["OUT_0"]
    assert isinstance(op, Pointwise)
    parameters = op.parameters()
    if parameters.keys() & {"elu_alpha", "softplus_beta"}:
        yield f"{op.mode} with a parameter"
    if parameters.get("relu_lower_clip_slope") and len(parameters) > 1:
        yield "a RELU with both a slope and a clip"
    if not anchors and len(result.dim) != 3 and _has_scalar(node) and not _laid_out(result, channels_last(result.dim)):
        yield "a scalar operand beside tensors that are not channels-last"
    if op.mode == "GEN_INDEX" and (anchors or len(result.dim) != 3 or op.axis != 1):
        yield "this GEN_INDEX"
    for tensor in node.inputs.values():
        if tensor.dim == result.dim or element_count(tensor) == 1:
            continue
        is_checked = _spans(tensor) in _fused_spans(result, anchors) if anchors else _is_checked_alone(result, tensor)
        if not (is_checked and is_packed(tensor)):
            yield f"a broadcast of {list(tensor.dim)} to {list(result.dim)}"


def _doubts_of_reduction(node: Node, anchors: list[Node], alone: bool) -> Iterator[str]:
    op, source, result = node.op, node["X"], node["Y"]
    assert isinstance(op, Reduction)
    if anchors:
        after_product = all(anchor.tag == "MATMUL" and anchor["C"].dim == source.dim for anchor in anchors)
        is_checked = (
            after_product and max(source.dim[:-2], default=1) == 1 and len(_spans(result)) < len(_spans(source))
        )
    else:
        is_checked = alone and len(source.dim) == 4 and _is_checked_alone(source, result)
    if not (is_checked and op.mode in _REDUCTIONS and result.data_type == "FLOAT" and is_packed(result)):
        yield f"a reduction of {list(source.dim)} to {list(result.dim)} by {op.mode}"
