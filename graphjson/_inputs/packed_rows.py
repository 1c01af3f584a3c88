"""Checks the offsets of packed views, and follows the rows that a view leaves undefined through later nodes."""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from graphjson._arrays.packed import token_ranges
from graphjson._arrays.ragged import is_placed, packing, token_stride
from graphjson._arrays.rounding import Array, Arrays
from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import values
from graphjson._ir import Graph, Node, Role, Tensor, connected, label, tensors_of
from graphjson._ops.layout import packed_view
from graphjson._reference.kernels import KERNELS


def check_packed_views(graph: Graph, known: Arrays) -> Iterator[Finding]:
    for packed, ragged in filter(None, map(packed_view, graph.nodes)):
        if not (offsets := ragged.ragged_offset) or not is_placed(ragged, known):
            continue
        starts, stride = packing(ragged, known).starts, token_stride(ragged)
        lengths = [(end - start) // stride for start, end in pairwise(starts)]
        if any(start % stride for start in starts):
            problem = f"a sequence of {label(ragged)} does not start on a whole token, so it has no packed form"
            yield values.OFFSETS_UNALIGNED.at(offsets, (), f"{label(offsets)}: {problem}")
        elif (end := starts[-1] // stride) > packed.dim[0]:
            problem = f"the offsets reach token {end}, but {label(packed)} holds {packed.dim[0]}"
            help = "Give a smaller batch, or build the graph for more tokens."
            yield values.OFFSETS_PAST_BUFFER.at(offsets, (), f"{label(offsets)}: {problem}", help)
        elif (longest := max(lengths)) > ragged.dim[2]:
            problem = (
                f"sequence {lengths.index(longest)} has {longest} tokens, but {label(ragged)} takes {ragged.dim[2]}"
            )
            yield values.LENGTH_RANGE.at(offsets, (), f"{label(offsets)}: {problem}")


def defined_after_packing(graph: Graph, known: Arrays, lengths: Mapping[Tensor, list[int]]) -> Arrays:
    """Returns masks of the defined elements, for the tensors that rows without a sequence reach.

    `lengths` has the rows that attention defines. Past a kind with no rule here, every element counts as defined, so
    that a comparison fails there and hides nothing.
    """
    masks: Arrays = {}
    for node in graph.nodes:
        if (view := packed_view(node)) and view.packed is node["Y"] and is_placed(view.ragged, known):
            masks[view.packed] = np.zeros((view.packed.dim[0], 1, 1), bool)
            for rows in token_ranges(view, known, lengths.get(view.ragged)):
                masks[view.packed][rows] = True
        elif not masks.keys().isdisjoint(node.inputs.values()) and not any(t.ragged_offset for t in tensors_of(node)):
            given = {port: np.broadcast_to(masks.get(tensor, True), tensor.dim) for port, tensor in node.inputs.items()}
            masks |= {tensor: np.asarray(mask) for tensor, mask in _propagated(node, given).items()}
    return masks


def _propagated(node: Node, given: Mapping[str, Array]) -> Mapping[Tensor, ArrayLike]:
    op, result = node.op, next(iter(node.outputs.values()))
    if op.is_data_movement and (move := KERNELS[type(op)].compute):
        return {result: move(op, node, given)["Y"]}
    if not (spanned := op.spanned_axes(node)):
        return {}
    mask = reduce(np.logical_and, (given[port].all(axes, keepdims=True) for port, axes in spanned.items()))
    amaxes = [tensor for _, tensor in connected(node, Role.SCALE)]
    return {tensor: mask.all() if tensor in amaxes else mask for tensor in node.outputs.values()}
