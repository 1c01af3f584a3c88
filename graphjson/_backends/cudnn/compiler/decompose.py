"""Rewrites a graph into one with the same results, made only of what cuDNN or a generated kernel runs."""

from dataclasses import replace

from graphjson._arrays.rounding import embedded, store
from graphjson._backends.cudnn.codegen.limits import ELEMENT_TYPES, compute_type
from graphjson._backends.cudnn.compiler.decompositions import DECOMPOSITIONS, why_not_decomposed
from graphjson._backends.cudnn.compiler.emitter import Emitter, real_scalar
from graphjson._ir import DataType, Dims, Graph, Node, Rewriter, Tensor, present, type_of
from graphjson._ir.dtypes import INTEGERS
from graphjson._ir.scalars import Embedded
from graphjson._ops.convolution import INDEX
from graphjson._ops.layout import Reshape
from graphjson._ops.norm import DBIAS, DSCALE, SCALE, BackwardNorm


def working_copy(resolved: Graph) -> Rewriter:
    """Returns a rewriter over a copy of the nodes, whose origins are the originals. Tensors keep their uids."""
    graph = Graph(resolved.clone()[0].nodes, resolved.context)
    for tensor in graph.tensors:
        if tensor.scalar is not None and tensor.scalar.value is None:
            tensor.scalar = None  # the document lost the value, so the caller supplies it
    rewriter = Rewriter(graph)
    rewriter.origins.update(zip(graph.nodes, resolved.nodes, strict=True))
    return rewriter


def decompose(rewriter: Rewriter) -> list[str]:
    """Rewrites the graph, and returns a sentence for each operand that gained or lost axes."""
    axis_changes = []
    for node in list(rewriter.graph.nodes):
        op = node.op
        compute = "FLOAT" if op.is_attention else compute_type(op)
        emit = Emitter(rewriter, node, "DOUBLE" if compute == "DOUBLE" else "FLOAT")
        # The encoding of a max pool's Index is not specified, so the pool can be generated only without it.
        if (index := node.outputs.get(INDEX)) and index.is_virtual and not rewriter.uses.is_used(index):
            rewriter.set_port(node, INDEX, None)
        _normalize_operands(emit, node, compute)
        if (decomposition := DECOMPOSITIONS.get(type(op))) and not why_not_decomposed(node):
            decomposition(emit, op, node)
            rewriter.erase(node)
        elif isinstance(op, BackwardNorm) and SCALE in node and op.scale_dim(node) != node[SCALE].dim:
            _reshape_scale(emit, node, op.scale_dim(node))
        axis_changes += emit.axis_changes
    return axis_changes


def _normalize_operands(emit: Emitter, node: Node, compute: DataType) -> None:
    """Gives an elementwise node operands of its result's rank, and any node scalars that cuDNN compiles."""
    for port, tensor in list(node.inputs.items()):
        if node.op.is_elementwise:
            tensor = emit.at_rank(tensor, len(node["OUT_0"].dim))
        if tensor.scalar and tensor.data_type in ELEMENT_TYPES and not node.op.is_data_movement:
            # A pointwise node converts its operands anyway; elsewhere, a whole number must stay one.
            tensor = _recast(tensor, compute if node.op.is_elementwise else type_of(tensor), emit.precision)
        if tensor is not node[port]:
            emit.rewriter.set_port(node, port, tensor)


def _reshape_scale(emit: Emitter, node: Node, dim: Dims) -> None:
    """Gives a backward norm its SCALE, and the gradients of SCALE and BIAS, in this shape."""
    emit.rewriter.set_port(node, SCALE, emit.reshape(node[SCALE], dim))
    for port, gradient in present(node, DBIAS, DSCALE):
        emit.rewriter.set_port(node, port, emit.temporary(gradient.data_type, dim))
        emit.rewriter.insert_after(node, Node(Reshape(reshape_mode="LOGICAL"), {"X": node[port]}, {"Y": gradient}))


def _recast(tensor: Tensor, wanted: DataType, precision: DataType) -> Tensor:
    """Returns a run-time scalar that holds the value as `wanted` would, in a type that cuDNN compiles.

    cuDNN fails on a DOUBLE among floats, and its older releases on any compile-time constant.
    """
    if wanted in INTEGERS:
        scalar = Embedded("INT64" if wanted in ("INT64", "UINT32") else "INT32", store(embedded(tensor), wanted).item())
    else:
        scalar = real_scalar(embedded(tensor).item(), precision)
    return replace(tensor, data_type=scalar.data_type, scalar=scalar, uid=None, _extra=None)
