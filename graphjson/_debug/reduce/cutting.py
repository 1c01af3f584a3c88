"""Keeps chosen indices of a case's axes. Lengths, offsets, packed tokens, page tables and attributes follow."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from graphjson._arrays.packed import token_ranges
from graphjson._arrays.rounding import Array
from graphjson._arrays.sides import attentions, rows_in_use, sides_of
from graphjson._debug.reduce.axes import Axes, Selection, keys_axis
from graphjson._debug.reduce.case import Case, CaseDraft
from graphjson._debug.reduce.pages import repage
from graphjson._ir import Node, Role, Tensor, connected, tensors_of
from graphjson._ir.node import set_attributes
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.relations import PackedView
from graphjson._ops.attention import attention_of, length_port
from graphjson._ops.attention.ports import KEYS, QUERIES
from graphjson._ops.matmul import TOKEN
from graphjson._passes.refit import count_ratios, recount, refit, restride


def select(case: Case, axes: Axes, selection: Selection) -> Case:
    """Returns the case with only the selected indices. Raises GraphError if that is not valid."""
    draft, selection = CaseDraft(case), _with_packed_tokens(case, axes, axes.completed(selection))
    kept = {t: [axes.kept((t, axis), selection) for axis in range(len(t.dim))] for t in case.graph.tensors}
    origins = dict(case.origins)
    for old, chosen in kept.items():
        new = draft.copies[old]
        new.dim = tuple(map(len, chosen))
        for axis, own in enumerate(chosen):
            if len(own) != old.dim[axis]:
                origins[old.uid, axis] = origins[old.uid, axis][own] if (old.uid, axis) in origins else own
        if new in draft.values:
            draft.values[new] = _taken(draft.values[new], chosen)
        if new in draft.rows:
            draft.rows[new] = np.searchsorted(chosen[2], np.take(draft.rows[new], chosen[0])).tolist()
        if sequences := draft.sequences.get(new):
            rows = [chosen[2][:count] for count in draft.rows[new]] + [np.arange(sequences[-1].shape[1])]
            pieces = zip([*chosen[0], -1], rows, strict=True)
            draft.sequences[new] = [_taken(sequences[n], [chosen[1], own, chosen[3]]) for n, own in pieces]

    # An index input may serve several ports, whose values now part.
    counts = [(node, *each) for node in case.graph.nodes for each in _counts(case, axes, selection, node, kept).items()]
    for node, port, _ in counts:
        draft.values.pop(draft.nodes[node][port], None)
    for node, port, numbers in counts:
        draft.rewriter.set_port(draft.nodes[node], port, draft.assign(draft.nodes[node][port], numbers))
    for node, pages in axes.repageable.items():
        repage(draft, node, kept, axes.kept(pages.tokens, selection))

    for old, new in draft.copies.items():
        restride(old, new)
    for node, twin in draft.nodes.items():
        if any(draft.copies[tensor].dim != tensor.dim for tensor in tensors_of(node)):
            set_attributes(twin, **node.op.cut_attributes(node, lambda tensor, axis: kept[tensor][axis].tolist()))
            refit(node, twin)
    _recount(draft)
    return replace(draft.finish(), origins=origins)


def _taken(array: Array, chosen: list[Array]) -> Array:
    """Indexes each axis in turn. Runs come first, since they copy nothing."""
    runs = [len(own) > 0 and np.array_equal(own, np.arange(own[0], own[0] + len(own))) for own in chosen]
    pairs = list(zip(chosen, runs, strict=True))
    array = array[tuple(slice(own[0], own[-1] + 1) if is_run else slice(None) for own, is_run in pairs)]
    for axis, (own, is_run) in enumerate(pairs):
        array = array if is_run else array.take(own, axis)
    return array


def _counts(
    case: Case, axes: Axes, selection: Selection, node: Node, kept: Mapping[Tensor, list[Array]]
) -> dict[str, Array]:
    """Returns the new values of the node's ports that count elements along an axis."""
    counts: dict[str, Array] = {}
    given = {port: tensor for port, tensor in connected(node, *INDEX_ROLES) if tensor in case.inputs}
    if node.op.is_attention:
        batch, _, queries, _ = kept[node["Q"]]
        tokens = {QUERIES: queries, KEYS: axes.kept(keys_axis(node), selection)}
        for (axis, chosen), side in zip(tokens.items(), sides_of(attention_of(node), node), strict=True):
            if (port := length_port(node, axis)) in given:
                lengths = np.searchsorted(chosen, np.take(side.lengths(case.inputs) or [], batch))
                counts[port] = np.cumsum([0, *lengths]) if side.is_cumulative else lengths
    for port, tensor in given.items():
        values = _taken(case.inputs[tensor], kept[tensor]) if not tensor.ragged_offset else np.empty(0)
        if port.bounds:
            operand, position = port.bounds
            counts[port] = np.searchsorted(kept[node[operand]][position], values)
        elif port.role is Role.GROUP_OFFSETS:
            rows = node[TOKEN if TOKEN in node else "X"]
            counts[port] = np.searchsorted(kept[rows][1], values) if len(kept[rows][1]) < rows.dim[1] else values
    return counts


def _recount(draft: CaseDraft) -> None:
    """Scales the counts of terms in sums that have lost some, whether the document or the inputs hold them."""
    recount(draft.case.graph, draft.graph)
    ratios = count_ratios(draft.case.graph, draft.graph)
    counts = [
        (node, port, draft.values[node[port]] * float(by)) for node, port, by in ratios if node[port] in draft.values
    ]
    for node, port, _ in counts:
        draft.values.pop(node[port], None)
    for node, port, count in counts:
        draft.rewriter.set_port(node, port, draft.assign(node[port], np.rint(count).clip(1)))


def tightened(case: Case, lengths: Mapping[Tensor, list[int]] | None = None) -> Case:
    """Returns the case with no rows between or after its ragged sequences, once some lengths have been replaced."""
    draft, inputs = CaseDraft(case), dict(case.inputs)
    for _, *sides in attentions(case.graph):
        for side in sides:
            if side.source and lengths and (own := lengths.get(side.source)):
                numbers = np.array([*accumulate(own, initial=0)] if side.is_cumulative else own)
                inputs[side.source] = numbers.astype(inputs[side.source].dtype).reshape(side.source.dim)
                draft.values[draft.copies[side.source]] = inputs[side.source]
    needed: dict[Tensor | None, list[int]] = {}
    for tensor, rows in rows_in_use(case.graph, inputs).items():
        offsets = draft.copies[tensor].ragged_offset
        needed[offsets] = list(map(max, rows, needed.get(offsets, rows)))
    # The operands of an elementwise node must keep the same rows, so it is all tensors or none.
    if all(tensor.ragged_offset in needed for tensor in draft.rows):
        draft.rows = {t: list(map(min, rows, needed[t.ragged_offset])) for t, rows in draft.rows.items()}
    for tensor, sequences in draft.sequences.items():
        counts = [*draft.rows[tensor], 0]
        draft.sequences[tensor] = [sequence[:, :count] for sequence, count in zip(sequences, counts, strict=True)]
    tight = draft.finish()
    axes = Axes(tight.graph)
    tokens = {factor: _tokens_in_use(view, case, tight) for factor, view in axes.packed_tokens.items()}
    return select(tight, axes, tokens) if tokens else tight


def _with_packed_tokens(case: Case, axes: Axes, selection: Selection) -> Selection:
    """Adds the tokens of the selected sequences and positions, and the spare rows after the last sequence."""
    tokens = {}
    for factor, view in axes.packed_tokens.items():
        sequences, positions = (axes.kept((view.ragged, axis), selection) for axis in (0, 2))
        if case.inputs:
            ranges = token_ranges(view, case.inputs)
            own = (np.arange(ranges[n].start, ranges[n].stop) for n in sequences)
            kept = [int(row) for rows in own for row in rows[positions[positions < len(rows)]]]
            tokens[factor] = [*kept, *range(ranges[-1].stop, factor.extent)] or [0]
        elif (len(sequences), len(positions)) != view.ragged.dim[::2]:
            tokens[factor] = list(range(min(factor.extent, len(sequences) * len(positions))))
    return {**tokens, **selection}


def _tokens_in_use(view: PackedView, before: Case, after: Case) -> list[int]:
    """Returns the rows that the view's sequences had before they were shortened and moved together."""
    ragged = next(tensor for tensor in before.graph.tensors if tensor.uid == view.ragged.uid)
    pairs = zip(
        token_ranges(view._replace(ragged=ragged), before.inputs), token_ranges(view, after.inputs), strict=True
    )
    return [old.start + row for old, new in pairs for row in range(new.stop - new.start)] or [0]
