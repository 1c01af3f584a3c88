"""Inputs that a forward pass would have produced, worked out from the inputs that they belong with."""

import numpy as np

from graphjson._interpreter import attention, norm
from graphjson._interpreter.executor import evaluate, host_form, operands
from graphjson._interpreter.kernels import Values, scalar
from graphjson._ir import Graph, Node, Role, Tensor, connected, present
from graphjson._ops.attention import BackwardAttention
from graphjson._ops.attention.ports import STATS, O
from graphjson._ops.batchnorm import SQ_SUM, BatchNormFinalize
from graphjson._ops.norm import EPSILON, INV_VARIANCE, MEAN
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.storage import as_held
from graphjson._values.random_inputs.numbers import DEFAULT_EPSILON


def make_consistent(graph: Graph, arrays: Arrays, generated: set[Tensor]) -> None:
    """Replaces those of the generated arrays that follow from other inputs."""
    for node in graph.nodes:
        if isinstance(node.op, BackwardAttention):
            ports, compute = [O, STATS, *(port for port, _ in connected(node, Role.COPY))], _forward_attention
        elif node.op.is_normalization and node.op.is_backward:
            ports, compute = [MEAN, INV_VARIANCE], _statistics
        elif isinstance(node.op, BatchNormFinalize):
            ports, compute = [SQ_SUM], _sum_of_squares
        else:
            continue
        if replaced := {port: tensor for port, tensor in present(node, *ports) if tensor in generated}:
            known = arrays | evaluate(graph, arrays, node.inputs.values())
            with np.errstate(all="ignore"):
                results = compute(node, operands(node, known))
            arrays |= {t: as_held(t, host_form(t, results[port], known)) for port, t in replaced.items()}
            generated -= set(replaced.values())


def _forward_attention(node: Node, x: Values) -> Values:
    assert isinstance(node.op, BackwardAttention)
    problem = attention.Problem(node.op, node, x)
    results = attention.attend(problem)
    for number, sequence in enumerate(results[O]):
        sequence /= problem.descale(O, number)
    for port, _ in connected(node, Role.COPY):
        copy = results[port] = problem.allocate(port)
        for sequence in range(problem.sizes.batch):
            tokens = problem.tokens(port.like or port, sequence)
            copy[sequence][:, : tokens.shape[1]] = tokens / problem.descale(port, sequence)
    return results


def _statistics(node: Node, x: Values) -> Values:
    mean, variance = norm.moments(node, x["X"])
    return {"MEAN": mean, "INV_VARIANCE": 1 / np.sqrt(variance + scalar(x, EPSILON, DEFAULT_EPSILON))}


def _sum_of_squares(node: Node, x: Values) -> Values:
    """Takes the random SQ_SUM, which is positive, as the variance."""
    count = np.float64(x["ACCUM_COUNT"].item())
    return {"SQ_SUM": count * x["SQ_SUM"] + np.square(x["SUM"]) / count}
