"""Inputs that a forward pass would have produced, worked out from the inputs that they belong with."""

from collections.abc import Callable, Iterator

import numpy as np

from graphjson._arrays.packed import through_view
from graphjson._arrays.rounding import Array, Arrays
from graphjson._arrays.storage import as_held
from graphjson._inputs.random_inputs.numbers import DEFAULT_EPSILON
from graphjson._ir import Graph, Node, Port, Role, Tensor, Uses, connected, present
from graphjson._ir.graph import with_offsets
from graphjson._ops.attention import SdpaBackward, attention_of
from graphjson._ops.attention.ports import STATS, O
from graphjson._ops.batchnorm import SQ_SUM
from graphjson._ops.layout import packed_view
from graphjson._ops.norm import EPSILON, INV_VARIANCE, MEAN
from graphjson._reference import attention, norm
from graphjson._reference.calls import host_form, operands
from graphjson._reference.executor import evaluate
from graphjson._reference.kernels import Values, run_kernel, scalar
from graphjson._reference.sweep import sweep
from graphjson._reference.tiles import Problem


def _recipes(graph: Graph) -> Iterator[tuple[Node, list[Port], Callable[[Node, Values], Values]]]:
    """Yields each node that has inputs which follow from its others, with those ports and the way to compute them."""
    for node in graph.nodes:
        if node.op.is_attention and node.op.is_backward:
            yield node, [O, STATS, *(port for port, _ in connected(node, Role.COPY))], _forward_attention
        elif node.op.is_normalization and node.op.is_backward:
            yield node, [MEAN, INV_VARIANCE], _statistics
        elif SQ_SUM in node.inputs:
            yield node, [SQ_SUM], _sum_of_squares


def derivable(graph: Graph) -> set[Tensor]:
    """Returns the inputs that the other inputs determine: the O and Stats of backward attention in 16 or 32 bits.

    Under dropout, O depends on a mask that is not known.
    """
    backward = (node for node in graph.nodes if isinstance(node.op, SdpaBackward))
    return {node[port] for node in backward for port in ((STATS,) if node.op.draws_random_numbers() else (O, STATS))}


def make_consistent(graph: Graph, arrays: Arrays, generated: set[Tensor]) -> None:
    """Replaces those of the generated arrays that follow from other inputs."""
    uses = Uses(graph.nodes)
    for node, ports, compute in _recipes(graph):
        sources = {port: moved_from(tensor, uses) for port, tensor in present(node, *ports)}
        if replaced := {port: (source, moves) for port, (source, moves) in sources.items() if source in generated}:
            known = arrays | evaluate(graph, arrays, with_offsets(node.inputs.values()))
            with np.errstate(all="ignore"):
                results = compute(node, operands(node, known))
            for port, (source, moves) in replaced.items():
                values = host_form(node[port], results[port], known)
                arrays[source] = as_held(source, _moved_back(values, arrays[source], moves, known) if moves else values)
            generated -= {source for source, _ in replaced.values()}


def moved_from(tensor: Tensor, uses: Uses) -> tuple[Tensor, list[Node]]:
    """Returns the tensor whose elements this one holds, and the nodes that move them, in order."""
    moves: list[Node] = []
    while (node := uses.producer(tensor)) and node.op.is_data_movement and "X" in node:
        tensor, moves = node["X"], [node, *moves]
    return tensor, moves


def _moved_back(values: Array, source: Array, moves: list[Node], known: Arrays) -> Array:
    """Returns the source with the values in the places that the moves take them from."""
    places = np.arange(1, source.size + 1).reshape(source.shape)  # the gaps of a ragged buffer get 0
    for node in moves:
        if view := packed_view(node):
            places = through_view(view, node["X"], places, known)
        else:
            places = run_kernel(node, {"X": places})["Y"]
    result = source.copy()
    result.flat[places[places > 0] - 1] = values[places > 0]
    return result


def _forward_attention(node: Node, x: Values) -> Values:
    problem = Problem(attention_of(node), node, x)
    results = sweep(problem, (O, STATS), attention.forward_tile)
    for port, tensor in connected(node, Role.COPY):
        results[port] = problem.allocate(port, "DOUBLE")
        for sequence, head in np.ndindex(tensor.dim[:2]):
            tokens = problem.head(port.like or port, sequence, head)
            results[port][sequence][head, : len(tokens)] = tokens / problem.descale(port, sequence, head)
    return results


def _statistics(node: Node, x: Values) -> Values:
    mean, variance = norm.moments(node, x["X"])
    return {"MEAN": mean, "INV_VARIANCE": 1 / np.sqrt(variance + scalar(x, EPSILON, DEFAULT_EPSILON))}


def _sum_of_squares(node: Node, x: Values) -> Values:
    """Takes the random SQ_SUM, which is positive, as the variance."""
    count = np.float64(x["ACCUM_COUNT"].item())
    return {"SQ_SUM": count * x["SQ_SUM"] + np.square(x["SUM"]) / count}
