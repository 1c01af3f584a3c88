"""Converts the tensor table of format 1.0, which is keyed by name or by uid, to that of 2.0."""

from collections.abc import Iterator
from typing import NamedTuple

from graphjson._diagnostics import JsonPath, abridged, closest, did_you_mean, listing, quote
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ir.scalars import SCALAR_TYPES
from graphjson._serde.legacy.draft import Draft, entry_label, free_uids, ports, string_at
from graphjson._serde.models import SIDES, Entry

#: The types of `pass_by_value.index` up to frontend 1.7.
_EARLIEST_SCALAR_TYPES = {0: "INT32", 1: "HALF", 2: "FLOAT", 3: "BFLOAT16"}
_LEFT_OVER = (("name", ""), ("ragged_offset_name", ""), ("uid_assigned", True), ("uid_assigned", False))
_MOST_LISTED = 4


class _Use(NamedTuple):
    node: int
    side: str
    port: str
    is_by_name: bool

    @property
    def path(self) -> JsonPath:
        return "nodes", self.node, self.side, self.port

    def __str__(self) -> str:
        return f"{self.port} of node {self.node}"


def upgrade_table(draft: Draft, *, is_unversioned: bool) -> None:
    """Makes the table an array in which each tensor has a uid, and lets the ports refer to those."""
    keyed: Entry = draft.value["tensors"]
    draft.value["tensors"] = list(keyed.values())
    draft.origins = {index: ("tensors", key) for index, key in enumerate(keyed)}
    entries = [entry for _, entry in draft.entries("tensors")]
    peers = draft.peers()
    for key, entry in keyed.items():
        if not isinstance(entry, dict):
            draft.give_up(structure.WRONG_VALUE.at(None, ("tensors", key), "a tensor must be an object"))
    if not draft.is_readable:
        return

    fresh = free_uids(draft)
    unassigned = [entry for entry in entries + peers if not _has_uid(entry)]
    for entry in unassigned:
        entry["uid"] = None
    for key, uses in sorted(_uses(draft, keyed).items()):
        _check_merging(draft, key, uses, has_uid=keyed[key]["uid"] is not None)
        if keyed[key]["uid"] is None:
            keyed[key]["uid"] = next(fresh)
        for use in uses:
            draft.value["nodes"][use.node][use.side][use.port] = keyed[key]["uid"]
    for entry in unassigned:
        entry["uid"] = entry["uid"] or next(fresh)
    _link_offsets(draft, [*unassigned, *(entry for entry in entries if entry["uid"] == 0)], fresh)
    for entry in entries + peers:
        _renumber_scalar(draft, entry, is_unversioned)
        for key, left_over in _LEFT_OVER:
            if entry.get(key) == left_over:
                del entry[key]


def _has_uid(entry: Entry) -> bool:
    return entry.get("uid") is not None and entry.get("uid_assigned", entry["uid"] != 0) is not False


def _uses(draft: Draft, keyed: Entry) -> dict[str, list[_Use]]:
    by_uid = {entry["uid"]: key for key, entry in keyed.items() if type(entry["uid"]) is int}
    uses: dict[str, list[_Use]] = {}
    for index, node in draft.entries("nodes"):
        for side in SIDES:
            for port, target in ports(node, side).items():
                if type(target) not in (int, str):
                    continue
                use = _Use(index, side, port, isinstance(target, str))
                if (key := by_uid.get(target, str(target))) in keyed:
                    uses.setdefault(key, []).append(use)
                elif draft.is_readable or len(draft.findings) < _MOST_LISTED:  # each guess reads the whole table
                    meant = closest(key, keyed) if use.is_by_name else None
                    message = f"{use} is {quote(key)}, which is not in the tensor table{did_you_mean(meant)}"
                    draft.give_up(structure.DANGLING_PORT.at(None, use.path, message))
    return uses


def _check_merging(draft: Draft, key: str, uses: list[_Use], *, has_uid: bool) -> None:
    if len(uses) == 1 or not any(use.is_by_name for use in uses):
        return
    name = f"the name {quote(key)}" if key else "the empty name"
    writers = [use for use in uses if use.side == "outputs"]
    readers = [use for use in uses if use.side == "inputs"]
    if not all(use.is_by_name for use in uses):
        clash, evidence = uses, f"{quote(key)} is both a name and a uid, on"
    elif len(writers) > 1:
        clash, evidence = writers, f"{name} is written by"
    elif writers and readers[0].node <= writers[0].node:
        clash, evidence = [readers[0], writers[0]], f"{name} is read before it is written, by"
    else:
        if len(readers) > 1:
            rule = legacy.SHARING_UNRECORDED if has_uid and key else legacy.MAY_HAVE_MERGED
            places = listing(abridged(readers, _MOST_LISTED))
            message = f"{name} feeds {places}; two tensors of that name may have merged into one"
            draft.findings.append(rule.at(None, ("tensors", key), message))
        return
    places = listing(abridged(clash, _MOST_LISTED))
    message = f"{evidence} {places}: several tensors merged into one entry, and only the last is left"
    draft.give_up(legacy.MERGED_TENSORS.at(None, clash[1].path, message))


def _link_offsets(draft: Draft, without_uid: list[Entry], fresh: Iterator[int]) -> None:
    """Links the offsets that are written as uid 0, by name. Those with no entry get one in a later step."""
    uid_by_name = {string_at(entry): entry["uid"] for entry in without_uid}
    users: dict[str, list[tuple[int, Entry]]] = {}
    for index, entry in draft.entries("tensors"):
        name = string_at(entry, "ragged_offset_name")
        if entry.get("ragged_offset_uid", 0 if name else None) == 0:
            if not name or name not in uid_by_name:
                uid_by_name[name] = next(fresh)
            entry["ragged_offset_uid"] = uid_by_name[name]
            users.setdefault(name, []).append((index, entry))
    for name, ((index, first), *others) in users.items():
        if others:
            tensors = f"{entry_label(first)} and {len(others)} more"
            message = f"the offsets of {tensors} have no uid; " + (
                f"all are named {quote(name)}, and are read as one" if name else "nor a name, so each gets its own"
            )
            draft.findings.append(legacy.SHARING_UNRECORDED.at(None, ("tensors", index, "ragged_offset_uid"), message))


def _renumber_scalar(draft: Draft, entry: Entry, is_unversioned: bool) -> None:
    """Frontend 1.8 put INT64 first among the types, and 1.23 put DOUBLE before BFLOAT16."""
    scalar = entry.get("pass_by_value")
    if not isinstance(scalar, dict) or type(index := scalar.get("index")) is not int:
        return
    earliest = _EARLIEST_SCALAR_TYPES.get(index)
    is_dated = is_unversioned or "cudnn_frontend_version" in draft.value
    if earliest and draft.written_before(10800) and (is_dated or earliest == entry.get("data_type")):
        scalar["index"] = SCALAR_TYPES.index(earliest)
    elif index == SCALAR_TYPES.index("DOUBLE") and isinstance(scalar.get("value"), str):
        scalar["index"] = SCALAR_TYPES.index("BFLOAT16")
