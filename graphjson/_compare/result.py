"""The verdict on all of a graph's outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from graphjson._compare import Comparison, Status, plot
from graphjson._diagnostics import printable
from graphjson._os.files import StrPath, write_atomically
from graphjson._serde.originals import require_replaceable


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The verdict of `compare` or `check`. It is true if every output was judged and matches, and prints as the report.

    Attributes:
        outputs: The verdict on each output, by its name where that is unique and otherwise by its decimal uid.
        notes: Remarks on the inputs and on what was left out, such as NaN in an input or a key that was not used.
        departures: The ways in which `check` departed from running the graph on cuDNN as it is written. If there are
            any, a pass does not clear cuDNN.
    """

    __module__ = "graphjson"

    outputs: Mapping[str, Comparison]
    notes: tuple[str, ...] = ()
    departures: tuple[str, ...] = ()
    _as_written: str = "check(graph, split=False)"

    @property
    def status(self) -> Status:
        """The gravest status among the outputs: "mismatch", "inconclusive", "not compared" or else "matches"."""
        statuses = (found.status for found in self.outputs.values())
        return min(statuses, key=get_args(Status).index, default="not compared")

    @property
    def matches(self) -> bool:
        """Whether every output was judged and is right. Only a `status` of "mismatch" says that one is wrong."""
        return self.status == "matches"

    def assert_matches(self) -> None:
        """Raises AssertionError, with the report as its message, unless every output was judged and matches."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.matches:
            headline = "the outputs differ" if self.status == "mismatch" else "not every output could be judged"
            raise AssertionError(f"{headline}\n{self}")

    def plot(self, path: StrPath) -> None:
        """Draws each output's error by head and token.

        Args:
            path: The file to write: SVG or PDF under those suffixes, and otherwise PNG.

        Raises:
            ImportError: matplotlib, which the `plot` extra installs, is missing.
        """
        require_replaceable(path)
        suffix = Path(path).suffix.lower()
        write_atomically(path, plot.draw([*self.outputs.values()], suffix[1:] if suffix in (".svg", ".pdf") else "png"))

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for name, found in self.outputs.items():
            summary, *regions = str(found).split("\n")
            status = found.status.upper()
            if found.matches:
                status = "matches, though not from cuDNN on the graph as written" if self.departures else "matches"
            yield f"{name}: {status}: {summary}"
            yield from regions
        if not self.outputs:
            yield "NOT COMPARED: there is no output to compare"
        if self.departures:
            meaning = "does not clear cuDNN" if self.matches else "may not be cuDNN's own result"
            yield f"this {meaning}: {'; '.join(self.departures)}"
            yield f"  to test the graph as it is written: {self._as_written}"
        yield from self.notes


def result_of(comparisons: list[Comparison], notes: list[str]) -> CheckResult:
    return CheckResult({found.name: found for found in comparisons}, tuple(notes))
