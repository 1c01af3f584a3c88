"""Seeded inputs that make sense, and that agree with those which are given."""

from dataclasses import replace
from math import prod

from graphjson._diagnostics.rules import values
from graphjson._interpreter import with_derived
from graphjson._ir import Graph, Tensor, label, type_of
from graphjson._runtime.binding import inputs_of
from graphjson._runtime.capacity import WORKING_BYTES, host_bytes, require_memory
from graphjson._runtime.errors import refuse
from graphjson._runtime.ragged import is_placed
from graphjson._runtime.rounding import Arrays, numpy_type, unsupported_type
from graphjson._values.index_checks import check_values
from graphjson._values.random_inputs.consistency import make_consistent
from graphjson._values.random_inputs.numbers import distinct_shape, fill_numbers
from graphjson._values.random_inputs.sequences import fill_outer_offsets, fill_sequences


def random_inputs(graph: Graph, given: Arrays, seed: int = 0, *, agreeing: bool = True) -> Arrays:
    """Returns every input: the given ones as they are, and random values for the others.

    With `agreeing`, a backward node's O, Stats and statistics are worked out from its other inputs, on the CPU.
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
    fill_sequences(graph, arrays, seed)
    fill_numbers(graph, arrays, [t for t in missing if t not in arrays and not t.ragged_offset], seed)
    known = _checked(graph, arrays)
    _require_memory(graph, missing, known)
    ragged = [tensor for tensor in missing if tensor not in arrays]
    for tensor in ragged:
        _require_value(tensor, None if is_placed(tensor, known) else "its offsets are not known before the graph runs")
    fill_numbers(graph, known, ragged, seed)
    known = _checked(graph, known)
    if agreeing:
        make_consistent(graph, known, set(missing))
    return {tensor: known[tensor] for tensor in inputs}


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
