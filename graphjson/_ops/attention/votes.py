"""Finds the operand of an attention node that most of the others disagree with."""

from graphjson._diagnostics import Finding, listing
from graphjson._diagnostics.rules import attention
from graphjson._ir import Node, Port, connected, report, shaped
from graphjson._ir.ports import Axis
from graphjson._ops.attention import ports
from graphjson._ops.attention.ports import K, Q, V

#: Each extent, with the port that the other checks take it from, and its name in messages.
_EXTENTS = (
    (ports.BATCH, Q, "batch"),
    (ports.HEADS, Q, "number of heads"),
    (ports.QUERIES, Q, "length"),
    (ports.KEY_WIDTH, Q, "head size"),
    (ports.KEYS, K, "length"),
    (ports.VALUE_WIDTH, V, "head size"),
)


def outvoted(node: Node) -> Finding | None:
    """Blames Q, K or V, if more of the node's ports agree on another extent than agree with it."""
    for axis, port, noun in _EXTENTS:
        votes = _votes(node, axis)
        own = next((voters for voters in votes.values() if port in voters), None)
        if own and len(others := max(votes.values(), key=len)) > len(own):
            extent = next(extent for extent, voters in votes.items() if voters is others)
            message = f"{shaped(node, port)}, but {listing(others)} agree on a {noun} of {extent}"
            return report(attention.ATTENTION_SHAPES, node, port, message, f"Give {listing(own)} a {noun} of {extent}.")
    return None


def _votes(node: Node, wanted: Axis) -> dict[int, list[Port]]:
    """Groups the ports by the extent that each gives the axis. Pools of pages and broadcasts give none."""
    pools = [table.like for table in ports.PAGE_TABLES if table in node]
    votes: dict[int, list[Port]] = {}
    for port, tensor in connected(node):
        for axis, extent in zip(port.axes, tensor.dim, strict=False):
            if not isinstance(axis, Axis) or axis.name != wanted.name or axis.tile != 1:
                continue
            if not (axis.broadcasts and extent == 1) and not (port in pools and wanted in (ports.BATCH, ports.KEYS)):
                votes.setdefault(extent - axis.surplus, []).append(port)
    return votes
