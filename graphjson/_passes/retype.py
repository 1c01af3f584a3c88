"""Changing the data types of a graph's tensors."""

from dataclasses import replace

from graphjson._builder.defaults import choose_implementation
from graphjson._builder.editor import Editor
from graphjson._diagnostics.rules import tensors as rules
from graphjson._ir.arguments import refusal, require_known
from graphjson._ir.dtypes import BITS, DataType
from graphjson._ir.op import Node, present
from graphjson._ir.tensor import Tensor, label
from graphjson._ops.attention import DATA_PORTS
from graphjson._ops.layout import Reshape, Slice, Transpose

_ALWAYS_FLOAT = "Stats Max Sum_exp SINK_TOKEN DSINK_TOKEN MEAN INV_VARIANCE"


def retype(editor: Editor, data_type: DataType, tensors: list[Tensor]) -> None:
    require_known("data type", data_type, BITS)
    pending = list(tensors) or _io_data(editor)
    if not tensors:
        editor.graph.context = replace(editor.graph.context, io_data_type=data_type)
    touched: set[Node] = set()
    while pending:
        tensor = pending.pop()
        before, tensor.data_type = tensor.data_type, data_type
        if before == data_type:
            continue
        if tensor.scalar:
            message = f"{label(tensor)} holds a {tensor.scalar.data_type} value, which keeps its type"
            raise refusal(rules.SCALAR_CONVERSION, message, "Leave it out.")
        for node in editor.nodes_on(tensor):
            if tensor in (alike := _typed_alike(node)):
                pending += [other for other in alike if other.data_type == before]
                touched.add(node)
    for node in touched:
        choose_implementation(node)


def _io_data(editor: Editor) -> list[Tensor]:
    graph = editor.graph
    if graph.context.io_data_type is None:
        raise refusal(rules.MISSING_TYPE, "the context has no io_data_type", "Name the tensors to change.")
    fixed = {tensor for node in graph.nodes for _, tensor in present(node, _ALWAYS_FLOAT)}
    buffers = [t for t in graph.tensors if not (t.is_virtual or t.is_pass_by_value or t in fixed)]
    if data := [tensor for tensor in buffers if tensor.data_type == graph.context.io_data_type]:
        return data
    message = f"no input or output has the context's io_data_type, {graph.context.io_data_type}"
    raise refusal(rules.MISSING_TYPE, message, "Name the tensors to change.")


def _typed_alike(node: Node) -> list[Tensor]:
    """The tensors of the node that cuDNN wants of one type."""
    if isinstance(node.op, Reshape | Slice | Transpose):
        return [node["X"], node["Y"]]
    return [tensor for _, tensor in present(node, DATA_PORTS)] if node.op.is_attention else []
