"""Inputs that a forward pass would have produced, worked out from the inputs that they belong with."""

from collections.abc import Callable, Iterator

import numpy as np

from graphjson._interpreter import attention, norm
from graphjson._interpreter.calls import host_form, operands
from graphjson._interpreter.executor import evaluate
from graphjson._interpreter.kernels import Values, scalar
from graphjson._interpreter.sweep import sweep
from graphjson._interpreter.tiles import Problem
from graphjson._ir import Graph, Node, Port, Role, Tensor, connected, present
from graphjson._ops.attention import BackwardAttention, SdpaBackward
from graphjson._ops.attention.ports import STATS, O
from graphjson._ops.batchnorm import SQ_SUM, BatchNormFinalize
from graphjson._ops.norm import EPSILON, INV_VARIANCE, MEAN
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.storage import as_held
from graphjson._values.random_inputs.numbers import DEFAULT_EPSILON


def _recipes(graph: Graph) -> Iterator[tuple[Node, list[Port], Callable[[Node, Values], Values]]]:
    """Yields each node that has inputs which follow from its others, with those ports and the way to compute them."""
    for node in graph.nodes:
        if isinstance(node.op, BackwardAttention):
            yield node, [O, STATS, *(port for port, _ in connected(node, Role.COPY))], _forward_attention
        elif node.op.is_normalization and node.op.is_backward:
            yield node, [MEAN, INV_VARIANCE], _statistics
        elif isinstance(node.op, BatchNormFinalize):
            yield node, [SQ_SUM], _sum_of_squares


def derivable(graph: Graph) -> set[Tensor]:
    """Returns the inputs that the other inputs determine: the O and Stats of backward attention in 16 or 32 bits.

    Under dropout, O depends on a mask that is not known.
    """
    backward = (node for node in graph.nodes if isinstance(node.op, SdpaBackward))
    return {node[port] for node in backward for port in ((STATS,) if node.op.draws_random_numbers() else (O, STATS))}


def make_consistent(graph: Graph, arrays: Arrays, generated: set[Tensor]) -> None:
    """Replaces those of the generated arrays that follow from other inputs."""
    for node, ports, compute in _recipes(graph):
        if replaced := {port: tensor for port, tensor in present(node, *ports) if tensor in generated}:
            known = arrays | evaluate(graph, arrays, node.inputs.values())
            with np.errstate(all="ignore"):
                results = compute(node, operands(node, known))
            arrays |= {t: as_held(t, host_form(t, results[port], known)) for port, t in replaced.items()}
            generated -= set(replaced.values())


def _forward_attention(node: Node, x: Values) -> Values:
    assert isinstance(node.op, BackwardAttention)
    problem = Problem(node.op, node, x)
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
