"""Finds where the NaN or infinity in an output comes from, and leaves out any that no output shows."""

from collections.abc import Callable, Collection

import numpy as np

from graphjson._arrays.ragged import packing
from graphjson._arrays.rounding import Array, Arrays, all_finite
from graphjson._debug.reduce.reading import defined_outputs, operands_read, with_indices
from graphjson._ir import Graph, Tensor
from graphjson._reference import evaluate

#: The kinds of value that are not finite, the gravest first. A mask makes -inf on purpose.
KINDS: dict[str, Callable[[Array], Array]] = {
    "NaN": np.isnan,
    "infinity": lambda array: np.isinf(array) & ~np.signbit(array),
    "-inf": lambda array: np.isinf(array) & np.signbit(array),
}


def places_of(kind: str, tensor: Tensor, array: Array, mask: Array, known: Arrays) -> Array | None:
    """Returns those of the marked elements that are of this kind, by their logical indices, or None if none is."""
    if all_finite(array):
        return None
    with np.errstate(invalid="ignore"):
        found = KINDS[kind](array)
    if tensor.ragged_offset:
        places, buffer, found = packing(tensor, known), found, np.zeros(tensor.dim, bool)
        buffer = np.pad(buffer, (0, max(0, places.size - buffer.size)))
        for own, sequence in zip(found, places.sequences(buffer), strict=True):
            own[:, : sequence.shape[1]] = sequence
    return found if (found := np.broadcast_to(found, tensor.dim) & mask).any() else None


def origins(graph: Graph, inputs: Arrays, outputs: Collection[Tensor], kind: str) -> dict[Tensor, set[Tensor]]:
    """Returns, for each output, the inputs and results in which the reference first has the values of a kind in it.

    Only values that reach the output count, so an infinity that a later node divides by is no origin.

    Raises:
        GraphError: The reference cannot run the graph.
    """
    known = with_indices(graph, inputs)
    known |= evaluate(graph, known, [tensor for node in graph.nodes for tensor in node.outputs.values()])
    defined = defined_outputs(graph, known)
    return {output: _followed(graph, known, output, defined[output], kind) for output in outputs}


def _followed(graph: Graph, known: Arrays, output: Tensor, mask: Array, kind: str) -> set[Tensor]:
    if (places := places_of(kind, output, known[output], mask, known)) is None:
        return set()
    blamed, passed_on = {output: places}, set()
    for node in reversed(graph.nodes):
        if results := blamed.keys() & set(node.outputs.values()):
            for tensor, read in operands_read(node, blamed, known):
                places = places_of(kind, tensor, known[tensor], read, known) if tensor in known else None
                if places is not None:
                    blamed[tensor] = places | blamed.get(tensor, False)
                    passed_on |= results
    return blamed.keys() - passed_on
