"""Cutting a graph down to the part between given tensors."""

from graphjson._builder.editor import Editor
from graphjson._diagnostics.rules import structure
from graphjson._ir.arguments import refusal, wrong_value
from graphjson._ir.op import Node
from graphjson._ir.tensor import Tensor, label


def cut(editor: Editor, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Keeps the nodes that compute `outputs` without passing through `inputs`, which the caller then supplies."""
    supplied = set(inputs)
    if not outputs:
        raise wrong_value("outputs", outputs, "at least one tensor")
    for tensor in outputs:
        if tensor in supplied or tensor not in editor.producer:
            message = f"{label(tensor)} is an input of the subgraph, so it cannot be an output"
            raise refusal(structure.UNUSED_TENSOR, message, "Name an output that a node computes.")
    kept, needed = _reach(editor, outputs, supplied)
    for tensor in inputs:
        if tensor not in needed:
            message = f"the outputs do not depend on {label(tensor)}, or do so only through another input"
            raise refusal(structure.UNUSED_TENSOR, message, "Leave it out of the inputs.")
        if (node := editor.producer.get(tensor)) in kept:
            assert node is not None
            # The node stays for the sake of another of its outputs.
            spare = Tensor(tensor.dim, tensor.stride, tensor.data_type, is_virtual=True, _owner=editor.graph)
            spare.ragged_offset, spare.ragged_offset_multiplier = tensor.ragged_offset, tensor.ragged_offset_multiplier
            node.outputs = {port: spare if result is tensor else result for port, result in node.outputs.items()}
        tensor.is_virtual = False
    editor.graph.nodes = [node for node in editor.graph.nodes if node in kept]
    editor.graph._declared = []


def _reach(editor: Editor, outputs: list[Tensor], supplied: set[Tensor]) -> tuple[set[Node], set[Tensor]]:
    kept: set[Node] = set()
    needed: set[Tensor] = set()
    pending: list[Tensor | None] = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor is None or tensor in needed:
            continue
        needed.add(tensor)
        pending.append(tensor.ragged_offset)
        if tensor not in supplied and (node := editor.producer.get(tensor)) and node not in kept:
            kept.add(node)
            pending += (*node.inputs.values(), *(result.ragged_offset for result in node.outputs.values()))
    return kept, needed
