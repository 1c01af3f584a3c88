"""Inputs that a forward pass would have produced, worked out from the inputs that they belong with."""

from typing import Any

import numpy as np

from graphjson._interpreter import attention, evaluate, host_form, norm, operands
from graphjson._interpreter.kernels import Values, scalar
from graphjson._ir import Graph, Node, Role, Tensor, connected, present
from graphjson._ops.attention import BackwardAttention
from graphjson._ops.attention.ports import STATS, O
from graphjson._ops.batchnorm import SQ_SUM, BatchNormFinalize
from graphjson._ops.norm import INV_VARIANCE, MEAN
from graphjson._runtime.rounding import Arrays
from graphjson._runtime.storage import as_held
from graphjson._values.random_inputs.numbers import EPSILON


def make_agree(graph: Graph, arrays: Arrays, drawn: set[Tensor]) -> None:
    """Replace those of the drawn arrays that follow from other inputs."""
    for node in graph.nodes:
        if isinstance(node.op, BackwardAttention):
            ports, work_out = [O, STATS, *(port for port, _ in connected(node, Role.COPY))], _forward_attention
        elif node.op.is_normalization and node.op.is_backward:
            ports, work_out = [MEAN, INV_VARIANCE], _statistics
        elif isinstance(node.op, BatchNormFinalize):
            ports, work_out = [SQ_SUM], _sum_of_squares
        else:
            continue
        if replaced := {port: tensor for port, tensor in present(node, *ports) if tensor in drawn}:
            known = arrays | evaluate(graph, arrays, node.inputs.values())
            with np.errstate(all="ignore"):
                results = work_out(node, operands(node, known))
            arrays |= {t: as_held(t, host_form(t, results[port], known)) for port, t in replaced.items()}
            drawn -= set(replaced.values())


def _forward_attention(node: Node, x: Values) -> Values:
    assert isinstance(node.op, BackwardAttention)
    problem, results = attention.Problem(node.op, node, x), dict(attention.forward(node.op, node, x))
    for sequence in results["O"]:
        sequence /= scalar(x, "Descale_O")
    for port, _ in connected(node, Role.COPY):
        copy: Any = problem.blank(port)
        for sequence in range(problem.sizes.batch):
            tokens = problem.tokens(port.like or port, sequence)
            copy[sequence][:, : tokens.shape[1]] = tokens / problem.descale(port, sequence)
        results[port] = copy
    return results


def _statistics(node: Node, x: Values) -> Values:
    mean, variance = norm.moments(node, x["X"])
    return {"MEAN": mean, "INV_VARIANCE": 1 / np.sqrt(variance + scalar(x, "EPSILON", EPSILON))}


def _sum_of_squares(node: Node, x: Values) -> Values:
    """The drawn SQ_SUM, which is positive, serves as the variance."""
    count = np.float64(scalar(x, "ACCUM_COUNT"))
    return {"SQ_SUM": count * x["SQ_SUM"] + np.square(x["SUM"]) / count}
