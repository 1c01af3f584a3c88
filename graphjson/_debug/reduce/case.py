"""A graph with its inputs, and a draft of one in which ragged tensors are lists of sequences and easy to change.

A backward node's O, Stats and statistics are kept in step with the inputs that a forward pass makes them from.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import gcd

import numpy as np

from graphjson._arrays.binding import inputs_of, require_all
from graphjson._arrays.errors import refuse
from graphjson._arrays.ragged import Packing, packing, ragged_tensors, strided, token_stride
from graphjson._arrays.rounding import Array, Arrays, numpy_type, store, widen
from graphjson._arrays.sides import attentions
from graphjson._arrays.storage import as_held
from graphjson._diagnostics import GraphError, Rule
from graphjson._inputs.index_checks import check_values
from graphjson._inputs.random_inputs.consistency import make_consistent
from graphjson._ir import Graph, Node, Rewriter, Tensor, Uses, type_of
from graphjson._ir.node import set_attributes
from graphjson._ir.strides import as_column, span
from graphjson._verify import check_graph

#: No kernel reads further past the last sequence than one tile.
_LONGEST_TAIL = 128
#: Wide enough for FP8. A forward pass that was given other inputs is off by far more.
_SLACK = 0.1


@dataclass(frozen=True)
class Case:
    """A valid, resolved graph, and either all of its inputs or none."""

    graph: Graph
    inputs: Arrays
    #: For the axes that were cut, by uid and position, the index that each element had at the start.
    origins: Mapping[tuple[int | None, int], Array] = field(default_factory=dict)
    #: The rules that the graph and its values draw warnings from.
    warnings: frozenset[Rule] = frozenset()

    def changed(self, graph: Graph, values: Mapping[Tensor, Array]) -> "Case":
        """Returns the case of an edited copy of the graph. Raises GraphError unless it and the values are valid."""
        graph._declared = []
        checked = check_graph(graph)
        resolved, by_uid = checked.require(), {tensor.uid: array for tensor, array in values.items()}
        inputs, findings = {}, list(checked.findings)
        if self.inputs:
            inputs = {t: as_held(t, _in_rank(t, by_uid[t.uid])) for t in inputs_of(resolved) if t.uid in by_uid}
            require_all(resolved, inputs)
            refuse(findings := findings + check_values(resolved, inputs))
        warnings = frozenset(finding.rule for finding in findings if finding.rule.severity == "warning")
        return replace(self, graph=resolved, inputs=inputs, warnings=warnings)


def _in_rank(tensor: Tensor, array: Array) -> Array:
    """Offsets and lengths of dim [n] resolve to [n,1,1,1] once the last node that relied on their rank has gone."""
    return array.reshape(tensor.dim) if as_column(array.shape) == tensor.dim and not tensor.ragged_offset else array


class CaseDraft:
    """A copy of a case to edit. Its offsets must be inputs; `finish` works their values out again."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.graph, self.copies = case.graph.clone()
        self.nodes = dict(zip(case.graph.nodes, self.graph.nodes, strict=True))
        self.rewriter = Rewriter(self.graph)
        uses = Uses(case.graph.nodes)
        #: The dense inputs that nodes read.
        self.values = {self.copies[t]: a for t, a in case.inputs.items() if not t.ragged_offset and uses.readers(t)}
        #: The rows that each sequence has space for, in every ragged tensor that is on a port.
        self.rows: dict[Tensor, list[int]] = {}
        #: The [heads, rows, width] sequences of each ragged input, and then the rows that follow the last one.
        self.sequences: dict[Tensor, list[Array]] = {}
        for tensor in ragged_tensors(case.graph) if case.inputs else ():
            if uses.nodes_on(tensor):
                places = packing(tensor, case.inputs)
                self.rows[self.copies[tensor]] = places.rows
                if tensor in case.inputs:
                    self.sequences[self.copies[tensor]] = _unpacked(places, case.inputs[tensor])
        self._old_rows = dict(self.rows)

    def assign(self, tensor: Tensor, numbers: Array | Sequence[int]) -> Tensor:
        """Gives an index input its values. Returns it, or a new tensor if another use has given it other values."""
        array = store(np.asarray(numbers), type_of(tensor))
        if tensor in self.values and not np.array_equal(self.values[tensor].ravel(), array.ravel()):
            tensor = copy(tensor)
            tensor.uid = 1 + max(other.uid or 0 for other in (*self.graph.tensors, *self.values))
            tensor.name = tensor.name and f"{tensor.name}_{tensor.uid}"
        self.values[tensor] = array.reshape(tensor.dim) if array.ndim == 1 else array
        return tensor

    def assign_ports(self, values: Sequence[tuple[Node, str, Array]]) -> None:
        """Gives new values to the index inputs on some ports. One input may serve several, whose values now part."""
        for node, port, _ in values:
            self.values.pop(node[port], None)
        for node, port, numbers in values:
            self.rewriter.set_port(node, port, self.assign(node[port], numbers))

    def finish(self) -> Case:
        """Packs the ragged tensors. Raises GraphError if the result is not valid."""
        self._limit_totals()
        buffers: Arrays = {}
        separated: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        for tensor, rows in self.rows.items():
            assert tensor.ragged_offset is not None
            sequences = self.sequences.get(tensor)
            tail = sequences[-1].shape[1] if sequences else 0
            if tensor.dim[1] > 1 and tensor.stride[1] > tensor.stride[2]:  # each head holds the whole batch
                space = max(tensor.dim[2], sum(rows) + tail) * token_stride(tensor)
                tensor.stride = (tensor.dim[1] * space, space, *tensor.stride[2:])
            tensor.ragged_offset_multiplier = gcd(tensor.ragged_offset_multiplier, token_stride(tensor))
            unit = token_stride(tensor) // tensor.ragged_offset_multiplier
            offsets = tuple(accumulate((count * unit for count in rows), initial=0))
            if (key := (tensor.ragged_offset, offsets)) not in separated:
                separated[key] = self.assign(tensor.ragged_offset, offsets)
            tensor.ragged_offset = separated[key]
            if sequences:
                buffers[tensor] = _packed(Packing(tensor, list(offsets)), sequences)
        for offsets_tensor in dict.fromkeys(separated.values()):
            while outer := offsets_tensor.ragged_offset:  # nested offsets keep gaps between their entries
                entries = self.values[offsets_tensor].ravel()
                buffers[offsets_tensor] = np.repeat(entries, 2 * offsets_tensor.ragged_offset_multiplier)
                offsets_tensor.ragged_offset = self.assign(outer, 2 * np.arange(len(entries) + 1))
                offsets_tensor = offsets_tensor.ragged_offset
        return self.case.changed(self.graph, self.values | buffers)

    def _limit_totals(self) -> None:
        """Lowers attention's declared totals of tokens to what is left."""
        for node, *sides in attentions(self.graph):
            for side, name in zip(sides, ("max_total_seq_len_q", "max_total_seq_len_kv"), strict=True):
                held = [t for t, tokens in side.holders.items() if t in self.rows and tokens == 1]
                is_changed = any(self.rows[t] != self._old_rows[t] for t in held)
                if side.total is not None and (is_changed or not held):
                    left = max((sum(self.rows[t]) for t in held), default=side.batch * side.longest)
                    set_attributes(node, **{name: max(1, min(side.total, left))})


def _unpacked(places: Packing, buffer: Array) -> list[Array]:
    tensor = places.tensor
    if buffer.size < places.size:  # the last token needs no padding after it
        buffer = np.concatenate([buffer, np.zeros(places.size - buffer.size, buffer.dtype)])
    _, heads, _, width = tensor.dim
    spare = buffer.size - places.starts[-1] - span((heads, 1, width), tensor.stride[1:])
    tail = min(_LONGEST_TAIL, max(0, spare // token_stride(tensor) + 1))
    return [*places.sequences(buffer), strided(buffer, (heads, tail, width), tensor.stride[1:], places.starts[-1])]


def _packed(places: Packing, sequences: list[Array]) -> Array:
    tensor, (*body, tail) = places.tensor, sequences
    end = places.starts[-1] + span(tail.shape, tensor.stride[1:]) if tail.size else 0
    buffer = np.zeros(max(places.size, end), numpy_type(type_of(tensor)))
    for start, sequence in zip(places.starts, (*body, tail), strict=True):
        strided(buffer, sequence.shape, tensor.stride[1:], start)[...] = sequence
    return buffer


def has_slopes(graph: Graph) -> bool:
    """Returns whether a node uses ALiBi, under which even a cut of the heads changes the forward pass."""
    return any(node.op.is_attention and node.op.depends_on_position() for node in graph.nodes)


def recomputed(case: Case) -> Case:
    """Returns the case with the reference's forward results among its inputs, if the reference can compute them."""
    inputs = dict(case.inputs)
    try:
        make_consistent(case.graph, inputs, set(inputs))
    except GraphError:
        return case
    return replace(case, inputs=inputs)


def agrees_with_forward(case: Case) -> bool:
    """Returns whether recomputing would lose nothing. If not, the bug may lie in those very inputs."""
    for tensor, fresh in recomputed(case).inputs.items():
        if fresh is not case.inputs[tensor]:
            size = min(fresh.size, case.inputs[tensor].size)
            wanted, given = (widen(array.ravel()[:size]) for array in (fresh, case.inputs[tensor]))
            written = (wanted != 0) & (wanted != -np.inf)  # these are the reference's padding; a kernel's is anything
            if not np.allclose(given[written], wanted[written], _SLACK, _SLACK, equal_nan=True):
                return False
    return True
