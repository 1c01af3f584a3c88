"""Upgrades legacy input to format 2.0: documents in format 1.0 or with no version, and plan blobs."""

import marshal

from graphjson._diagnostics import JsonPath, listing, quote
from graphjson._diagnostics.rules import legacy, structure
from graphjson._ir.dtypes import INT32_MAX
from graphjson._ops import KINDS
from graphjson._serde.legacy.blobs import drop_plan
from graphjson._serde.legacy.draft import Draft, entry_label, free_uids, linked, rank_four, string_at
from graphjson._serde.legacy.nodes import upgrade_nodes
from graphjson._serde.legacy.table import upgrade_table
from graphjson._serde.models import VERSION, Entry

_IN_DEVICE_MEMORY = {"is_virtual": False, "is_pass_by_value": False, "pass_by_value": None, "reordering_type": "NONE"}
_MOST_LISTED = 4


def upgrade(value: Entry, offset_type: str | None, *, is_legacy: bool, is_blob: bool) -> Draft:
    """Upgrades a copy of the value."""
    draft = Draft(marshal.loads(marshal.dumps(value, 2)))  # a deep copy, many times faster than copy.deepcopy
    if is_legacy:
        _upgrade_format(draft)
    if draft.is_readable and (is_legacy or offset_type):
        _add_offsets(draft, offset_type)
        if is_legacy and draft.written_before(12000):
            _warn_of_untraced_offsets(draft)
    if draft.is_readable and is_blob:
        drop_plan(draft)
    return draft


def _upgrade_format(draft: Draft) -> None:
    value = draft.value
    is_unversioned = "json_version" not in value
    value["json_version"] = VERSION
    value.setdefault("gid", value.pop("graph_uid", 1))
    empty: Entry = {"nodes": [], "tensors": {}}
    value.update({key: empty[key] for key in empty if key in value and value[key] is None})
    if isinstance(context := value.get("context"), dict) and context.get("name") == "":
        del context["name"]
    if isinstance(value.get("tensors"), dict):
        upgrade_table(draft, is_unversioned=is_unversioned)
    elif "tensors" in value:
        draft.give_up(structure.WRONG_VALUE.at(None, ("tensors",), "in format 1.0, tensors must be an object"))
    if draft.is_readable:
        upgrade_nodes(draft)


def _add_offsets(draft: Draft, offset_type: str | None) -> None:
    """Adds entries for the ragged offsets that have none. With no type, that is an error, but checks go on."""
    table, fresh = draft.table(), free_uids(draft)
    users: dict[int, list[tuple[int, Entry]]] = {}
    nested = {}
    for index, entry in draft.entries("tensors"):
        # PyTorch's nested tensors have this batch stride, which is the only trace of their offsets.
        if "ragged_offset_uid" not in entry and rank_four(entry, "stride")[:1] == [INT32_MAX]:
            entry["ragged_offset_uid"] = next(fresh)
            entry["ragged_offset_name"] = f"{string_at(entry) or entry.get('uid')}_offsets"
            nested[index] = entry
        if type(uid := entry.get("ragged_offset_uid")) is int and uid not in table:
            users.setdefault(uid, []).append((index, entry))
    for uid, group in users.items():
        index, first = group[0]
        draft.origins[len(draft.value["tensors"])] = draft.origins.get(index, ("tensors", index))
        batch = next((dim[0] for _, entry in group if (dim := rank_four(entry, "dim"))), None)
        name, dim = string_at(first, "ragged_offset_name"), [] if batch is None else [batch + 1, 1, 1, 1]
        offsets = {"uid": uid, "data_type": (offset_type or "int64").upper(), "dim": dim, "stride": [1, 1, 1, 1]}
        draft.value["tensors"].append(offsets | _IN_DEVICE_MEMORY | ({"name": name} if name else {}))
    if not users or offset_type:
        return
    if nested:
        path: JsonPath = ("tensors", min(nested), "stride", 0)
        names = listing([entry_label(entry) for entry in nested.values()][:_MOST_LISTED])
        cause = f"the batch stride {INT32_MAX} marks {names} as nested (ragged), but the offsets were not written"
    else:
        firsts = dict(group[0] for group in users.values())
        path = ("tensors", min(firsts), "ragged_offset_uid")
        cause = f"the ragged offsets {listing([_offsets_of(e) for e in firsts.values()][:_MOST_LISTED])} have no entry"
    message = f"{cause}, so their type is unknown; --offset-type gives it"
    draft.findings.append(legacy.OFFSET_TYPE_UNKNOWN.at(None, path, message))


def _offsets_of(entry: Entry) -> str:
    name = string_at(entry, "ragged_offset_name")
    return quote(name) if name else f"of {entry_label(entry)}"


def _warn_of_untraced_offsets(draft: Draft) -> None:
    """Warns of attention that looks packed, with a padding mask and tokens outermost, but has no offsets."""
    table = draft.table()
    for index, node in draft.entries("nodes"):
        kind = KINDS.get(string_at(node, "tag"))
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
