"""The public way to make random inputs, and to check outputs against the reference."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from graphjson._backends.interface import Options
from graphjson._backends.plan import checked_graph, locating_errors, select_provider
from graphjson._backends.reference import ReferenceProvider
from graphjson._diagnostics import printable
from graphjson._ir import Graph
from graphjson._runtime.binding import bind, keys_of
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import Array, Arrays
from graphjson._support.files import StrPath, write_atomically
from graphjson._values import random_inputs as generation
from graphjson._values.comparison import Comparison, check_outputs, plot, poisoned, reached_by_padding
from graphjson._values.dumps import Dump, compare_dumps, named
from graphjson._values.index_checks import review_inputs


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The verdict of `compare` or `check`. It is true if the outputs match, and prints as the command's report.

    Attributes:
        outputs: The verdict on each output, by its name where that is unique and otherwise by its decimal uid.
        notes: Remarks on the inputs and on what was left out, such as NaN in an input or a key that was not used.
    """

    __module__ = "graphjson"

    outputs: Mapping[str, Comparison]
    notes: tuple[str, ...] = ()

    @property
    def matches(self) -> bool:
        """Whether no output was found wrong."""
        return all(found.matches for found in self.outputs.values())

    def assert_matches(self) -> None:
        """Raises AssertionError, with the report as its message, unless the outputs match."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.matches:
            raise AssertionError(f"the outputs differ\n{self}")

    def plot(self, path: StrPath) -> None:
        """Draws each output's error by head and token.

        Args:
            path: The file to write: SVG or PDF under those suffixes, and otherwise PNG.

        Raises:
            ImportError: matplotlib, which the `plot` extra installs, is missing.
        """
        suffix = Path(path).suffix.lower()
        write_atomically(path, plot.draw([*self.outputs.values()], suffix[1:] if suffix in (".svg", ".pdf") else "png"))

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for name, found in self.outputs.items():
            summary, *regions = str(found).split("\n")
            yield f"{name}: {'' if found.skipped else 'matches: ' if found.matches else 'MISMATCH: '}{summary}"
            yield from regions
        yield from self.notes


def random_inputs(graph: Graph, given: Mapping[Any, Any] | None = None, *, seed: int = 0) -> dict[str, Array]:
    """Makes inputs that suit a graph, as `graphjson run` does.

    Args:
        graph: The graph.
        given: Some of the inputs, by name, uid or tensor. The random ones agree with their lengths and offsets.
        seed: The same seed gives the same inputs.

    Returns:
        A NumPy array for every input, by its name where that is unique and otherwise by its decimal uid.

    Raises:
        GraphError: The graph is invalid, a given input does not fit, or no random values would suit the graph.
    """
    checked = checked_graph(graph)
    resolved = checked.require()
    with locating_errors(checked):
        arrays, keys = (
            generation.random_inputs(resolved, bind(resolved, checked.rekeyed(given)), seed),
            keys_of(resolved),
        )
    return {keys[tensor]: array.copy() for tensor, array in arrays.items()}


def compare(
    graph: Graph,
    got: Mapping[Any, Any],
    expected: Mapping[Any, Any] | None = None,
    *,
    inputs: Mapping[Any, Any] | None = None,
    sample: bool = False,
) -> CheckResult:
    """Compares outputs from anywhere with the reference, or with other outputs, as `graphjson compare` does.

    Args:
        graph: The graph that the outputs are meant to be of.
        got: NumPy arrays or PyTorch tensors by name, uid or tensor. They may include the inputs.
        expected: The outputs to compare them with. By default, the reference computes those.
        inputs: The inputs. The reference needs all of them, here or in `got`.
        sample: Whether the reference computes only about one row in 64 of attention, matmuls and convolutions.

    Returns:
        The verdict. A mismatch raises nothing: use `assert result` or `result.assert_matches()`.

    Raises:
        GraphError: The graph is invalid, the reference cannot run it, or an array is missing or does not fit.
    """
    checked = checked_graph(graph)
    given = {"expected": expected, "inputs": inputs}
    others = (None if arrays is None else Dump(name, checked.rekeyed(arrays)) for name, arrays in given.items())
    outputs = Dump("got", checked.rekeyed(got))
    with locating_errors(checked):
        comparisons, findings, remarks = compare_dumps(checked.require(), outputs, *others, sample=sample)
    return result_of(comparisons, [*map(str, checked.place(findings)), *remarks])


def check(
    graph: Graph, inputs: Mapping[Any, Any] | None = None, *, seed: int = 0, sample: bool = False, split: bool = True
) -> CheckResult:
    """Runs a graph on cuDNN and compares its outputs with the reference, as `graphjson run --check` does.

    Args:
        graph: The graph.
        inputs: Some or all of the inputs, by name, uid or tensor. The others are random.
        seed: The seed of the random inputs.
        sample: As for `compare`.
        split: False gives cuDNN the graph as it is written, known bugs included.

    Returns:
        The verdict. A mismatch raises nothing: use `assert result` or `result.assert_matches()`.

    Raises:
        GraphError: The graph is invalid, a backend cannot run it, or an input does not fit.
        RuntimeError: cuDNN or the GPU is missing, or failed.
    """
    checked, notes = checked_graph(graph), list[str]()
    resolved, given = checked.require(), checked.rekeyed(inputs)
    with locating_errors(checked):
        provider = select_provider("cudnn")
        ReferenceProvider().require_support(resolved)
        arrays = generation.random_inputs(resolved, bind(resolved, given), seed, remark=notes.append)
        refuse(findings := review_inputs(resolved, arrays, given, is_launched=True))
        with provider.start(resolved, Options(split=split)) as session:
            run = partial(session.run, poison=True)
            found = check_run(resolved, arrays, run(poisoned(resolved, arrays)), run, sample=sample)
    return CheckResult(found.outputs, (*found.notes, *map(str, checked.place(findings)), *notes))


def check_run(
    graph: Graph, inputs: Arrays, got: Arrays, run: Callable[[Arrays], Arrays], *, sample: bool
) -> CheckResult:
    """Compares a run with the reference, and runs again to see whether NaN in the padding reaches the outputs."""
    comparisons, reached = check_outputs(graph, inputs, got, sample=sample), reached_by_padding(graph, inputs, got, run)
    reaches = f"{named(reached)}, so those rows must be finite" if reached else "no output"
    return result_of(comparisons, [] if reached is None else [f"NaN in the rows past the lengths reaches {reaches}"])


def result_of(comparisons: list[Comparison], notes: list[str]) -> CheckResult:
    return CheckResult({found.name: found for found in comparisons}, tuple(notes))
