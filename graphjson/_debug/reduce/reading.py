"""Follows a graph backwards, from some elements of its results to the elements of its operands that they depend on.

A mask has its tensor's rank and broadcasts to its dim, even if the tensor is ragged. A kind with no rule here reads
all of its operands.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce

import numpy as np

from graphjson._arrays.groups import groups_of
from graphjson._arrays.packed import token_ranges
from graphjson._arrays.ragged import is_placed, leading_rows, packing, places_in_pool, strided
from graphjson._arrays.rounding import Array, Arrays
from graphjson._diagnostics import GraphError
from graphjson._inputs.undefined import defined_rows
from graphjson._ir import Dims, Graph, Node, Role, Tensor, connected, element_count
from graphjson._ir.graph import index_tensors, with_offsets
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.strides import overlaps, span
from graphjson._ops.attention import Attention, attention_of, mx_block, page_tables, ports, token_axis
from graphjson._ops.layout import Concatenate, Transpose, packed_view
from graphjson._ops.matmul import K_OVERRIDE, M_OVERRIDE, N_OVERRIDE, C
from graphjson._reference import evaluate, with_derived
from graphjson._reference.tiles import Problem

#: A mask for each of some ports. It may still have extents that the port's tensor broadcasts along.
Masks = Mapping[str, Array]
_ALL = np.ones((), bool)


def unread_elements(graph: Graph, inputs: Arrays) -> Arrays:
    """Marks the elements that no defined output depends on, in the inputs that have any. Index inputs count as read."""
    known = with_indices(graph, inputs)
    read = defined_outputs(graph, known) | {tensor: _fitted(_ALL, tensor) for tensor in index_tensors(graph)}
    for node in reversed(graph.nodes):
        for tensor, mask in operands_read(node, read, known):
            read[tensor] = read[tensor] | mask if tensor in read else mask
    masks = {t: ~in_host_form(t, read[t], array, known) for t, array in inputs.items() if t in read and array.size > 1}
    return {tensor: mask for tensor, mask in masks.items() if mask.any()}


def with_indices(graph: Graph, inputs: Arrays) -> Arrays:
    """Returns the inputs, with every offset, length and index that the reference can compute."""
    known = with_derived(graph, inputs)
    with suppress(GraphError):
        known |= evaluate(graph, known, [tensor for tensor in index_tensors(graph) if tensor not in known])
    return known


def defined_outputs(graph: Graph, known: Arrays) -> Arrays:
    rows, masks = defined_rows(graph, known)
    return {
        tensor: _fitted(leading_rows(tensor, rows[tensor]) if tensor in rows else masks.get(tensor, _ALL), tensor)
        for tensor in graph.outputs
    }


def in_host_form(tensor: Tensor, mask: Array, array: Array, known: Arrays) -> Array:
    """Returns a mask that broadcasts to the tensor's array. Of the elements that share an address, all are marked."""
    if tensor.ragged_offset:
        if not is_placed(tensor, known):
            return _ALL
        places = packing(tensor, known)
        memory = np.zeros(max(array.size, places.size), bool)
        for sequence, own in zip(places.sequences(memory), np.broadcast_to(mask, tensor.dim), strict=True):
            sequence[own[:, : sequence.shape[1]]] = True
        return memory[: array.size]
    if mask.all() or tensor.reordering_type != "NONE" or overlaps(tensor.dim, tensor.stride) is False:
        return mask
    return _seen_through(mask, tensor, tensor)


def operands_read(node: Node, wanted: Arrays, known: Arrays) -> list[tuple[Tensor, Array]]:
    """Returns each operand, with the elements that the `wanted` elements of the node's results depend on."""
    results = [wanted[tensor] for tensor in node.outputs.values() if tensor in wanted]
    indices = [tensor for _, tensor in connected(node, *INDEX_ROLES)]
    indices += [tensor.ragged_offset for _, tensor in connected(node) if tensor.ragged_offset]
    is_known = all(tensor in known for tensor in with_offsets(indices))
    masks = _masks(node, results, known) if is_known and results else {}
    return [(tensor, _fitted(masks.get(port, _ALL), tensor)) for port, tensor in node.inputs.items()]


def _masks(node: Node, results: list[Array], known: Arrays) -> Masks:
    op, first = node.op, results[0]
    if op.is_attention:
        return _of_attention(attention_of(node), node, known)
    if connected(node, Role.GROUP_OFFSETS):
        return _of_groups(node, known)
    if op.is_data_movement:
        return _of_movement(node, first, known)
    if C in node.outputs:
        return _of_product(node, first if len(node.outputs) == 1 else _ALL, known)
    for port, block in op.scale_blocks(node).items():
        if port in node.inputs:
            return {"X": first, port: _blocks(first, node["X"], block, node[port])}
        axes = tuple(axis for axis, size in enumerate(block) if size > 1)
        pairs = (zip(mask.shape, node["X"].dim, strict=True) for mask in results)
        padded = {axis for each in pairs for axis, (own, whole) in enumerate(each) if own not in (1, whole)}
        return {"X": reduce(np.logical_or, (_any(mask, *axes, *padded) for mask in results))}
    spanned = op.spanned_axes(node).items()
    return {port: reduce(np.logical_or, (_any(mask, *axes) for mask in results)) for port, axes in spanned}


def _any(mask: Array, *axes: int) -> Array:
    return np.asarray(mask.any(tuple(set(axes)), keepdims=True))


def _fitted(mask: Array, tensor: Tensor) -> Array:
    """Folds the axes that the tensor broadcasts along."""
    surplus = mask.ndim - len(tensor.dim)
    mask = np.asarray(mask.any(tuple(range(surplus)))) if surplus > 0 else mask.reshape((1,) * -surplus + mask.shape)
    return _any(mask, *(axis for axis, extent in enumerate(tensor.dim) if extent == 1))


def _rows(tensor: Tensor, tokens: list[range]) -> Array:
    """Marks a run of tokens in each sequence."""
    return leading_rows(tensor, [each.stop for each in tokens]) & ~leading_rows(tensor, [each.start for each in tokens])


def _blocks(mask: Array, data: Tensor, block: Dims, scale: Tensor) -> Array:
    """Marks the scales of the blocks that have a marked element."""
    for axis, (size, extent) in enumerate(zip(block, scale.dim, strict=True)):
        count = data.dim[axis]
        if mask.shape[axis] > 1 or extent > -(-count // size):  # a scale may have padding
            whole = np.broadcast_to(mask, (*mask.shape[:axis], count, *mask.shape[axis + 1 :]))
            mask = np.logical_or.reduceat(whole, range(0, count, size), axis)
            mask = np.pad(mask, [(0, (extent - mask.shape[axis]) * (axis == other)) for other in range(mask.ndim)])
    return mask


def _of_attention(op: Attention, node: Node, known: Arrays) -> Masks:
    problem = Problem(op, node, {port: known[tensor] for port, tensor in connected(node, Role.LENGTHS)})
    queries, keys = [range(n) for n in problem.lengths[ports.QUERIES]], []
    for sequence, length in enumerate(problem.lengths[ports.KEYS]):
        (first, last), count = problem.band(sequence), len(queries[sequence])
        keys.append(range(max(first, 0), min(last + count, length)) if count else range(0))
    masks, tables = dict[str, Array](), page_tables(node)
    for port, tensor in connected(node):
        if port in tables:
            masks[port] = places_in_pool(tensor, node[tables[port]], keys, known)
        elif port in (ports.BIAS, ports.DROPOUT_MASK):
            batch, _, rows, columns = tensor.dim
            masks[port] = np.zeros((batch, 1, rows, columns), bool)
            for sequence, length in enumerate(problem.lengths[ports.KEYS]):
                masks[port][sequence % batch, 0, : len(queries[sequence]), :length] = True
        elif tokens := token_axis(port):
            masks[port] = _rows(tensor, keys if tokens is ports.KEYS else queries)
    for port, scale in connected(node, Role.BLOCK_SCALE):
        if port.like and port.like not in tables:
            masks[port] = _blocks(masks[port.like], node[port.like], mx_block(node, port), scale)
    return masks


def _of_groups(node: Node, known: Arrays) -> Masks:
    ((_, offsets),) = connected(node, Role.GROUP_OFFSETS)
    groups = groups_of(node)
    rows, routed = groups.covered(known[offsets]), np.zeros((1, groups.rows, 1), bool)
    routed[0, rows] = True
    if "X" in node:
        return {"X": routed.reshape(1, -1, *[1] * (len(node["X"].dim) - 2))}
    masks = {"Token": routed, "DOutput": routed}
    if "Weight" in node:
        experts = masks["Weight"] = np.zeros((node["Weight"].dim[0], 1, 1), bool)
        experts[[n % len(experts) for n, own in enumerate(groups.slices(known[offsets])) if own.stop > own.start]] = 1
        if node.op.mode_name() == "GATHER":
            masks["Token"] = np.zeros((1, node["Token"].dim[1], 1), bool)
            masks["Token"][0, known[node["TokenIndex"]].ravel()[rows]] = True
        elif node.op.mode_name() == "COMBINE":
            masks["TopKScores"] = np.zeros(node["TopKScores"].dim, bool)
            index, ks = (known[node[port]].ravel()[rows] for port in ("TokenIndex", "TokenKs"))
            masks["TopKScores"][0, index, ks] = True
    return masks


def _of_product(node: Node, result: Array, known: Arrays) -> Masks:
    def below(port: str, extent: int, *, is_column: bool) -> Array:
        index = np.arange(extent) if is_column else np.arange(extent)[:, None]
        return np.asarray(index < known[node[port]]) if port in node else _ALL

    (rows, inner), columns, result = node["A"].dim[-2:], node["B"].dim[-1], _fitted(result, node["C"])
    left = _any(result, -1) & below(M_OVERRIDE, rows, is_column=False)
    right = _any(result, -2) & below(N_OVERRIDE, columns, is_column=True)
    return {
        "A": left & below(K_OVERRIDE, inner, is_column=True),
        "B": right & below(K_OVERRIDE, inner, is_column=False),
    }


def _of_movement(node: Node, result: Array, known: Arrays) -> Masks:
    op, whole = node.op, np.broadcast_to(result, node["Y"].dim)
    if view := packed_view(node):
        mask = np.zeros((*node["X"].dim[:-1], 1), bool)
        for sequence, rows in enumerate(token_ranges(view, known)):
            own = sequence, slice(None), slice(rows.stop - rows.start)
            if view.packed is node["X"]:
                mask[rows] |= _any(whole[own], -1).swapaxes(0, 1)
            else:
                mask[own] = _any(whole[rows], -1).swapaxes(0, 1)
        return {"X": mask}
    if result.all() and whole.size == sum(map(element_count, node.inputs.values())):
        return {}
    if ranges := op.source_ranges(node, list(map(range, whole.shape))):
        mask = np.zeros(node["X"].dim, bool)
        mask[tuple(slice(taken.start, taken.stop, taken.step) for taken in ranges)] = whole.reshape([*map(len, ranges)])
        return {"X": mask}
    if isinstance(op, Transpose):
        return {"X": result.transpose(np.argsort(op.permutation))}
    if isinstance(op, Concatenate):
        parts, axis = sorted(node.inputs, key=int), op.axis or 0
        ends = np.cumsum([node[part].dim[axis] for part in parts])
        return dict(zip(parts, np.split(whole, ends[:-1], axis), strict=True))
    return {"X": _seen_through(result, node["Y"], node["X"]) if op.reads_memory() else whole.reshape(node["X"].dim)}


def _seen_through(mask: Array, marked: Tensor, other: Tensor) -> Array:
    """Returns the mask of another tensor that lies in the same memory."""
    memory = np.zeros(max(span(tensor.dim, tensor.stride) for tensor in (marked, other)), bool)
    strided(memory, marked.dim, marked.stride)[np.broadcast_to(mask, marked.dim)] = True
    return strided(memory, other.dim, other.stride)
