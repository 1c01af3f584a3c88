"""Warns of nodes through which the spare rows of packed tokens reach results that count as defined."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import ragged
from graphjson._ir import Graph, Node, Uses, connected, operand, report
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.relations import Blocks, Equal, Extent, Regrouping, TensorAxis, all_axes, extent_of, relations_of
from graphjson._ops.layout import packed_view


def check_mixed_tokens(graph: Graph) -> Iterator[Finding]:
    """Follows the axis of packed tokens both ways, since the rows that no view reads are as undefined as the rest."""
    pending: list[Extent] = [(view.packed, 0) for node in graph.nodes if (view := packed_view(node))]
    if not pending:
        return
    links = defaultdict[Extent, list[Extent]](list)
    for first, second in (pair for node in graph.nodes for pair in _same_axes(node)):
        links[first].append(second)
        links[second].append(first)
    tokens = set[Extent]()
    while pending:
        if (axis := pending.pop()) not in tokens and extent_of(axis) > 1:
            tokens.add(axis)
            pending += links[axis]
    uses = Uses(graph.nodes)
    for node in graph.nodes:
        # Lengths, groups and overrides say which rows take part.
        if node.op.is_data_movement or connected(node, *INDEX_ROLES):
            continue
        results = [tensor for tensor in node.outputs.values() if not tensor.is_virtual or uses.is_used(tensor)]
        is_folded = any(tokens.isdisjoint(all_axes(tensor)) for tensor in results)
        for port, tensor in node.inputs.items():
            own = {axis for _, axis in filter(tokens.__contains__, all_axes(tensor))}
            spanned = node.op.spanned_axes(node).get(port, node.op.normalized_axes(node) if port == "X" else ())
            if own and (is_folded or any(axis % len(tensor.dim) in own for axis in spanned)):
                message = f"it combines the packed tokens of {operand(node, port)}, whose spare rows are undefined"
                yield report(ragged.MIXED_TOKENS, node, port, message)
                break


def _same_axes(node: Node) -> Iterator[tuple[Extent, Extent]]:
    for relation in relations_of(node):
        if isinstance(relation, Equal) or (isinstance(relation, Blocks) and relation.block == 1):
            yield relation.axis, relation.source
        elif isinstance(relation, Regrouping):
            source, result = map(_by_start, relation)
            yield from ((source[start], result[start]) for start in source.keys() & result.keys())


def _by_start(axes: Sequence[TensorAxis]) -> dict[int, TensorAxis]:
    """Keys the axes by the product of those outside them. Of several with one key, the last is the longer one."""
    return dict(zip(accumulate(map(extent_of, axes), mul, initial=1), axes, strict=False))
