"""Works out which rows of packed tokens stay when the sequences of their ragged view are cut."""

import numpy as np

from graphjson._arrays.packed import token_ranges
from graphjson._debug.reduce.axes import Axes
from graphjson._debug.reduce.case import Case
from graphjson._debug.reduce.factors import Selection
from graphjson._ir.relations import PackedView


def with_packed_tokens(case: Case, axes: Axes, selection: Selection) -> Selection:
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


def tokens_in_use(view: PackedView, before: Case, after: Case) -> list[int]:
    """Returns the rows that the view's sequences had before they were shortened and moved together."""
    ragged = next(tensor for tensor in before.graph.tensors if tensor.uid == view.ragged.uid)
    pairs = zip(
        token_ranges(view._replace(ragged=ragged), before.inputs), token_ranges(view, after.inputs), strict=True
    )
    return [old.start + row for old, new in pairs for row in range(new.stop - new.start)] or [0]
