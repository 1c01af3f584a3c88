"""The rows that a node works on: the groups of MoE matmuls and reductions, routing, and a matmul's overrides."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphjson._ir import Node, connected
from graphjson._ops.matmul import TOKEN, TOKEN_INDEX, TOKEN_KS, MoeGroupedMatmul
from graphjson._runtime.rounding import Array


@dataclass(frozen=True)
class Groups:
    count: int
    #: The rows that are divided among the groups.
    rows: int

    def slices(self, offsets: Array) -> list[slice]:
        """Returns each group's rows. The last group runs to the end unless the offsets have an entry for it."""
        bounds = [*offsets.ravel().tolist(), self.rows][: self.count + 1]
        return [slice(start, end) for start, end in pairwise(bounds)]

    def covered(self, offsets: Array) -> slice:
        slices = self.slices(offsets)
        return slice(slices[0].start, slices[-1].stop)


def groups_of(node: Node) -> Groups:
    if isinstance(node.op, MoeGroupedMatmul):
        return Groups(node.op.group_count(node), node["TokenIndex" if node.op.mode == "GATHER" else TOKEN].dim[1])
    (result,) = node.outputs.values()
    return Groups(result.dim[0], node[TOKEN if TOKEN in node else "X"].dim[1])


def index_limits(op: MoeGroupedMatmul, node: Node) -> dict[str, int]:
    """Returns the index ports that the node's mode reads, and the number that each stays below."""
    if op.mode == "GATHER":
        return {TOKEN_INDEX: node["Token"].dim[1]}
    tokens = -(-node["Output"].dim[1] // (op.top_k if op.mode == "SCATTER" else 1))
    return {} if op.mode == "NONE" else {TOKEN_INDEX: tokens, TOKEN_KS: op.top_k}


def destinations(op: MoeGroupedMatmul, rows: slice, index: Array, ks: Array) -> Array:
    """Returns the rows of Output that SCATTER sends these routed rows to."""
    return np.asarray(index.ravel()[rows].astype(int) * op.top_k + ks.ravel()[rows])


def override_limits(node: Node) -> dict[str, int]:
    """Returns a matmul's override ports, and the extent that each may reach."""
    return {port: node[port.bounds[0]].dim[port.bounds[1]] for port, _ in connected(node) if port.bounds}
