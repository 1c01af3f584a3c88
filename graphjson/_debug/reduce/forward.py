"""Keeps a backward node's O, Stats and statistics in step with the inputs that a forward pass makes them from."""

from dataclasses import replace

import numpy as np

from graphjson._arrays.rounding import widen
from graphjson._debug.reduce.case import Case
from graphjson._diagnostics import GraphError
from graphjson._inputs.random_inputs.consistency import make_consistent
from graphjson._ir import Graph

#: Wide enough for FP8. A forward pass that was given other inputs is off by far more.
_SLACK = 0.1


def has_slopes(graph: Graph) -> bool:
    """Returns whether a node uses ALiBi, under which even a cut of the heads changes the forward pass."""
    return any(node.op.is_attention and node.op.depends_on_position() for node in graph.nodes)


def recomputed(case: Case) -> Case:
    """Returns the case with the reference's forward results among its inputs, if the reference can compute them."""
    inputs = dict(case.inputs)
    try:
        make_consistent(case.graph, inputs, set(inputs))
    except GraphError:
        return case
    return replace(case, inputs=inputs)


def agrees_with_forward(case: Case) -> bool:
    """Returns whether recomputing would lose nothing. If not, the bug may lie in those very inputs."""
    for tensor, fresh in recomputed(case).inputs.items():
        if fresh is not case.inputs[tensor]:
            size = min(fresh.size, case.inputs[tensor].size)
            wanted, given = (widen(array.ravel()[:size]) for array in (fresh, case.inputs[tensor]))
            written = (wanted != 0) & (wanted != -np.inf)  # these are the reference's padding; a kernel's is anything
            if not np.allclose(given[written], wanted[written], _SLACK, _SLACK, equal_nan=True):
                return False
    return True
