"""Validating one entry of a document against its model, with allowance for what a newer frontend adds."""

from typing import Any

from pydantic import ValidationError

from graphjson._diagnostics import Finding, JsonPath, quote
from graphjson._diagnostics.rules import structure
from graphjson._ir import Tensor, label
from graphjson._ir.graph import NEWEST_FRONTEND
from graphjson._ops import KINDS
from graphjson._serde import errors as faults
from graphjson._serde.models import validator

Entry = dict[str, Any]

#: What stands in for a tensor's value that only a newer frontend knows.
_STAND_INS = {"data_type": None, "reordering_type": "NONE"}
_NOVELTIES = (structure.UNKNOWN_KEY, structure.UNKNOWN_PORT, structure.UNKNOWN_NAME)


class Entries:
    def __init__(self, document: Entry, findings: list[Finding]) -> None:
        version = document.get("cudnn_frontend_version")
        self._is_newer = isinstance(version, int) and version > NEWEST_FRONTEND
        self._findings = findings

    def validated(self, model: Any, entry: Any, path: JsonPath) -> tuple[Entry, Entry] | None:
        """The validated entry and the keys that a newer frontend added to it, or None if it is faulty."""
        try:
            return validator(model)(entry), {}
        except ValidationError as error:
            found = explained(error, model, entry, path)
        read = self.without_novelties(model, entry, found, path)
        self.report(found, are_novel=read is not None)
        return read

    def are_novel(self, found: list[Finding]) -> bool:
        return self._is_newer and all(finding.rule in _NOVELTIES for finding in found)

    def without_novelties(
        self, model: Any, entry: Entry, found: list[Finding], path: JsonPath
    ) -> tuple[Entry, Entry] | None:
        """As `validated`, if the entry is valid once the keys that the findings are about are set aside."""
        if not self.are_novel(found):
            return None
        unknown = {key: entry[key] for key in (str(finding.path[len(path)]) for finding in found)}
        known = {key: value for key, value in entry.items() if key not in unknown}
        stand_ins = {key: value for key, value in _STAND_INS.items() if key in unknown and path[:1] == ("tensors",)}
        try:
            return validator(model)(known | stand_ins), unknown
        except ValidationError:
            return None

    def report(self, found: list[Finding], *, are_novel: bool) -> None:
        self._findings += [structure.NEWER_FEATURE.at(None, f.path, f.message) for f in found] if are_novel else found


def explained(error: ValidationError, model: Any, entry: Any, path: JsonPath) -> list[Finding]:
    owner = owner_of(entry, path[0]) if len(path) > 1 else "the context" if path else "the document"
    return list(faults.explain(error, model, entry, path, owner))


def owner_of(entry: Any, table: object) -> str:
    """How messages name an entry of "nodes" or "tensors" that may be faulty."""
    members = entry if isinstance(entry, dict) else {}
    name, tag, uid = members.get("name"), members.get("tag"), members.get("uid")
    name = name if isinstance(name, str) else ""
    if table == "tensors":
        return f"tensor {label(Tensor(name=name, uid=uid))}" if type(uid) is int else "the tensor"
    if not isinstance(tag, str):
        return "the node"
    return f"{tag if tag in KINDS else quote(tag)} {quote(name) if name else ''}".rstrip()
