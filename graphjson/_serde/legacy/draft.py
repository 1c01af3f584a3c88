"""Holds a JSON value while it is upgraded to format 2.0.

Nothing in it has been validated. Each step rewrites what it recognises and leaves the rest for the reader to report.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from graphjson._diagnostics import Finding, JsonPath
from graphjson._ir import Tensor, label
from graphjson._serde.models import SIDES, Entry


@dataclass
class Draft:
    value: Entry
    #: Where each entry of the tensor table lies in the original, unless it is at the same index.
    origins: dict[int, JsonPath] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: False once the links are unreliable, so that the reader would only report the same error again.
    is_readable: bool = True

    def give_up(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.is_readable = False

    def entries(self, key: str) -> Iterator[tuple[int, Entry]]:
        """Yields the nodes or tensors that are objects, with their indices."""
        return objects(self.value.get(key))

    def peers(self) -> list[Entry]:
        return [peer for _, node in self.entries("nodes") for _, peer in objects(node.get("peer_stats"))]

    def table(self) -> dict[int, Entry]:
        return {entry["uid"]: entry for _, entry in self.entries("tensors") if type(entry.get("uid")) is int}

    def written_before(self, version: int) -> bool:
        """Compares the writer's version. A document that names none counts as older than any."""
        written = self.value.get("cudnn_frontend_version")
        return not isinstance(written, int) or written < version


def objects(array: object) -> Iterator[tuple[int, Entry]]:
    members = array if isinstance(array, list) else ()
    return ((index, member) for index, member in enumerate(members) if isinstance(member, dict))


def ports(node: Entry, side: str) -> Entry:
    return node[side] if isinstance(node.get(side), dict) else {}


def linked(node: Entry) -> dict[str, int]:
    """Returns the uid on each port."""
    return {port: uid for side in SIDES for port, uid in ports(node, side).items() if type(uid) is int}


def rank_four(entry: Entry, key: str) -> list[int]:
    """Returns a tensor's `dim` or `stride` if that is four integers, and else an empty list."""
    values = entry.get(key)
    return values if isinstance(values, list) and [type(value) for value in values] == [int] * 4 else []


def string_at(entry: Entry, key: str = "name") -> str:
    return entry[key] if isinstance(entry.get(key), str) else ""


def entry_label(entry: Entry) -> str:
    """Names a tensor in a message, by its name if it has one, since its uid may be made up."""
    return label(Tensor(name=string_at(entry), uid=None if string_at(entry) else entry.get("uid")))


def free_uids(draft: Draft) -> Iterator[int]:
    """Yields the uids that no tensor has, and that no port or tensor refers to."""
    tensors = [entry for _, entry in draft.entries("tensors")] + draft.peers()
    taken = {entry[key] for entry in tensors for key in ("uid", "ragged_offset_uid") if type(entry.get(key)) is int}
    taken.update(uid for _, node in draft.entries("nodes") for uid in linked(node).values())
    return (uid for uid in count(1) if uid not in taken)
