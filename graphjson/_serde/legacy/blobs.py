"""Reads the graph in a plan blob. The compiled plan beside it is dropped unread, and nothing in it is ever loaded."""

from typing import Any

from graphjson._diagnostics import listing
from graphjson._diagnostics.rules import legacy
from graphjson._serde.json_text import UnreadableText
from graphjson._serde.legacy import ubjson
from graphjson._serde.legacy.draft import Draft, linked, ports
from graphjson._serde.models import PLAN_KEYS, Entry

_MOST_LISTED = 8


def decode(data: bytes) -> Entry:
    """Returns the blob's JSON value, or raises UnreadableText."""
    if not data.startswith(b"{"):
        message = "this is a CUDNN_FE_PYPLAN container, which holds native code and no graph; it is not opened"
        raise UnreadableText(legacy.UNREADABLE_PLAN, message)
    try:
        value: Entry = ubjson.decode(data)
    except ValueError as error:
        message = f"the plan blob is damaged: {error}"
        raise UnreadableText(legacy.UNREADABLE_PLAN, message, "Save it again, in binary mode.") from None
    if not value.get("nodes"):
        raise UnreadableText(legacy.UNREADABLE_PLAN, "the plan blob was saved without its graph: it has no nodes")
    return value


def drop_plan(draft: Draft) -> None:
    """Removes the plan's keys, after learning from them what the graph's own keys do not say."""
    plan = {key: draft.value.pop(key) for key in list(draft.value) if key in PLAN_KEYS or key.endswith("_by_values")}
    table, nodes = draft.table(), [node for _, node in draft.entries("nodes")]

    # On backends before 9.22 a slice is an alias of its input, which the build makes a real tensor.
    aliases = _uids([target for _, target in _pairs(plan.get("variant_pack_replacements"))])
    read = {uid for node in nodes for port, uid in linked(node).items() if port in ports(node, "inputs")}
    for node in nodes:
        if node.get("tag") == "SLICE" and (uid := linked(node).get("Y")) in read and uid in aliases and uid in table:
            table[uid]["is_virtual"] = True

    known = table.keys() | aliases | _uids([peer.get("uid") for peer in draft.peers()])
    for key in plan:
        if key == "workspace_modifications" or key.endswith("_by_values"):
            known |= _uids(plan[key])
    if unknown := sorted(_uids(plan.get("variant_pack_uids")) - known):
        cause = "a score callback" + " or ragged offsets" * draft.written_before(12000)
        message = f"the plan binds uid {listing(unknown[:_MOST_LISTED])}, which the graph lacks: it had {cause}"
        draft.findings.append(legacy.BINDS_MORE.at(None, ("variant_pack_uids",), message))


def _pairs(array: object) -> list[list[Any]]:
    return [pair for pair in array if isinstance(pair, list) and len(pair) == 2] if isinstance(array, list) else []


def _uids(members: object) -> set[int]:
    """Returns the uids in an array, or the keys of a map, which is written as an object or as an array of pairs."""
    if isinstance(members, dict):
        return {int(key) for key in members if key.removeprefix("-").isdecimal() and len(key) <= 20}
    keys = [*members, *(key for key, _ in _pairs(members))] if isinstance(members, list) else []
    return {key for key in keys if type(key) is int}
