"""The public way to make random inputs, and to check outputs against the reference."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

from graphjson._backends.interface import Options
from graphjson._backends.plan import checked_graph, locating_errors, select_provider
from graphjson._backends.reference import ReferenceProvider
from graphjson._diagnostics import printable
from graphjson._ir import Graph, Tensor
from graphjson._runtime.binding import Key, bind, keys_of
from graphjson._runtime.errors import refuse
from graphjson._runtime.rounding import Array, Arrays
from graphjson._serde.originals import require_replaceable
from graphjson._support.files import StrPath, write_atomically
from graphjson._values import random_inputs as generation
from graphjson._values.comparison import Comparison, Status, check_outputs, plot, poisoned, reached_by_padding
from graphjson._values.dumps import Dump, compare_dumps, named, select_outputs
from graphjson._values.index_checks import review_inputs
from graphjson._values.saved_inputs import distrust
from graphjson._verify import Checked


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
    only: Iterable[Any] | None = None,
    trust_inputs: bool = False,
) -> CheckResult:
    """Compares outputs from anywhere with the reference, or with other outputs, as `graphjson compare` does.

    Args:
        graph: The graph that the outputs are meant to be of.
        got: NumPy arrays or PyTorch tensors by name, uid or tensor. They may include the inputs.
        expected: The outputs to compare them with. By default, the reference computes those.
        inputs: The inputs. The reference needs all of them, here or in `got`.
        sample: Whether the reference computes only about one row in 64 of attention, matmuls and convolutions.
        only: The outputs to judge, by name, uid or tensor. By default, every output has to be there and be judged.
        trust_inputs: Whether to take backward attention's O and Stats and a norm's saved statistics as they are given,
            as under context parallelism. By default, they have to be those of the forward pass.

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
        comparisons, findings, remarks = compare_dumps(
            checked.require(), outputs, *others, sample=sample, only=_rekeyed(checked, only), trust_inputs=trust_inputs
        )
    return result_of(comparisons, [*map(str, checked.place(findings)), *remarks])


def check(
    graph: Graph,
    inputs: Mapping[Any, Any] | None = None,
    *,
    seed: int = 0,
    sample: bool = False,
    split: bool = True,
    only: Iterable[Any] | None = None,
    trust_inputs: bool = False,
) -> CheckResult:
    """Runs a graph on cuDNN and compares its outputs with the reference, as `graphjson run --check` does.

    Args:
        graph: The graph.
        inputs: Some or all of the inputs, by name, uid or tensor. The others are random.
        seed: The seed of the random inputs.
        sample: As for `compare`.
        split: False gives cuDNN the graph as it is written, known bugs included.
        only: As for `compare`.
        trust_inputs: As for `compare`.

    Returns:
        The verdict. A mismatch raises nothing: use `assert result` or `result.assert_matches()`.

    Raises:
        GraphError: The graph is invalid, a backend cannot run it, or an input does not fit.
        RuntimeError: cuDNN or the GPU is missing, or failed.
    """
    checked, notes = checked_graph(graph), list[str]()
    resolved, given = checked.require(), checked.rekeyed(inputs)
    with locating_errors(checked):
        wanted, provider = select_outputs(resolved, _rekeyed(checked, only)), select_provider("cudnn")
        ReferenceProvider().require_support(resolved)
        bound = bind(resolved, given)
        arrays = generation.random_inputs(resolved, bound, seed, remark=notes.append)
        refuse(findings := review_inputs(resolved, arrays, given, is_launched=True))
        with provider.start(resolved, Options(split=split)) as session:
            run = partial(session.run, poison=True)
            got = run(poisoned(resolved, arrays))
            found = check_run(
                resolved, arrays, got, run, sample=sample, only=wanted, untrusted=() if trust_inputs else bound
            )
            departures = tuple(session.departures())
            notes += session.known_bugs()
    return CheckResult(found.outputs, (*found.notes, *map(str, checked.place(findings)), *notes), departures)


def _rekeyed(checked: Checked, only: Iterable[Any] | None) -> list[Key] | None:
    return None if only is None else list(checked.rekeyed(dict.fromkeys([only] if isinstance(only, Key) else only)))


def check_run(
    graph: Graph,
    inputs: Arrays,
    got: Arrays,
    run: Callable[[Arrays], Arrays] | None,
    *,
    sample: bool,
    only: Collection[Tensor] | None = None,
    untrusted: Collection[Tensor] = (),
) -> CheckResult:
    """Compares a run with the reference, and runs again to see whether NaN in the padding reaches the outputs."""
    comparisons = check_outputs(graph, inputs, got, sample=sample, only=None if only is None else set(only))
    comparisons = distrust(graph, inputs, comparisons, untrusted, sample=sample)
    reached = reached_by_padding(graph, inputs, got, run) if run else None
    reaches = f"{named(reached)}, so those rows must be finite" if reached else "no output"
    return result_of(comparisons, [] if reached is None else [f"NaN in the rows past the lengths reaches {reaches}"])


def result_of(comparisons: list[Comparison], notes: list[str]) -> CheckResult:
    return CheckResult({found.name: found for found in comparisons}, tuple(notes))
