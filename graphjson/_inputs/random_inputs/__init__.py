"""Seeded inputs that make sense, and that agree with those which are given."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from graphjson._arrays.binding import inputs_of
from graphjson._arrays.capacity import WORKING_BYTES, host_bytes, require_memory
from graphjson._arrays.errors import refuse
from graphjson._arrays.groups import override_limits
from graphjson._arrays.ragged import is_placed, packing, ragged_tensors
from graphjson._arrays.rounding import Arrays, numpy_type, unsupported_type, widen
from graphjson._arrays.sides import attentions, rows_in_use
from graphjson._diagnostics import abridged
from graphjson._diagnostics.rules import values
from graphjson._inputs.index_checks import check_values
from graphjson._inputs.random_inputs.consistency import make_consistent
from graphjson._inputs.random_inputs.numbers import distinct_shape, fill_numbers
from graphjson._inputs.random_inputs.sequences import fill_outer_offsets, fill_sequences
from graphjson._ir import Graph, Role, Tensor, Uses, connected, element_count, label, type_of
from graphjson._reference import with_derived

_MOST_LISTED = 256


def random_inputs(
    graph: Graph,
    given: Arrays,
    seed: int = 0,
    *,
    agreeing: bool = True,
    remark: Callable[[str], None] = lambda line: None,
) -> Arrays:
    """Returns every input: the given ones as they are, and random values for the others.

    With `agreeing`, a backward node's O, Stats and statistics are worked out from its other inputs, on the CPU.
    `remark` is told the random lengths and scalars, and any cap on the lengths.
    """
    inputs, arrays = inputs_of(graph), dict(given)
    missing = [tensor for tensor in inputs if tensor not in given]
    for tensor in missing + graph.outputs:
        lost = "its value was inf, -inf or NaN, and the document does not say which" if tensor.scalar else None
        _require_value(tensor, lost or unsupported_type(type_of(tensor)))
    refuse(check_values(graph, given))
    _require_memory(graph, missing, arrays)

    fill_outer_offsets(graph, arrays)
    _checked(graph, arrays)
    fill_sequences(graph, arrays, seed, remark)
    fill_numbers(graph, arrays, [t for t in missing if t not in arrays and not t.ragged_offset], seed)
    known = _checked(graph, arrays)
    _require_memory(graph, missing, known)
    ragged = [tensor for tensor in missing if tensor not in arrays]
    for tensor in ragged:
        _require_value(tensor, None if is_placed(tensor, known) else "its offsets are not known before the graph runs")
    fill_numbers(graph, known, ragged, seed)
    known = _checked(graph, known)
    for line in _describe(graph, missing, known):
        remark(line)
    if agreeing:
        make_consistent(graph, known, set(missing))
    return {tensor: known[tensor] for tensor in inputs}


def _describe(graph: Graph, generated: list[Tensor], known: Arrays) -> Iterator[str]:
    """Yields the random values that decide how much of the graph is exercised: lengths, groups and scalars."""
    lengths, uses = {}, Uses(graph.nodes)
    for _, *sides in attentions(graph):
        for side in sides:
            if side.source and uses.backward_slice([side.source])[1].keys() & set(generated):
                lengths[side.source] = side.lengths(known)
    attended = {tensor.ragged_offset for tensor in rows_in_use(graph, known)}
    for tensor in ragged_tensors(graph):
        if (offsets := tensor.ragged_offset) in generated and offsets and offsets not in attended:
            lengths.setdefault(offsets, packing(tensor, known).rows)
    for source, numbers in lengths.items():
        yield f"random lengths in {label(source)}: {', '.join(abridged(numbers or [], _MOST_LISTED))}"
    groups = {tensor for node in graph.nodes for _, tensor in connected(node, Role.GROUP_OFFSETS)}
    groups |= {node[port] for node in graph.nodes for port in override_limits(node)}
    for tensor in generated:
        if tensor not in lengths and (tensor in groups or element_count(tensor) == 1):
            shown = [f"{number:.6g}" for number in widen(known[tensor]).ravel()]
            yield f"random {label(tensor)}: {', '.join(abridged(shown, _MOST_LISTED))}"


def _require_value(tensor: Tensor, reason: str | None) -> None:
    if reason:
        refuse([values.MISSING_INPUT.at(tensor, (), f"no value can be made for {label(tensor)}: {reason}")])


def _checked(graph: Graph, arrays: Arrays) -> Arrays:
    """Returns the arrays with the values derived from them, or raises if the random values do not suit the graph."""
    help = "Some values are random, and none that suit this graph were found. Give the offsets, lengths and indices."
    refuse(replace(finding, help=help) for finding in check_values(graph, arrays))
    return with_derived(graph, arrays)


def _require_memory(graph: Graph, missing: list[Tensor], arrays: Arrays) -> None:
    sizes = {tensor: prod(distinct_shape(tensor, arrays)) for tensor in missing if is_placed(tensor, arrays)}
    held = sum(count * numpy_type(type_of(tensor)).itemsize for tensor, count in sizes.items())
    held += sum(host_bytes(tensor, arrays) for tensor in graph.outputs)
    require_memory(held + WORKING_BYTES * max(sizes.values(), default=0), missing + graph.outputs, arrays)
