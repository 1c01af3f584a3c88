"""Finds errors in how tensors refer to each other. No document can hold a graph that has one."""

from collections.abc import Iterable, Iterator

from graphjson._diagnostics import Finding
from graphjson._diagnostics.rules import ragged, structure
from graphjson._ir.tensor import Tensor, label


def duplicate_uid(first: Tensor, second: Tensor) -> Finding:
    return structure.DUPLICATE_UID.at(second, ("uid",), f"two tensors have one uid: {label(first)} and {label(second)}")


def duplicate_uids(tensors: Iterable[Tensor]) -> Iterator[Finding]:
    holders: dict[int, Tensor] = {}
    for tensor in tensors:
        if tensor.uid is not None and holders.setdefault(tensor.uid, tensor) is not tensor:
            yield duplicate_uid(holders[tensor.uid], tensor)


def offset_cycles(tensors: Iterable[Tensor]) -> Iterator[Finding]:
    """Gives one finding for each cycle, at the tensor that closes it."""
    walk_of: dict[Tensor, Tensor] = {}
    for start in [tensor for tensor in tensors if tensor.ragged_offset and tensor.ragged_offset.ragged_offset]:
        tensor = start
        while (offsets := tensor.ragged_offset) is not None and tensor not in walk_of:
            walk_of[tensor] = start
            if walk_of.get(offsets) is start:
                target = "itself" if offsets is tensor else f"{label(offsets)}, whose own offsets lead back to it"
                yield ragged.OFFSETS_CYCLE.at(
                    tensor, ("ragged_offset_uid",), f"{label(tensor)} is ragged over {target}"
                )
            tensor = offsets
