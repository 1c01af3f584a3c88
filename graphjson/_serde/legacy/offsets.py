"""Entries for the ragged offsets that a document left out."""

from graphjson._diagnostics import JsonPath, listing, quote
from graphjson._diagnostics.rules import legacy
from graphjson._ir.dtypes import INT32_MAX
from graphjson._ops import KINDS
from graphjson._serde.legacy.draft import Draft, free_uids, linked, name_of, rank_four, shown
from graphjson._serde.models import Entry

_MOST_LISTED = 4


def add_offsets(draft: Draft, offset_type: str | None) -> None:
    """With no type, the entries stand in for the real ones so that the rest can be checked, and there is an error."""
    table, fresh = draft.table(), free_uids(draft)
    users: dict[int, list[tuple[int, Entry]]] = {}
    nested = {}
    for index, entry in draft.entries("tensors"):
        # PyTorch's nested tensors have this batch stride, which is the only trace of their offsets.
        if "ragged_offset_uid" not in entry and rank_four(entry, "stride")[:1] == [INT32_MAX]:
            entry["ragged_offset_uid"] = next(fresh)
            entry["ragged_offset_name"] = f"{name_of(entry) or entry.get('uid')}_offsets"
            nested[index] = entry
        if type(uid := entry.get("ragged_offset_uid")) is int and uid not in table:
            users.setdefault(uid, []).append((index, entry))
    for uid, group in users.items():
        index, first = group[0]
        draft.origins[len(draft.value["tensors"])] = draft.origins.get(index, ("tensors", index))
        batch = next((dim[0] for _, entry in group if (dim := rank_four(entry, "dim"))), None)
        draft.value["tensors"].append(_offsets_entry(uid, name_of(first, "ragged_offset_name"), batch, offset_type))
    if not users or offset_type:
        return
    if nested:
        path: JsonPath = ("tensors", min(nested), "stride", 0)
        names = listing([shown(entry) for entry in nested.values()][:_MOST_LISTED])
        cause = f"the batch stride {INT32_MAX} marks {names} as nested (ragged), but the offsets were not written"
    else:
        firsts = dict(group[0] for group in users.values())
        path = ("tensors", min(firsts), "ragged_offset_uid")
        cause = f"the ragged offsets {listing([_offsets_of(e) for e in firsts.values()][:_MOST_LISTED])} have no entry"
    message = f"{cause}, so their type is unknown; --offset-type gives it"
    draft.findings.append(legacy.OFFSET_TYPE_UNKNOWN.at(None, path, message))


def _offsets_of(entry: Entry) -> str:
    name = name_of(entry, "ragged_offset_name")
    return quote(name) if name else f"of {shown(entry)}"


def _offsets_entry(uid: int, name: str, batch: int | None, offset_type: str | None) -> Entry:
    return {
        "uid": uid,
        **({"name": name} if name else {}),
        "data_type": (offset_type or "int64").upper(),
        "dim": [] if batch is None else [batch + 1, 1, 1, 1],
        "stride": [1, 1, 1, 1],
        "is_virtual": False,
        "is_pass_by_value": False,
        "pass_by_value": None,
        "reordering_type": "NONE",
    }


def warn_of_untraced_offsets(draft: Draft) -> None:
    """For a writer that recorded no offsets at all: packed sequences need a padding mask, and tokens outermost."""
    table = draft.table()
    for index, node in draft.entries("nodes"):
        kind = KINDS.get(name_of(node, "tag"))
        if kind is None or node.get("padding_mask") is not True or "Page_table_K" in linked(node):
            continue
        ragged = {port for port in (*kind.inputs, *kind.outputs) if port.ragged}
        entries = {port: table.get(uid, {}) for port, uid in linked(node).items() if port in ragged}
        strides = {port: rank_four(e, "stride") for port, e in entries.items() if "ragged_offset_uid" not in e}
        if suspects := [port for port, stride in strides.items() if stride and stride[2] > stride[1]]:
            message = f"reading {listing(suspects)} as dense, but this frontend did not record ragged offsets"
            if node.get("max_total_seq_len_q") or node.get("max_total_seq_len_kv"):
                message += ", and max_total_seq_len shows that the node had some"
            draft.findings.append(legacy.MAY_BE_RAGGED.at(None, ("nodes", index, "padding_mask"), message))
