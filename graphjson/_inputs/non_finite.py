"""Finds NaN and infinity: where the inputs hold them, and which node is the first to make them."""

from collections.abc import Iterator

import numpy as np

from graphjson._arrays.ragged import is_placed, leading_rows, packing, places_in_pool, token_stride
from graphjson._arrays.rounding import Array, Arrays, all_finite
from graphjson._arrays.sides import attentions, rows_in_use
from graphjson._diagnostics import Finding, counted, listing
from graphjson._diagnostics.rules import values
from graphjson._inputs.undefined import defined
from graphjson._ir import Graph, Node, Role, Tensor, Uses, connected, label, operand, title
from graphjson._ops.attention import page_tables, token_axis
from graphjson._ops.attention.ports import BIAS, CAPTURES, SINK
from graphjson._reference import execute, refusals, with_derived
from graphjson._reference.tiles import is_logarithm

_NAN, _INFINITY = "NaN", "infinity"


def check_finite(graph: Graph, known: Arrays) -> Iterator[Finding]:
    """Reports the inputs that hold NaN or infinity, in the elements that are used and in those that are not."""
    uses = Uses(graph.nodes)
    for tensor in graph.inputs:
        if tensor not in known or tensor.is_pass_by_value or all_finite(known[tensor]):
            continue
        used = _used(graph, uses, tensor, known)
        for rule, mask in ((values.NOT_FINITE, used), (values.PADDING_NOT_FINITE, ~used)):
            if found := _special(uses, tensor, known[tensor], mask):
                amounts = listing([f"{kind} in {_elements(places)}" for kind, places in found.items()])
                where = _place(uses, tensor, np.logical_or.reduce([*found.values()]), known, is_used=mask is used)
                yield rule.at(tensor, (), f"{label(tensor)} holds {amounts}{where}")


def _elements(places: Array) -> str:
    return counted(int(np.count_nonzero(places)), "element")


def _special(uses: Uses, tensor: Tensor, array: Array, mask: Array) -> dict[str, Array]:
    """Marks the NaNs and the infinities. Among scores, -inf is only a mask."""
    ports = [port for node in uses.nodes_on(tensor) for port, held in connected(node) if held is tensor]
    is_score = bool(ports) and all(port in (BIAS, SINK, *CAPTURES) or is_logarithm(port) for port in ports)
    with np.errstate(invalid="ignore"):
        infinite = np.isinf(array) & ~np.signbit(array) if is_score else np.isinf(array)
        found = {_NAN: np.isnan(array) & mask, _INFINITY: infinite & mask}
    return {kind: places for kind, places in found.items() if places.any()}


def _used(graph: Graph, uses: Uses, tensor: Tensor, known: Arrays) -> Array:
    """Marks the elements that a node reads. Where the lengths or offsets are not known, that is all of them."""
    is_attended = all(node.op.is_attention for node in uses.readers(tensor))
    rows = rows_in_use(graph, known).get(tensor) if is_attended else None
    if tensor.ragged_offset:
        return packing(tensor, known).mask(known[tensor].size, rows) if is_placed(tensor, known) else np.array(True)
    if rows:
        return leading_rows(tensor, rows)
    return _used_pages(graph, tensor, known) if is_attended else np.array(True)


def _used_pages(graph: Graph, pool: Tensor, known: Arrays) -> Array:
    masks = []
    for node, _, keys in attentions(graph):
        for table in (table for port, table in connected(node, Role.PAGE_TABLE) if node[port.like or port] is pool):
            if table not in known or not is_placed(table, known) or (lengths := keys.lengths(known)) is None:
                return np.array(True)
            masks.append(places_in_pool(pool, table, map(range, lengths), known))
    return np.asarray(np.logical_or.reduce(masks) if masks else True)


def _place(uses: Uses, tensor: Tensor, places: Array, known: Arrays, *, is_used: bool = True) -> str:
    """Says where the first marked element is."""
    first = [int(n) for n in np.unravel_index(places.argmax(), places.shape)]
    if tensor.ragged_offset and not is_placed(tensor, known):
        return f", first at element {first[0]} of its buffer"
    if tensor.ragged_offset and not is_used:
        side = "after the last token" if first[0] >= packing(tensor, known).starts[-2] else "between sequences"
        return f" of padding, first {side}, at token {first[0] // token_stride(tensor)} of its buffer"
    if tensor.ragged_offset:
        places = np.pad(places, (0, max(0, packing(tensor, known).size - places.size)))
        number, sequence = next((n, s) for n, s in enumerate(packing(tensor, known).sequences(places)) if s.any())
        first = [number, *map(int, np.unravel_index(sequence.argmax(), sequence.shape))]
    ports = [(node, port) for node in uses.nodes_on(tensor) for port, held in connected(node) if held is tensor]
    has_tokens = tensor.ragged_offset or any(node.op.is_attention and token_axis(port) for node, port in ports)
    outer = "page" if any(port in page_tables(node) for node, port in ports) else "sequence"
    where = "in {} {}, head {}, token {}, column {}".format(outer, *first) if has_tokens else f"at {first}"
    return f"{'' if is_used else ' of padding'}, first {where}"


class Tracer:
    """Watches the reference run, and notes the first nodes whose results are not finite."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, Uses(graph.nodes)
        self._notes: dict[tuple[str, bool], str] = {}

    def kinds(self, tensor: Tensor, known: Arrays) -> dict[str, Array]:
        """Marks the NaNs and the infinities among the elements of a tensor that are in use."""
        if tensor not in known or all_finite(known[tensor]):
            return {}
        return _special(self._uses, tensor, known[tensor], _used(self._graph, self._uses, tensor, known))

    def __call__(self, node: Node, known: Arrays) -> None:
        for port, tensor in node.outputs.items():
            for kind, places in self.kinds(tensor, known).items():
                held = {name: self.kinds(source, known) for name, source in node.inputs.items()}
                source = next((name for name, kinds in held.items() if kind in kinds), None)
                infinite = next((name for name, kinds in held.items() if _INFINITY in kinds), None)
                cause = f"the infinity in {operand(node, infinite)}" if infinite else "finite operands"
                verb = f"pass on {kind}, from {operand(node, source)}" if source else f"make {kind}, from {cause}"
                where = (
                    f"{operand(node, port)} holds it in {_elements(places)}{_place(self._uses, tensor, places, known)}"
                )
                self._notes.setdefault((kind, not source), f"{title(node)} is the first node to {verb}: {where}")

    def notes(self) -> list[str]:
        """Leaves out that a node passes on what an earlier one has made."""
        return [note for (kind, is_new), note in self._notes.items() if is_new or self._is_first(kind)]

    def _is_first(self, kind: str) -> bool:
        return not next(is_new for other, is_new in self._notes if other == kind)


def trace(graph: Graph, inputs: Arrays, outputs: Arrays, watched: Tracer | None = None) -> list[str]:
    """Says which nodes the outputs' NaNs and infinities come from. Unless it was `watched`, the reference runs."""
    if all(map(all_finite, outputs.values())):
        return []
    tracer, known = watched or Tracer(graph), with_derived(graph, inputs) | _defined_values(graph, inputs, outputs)
    if not any(is_placed(tensor, known) and tracer.kinds(tensor, known) for tensor in outputs):
        return []
    if len(graph.nodes) == 1 and not watched:
        tracer(graph.nodes[0], known)
    elif not watched and not refusals(graph):
        execute(graph, inputs, watch=tracer)
        return tracer.notes() or ["the reference makes no NaN or infinity from these inputs, so the GPU's kernels did"]
    return tracer.notes()


def nonfinite_places(graph: Graph, inputs: Arrays, outputs: Arrays) -> dict[str, tuple[Tensor, Array]]:
    """Returns the first output with NaN or infinity, and the first with -inf, each with a mask of the elements."""
    suspects = {tensor: array for tensor, array in outputs.items() if not all_finite(array)}
    found: dict[str, tuple[Tensor, Array]] = {}
    for tensor, array in _defined_values(graph, inputs, suspects).items() if suspects else ():
        with np.errstate(invalid="ignore"):
            special, is_lowest = ~np.isfinite(array), np.isinf(array) & np.signbit(array)
        for kind, places in (("NaN or infinity", special & ~is_lowest), ("-inf", is_lowest)):
            if places.any():
                found.setdefault(kind, (tensor, places))
    return found


def _defined_values(graph: Graph, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Returns the outputs with zeros in the elements that mean nothing."""
    shown = dict(outputs)
    for tensor, mask in defined(graph, inputs).items():
        if (array := outputs.get(tensor)) is not None:
            array, mask = (array[: len(mask)], mask[: len(array)]) if tensor.ragged_offset else (array, mask)
            shown[tensor] = np.where(mask, array, np.zeros((), array.dtype))
    return shown
