"""What each watched process tells the one that sums up: rare events as lines of JSON, and counts in a mapped file.

Both are current at every moment, so a process may crash or leave through `os._exit` and lose nothing.
"""

import json
import mmap
import os
import sys
import time
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

Event = dict[str, Any]

#: The graphs and the kinds of unseen call that one process can count.
MOST_ROWS = 2048
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


class Settings(NamedTuple):
    """What all processes of one capture share."""

    #: The user's folder, and the private one that holds the journals and the calls that wait to be judged.
    folder: str
    scratch: str
    tensors: str | None
    check: bool
    #: When a command's capture began. Only a newer document of a `cudnn.pygraph` is shared, so a block shares none.
    since: float

    @property
    def wants_values(self) -> bool:
        return bool(self.tensors or self.check)


class Count(IntEnum):
    STARTED = 0
    RETURNED = 1
    #: The calls whose values were looked at.
    WATCHED = 2


class Journal:
    """One process's side."""

    def __init__(self, scratch: Path) -> None:
        self.name, self._rows = os.urandom(8).hex(), 0
        self._events = scratch / f"{self.name}.events"

    @cached_property
    def _counts(self) -> "memoryview[int]":
        """The file is made late, since a data loader's many workers count nothing."""
        with self._events.with_suffix(".counts").open("xb+") as file:
            file.write(bytes(8 * len(Count) * MOST_ROWS))  # a sparse file would give SIGBUS on a full disk
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def add_row(self, kind: str, **fields: object) -> int:
        """Starts counting something. Past the limit, all further rows count as the last one."""
        if self._rows < MOST_ROWS:
            self._counts[self._rows * len(Count)] = 0  # the file is there before a reader hears of it
            self.tell(kind, row=self._rows, **fields)
            self._rows += 1
        return self._rows - 1

    def count(self, row: int, column: Count) -> int:
        self._counts[place := row * len(Count) + column] += 1
        return self._counts[place]

    def tell(self, kind: str, **fields: object) -> None:
        with self._events.open("a", encoding="ascii") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), "rank": _rank(), **fields}) + "\n")


def _rank() -> str | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return next(filter(None, map(os.environ.get, _RANK_VARIABLES)), None)


class JournalReader:
    """The other side, which reads all journals while they grow."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._positions = scratch, dict[Path, int]()

    def new_events(self) -> Iterator[Event]:
        for path in sorted(self._scratch.glob("*.events")):
            with path.open("rb") as file:
                file.seek(self._positions.get(path, 0))
                for line in (line for line in file if line.endswith(b"\n")):
                    self._positions[path] = self._positions.get(path, 0) + len(line)
                    try:
                        yield json.loads(line) | {"process": path.stem}
                    except ValueError:
                        yield {"kind": "fault", "time": time.time(), "message": "a record was cut short"}

    def counts(self, event: Event) -> list[int]:
        """Returns the counts of the row that an event began."""
        with (self._scratch / f"{event['process']}.counts").open("rb") as file:
            file.seek(8 * len(Count) * event["row"])
            return memoryview(file.read(8 * len(Count))).cast("q").tolist()
