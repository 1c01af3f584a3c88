"""From a JSON value in any format that graphjson reads to one in format 2.0."""

import marshal
from typing import Any

from graphjson._diagnostics.rules import structure
from graphjson._serde.legacy.draft import Draft
from graphjson._serde.legacy.nodes import upgrade_nodes
from graphjson._serde.legacy.offsets import add_offsets, warn_of_untraced_offsets
from graphjson._serde.legacy.table import upgrade_table
from graphjson._serde.models import VERSION, Entry


def upgrade(value: Entry, offset_type: str | None, *, is_older: bool) -> Draft:
    """`value` stays as it is."""
    draft = Draft(marshal.loads(marshal.dumps(value, 2)))  # a deep copy, many times faster than copy.deepcopy
    if is_older:
        _upgrade_format(draft)
    if draft.is_readable and (is_older or offset_type):
        add_offsets(draft, offset_type)
        if is_older and draft.written_before(12000):
            warn_of_untraced_offsets(draft)
    return draft


def _upgrade_format(draft: Draft) -> None:
    value = draft.value
    is_unversioned = "json_version" not in value
    value["json_version"] = VERSION
    value.setdefault("gid", value.pop("graph_uid", 1))
    empty: dict[str, Any] = {"nodes": [], "tensors": {}}
    value.update({key: empty[key] for key in empty if key in value and value[key] is None})
    if isinstance(context := value.get("context"), dict) and context.get("name") == "":
        del context["name"]
    if isinstance(value.get("tensors"), dict):
        upgrade_table(draft, is_unversioned=is_unversioned)
    elif "tensors" in value:
        draft.give_up(structure.WRONG_VALUE.at(None, ("tensors",), "in format 1.0, tensors must be an object"))
    if draft.is_readable:
        upgrade_nodes(draft)
