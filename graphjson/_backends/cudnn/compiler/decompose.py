"""Rewrites a graph into one with the same results, made only of what cuDNN or a generated kernel runs."""

from dataclasses import dataclass, replace

from graphjson._backends.cudnn.codegen.support import ELEMENT_TYPES, compute_type
from graphjson._backends.cudnn.codegen.views import View, place_views
from graphjson._backends.cudnn.compiler.decompositions import EXPANSIONS
from graphjson._backends.cudnn.compiler.emitter import AxisChange, Editor, real_scalar
from graphjson._ir import DataType, Dims, Graph, Node, Tensor, present, type_of
from graphjson._ir.dtypes import INTEGERS
from graphjson._ir.graph import uids
from graphjson._ir.op import Computing
from graphjson._ir.scalars import Embedded
from graphjson._ops.layout import Concatenate, Reshape, Slice, Transpose
from graphjson._ops.norm import DBIAS, DSCALE, BackwardNorm
from graphjson._ops.pointwise import Pointwise
from graphjson._runtime.rounding import embedded, store

_LAYOUT_KINDS = (Slice, Transpose, Reshape, Concatenate)


@dataclass(frozen=True, slots=True)
class Rewritten:
    graph: Graph
    #: For each node of `graph`, the node of the original that it stands for.
    origins: dict[Node, Node]
    #: The tensors that lie in another's memory. The nodes that produce them have nothing to do.
    views: dict[Tensor, View]
    axis_changes: list[AxisChange]


def rewrite(resolved: Graph) -> Rewritten:
    """The result is resolved too, and shares no tensor with its source. Inputs and outputs keep their uids."""
    graph, _ = resolved.clone()
    for tensor in graph.tensors:
        if tensor.scalar is not None and tensor.scalar.value is None:
            tensor.scalar = None  # the document lost the value, so the caller supplies it
    _drop_unread_indices(graph)
    edit = Editor()
    for edit.origin, node in zip(resolved.nodes, graph.nodes, strict=True):
        _rewrite_node(edit, node)
    origins, views = place_views(edit.origins)
    rewritten = Graph(origins, graph.context)
    for tensor, uid in uids([*rewritten.tensors, *graph.tensors]).items():
        tensor.uid = uid
    return Rewritten(rewritten, origins, views, edit.axis_changes)


def _drop_unread_indices(graph: Graph) -> None:
    """The encoding of a max pool's Index is not specified, so the pool can be generated only without it."""
    read = {tensor for node in graph.nodes for tensor in node.inputs.values()}
    for node in graph.nodes:
        if (index := node.outputs.get("Index")) and index.is_virtual and index not in read:
            del node.outputs["Index"]
            node.op = node.op.with_attributes(generate_index=False)


def _rewrite_node(edit: Editor, node: Node) -> None:
    op = node.op
    compute = compute_type(op) if isinstance(op, Computing) else "FLOAT"
    edit.precision = "DOUBLE" if compute == "DOUBLE" else "FLOAT"
    for port, tensor in node.inputs.items():
        if isinstance(op, Pointwise):
            tensor = edit.at_rank(tensor, len(node["OUT_0"].dim))
        if tensor.scalar and tensor.data_type in ELEMENT_TYPES and not isinstance(op, _LAYOUT_KINDS):
            # A pointwise node converts its operands anyway; elsewhere, a whole number must stay one.
            wanted = compute if isinstance(op, Pointwise) else type_of(tensor)
            tensor = _recast(tensor, wanted, edit.precision)
        node.inputs[port] = tensor
    if expand := EXPANSIONS.get(type(op)):
        expand(edit, op, node)
    elif isinstance(op, BackwardNorm) and "SCALE" in node and op.scale_dim(node) != node["SCALE"].dim:
        _reshape_scale(edit, node, op.scale_dim(node))
    else:
        edit.keep(node)


def _reshape_scale(edit: Editor, node: Node, dim: Dims) -> None:
    """Keeps a backward norm, with SCALE and its gradients in this shape."""
    node.inputs["SCALE"] = edit.reshape(node["SCALE"], edit.temporary(node["SCALE"].data_type, dim))
    gradients = present(node, DSCALE, DBIAS)
    node.outputs |= {port: edit.temporary(gradient.data_type, dim) for port, gradient in gradients}
    edit.keep(node)
    for port, gradient in gradients:
        edit.reshape(node[port], gradient)


def _recast(tensor: Tensor, wanted: DataType, precision: DataType) -> Tensor:
    """A run-time scalar that holds the value as `wanted` would, in a type that cuDNN compiles.

    cuDNN fails on a DOUBLE among floats, and its older releases on any compile-time constant.
    """
    if wanted in INTEGERS:
        scalar = Embedded("INT64" if wanted in ("INT64", "UINT32") else "INT32", store(embedded(tensor), wanted).item())
    else:
        scalar = real_scalar(embedded(tensor).item(), precision)
    return replace(tensor, data_type=scalar.data_type, scalar=scalar, uid=None, _extra=None)
