"""Changes the data types of a graph's tensors."""

from dataclasses import replace

from graphjson._diagnostics.rules import tensors as rules
from graphjson._ir import DataType, Graph, Node, Role, Tensor, Uses, connected, label
from graphjson._ir.arguments import graph_error, require_known
from graphjson._ir.dtypes import BITS
from graphjson._ops.attention import choose_implementation


def retype(graph: Graph, data_type: DataType, tensors: list[Tensor]) -> None:
    """Gives the tensors a type, and with them the tensors that must have the same one."""
    require_known("data type", data_type, BITS)
    pending, uses = list(tensors) or _io_data(graph), Uses(graph.nodes)
    if not tensors:
        graph.context = replace(graph.context, io_data_type=data_type)
    while pending:
        tensor = pending.pop()
        before, tensor.data_type = tensor.data_type, data_type
        if before == data_type:
            continue
        if tensor.scalar:
            message = f"{label(tensor)} holds a {tensor.scalar.data_type} value, which keeps its type"
            raise graph_error(rules.SCALAR_CONVERSION, message, "Leave it out.")
        for node in uses.nodes_on(tensor):
            if tensor in (alike := _typed_alike(node)):
                pending += [other for other in alike if other.data_type == before]
                choose_implementation(node)


def _io_data(graph: Graph) -> list[Tensor]:
    if graph.context.io_data_type is None:
        raise graph_error(rules.MISSING_TYPE, "the context has no io_data_type", "Name the tensors to change.")
    fixed = {tensor for node in graph.nodes for _, tensor in connected(node, Role.STATISTIC)}
    buffers = [t for t in graph.tensors if not (t.is_virtual or t.is_pass_by_value or t in fixed)]
    if data := [tensor for tensor in buffers if tensor.data_type == graph.context.io_data_type]:
        return data
    message = f"no input or output has the context's io_data_type, {graph.context.io_data_type}"
    raise graph_error(rules.MISSING_TYPE, message, "Name the tensors to change.")


def _typed_alike(node: Node) -> list[Tensor]:
    """Returns the tensors of the node that cuDNN wants of one type."""
    return [tensor for _, tensor in connected(node, Role.DATA)] if node.op.is_view or node.op.is_attention else []
