"""Cuts nodes away. The reference computes the tensors that the remaining nodes then lack."""

from collections.abc import Collection

from graphjson._debug.reduce.case import Case
from graphjson._ir import Graph, Node, Rewriter, Tensor, Uses
from graphjson._ir.graph import index_tensors
from graphjson._reference import evaluate


def with_nodes(case: Case, kept: Collection[Node]) -> Case:
    """Returns the case with only these nodes. A result that only the others used becomes an output."""
    graph, copies = case.graph.clone()
    before = Uses(case.graph.nodes)
    after = Uses(node for node in case.graph.nodes if node in kept)
    fed = []
    for tensor in Graph(node for node in case.graph.nodes if node in kept).tensors:
        if before.producer(tensor) and not after.producer(tensor):
            fed.append(tensor)
            copies[tensor].is_virtual = False
        elif before.is_used(tensor) and not after.is_used(tensor):
            copies[tensor].is_virtual = False
    graph.nodes[:] = [twin for node, twin in zip(case.graph.nodes, graph.nodes, strict=True) if node in kept]
    return case.changed(graph, case.inputs | (evaluate(case.graph, case.inputs, fed) if case.inputs and fed else {}))


def leading_to(case: Case, outputs: Collection[Tensor], known: Collection[Tensor] = ()) -> Case:
    """Returns the case with only the nodes that compute these outputs, once the `known` tensors are inputs."""
    nodes, _ = Uses(case.graph.nodes).backward_slice(outputs, known)
    return case if len(nodes) == len(case.graph.nodes) else with_nodes(case, nodes)


def with_index_inputs(case: Case) -> Case:
    """Returns the case with inputs in place of the offsets, lengths and indices that nodes compute."""
    graph, uses = case.graph, Uses(case.graph.nodes)
    computed = {tensor for tensor in index_tensors(graph) if uses.producer(tensor)}
    return leading_to(case, graph.outputs, computed) if computed else case


def stand_in(graph: Graph, node: Node) -> Tensor | None:
    """Returns an operand that could take the place of the node's result, if the node lies between others."""
    uses, (result, *others) = Uses(graph.nodes), node.outputs.values()
    if not result.is_virtual or any(map(uses.is_used, others)):
        return None
    return next((tensor for tensor in node.inputs.values() if tensor.dim == result.dim and uses.producer(tensor)), None)


def bypassed(case: Case, old: Node, operand: Tensor) -> Case:
    """Returns the case with the readers of a node's result reading its operand, and without what is then unused."""
    graph, copies = case.graph.clone()
    rewriter, node = Rewriter(graph), graph.nodes[case.graph.nodes.index(old)]
    result = next(iter(node.outputs.values()))
    for reader in rewriter.uses.readers(result):
        for port in [port for port, tensor in reader.inputs.items() if tensor is result]:
            rewriter.set_port(reader, port, copies[operand])
    rewriter.erase(node)
    prune(graph)
    return case.changed(graph, case.inputs)


def prune(graph: Graph) -> None:
    """Removes the nodes that no output depends on."""
    needed, _ = Uses(graph.nodes).backward_slice(graph.outputs)
    graph.nodes[:] = [node for node in graph.nodes if node in needed]
