"""The rows that a node works on: the groups of MoE matmuls and reductions, routing, and a matmul's overrides."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from graphjson._arrays.rounding import Array
from graphjson._ir import Node, connected
from graphjson._ops.matmul import MoeGroupedMatmul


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
    return Groups(*node.op.groups(node))


def destinations(op: MoeGroupedMatmul, rows: slice, index: Array, ks: Array) -> Array:
    """Returns the rows of Output that SCATTER sends these routed rows to."""
    return np.asarray(index.ravel()[rows].astype(int) * op.top_k + ks.ravel()[rows])


def override_limits(node: Node) -> dict[str, int]:
    """Returns a matmul's override ports, and the extent that each may reach."""
    return {port: node[port.bounds[0]].dim[port.bounds[1]] for port, _ in connected(node) if port.bounds}
