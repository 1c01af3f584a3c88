"""The elements of a graph's tensors that mean nothing: those that cuDNN need not write, or must not read."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from graphjson._arrays.groups import destinations, groups_of
from graphjson._arrays.packed import token_ranges
from graphjson._arrays.ragged import is_placed, leading_rows, packing
from graphjson._arrays.rounding import Array, Arrays, is_floating
from graphjson._arrays.sides import rows_in_use, sides_of
from graphjson._arrays.storage import POISON
from graphjson._ir import Graph, Node, Role, Tensor, Uses, connected, tensors_of, type_of
from graphjson._ir.strides import overlaps
from graphjson._ops.attention import attention_of
from graphjson._ops.block_scale import BLOCK_SCALES, block_counts
from graphjson._ops.layout import packed_view
from graphjson._ops.matmul import MoeGroupedMatmul
from graphjson._reference import with_derived
from graphjson._reference.kernels import run_kernel


def poisoned(graph: Graph, inputs: Arrays) -> Arrays:
    """Returns the inputs, with NaN between and after the sequences of each ragged buffer."""
    known, uses = with_derived(graph, inputs), Uses(graph.nodes)
    rows = rows_in_use(graph, known)
    result = dict(inputs)
    for tensor, buffer in inputs.items():
        if tensor.ragged_offset and is_floating(type_of(tensor)) and type_of(tensor) != "FP4_E2M1":
            result[tensor] = buffer.copy()
            # An elementwise node or a packed view reads every row that fits, whatever the lengths are.
            is_read_whole = any(not node.op.is_attention for node in uses.readers(tensor))
            gaps = ~packing(tensor, known).mask(buffer.size, None if is_read_whole else rows.get(tensor))
            result[tensor].view(np.uint8).reshape(buffer.size, buffer.itemsize)[gaps] = POISON
    return result


def poisoned_padding(graph: Graph, inputs: Arrays) -> Arrays:
    """Returns the dense inputs of attention that have rows past a sequence's length, with NaN in those rows."""
    padded, uses = {}, Uses(graph.nodes)
    for tensor, lengths in rows_in_use(graph, with_derived(graph, inputs)).items():
        is_dense_data = tensor in inputs and tensor.ragged_offset is None and is_floating(type_of(tensor))
        is_own = all(n.op.is_attention for n in uses.readers(tensor)) and overlaps(tensor.dim, tensor.stride) is False
        if is_dense_data and is_own and min(lengths) < tensor.dim[2]:
            padded[tensor] = inputs[tensor].copy()
            for sequence, length in zip(padded[tensor], lengths, strict=True):
                sequence[:, length:] = np.nan
    return padded


def defined_rows(graph: Graph, known: Arrays) -> tuple[dict[Tensor, list[int]], Arrays]:
    """Returns the tokens of each sequence that a tensor defines, and masks for other undefined elements."""
    rows: dict[Tensor, list[int]] = {}
    masks: Arrays = {}
    for node in graph.nodes:
        if node.op.is_attention:
            for side in sides_of(attention_of(node), node):
                if side.source and (lengths := side.lengths(known)):
                    rows |= {tensor: lengths for tensor in node.outputs.values() if tensor in side.holders}
        elif node.op.is_elementwise:
            (result,) = node.outputs.values()
            for tensor in node.inputs.values():
                if tensor in rows and tensor.dim[::2] == result.dim[::2] and len(result.dim) == 4:
                    rows[result] = list(map(min, rows[tensor], rows.get(result, rows[tensor])))
                elif tensor in masks:
                    masks[result] = masks[tensor] & masks.get(result, True)
        else:
            masks |= _written(node, known)
    for tensor, mask in _defined_after_packing(graph, known, rows).items():
        masks[tensor] = mask & masks.get(tensor, True)
    return rows, masks


def defined(graph: Graph, inputs: Arrays) -> Arrays:
    """Returns a mask of the defined elements for each output that has others. It broadcasts to the host form."""
    known = with_derived(graph, inputs)
    rows, masks = defined_rows(graph, known)
    for tensor in graph.outputs:
        if tensor.ragged_offset:
            places = packing(tensor, known)
            masks[tensor] = places.mask(places.size, rows.get(tensor))
        elif tensor in rows:
            masks[tensor] = leading_rows(tensor, rows[tensor])
    return masks


def _defined_after_packing(graph: Graph, known: Arrays, lengths: Mapping[Tensor, list[int]]) -> Arrays:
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
    if op.is_data_movement:
        return {result: run_kernel(node, given)["Y"]}
    if not (spanned := op.spanned_axes(node)):
        return {}
    mask = reduce(np.logical_and, (given[port].all(axes, keepdims=True) for port, axes in spanned.items()))
    amaxes = [tensor for _, tensor in connected(node, Role.SCALE)]
    return {tensor: mask.all() if tensor in amaxes else mask for tensor in node.outputs.values()}


def _written(node: Node, known: Arrays) -> Arrays:
    mask: Array
    if BLOCK_SCALES in node.outputs:
        mask = np.zeros(node["scale"].dim, bool)
        mask[tuple(map(slice, block_counts(node["X"].dim, node.op.scale_blocks(node)[BLOCK_SCALES])))] = True
        return {node["scale"]: mask}
    if isinstance(node.op, MoeGroupedMatmul) and node.op.mode != "COMBINE" and node["FirstTokenOffset"] in known:
        rows = groups_of(node).covered(known[node["FirstTokenOffset"]])
        mask = np.zeros((node["Output"].dim[1], 1), bool)
        if node.op.mode != "SCATTER":
            mask[rows] = True
        elif node["TokenIndex"] in known and node["TokenKs"] in known:
            mask[destinations(node.op, rows, known[node["TokenIndex"]], known[node["TokenKs"]])] = True
        else:
            return {}
        return {node["Output"]: mask}
    return {}
