"""Brings strides, attributes and counts in line with new extents, after a resize or a cut."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

from graphjson._ir import Graph, Node, Rewriter, Role, Tensor, Uses, connected, tensors_of
from graphjson._ir.layouts import restrided
from graphjson._ir.scalars import with_value


def refit(before: Graph, after: Graph, copies: Mapping[Tensor, Tensor], prepare: Callable[[Node, Node], None]) -> None:
    """Updates the strides of `after`, and then each node whose tensors have changed.

    `copies` leads from the tensors of `before` to those of `after`. `prepare` gets each such node first, old and new.
    """
    for old, tensor in copies.items():
        if tensor.dim != old.dim:
            tensor.stride = restrided(old, tensor.dim)
            if old.ragged_offset and old.ragged_offset_multiplier == old.stride[2] > 1:
                tensor.ragged_offset_multiplier = tensor.stride[2]  # the offsets count tokens
    for old_node, node in zip(before.nodes, after.nodes, strict=True):
        if any((copies[old].dim, copies[old].stride) != (old.dim, old.stride) for old in tensors_of(old_node)):
            prepare(old_node, node)
            refit_node(old_node, node)


def refit_node(old: Node, node: Node) -> None:
    for trait in (*node.op.traits, node.op):
        trait.refit(old, node)


def count_ratios(before: Graph, after: Graph) -> Iterator[tuple[Node, str, Fraction]]:
    """Yields each port that counts the terms of a sum which now has more or fewer, and the factor between them."""
    uses = Uses(before.nodes), Uses(after.nodes)
    for old, node in zip(before.nodes, after.nodes, strict=True):
        for port, _ in connected(node, Role.COUNT):
            if port.like and (was := _terms(old[port.like], uses[0])) != (now := _terms(node[port.like], uses[1])):
                yield node, port, Fraction(now, was)


def _terms(total: Tensor, uses: Uses) -> int:
    """Counts the terms that the graph itself sums into each element, through any casts, views and additions."""
    terms, pending, seen = 0, [total], set[Node]()
    while pending:
        if (node := uses.producer(pending.pop())) and node not in seen:
            seen.add(node)
            terms += node.op.terms(node)
            pending += node.inputs.values() if node.op.is_elementwise or node.op.is_data_movement else ()
    return terms


def recount(before: Graph, after: Graph) -> list[Node]:
    """Scales the counts that the document holds, and returns the nodes whose count would not be a whole number."""
    inexact = []
    for node, port, ratio in list(count_ratios(before, after)):
        if (count := node[port]).scalar and count.scalar.value is not None:
            if (value := Fraction(count.scalar.value) * ratio).denominator > 1:
                inexact.append(node)
                continue
            if len((rewriter := Rewriter(after)).uses.readers(count)) > 1:
                rewriter.set_port(node, port, replace(count, uid=None))
            node[port].scalar = with_value(count.scalar, int(value))
    return inexact
