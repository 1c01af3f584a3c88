"""Upgrades legacy input to format 2.0: documents in format 1.0 or with no version, and plan blobs."""

import marshal

from graphjson._diagnostics.rules import structure
from graphjson._serde.legacy.blobs import drop_plan
from graphjson._serde.legacy.draft import Draft
from graphjson._serde.legacy.nodes import upgrade_nodes
from graphjson._serde.legacy.offsets import add_offsets, warn_of_untraced_offsets
from graphjson._serde.legacy.table import upgrade_table
from graphjson._serde.models import VERSION, Entry


def upgrade(value: Entry, offset_type: str | None, *, is_legacy: bool, is_blob: bool) -> Draft:
    """Upgrades a copy of the value."""
    draft = Draft(marshal.loads(marshal.dumps(value, 2)))  # a deep copy, many times faster than copy.deepcopy
    if is_legacy:
        _upgrade_format(draft)
    if draft.is_readable and (is_legacy or offset_type):
        add_offsets(draft, offset_type)
        if is_legacy and draft.written_before(12000):
            warn_of_untraced_offsets(draft)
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
