"""Cuts a graph down to the part between given tensors."""

from graphjson._diagnostics.rules import structure
from graphjson._ir import Rewriter, Tensor, label
from graphjson._ir.arguments import graph_error, wrong_value


def subgraph_of(rewriter: Rewriter, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Keeps the nodes that compute `outputs` without passing through `inputs`, which the caller then supplies."""
    graph, uses, supplied = rewriter.graph, rewriter.uses, set(inputs)
    if not outputs:
        raise wrong_value("outputs", outputs, "at least one tensor")
    for tensor in outputs:
        if tensor in supplied or not uses.producer(tensor):
            message = f"{label(tensor)} is an input of the subgraph, so it cannot be an output"
            raise graph_error(structure.UNUSED_TENSOR, message, "Name an output that a node computes.")
    kept, needed = uses.backward_slice(outputs, supplied)
    for tensor in inputs:
        if tensor not in needed:
            message = f"the outputs do not depend on {label(tensor)}, or do so only through another input"
            raise graph_error(structure.UNUSED_TENSOR, message, "Leave it out of the inputs.")
        if (node := uses.producer(tensor)) and node in kept:
            # The node stays for the sake of another of its outputs.
            spare = Tensor(tensor.dim, tensor.stride, tensor.data_type, is_virtual=True, _owner=graph)
            spare.ragged_offset, spare.ragged_offset_multiplier = tensor.ragged_offset, tensor.ragged_offset_multiplier
            rewriter.set_port(node, next(port for port, result in node.outputs.items() if result is tensor), spare)
        tensor.is_virtual = False
    graph.nodes[:] = [node for node in graph.nodes if node in kept]
    graph._declared = []
