"""Lengths and ragged offsets that agree with each other, and with the buffers that are given."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, filterfalse

import numpy as np

from graphjson._arrays.capacity import WORKING_BYTES, require_memory
from graphjson._arrays.ragged import is_placed, packing, ragged_tensors, sequence_span, token_stride
from graphjson._arrays.rounding import Array, Arrays, embedded, generator, numpy_type, store
from graphjson._arrays.sides import Side, attentions
from graphjson._arrays.storage import as_held
from graphjson._ir import Graph, Role, Tensor, Uses, connected, element_count, type_of
from graphjson._ops.attention import attention_of
from graphjson._ops.layout import packed_view
from graphjson._reference import with_derived

# Servers declare a huge length on purpose, so random ragged and paged sequences stay within these.
_LONGEST = 2048
_MOST_TOKENS = 8192
# The first sequence has the declared length all the same, if that takes no more than these.
_MOST_SCORES, _MOST_ELEMENTS = 2**32, 2**27


@dataclass
class _Batch:
    """Attention sides and ragged tensors that are tied together by shared lengths or offsets."""

    sides: list[Side] = field(default_factory=list)
    #: Each ragged tensor, and the tokens that one of its rows stands for.
    ragged: dict[Tensor, int] = field(default_factory=dict)
    #: The keys of nodes whose band would leave a query with none, were there more queries than keys.
    banded_keys: list[Side] = field(default_factory=list)
    is_paged: bool = False
    #: The most scores that one of its attention nodes has for a sequence of the declared length.
    scores: int = 0
    #: The tokens that the packed side of each view holds.
    capacities: list[int] = field(default_factory=list)


def fill_outer_offsets(graph: Graph, arrays: Arrays) -> None:
    """Adds the offsets of ragged offsets. They leave gaps, so that a kernel which reads them densely goes wrong."""
    ragged, uses = ragged_tensors(graph), Uses(graph.nodes)
    offsets = {tensor.ragged_offset for tensor in ragged}
    for tensor in ragged:
        if tensor in offsets and (outer := tensor.ragged_offset) and outer not in arrays and not uses.producer(outer):
            step = 1 if tensor in arrays else 2  # given offsets are taken to be packed
            _put(outer, range(0, step * outer.dim[0], step), arrays)


def fill_sequences(graph: Graph, arrays: Arrays, seed: int, remark: Callable[[str], None]) -> None:
    """Adds the lengths and offsets that are inputs, or multiples of inputs, to the arrays."""
    uses, ragged = Uses(graph.nodes), ragged_tensors(graph)
    offsets = {tensor.ragged_offset for tensor in ragged}
    # Where each ragged tensor's offsets come from, and the elements that one unit of that input stands for.
    origins = {}
    for tensor in ragged:
        if tensor not in offsets and tensor.ragged_offset:
            multiplier = tensor.ragged_offset_multiplier
            origin, factor = _origin(tensor.ragged_offset, uses, arrays, token_stride(tensor) // multiplier)
            origins[tensor] = origin, factor * multiplier
    known = with_derived(graph, arrays)
    for batch in _batches(graph, {tensor: origin for tensor, (origin, _) in origins.items()}, uses, arrays):
        lengths = _lengths(batch, known, seed, remark)
        rows = dict.fromkeys(batch.ragged, lengths)
        for side in batch.sides:
            if side.source and not uses.producer(source := _origin(side.source, uses, arrays)[0]):
                _put(source, accumulate(lengths, initial=0) if side.is_cumulative else lengths, arrays)
                known |= {source: arrays[source]} if source in arrays else {}
            own = side.lengths(known) or lengths
            rows |= {tensor: side.rows(tensor, own) for tensor in side.holders if tensor in rows}
        steps: dict[Tensor, list[int]] = {}
        for tensor, counts in rows.items():
            origin, unit = origins[tensor]
            needed = [-(-size // unit) for size in _spans(tensor, counts)]
            steps[origin] = list(map(max, needed, steps.get(origin, needed)))
        for origin in filterfalse(uses.producer, steps):
            _put(origin, accumulate(steps[origin], initial=0), arrays)


def _origin(tensor: Tensor, uses: Uses, arrays: Arrays, wanted_factor: int = 1) -> tuple[Tensor, int]:
    """Returns the tensor that this one is a cast or a multiple of, and the factor, which it sets if an input."""
    factor = 1
    while (node := uses.producer(tensor)) and node.op.is_elementwise and node.op.mode_name() in ("IDENTITY", "MUL"):
        *scalars, source = sorted(node.inputs.values(), key=element_count)
        if any(uses.producer(scalar) or element_count(scalar) > 1 for scalar in scalars):
            break
        for scalar in scalars:
            if scalar.scalar is None:
                _put(scalar, [max(1, wanted_factor // factor)], arrays)
            value = arrays[scalar] if scalar in arrays else embedded(scalar)
            factor *= max(1, store(value, "INT64").item())
        tensor = source
    return tensor, factor


def _batches(graph: Graph, origins: dict[Tensor, Tensor], uses: Uses, arrays: Arrays) -> Iterable[_Batch]:
    leaders: dict[Tensor | Side, Tensor | Side] = {}

    def leader(member: Tensor | Side) -> Tensor | Side:
        while member in leaders:
            member = leaders[member]
        return member

    nodes = list(attentions(graph))
    sides = [side for _, *both in nodes for side in both]
    for side in sides:
        ties = [origins[tensor] for tensor in side.holders if tensor in origins]
        for tie in [*ties, _origin(side.source, uses, arrays)[0]] if side.source else ties:
            if leader(side) is not leader(tie):
                leaders[leader(side)] = leader(tie)
    batches: dict[Tensor | Side, _Batch] = defaultdict(_Batch)
    for tensor, origin in origins.items():
        batches[leader(origin)].ragged[tensor] = 1
    for view in filter(None, map(packed_view, graph.nodes)):
        if view.ragged in origins:
            batches[leader(origins[view.ragged])].capacities.append(view.packed.dim[0])
    for side in sides:
        batch = batches[leader(side)]
        batch.sides.append(side)
        batch.ragged |= {tensor: per_row for tensor, per_row in side.holders.items() if tensor in origins}
    for node, queries, keys in nodes:
        for batch in (batches[leader(queries)], batches[leader(keys)]):
            batch.scores = max(batch.scores, node["Q"].dim[1] * queries.longest * keys.longest)
        batches[leader(keys)].is_paged |= bool(connected(node, Role.PAGE_TABLE))
        if (op := attention_of(node)).left_bound is not None or op.diagonal_alignment != "TOP_LEFT":
            batches[leader(queries)].banded_keys.append(keys)
    return sorted(batches.values(), key=lambda batch: bool(batch.banded_keys))


def _lengths(batch: _Batch, known: Arrays, seed: int, remark: Callable[[str], None]) -> list[int]:
    """Returns the longest lengths that the known values allow, or else lengths that fill the given buffers."""
    size = batch.sides[0].batch if batch.sides else next(iter(batch.ragged)).dim[0]
    require_memory(size * WORKING_BYTES, batch.ragged or batch.sides[0].holders, {})
    longest = min([side.longest for side in batch.sides] + [t.dim[2] * per_row for t, per_row in batch.ragged.items()])
    bounds = [lengths for side in batch.sides if (lengths := side.lengths(known)) is not None]
    for tensor, per_row in batch.ragged.items():
        if is_placed(tensor, known):
            bounds.append([rows * per_row for rows in packing(tensor, known).rows])
    if bounds:
        return [min(longest, *column) for column in zip(*bounds, strict=True)]

    first = batch.sides[0].source if batch.sides else next(iter(batch.ragged))
    shares = generator(seed, (first and first.uid) or 0).uniform(0.25, 1, size)
    shares[0] = 1
    totals = [side.total for side in batch.sides if side.total is not None and batch.ragged] + batch.capacities
    held = [-(-known[t].size // token_stride(t)) for t, per_row in batch.ragged.items() if t in known and per_row == 1]
    if held:
        return _distribute(min([*held, *totals]), shares, [longest] * size)
    allowed = [longest] * size
    for keys in batch.banded_keys:
        allowed = list(map(min, allowed, keys.lengths(known) or allowed))
    ceilings = [min(most, _LONGEST) for most in allowed] if batch.ragged or batch.is_paged else allowed
    total = min([int(np.ceil(shares * ceilings).sum()), *totals, *([max(_MOST_TOKENS, size)] if batch.ragged else [])])
    lengths = _distribute(total, shares * ceilings, ceilings)
    elements = max((t.dim[1] * t.dim[2] * t.dim[3] for t in batch.ragged), default=0)
    if lengths[0] < allowed[0] and (batch.scores > _MOST_SCORES or elements > _MOST_ELEMENTS):
        remark(
            f"random lengths are capped at {max(lengths):,}, since the declared {longest:,} would take the reference "
            "too long; give the lengths as inputs to go further"
        )
    elif lengths[0] < allowed[0]:
        lengths[0] = max(lengths[0], min([allowed[0], *(total - size + 1 for total in totals)]))
        rest = min([sum(lengths[1:]), *(total - lengths[0] for total in totals)])
        lengths[1:] = _distribute(rest, (shares * ceilings)[1:], ceilings[1:])
        if lengths[0] < allowed[0]:
            remark(f"random lengths are capped at {lengths[0]:,} by the declared total of {min(totals):,} tokens")
    return lengths


def _distribute(total: int, shares: Array, ceilings: list[int]) -> list[int]:
    """Returns lengths that add up to the total as far as the ceilings allow, none of them empty if possible."""
    least = int(total >= len(shares))
    portions = (total - least * len(shares)) * shares / (shares.sum() or 1)
    lengths = [min(ceiling, least + int(portion)) for ceiling, portion in zip(ceilings, portions, strict=True)]
    spare = total - sum(lengths)
    for sequence, length in enumerate(lengths):
        lengths[sequence] = min(ceilings[sequence], length + spare)
        spare -= lengths[sequence] - length
    return lengths


def _spans(tensor: Tensor, rows: list[int]) -> list[int]:
    """Returns the number of elements from each sequence's start to the next one's."""
    spans = [count * token_stride(tensor) for count in rows]
    if sum(spans) <= tensor.stride[1]:  # the heads are outermost, and each has space for the whole batch
        return spans
    return [max(size, sequence_span(tensor, count)) for size, count in zip(spans, rows, strict=True)]


def _put(tensor: Tensor, numbers: Iterable[int], arrays: Arrays) -> None:
    """Gives a tensor one number for each index of axis 0, unless it has its values already."""
    if tensor in arrays or tensor.scalar or not is_placed(tensor, arrays):
        return
    stored = store(np.array(list(numbers), float), type_of(tensor))
    if tensor.ragged_offset is None:
        arrays[tensor] = as_held(tensor, stored.reshape(tensor.dim))
        return
    places = packing(tensor, arrays)
    require_memory(places.size * stored.itemsize, [tensor], arrays)
    arrays[tensor] = np.zeros(max(places.size, places.starts[-2] + 1), numpy_type(type_of(tensor)))
    arrays[tensor][places.starts[:-1]] = stored
