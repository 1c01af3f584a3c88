"""Finds the graph and the inputs that the tensor dumps of a call belong to."""

import json
from collections import defaultdict
from itertools import chain
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from graphjson._analysis.canonical import Canonical
from graphjson._ir import DataType, Dims, Graph, type_of
from graphjson._ir.dtypes import BITS, INDEX_TYPES

G = TypeVar("G")


class LoggedTensor(NamedTuple):
    uid: int
    name: str
    values: tuple[int, ...]


class Slot(NamedTuple):
    """An integer input of a written graph, which a dump can fill."""

    key: str
    data_type: DataType
    dim: Dims


Inputs = tuple[tuple[Slot, tuple[int, ...]], ...]
#: The canonical position, the uid and the name of each such input in one text of a document. The uid is None where
#: the frontend assigned it only after writing the document.
SlotNames = tuple[tuple[int, int | None, str], ...]
#: Slots and ports, with the graphs that have them.
_Alike = tuple[dict[int, Slot], SlotNames, dict[G, None]]


def dumpable_inputs(form: Canonical, resolved: Graph, document: dict[str, Any]) -> tuple[dict[int, Slot], SlotNames]:
    inputs = set(resolved.inputs)
    tensors = {at: t for at, t in enumerate(form.tensors) if t in inputs and t.data_type in INDEX_TYPES}
    assigned = {tensor.uid for tensor in tensors.values()}
    if isinstance(table := document["tensors"], dict):
        assigned = {entry.get("uid") for entry in table.values() if entry.get("uid_assigned")}
        assigned |= {entry.get("ragged_offset_uid") or None for entry in table.values()}
    slots = {at: Slot(str(tensor.uid), type_of(tensor), tensor.dim) for at, tensor in tensors.items()}
    return slots, tuple((at, t.uid if t.uid in assigned else None, t.name) for at, t in tensors.items())


def dumped_values(data: str) -> tuple[int, ...]:
    """Returns the values of a dump, or nothing if it is cut short."""
    try:
        values, _ = json.JSONDecoder().raw_decode(data)
    except (ValueError, RecursionError):
        return ()
    return tuple(values) if isinstance(values, list) and all(type(value) is int for value in values) else ()


def fit(slots: dict[int, Slot], ports: SlotNames, dumps: list[LoggedTensor]) -> Inputs | None:
    """Returns the dumps as inputs, if each belongs to exactly one tensor and has its size and range."""
    inputs = {}
    for dump in dumps:
        positions = [at for at, uid, _ in ports if uid == dump.uid]
        positions = positions or [at for at, uid, name in ports if uid is None and name == dump.name]
        if len(positions) != 1:
            return None
        slot = slots[positions[0]]
        limit = 2 ** (BITS[slot.data_type] - 1)
        if len(dump.values) != prod(slot.dim) or not all(-limit <= value < limit for value in dump.values):
            return None
        inputs[slot] = dump.values
    return tuple(sorted(inputs.items())) if len(inputs) == len(dumps) else None


class DumpIndex(Generic[G]):
    """Finds graphs for the dumps of a call that does not name its graph, without trying each graph in turn."""

    def __init__(self) -> None:
        #: Graphs that have the same slots and ports fit the same dumps, so two of them stand for all.
        self._graphs: dict[tuple[tuple[tuple[int, Slot], ...], SlotNames], dict[G, None]] = {}
        self._by_tensor: defaultdict[tuple[object, int], list[_Alike[G]]] = defaultdict(list)

    def add(self, graph: G, slots: dict[int, Slot], ports: SlotNames) -> None:
        if (graphs := self._graphs.get(key := (tuple(slots.items()), ports))) is None:
            graphs = self._graphs[key] = {}
            for at, uid, name in ports:
                self._by_tensor[name if uid is None else uid, prod(slots[at].dim)].append((slots, ports, graphs))
        if len(graphs) < 2:
            graphs[graph] = None

    def fits(self, dumps: list[LoggedTensor]) -> dict[G, Inputs]:
        """Returns the graphs that the dumps fit. It stops as soon as there are several."""
        found: dict[G, Inputs] = {}
        rarest = min(map(self._candidates, dumps), key=lambda lists: sum(map(len, lists)))
        for slots, ports, graphs in chain(*rarest):
            if inputs := fit(slots, ports, dumps):
                found |= dict.fromkeys(graphs, inputs)
                if len(found) > 1:
                    break
        return found

    def _candidates(self, dump: LoggedTensor) -> list[list[_Alike[G]]]:
        return [self._by_tensor.get((key, len(dump.values)), []) for key in (dump.uid, dump.name)]
