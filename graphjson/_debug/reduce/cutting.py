"""Keeps chosen indices of a case's axes. Lengths, offsets, packed tokens, page tables and attributes follow."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from graphjson._arrays.packed import token_ranges
from graphjson._arrays.rounding import Array
from graphjson._arrays.sides import attentions, rows_in_use, sides_of
from graphjson._debug.reduce.axes import Factoring, keys_axis
from graphjson._debug.reduce.case import Case, CaseDraft
from graphjson._debug.reduce.pages import repage
from graphjson._ir import Node, Role, Tensor, connected
from graphjson._ir.node import set_attributes
from graphjson._ir.ports import INDEX_ROLES
from graphjson._ir.relations import Extent, Factor, PackedView, all_axes, extent_of
from graphjson._ops.attention import attention_of, length_port
from graphjson._ops.attention.ports import KEYS, QUERIES
from graphjson._ops.matmul import TOKEN
from graphjson._passes.refit import count_ratios, recount, refit
from graphjson._passes.solver import Kept, Solver


class _FactorSolver(Solver):
    """Also decides factors. An axis that has several keeps the entries whose digits are all kept."""

    def __init__(self, axes: Factoring) -> None:
        super().__init__()
        self._factors = axes.factors()
        for axis, factors in self._factors.items():
            if len(factors) == 1:
                self.tie(axis, factors[0])

    def kept(self, axis: Extent) -> Kept:
        if len(factors := self._factors.get(axis, ())) < 2 or self.decided.keys().isdisjoint(factors):
            return super().kept(axis)
        entries = np.zeros(1, np.int64)
        for factor in factors:
            entries = np.add.outer(entries * factor.extent, self.decided.get(factor, np.arange(factor.extent))).ravel()
        return entries.data  # a flattened tensor has too many for a list


def select(case: Case, axes: Factoring, selection: Mapping[Factor, Kept]) -> Case:
    """Returns the case with only these indices of some factors. Raises GraphError if that is not valid."""
    draft, solver = CaseDraft(case), _solved(case, axes, selection)
    kept = {tensor: [_indices(solver, axis) for axis in all_axes(tensor)] for tensor in case.graph.tensors}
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

    counts = [(node, _counts(case, solver, old, kept)) for old, node in draft.nodes.items()]
    draft.assign_ports([(node, port, numbers) for node, own in counts for port, numbers in own.items()])
    for node, pages in axes.repageable.items():
        repage(draft, node, kept, _indices(solver, pages.tokens))

    def cut_attributes(old: Node, node: Node) -> None:
        set_attributes(node, **old.op.cut_attributes(old, lambda tensor, axis: kept[tensor][axis].tolist()))

    refit(case.graph, draft.graph, draft.copies, cut_attributes)
    _recount(draft)
    return replace(draft.finish(), origins=origins)


def _solved(case: Case, axes: Factoring, selection: Mapping[Factor, Kept]) -> Solver:
    """Decides the selected factors, and then the images, packed tokens, offsets and scales that follow from them."""
    solver = _FactorSolver(axes)
    positions = {factor for window in axes.windows for factor in axes.of(window.result)}
    for factor, kept in selection.items():
        solver.decide(factor, range(kept[0], kept[-1] + 1) if factor in positions else kept)
    for window in axes.windows:
        if window.result in solver.decided:
            solver.follow(window)
    for view in axes.packed_tokens.values():
        if case.inputs:
            solver.propose((view.packed, 0), _kept_tokens(view, case, solver))
        elif solver.differs((view.ragged, 0), (view.ragged, 2)):
            solver.follow(view)
    settled = 0
    while settled < len(solver.decided):  # offsets may follow other offsets
        settled = len(solver.decided)
        for blocks in axes.followers.values():
            solver.follow(blocks)
    return solver


def _kept_tokens(view: PackedView, case: Case, solver: Solver) -> list[int]:
    """Returns the tokens of the kept sequences and positions, and the spare rows after the last sequence."""
    ranges, positions = token_ranges(view, case.inputs), solver.kept((view.ragged, 2))
    sequences = (ranges[n] for n in solver.kept((view.ragged, 0)))
    kept = [rows.start + n for rows in sequences for n in positions[: bisect_left(positions, rows.stop - rows.start)]]
    return [*kept, *range(ranges[-1].stop, view.packed.dim[0])] or [0]


def _indices(solver: Solver, axis: Extent) -> Array:
    """Returns the entries that an axis keeps. Padding past its end repeats the last one."""
    kept = solver.kept(axis)
    indices = np.arange(kept.start, kept.stop) if isinstance(kept, range) else np.asarray(kept)
    return indices if kept[-1] < extent_of(axis) else indices.clip(max=extent_of(axis) - 1)


def _taken(array: Array, chosen: list[Array]) -> Array:
    """Indexes each axis in turn. Runs come first, since they copy nothing."""
    runs = [len(own) > 0 and np.array_equal(own, np.arange(own[0], own[0] + len(own))) for own in chosen]
    pairs = list(zip(chosen, runs, strict=True))
    array = array[tuple(slice(own[0], own[-1] + 1) if is_run else slice(None) for own, is_run in pairs)]
    for axis, (own, is_run) in enumerate(pairs):
        array = array if is_run else array.take(own, axis)
    return array


def _counts(case: Case, solver: Solver, node: Node, kept: Mapping[Tensor, list[Array]]) -> dict[str, Array]:
    """Returns the new values of the node's ports that count elements along an axis."""
    counts: dict[str, Array] = {}
    given = {port: tensor for port, tensor in connected(node, *INDEX_ROLES) if tensor in case.inputs}
    if node.op.is_attention:
        batch, _, queries, _ = kept[node["Q"]]
        tokens = {QUERIES: queries, KEYS: _indices(solver, keys_axis(node))}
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
    given = [(node, port, float(ratio)) for node, port, ratio in ratios if node[port] in draft.values]
    draft.assign_ports([(node, port, np.rint(draft.values[node[port]] * by).clip(1)) for node, port, by in given])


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
    axes = Factoring(tight.graph)
    tokens = {factor: _tokens_in_use(view, case, tight) for factor, view in axes.packed_tokens.items()}
    return select(tight, axes, tokens) if tokens else tight


def _tokens_in_use(view: PackedView, before: Case, after: Case) -> list[int]:
    """Returns the rows that the view's sequences had before they were shortened and moved together."""
    ragged = next(tensor for tensor in before.graph.tensors if tensor.uid == view.ragged.uid)
    pairs = zip(
        token_ranges(view._replace(ragged=ragged), before.inputs), token_ranges(view, after.inputs), strict=True
    )
    return [old.start + row for old, new in pairs for row in range(new.stop - new.start)] or [0]
