"""Reading the tensor table, and linking each ragged tensor to its offsets."""

import marshal
from dataclasses import replace
from operator import itemgetter
from typing import Any

from graphjson._diagnostics import Finding, JsonPath, quote
from graphjson._diagnostics.rules import ragged, structure
from graphjson._ir import Tensor, label
from graphjson._ir.dtypes import INT64_MAX
from graphjson._ir.links import duplicate_uid, offset_cycles
from graphjson._ir.scalars import SCALAR_TYPES, Constant, Embedded
from graphjson._ir.tensor import DEFAULT_ALIGNMENT, ExtraFields
from graphjson._serde.entries import Entries, Entry
from graphjson._serde.models import TensorEntry

_DEFAULTS = {
    "name": "",
    "ragged_offset_multiplier": 1,
    "alignment": DEFAULT_ALIGNMENT,
    "has_compile_time_constant": False,
}
_REQUIRED_KEYS = len(TensorEntry.__required_keys__)
_RAGGED_KEYS = 2
_description = itemgetter(*TensorEntry.__required_keys__ - {"uid"})


class Table:
    """The tensors by uid, without the faulty ones and those that are ragged over one."""

    def __init__(self, written: list[Any], owner: Any, entries: Entries, findings: list[Finding]) -> None:
        self.by_uid: dict[int, Tensor] = {}
        #: The tensor made of each entry, or None.
        self.in_order: list[Tensor | None] = []
        #: Uids that something has been reported about. None stands for an entry with no readable uid.
        self.faulty_uids: set[int | None] = set()
        self._owner, self._entries, self._findings = owner, entries, findings
        self._peers: dict[int, tuple[Entry, Tensor]] = {}
        self._alike: dict[bytes, Tensor] = {}

        ragged_entries = []
        for index, member in enumerate(written):
            tensor = self._read(member, index)
            self.in_order.append(tensor)
            if tensor is None:
                uid = member.get("uid") if isinstance(member, dict) else None
                self.faulty_uids.add(uid if type(uid) is int else None)
            elif (first := self.by_uid.setdefault(member["uid"], tensor)) is not tensor:
                findings.append(duplicate_uid(first, tensor))
                self.faulty_uids.add(tensor.uid)
            elif "ragged_offset_uid" in member:
                ragged_entries.append((tensor, member))
        if ragged_entries or self.faulty_uids:
            self._link_offsets(ragged_entries)

    def _read(self, member: Any, index: int) -> Tensor | None:
        """Of plain entries that differ only in their names and uids, the model validates only the first."""
        try:
            uid, name = member["uid"], member.get("name")
            is_plain = len(member) == _REQUIRED_KEYS + (type(name) is str and name != "")
            key = is_plain and marshal.dumps(_description(member), 2)  # unlike ==, this tells 1 from 1.0 and true
        except (KeyError, TypeError):
            key = False
        if key and (like := self._alike.get(key)) and type(uid) is int and abs(uid) <= INT64_MAX:
            return Tensor(
                like.dim, like.stride, like.data_type, name or "", uid, like.is_virtual, like.is_pass_by_value,
                like.reordering_type, like.scalar, None, 1, DEFAULT_ALIGNMENT, None, self._owner,
            )  # fmt: skip
        path = ("tensors", index)
        read = self._entries.validated(TensorEntry, member, path)
        tensor = read and self._tensor(*read, path)
        if key and tensor and tensor._extra is None:
            self._alike[key] = tensor
        return tensor

    def is_unreported(self, uid: int) -> bool:
        """Whether a uid that is not in the table is news; from now on it is not."""
        is_news = uid not in self.faulty_uids and None not in self.faulty_uids
        self.faulty_uids.add(uid)
        return is_news

    def _tensor(self, entry: Entry, unknown: Entry, path: JsonPath) -> Tensor | None:
        name, embedded = entry.get("name", ""), entry["pass_by_value"]
        tensor = Tensor(
            entry["dim"], entry["stride"], entry["data_type"], name, entry["uid"],
            entry["is_virtual"], entry["is_pass_by_value"], entry["reordering_type"],
            embedded and Embedded(SCALAR_TYPES[embedded["index"]], embedded["value"]),
        )  # fmt: skip
        tensor._owner = self._owner
        more_keys = len(entry) - _REQUIRED_KEYS - (name != "")
        if more_keys == _RAGGED_KEYS and "ragged_offset_uid" in entry and "ragged_offset_name" in entry:
            more_keys = 0
        return self._with_rare_keys(tensor, entry, unknown, path) if more_keys or unknown else tensor

    def _with_rare_keys(self, tensor: Tensor, entry: Entry, unknown: Entry, path: JsonPath) -> Tensor | None:
        constant = entry.get("compile_time_constant_value")
        if entry.get("has_compile_time_constant", False) != bool(constant) or (constant and tensor.scalar):
            message = "a constant has has_compile_time_constant true, its value, and a null pass_by_value"
            self._findings.append(structure.WRONG_VALUE.at(None, path, f"{label(tensor)}: {message}"))
            return None
        if constant:
            tensor.scalar = Constant(constant["type"], constant["raw"])
        tensor.ragged_offset_multiplier = entry.get("ragged_offset_multiplier", 1)
        tensor.alignment = entry.get("alignment", DEFAULT_ALIGNMENT)
        redundant = {key: default for key, default in _DEFAULTS.items() if entry.get(key) == default}
        if "uid_assigned" in entry:
            redundant["uid_assigned"] = entry["uid_assigned"]
        if "ragged_offset_name" in entry and "ragged_offset_uid" not in entry:
            redundant["ragged_offset_name"] = entry["ragged_offset_name"]
            message = f"{label(tensor)} has a ragged_offset_name but no ragged_offset_uid, so it is dense"
            self._findings.append(ragged.OFFSETS_NAME.at(None, (*path, "ragged_offset_name"), message))
        if redundant or unknown:
            tensor._extra = ExtraFields(redundant, unknown)
        return tensor

    def _link_offsets(self, entries: list[tuple[Tensor, Entry]]) -> None:
        for tensor, entry in entries:
            uid, written_name = entry["ragged_offset_uid"], entry.get("ragged_offset_name")
            offsets = tensor.ragged_offset = self.by_uid.get(uid)
            if offsets is None:
                if self.is_unreported(uid):
                    missing = label(Tensor(uid=uid, name=written_name or ""))
                    message = f"{label(tensor)} is ragged over {missing}, which is not in the tensor table"
                    self._findings.append(ragged.OFFSETS_MISSING.at(tensor, ("ragged_offset_uid",), message))
            elif written_name != (offsets.name or None):
                self._keep_offsets_name(tensor, offsets, written_name)
        for cycle in offset_cycles([tensor for tensor, _ in entries]):
            self._findings.append(cycle)
            self.faulty_uids.add(getattr(cycle.subject, "uid", None))
        if self.faulty_uids:
            self._drop_faulty([entry for _, entry in entries])

    def _keep_offsets_name(self, tensor: Tensor, offsets: Tensor, written: str | None) -> None:
        kept = tensor._extra or ExtraFields()
        if written is None:
            tensor._extra = replace(kept, absent=frozenset({"ragged_offset_name"}))
            return
        tensor._extra = replace(kept, redundant={**kept.redundant, "ragged_offset_name": written})
        if written != offsets.name and offsets is not tensor:
            message = f"{label(tensor)} calls its offsets {quote(written)}, but they are {label(offsets)}"
            self._findings.append(ragged.OFFSETS_NAME.at(tensor, ("ragged_offset_name",), message))

    def _drop_faulty(self, ragged_entries: list[Entry]) -> None:
        users: dict[int, list[int]] = {}
        for entry in ragged_entries:
            users.setdefault(entry["ragged_offset_uid"], []).append(entry["uid"])
        pending = [uid for uid in self.faulty_uids if uid is not None]
        while pending:
            uid = pending.pop()
            self.faulty_uids.add(uid)
            self.by_uid.pop(uid, None)
            pending += users.pop(uid, [])

    def peer(self, entry: Entry, path: JsonPath) -> Tensor | None:
        """One of `peer_stats`. These are not in the table: nodes that share one each hold its whole entry."""
        seen_entry, first = self._peers.get(entry["uid"], (None, self.by_uid.get(entry["uid"])))
        tensor = first if entry == seen_entry else self._tensor(entry, {}, path)
        if tensor is None:
            return None
        if first not in (None, tensor):
            self._findings.append(replace(duplicate_uid(first, tensor), subject=None, path=(*path, "uid")))
        elif "ragged_offset_uid" in entry:
            self._findings.append(ragged.NO_RAGGED_MEANING.at(None, path, f"peer_stats {label(tensor)} is ragged"))
        else:
            self._peers[entry["uid"]] = entry, tensor
            return tensor
        return None
