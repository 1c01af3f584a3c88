"""Ports and relations that several families of node kinds share."""

from collections.abc import Iterator

from graphjson._ir import Port, Tensor
from graphjson._ir.relations import Blocks, Relation, Whole

X = Port("X", "The input.")
Y = Port("Y", "The result.")
DY = Port("DY", "The gradient of the forward result.")
DX = Port("DX", "The gradient of the forward input.")


def group_relations(offsets: Tensor, groups: Tensor) -> Iterator[Relation]:
    """Lets offsets that close with the last group's end follow the groups. Several groups to an expert stay."""
    if offsets.dim[0] == groups.dim[0] + 1:
        yield Blocks((offsets, 0), (groups, 0), surplus=1)
    elif offsets.dim[0] != groups.dim[0]:
        yield Whole([(groups, 0), (offsets, 0)])
